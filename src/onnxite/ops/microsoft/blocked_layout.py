"""Between plain images and ONNX Runtime's blocked ones.

A blocked tensor has the shape [N, C, H, W], and the memory of [N, C / block, H, W, block]. Each is
traced in full, but its readers go back to the plain tensors that it came from wherever they can.
So in a whole network none is computed, and the layout is left to the back end.
"""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.graph import Read, Tensor, compute, concat, require
from onnxite.graph.nodes import Compute, Concat, Node
from onnxite.graph.tracer import current
from onnxite.ops.movement.reshaping import transpose, view
from onnxite.symbolic import Dim, Expr, Shape, Var, as_dim

_FARTHEST = 24  # ordinary nodes to look back through


def count_blocks(channels: Dim, block: int, x: Tensor) -> Dim:
    require(sym.equal(channels % block, 0), f"the channels do not fill blocks of {block}", x)
    return as_dim(channels // block)


def _split_shape(x: Tensor, block: int) -> Shape:
    return (
        (x.shape[0], as_dim(x.shape[1] // block), *x.shape[2:4], block) if x.rank == 4 else x.shape
    )


def blocked(x: Tensor, block: int) -> Tensor:
    batch, channels, *sides = x.shape
    split = view(x, [batch, count_blocks(channels, block, x), block, *sides])
    y = view(transpose(split, [0, 1, 3, 4, 2]), x.shape)
    current().remember(("plain", y), x)
    return y


def plain(x: Tensor, block: int) -> Tensor:
    require(x.rank == 4, "expected rank 4", x)
    count_blocks(x.shape[1], block, x)
    return _plain(x, block, _FARTHEST)


def _plain(x: Tensor, block: int, reach: int) -> Tensor:
    """`x` may also have its blocks laid bare, with rank 5."""
    tracer = current()
    y: Tensor | None = tracer.recall(("plain", x))
    if y is None and reach:
        y = _from_operands(_producer(x), block, reach - 1)
    if y is None:
        batch, count, *sides, _ = shape = _split_shape(x, block)
        y = view(transpose(view(x, shape), [0, 1, 4, 2, 3]), [batch, count * block, *sides])
    tracer.remember(("plain", x), y)
    return y


def _producer(x: Tensor) -> Node | None:
    nodes = (node for block in reversed(current().blocks) for node in reversed(block.nodes))
    return next((node for node in nodes if x in node.outputs), None)


def _is_blocked(x: Tensor, block: int) -> bool:
    return x.shape[1] % block == 0 if x.rank == 4 else x.shape[4:] == (block,)


def _from_operands(node: Node | None, block: int, reach: int) -> Tensor | None:
    """The plain form of the node's result, if the node does not care how channels are ordered."""
    if isinstance(node, Concat) and node.axis == 1:
        if all(_is_blocked(part, block) for part in node.operands):
            return concat([_plain(part, block, reach) for part in node.operands], 1)
    elif isinstance(node, Compute):
        x = node.output
        if isinstance(node.body, Read) and _is_blocked(source := node.body.tensor, block):
            is_alike = _split_shape(source, block) == _split_shape(x, block)
            if is_alike and view(source, x.shape) is x:  # equal formulas give one tensor
                return _plain(source, block, reach)
        return _mapped(node, block, reach)
    return None


def _mapped(node: Compute, block: int, reach: int) -> Tensor | None:
    """For a formula in which the axes that hold the channels only pick its operands' elements."""
    x = node.output
    mixed = (1, 2, 3) if x.rank == 4 else (1, 4)
    variables = {node.axes[i] for i in mixed if isinstance(node.axes[i], Var)}
    reads = [read for read in sym.find(Read, node.body) if read.free & variables]

    def is_aligned(read: Read) -> bool:
        return read.tensor.rank == x.rank and all(
            (index, size) == (node.axes[i], x.shape[i])
            if i in mixed
            else not index.free & variables
            for i, (index, size) in enumerate(zip(read.args, read.tensor.shape, strict=True))
        )

    others = [e for e in sym.find(Expr, node.body) if e not in reads]
    if not reads or sym.find(sym.Reduce, node.body) or not all(map(is_aligned, reads)):
        return None
    if any(variables.intersection(e.args) for e in others):
        return None
    sources = {read: _plain(read.tensor, block, reach) for read in reads}

    channel = Var("channel", extent=sym.as_index(sources[reads[0]].shape[1]))
    body = sym.replace(node.body, {r: sources[r][r.args[0], channel, *r.args[2:4]] for r in reads})
    axes = (node.axes[0], channel, *node.axes[2:4])

    def element(*at: Expr) -> Expr:
        pairs = zip(axes, at, strict=True)
        return sym.substitute(body, {v: i for v, i in pairs if isinstance(v, Var)})

    batch, count, *sides, _ = _split_shape(x, block)
    return compute([batch, count * block, *sides], element)
