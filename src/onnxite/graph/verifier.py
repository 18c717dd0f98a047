"""The rules that every graph keeps. A breach is a fault in the compiler or in an operator."""

from __future__ import annotations

from onnxite.graph import nodes
from onnxite.graph.graph import Graph
from onnxite.graph.tensor import Tensor
from onnxite.symbolic import Expr, Op, Var, find


def _symbols(*tensors: Tensor) -> set[Var]:
    return {v for x in tensors for dim in x.shape if isinstance(dim, Expr) for v in dim.free}


def _verify(region: nodes.Region, defined: set[Tensor | Var]) -> None:
    def expect(values: list[Tensor], user: object) -> None:
        for x in values:
            assert x.constant is not None or x in defined, f"{user} uses {x} before it is defined"

    for node in region.nodes:
        expect(node.inputs(), node.origins)
        unbound = (node.symbols_used | (_symbols(*node.outputs) - set(node.binds))) - defined
        assert not unbound, f"{node.origins} uses {unbound} before they are bound"
        is_unrounded = any(op.kind == "unrounded" for op in find(Op, *node.expressions))
        assert not is_unrounded, f"{node.origins} computes in half precision"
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


def verify(graph: Graph, when: str) -> None:
    """Every tensor and symbol is defined once, before its use, and in scope."""
    try:
        _verify(graph.body, {nodes.MAX_MEMORY, *graph.inputs, *_symbols(*graph.inputs)})
    except AssertionError as error:
        error.add_note(when)
        raise
