"""A deferred constant gives what the array would, in any box and in any pieces."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from onnxite.frontend.file_arrays import FileArray, Place, version_of
from onnxite.graph import deferred, evaluator
from onnxite.graph.deferred import Deferred, joined, mapped, pieces
from onnxite.graph.primitives import define
from onnxite.graph.tensor import stored
from onnxite.symbolic import branch

VALUES = np.arange(3 * 5 * 2100, dtype=np.float32).reshape(3, 5, 2100)


def computed(shape, element):
    def change(x):
        tensor = stored(x)
        return evaluator.deferred(define(shape, lambda *at: element(tensor, *at)))

    return change


CHANGES = {
    "read": (lambda x: x, VALUES),
    "reshaped": (lambda x: x.reshape((-1, 7, 3)), VALUES.reshape(-1, 7, 3)),
    "transposed": (lambda x: x.transpose((2, 0, 1)), VALUES.transpose(2, 0, 1)),
    "both": (
        lambda x: x.transpose((1, 2, 0)).reshape((7, 1, -1)),
        VALUES.transpose(1, 2, 0).reshape(7, 1, -1),
    ),
    "joined": (
        lambda x: joined([x, VALUES[:, :0], -VALUES[:, :2], x], 1),
        np.concatenate([VALUES, -VALUES[:, :2], VALUES], 1),
    ),
    "mapped": (
        lambda x: mapped(x, 1, (2, 1050), np.float32, lambda rows: rows[:, ::-1]),
        VALUES[..., ::-1].reshape(3, 5, 2, 1050),
    ),
    "reversed and padded": (
        computed([2200, 5], lambda x, i, j: branch(i < 2100, x[1, 4 - j, 2099 - i] * 2, 0)),
        np.pad(VALUES[1, ::-1, ::-1].T * 2, [(0, 100), (0, 0)]),
    ),
    "repeated": (
        computed([3, 1, 4, 8400], lambda x, i, _, j, k: x[i, k // 4200, k // 2 % 2100]),
        np.tile(VALUES[:, :2].repeat(2, -1).reshape(3, 1, 1, -1), (1, 1, 4, 1)),
    ),
    "strided": (
        computed([15, 700], lambda x, i, j: x[i // 5, i % 5, 3 * j] + x[i // 5, i % 5, 3 * j + 2]),
        (VALUES[..., ::3] + VALUES[..., 2::3]).reshape(15, 700),
    ),
}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(deferred, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(deferred, "_SMALL_PIECE", 1)
    monkeypatch.setattr(deferred, "_PIECES", 16)
    (path := tmp_path / "data").write_bytes(b"odd" + VALUES.tobytes())
    place = Place("w", bytes(path), version_of(path.stat()), 3)
    return FileArray(place, VALUES.shape, np.float32)


@pytest.mark.parametrize("name", CHANGES)
def test_any_box_holds_what_the_arrays_would(name, source):
    change, expected = CHANGES[name]
    x = change(source)
    assert isinstance(x, Deferred)
    assert_array_equal(np.asarray(x), expected, strict=True)
    choices = ([n - 1, slice(None), slice(n // 3, n // 2 + 1)] for n in expected.shape)
    for at in itertools.product(*choices):
        assert_array_equal(x[at], expected[at], strict=True)


@pytest.mark.parametrize("name", CHANGES)
def test_pieces_come_in_order_and_keep_rows_whole(name, source):
    change, expected = CHANGES[name]
    parts = list(pieces(change(source), whole=1))
    assert len(parts) > 1
    assert {part.shape[-1] for part in parts} == {expected.shape[-1]}
    assert_array_equal(np.concatenate([part.ravel() for part in parts]), expected.ravel())
