"""Where tensors cross into and out of native code: the inputs, and calls of host operators."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite.dtypes import int64
from onnxite.graph import Graph, Tensor, nodes
from onnxite.graph.tracer import literal
from onnxite.loops import Buffer
from onnxite.lowering.records import field
from onnxite.lowering.writer import EntryWriter
from onnxite.runtime.abi import ERROR_VALUES, Context, Status
from onnxite.runtime.program import HostCall, Port
from onnxite.symbolic import MAX_SIZE, Dim, Expr, Var, all_of, equal


def ports(tensors: Sequence[Tensor]) -> tuple[Port, ...]:
    return tuple(Port(x.dtype.name, x.rank) for x in tensors)


def bind_inputs(w: EntryWriter, graph: Graph) -> None:
    """Check the dimensions that are given, and give the symbols their values."""
    b, sources, shapes = w.b, dict[Var, Tensor](), dict[Tensor, Expr]()
    for position, x in enumerate(graph.fed):
        w.storage.addresses[x] = b.let(field(w.inputs, 2 * position), "input")
        shapes[x] = b.let(field(w.inputs, 2 * position + 1), "shape")
    shapes |= {x.given: w.storage.keeper.shape(number) for number, x in enumerate(graph.states)}
    for x, shape in shapes.items():
        given = [b.let(field(shape, d), "dim") for d in range(x.rank)]
        quoted, pairs = given[: ERROR_VALUES - 1], list(zip(x.shape, given, strict=True))
        got = ", ".join(f"{{{d}}}" for d in range(len(quoted)))
        message = literal(f"input {x.name!r}: expected {x.type}, got {x.dtype}") + f"[{got}]"
        sizes = (
            equal(n, dim) if isinstance(dim, int) else (n >= 0) & (n <= MAX_SIZE)
            for dim, n in pairs
        )
        w.fail_unless(all_of(sizes), "input", message, quoted)
        for dim, n in pairs:
            if isinstance(dim, Var) and dim not in sources:
                sources[dim] = x
                b.define(dim, n)
            elif isinstance(dim, Var):
                clash = literal(f", where {dim} is ") + f"{{{len(quoted)}}}"
                clash += literal(f" in {sources[dim].name!r}")
                w.fail_unless(equal(n, dim), "assumption", message + clash, [*quoted, dim])


def _record(w: EntryWriter, values: Sequence[Dim]) -> Buffer:
    record = w.b.stack(int64, len(values), "record")
    for position, value in enumerate(values):
        w.b.store(record, position, w.scalar(value))
    return record


def call_host(w: EntryWriter, node: nodes.Host, number: int) -> HostCall:
    b, slots = w.b, [*map(w.storage.slot, node.outputs)]
    inputs = [
        word for x in node.operands for word in (w.storage.address(x), _record(w, x.shape).address)
    ]
    dims = [dim for x in node.outputs for dim in x.shape]
    # The callback checks the dimensions that are given, and fills in those that are -1.
    shapes = _record(w, [-1 if dim in node.symbols else dim for dim in dims])
    records = _record(w, inputs).address, _record(w, slots).address, shapes.address
    status = b.call(field(w.context, Context.HOST), w.context, number, *records)
    b.return_if(~equal(status, Status.OK), status)
    for position, dim in enumerate(dims):
        if isinstance(dim, Var) and dim in node.symbols:
            b.define(dim, shapes[position])
    for x, slot in zip(node.outputs, slots, strict=True):
        w.storage.adopt(x, slot)
    origin = ", ".join(node.origins)
    return HostCall(node.name, node.attributes, ports(node.operands), ports(node.outputs), origin)
