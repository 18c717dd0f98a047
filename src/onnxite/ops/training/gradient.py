"""The Gradient operator."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite.graph import Tensor, require
from onnxite.graph.differentiation import gradients
from onnxite.ops.control.branching import contents
from onnxite.ops.control.subgraphs import Subgraph
from onnxite.ops.registry import onnx_op


@onnx_op("Gradient", domain="ai.onnx.preview.training")
def _gradient(
    *inputs: Tensor, forward: Subgraph, xs: Sequence[str], y: str, zs: Sequence[str] = ()
) -> tuple[Tensor, ...]:
    """`forward` is the part of the graph that leads from `xs` and `zs` to `y`.

    Open in the spec: where `y` is no scalar, this is the gradient of its sum. Operands that tie
    for a maximum or a minimum share the gradient equally.
    """
    require(len(inputs) == len(xs) + len(zs), "expected an input for each of xs and zs")
    variables, fixed = inputs[: len(xs)], inputs[len(xs) :]
    require(all(x.dtype.is_float for x in variables), "xs must be floats", *variables)
    function = lambda given: contents(forward.call([*given, *fixed])[0], repr(y))
    return tuple(gradients(function, variables))
