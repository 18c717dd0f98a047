"""Operators on strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxite.dtypes import Array
from onnxite.host import host_op
from onnxite.host.patterns import compiled_pattern

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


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


@host_op("onnx.string_split")
def split(x: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    rows: list[list[str]] = [
        str(text).split(delimiter or None, most) if text else [] for text in x.flat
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
    pattern = compiled_pattern(separator)
    return pattern.split(text)[:: pattern.groups + 1]


@host_op("microsoft.tokenizer")
def tokenize(
    x: Array, *, separators: Sequence[str], token: str, shortest: int, mark: bool, padding: str
) -> Array:
    def tokens(text: str) -> list[str]:
        found = [match[0] for match in compiled_pattern(token).finditer(text)] if token else [text]
        for separator in separators:
            found = [part for piece in found for part in _between(piece, separator)]
        kept = [piece for piece in found if len(piece) >= max(shortest, 1)]
        return [_START_OF_TEXT, *kept, _END_OF_TEXT] if mark else kept

    return _padded([tokens(text) for text in x.flat], x.shape, padding)
