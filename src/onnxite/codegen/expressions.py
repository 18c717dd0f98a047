"""LLVM for expressions. Each is computed once, outside every loop that it does not depend on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnxite.codegen.operations import operation
from onnxite.codegen.writer import Value, Writer, constant, literal, scalar_type, suffix, vector_of
from onnxite.dtypes import bool_
from onnxite.loops.ir import Buffer, Load
from onnxite.loops.vector import is_lane, lane
from onnxite.symbolic import TRUE, Const, Expr, Op, Poly, Var, as_index, stride, substitute
from onnxite.symbolic.polynomial import Terms, combine, from_terms, terms_of

ZEROS = "@zeros"  # what a load reads in place of memory that its mask forbids
ZEROS_BYTES = 512
_WIDEST_SHUFFLED_STRIDE = 4
_LONGEST_CHAINED_SUM = 16  # terms; a longer one is a tree, which bounds the depth of recursion
_AVX2_MASKED_LOADS = {
    "float": ("llvm.x86.avx.maskload.ps", 32),
    "double": ("llvm.x86.avx.maskload.pd", 64),
    "i32": ("llvm.x86.avx2.maskload.d", 32),
    "i64": ("llvm.x86.avx2.maskload.q", 64),
}


class Expressions:
    def __init__(self, writer: Writer) -> None:
        self.w = writer
        self.variables: dict[Var, tuple[Value, int]] = {}  # its value or its cell; its depth
        self._of_statement: dict[tuple[Expr, int], Value] = {}

    def next_statement(self) -> None:
        self._of_statement = {}

    def value(self, node: Expr, lanes: int = 0) -> Value:
        """The node's value, repeated across `lanes` if it is a scalar."""
        lanes = lanes or node.lanes
        if isinstance(node, Const):
            return constant(node, lanes)
        if isinstance(node, Var) and not node.mutable and node.lanes == lanes:
            if is_lane(node):
                return Value(f"<{', '.join(f'i64 {i}' for i in range(lanes))}>", "i64", lanes)
            return self.variables[node][0]
        key, scopes = (node, lanes), self.w.scopes
        if node.reads or any(var.mutable for var in node.free):
            if key not in self._of_statement:
                self._of_statement[key] = self._compute(node, lanes)
            return self._of_statement[key]
        for scope in reversed(scopes):
            if key in scope.values:
                return scope.values[key]
        depth, home = self._depth(node), len(scopes) - 1
        while home > depth and scopes[home].is_loop:
            home -= 1
        here, self.w.lines = self.w.lines, scopes[home].lines
        result = scopes[home].values[key] = self._compute(node, lanes)
        self.w.lines = here
        return result

    def _depth(self, node: Expr) -> int:
        if node.reads:
            return len(self.w.scopes)
        depths = (
            len(self.w.scopes) if var.mutable else self.variables[var][1]
            for var in node.free
            if not is_lane(var)
        )
        return max(depths, default=0)

    def _compute(self, node: Expr, lanes: int) -> Value:
        if node.lanes != lanes:
            return self.w.splat(self.value(node), lanes)
        if isinstance(node, Var):
            cell = self.variables[node][0]
            return self.w.emit(f"load {cell.type}, ptr {cell.text}", cell.element, cell.lanes)
        if isinstance(node, Poly):
            return self._polynomial(node)
        if isinstance(node, Load):
            return self._load(node)
        assert isinstance(node, Op), f"{node} must be lowered before code generation"
        if node.kind == "address":
            return self.w.emit(f"ptrtoint ptr @{node.detail} to i64", "i64")
        width = max(arg.lanes for arg in node.args)
        args = [self.value(arg, width) for arg in node.args]
        return operation(self.w, node, args)

    def _polynomial(self, node: Poly) -> Value:
        """Outer terms are summed first, so that they hoist; the constant last, so that it folds."""
        terms, lanes = node.terms, node.lanes
        if len(terms) == 1:
            ((monomial, coefficient),) = terms.items()
            last = max(monomial, key=self._depth)
            others = list(monomial)
            others.remove(last)
            rest = from_terms({tuple(others): coefficient})
            return self.w.binary("mul", self.value(last, lanes), self.value(rest, lanes))

        def lateness(monomial: tuple[Expr, ...]) -> tuple[bool, bool, int]:
            is_vector = any(atom.lanes > 1 for atom in monomial)
            return is_vector, not monomial, max(map(self._depth, monomial), default=0)

        if len(terms) <= _LONGEST_CHAINED_SUM:
            later = {max(terms, key=lateness)}
        else:  # cut at a power of two, so that running totals share their beginnings
            later = set(sorted(terms, key=lateness)[1 << (len(terms) - 1).bit_length() - 1 :])
        first = from_terms({m: c for m, c in terms.items() if m not in later})
        second = from_terms({m: terms[m] for m in later})
        return self.w.binary("add", self.value(first, lanes), self.value(second, lanes))

    def _pointer(self, buffer: Buffer, index: Expr) -> Value:
        key, element = (buffer.address, 0), _in_memory(buffer)
        base = next((s.values[key] for s in self.w.scopes if key in s.values), None)
        fixed, moving, last = self._parts(index) if base is None else ({}, terms_of(index), 0)
        size = 1 if buffer.dtype is bool_ else buffer.dtype.itemsize
        if base is None:
            start = from_terms(combine(terms_of(as_index(buffer.address)), fixed, size))
            base = self.w.convert("inttoptr", self.value(start), "ptr")
        flag = "nuw " * (last * size in self.w.target.unsigned_offsets)
        for part, flags in ((from_terms(moving), ""), (as_index(last), flag)):
            if part != 0:
                offset = self.value(part)
                step = f"getelementptr {flags}{element}, {base}, {offset}"
                base = self.w.emit(step, "ptr", offset.lanes)
        return base

    def _parts(self, index: Expr) -> tuple[Terms, Terms, int]:
        """What the innermost loop does not change, what it does, and a constant. The first joins
        the address outside the loop, and the others are what one instruction can add to that.
        """
        scopes, terms = self.w.scopes, dict(terms_of(index))
        if index.lanes > 1 or not index.is_index:
            return {}, terms, 0
        last = terms.pop((), 0)
        loop = max((depth for depth, scope in enumerate(scopes) if scope.is_loop), default=0)
        fixed = {m: c for m, c in terms.items() if max(map(self._depth, m)) < loop}
        return fixed, {m: c for m, c in terms.items() if m not in fixed}, last

    def remember_pointer(self, address: Var, pointer: Value) -> None:
        """Accesses through `address` use the pointer itself, which keeps stack arrays visible."""
        self.w.scopes[-1].values[address, 0] = pointer

    def _vector_access(
        self,
        buffer: Buffer,
        index: Expr,
        run: Callable[[Expr], Value],
        scattered: Callable[[], Value],
    ) -> Value:
        """`run(first)` where the lanes are adjacent, else `scattered()`; at run time if need be."""
        w, lanes = self.w, index.lanes
        step = _lane_stride(index, lanes) if lanes > 1 else as_index(0)
        if step is None or (isinstance(step, Const) and step.value != 1):
            return scattered()
        first = substitute(index, {lane(lanes): as_index(0)})
        if step == 1:
            return run(first)
        adjacent = w.binary("icmp eq", self.value(step), literal(1, "i64"))
        self._pointer(buffer, first), self._pointer(buffer, index)  # later code may use their parts
        labels = [w.fresh("L") for _ in range(3)]
        w.do(f"br {adjacent}, label %{labels[0]}, label %{labels[1]}")
        results = []
        arms: list[Callable[[], Value]] = [partial(run, first), scattered]
        for label, arm in zip(labels, arms, strict=False):
            w.label(label)
            results.append(arm())
            w.do(f"br label %{labels[2]}")
        w.label(labels[2])
        a, b = results
        if a.element == "void":
            return a
        phi = f"phi {a.type} [{a.text}, %{labels[0]}], [{b.text}, %{labels[1]}]"
        return w.emit(phi, a.element, a.lanes)

    def _load(self, node: Load) -> Value:
        w, buffer, index, lanes = self.w, node.buffer, node.index, node.lanes
        element = _in_memory(buffer)
        zero = Value("zeroinitializer", element, lanes)
        self.value(buffer.address)
        uniform, mask = self.value(node.mask), self.value(node.mask, lanes)

        def whole(first: Expr, where: Value) -> Value:
            pointer = self._pointer(buffer, first)
            if where.lanes > 1:
                return _masked_load(w, pointer, where, element)
            if node.mask is not TRUE:
                pointer = w.select(where, pointer, Value(ZEROS, "ptr"))
            return w.emit(f"load {vector_of(element, lanes)}, {pointer}, align 1", element, lanes)

        def scattered() -> Value:
            pointers = w.splat(self._pointer(buffer, index), lanes)
            name = f"llvm.masked.gather.{suffix(element, lanes)}.{suffix('ptr', lanes)}"
            return w.call(name, [pointers, mask, zero], element, lanes)

        step = _lane_stride(index, lanes) if lanes > 1 else None
        if lanes == 1:
            loaded = whole(index, uniform)
        elif isinstance(step, Const) and (
            step.value == -1 or 1 < step.value <= _WIDEST_SHUFFLED_STRIDE
        ):
            loaded = _strided(w, whole, index, step.value, uniform, lanes)
        else:
            loaded = self._vector_access(buffer, index, partial(whole, where=uniform), scattered)
        return w.binary("icmp ne", loaded, zero) if node.dtype is bool_ else loaded

    def store(self, buffer: Buffer, index: Expr, value: Expr, where: Expr) -> None:
        """A store whose mask, if it has one, is a vector."""
        w, lanes = self.w, index.lanes
        stored, mask = self.value(value, lanes), self.value(where, lanes)
        self.value(buffer.address)
        if buffer.dtype is bool_:
            stored = w.convert("zext", stored, "i8")

        def run(first: Expr) -> Value:
            pointer = self._pointer(buffer, first)
            if where is not TRUE:
                return _masked_store(w, pointer, mask, stored)
            w.do(f"store {stored}, {pointer}, align 1")
            return Value("", "void")

        def scattered() -> Value:
            name = f"llvm.masked.scatter.{suffix(stored.element, lanes)}.{suffix('ptr', lanes)}"
            return w.call(name, [stored, self._pointer(buffer, index), mask], "void")

        if lanes == 1:
            run(index)
        else:
            self._vector_access(buffer, index, run, scattered)


def _strided(
    w: Writer, load: Callable[[Expr, Value], Value], index: Expr, step: int, mask: Value, lanes: int
) -> Value:
    """Whole vectors and a shuffle beat a gather. None reaches past the last element wanted."""
    lowest = substitute(index, {lane(lanes): as_index(lanes - 1 if step < 0 else 0)})
    span = (lanes - 1) * abs(step) + 1
    wanted = [(lanes - 1 - i) if step < 0 else i * step for i in range(lanes)]
    result = None
    for start in range(0, span, lanes):
        start, where = min(start, span - lanes), mask
        if mask.lanes > 1:
            owners = [
                wanted.index(at) if at in wanted else lanes for at in range(start, start + lanes)
            ]
            where = w.shuffle(mask, Value("zeroinitializer", "i1", lanes), owners)
        part = load(lowest + start, where)
        picks = [
            lanes + at - start if start <= at < start + lanes else i for i, at in enumerate(wanted)
        ]
        result = w.shuffle(result or part, part, picks)
    assert result is not None
    return result


def _masked_load(w: Writer, pointer: Value, mask: Value, element: str) -> Value:
    """Zero in the lanes that the mask leaves out.

    On AVX2 this names the instruction: LLVM 22 can turn its own intrinsic into a plain load, or
    abort, when it learns late that a register's worth of the mask is all false.
    """
    lanes, features = mask.lanes, w.target.features
    if element not in _AVX2_MASKED_LOADS or "avx2" not in features or "avx512f" in features:
        zero, name = Value("zeroinitializer", element, lanes), suffix(element, lanes)
        return w.call(f"llvm.masked.load.{name}.p0", [pointer, mask, zero], element, lanes)
    name, bits = _AVX2_MASKED_LOADS[element]
    if bits * lanes <= 256:
        name += ".256" * (bits * lanes == 256)
        return w.call(name, [pointer, w.convert("sext", mask, f"i{bits}")], element, lanes)
    half = lanes // 2
    further = w.emit(f"getelementptr {element}, {pointer}, i64 {half}", "ptr")
    low, high = (
        _masked_load(w, address, w.shuffle(mask, mask, [*range(start, start + half)]), element)
        for address, start in ((pointer, 0), (further, half))
    )
    return w.shuffle(low, high, [*range(lanes)])


def _masked_store(w: Writer, pointer: Value, mask: Value, stored: Value) -> Value:
    """On AVX-512, an empty `asm` hides the mask wherever an integer may have been narrowed.

    LLVM 22 merges the narrowing into the store. If it then sees that only one lane is set, it
    stores that lane at its former width, over the neighbours.
    """
    if "avx512f" in w.target.features and stored.element in ("i8", "i16", "i32"):
        bits = w.convert("bitcast", mask, f"i{mask.lanes}", 1)
        word = w.convert("zext", bits, "i64")
        hidden = w.emit(f'call i64 asm "", "=r,0"({word}) nounwind memory(none)', "i64")
        mask = w.convert("bitcast", w.convert("trunc", hidden, bits.element), "i1", mask.lanes)
    name = f"llvm.masked.store.{suffix(stored.element, stored.lanes)}.p0"
    return w.call(name, [stored, pointer, mask], "void")


def _in_memory(buffer: Buffer) -> str:
    return "i8" if buffer.dtype is bool_ else scalar_type(buffer.dtype)


def _lane_stride(index: Expr, lanes: int) -> Expr | None:
    step = stride(index, lane(lanes))
    if step is None or step.lanes > 1:
        return None
    return step if (index - step * lane(lanes)).lanes == 1 else None
