"""The loop that all searches share: choose a token for each row, and run the decoder on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxite import symbolic as sym
from onnxite.dtypes import float32, int32
from onnxite.graph import Tensor, bind, compute, loop, require
from onnxite.ops.microsoft.search.decoders import Decoding, Results
from onnxite.ops.reductions.reduction import reduce
from onnxite.ops.support.axes import replaced
from onnxite.ops.support.operands import require_shape, scalar
from onnxite.symbolic import Dim, Expr, as_index


@dataclass(frozen=True)
class Text:
    """What the rows hold so far."""

    sequences: Tensor  # [rows, the greatest length], with padding after `length`
    length: Dim
    added: Dim  # how many of those tokens are not the prompt's


@dataclass(frozen=True)
class Choice:
    """How the rows go on. The first state says which items of the batch have ended."""

    tokens: Tensor
    states: list[Tensor]
    parents: Tensor | None = None  # the row that each continues, if not itself
    record: Tensor | None = None  # is kept from every step


Chooser = Callable[[Tensor, Text, list[Tensor]], Choice]  # from logits and the last states


def length_limit(max_length: Tensor) -> Dim:
    return bind(scalar(max_length), max_length)


def last_logits(logits: Tensor, rows: Dim, vocab_size: int) -> Tensor:
    """[rows, vocabulary]. A positive `vocab_size` cuts off the decoder's padding."""
    require(logits.rank == 3 and logits.dtype.is_float, "logits must be floats of rank 3", logits)
    _, count, width = logits.shape
    require_shape(logits, "logits", rows, count, width)
    require((as_index(count) > 0) & (as_index(width) > 0), "the logits are empty", logits)
    require(as_index(width) >= vocab_size, "vocab_size is more than the logits hold", logits)
    shape = [rows, vocab_size if vocab_size > 0 else width]
    return compute(shape, lambda row, word: sym.cast(logits[row, count - 1, word], float32))


def generate(
    model: Decoding, choose: Chooser, initial: list[Tensor], limit: Dim, pad: int, vocab_size: int
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """The sequences, the last states, and the records, which are 0 for steps that were not run."""
    rows, given = model.prompt.shape
    require(as_index(limit) > given, "max_length must be more than the prompt's length", limit)
    caches = len(model.results) - 1
    first_logits = last_logits(model.results[0], rows, vocab_size)

    def advance(results: Results, text: Text, states: list[Tensor]) -> tuple[Choice, list[Tensor]]:
        logits = last_logits(results[0], rows, vocab_size)
        require_shape(logits, "logits", *first_logits.shape)
        choice = choose(compute(first_logits.shape, lambda *at: logits[at]), text, states)
        parents = compute([rows], lambda row: row) if choice.parents is None else choice.parents

        def token(row: Expr, i: Expr) -> Expr:
            new = sym.cast(choice.tokens[row], int32)
            return sym.select(sym.equal(i, text.length), new, text.sequences[parents[row], i])

        return choice, [compute([rows, limit], token), parents, *results[1:], *choice.states]

    def goes_on(choice: Choice) -> Expr:
        return ~reduce(choice.states[0], "min", [0], keepdims=False)[()]

    def reordered(cache: Tensor, parents: Tensor) -> Tensor:
        axis = model.row_axis
        fits = cache.rank > axis and sym.equal(cache.shape[axis], rows)
        require(fits, "a cache must have a row for each beam", cache)

        def element(*at: Expr) -> Expr:
            source = sym.select(as_index(model.beams) > 1, parents[at[axis]], at[axis])
            return cache[replaced(at, axis, source)]

        return compute(cache.shape, element)

    def body(trip: Expr, held: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
        sequences, parents, *rest = held
        past = [reordered(x, parents) for x in rest[:caches]]
        text = Text(sequences, given + trip + 1, trip + 1)
        results = model.step(sequences, text.length, past)
        choice, following = advance(results, text, rest[caches:])
        return goes_on(choice), following, [] if choice.record is None else [choice.record]

    padded = compute([rows, limit], lambda row, i: sym.branch(i < given, model.prompt[row, i], pad))
    first, held = advance(model.results, Text(padded, given, 0), initial)
    finals, stacks = loop(body, held, limit=limit - given - 1, start=goes_on(first))
    records = None if first.record is None else _joined(first.record, stacks[0], limit - given)
    return finals[0], finals[2 + caches :], records


def _joined(first: Tensor, later: Tensor, steps: Dim) -> Tensor:
    def element(step: Expr, *at: Expr) -> Expr:
        after = sym.branch(sym.within(step - 1, later.shape[0]), later[[step - 1, *at]], 0)
        return sym.select(step > 0, after, first[at])

    return compute([steps, *first.shape], element)
