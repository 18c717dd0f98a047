"""What decoders use around a model: banning repeats, copying from the source, and aligning."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import float32, int8, int32, int64
from onnxite.graph import Tensor, Writable, bind, compute, concat, handwritten, require, same
from onnxite.loops import Builder
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_all, scalar
from onnxite.symbolic import Combiner, Dim, Expr, as_dim, as_index

_DIAGONAL, _UP, _LEFT = range(3)


def _repeating(tokens: Tensor, length: Dim, size: int) -> Tensor:
    """Whether each n-gram in the first `length` of `tokens` begins as those end."""
    count = as_dim(sym.maximum(length - size + 1, 0))

    def repeats(n: Expr, i: Expr) -> Expr:
        alike = lambda k: sym.equal(tokens[n, i + k], tokens[n, count + k])
        return sym.reduce("min", [size - 1], alike)

    return compute([tokens.shape[0], count], repeats)


def without_repeats(
    scores: Tensor, tokens: Tensor, length: Dim, size: int, banned: float
) -> Tensor:
    """Ban each token that would repeat `size` in a row, after the first `length` of `tokens`."""
    (rows, words), repeating = scores.shape, _repeating(tokens, length, size)

    def write(b: Builder, n: Expr, y: Writable) -> None:
        with b.loop(repeating.shape[1]) as i, b.when(repeating[n, i]):
            word = b.let_index(tokens[n, i + size - 1])
            with b.when(sym.within(word, words)):
                y[n, word] = banned

    return handwritten(write, [scores], tasks=rows, work=repeating.shape[1])[0]


@onnx_op("NGramRepeatBlock", domain=DOMAIN)
def ban_repeats(tokens: Tensor, scores: Tensor, *, ngram_size: int) -> Tensor:
    require(ngram_size > 0, "ngram_size must be positive")
    require(tokens.rank == scores.rank == 2, "expected matrices", tokens, scores)
    same(tokens.shape[0], scores.shape[0], "the batches differ", tokens, scores)
    repeating = _repeating(tokens, tokens.shape[1], ngram_size)
    last = lambda n, i: sym.select(repeating[n, i], tokens[n, i + ngram_size - 1], 0)
    known = lambda token: sym.within(as_index(token), scores.shape[1])
    require_all(compute(repeating.shape, last), known, "a token is out of range", scores)
    return without_repeats(scores, tokens, tokens.shape[1], ngram_size, float("-inf"))


def _accepted(source: Tensor, predicted: Tensor, start: Expr) -> Tensor:
    """The predictions up to and including the first that departs from the source."""
    require(predicted.rank == 1, "expected a vector", predicted)
    rest = predicted.shape[0] - 1
    fits = sym.within(start, source.shape[0] + 1) & sym.equal(source.shape[0] - start, rest)
    require(fits, "expected one more prediction than the source has left", source, predicted)
    offset = source.shape[0] - rest
    departure = lambda i: sym.select(sym.equal(predicted[i], source[offset + i]), rest, i)
    count = sym.minimum(as_index(sym.reduce("min", [rest], departure)), rest) + 1
    return compute([bind(count)], lambda i: predicted[i])


@onnx_op("BifurcationDetector", domain=DOMAIN)
def bifurcation(
    source: Tensor,
    current: Tensor,
    previous: Tensor,
    predicted: Tensor | None = None,
    *,
    min_ngram_size: int = 1,
    max_ngram_size: int = 3,
) -> tuple[Tensor, Tensor]:
    """Open in the spec: the index is of the token after the match, from which the next step
    copies. The longest n-gram that occurs in the source decides.
    """
    require(0 < min_ngram_size <= max_ngram_size, "the sizes of the n-grams are out of order")
    require(source.rank == current.rank == 1, "expected vectors", source, current)
    start, tokens = as_index(scalar(previous)), current
    if predicted is not None:
        tokens = concat([current, _accepted(source, predicted, start)], 0)
    (size,), (length,) = source.shape, tokens.shape

    def overlap(last: Expr) -> Expr:
        """How many of the last tokens the source has, up to and including `last`."""
        most = sym.minimum(sym.minimum(last + 1, length), max_ngram_size)
        unlike = lambda k: sym.select(sym.equal(source[last - k], tokens[length - 1 - k]), most, k)
        return sym.minimum(as_index(sym.reduce("min", [most], unlike)), most)

    overlaps = compute([size], overlap)
    longest = compute((), lambda: sym.reduce("max", [size], lambda i: overlaps[i]))

    def match(end: Combiner, otherwise: Dim) -> Tensor:
        term = lambda i: sym.select(sym.equal(overlaps[i], longest[()]), i, otherwise)
        return compute((), lambda: sym.reduce(end, [size], term))

    first, last = match("min", size), match("max", 0)
    is_found = (longest[()] >= min_ngram_size) & sym.equal(first[()], last[()])
    return tokens, compute(previous.shape, lambda *_: sym.select(is_found, last[()] + 1, -1))


@onnx_op("DynamicTimeWarping", domain=DOMAIN)
def dynamic_time_warping(x: Tensor) -> Tensor:
    """Open in the spec: as in Whisper, a point is reached from the previous column unless one
    other way is cheaper than both the rest.
    """
    fits = x.rank == 2 or (x.rank == 3 and sym.equal(x.shape[0], 1))
    require(fits & (x.dtype is float32), "expected one matrix of float32", x)
    rows, columns = x.shape[-2:]
    costs = view(x, [rows, columns])

    def write(
        b: Builder, _: Expr, totals: Writable, moves: Writable, path: Writable, count: Writable
    ) -> None:
        with b.loop(rows) as i, b.loop(columns) as j:
            diagonal, up, left = (b.let(totals[at]) for at in ((i, j), (i, j + 1), (i + 1, j)))
            is_diagonal, is_up = (diagonal < up) & (diagonal < left), (up < diagonal) & (up < left)
            best = sym.select(is_diagonal, diagonal, sym.select(is_up, up, left))
            totals[i + 1, j + 1] = best + costs[i, j]
            move = sym.select(is_diagonal, _DIAGONAL, sym.select(is_up, _UP, _LEFT))
            moves[i, j] = sym.cast(move, int8)
        row, column, steps = (b.variable(as_index(n)) for n in (rows - 1, columns - 1, 0))
        with b.forever():
            b.break_if((row < 0) | (column < 0))
            path[0, steps], path[1, steps] = sym.cast(row, int32), sym.cast(column, int32)
            move = b.let(moves[row, column])
            b.assign(row, sym.select(sym.equal(move, _LEFT), row, row - 1))
            b.assign(column, sym.select(sym.equal(move, _UP), column, column - 1))
            b.assign(steps, steps + 1)
        count[()] = steps

    def unreached(i: Expr, j: Expr) -> Expr:
        return sym.select(sym.equal(i + j, 0), sym.const(0, float32), float("inf"))

    start = compute([rows + 1, columns + 1], unreached)
    results = (int8, [rows, columns]), (int32, [2, rows + columns]), (int64, ())
    *_, backward, count = handwritten(write, [start, *results], work=rows * columns)
    length = bind(count[()], likely=rows + columns)
    return compute([2, length], lambda axis, step: backward[axis, length - 1 - step])
