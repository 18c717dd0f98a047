"""The rules that every graph keeps. A breach is a fault in the compiler or in an operator."""

from __future__ import annotations

from onnxite.graph import nodes
from onnxite.graph.tensor import Tensor
from onnxite.loops.ir import free_variables
from onnxite.symbolic import Expr, Var


def _symbols(*tensors: Tensor) -> set[Var]:
    return {v for x in tensors for dim in x.shape if isinstance(dim, Expr) for v in dim.free}


def _needed_symbols(node: nodes.Node) -> set[Var]:
    if isinstance(node, nodes.Handwritten):
        used = set(free_variables(node.body)) - {node.task, *[b.address for b in node.buffers]}
    else:
        used = {v for expr in node.expressions for v in expr.free}
    if isinstance(node, nodes.Compute):
        used -= set(node.axes)
    if isinstance(node, nodes.Contract):
        used -= {*node.loop_axes, node.total}
    return used | (_symbols(*node.outputs) - set(node.binds))


def _verify(region: nodes.Region, defined: set[Tensor | Var]) -> None:
    def expect(values: list[Tensor], user: object) -> None:
        for x in values:
            assert x.constant is not None or x in defined, f"{user} uses {x} before it is defined"

    for node in region.nodes:
        expect(node.inputs(), node.origins)
        unbound = _needed_symbols(node) - defined
        assert not unbound, f"{node.origins} uses {unbound} before they are bound"
        if isinstance(node, nodes.Compute):
            assert node.body.dtype is node.output.dtype, f"{node.origins} changed its type"
        own: list[Tensor | Var] = []
        if isinstance(node, nodes.Loop):
            own = [node.counter, *node.states, *_symbols(*node.states)]
        for inner in node.regions:
            _verify(inner, defined | set(own))
        assert defined.isdisjoint(node.outputs), f"{node.origins} defines a tensor again"
        defined.update(node.outputs, node.binds)
    expect(list(region.results), "a result")


def verify(graph: nodes.Graph) -> None:
    """Every tensor and symbol is defined once, before its use, and in scope."""
    _verify(graph.body, {nodes.MAX_MEMORY, *graph.inputs, *_symbols(*graph.inputs)})
