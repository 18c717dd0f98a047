"""LLVM for statements, functions and whole modules."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from onnxite.codegen import externs, float_mode, matrices, wasm
from onnxite.codegen.expressions import ZEROS, ZEROS_BYTES, Expressions
from onnxite.codegen.writer import Scope, Value, Writer, literal, scalar_type, vector_of
from onnxite.loops import ir
from onnxite.loops.externs import STANDARD_C, Prototype
from onnxite.symbolic import TRUE, Const, Var
from onnxite.target import Target


def _runs_once(loop: ir.For) -> bool:
    is_single = isinstance(loop.start, Const) and loop.stop == loop.start.value + 1
    return is_single and not any(isinstance(s, ir.Break) for s in ir.statements(loop.body))


class _FunctionWriter:
    def __init__(
        self,
        target: Target,
        declarations: dict[str, str],
        own: Collection[str],
        prototypes: Mapping[str, Prototype],
    ) -> None:
        self.w = Writer(target, declarations)
        self.expressions = Expressions(self.w)
        self._own, self._prototypes = own, prototypes
        self._exits: list[str] = []

    def write(self, function: ir.Function) -> str:
        params = [Value(self.w.fresh(), scalar_type(param.dtype)) for param in function.params]
        for param, value in zip(function.params, params, strict=True):
            self._define(param, value)
        self._block(function.body)
        linkage = "dso_local" if function.exported else "internal"
        head = f"define {linkage} i64 @{function.name}({', '.join(map(str, params))}) #0 {{"
        return "\n".join([head, *self.w.prologue, *self.w.lines, "  ret i64 0", "}"])

    def _define(self, var: Var, value: Value) -> None:
        self.expressions.variables[var] = value, len(self.w.scopes) - 1

    @contextmanager
    def _scope(self, *, is_loop: bool) -> Iterator[None]:
        w = self.w
        w.scopes.append(Scope(is_loop))
        w.lines = w.scopes[-1].lines
        yield
        inner = w.scopes.pop().lines
        w.lines = w.scopes[-1].lines
        w.lines.extend(inner)

    def _block(self, body: Sequence[ir.Stmt]) -> None:
        for stmt in body:
            self.expressions.next_statement()
            self._statement(stmt)

    def _statement(self, stmt: ir.Stmt) -> None:
        w, value = self.w, self.expressions.value
        match stmt:
            case ir.Assign(var=var) if var.mutable:
                if var not in self.expressions.variables:
                    element = scalar_type(var.dtype)
                    cell = w.alloca(vector_of(element, var.lanes))
                    self._define(var, Value(cell, element, var.lanes))
                cell = self.expressions.variables[var][0].text
                w.do(f"store {value(stmt.value, var.lanes)}, ptr {cell}")
            case ir.Assign(var=var):
                self._define(var, value(stmt.value, var.lanes))
            case ir.Store() if stmt.mask is not TRUE and stmt.mask.lanes == 1:
                self._if(ir.If(stmt.mask, [ir.Store(stmt.buffer, stmt.index, stmt.value)], []))
            case ir.Store():
                self.expressions.store(stmt.buffer, stmt.index, stmt.value, stmt.mask)
            case ir.Allocate():
                pointer = Value(w.alloca(f"[{stmt.size} x i8]"), "ptr")
                self._define(stmt.address, w.convert("ptrtoint", pointer, "i64"))
                self.expressions.remember_pointer(stmt.address, pointer)
            case ir.Call(callee="reach"):
                pass
            case ir.Call():
                result = self._call(stmt)
                if stmt.result is not None:
                    self._define(stmt.result, result)
            case ir.If():
                self._if(stmt)
            case ir.For() | ir.Forever():
                self._loop(stmt)
            case ir.Break():
                w.do(f"br label %{self._exits[-1]}")
                w.label(w.fresh("L"))
            case ir.Return():
                w.do(f"ret {value(stmt.value)}")
                w.label(w.fresh("L"))

    def _if(self, stmt: ir.If) -> None:
        w = self.w
        if isinstance(stmt.condition, Const):
            with self._scope(is_loop=False):
                self._block(stmt.body if stmt.condition else stmt.otherwise)
            return
        then, after = w.fresh("L"), w.fresh("L")
        otherwise = w.fresh("L") if stmt.otherwise else after
        w.do(f"br {self.expressions.value(stmt.condition)}, label %{then}, label %{otherwise}")
        for label, body in [(then, stmt.body), (otherwise, stmt.otherwise)][
            : 1 + bool(stmt.otherwise)
        ]:
            w.label(label)
            with self._scope(is_loop=False):
                self._block(body)
            w.do(f"br label %{after}")
        w.label(after)

    def _loop(self, stmt: ir.For | ir.Forever) -> None:
        w = self.w
        if isinstance(stmt, ir.For) and _runs_once(stmt):
            with self._scope(is_loop=False):
                self._define(stmt.var, self.expressions.value(stmt.start))
                self._block(stmt.body)
            return
        before, top, latch, after = (w.fresh("L") for _ in range(4))
        if isinstance(stmt, ir.For):
            start, stop = self.expressions.value(stmt.start), self.expressions.value(stmt.stop)
            entered = w.binary("icmp slt", start, stop)
        self._exits.append(after)
        with self._scope(is_loop=True):
            w.do(f"br label %{before}")
            w.label(before)
            if isinstance(stmt, ir.For):
                w.do(f"br {entered}, label %{top}, label %{after}")
                w.label(top)
                following = w.fresh()
                counter = w.emit(
                    f"phi i64 [{start.text}, %{before}], [{following}, %{latch}]", "i64"
                )
                # LLVM's strength reduction pays only in innermost loops, and elsewhere takes half
                # of its compile time. It cannot see through a freeze.
                nested = any(isinstance(s, (ir.For, ir.Forever)) for s in ir.statements(stmt.body))
                self._define(stmt.var, w.emit(f"freeze {counter}", "i64") if nested else counter)
                self._block(stmt.body)
                w.do(f"br label %{latch}")
                w.label(latch)
                w.do(f"{following} = add nsw {counter}, 1")
                again = w.binary("icmp ne", Value(following, "i64"), stop)
                w.do(f"br {again}, label %{top}, label %{after}")
            else:
                self._block(stmt.body)
                w.do(f"br label %{before}")
        w.label(self._exits.pop())

    def _call(self, stmt: ir.Call) -> Value:
        w, callee = self.w, stmt.callee
        args = [self.expressions.value(arg) for arg in stmt.args]
        if not isinstance(callee, str):
            pointer = w.convert("inttoptr", self.expressions.value(callee), "ptr")
            if stmt.prototype:
                return externs.call(w, pointer, stmt.prototype, args)
            name = pointer.text
        elif w.target.is_wasm and callee in wasm.IGNORED | wasm.BULK:
            return wasm.bulk(w, callee, *args) if callee in wasm.BULK else literal(0, "i64")
        elif callee in ir.INTRINSICS:
            return self._intrinsic(callee, args)
        elif callee in self._own:
            name = f"@{callee}"
        elif callee in self._prototypes:
            return externs.call(w, callee, self._prototypes[callee], args)
        else:  # ours, in another piece of the program
            name = w.declare(callee, "hidden i64", [arg.type for arg in args])
        return w.emit(f"call i64 {name}({', '.join(map(str, args))})", "i64")

    def _intrinsic(self, name: str, args: list[Value]) -> Value:
        w = self.w
        if name == "pause":
            if w.target.arch == "x86_64":
                return w.call("llvm.x86.sse2.pause", [], "void")
            return w.call("llvm.aarch64.hint", [literal(1, "i32")], "void")
        if name.startswith("matrix."):
            return matrices.instruction(w, name.removeprefix("matrix."), args)
        if name == "float_mode.enter":
            return float_mode.enter(w, args[0])
        if name == "float_mode.restore":
            return float_mode.swap(w, args[0])
        pointer = w.convert("inttoptr", args[0], "ptr")
        if name == "prefetch":
            return w.call(
                "llvm.prefetch.p0", [pointer, *[literal(n, "i32") for n in (0, 2, 1)]], "void"
            )
        if name == "atomic.load":
            return w.emit(f"load atomic i64, {pointer} seq_cst, align 8", "i64")
        if name == "atomic.compare_swap":
            pair = w.emit(f"cmpxchg {pointer}, {args[1]}, {args[2]} seq_cst seq_cst", "{i64, i1}")
            return w.emit(f"extractvalue {pair}, 0", "i64")
        opcode = "add" if name == "atomic.add" else "xchg"
        return w.emit(f"atomicrmw {opcode} {pointer}, {args[1]} seq_cst", "i64")


def to_llvm(module: ir.Module, target: Target) -> str:
    """The module as LLVM assembly."""
    declarations: dict[str, str] = {}
    own = {function.name for function in module.functions}
    prototypes = {**STANDARD_C, **module.externs}
    functions = [
        _FunctionWriter(target, declarations, own, prototypes).write(f) for f in module.functions
    ]
    linkage = "weak hidden" if module.shares_globals else "internal"
    memory = [
        f"{ZEROS} = internal constant [{ZEROS_BYTES} x i8] zeroinitializer, align 64",
        *[
            f"@{name} = {linkage} global [{size} x i8] zeroinitializer, align 64"
            for name, size in module.globals.items()
        ],
    ]
    bits = 8 * target.vector_bytes
    attributes = (
        f'attributes #0 = {{ nounwind noinline "prefer-vector-width"="{bits}" '
        f'"min-legal-vector-width"="{bits}" }}'
    )
    return "\n\n".join(
        ["\n".join(memory), *functions, "\n".join(declarations.values()), attributes]
    )
