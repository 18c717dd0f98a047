"""The nodes of scalar expressions, shared by dimensions, indices and element values.

Nodes are immutable and interned, so equal expressions are the same object. Build them with the
functions of `scalar` and `algebra`, or with Python's operators, which fold and simplify.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar
from weakref import ref

from onnxite.dtypes import DType, int64
from onnxite.errors import ShapeError

INT_MIN, INT_MAX = -(2**63), 2**63 - 1
MAX_SIZE = 2**48  # no dimension is larger: the address space is not
LIKELY_SIZE = 128  # the guess at a size that is unknown until run time

Dim: TypeAlias = "int | Expr"
Scalar: TypeAlias = "Expr | int | float"
Order: TypeAlias = tuple[Any, ...]

next_serial = itertools.count().__next__
serial_of = attrgetter("serial")
_NO_VARS: frozenset[Var] = frozenset()
_FEW_OPERANDS = 16  # growing a set for each of more would take quadratic time
E = TypeVar("E", bound="Expr")


class _Entry(ref["Expr"]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# As a `WeakValueDictionary`, whose methods, being Python, would take a tenth of a compile.
_interned: dict[tuple[Any, ...], _Entry] = {}


def _forget(entry: _Entry, table: dict[tuple[Any, ...], _Entry] = _interned) -> None:
    if table.get(entry.key) is entry:
        del table[entry.key]


def intern(cls: type[E], key: tuple[Any, ...], *fields: Any) -> E:
    """The one node `cls(*fields)`, which `key` tells from the others of its class."""
    key = (cls, key)
    entry = _interned.get(key)
    node: Any = None if entry is None else entry()
    if node is None:
        node = cls(*fields)
        entry = _Entry(node, _forget)
        entry.key, _interned[key] = key, entry
    return node  # type: ignore[no-any-return]


class Expr:
    """A value of one element type: a scalar, or a vector when `lanes` is more than 1.

    An *index* is an int64 that is trusted not to overflow. Indices are kept in polynomial normal
    form and carry a range `lo..hi`; other integers wrap and are left as written.
    """

    __slots__ = (
        "__weakref__", "args", "dtype", "free", "hi", "is_index", "lanes", "lo", "order", "reads",
        "serial",
    )  # fmt: skip
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators
    always_reads: ClassVar[bool] = False  # whether every node of the class has `reads`

    def __init__(self, dtype: DType, args: tuple[Expr, ...] = ()) -> None:
        self.dtype, self.args, self.serial = dtype, args, next_serial()
        self.is_index, self.lo, self.hi = False, INT_MIN, INT_MAX
        self.order: Order = ()  # see `order_of`; a variable and an atom always have theirs
        free, lanes, reads = _NO_VARS, 1, self.always_reads
        if len(args) > _FEW_OPERANDS:
            free = free.union(*[arg.free for arg in args])
        for arg in args:
            if (own := arg.free) is not free and not own <= free:
                free = own if free <= own else free | own
            if arg.lanes > lanes:
                lanes = arg.lanes
            if arg.reads:
                reads = True
        self.free: frozenset[Var] = free
        self.lanes: int = lanes
        self.reads: bool = reads  # whether the value depends on memory

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        """The same operation on other operands."""
        raise NotImplementedError

    def traits(self) -> tuple[Any, ...]:
        """What tells it from other nodes of its class, type and operands."""
        raise NotImplementedError

    def describe(self, args: Sequence[str]) -> str:
        """The node's text, given that of its operands."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.describe([repr(arg) for arg in self.args])

    if TYPE_CHECKING:  # a constant may equal an int

        def __eq__(self, other: object) -> bool: ...

    def __bool__(self) -> bool:
        raise ShapeError(f"{self} is known only at run time, so Python cannot branch on it")

    def __add__(self, other: Scalar) -> Expr:
        return scalar.apply("add", self, other)

    def __radd__(self, other: Scalar) -> Expr:
        return scalar.apply("add", other, self)

    def __sub__(self, other: Scalar) -> Expr:
        return scalar.apply("sub", self, other)

    def __rsub__(self, other: Scalar) -> Expr:
        return scalar.apply("sub", other, self)

    def __mul__(self, other: Scalar) -> Expr:
        return scalar.apply("mul", self, other)

    def __rmul__(self, other: Scalar) -> Expr:
        return scalar.apply("mul", other, self)

    def __truediv__(self, other: Scalar) -> Expr:
        return scalar.apply("div", self, other)

    def __rtruediv__(self, other: Scalar) -> Expr:
        return scalar.apply("div", other, self)

    def __floordiv__(self, other: Dim) -> Expr:
        return scalar.apply("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Expr:
        return scalar.apply("floordiv", other, self)

    def __mod__(self, other: Dim) -> Expr:
        return scalar.apply("mod", self, other)

    def __rmod__(self, other: Dim) -> Expr:
        return scalar.apply("mod", other, self)

    def __neg__(self) -> Expr:
        return scalar.apply("neg", self)

    def __abs__(self) -> Expr:
        return scalar.apply("abs", self)

    def __lt__(self, other: Scalar) -> Expr:
        return scalar.apply("lt", self, other)

    def __le__(self, other: Scalar) -> Expr:
        return scalar.apply("le", self, other)

    def __gt__(self, other: Scalar) -> Expr:
        return scalar.apply("lt", other, self)

    def __ge__(self, other: Scalar) -> Expr:
        return scalar.apply("le", other, self)

    def __and__(self, other: Scalar) -> Expr:
        return scalar.apply("and", self, other)

    def __or__(self, other: Scalar) -> Expr:
        return scalar.apply("or", self, other)

    def __xor__(self, other: Scalar) -> Expr:
        return scalar.apply("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Expr:
        return scalar.apply("not", self)

    def __lshift__(self, other: Scalar) -> Expr:
        return scalar.apply("shl", self, other)

    def __rshift__(self, other: Scalar) -> Expr:
        return scalar.apply("shr", self, other)


class Const(Expr):
    """A number. An int64 constant equals the plain `int` of the same value."""

    __slots__ = ("value",)

    def __init__(self, value: Any, dtype: DType) -> None:
        super().__init__(dtype)
        self.value = value
        if dtype is int64:
            self.is_index, self.lo, self.hi = True, value, value

    def __reduce__(self) -> tuple[Any, ...]:
        return scalar.const, (self.value, self.dtype)

    def traits(self) -> tuple[Any, ...]:
        return (repr(self.value),)

    def describe(self, args: Sequence[str]) -> str:
        return f"{self.value:.7g}" if self.dtype.is_float else str(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return self is other or (self.is_index and isinstance(other, int) and self.value == other)

    def __hash__(self) -> int:
        return hash(self.value) if self.is_index else self.serial


class Var(Expr):
    """A named value: a symbolic dimension, an axis that runs over `range(extent)`, or a local.

    A `standard` one is the only one of its name and extent, and serves every graph.
    """

    __slots__ = ("estimate", "extent", "mutable", "name", "standard")

    def __init__(
        self,
        name: str,
        dtype: DType = int64,
        *,
        extent: Expr | None = None,
        bounds: tuple[int, int] | None = None,
        lanes: int = 1,
        mutable: bool = False,
        estimate: int = LIKELY_SIZE,
        standard: bool = False,
    ) -> None:
        super().__init__(dtype)
        self.name, self.extent, self.mutable, self.lanes = name, extent, mutable, lanes
        self.estimate = estimate  # a likely value, for cost formulas only
        self.free = frozenset((self,))
        if extent is not None:
            bounds = (0, max(min(extent.hi - 1, MAX_SIZE), 0))
        if bounds is not None:
            self.is_index, (self.lo, self.hi) = True, bounds
        self.standard, self.order = standard, (0, self.serial)
        if standard:
            self.order = (1, name, dtype.name, () if extent is None else order_of(extent), lanes)
            if extent is None:
                _standard[name, dtype] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new variable, unless it is a standard one."""
        if self.standard and self.extent is not None:
            return shapes.axis, (self.name, self.extent, self.lanes)
        if self.standard:
            return _standard_variable, (self.name, self.dtype)
        bounds = (self.lo, self.hi) if self.is_index else None
        sizes = {"extent": self.extent, "bounds": bounds, "lanes": self.lanes}
        options: dict[str, Any] = sizes | {"mutable": self.mutable, "estimate": self.estimate}
        return partial(type(self), **options), (self.name, self.dtype)

    def traits(self) -> tuple[Any, ...]:
        sizes = self.extent, self.lo, self.hi, self.lanes, self.estimate
        return self.name, self.mutable, self.standard, *sizes

    def describe(self, args: Sequence[str]) -> str:
        return self.name


_standard: dict[tuple[str, DType], Var] = {}  # those that modules define as they are imported


def _standard_variable(name: str, dtype: DType) -> Var:
    return _standard[name, dtype]


_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "lt": "<",
    "le": "<=", "eq": "==", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip


class Op(Expr):
    """One operation; `scalar` lists the kinds. `detail` is any part that is not an operand."""

    __slots__ = ("detail", "kind")

    def __init__(self, kind: str, dtype: DType, args: tuple[Expr, ...], detail: Any) -> None:
        Expr.__init__(self, dtype, args)
        self.kind, self.detail = kind, detail

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return scalar.reapply(self, args)

    def __reduce__(self) -> tuple[Any, ...]:
        bounds = (self.lo, self.hi) if self.is_index else None
        return _restored_op, (self.kind, self.dtype, self.args, self.detail, self.lanes, bounds)

    def traits(self) -> tuple[Any, ...]:
        return self.kind, repr(self.detail)

    def describe(self, args: Sequence[str]) -> str:
        if self.kind in _INFIX:
            return f"({args[0]} {_INFIX[self.kind]} {args[1]})"
        if self.kind == "index":
            return args[0]
        name = self.dtype.short if self.kind == "cast" else self.kind
        return f"{name}({', '.join(args if self.detail is None else [*args, str(self.detail)])})"


def make_op(kind: str, dtype: DType, args: Sequence[Expr], detail: Any = None) -> Op:
    """The node as written, with no simplification."""
    key = (kind, dtype, detail, *map(serial_of, args))
    return intern(Op, key, kind, dtype, tuple(args), detail)


def _restored_op(
    kind: str,
    dtype: DType,
    args: Sequence[Expr],
    detail: Any,
    lanes: int,
    bounds: tuple[int, int] | None,
) -> Op:
    node = make_op(kind, dtype, args, detail)
    node.lanes = lanes
    if bounds is not None:
        node.is_index, (node.lo, node.hi) = True, bounds
        order_of(node)
    return node


class Binder(Expr):
    """A node whose first operand ranges over `axes`. The other operands are their extents."""

    __slots__ = ("axes",)

    def __init__(self, body: Expr, axes: tuple[Var, ...]) -> None:
        super().__init__(body.dtype, (body, *[extent_of(axis) for axis in axes]))
        self.axes = axes
        self.free = self.free - frozenset(axes)

    @property
    def body(self) -> Expr:
        return self.args[0]

    def axes_apart_from(self, free: Iterable[Var], extents: Sequence[Expr]) -> list[Var]:
        """Axes that capture none of `free`, and that `rebind` is unlikely to rename."""
        raise NotImplementedError

    def rebind(self, body: Expr, axes: Sequence[Var]) -> Expr:
        """The same operation over other axes."""
        raise NotImplementedError

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        moved = {
            axis: Var(axis.name, extent=extent)
            for axis, extent in zip(self.axes, args[1:], strict=True)
            if extent is not axis.extent
        }
        body = rewrite.substitute(args[0], moved)
        return self.rebind(body, [moved.get(axis, axis) for axis in self.axes])


def order_of(node: Expr) -> Order:
    """A key to sort by that is the same in every process.

    Serial numbers are not: an interned node is as old as the first graph that needed it. Only
    the age of what each graph makes anew counts here: its tensors, buffers and own variables.
    """
    if not node.order:
        rank = 3 if isinstance(node, Const) else 2
        traits, args = _ordered(node.traits()), tuple(map(order_of, node.args))
        node.order = rank, type(node).__name__, node.dtype.name, traits, args
    return node.order


def _ordered(trait: Any) -> Any:
    if isinstance(trait, tuple):
        return tuple(map(_ordered, trait))
    return order_of(trait) if isinstance(trait, Expr) else getattr(trait, "serial", trait)


def extent_of(axis: Var) -> Expr:
    assert axis.extent is not None, f"{axis} is not an axis"
    return axis.extent


def is_op(expr: Expr, kind: str) -> bool:
    return isinstance(expr, Op) and expr.kind == kind


from onnxite.symbolic import rewrite, scalar, shapes  # noqa: E402  (they build the nodes defined above)
