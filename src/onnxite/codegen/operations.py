"""LLVM for each kind of operation. Every one has a defined result on every input."""

from __future__ import annotations

from onnxite.codegen import wasm
from onnxite.codegen.writer import Value, Writer, literal, scalar_type, suffix
from onnxite.dtypes import DType, bool_, float16, float32, int32
from onnxite.loops.vector import Dot
from onnxite.symbolic import Const, Op

_FLOAT_OPCODES = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv",
    "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq",
}  # fmt: skip
_FLOAT_INTRINSICS = {
    "abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc",
    "round": "roundeven",
}  # fmt: skip


def operation(w: Writer, node: Op, args: list[Value]) -> Value:
    kind, source = node.kind, node.args[-1].dtype
    if kind in ("select", "branch"):
        return w.select(*args)
    if kind == "index":
        return args[0]
    if kind == "cast":
        return _cast(w, args[0], source, node.dtype)
    if kind == "bitcast":
        x = w.convert("zext", args[0], "i8") if source is bool_ else args[0]
        if node.dtype is bool_:
            return w.binary("icmp ne", x, literal(0, "i8", x.lanes))
        return w.convert("bitcast", x, scalar_type(node.dtype))
    if kind == "shuffle":
        return w.shuffle(args[0], args[1], list(node.detail))
    if kind == "across":
        return _across(w, node.detail, source, args[0])
    if kind == "dot":
        return _dot(w, node.detail, *args)
    if source.is_float:
        if kind in ("min", "max"):
            known = [isinstance(arg, Const) and arg.value == arg.value for arg in node.args]
            a, b = reversed(args) if known[1] else args
            return _float_extremum(w, kind, a, b, a_is_number=any(known))
        return _on_floats(w, kind, source, args)
    if kind in ("div", "rem", "floordiv", "mod"):
        return _divide(w, node, *args)
    return _on_integers(w, kind, source, args)


def _float_extremum(w: Writer, kind: str, a: Value, b: Value, *, a_is_number: bool) -> Value:
    # This form is one instruction on x86, and passes on a NaN in b.
    result = w.select(w.binary("fcmp ogt" if kind == "max" else "fcmp olt", a, b), a, b)
    return result if a_is_number else w.select(w.binary("fcmp uno", a, a), a, result)


def _on_floats(w: Writer, kind: str, dtype: DType, args: list[Value]) -> Value:
    x = args[0]
    if kind in _FLOAT_OPCODES:
        return w.binary(_FLOAT_OPCODES[kind], *args)
    if kind in _FLOAT_INTRINSICS:
        return w.intrinsic(_FLOAT_INTRINSICS[kind], x)
    if kind == "neg":
        return w.emit(f"fneg {x}", x.element, x.lanes)
    if kind == "fma":
        if w.target.has_fma:
            return w.intrinsic("fma", *args)
        if w.target.has_relaxed_fma and x.lanes == w.target.lanes(dtype):
            return wasm.relaxed_multiply_add(w, args)
        return w.binary("fadd", w.binary("fmul", x, args[1]), args[2])
    name = {"rem": "fmod"}.get(kind, kind) + ("f" if dtype is float32 else "")
    result = Value("poison", x.element, x.lanes)
    for position in range(x.lanes):
        one = w.call(name, [w.extract(arg, position) for arg in args], x.element)
        if x.lanes == 1:
            return one
        result = w.emit(f"insertelement {result}, {one}, i32 {position}", x.element, x.lanes)
    return result


def _on_integers(w: Writer, kind: str, dtype: DType, args: list[Value]) -> Value:
    a, b = args[0], args[-1]
    sign = "s" if dtype.kind == "int" else "u"

    def number(value: int) -> Value:
        return literal(value, a.element, a.lanes)

    if kind in ("add", "sub", "mul", "and", "or", "xor"):
        return w.binary(kind, a, b)
    if kind in ("lt", "le", "eq"):
        return w.binary("icmp eq" if kind == "eq" else f"icmp {sign}{kind}", a, b)
    if kind in ("min", "max"):
        return w.intrinsic(sign + kind, a, b)
    if kind == "not":
        return w.binary("xor", a, number(1 if dtype is bool_ else -1))
    if kind == "neg":
        return w.binary("sub", number(0), a)
    if kind == "abs":
        return a if sign == "u" else w.intrinsic("abs", a, literal(0, "i1"))
    if kind == "broadcast":
        return w.select(w.binary("icmp eq", a, number(1)), b, a)
    if kind == "shr" and sign == "s":
        return w.binary("ashr", a, w.intrinsic("umin", b, number(dtype.bits - 1)))
    shifted = w.binary({"shl": "shl", "shr": "lshr"}[kind], a, b)
    return w.select(w.binary("icmp ult", b, number(dtype.bits)), shifted, number(0))


def _divide_by_size(w: Writer, node: Op, a: Value, b: Value) -> Value:
    """Rounding down, by what is not negative. Most divisions are these, so they are kept short."""
    (top, bottom), zero = node.args, literal(0, a.element, a.lanes)
    is_fixed = isinstance(bottom, Const) and bottom.value > 0
    # A range only holds where the division is meant to run, and it may have been hoisted.
    safe = b if is_fixed else w.intrinsic("smax", b, literal(1, a.element, a.lanes))
    if top.lo >= 0:
        result = w.binary("udiv" if node.kind == "floordiv" else "urem", a, safe)
    else:  # the complement of a negative number has the complement as its quotient
        sign = w.binary("ashr", a, literal(node.dtype.bits - 1, a.element, a.lanes))
        result = w.binary("xor", w.binary("udiv", w.binary("xor", a, sign), safe), sign)
        if node.kind == "mod":
            result = w.binary("sub", a, w.binary("mul", result, safe))
    if node.kind == "mod" or is_fixed or bottom.lo > 0:
        return result
    return w.select(w.binary("icmp eq", b, zero), zero, result)


def _divide(w: Writer, node: Op, a: Value, b: Value) -> Value:
    """The hardware traps on a zero divisor and on the least integer over -1: step around both."""
    top, bottom = node.args
    quotient, floors = node.kind in ("div", "floordiv"), node.kind in ("floordiv", "mod")
    zero, one, minus_one = (literal(n, a.element, a.lanes) for n in (0, 1, -1))
    lo, hi = (bottom.value,) * 2 if isinstance(bottom, Const) else (bottom.lo, bottom.hi)
    if floors and lo == hi and lo > 0 and lo.bit_count() == 1 and node.dtype.kind == "int":
        operand = literal(lo.bit_length() - 1 if quotient else lo - 1, a.element, a.lanes)
        return w.binary("ashr" if quotient else "and", a, operand)
    if floors and lo >= 0 and node.is_index:
        return _divide_by_size(w, node, a, b)
    signed = node.dtype.kind == "int" and not (top.lo >= 0 and lo >= 0)
    safe = b
    if not lo == hi > 0:  # a range only holds where the division is meant to run; a constant always
        by_zero = w.binary("icmp eq", b, zero)
        safe = w.select(by_zero, one, b)
        if signed:
            by_minus_one = w.binary("icmp eq", b, minus_one)
            safe = w.select(by_minus_one, one, safe)
    result = w.binary(("s" if signed else "u") + ("div" if quotient else "rem"), a, safe)
    if signed and floors:
        rest = w.binary("srem", a, safe)
        signs_differ = w.binary("icmp slt", w.binary("xor", rest, safe), zero)
        overshot = w.binary("and", w.binary("icmp ne", rest, zero), signs_differ)
        result = w.select(
            overshot, w.binary("add", result, minus_one if quotient else safe), result
        )
    if quotient and safe is not b:
        result = w.select(by_zero, zero, result)
        if signed:
            result = w.select(by_minus_one, w.binary("sub", zero, a), result)
    return result


def _cast(w: Writer, x: Value, source: DType, dtype: DType) -> Value:
    element = scalar_type(dtype)
    # LLVM sees a `half` only here: on some targets even moving one calls a library.
    if source is float16:
        return w.convert("fpext", w.convert("bitcast", x, "half"), element)
    if dtype is float16:
        return w.convert("bitcast", w.convert("fptrunc", x, "half"), element)
    if dtype is bool_:
        zero = literal("0.0" if source.is_float else 0, x.element, x.lanes)
        return w.binary("fcmp une" if source.is_float else "icmp ne", x, zero)
    if source.is_float and dtype.is_float:
        return w.convert("fpext" if dtype.bits > source.bits else "fptrunc", x, element)
    if dtype.is_float:
        return w.convert("sitofp" if source.kind == "int" else "uitofp", x, element)
    if source.is_float:
        opcode = "fptoui" if dtype.kind == "uint" and dtype.bits >= 32 else "fptosi"
        x = w.convert(opcode, x, f"i{max(dtype.bits, 32)}")
        x = w.emit(f"freeze {x}", x.element, x.lanes)  # out of range, any value but never poison
    if x.element == element:
        return x
    if int(x.element[1:]) > dtype.bits:
        return w.convert("trunc", x, element)
    return w.convert("sext" if source.kind == "int" else "zext", x, element)


def _across(w: Writer, combiner: str, dtype: DType, x: Value) -> Value:
    if x.lanes == 1:
        return x
    if dtype is bool_:
        name = "or" if combiner in ("max", "add") else "and"
        return w.call(f"llvm.vector.reduce.{name}.{suffix('i1', x.lanes)}", [x], "i1")
    if dtype.is_float and combiner in ("min", "max"):
        has_nan = _across(w, "max", bool_, w.binary("fcmp uno", x, x))
        nan = literal("0x7FF8000000000000", x.element)
        return w.select(has_nan, nan, _tree(w, combiner, dtype, x))
    return _tree(w, combiner, dtype, x)


def _tree(w: Writer, combiner: str, dtype: DType, x: Value) -> Value:
    while x.lanes > 1:
        half = x.lanes // 2
        a, b = (
            w.extract(x, start) if half == 1 else w.shuffle(x, x, list(range(start, start + half)))
            for start in (0, half)
        )
        if not dtype.is_float:
            x = _on_integers(w, combiner, dtype, [a, b])
        elif combiner in ("min", "max"):
            x = _float_extremum(w, combiner, a, b, a_is_number=True)
        else:
            x = _on_floats(w, combiner, dtype, [a, b])
    return x


def _dot(w: Writer, form: Dot, total: Value, a: Value, b: Value) -> Value:
    lanes, depth = total.lanes, 32 // form.left.bits
    a, b = (
        w.convert("bitcast", x, "bfloat" if dtype.is_float else scalar_type(dtype), lanes * depth)
        for x, dtype in ((a, form.left), (b, form.right))
    )
    if not form.instruction:
        products = w.binary("mul", _cast(w, a, form.left, int32), _cast(w, b, form.right, int32))
        for start in range(depth):
            picks = list(range(start, lanes * depth, depth))
            total = w.binary("add", total, w.shuffle(products, products, picks))
        return total
    b = b if form.right.bits == form.left.bits else _cast(w, b, form.right, form.left)
    operands = [b, a] if form.right.kind == "uint" else [a, b]  # the unsigned one goes first
    if form.adds:
        sums = w.call(form.instruction, [total, *operands], total.element, lanes)
    else:
        sums = w.convert("bitcast", total, "i16", 2 * lanes) if form.in_halves else total
        sums = w.binary("add", sums, w.call(form.instruction, operands, sums.element, sums.lanes))
    if form.keeps_order and ".x86." in form.instruction:
        barrier = f'call {sums.type} asm sideeffect "", "=v,0"({sums})'
        sums = w.emit(barrier, sums.element, sums.lanes)
    return w.convert("bitcast", sums, total.element, lanes) if form.in_halves else sums
