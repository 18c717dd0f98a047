"""Write loop IR as Python: `with` blocks are the control flow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from onnxite.dtypes import DType
from onnxite.loops import ir
from onnxite.loops.externs import Prototype
from onnxite.loops.ir import Buffer
from onnxite.symbolic import TRUE, Const, Dim, Expr, Scalar, Var, as_expr, as_index
from onnxite.symbolic.expr import INT_MAX, INT_MIN

_ANY_INDEX = (INT_MIN, INT_MAX)


def parameter(name: str) -> Var:
    """An int64 argument of a function: an address, a count or a size."""
    return Var(name, bounds=_ANY_INDEX)


class Builder:
    """Collects statements. An expression is evaluated by the statement that it ends up in, so
    `let` anything that reads memory or a variable which is about to change.
    """

    def __init__(self) -> None:
        self.body: list[ir.Stmt] = []

    def let(self, value: Scalar, name: str = "t") -> Expr:
        """The value as it is now."""
        value = as_expr(value)
        if isinstance(value, Const) or (isinstance(value, Var) and not value.mutable):
            return value
        bounds = (value.lo, value.hi) if value.is_index else None
        var = Var(name, value.dtype, bounds=bounds, lanes=value.lanes)
        self.body.append(ir.Assign(var, value))
        return var

    def define(self, var: Var, value: Dim) -> None:
        """Give a value to a symbol or an axis that exists already."""
        self.body.append(ir.Assign(var, as_index(value)))

    def let_index(self, value: Dim, name: str = "t") -> Expr:
        return self.let(as_index(value), name)

    def variable(self, initial: Scalar, name: str = "v", lanes: int = 1) -> Var:
        """A variable that `assign` can change. A Python int makes an index, a float a float32."""
        value = as_expr(initial)
        lanes = max(lanes, value.lanes)
        bounds = _ANY_INDEX if isinstance(initial, int) and value.is_index else None
        var = Var(name, value.dtype, bounds=bounds, lanes=lanes, mutable=True)
        self.assign(var, value)
        return var

    def assign(self, var: Var, value: Scalar) -> None:
        value = as_expr(value, var.dtype)
        assert value.dtype is var.dtype, f"{var}: {var.dtype} cannot take {value.dtype}"
        self.body.append(ir.Assign(var, value))

    def store(self, buffer: Buffer, index: Dim, value: Scalar, mask: Expr = TRUE) -> None:
        value = as_expr(value, buffer.dtype)
        assert value.dtype is buffer.dtype, f"a {buffer.dtype} buffer cannot take {value.dtype}"
        self.body.append(ir.Store(buffer, as_index(index), value, mask))

    def stack(self, dtype: DType, count: int, name: str = "local") -> Buffer:
        address = parameter(name)
        self.body.append(ir.Allocate(address, max(count, 1) * dtype.itemsize))
        return Buffer(address, dtype, as_index(count))

    def call(self, callee: str | Expr, *args: Scalar, prototype: Prototype | None = None) -> Var:
        result = Var("r", bounds=_ANY_INDEX)
        self.body.append(ir.Call(result, callee, tuple(map(as_expr, args)), prototype))
        return result

    def reach(self, buffer: Buffer, first: Dim, count: Dim, mask: Expr = TRUE) -> None:
        """Say, for the checked build, which elements a function will touch by their address."""
        mask &= as_index(count) > 0
        ends = (ir.load(buffer, as_index(index), mask) for index in (first, first + count - 1))
        self.body.append(ir.Call(None, "reach", tuple(ends)))

    def break_if(self, condition: Scalar = True) -> None:
        with self.when(condition):
            self.body.append(ir.Break())

    def return_if(self, condition: Scalar, value: Dim) -> None:
        with self.when(condition):
            self.body.append(ir.Return(as_index(value)))

    @contextmanager
    def into(self, body: list[ir.Stmt]) -> Iterator[None]:
        outer, self.body = self.body, body
        try:
            yield
        finally:
            self.body = outer

    def reopen(self, stmt: ir.Stmt, shell: ir.Stmt | None = None) -> Iterator[list[ir.Stmt]]:
        """Add the statement with empty blocks, or `shell` in its place. Yields each of its old
        blocks while the new one is being written.
        """
        self.body.append(shell := shell or ir.emptied(stmt))
        for block, copy in zip(ir.blocks(stmt), ir.blocks(shell), strict=True):
            with self.into(copy):
                yield block

    @contextmanager
    def loop(self, stop: Dim, *, start: Dim = 0, name: str = "i") -> Iterator[Var]:
        first, last = as_index(start), as_index(stop)
        steady = first.lo >= 0 and not last.reads and not any(v.mutable for v in last.free)
        var = Var(name, extent=last) if steady else Var(name, bounds=(first.lo, INT_MAX - 1))
        with self.over(var, first, last):
            yield var

    @contextmanager
    def over(self, var: Var, start: Dim, stop: Dim) -> Iterator[None]:
        """A loop whose variable exists already."""
        stmt = ir.For(var, as_index(start), as_index(stop), [])
        self.body.append(stmt)
        with self.into(stmt.body):
            yield

    @contextmanager
    def each(self, count: Dim) -> Iterator[Var]:
        """A loop of `let`s and stores, none of whose trips touches what another stores."""
        stop = self.let_index(count)
        stmt = ir.For(Var("i", extent=stop), as_index(0), stop, [], is_independent=True)
        self.body.append(stmt)
        with self.into(stmt.body):
            yield stmt.var

    @contextmanager
    def forever(self) -> Iterator[None]:
        stmt = ir.Forever([])
        self.body.append(stmt)
        with self.into(stmt.body):
            yield

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        stmt = ir.If(as_expr(condition), [], [])
        self.body.append(stmt)
        with self.into(stmt.body):
            yield

    def block(self) -> AbstractContextManager[None]:
        """Variables defined inside it end with it."""
        return self.when(True)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` just before."""
        stmt = self.body[-1]
        assert isinstance(stmt, ir.If), "`otherwise` must follow a `when`"
        with self.into(stmt.otherwise):
            yield
