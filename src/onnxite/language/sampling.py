"""Choosing a token from logits.

A step leaves the CPU's caches cold, and then even a dozen NumPy calls cost too much. So the work is
one compiled graph. It is in ONNX's text syntax, which the compile cache serves with no compiler.

As in transformers, the order is penalty, temperature, top-k, top-p, min-p.
"""

from __future__ import annotations

import random
from functools import lru_cache
from string import Template

import numpy as np

from onnxite.api import compile
from onnxite.dtypes import Array
from onnxite.errors import RunError
from onnxite.language.settings import Settings
from onnxite.model import Model

_BLOCK = 64  # tokens; a search goes through the blocks first, and then within a few of them
_KNOBS = ("penalty", "coldness", "top_p", "min_p", "floor", "draw", "second_draw")
_FLOOR, _DRAW, _SECOND_DRAW = map(_KNOBS.index, ("floor", "draw", "second_draw"))
_COLDNESS_RANGE = 1e-30, 1e30  # float32 must hold it, as neither 0 nor infinity

# It gives the token; or minus the weight of one that is rejected; or NaN for broken logits.
_GRAPH = Template("""
<ir_version: 10, opset_import: ["": 21]>
sample ($element[$size] logits, bool[$size] seen, float[$knob_count] knobs) => (double[1] answer)
<int64[1] first = {0}, int64[1] second = {1}, int64 along = {0}, int64[1] flat = {-1},
 int64[2] pads = {0, $padding}, int64[2] grid = {$blocks, $block}, int64[1] block = {$block},
 int64[1] k = {$k}, int64[1] some = {$some}, float zero = {0}, float one = {1}>
{
    $knobs = Split<num_outputs = $knob_count>(knobs)
    wide = Cast<to = 1>(logits)
    minus_one = Neg(one)
    lowest = Div(minus_one, zero)
    padded = Pad(wide, pads, lowest)
    raw = Reshape(padded, grid)
    seen_padded = Pad(seen, pads)
    marks = Reshape(seen_padded, grid)
    $penalize
    maxima = ReduceMax<keepdims = 0>(scores, second)
    top = ReduceMax(maxima)
    $choose
    zero_or_nan = Sub(top, top)
    poison = Cast<to = 11>(zero_or_nan)
    answer = Add(outcome, poison)
}""")

# These two are applied to the whole, and again to the few rows that are gathered. So each result
# has one reader, and is never stored.
_PENALIZE = Template("""
    ${result}_is_negative = Less($raw, zero)
    ${result}_inverse = Reciprocal(penalty)
    ${result}_factor = Where(${result}_is_negative, penalty, ${result}_inverse)
    ${result}_lowered = Mul($raw, ${result}_factor)
    $result = Where($marks, ${result}_lowered, $raw)""")
_KEEP = Template("""
    ${result}_is_above = Greater($weights, floor)
    ${result}_is_likely = GreaterOrEqual($weights, min_p)
    ${result}_is_kept = And(${result}_is_above, ${result}_is_likely)
    $result = Where(${result}_is_kept, $weights, zero)""")
_SPARE = Template("$result = Identity($raw)")

# Draws an index in proportion to `weights`: the first whose running sum reaches the target.
_DRAW_INDEX = Template("""
    ${index}_sums = CumSum($weights, along)
    ${index}_total = Gather(${index}_sums, flat)
    ${index}_target = Mul(${index}_total, $draw)
    ${index}_is_short = Less(${index}_sums, ${index}_target)
    ${index}_ones = Cast<to = 7>(${index}_is_short)
    $index = ReduceSum(${index}_ones)""")

# The k best tokens lie in the k blocks with the highest maxima.
_AMONG_BEST = Template(f"""
    unused, leaders = TopK(maxima, some)
    raw_rows = Gather(raw, leaders)
    marked_rows = Gather(marks, leaders)
    $penalize
    candidates = Reshape(rows, flat)
    best, places = TopK(candidates, k)
    below = Sub(best, top)
    cooled = Mul(below, coldness)
    weights = Exp(cooled)
    before = CumSum<exclusive = 1>(weights, along)
    total = ReduceSum(weights)
    nucleus = Mul(total, top_p)
    is_inside = LessOrEqual(before, nucleus)
    is_likely = GreaterOrEqual(weights, min_p)
    is_kept = And(is_inside, is_likely)
    kept = Where(is_kept, weights, zero)
    {_DRAW_INDEX.substitute(index="rank", weights="kept", draw="draw")}
    place = Gather(places, rank)
    row = Div(place, block)
    column = Mod(place, block)
    leader = Gather(leaders, row)
    start = Mul(leader, block)
    chosen = Add(start, column)
    outcome = Cast<to = 11>(chosen)""")

# Top-p with no sort. A token is drawn from all above a floor, and is rejected if the likelier ones
# already fill the nucleus. That rules out all that are no likelier, so it becomes the next floor.
_AMONG_ALL = f"""
    below = Sub(scores, top)
    cooled = Mul(below, coldness)
    weights = Exp(cooled)
    {_KEEP.substitute(result="kept", weights="weights")}
    shares = ReduceSum<keepdims = 0>(kept, second)
    {_DRAW_INDEX.substitute(index="row", weights="shares", draw="draw")}
    rows = Gather(weights, row)
    line = Reshape(rows, flat)
    {_KEEP.substitute(result="within", weights="line")}
    {_DRAW_INDEX.substitute(index="column", weights="within", draw="second_draw")}
    start = Mul(row, block)
    chosen = Add(start, column)
    weight = Gather(within, column)
    every = Reshape(weights, flat)
    is_likelier = Greater(every, weight)
    likelier = Where(is_likelier, every, zero)
    before = ReduceSum(likelier)
    total = ReduceSum(every)
    nucleus = Mul(total, top_p)
    is_outside = Greater(before, nucleus)
    token = Cast<to = 11>(chosen)
    negated = Neg(weight)
    rejected = Cast<to = 11>(negated)
    outcome = Where(is_outside, rejected, token)"""


@lru_cache(maxsize=16)
def _compiled(element: str, size: int, penalizes: bool, top_k: int) -> Model:
    blocks = -(-size // _BLOCK)
    penalize = (_PENALIZE if penalizes else _SPARE).substitute
    of_rows = penalize(result="rows", raw="raw_rows", marks="marked_rows")
    text = _GRAPH.substitute(
        element={"float32": "float", "float64": "double"}.get(element, element),
        size=size,
        block=_BLOCK,
        blocks=blocks,
        k=top_k,
        some=min(top_k, blocks),
        padding=-size % _BLOCK,
        knobs=", ".join(_KNOBS),
        knob_count=len(_KNOBS),
        penalize=penalize(result="scores", raw="raw", marks="marks"),
        choose=_AMONG_BEST.substitute(penalize=of_rows) if top_k else _AMONG_ALL,
    )
    return compile(text.encode(), threads=1)


def _not_finite() -> RunError:
    return RunError("the model gave logits that are NaN or infinite")


class Sampler:
    """Chooses the tokens of one sequence. Each `row` of a batch has its own random numbers."""

    def __init__(self, settings: Settings, prompt: list[int], size: int, row: int = 0) -> None:
        self._penalizes = settings.repetition_penalty != 1
        self._is_argmax = settings.is_greedy and not self._penalizes
        self._seen = np.zeros(size, bool)
        self._seen[prompt] = True
        top_k = 1 if settings.is_greedy else settings.top_k
        self._top_k = int(top_k) if top_k < size else 0
        least, most = _COLDNESS_RANGE
        coldness = 1 / min(max(settings.temperature, least), most)
        self._knobs = np.zeros(len(_KNOBS), np.float32)
        self._knobs[:_FLOOR] = settings.repetition_penalty, coldness, settings.top_p, settings.min_p
        # Cold, a memoryview takes a number far sooner than an array does.
        self._set_seen, self._set_knobs = self._seen.data, self._knobs.data.cast("B").cast("f")
        seed = None if settings.seed is None else f"{settings.seed} {row}"
        self._uniform = random.Random(seed).random
        self._model: Model | None = None

    def __call__(self, logits: Array) -> int:
        if self._is_argmax:
            token = int(logits.argmax())  # a NaN wins
            if logits.item(token) * 0 != 0:
                raise _not_finite()
            return token
        if self._model is None:
            self._model = _compiled(logits.dtype.name, len(logits), self._penalizes, self._top_k)
        knobs, answer = self._set_knobs, 0.0
        while True:
            knobs[_FLOOR] = -answer
            knobs[_DRAW], knobs[_SECOND_DRAW] = 1 - self._uniform(), 1 - self._uniform()
            answer = self._model(logits, self._seen, self._knobs).item()
            if answer >= 0:
                self._set_seen[int(answer)] = True
                return int(answer)
            if answer != answer:
                raise _not_finite()
