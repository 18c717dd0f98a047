"""Einsum, as a series of contractions of two operands each."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onnxite import symbolic as sym
from onnxite.graph import Tensor, broadcast_read, broadcast_shapes, compute, cond, require, same
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.limits import limit_cases
from onnxite.ops.support.operands import widened
from onnxite.symbolic import Dim, Expr

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_MOST_ORDERED_LATE = 4  # operands: every order of theirs that may be the best is compiled
_DOUBTED_FACTOR = 1.5  # by which another pair must be cheaper than the likely one


class _Operand(NamedTuple):
    tensor: Tensor
    labels: list[str]


def _labels(term: str, hidden: int) -> list[str]:
    """One label for each axis. Those of an ellipsis are numbered from its end, so they line up."""
    head, dots, tail = term.partition("...")
    return [*head, *[str(i) for i in reversed(range(hidden if dots else 0))], *tail]


def _parse(equation: str, inputs: Sequence[Tensor]) -> tuple[list[_Operand], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(all(map(_TERM.fullmatch, [*terms, right])), f"{equation!r} is no equation")
    require(len(terms) == len(inputs), f"{equation!r} does not take {len(inputs)} inputs")
    operands = []
    for term, x in zip(terms, inputs, strict=True):
        operands.append(_Operand(x, _labels(term, x.rank - len(term.replace("...", "")))))
        require(len(operands[-1].labels) == x.rank, f"{term!r} does not fit the rank", x)
    used = [label for operand in operands for label in operand.labels]
    if not arrow:
        right = "..." + "".join(sorted(c for c in used if c.isalpha() and used.count(c) == 1))
    result = _labels(right, len({label for label in used if label.isdigit()}))
    is_valid = len(set(result)) == len(result) and set(result) <= set(used)
    require(is_valid, f"the result of {equation!r} repeats a label or has one of its own")
    return operands, result


def _sizes(operands: Sequence[_Operand]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            same(size, x.shape[labels.index(label)], f"the axes {label!r} differ", x)
            shapes = [[sizes.get(label, 1)], [size]]
            (sizes[label],) = broadcast_shapes(shapes, *[operand.tensor for operand in operands])
    return sizes


def _contract(group: Sequence[_Operand], kept: list[str], sizes: Mapping[str, Dim]) -> _Operand:
    """The product of the operands, summed over all labels but `kept`."""
    summed = [label for label in _union(group) if label not in kept]

    def term(*at: Expr) -> Expr:
        where = dict(zip([*kept, *summed], at, strict=True))
        factors = (
            broadcast_read(x, [sizes[c] for c in labels], [where[c] for c in labels])
            for x, labels in group
        )
        return functools.reduce(Expr.__mul__, factors)

    def element(*at: Expr) -> Expr:
        return sym.reduce("add", [sizes[c] for c in summed], lambda *k: term(*at, *k))

    return _Operand(compute([sizes[c] for c in kept], element), kept)


def _union(operands: Sequence[_Operand], among: Collection[str] | None = None) -> list[str]:
    labels = dict.fromkeys(label for operand in operands for label in operand.labels)
    return [label for label in labels if among is None or label in among]


@onnx_op("Einsum", since=12)
@widened
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    """Open in the spec: an axis of size 1 broadcasts, whether a letter or an ellipsis names it."""
    operands, result = _parse(equation, inputs)
    require(len({x.dtype for x in inputs}) == 1, "the inputs' types differ", *inputs)
    limit_cases(math.comb(len(inputs), 2), "pairs of operands")
    sizes = _sizes(operands)

    def merged(operands: Sequence[_Operand], chosen: Sequence[int]) -> _Operand:
        group = [operands[i] for i in chosen]
        others = [operand for i, operand in enumerate(operands) if i not in chosen]
        kept = _union(group, among={*result, *_union(others)}) if others else result
        return _contract(group, kept, sizes)

    def contracted(operands: Sequence[_Operand]) -> list[Tensor]:
        """The cheapest pair goes next. Among a few operands, the run finds which that is."""
        if len(operands) == 1:
            return [operands[0].tensor]
        spans = {
            pair: [sizes[c] for c in _union([operands[i] for i in pair])]
            for pair in itertools.combinations(range(len(operands)), 2)
        }
        pairs = sorted(
            spans, key=lambda p: math.prod(sym.estimate(n, ample=True) for n in spans[p])
        )

        def after(pair: tuple[int, int]) -> list[Tensor]:
            others = [operand for i, operand in enumerate(operands) if i not in pair]
            return contracted([*others, merged(operands, pair)])

        def cheapest(pairs: Sequence[tuple[int, int]]) -> list[Tensor]:
            first, *others = (sym.rough_product(spans[pair]) for pair in pairs)
            is_first = sym.all_of(first <= _DOUBTED_FACTOR * other for other in others)
            return cond(is_first, lambda: after(pairs[0]), lambda: cheapest(pairs[1:]))

        labels = [set(operand.labels) for operand in operands]
        joined = [(i, j) for i, j in pairs if labels[i] & labels[j] - set(result)]
        is_open = len(inputs) <= _MOST_ORDERED_LATE and len(joined) > 1
        return cheapest(joined) if is_open else after(pairs[0])

    # Labels that only one operand has are summed away first.
    for i in range(len(operands)):
        operands[i] = merged(operands, [i])
    return contracted(operands)[0]
