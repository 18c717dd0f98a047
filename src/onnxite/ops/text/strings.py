"""Operators on strings and encoded images. All but the counting of n-grams run on the host."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import bool_, float32, int64, string, uint8
from onnxite.graph import (
    Tensor,
    Writable,
    broadcast_shapes,
    compute,
    constant,
    handwritten,
    host,
    require,
)
from onnxite.graph.tensor import stored
from onnxite.host.patterns import compiled_pattern
from onnxite.loops import Builder
from onnxite.ops.movement.reshaping import view
from onnxite.ops.registry import onnx_op
from onnxite.ops.text.lookup import KeySearch, codes_of, positions_among
from onnxite.symbolic import Expr, as_index


def _require_strings(*inputs: Tensor) -> None:
    require(all(x.dtype is string for x in inputs), "expected strings", *inputs)


@onnx_op("StringConcat", since=20)
def string_concat(a: Tensor, b: Tensor) -> Tensor:
    _require_strings(a, b)
    shape = broadcast_shapes([a.shape, b.shape], a, b)
    return host("onnx.string_concat", [a, b], [(string, shape)])[0]


@onnx_op("StringSplit", since=20)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    """Open in the spec: whitespace is the space, U+0020, alone."""
    _require_strings(x)
    outputs = [(string, (*x.shape, None)), (int64, x.shape)]
    return tuple(
        host("onnx.string_split", [x], outputs, {"delimiter": delimiter, "most": maxsplit})
    )


@onnx_op("StringNormalizer", since=10)
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: bool = False,
    stopwords: Sequence[str] = (),
    locale: str = "",
) -> Tensor:
    """Open in the spec: case follows Unicode's rules, one character for one, whatever `locale`."""
    _require_strings(x)
    require(x.rank == 1 or (x.rank == 2 and sym.equal(x.shape[0], 1)), "expected [C] or [1, C]", x)
    require(case_change_action in ("NONE", "LOWER", "UPPER"), f"{case_change_action!r} is unknown")
    attributes = {
        "case": case_change_action,
        "stopwords": list(stopwords),
        "exact": bool(is_case_sensitive),
    }
    shape = (*[1] * (x.rank - 1), None)
    return host("onnx.string_normalizer", [x], [(string, shape)], attributes)[0]


@onnx_op("RegexFullMatch", since=20)
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    _require_strings(x)
    compiled_pattern(pattern)  # a bad one is an error now, not at the first run
    return host("onnx.regex_full_match", [x], [(bool_, x.shape)], {"pattern": pattern})[0]


@onnx_op("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Tensor,
    *,
    mark: bool,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Tensor:
    """Open in the spec: of alternatives that match at one place the longest wins. If no text has
    a token, there are no marks either.
    """
    _require_strings(x)
    require(bool(separators) != bool(tokenexp), "expected either separators or tokenexp")
    for pattern in (*separators, tokenexp):
        compiled_pattern(pattern)
    attributes = {
        "separators": list(separators), "token": tokenexp, "shortest": mincharnum,
        "mark": bool(mark), "padding": pad_value,
    }  # fmt: skip
    return host("microsoft.tokenizer", [x], [(string, (*x.shape, None))], attributes)[0]


@onnx_op("ImageDecoder", since=20)
def image_decoder(encoded: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    require(encoded.dtype is uint8 and encoded.rank == 1, "expected a vector of bytes", encoded)
    require(pixel_format in ("RGB", "BGR", "Grayscale"), f"{pixel_format!r} is unknown")
    shape = (None, None, 1 if pixel_format == "Grayscale" else 3)
    return host("onnx.image_decoder", [encoded], [(uint8, shape)], {"pixels": pixel_format})[0]


def _trie(
    words: Sequence[int], starts: Sequence[int], lengths: range, size: int
) -> tuple[KeySearch, list[int]]:
    """The n-grams of a pool. An edge's key is `node * size + word`, and edge e leads to node e + 1.
    Also gives the number of the n-gram that each edge completes, or -1.
    """
    edges: dict[int, int] = {}
    ends: dict[int, int] = {}
    numbers = itertools.count()
    for n, (start, stop) in enumerate(zip(starts, [*starts[1:], len(words)], strict=True), 1):
        is_whole = 0 <= start <= stop <= len(words) and (stop - start) % n == 0
        require(is_whole, f"the pool's {n}-grams are incomplete")
        for first in range(start, stop, n):
            number, edge = next(numbers), -1
            if n in lengths:
                for word in words[first : first + n]:
                    edge = edges.setdefault((edge + 1) * size + word, len(edges))
                ends[edge] = number
    return KeySearch(np.array(list(edges))), [ends.get(e, -1) for e in edges.values()]


@onnx_op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    require(mode in ("TF", "IDF", "TFIDF"), f"mode {mode!r} is unknown")
    require(x.rank <= 2, "expected [C] or [N, C]", x)
    require(
        0 < min_gram_length <= max_gram_length and max_skip_count >= 0, "the lengths do not fit"
    )
    pool = (
        constant(np.array(pool_strings, object), string)
        if pool_strings
        else constant(pool_int64s, int64)
    )
    assert pool.constant is not None
    _, firsts, numbered = np.unique(codes_of(pool), return_index=True, return_inverse=True)
    lengths, size = range(min_gram_length, max_gram_length + 1), len(firsts)
    edges, completed = _trie(numbered.tolist(), ngram_counts, lengths, size)
    rows, length = x.shape if x.rank == 2 else (1, x.size)
    words = positions_among(
        stored(np.asarray(pool.constant)[firsts], pool.dtype), view(x, [rows, length])
    )
    width = max(ngram_indexes, default=-1) + 1
    ends, grams = constant(completed, int64), max(completed, default=-1) + 1
    require(
        len(ngram_indexes) >= grams and min(ngram_indexes, default=0) >= 0,
        "ngram_indexes does not fit the pool",
    )
    require(not weights or len(weights) >= grams, "weights does not fit the pool")
    columns = constant(ngram_indexes, int64)
    worth = constant(weights if weights and mode != "TF" else np.ones(grams), float32)

    def write(b: Builder, row: Expr, counts: Writable) -> None:
        skips = sym.minimum(max_skip_count + 1 if max_gram_length > 1 else 1, length)
        with b.loop(skips) as skip, b.loop(length) as start:
            node = b.variable(0, "node")
            with b.loop(max_gram_length) as n:
                at = b.let(start + n * (skip + 1))
                b.break_if(at >= length)
                word = b.let_index(words[row, at])
                b.break_if(word < 0)
                edge = edges.find(b, node * size + word)
                b.break_if(edge < 0)
                b.assign(node, edge + 1)
                gram = b.let_index(ends[edge])
                with b.when((gram >= 0) & ((n > 0) | sym.equal(skip, 0))):  # a word counts once
                    cell = (row, b.let(columns[gram]))
                    counts[cell] = worth[gram] if mode == "IDF" else counts[cell] + worth[gram]

    zeros = compute((rows, width), lambda *_: sym.const(0, float32))
    (counts,) = handwritten(write, [zeros], tasks=rows, work=64 * as_index(length))
    return view(counts, [rows, width] if x.rank == 2 else [width])
