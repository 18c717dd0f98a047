"""Sums of products of 8-bit codes are taken on the codes themselves, in the integer tiles.

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a)

This is exact. Where the operands were dequantized floats their scales move outside the sum, which
leaves out the rounding of each term.
"""

from __future__ import annotations

from dataclasses import replace

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Microkernel
from onnxite.cpu.products.finding import as_product
from onnxite.cpu.products.short_sums import suits_short_sums
from onnxite.dtypes import DType, int8, int16, int32
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.limits import Allowance
from onnxite.graph.primitives import is_constant, tabulate
from onnxite.passes.cleanup import remove_unused
from onnxite.passes.folding import fold_constants
from onnxite.passes.quantized_forms import (
    LONGEST_EXACT_SUM,
    Dequantized,
    dequantized,
    flipped,
    is_decoding,
    scaled_sum,
    with_uniform_zero,
)
from onnxite.passes.sums import is_fixed, points
from onnxite.symbolic import (
    Const,
    Expr,
    Op,
    Reduce,
    Var,
    all_of,
    as_index,
    axis,
    branch,
    cast,
    ceil_div,
    const,
    estimate,
    extent_of,
    find,
    is_op,
    minimum,
    product,
    reduce_over,
    stride,
    substitute,
)
from onnxite.symbolic import replace as replace_in

_ZERO = const(0, int32)


def _is_code_of(zero: Expr, dtype: DType) -> bool:
    if isinstance(zero, Const):
        return zero.dtype is int32 and bool(dtype.lowest <= zero.value <= dtype.highest)
    return zero.dtype is int32 and is_op(zero, "cast") and zero.args[0].dtype is dtype


def _shift(source: DType, dtype: DType) -> int:
    """What is added to a code to make it fit an 8-bit type."""
    fits = dtype.lowest <= source.lowest and source.highest <= dtype.highest
    return 0 if fits else int(dtype.lowest - source.wide.lowest)


def _as_code(code: Expr, dtype: DType) -> Expr:
    if _shift(code.dtype, dtype) == 0:
        return cast(code, dtype)
    return flipped(cast(code, code.dtype.wide), dtype)


class _Rewriter:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._cpu, self._allowance = cpu, Allowance(graph.weight_bytes)
        self._makers = {n.output: n for n in graph.body.walk() if isinstance(n, nodes.Compute)}
        self._twins: dict[Tensor, Tensor] = {}  # the same codes with the other sign convention
        self._made: dict[object, Tensor] = {}  # in the present region
        self._pending: list[nodes.Compute] = []

    def _formula(self, read: Expr) -> Expr | None:
        maker = self._makers.get(read.tensor) if isinstance(read, Read) else None
        if maker is None or find(Reduce, maker.body):
            return None
        return maker.element(read.args)

    def _operand(self, value: Expr) -> Dequantized | None:
        """Looks through views. Zero padding becomes padding with the zero point."""
        if (formula := self._formula(value)) is not None:
            return self._operand(formula)
        if is_op(value, "branch"):
            inside, then, fill = value.args
            found = self._operand(then) if fill is const(0, value.dtype) else None
            if found is None or not inside.free.isdisjoint(found.zero.free | found.scale.free):
                return None
            padding = cast(found.zero, found.code.dtype)
            return found._replace(code=branch(inside, found.code, padding))
        found = dequantized(value)
        if found is None or not _is_code_of(found.zero, found.code.dtype):
            return None
        source = found.code
        while isinstance(formula := self._formula(source), Read):
            source = formula
        return with_uniform_zero(found._replace(code=source) if is_fixed(source) else found)

    def _tensor(self, node: nodes.Compute) -> Tensor:
        key = (node.body, node.output.shape)
        if key not in self._made:
            self._made[key] = node.output
            self._pending.append(node)
        return self._made[key]

    def _table(self, value: Expr, axes: list[Var], summed: tuple[Var, ...] = ()) -> Expr:
        """The sum of `value` as a tensor of its own, with no more elements than differ."""
        places: dict[Var, Expr] = {}
        for v in (v for v in axes if v in value.free):
            groups = [e for e in find(Op, value) if e.kind == "floordiv" and e.args[0] is v]
            if len(groups) == 1 and isinstance(size := groups[0].args[1], Const):
                group = Var("group", extent=as_index(ceil_div(extent_of(v), size)))
                if v not in (grouped := replace_in(value, {groups[0]: group})).free:
                    value, places[group] = grouped, groups[0]
                    continue
            places[v] = v
        total = reduce_over("add", value, summed)
        return self._tensor(tabulate(total, [*places]))[[*places.values()]]

    def _recoded(self, code: Expr, dtype: DType) -> Expr:
        """A computed tensor changes its sign convention where it is made, which costs no pass."""
        if code.dtype is dtype or code.dtype.is_narrow:
            return _as_code(code, dtype)
        if is_op(code, "branch"):
            return branch(code.args[0], *[self._recoded(arm, dtype) for arm in code.args[1:]])
        if isinstance(code, Read) and (x := code.tensor) in self._makers:
            return self._twins.setdefault(x, Tensor(dtype, x.shape))[code.args]
        return flipped(code, dtype)

    def _left(self, read: Read, dtype: DType, run: Var, surplus: Expr) -> Expr | None:
        """The codes as tiles read them, in a tensor that `run` may overshoot by `surplus`."""
        x = read.tensor
        steps = [stride(index, run) for index in read.args]
        known = [step for step in steps if isinstance(step, Const) and step.value >= 0]
        if len(known) < len(steps):
            return None
        shape = [n + step * surplus for n, step in zip(x.shape, known, strict=True)]
        axes = [Var("i", extent=as_index(n)) for n in shape]
        found = self._operand(x[axes])
        if found is None:
            return None
        if dtype is int16:  # wide enough to take the zero point off
            code = cast(cast(found.code, int32) - found.zero, int16)
        else:
            code = self._recoded(found.code, dtype)
        code = branch(all_of(i < n for i, n in zip(axes, x.shape, strict=True)), code, 0)
        return self._tensor(tabulate(code, axes))[read.args]

    def _microkernel(self, right: Expr, node: nodes.Compute, total: Reduce) -> Microkernel:
        """Bytes, unless their sums are short and these weights do not suit them."""
        cpu, most = self._cpu, self._cpu.costs.products.sampled_columns
        kernel, pairs = cpu.microkernels.get("bytes"), cpu.microkernels["pairs"]
        if kernel is None or not kernel.widening:
            return kernel or pairs
        own = [v for v in node.axes if isinstance(v, Var) and v in right.free]
        first = [axis("first", minimum(extent_of(v), most)) for v in own]
        sample = substitute(right, dict(zip(own, first, strict=True)))
        table = tabulate(sample, [*first, *total.axes])
        if not is_constant(table) or not self._allowance.spend(table):
            return pairs
        run = estimate(extent_of(total.axes[-1]))
        codes = evaluate_compute(table, {}).reshape(-1, points(total.axes) // run, run)
        return kernel if suits_short_sums(codes, cpu) else pairs

    def _on_codes(
        self, node: nodes.Compute, total: Reduce, read: Expr, a: Dequantized, b: Dequantized
    ) -> Expr | None:
        """`a`, which is the value of `read`, as the left operand; None if tiles cannot take it."""
        (*taps, run), right = total.axes, _as_code(b.code, int8)
        kernel = self._microkernel(right, node, total)
        dtype, word, depth = kernel.left, kernel.depth, extent_of(run)
        whole = Var("k", extent=as_index(ceil_div(depth, word) * word))
        if not isinstance(read, Read):
            return None
        left = self._left(read, dtype, run, extent_of(whole) - depth)
        if left is None:
            return None
        longer_left, longer_right = (substitute(e, {run: whole}) for e in (left, right))
        term = cast(longer_left, int32) * cast(branch(whole < depth, longer_right, 0), int32)
        result = reduce_over("add", term, [*taps, whole])
        if as_product(node.axes, result, self._cpu) is None:
            return None
        own = [v for v in node.axes if isinstance(v, Var)]
        a_zero = _ZERO if dtype is int16 else a.zero + _shift(a.code.dtype, dtype)
        b_zero = b.zero + _shift(b.code.dtype, int8)
        if a_zero is not _ZERO:
            inner, outer = (a_zero, 1) if isinstance(a_zero, Const) else (1, a_zero)
            result -= self._table((cast(right, int32) - b_zero) * inner, own, total.axes) * outer
        if b_zero is not _ZERO:
            result -= self._table(cast(left, int32), own, total.axes) * b_zero
        if total.dtype is int32:
            return result
        scale = a.scale * b.scale
        is_foldable = scale.reads and is_fixed(scale) and not (a.scale.reads and b.scale.reads)
        return scaled_sum(result, self._table(scale, own) if is_foldable else scale)

    def _product(self, node: nodes.Compute) -> nodes.Compute:
        sums = find(Reduce, node.body)
        if len(sums) != 1 or (total := sums[0]).combiner != "add" or not is_op(total.body, "mul"):
            return node
        terms = as_index(product(total.args[1:]))
        if total.dtype is not int32 and terms.hi > LONGEST_EXACT_SUM:
            return node
        if terms.reads or not terms.free.isdisjoint(node.axes) or _is_guarded(node.body, total):
            return node
        x, y = total.body.args
        a, b = self._operand(x), self._operand(y)
        if a is None or b is None:
            return node
        if any(not e.free.isdisjoint(total.axes) for e in (a.zero, a.scale, b.zero, b.scale)):
            return node
        options = [(x, a, b), (y, b, a)]
        for option in sorted(options, key=lambda option: not is_fixed(option[2].code)):
            if (result := self._on_codes(node, total, *option)) is not None:
                return replace(node, body=replace_in(node.body, {total: result}))
        return node

    def products(self, region: nodes.Region) -> nodes.Region:
        self._made.clear()
        body: list[nodes.Node] = []
        for node in region.nodes:
            changed = self._product(node) if isinstance(node, nodes.Compute) else node
            body += [*[replace(new, origins=node.origins) for new in self._pending], changed]
            self._pending.clear()
        return nodes.Region(tuple(body), region.results)

    def twins(self, region: nodes.Region) -> nodes.Region:
        """The twin is what is stored, and the original is read through it."""
        body: list[nodes.Node] = []
        for node in region.nodes:
            if isinstance(node, nodes.Compute) and node.output in self._twins:
                twin = self._twins[node.output]
                body.append(replace(node, outputs=(twin,), body=flipped(node.body, twin.dtype)))
                node = replace(node, body=flipped(twin[node.axes], node.output.dtype))
            body.append(node)
        return nodes.Region(tuple(body), region.results)


def _is_guarded(body: Expr, total: Reduce) -> bool:
    """Its operands may then be out of bounds for some outputs, which tables would compute too."""
    return any(total in find(Reduce, e) for e in find(Op, body) if e.kind == "branch")


def keep_integer(graph: Graph, cpu: Cpu) -> Graph:
    computes = (node for node in graph.body.walk() if isinstance(node, nodes.Compute))
    if not any(dequantized(node.body) for node in computes):
        return graph
    graph = fold_constants(graph, cpu.costs, keep=is_decoding)  # weights may be quantized here
    rewriter = _Rewriter(graph, cpu)
    return remove_unused(graph.with_regions(rewriter.products).with_regions(rewriter.twins))
