"""A table's columns as a model's inputs. No library of data frames is imported for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import InputError
from onnxite.platforms import default_float_mode
from onnxite.runtime.signature import TensorInfo

_TRUTHS = {"true": "1", "false": "0"}


class Column(NamedTuple):
    values: Array
    missing: Array
    is_categorical: bool = False


class Table(NamedTuple):
    names: Sequence[str]
    column: Callable[[int], Column]  # only those that are needed are converted
    row: Callable[[int], str] = "row {} (counting from 0)".format  # how an error names one


def _of_pandas(frame: Any) -> Table:
    def column(position: int) -> Column:
        series = frame.iloc[:, position]
        return Column(series.to_numpy(), series.isna().to_numpy(), series.dtype.name == "category")

    return Table([str(name) for name in frame.columns], column)


def _of_polars(frame: Any) -> Table:
    def column(position: int) -> Column:
        series = frame.to_series(position)
        is_categorical = type(series.dtype).__name__ in ("Categorical", "Enum")
        return Column(series.to_numpy(), series.is_null().to_numpy(), is_categorical)

    return Table(frame.columns, column)


def _of_arrow(table: Any) -> Table:
    """An index that pandas has left in it is no column."""
    table = table.drop_columns([x for x in table.column_names if x.startswith("__index_level_")])

    def column(position: int) -> Column:
        array = table.column(position)
        values, missing = (x.to_numpy(zero_copy_only=False) for x in (array, array.is_null()))
        return Column(values, missing, hasattr(array.type, "index_type"))

    return Table(table.column_names, column)


_LIBRARIES = {
    ("pandas", "DataFrame"): _of_pandas,
    ("polars", "DataFrame"): _of_polars,
    ("pyarrow", "Table"): _of_arrow,
    ("pyarrow", "RecordBatch"): _of_arrow,
}


def as_table(value: Any) -> Table | None:
    for kind in type(value).__mro__:
        if adapt := _LIBRARIES.get((kind.__module__.partition(".")[0], kind.__name__)):
            return adapt(value)
    return None


def _number(value: Any) -> int | float:
    """An int where it can be, since a float would round a long one."""
    if isinstance(value, str):
        value = _TRUTHS.get(value.strip().lower(), value)
        if "_" in value:  # Python would read it as a separator
            raise ValueError
        return int(value) if re.fullmatch(r"\s*[-+]?\d{1,20}\s*", value) else float(value)
    return int(value) if isinstance(value, (int, np.integer)) else float(value)


class _Conversion:
    def __init__(self, table: Table, position: int, info: TensorInfo) -> None:
        self._table, self._name, self._info = table, table.names[position], info
        self._column = table.column(position)

    def _error(self, row: int, cause: str) -> InputError:
        return InputError(f"column {self._name!r}, {self._table.row(row)}: {cause}")

    def _refuse(self, wrong: Array, cause: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise self._error(row, f"{self._column.values[row : row + 1].tolist()[0]!r} {cause}")

    def array(self) -> Array:
        values, missing, is_categorical = self._column
        info = self._info
        if values.dtype.kind == "f":
            missing = missing | np.isnan(values)
        if "float" not in info.element and missing.any():
            cause = f"a value is missing, and the input {info.name!r} is {info.type}"
            raise self._error(int(missing.argmax()), cause)
        if info.element == "string":
            return self._texts()
        if is_categorical:
            raise InputError(
                f"column {self._name!r} is categorical, and the input {info.name!r} is "
                f"{info.type}: give its codes or its values, whichever the model was trained on"
            )
        if values.dtype.kind not in "biufOUT" or values.ndim != 1:
            raise InputError(f"column {self._name!r} holds {values.dtype}, and not numbers")
        return self._cast(self._parsed(missing) if values.dtype.kind in "OUT" else values, missing)

    def _texts(self) -> Array:
        """A float has many spellings, and the model knows one."""
        values = self._column.values.tolist()
        kinds = str, bytes, int, np.integer
        self._refuse(np.array([not isinstance(x, kinds) for x in values]), "is not text")
        return np.array([x if isinstance(x, bytes) else str(x) for x in values], object)

    def _parsed(self, missing: Array) -> Array:
        numbers = np.zeros(len(missing), object)
        for row, value in enumerate(self._column.values.tolist()):
            try:
                numbers[row] = 0 if missing[row] else _number(value)
            except (TypeError, ValueError):
                raise self._error(row, f"{value!r} is not a number") from None
        return numbers

    def _cast(self, values: Array, missing: Array) -> Array:
        dtype = self._info.dtype
        with default_float_mode(), np.errstate(all="ignore"):
            wide = np.asarray(values, np.float64)
            if "float" in dtype.name:
                result = np.where(missing, np.nan, wide).astype(dtype)
                changed = np.isfinite(wide) & ~np.isfinite(result) & ~missing
            else:
                is_held = (wide >= -(2.0**63)) & (wide < 2.0**63)
                result = np.where(is_held, values, 0).astype(np.int64).astype(dtype)
                changed = result != values
        self._refuse(changed, f"does not fit in {dtype}")
        return result


def plain_name(name: str) -> str:
    """Exporters put underscores for what C would not take, and people change the case."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def takes_one_column(info: TensorInfo) -> bool:
    return info.is_plain and bool(info.shape) and (info.shape or ())[1:] in ((), (1,))


def _position(table: Table, name: str) -> int | None:
    for spelled in (str, plain_name):
        found = [i for i, x in enumerate(table.names) if spelled(x) == spelled(name)]
        if len(found) > 1:
            alike = [table.names[i] for i in found]
            raise InputError(f"the columns {alike} could each be the input {name!r}")
        if found:
            return found[0]
    return None


def _stacked(table: Table, positions: Sequence[int], info: TensorInfo) -> Array:
    columns = [_Conversion(table, position, info).array() for position in positions]
    return columns[0] if len(info.shape or ()) == 1 else np.stack(columns, axis=1)


def matrix(table: Table, info: TensorInfo) -> Array:
    """For one input: the column of its name, if it takes one; or else all of them, in order."""
    if takes_one_column(info) and (position := _position(table, info.name)) is not None:
        return _stacked(table, [position], info)
    shape, count = info.shape or ("rows", "columns"), len(table.names)
    width = 1 if len(shape) == 1 else shape[-1]
    if (
        info.shape == ()
        or len(shape) > 2
        or not count
        or (isinstance(width, int) and width != count)
    ):
        raise InputError(
            f"input {info.name!r} is {info.type}, and the table has {count} column(s): "
            f"{list(table.names)}"
        )
    return _stacked(table, range(count), info)


def feeds(table: Table, inputs: Sequence[TensorInfo]) -> dict[str, Array]:
    """Columns that no input names are left out."""
    if len(inputs) == 1:
        return {inputs[0].name: matrix(table, inputs[0])}
    positions = {info.name: _position(table, info.name) for info in inputs}
    if wide := [info for info in inputs if not takes_one_column(info)]:
        raise InputError(f"{wide[0]!r} takes more than a column: give it a table of its own")
    if absent := [name for name, position in positions.items() if position is None]:
        raise InputError(f"the table lacks the column(s) {absent}; it has {list(table.names)}")
    return {info.name: matrix(table, info) for info in inputs}
