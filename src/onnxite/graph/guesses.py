"""Better guesses at the inputs' sizes, from what the graph makes of them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite.graph import nodes
from onnxite.graph.tensor import Tensor
from onnxite.symbolic import Expr, Var, estimate, is_doubtful, is_op, walk

_FEWEST_POSITIONS = 64  # that a network is likely to leave of a signal or an image
_LARGEST_GUESS = 1 << 18


def revise_guesses(inputs: Sequence[Tensor], body: nodes.Region) -> None:
    """An axis that strides would shrink to nothing, as they do sound, is longer than it seemed."""
    dims = {d for node in body.walk() for x in node.outputs for d in x.shape if isinstance(d, Expr)}
    divided = [d for d in dims if len(d.free) == 1 and any(is_op(e, "floordiv") for e in walk(d))]
    for x in inputs:
        sizes = [d for d in x.shape if isinstance(d, Var) and not is_doubtful(d)]
        for size in sizes:
            shrunk = [d for d in divided if size in d.free and estimate(d) == 1]
            _raise(size, shrunk, round(_FEWEST_POSITIONS ** (1 / len(sizes))))


def _raise(size: Var, dims: Sequence[Expr], least: int) -> None:
    """Until each of `dims` that grows with it comes to `least`."""
    first, size.estimate = size.estimate, _LARGEST_GUESS
    growing = [d for d in dims if estimate(d) >= least]
    size.estimate = first
    while size.estimate < _LARGEST_GUESS and any(estimate(d) < least for d in growing):
        size.estimate *= 2
