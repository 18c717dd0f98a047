"""Operators on strings."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from onnxite.dtypes import Array
from onnxite.host import host_op
from onnxite.host.patterns import compiled_pattern

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"
_SPACES = re.compile(" +")


def _padded(rows: Sequence[Sequence[str]], shape: Sequence[int], padding: str) -> Array:
    """Lists of unequal length, as a last axis after `shape`."""
    width = max(map(len, rows), default=0)
    result = np.full((len(rows), width), padding, object)
    for row, words in zip(result, rows, strict=True):
        row[: len(words)] = words
    return result.reshape(*shape, width)


@host_op("onnx.string_concat")
def concat(a: Array, b: Array) -> Array:
    return np.asarray(np.add(a, b), object)


def _words(text: str, most: int) -> list[str]:
    if not (stripped := text.strip(" ")):
        return []
    return _SPACES.split(stripped, max(most, 0)) if most else [stripped]


@host_op("onnx.string_split")
def split(x: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    rows = [
        text.split(delimiter, most) if delimiter and text else _words(text, most) for text in x.flat
    ]
    counts = np.array([len(row) for row in rows], np.int64).reshape(x.shape)
    return _padded(rows, x.shape, ""), counts


@host_op("onnx.string_ranks")
def ranks(x: Array) -> Array:
    """Integers that are ordered as the strings are."""
    return np.unique(x.ravel(), return_inverse=True)[1].astype(np.int64).reshape(x.shape)


def _recased(text: str, change: Callable[[str], str]) -> str:
    if text.isascii():
        return change(text)
    return "".join(new if len(new := change(old)) == 1 else old for old in text)


@host_op("onnx.string_normalizer")
def normalize(x: Array, *, case: str, stopwords: Sequence[str], exact: bool) -> Array:

    def comparable(text: str) -> str:
        return text if exact else _recased(text, str.lower)

    dropped, change = set(map(comparable, stopwords)), {"LOWER": str.lower, "UPPER": str.upper}
    kept = [
        _recased(text, change.get(case, str)) for text in x.flat if comparable(text) not in dropped
    ]
    return _padded([kept or [""]], x.shape[:-1], "")


@host_op("onnx.regex_full_match")
def full_match(x: Array, *, pattern: str) -> Array:
    matches = map(compiled_pattern(pattern).fullmatch, x.flat)
    return np.array([match is not None for match in matches], bool).reshape(x.shape)


def _between(text: str, separator: str) -> list[str]:
    """As in ONNX Runtime, a separator that matches nothing takes the next character with it."""
    parts, start = [], 0
    for match in compiled_pattern(separator, longest=True).finditer(text):
        if match.start() >= start:
            parts.append(text[start : match.start()])
            start = max(match.end(), match.start() + 1)
    return [*parts, text[start:]]


@host_op("microsoft.tokenizer")
def tokenize(
    x: Array, *, separators: Sequence[str], token: str, shortest: int, mark: bool, padding: str
) -> Array:
    def tokens(text: str) -> list[str]:
        if token == "." or list(separators) == [""]:
            return list(text)
        found = [text]
        if token:
            found = [match[0] for match in compiled_pattern(token, longest=True).finditer(text)]
        for separator in separators:
            found = [part for piece in found for part in _between(piece, separator)]
        return [piece for piece in found if len(piece) >= max(shortest, 1)]

    rows = [tokens(text) for text in x.flat]
    if mark and any(rows):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    return _padded(rows, x.shape, padding)
