"""Building tensors. Types follow as each is built, and small results fold at once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxite.dtypes import DType, as_dtype, bool_, int64, string
from onnxite.errors import ShapeError
from onnxite.graph import nodes
from onnxite.graph.deferred import Deferred
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.limits import is_unwieldy
from onnxite.graph.sizes import require_storable
from onnxite.graph.tensor import Read, Tensor, Unrounded, as_declared, stored
from onnxite.graph.tracer import assume, current, require
from onnxite.symbolic import (
    FALSE,
    INT_MAX,
    LIKELY_SIZE,
    MAX_SIZE,
    Const,
    Dim,
    Expr,
    Reduce,
    Scalar,
    Var,
    apply,
    as_dim,
    as_expr,
    as_index,
    axis,
    cast,
    const,
    convert,
    equal,
    estimate,
    extent_of,
    find,
    follows_from_shapes,
    identity,
    is_op,
    pick,
    ravel,
    rewriter,
    select,
    static,
    substitute,
)
from onnxite.symbolic.expr import make_op
from onnxite.symbolic.memo import memoized

TRACKED_SIZE = 32  # tensors this small are followed element by element, so shape arithmetic folds
_FOLDED_SIZE = 4096  # larger constants are left to the pass, which weighs their size


def constant(value: Any, dtype: Any = None, name: str = "") -> Tensor:
    """A tensor with the contents of an array, a list or a number."""
    array: Any = value if isinstance(value, Deferred) else np.asarray(value)
    element = as_dtype(array.dtype if dtype is None else dtype)
    if element is string:
        table = current().strings
        texts = (s.decode() if isinstance(s, bytes) else str(s) for s in array.flat)
        array = np.array([table.setdefault(s, len(table)) for s in texts]).reshape(array.shape)
    return stored(array, element, name)


def axes_of(shape: Sequence[Dim]) -> tuple[Expr, ...]:
    return _axes(*shape)


@memoized
def _axes(*shape: Dim) -> tuple[Expr, ...]:
    return tuple(as_index(0) if n == 1 else axis(f"i{i}", n) for i, n in enumerate(shape))


def define(shape: Sequence[Dim], element: Callable[..., Scalar], name: str = "") -> nodes.Compute:
    """A `Compute` node that belongs to no graph yet."""
    axes = _axes(*map(as_dim, shape))
    body = as_expr(element(*axes))
    if 0 in shape:  # so that no pass finds work to schedule
        body = const(0, body.dtype)
    return nodes.Compute(outputs=(Tensor(body.dtype, shape, name),), axes=axes, body=body)


def tabulate(formula: Expr, axes: Sequence[Var]) -> nodes.Compute:
    """As `define`, for a formula's value at each point of its axes."""
    element = lambda *at: substitute(formula, dict(zip(axes, at, strict=True)))
    return define([extent_of(v) for v in axes], element)


def is_constant(node: nodes.Compute) -> bool:
    """Whether the node depends on no input and no symbol."""
    return (
        static(node.output.shape) is not None
        and node.body.free <= set(node.axes)
        and all(x.constant is not None for x in node.inputs())
    )


def compute(shape: Sequence[Dim], element: Callable[..., Scalar]) -> Tensor:
    """The tensor whose element at `(i, j, ...)` is `element(i, j, ...)`."""
    return add_unrounded(define([*map(named_if_long, shape)], element), _simplified)


def add_unrounded(node: nodes.Compute, add: Callable[[nodes.Compute], Tensor]) -> Tensor:
    """What `add` makes of the node; or of its float32 form, if its formula is `unrounded`."""
    if not is_op(node.body, "unrounded"):
        return add(node)
    (body,), x = node.body.args, node.output
    wide = replace(node, outputs=(Tensor(body.dtype, x.shape),), body=body)
    return Unrounded(add(wide), x.dtype)


def widened_if_half(x: Tensor) -> Tensor:
    """`x` as it passes from node to node, which for half precision is as float32."""
    if isinstance(x, Unrounded):
        return x.wide
    return compute(x.shape, lambda *at: cast(x[at], x.dtype.wide)) if x.dtype.is_half else x


def rounded(x: Tensor) -> Tensor:
    """`x` as it leaves the model, in its own type."""
    if not isinstance(x, Unrounded):
        return x
    return compute(x.shape, lambda *at: convert(x[at], x.dtype))


@memoized
def _impossible_dimension(*shape: Dim) -> str | None:
    if any(isinstance(dim, int) and dim < 0 for dim in shape):
        return "a negative dimension"
    if any(as_index(dim).lo > MAX_SIZE for dim in shape):
        return "a dimension that is too large"
    return None


def _simplified(node: nodes.Compute) -> Tensor:
    """The node's result: a constant, a tensor that exists, or else its own, the node added."""
    tracer = current()
    result, body, dims = node.output, node.body, static(node.output.shape)
    if fault := _impossible_dimension(*result.shape):
        raise ShapeError(f"the result would have {fault}: {result}")
    if isinstance(body, Read) and (body.args, body.tensor.shape) == (node.axes, result.shape):
        return body.tensor
    if dims is not None:
        size = math.prod(dims)
        if size == 0:
            return stored(np.zeros(dims, body.dtype.storage), body.dtype)
        if size <= _FOLDED_SIZE and is_constant(node) and tracer.allowance.spend(node):
            return stored(evaluate_compute(node, {}), body.dtype)
        if size <= TRACKED_SIZE and (known := _known_elements(node, dims)):
            values = [e.value for e in known if isinstance(e, Const)]
            if len(values) == size:
                return stored(np.array(values, body.dtype.storage).reshape(dims), body.dtype)
            result.known = known
            if len(whole := [e for e in known if e is not None]) == size:
                body = pick(ravel(node.axes, dims), whole)
    key = (body, result.shape)
    earlier: Tensor | None = tracer.recall(key)
    if earlier is not None:
        return earlier
    tracer.remember(key, result)
    require_storable(node)
    tracer.add(nodes.Compute(outputs=(result,), axes=node.axes, body=body, origins=tracer.origins))
    return result


def unrolled(node: Expr, limit: int = TRACKED_SIZE) -> Expr | None:
    """A short reduction as its terms, one after another."""
    if not isinstance(node, Reduce):
        return None
    extents = static(map(extent_of, node.axes))
    if extents is None or math.prod(extents) > limit:
        return None
    total = None
    for point in itertools.product(*map(range, extents)):
        term = substitute(node.body, dict(zip(node.axes, map(as_index, point), strict=True)))
        total = term if total is None else apply(node.combiner, total, term)
    return identity(node.combiner, node.dtype) if total is None else total


def _known_elements(node: nodes.Compute, dims: list[int]) -> tuple[Expr | None, ...] | None:
    if any(x.known is None and x.constant is None for x in node.inputs()):
        return None
    body = rewriter(unrolled, only_reads=True)(node.body)
    known = []
    for point in itertools.product(*map(range, dims)):
        at = {v: as_index(i) for v, i in zip(node.axes, point, strict=True) if isinstance(v, Var)}
        value = substitute(body, at)
        known.append(None if value.reads or is_unwieldy(value) else value)
    return tuple(known)


def _shared_size(parts: Sequence[Tensor], i: int, along: int) -> Dim:
    """Of axis `i`, on which only a part of length 0 may differ from the others."""

    def is_empty(part: Tensor) -> Expr:
        return equal(part.shape[along], 0)

    owner = min(parts, key=lambda x: (isinstance(x.shape[i], Expr), is_empty(x) is not FALSE))
    size, message = owner.shape[i], f"the inputs differ along axis {i}"
    if all(part.shape[i] == size for part in parts):
        return size
    some_count = ~is_empty(owner)
    if not follows_from_shapes(some_count):
        for part in parts:
            size = as_dim(select(some_count, size, part.shape[i]))
            some_count |= ~is_empty(part)
        size = named_if_long(size)
    for part in parts:
        fits = equal(part.shape[i], size) | (is_empty(part) & some_count)
        if follows_from_shapes(some_count):  # then code for those shapes would leave the owner out
            assume(fits | some_count, message, owner, part)
        require(fits, message, owner, part)
    return size


def concat(parts: Sequence[Tensor], along: int) -> Tensor:
    """The parts side by side along a non-negative axis. Those of length 0 do not count."""
    first = parts[0]
    for part in parts[1:]:
        require(part.dtype is first.dtype, "the inputs' types differ", first, part)
        require(part.rank == first.rank, "the inputs' ranks differ", first, part)
    parts = [part for part in parts if part.shape[along] != 0]
    if len(parts) <= 1:
        return parts[0] if parts else first
    length = sum(part.shape[along] for part in parts)
    shape = [length if i == along else _shared_size(parts, i, along) for i in range(first.rank)]
    if any(isinstance(part, Unrounded) for part in parts):
        return as_declared(concat([*map(widened_if_half, parts)], along), first.dtype)
    arrays = [part.constant for part in parts if part.constant is not None]
    tracer, size = current(), sum(array.nbytes for array in arrays)
    if len(arrays) == len(parts) and size <= max(tracer.joinable, _FOLDED_SIZE):
        tracer.joinable -= size
        return stored(np.concatenate(arrays, along), first.dtype)
    result, dims = Tensor(first.dtype, [*map(named_if_long, shape)]), static(shape)
    layouts = [static(part.shape) for part in parts]
    if dims is not None and math.prod(dims) <= TRACKED_SIZE and None not in layouts:
        cells = [np.empty(layout or (), object) for layout in layouts]
        for part, cell in zip(parts, cells, strict=True):
            for at in np.ndindex(cell.shape):
                cell[at] = part[at]
        values = list(np.concatenate(cells, along).flat)
        result.known = tuple(None if value.reads else value for value in values)
        if values and None not in result.known:
            return compute(dims, lambda *at: pick(ravel(at, dims), values))
    node = nodes.Concat(
        outputs=(result,), operands=tuple(parts), axis=along, origins=tracer.origins
    )
    tracer.add(node)
    return result


def same(a: Dim, b: Dim, message: str, *about: Tensor | Scalar | str) -> Dim:
    """Require two dimensions to be equal, and give the simpler."""
    require(equal(a, b), message, *about)
    return b if isinstance(as_dim(b), int) else a


def fresh_size(likely: int = LIKELY_SIZE) -> Var:
    tracer = current()
    tracer.symbols += 1
    return Var(f"n{tracer.symbols}", bounds=(0, MAX_SIZE), estimate=likely)


def bind(value: Dim, *about: Tensor | Scalar | str, likely: Dim = LIKELY_SIZE) -> Dim:
    """An integer as a dimension, checked to be a possible size. Where it depends on data it
    becomes a new symbol. `likely` is a guess at its value, which only guides schedules.
    """
    index = as_index(value)
    if find(Reduce, index):
        index = as_index(compute((), lambda: index)[()])
    require(index >= 0, "a size is negative", index, *about)
    require(index <= MAX_SIZE, "a size is too large", index, *about)
    if index.hi == INT_MAX:  # it may have wrapped, which the proof of its sign leaves out
        require(make_op("le", bool_, (as_index(0), index)), "a size is too large", *about)
    return _named(index, likely) if index.reads else named_if_long(as_dim(index))


def named_if_long(dim: Dim) -> Dim:
    """The dimension itself; or, where its formula has grown too long, a new symbol for it."""
    if not isinstance(dim, Expr) or not dim.args or not is_unwieldy(dim):
        return dim
    require((dim >= 0) & (dim <= MAX_SIZE), "a size is negative or too large", dim)
    return _named(dim, dim)


def _named(index: Expr, likely: Dim) -> Var:
    tracer = current()
    symbol: Var | None = tracer.recall(("bind", index))
    if symbol is None:
        symbol = fresh_size(estimate(likely))
        tracer.remember(("bind", index), symbol)
        tracer.add(nodes.Bind(symbol=symbol, value=index))
    return symbol


def draw(*, repeatable: bool) -> Tensor:
    """A counter that differs between a loop's trips and, unless `repeatable`, between runs."""
    result, tracer = Tensor(int64, ()), current()
    tracer.add(nodes.Draw(outputs=(result,), repeatable=repeatable, origins=tracer.origins))
    return result


def host(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[DType, Sequence[Dim | None]]],
    attributes: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """Call a host operator. An output dimension of None is whatever the operator returns."""
    symbols: list[Var] = []

    def learnt() -> Var:
        symbols.append(fresh_size())
        return symbols[-1]

    results = [Tensor(t, [learnt() if n is None else n for n in shape]) for t, shape in outputs]
    tracer = current()
    tracer.add(
        nodes.Host(
            outputs=tuple(results),
            operands=tuple(map(rounded, inputs)),
            symbols=tuple(symbols),
            name=name,
            attributes=attributes or {},
            origins=tracer.origins,
        )
    )
    return results
