"""Frames and tables as inputs."""

import numpy as np
import pytest

import onnxite
from support.texts import parsed

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
each_library = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
PEOPLE = {"id": [7, 8], "Home town": ["Ely", "Rye"], "kids": [2, 0], "age": [31.5, None]}


@pytest.fixture(scope="module")
def by_name():
    return onnxite.compile(
        parsed("""g (float[n, 1] age, int32[n] kids, string[n, 1] Home_town)
        => (float[n, 1] a, int32[n] k, string[n, 1] t) {
            a = Identity(age)
            k = Identity(kids)
            t = Identity(Home_town)
        }""")
    )


@pytest.fixture(scope="module")
def in_order():
    return onnxite.compile(parsed("g (float[n, 3] x) => (float[n, 3] y) { y = Identity(x) }"))


@each_library
def test_columns_go_by_name_and_a_missing_float_is_nan(by_name, frame):
    for age, kids, town in (by_name(frame(PEOPLE)), by_name.run(frame(PEOPLE)).values()):
        np.testing.assert_array_equal(age, np.float32([[31.5], [np.nan]]), strict=True)
        np.testing.assert_array_equal(kids, np.int32([2, 0]), strict=True)
        assert town.tolist() == [["Ely"], ["Rye"]]


@each_library
def test_columns_go_in_order_to_a_matrix(in_order, frame):
    table = frame({"c": [1, None], "a": [True, False], "b": ["0.5", "-2"]})
    for got in (in_order(table), in_order(x=table)):
        np.testing.assert_array_equal(got, [[1, 1, 0.5], [np.nan, 0, -2]])


@each_library
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kids": [2, None]}, "column 'kids', row 1 .*missing"),
        ({"Home town": [None, "Rye"]}, "column 'Home town', row 0 .*missing"),
        ({"Home town": [1.5, 2.0]}, "row 0 .*1.5 is not text"),
        ({"kids": [2, 2**40]}, "row 1 .*does not fit in int32"),
        ({"kids": [2.0, 0.5]}, "row 1 .*0.5 does not fit"),
        ({"age": [1.0, 1e300]}, "row 1 .*does not fit in float32"),
        ({"age": ["1", "old"]}, "row 1 .*'old' is not a number"),
        ({"home_town": ["a", "b"]}, "could each be the input"),
    ],
)
def test_a_bad_cell_is_named(by_name, frame, change, cause):
    with pytest.raises(onnxite.InputError, match=cause):
        by_name(frame(PEOPLE | change))


def test_what_would_be_a_guess_is_refused(by_name, in_order):
    with pytest.raises(onnxite.InputError, match=r"lacks the column\(s\) \['kids'\]"):
        by_name(pd.DataFrame(PEOPLE).drop(columns="kids"))
    with pytest.raises(onnxite.InputError, match="the table has 4 column"):
        in_order(pd.DataFrame(PEOPLE))
    with pytest.raises(onnxite.InputError, match="'kids' is categorical"):
        by_name(pd.DataFrame(PEOPLE).astype({"kids": "category"}))


def test_categories_nullable_integers_and_no_rows(by_name):
    table = pd.DataFrame(PEOPLE).astype(
        {"Home town": "category", "kids": "Int64", "age": "Float64"}
    )
    age, kids, town = by_name(table)
    assert (np.isnan(age[1, 0]), kids.tolist(), town[1, 0]) == (True, [2, 0], "Rye")
    assert by_name(table[:0])[0].shape == (0, 1)


def test_an_index_is_no_column(in_order):
    table = pa.Table.from_pandas(pd.DataFrame(np.eye(4, 3)).iloc[[0, 1, 3]])
    np.testing.assert_array_equal(in_order(table), np.eye(4, 3)[[0, 1, 3]])
