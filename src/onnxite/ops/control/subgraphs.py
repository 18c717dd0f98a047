"""If, Loop and Scan, and the one tensor operator whose rank depends on sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from onnxite import symbolic as sym
from onnxite.dtypes import DType
from onnxite.errors import ShapeError
from onnxite.graph import Tensor, compute, require, same
from onnxite.ops.control.branching import by_rank, choose, contents, repeat
from onnxite.ops.control.containers import Element, Value, in_shapes, zeros
from onnxite.ops.movement.reshaping import squeeze
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import Integers, integers, normalize_axis, scalar, wrap_index
from onnxite.symbolic import Dim, Expr, Scalar, as_dim, as_index

DeclaredTensor = tuple[DType, Sequence[int | str | None]]


@dataclass(frozen=True)
class Declared:
    """What a subgraph says of one of its inputs."""

    name: str
    element_type: int = 0  # as ONNX numbers them
    shape: Sequence[int | str | None] = ()


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Each call traces it where the caller stands."""

    call: Callable[[Sequence[Value]], list[Value]]
    inputs: Sequence[Declared]
    outputs: int
    declared_outputs: Sequence[DeclaredTensor | None]  # None where one is no tensor, or has no type


def _given(values: Sequence[Value | None]) -> list[Value]:
    require(all(value is not None for value in values), "a state is omitted")
    return [value for value in values if value is not None]


@onnx_op("If")
def _if(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    """Open in the spec: a branch whose operators cannot fit their operands is an error only on a
    run that takes it.
    """
    then, otherwise = (lambda: then_branch.call([])), (lambda: else_branch.call([]))
    return tuple(choose(scalar(condition), then, otherwise))


@onnx_op("Loop")
def _loop(
    limit: Tensor | None = None, start: Tensor | None = None, *initial: Value | None, body: Subgraph
) -> tuple[Value, ...]:
    """Open in the spec: the body's condition ends the loop even where the node has none of its own.
    After no trips, a scan output has size 0 in each dimension that depends on the body's data.
    A body whose operators cannot fit their operands is an error only on a run that enters it. A
    state that gains an axis on each trip may reach rank 8.
    """
    count = len(initial)
    require(body.outputs > count, f"its body must give a condition and {count} states")

    def step(trip: Expr, states: list[Value]) -> tuple[Scalar, list[Value], list[Value]]:
        counters = [
            compute([1] * min(len(declared.shape), 1), lambda *_, value=value: value)
            for value, declared in zip((trip, sym.TRUE), body.inputs, strict=False)
        ]
        again, *results = body.call([*counters, *states])
        return scalar(contents(again, "the condition")), results[:count], results[count:]

    states = _given(initial)
    most, begins = (
        None if limit is None else scalar(limit),
        sym.TRUE if start is None else scalar(start),
    )
    try:
        finals, stacks = repeat(step, states, limit=most, start=begins)
    except ShapeError as error:
        items = body.declared_outputs[1 + count :]
        is_skipped = ~begins if most is None else ~begins | (most <= 0)
        if is_skipped is sym.FALSE or None in items:
            raise
        require(is_skipped, str(error))
        return (*states, *[_no_items(*item) for item in items if item])
    return (*finals, *stacks)


def _no_items(dtype: DType, shape: Sequence[int | str | None]) -> Tensor:
    return zeros(dtype, [0, *[dim if isinstance(dim, int) else 0 for dim in shape]])


def _per_item(values: Sequence[int] | None, count: int, name: str) -> Sequence[int]:
    require(values is None or len(values) == count, f"{name} must have {count} values")
    return values or [0] * count


def _item(x: Tensor, axis: int, position: Dim) -> Tensor:
    shape = [*x.shape[:axis], *x.shape[axis + 1 :]]
    return compute(shape, lambda *at: x[[*at[:axis], position, *at[axis:]]])


def _common_length(tensors: Sequence[Tensor], axes: Sequence[int]) -> Dim:
    length = tensors[0].shape[axes[0]]
    for x, axis in zip(tensors, axes, strict=True):
        length = same(length, x.shape[axis], "the inputs differ in length", tensors[0], x)
    return length


def _scan(
    body: Subgraph,
    initial: Sequence[Tensor],
    scanned: Sequence[Tensor],
    axes: Sequence[int],
    backward: Sequence[int],
    length: Dim,
) -> tuple[list[Value], list[Element]]:
    count = len(initial)
    require(body.outputs >= count, f"its body must give {count} states")

    def step(trip: Expr, states: list[Value]) -> tuple[Scalar, list[Value], list[Value]]:
        items = [
            _item(x, axis, length - 1 - trip if flip else trip)
            for x, axis, flip in zip(scanned, axes, backward, strict=True)
        ]
        results = body.call([*states, *items])
        return True, results[:count], results[count:]

    return repeat(step, initial, limit=length)


def _split_inputs(
    inputs: Sequence[Tensor], count: int
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    require(0 < count <= len(inputs), f"num_scan_inputs is {count}, of {len(inputs)} inputs")
    return inputs[:-count], inputs[-count:]


@onnx_op("Scan", since=9)
def _scan_along(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> tuple[Value, ...]:
    initial, scanned = _split_inputs(inputs, num_scan_inputs)
    given = _per_item(scan_input_axes, len(scanned), "scan_input_axes")
    axes = [normalize_axis(axis, x.rank) for axis, x in zip(given, scanned, strict=True)]
    backward = _per_item(scan_input_directions, len(scanned), "scan_input_directions")
    finals, stacks = _scan(body, initial, scanned, axes, backward, _common_length(scanned, axes))

    def placed(along: int, flip: int, stack: Tensor) -> Tensor:
        axis, (length, *rest) = normalize_axis(along, stack.rank), stack.shape

        def element(*at: Expr) -> Expr:
            return stack[[length - 1 - at[axis] if flip else at[axis], *at[:axis], *at[axis + 1 :]]]

        return compute([*rest[:axis], length, *rest[axis:]], element)

    along = _per_item(scan_output_axes, len(stacks), "scan_output_axes")
    flips = _per_item(scan_output_directions, len(stacks), "scan_output_directions")
    return (
        *finals,
        *[
            by_rank(x, partial(placed, axis, flip))
            for x, axis, flip in zip(stacks, along, flips, strict=True)
        ],
    )


@onnx_op("Scan", since=8)
def _scan_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> tuple[Value, ...]:
    """Open in the spec: a scan output is zero beyond its sequence's length."""
    initial, scanned = _split_inputs(inputs, num_scan_inputs)
    backward = _per_item(directions, len(scanned), "directions")
    require(all(x.rank >= 2 for x in scanned), "a scan input needs a batch and a sequence axis")
    require(all(x.rank >= 1 for x in initial), "a state needs a batch axis")
    require(lengths is None or lengths.rank == 1, "sequence_lens must be a vector")
    batched = [*inputs] if lengths is None else [*inputs, lengths]
    batch = _common_length(batched, [0] * len(batched))
    longest = _common_length(scanned, [1] * len(scanned))

    def padded(stack: Tensor) -> Tensor:
        element = lambda i, *at: sym.branch(i < stack.shape[0], stack[[i, *at]], 0)
        return compute([longest, *stack.shape[1:]], element)

    def step(row: Expr, _: list[Value]) -> tuple[Scalar, list[Value], list[Value]]:
        length = longest if lengths is None else as_index(lengths[row])
        require(sym.within(length, longest + 1), "a sequence length is out of range", length)
        states, items = ([_item(x, 0, row) for x in group] for group in (initial, scanned))
        finals, stacks = _scan(body, states, items, [0] * len(items), backward, length)
        return True, [], [*finals, *[by_rank(x, padded) for x in stacks]]

    return tuple(repeat(step, [], limit=batch)[1])


def squeeze_to_any_rank(x: Tensor, axes: Integers | None = None) -> Element:
    """Squeeze, whose rank is open where it has no axes and a symbolic dimension may be 1, or where
    its axes arrive at run time and may repeat.
    """
    given = [] if axes is None else integers(axes)
    if not given:
        dims = [as_index(dim) for dim in x.shape if dim != 1]
        drops = [sym.equal(dim, 1) for dim in dims]
        fewest = sum(drop is sym.FALSE for drop in drops)
        if fewest == len(dims):
            return squeeze(x)
        return _without(x, dims, drops, range(fewest, len(dims) + 1))
    if len(given) == 1 or sym.static(given) is not None:
        return squeeze(x, given)
    dims, wrapped = [*map(as_index, x.shape)], [wrap_index(axis, x.rank) for axis in given]
    inside = sym.all_of(sym.within(axis, x.rank) for axis in wrapped)
    require(inside, f"an axis is out of range for rank {x.rank}", *given)
    drops = [sym.any_of(sym.equal(axis, i) for axis in wrapped) for i in range(x.rank)]
    for i, dim in enumerate(dims):
        require(~drops[i] | sym.equal(dim, 1), f"axis {i} is not of size 1", x)
        drops[i] &= ~sym.as_expr(dim.lo > 1 or dim.hi < 1)
    fewest = max(x.rank - len(given), sum(drop is sym.FALSE for drop in drops))
    require(fewest < x.rank, "no axis is of size 1", x)
    return _without(x, dims, drops, range(fewest, x.rank))


def _without(x: Tensor, dims: Sequence[Expr], drops: Sequence[Expr], ranks: range) -> Element:
    """x in the shape of those `dims` that are not dropped, which leaves one of the `ranks`."""
    places = [as_index(0)]  # of each dimension in the result, if it is kept
    for drop in drops:
        places.append(places[-1] + as_index(sym.select(drop, 0, 1)))

    def kept(place: int) -> Expr:
        size = dims[-1]
        for i in reversed(range(place, len(dims) - 1)):
            size = as_index(sym.select(places[i + 1] > place, dims[i], size))
        return size

    surely_kept = [dim for dim, drop in zip(dims, drops, strict=True) if drop is sym.FALSE]
    plain = {len(surely_kept): surely_kept, len(dims): dims}
    shapes = {rank: plain.get(rank) or map(kept, range(rank)) for rank in ranks}
    return in_shapes(x, places[-1], {rank: tuple(map(as_dim, s)) for rank, s in shapes.items()})
