"""The operators on sequences and optionals."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import as_dtype, int64
from onnxite.graph import Tensor, Writable, bind, compute, concat, handwritten, require
from onnxite.graph.primitives import fresh_size
from onnxite.graph.tracer import current
from onnxite.loops import Builder
from onnxite.ops.control.branching import as_element, repeat, switch
from onnxite.ops.control.containers import (
    Element,
    Listed,
    Maybe,
    Packed,
    Seq,
    Value,
    merge_shapes,
    pack,
    shapes_of,
)
from onnxite.ops.control.forms import ANY_SHAPE, Form
from onnxite.ops.control.subgraphs import Subgraph
from onnxite.ops.movement.indexing import consecutive
from onnxite.ops.movement.reshaping import unsqueeze, view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import replaced
from onnxite.ops.support.operands import integers, normalize_axis, require_all, scalar, wrap_index
from onnxite.runtime.containers import DIMS, OFFSET, RANK, SIZE
from onnxite.symbolic import Dim, Expr, Scalar, as_dim, as_index, product

_MOST_LISTED = 32  # each item of a list has code of its own, where a table has one loop for all


def _packed(sequence: Seq) -> Packed:
    return pack(sequence, shapes_of(sequence))


def _position(position: Tensor, length: Dim, *, past_end: bool = False) -> Dim:
    given = as_index(scalar(position))
    valid = (given >= -length) & (given < length + int(past_end))
    require(valid, "the position is outside the sequence", given, "of", as_index(length))
    return as_dim(wrap_index(given, length))


def _element_at(sequence: Seq, position: Dim) -> Value:
    if isinstance(sequence, Packed) or not sequence.items:
        return _packed(sequence).at(position)
    items = sequence.items
    return switch(as_index(position), range(len(items)), lambda i: [items[i]])[0]


@onnx_op("SequenceEmpty", since=11)
def _empty(*, dtype: int = 1) -> Listed:
    return Listed(as_dtype(dtype), ())


@onnx_op("SequenceConstruct", since=11)
def _construct(first: Element, *others: Element) -> Listed:
    return Listed(first.dtype, (first, *others))


@onnx_op("SequenceLength", since=11)
def _length(sequence: Seq) -> Tensor:
    return compute((), lambda: sequence.length)


@onnx_op("SequenceAt", since=11)
def _at(sequence: Seq, position: Tensor) -> Value:
    return _element_at(sequence, _position(position, sequence.length))


def _spliced(x: Tensor, start: Dim, dropped: Dim, added: Tensor) -> Tensor:
    """`x` with `added` in place of `dropped` of its rows."""
    count = added.shape[0]

    def element(i: Expr, *at: Expr) -> Expr:
        later = sym.branch(
            i < start + count, added[[i - start, *at]], x[[i - count + dropped, *at]]
        )
        return sym.branch(i < start, x[[i, *at]], later)

    return compute([bind(x.shape[0] - dropped + count), *x.shape[1:]], element)


def _replaced(sequence: Seq, position: Dim, erase: bool, added: tuple[Element, ...]) -> Seq:
    if isinstance(sequence, Listed) and isinstance(position, int):
        items = sequence.items
        return Listed(sequence.dtype, (*items[:position], *added, *items[position + erase :]))
    extra = Listed(sequence.dtype, added)
    shapes = merge_shapes([shapes_of(sequence), shapes_of(extra)])
    old = pack(sequence, shapes)
    if position == old.length:
        new = pack(extra, shapes, old.data.size)
        return Packed(concat([old.data, new.data], 0), concat([old.table, new.table], 0), shapes)
    inside = as_index(position) < old.length
    start = bind(sym.branch(inside, old.field(position, OFFSET), as_index(old.data.size)))
    dropped = bind(old.field(position, SIZE)) if erase else 0
    new = pack(extra, shapes, start)
    rows = _spliced(old.table, position, int(erase), new.table)

    def shifted(i: Expr, j: Expr) -> Expr:
        moves = sym.equal(j, OFFSET) & (i >= position + len(added))
        return rows[i, j] + sym.select(moves, new.data.size - dropped, 0)

    return Packed(
        _spliced(old.data, start, dropped, new.data), compute(rows.shape, shifted), shapes
    )


@onnx_op("SequenceInsert", since=11)
def _insert(sequence: Seq, x: Element, position: Tensor | None = None) -> Seq:
    require(x.dtype is sequence.dtype, f"a sequence of {sequence.dtype} cannot hold {x.dtype}")
    length = sequence.length
    at = length if position is None else _position(position, length, past_end=True)
    return _replaced(sequence, at, False, (x,))


@onnx_op("SequenceErase", since=11)
def _erase(sequence: Seq, position: Tensor | None = None) -> Seq:
    length = sequence.length
    require(length > 0, "the sequence is empty")
    at = as_dim(length - 1) if position is None else _position(position, length)
    return _replaced(sequence, at, True, ())


def _split_packed(
    x: Tensor, axis: int, lengths: Tensor, each: int | None, keepdims: bool
) -> Packed:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    outer, inner = product(before), product(after)
    rows = view(x, [outer, x.shape[axis] * inner])
    pattern = (*before, each, *after) if keepdims else (*before, *after)

    def write(b: Builder, _: Expr, data: Writable, table: Writable) -> None:
        start = b.variable(0, "start")
        with b.loop(lengths.size) as part:
            length = b.let_index(lengths[part])
            width, dims = b.let(length * inner), [length if n is None else n for n in pattern]
            for column, value in enumerate([start * outer, width * outer, len(dims), *dims]):
                table[part, column] = value
            with b.loop(outer) as i, b.loop(width) as j:
                data[start * outer + i * width + j] = rows[i, start + j]
            b.assign(start, start + width)

    outputs = [(x.dtype, [x.size]), (int64, [lengths.size, DIMS + len(pattern)])]
    data, table = handwritten(write, outputs, work=x.size)
    return Packed(data, table, {len(pattern): pattern})


@onnx_op("SplitToSequence", since=11)
def _split(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: bool = True) -> Seq:
    axis, keepdims = normalize_axis(axis, x.rank), bool(keepdims) or split is not None
    size, each = x.shape[axis], None
    require(split is None or split.rank <= 1, "split must be a scalar or a vector")
    if split is not None and split.rank == 1:
        require_all(
            split, lambda n: sym.within(as_index(n), size + 1), "a length is out of range", x
        )
        total = compute((), lambda: sym.reduce("add", split.shape, lambda i: as_index(split[i])))
        require(sym.equal(total[()], size), "the lengths do not add up to the axis", x, split)
        lengths = split
    else:
        given = as_index(1 if split is None else scalar(split))
        require(given > 0, "split must be positive", given)
        step = bind(sym.minimum(given, sym.MAX_SIZE))
        count = bind(sym.ceil_div(size, step))
        lengths = compute([count], lambda i: sym.minimum(step, size - i * step))
        each = step if isinstance(step, int) and as_dim(size % step) == 0 else None
    if not isinstance(lengths.size, int) or lengths.size > _MOST_LISTED:
        return _split_packed(x, axis, lengths, each, keepdims)
    parts = consecutive(x, axis, [bind(n) for n in integers(lengths)])
    if not keepdims:
        parts = tuple(view(part, replaced(part.shape, axis)) for part in parts)
    return Listed(x.dtype, parts)


def _concat_packed(sequence: Packed, rank: int, axis: int, new_axis: bool) -> Tensor:
    axis, count = normalize_axis(axis, rank + new_axis), sequence.length
    first = sequence.shape(0, rank)

    def fits(i: Expr) -> Expr:
        pairs = enumerate(zip(sequence.shape(i, rank), first, strict=True))
        alike = [sym.equal(a, b) for d, (a, b) in pairs if new_axis or d != axis]
        return sym.all_of([sym.equal(sequence.field(i, RANK), rank), *alike])

    all_fit = compute((), lambda: sym.reduce("min", [count], fits))
    require(all_fit[()], "the elements' shapes differ")
    before = [bind(dim) for dim in first[:axis]]
    after = [bind(dim) for dim in first[axis + (not new_axis) :]]
    each = 1 if new_axis else sequence.shapes[rank][axis]
    outer, inner = product(before), product(after)
    if each is not None:
        stack = view(sequence.data, [count, outer, each * inner])
        joined = compute([outer, count, each * inner], lambda o, i, j: stack[i, o, j])
        return view(joined, [*before, count * each, *after])
    total = bind(sym.reduce("add", [count], lambda i: sequence.field(i, DIMS + axis)))
    if outer == 1:
        return view(sequence.data, [*before, total, *after])

    def write(b: Builder, row: Expr, out: Writable) -> None:
        start = b.variable(0, "start")
        with b.loop(count) as part:
            width = b.let(sequence.field(part, DIMS + axis) * inner)
            source = b.let(start * outer + row * width)
            with b.loop(width) as j:
                out[row, start + j] = sequence.data[source + j]
            b.assign(start, start + width)

    outputs = [(sequence.dtype, [outer, total * inner])]
    return view(
        handwritten(write, outputs, tasks=outer, work=total * inner)[0], [*before, total, *after]
    )


@onnx_op("ConcatFromSequence", since=11)
def _concat(sequence: Seq, *, axis: int, new_axis: bool = False) -> Value:
    require(sequence.length > 0, "the sequence is empty")
    parts = (
        [x for x in sequence.items if isinstance(x, Tensor)] if isinstance(sequence, Listed) else []
    )
    if parts and len(parts) == sequence.length:
        parts = [unsqueeze(x, [axis]) for x in parts] if new_axis else parts
        return concat(parts, normalize_axis(axis, parts[0].rank))
    packed = _packed(sequence)
    require(bool(packed.shapes), "the sequence is empty")
    build = lambda rank: [_concat_packed(packed, rank, axis, bool(new_axis))]
    return switch(packed.field(0, RANK), sorted(packed.shapes), build)[0]


def _any_element(sequence: Seq) -> Value:
    """A value that nothing computes, to learn types from."""
    form = Form(sequence.dtype, shapes_of(sequence) or ANY_SHAPE)
    return form.rebuild(
        Tensor(dtype, [fresh_size() if dim is None else dim for dim in shape])
        for dtype, shape in form.ports
    )


@onnx_op("SequenceMap", since=17)
def _map(first: Seq, *others: Seq | Element, body: Subgraph) -> tuple[Value, ...]:
    inputs, length = (first, *others), first.length
    for x in others:
        if isinstance(x, Seq):
            require(sym.equal(x.length, length), "the sequences differ in length")

    def mapped(position: Dim) -> list[Element]:
        given = [_element_at(x, position) if isinstance(x, Seq) else x for x in inputs]
        return [as_element(x, "an output of its body") for x in body.call(given)]

    if isinstance(length, int) and 0 < length <= _MOST_LISTED:
        columns = zip(*map(mapped, range(length)), strict=True)
        return tuple(_construct(*column) for column in columns)
    with current().block():
        samples = body.call([_any_element(x) if isinstance(x, Seq) else x for x in inputs])
    empty = [Listed(x.dtype, ()) for x in samples]

    def step(trip: Expr, results: list[Value]) -> tuple[Scalar, Sequence[Value], Sequence[Value]]:
        sequences = [x for x in results if isinstance(x, Seq)]
        return True, list(map(_insert, sequences, mapped(trip))), []

    return tuple(empty if length == 0 else repeat(step, empty, limit=length)[0])


@onnx_op("Optional", since=15)
def _optional(x: Element | Seq | None = None, *, type: Form | None = None) -> Maybe:
    if x is not None:
        return Maybe(sym.TRUE, x)
    require(type is not None, "expected an input or a type")
    assert type is not None
    blank = type.rebuild(iter(type.blank()))
    return Maybe(sym.FALSE, blank.value if isinstance(blank, Maybe) else blank)


@onnx_op("OptionalHasElement", since=15)
def _has_element(x: Value | None = None) -> Tensor:
    return compute((), lambda: x.present if isinstance(x, Maybe) else x is not None)


@onnx_op("OptionalGetElement", since=15)
def _get_element(x: Value) -> Value:
    return x.get() if isinstance(x, Maybe) else x
