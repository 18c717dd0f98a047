"""A CSV file as a table. The model's inputs say where its data starts, and which is text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxite.errors import InputError
from onnxite.runtime.signature import TensorInfo
from onnxite.runtime.tables import Column, Table, plain_name, takes_one_column

_SEPARATORS = ",;\t|"
_NOT_NUMBERS = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf|true|false", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_MOST_TITLES = 20  # rows above the header


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return max((i for i, cell in enumerate(self.cells, 1) if cell), default=1)


def _rows(text: str, separator: str) -> tuple[list[_Row], list[int]]:
    """Those that hold something, and the lines of the others. Only quotes keep spaces."""
    lines, rows, empty = [*io.StringIO(text)], [], []
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        for cells in reader:
            line = lines[reader.line_num - 1]
            cells = [x if f'"{x}"' in line else x.strip() for x in cells]
            if any(cells) or line.strip() == '""':  # which is one missing value
                rows.append(_Row(reader.line_num, cells))
            else:
                empty.append(reader.line_num)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None
    return rows, empty


def _separator(text: str) -> str:
    """The one that cuts the most lines alike. A comma loses a tie: it may be a decimal one."""
    lines = [re.sub('"[^"]*"', "", line) for line in text[: 1 << 16].splitlines() if line.strip()]

    def evenness(separator: str) -> int:
        counts = [line.count(separator) for line in lines]
        return max((counts.count(n) for n in set(counts) if n), default=0)

    best = max(reversed(_SEPARATORS), key=evenness)
    return best if 2 * evenness(best) >= len(lines) > 0 else ","


def _named_header(rows: Sequence[_Row], inputs: Sequence[TensorInfo]) -> int | None:
    names = {plain_name(info.name) for info in inputs}
    counts = [len(names & {*map(plain_name, row.cells)}) for row in rows[:_MOST_TITLES]]
    return counts.index(max(counts)) if any(counts) and all(map(takes_one_column, inputs)) else None


def _is_wordy(row: _Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    return bool(cells) and not any(_NUMBER.fullmatch(x) or x.lower() in _NOT_NUMBERS for x in cells)


def _layout(rows: Sequence[_Row], inputs: Sequence[TensorInfo]) -> tuple[list[str], int]:
    """The columns' names, and the first row of data."""
    if (header := _named_header(rows, inputs)) is not None:
        return rows[header].cells[: rows[header].width], header + 1
    if len(inputs) > 1 or inputs[0].element == "string":
        names = [info.name for info in inputs]
        raise InputError(f"no row names the columns {names}; the first holds {rows[0].cells}")
    width = max(row.width for row in rows)
    first = next(i for i, row in enumerate(rows) if row.width == width or _is_numbers(row))
    if width > 1 and rows[first].cells[:width] == [str(i) for i in range(width)]:
        raise InputError(
            f"line {rows[first].line} may be a header or data: remove it, or write 0 as 0.0"
        )
    if _is_wordy(rows[first]):
        return rows[first].cells[:width], first + 1
    return [str(i) for i in range(1, width + 1)], first


def _is_numbers(row: _Row) -> bool:
    """Such a row is data and no title, however short it is."""
    return all(not x or _NUMBER.fullmatch(x) for x in row.cells)


def _refuse_thousands(rows: Sequence[_Row]) -> None:
    """Where semicolons separate, a point is as likely to be between thousands."""
    pointed = [(row, x) for row in rows for x in row.cells if "." in x and _NUMBER.fullmatch(x)]
    if pointed and all(_GROUPED.fullmatch(x) for _, x in pointed):
        raise InputError(
            f"line {pointed[0][0].line}: the point in {pointed[0][1]!r} may be between thousands: "
            "save the file with commas, or with no such separator"
        )


def _has_decimal_commas(rows: Sequence[_Row]) -> bool:
    """Unless the commas could all be between thousands, which is then an error for each."""
    numbers = [x for row in rows for x in row.cells if _NUMBER.fullmatch(x)]
    is_sure = any("," in x and not _GROUPED.fullmatch(x) for x in numbers)
    return is_sure and not any("." in x for x in numbers)


def read(path: Path, inputs: Sequence[TensorInfo]) -> tuple[Table, str]:
    """With what was made of it, in words."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"it is not in UTF-8 (at byte {error.start}): save it as CSV UTF-8"
        ) from None
    separator = _separator(text)
    rows, empty = _rows(text, separator)
    if not rows:
        raise InputError("it is empty")
    names, start = _layout(rows, inputs)
    if not (data := rows[start:]):
        raise InputError(f"it has no rows below the header, {names}")
    for row in data:
        if row.width > len(names) or len(row.cells) < len(names):
            cells = f"{len(row.cells)} cell(s) between {separator!r}"
            raise InputError(f"line {row.line} has {cells}, and there are {len(names)} columns")
    if separator == ";":
        _refuse_thousands(data)
    skipped = int(len(names) > 1 and not names[0])  # an index, as pandas writes it
    has_commas = _has_decimal_commas(data)
    texts = {plain_name(info.name) for info in inputs if info.element == "string"}

    def column(position: int) -> Column:
        cells = [row.cells[skipped + position] for row in data]
        if plain_name(names[skipped + position]) in texts:
            return Column(np.array(cells, object), np.array([not x for x in cells]))
        missing = np.array([x.lower() in _NOT_NUMBERS for x in cells])
        if has_commas:
            cells = [x.replace(",", ".") if _NUMBER.fullmatch(x) else x for x in cells]
        return Column(np.array(cells, object), missing)

    said = f"{len(data)} row(s) from line {data[0].line}, separated by {separator!r}"
    said += ", with decimal commas" * has_commas
    said += ", without the first column, which has no name" * skipped
    if gaps := [line for line in empty if data[0].line < line < data[-1].line]:
        said += f", without {len(gaps)} empty line(s) from line {gaps[0]} on"
    return Table(names[skipped:], column, lambda i: f"line {data[i].line}"), said
