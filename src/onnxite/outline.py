"""A model's file without the data of its large tensors, found by a walk of protobuf's wire format.

It needs no `onnx`, since the cache's key calls for it before anything is known to need compiling.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import PurePath
from typing import BinaryIO, NamedTuple

SMALLEST_FILE = 4 << 20  # a smaller one is read at once
_FEWEST_BYTES = 1 << 16  # of a message that is looked into, and of data that is left out
_MOST_IN_ATTRIBUTE = 64  # fields; more are a list of numbers, which would be slow to walk
_DEEPEST = 100  # as protobuf's own parser goes

# From onnx.proto: for each message, the numbers of the fields that lead to dense tensors.
_LEADS = {
    "ModelProto": {7: "GraphProto", 25: "FunctionProto"},
    "FunctionProto": {7: "NodeProto"},
    "GraphProto": {1: "NodeProto", 5: "TensorProto"},
    "NodeProto": {5: "AttributeProto"},
    "AttributeProto": {5: "TensorProto", 6: "GraphProto", 11: "GraphProto"},
}
_DIMS, _DATA_TYPE, _FLOAT_DATA, _NAME, _RAW_DATA = 1, 2, 4, 8, 9
_DOC_STRING, _DATA_LOCATION, _METADATA = 12, 14, 16
_FLOAT = 1
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


class _MalformedError(Exception):
    pass


class _Field(NamedTuple):
    number: int
    start: int
    length_at: int  # where its tag ends
    body: int  # for a field that is not delimited, this is its end
    end: int
    value: int | None  # of a varint


def _varint(number: int) -> bytes:
    count = max(-(-number.bit_length() // 7), 1)
    return bytes(number >> 7 * i & 127 | 128 * (i < count - 1) for i in range(count))


class _Walk:
    def __init__(self, file: BinaryIO, stand_in: Callable[[int, int], bytes]) -> None:
        self._file, self._stand_in = file, stand_in

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        if len(content := self._file.read(end - start)) < end - start:
            raise _MalformedError
        return content

    def _number(self, start: int) -> tuple[int, int]:
        """A varint, and its end."""
        self._file.seek(start)
        number = 0
        for place, byte in enumerate(self._file.read(10)):
            number |= (byte & 127) << 7 * place
            if byte < 128:
                return number, start + place + 1
        raise _MalformedError

    def _fields(self, start: int, end: int) -> Iterator[_Field]:
        while start < end:
            tag, after = self._number(start)
            value = None
            if tag & 7 == _DELIMITED:
                length, body = self._number(after)
                stop = body + length
            elif tag & 7 == _VARINT:
                value, stop = self._number(after)
                body = stop
            elif tag & 7 in _FIXED_BYTES:
                body = stop = after + _FIXED_BYTES[tag & 7]
            else:
                raise _MalformedError
            if stop > end:
                raise _MalformedError
            yield _Field(tag >> 3, start, after, body, stop, value)
            start = stop

    def _tensor(self, start: int, end: int) -> bytes:
        """Its data is left out if that is one field which holds the elements as they are."""
        data, element = None, None
        for field in self._fields(start, end):
            if field.number == _DATA_TYPE:
                element = field.value
            elif field.number in (_RAW_DATA, _FLOAT_DATA) and data is None:
                data = field
            elif field.number not in (_DIMS, _NAME, _DOC_STRING, _METADATA) and (
                (field.number, field.value) != (_DATA_LOCATION, 0)
            ):
                return self._read(start, end)
        is_plain = data and (data.number == _RAW_DATA or element == _FLOAT)
        if data is None or not is_plain or data.end - data.body < _FEWEST_BYTES:
            return self._read(start, end)
        rest = self._read(start, data.start) + self._read(data.end, end)
        return rest + self._stand_in(data.body, data.end - data.body)

    def message(self, kind: str, start: int, end: int, depth: int = 0) -> bytes:
        if kind == "TensorProto":
            return self._tensor(start, end)
        if depth > _DEEPEST:
            raise _MalformedError
        leads, parts = _LEADS[kind], list[bytes]()
        fields: Iterable[_Field] = self._fields(start, end)
        if kind == "AttributeProto":
            fields = list(islice(fields, _MOST_IN_ATTRIBUTE))
            # Protobuf would merge two tensors into one.
            tensors = sum(leads.get(field.number) == "TensorProto" for field in fields)
            if len(fields) == _MOST_IN_ATTRIBUTE or tensors > 1:
                fields = []
        for field in fields:
            if field.number in leads and field.end - field.body >= _FEWEST_BYTES:
                inner = self.message(leads[field.number], field.body, field.end, depth + 1)
                parts += [self._read(start, field.length_at), _varint(len(inner)), inner]
                start = field.end
        return b"".join([*parts, self._read(start, end)])


def outline(file: BinaryIO, stand_in: Callable[[int, int], bytes]) -> bytes | None:
    """In place of each large tensor's data come the fields that `stand_in` gives for its offset and
    length. None for a file that is small, or is not plainly a serialized model.
    """
    size = os.fstat(file.fileno()).st_size
    if size < SMALLEST_FILE:
        return None
    try:
        is_binary = file.read(1) == b"\x08"  # the IR version, with which every model starts
        return _Walk(file, stand_in).message("ModelProto", 0, size) if is_binary else None
    except _MalformedError:
        return None
    finally:
        file.seek(0)


def leaves_folder(location: str) -> bool:
    """Whether the name of a model's data file has a root or a drive, or climbs."""
    path = PurePath(os.path.normpath(location))
    return bool(path.anchor) or path.parts[:1] == ("..",)
