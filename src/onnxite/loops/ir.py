"""The loop IR: functions of structured statements over scalar expressions.

An expression is a vector when it mentions `lane(n)` or a vector variable; scalars beside it are
repeated in each lane. Addresses are int64 values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from onnxite.dtypes import DType
from onnxite.loops.externs import Prototype
from onnxite.symbolic import TRUE, Dim, Expr, Var, as_index
from onnxite.symbolic.expr import intern, next_serial

STACK_ALIGNMENT = 64  # the widest vector's


@dataclass(frozen=True, eq=False)
class Buffer:
    """`extent` elements at `address`. Only the native runtime's own records have no extent."""

    address: Expr
    dtype: DType
    extent: Expr | None = None
    serial: int = field(default_factory=next_serial)

    def __getitem__(self, index: Dim) -> Expr:
        return load(self, as_index(index))

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.address, self.dtype, self.extent)

    @property
    def free(self) -> frozenset[Var]:
        return self.address.free if self.extent is None else self.address.free | self.extent.free

    def address_of(self, index: Dim) -> Expr:
        return self.address + as_index(index) * self.dtype.itemsize


class Load(Expr):
    """An element of a buffer. Where `mask` is false nothing is read, and the value is 0."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, index: Expr, mask: Expr) -> None:
        super().__init__(buffer.dtype, (index, mask))
        self.buffer, self.reads = buffer, True
        self.free = self.free | buffer.free

    @property
    def index(self) -> Expr:
        return self.args[0]

    @property
    def mask(self) -> Expr:
        return self.args[1]

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return load(self.buffer, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.buffer, *self.args)

    def traits(self) -> tuple[Any, ...]:
        return (self.buffer,)

    def describe(self, args: Sequence[str]) -> str:
        return f"{self.buffer.address}[{args[0]}{'' if self.mask is TRUE else ' if ' + args[1]}]"


def load(buffer: Buffer, index: Expr, mask: Expr = TRUE) -> Expr:
    return intern(Load, (buffer.serial, index.serial, mask.serial), buffer, index, mask)


@dataclass(slots=True)
class Assign:
    """Define a variable for the rest of its block, or change a mutable one."""

    var: Var
    value: Expr


@dataclass(slots=True)
class Store:
    buffer: Buffer
    index: Expr
    value: Expr
    mask: Expr = TRUE


@dataclass(slots=True)
class Allocate:
    """Stack memory for the whole function. `address` is aligned for any vector."""

    address: Var
    size: int

    @property
    def padded_size(self) -> int:
        return -(-self.size // STACK_ALIGNMENT) * STACK_ALIGNMENT


# Bytes that a kernel or an entry allocates on its caller's stack, which may be as small as 32 kB.
MOST_STACK = 4096


@dataclass(slots=True)
class Call:
    """Call a function of the module, an extern, or one at an address; or one of `INTRINSICS`."""

    result: Var | None
    callee: str | Expr
    args: tuple[Expr, ...]
    prototype: Prototype | None = None  # of a C function at an address; ours take words


# On int64 words, sequentially consistent. Those that change a word return its old value.
INTRINSICS = (
    "atomic.load",  # (address)
    "atomic.swap",  # (address, value)
    "atomic.add",  # (address, amount)
    "atomic.compare_swap",  # (address, expected, value)
    "prefetch",  # (address), into the second-level cache
    "pause",
    "float_mode.enter",  # (whether to flush denormals): the thread's mode before
    "float_mode.restore",  # (what `float_mode.enter` gave)
    "reach",  # (loads): not evaluated; a checked build tests them, for code that gets an address
    # A thread has matrix registers, which are numbered, between the first two of these.
    "matrix.enter",
    "matrix.leave",
    "matrix.zero",  # (register)
    "matrix.load",  # (register, address, bytes from row to row)
    "matrix.store",  # likewise
    "matrix.dot_u8_i8",  # (total, left, right), which adds the product of two to the int32 total
    "matrix.dot_bf16",  # likewise, to a float32 total
)
MATRIX_REGISTERS, MATRIX_ROWS, MATRIX_BYTES = 8, 16, 64


@dataclass(slots=True)
class For:
    """`var` takes start, start + 1, ... below stop. Both bounds are read once."""

    var: Var
    start: Expr
    stop: Expr
    body: list[Stmt]
    is_independent: bool = False  # see `Builder.each`


@dataclass(slots=True)
class Forever:
    body: list[Stmt]


@dataclass(slots=True)
class If:
    condition: Expr
    body: list[Stmt]
    otherwise: list[Stmt]


@dataclass(slots=True)
class Break:
    """Leave the innermost `For` or `Forever`."""


@dataclass(slots=True)
class Return:
    value: Expr


Stmt: TypeAlias = Assign | Store | Allocate | Call | For | Forever | If | Break | Return


@dataclass
class Function:
    """Returns an int64: 0 unless a `Return` says otherwise."""

    name: str
    params: tuple[Var, ...]
    body: list[Stmt]
    exported: bool = False
    note: str = ""  # the schedule that was chosen, for readers


@dataclass
class Module:
    functions: list[Function] = field(default_factory=list)
    globals: dict[str, int] = field(default_factory=dict)  # zeroed memory: name and size
    externs: Mapping[str, Prototype] = field(default_factory=dict)  # beyond `STANDARD_C`
    shares_globals: bool = False  # with the modules that it is joined to


def blocks(stmt: Stmt) -> tuple[list[Stmt], ...]:
    """The bodies that the statement holds."""
    if isinstance(stmt, If):
        return stmt.body, stmt.otherwise
    return (stmt.body,) if isinstance(stmt, (For, Forever)) else ()


def emptied(stmt: Stmt) -> Stmt:
    """The statement, with new and empty `blocks`."""
    if isinstance(stmt, If):
        return If(stmt.condition, [], [])
    return replace(stmt, body=[]) if isinstance(stmt, (For, Forever)) else stmt


def statements(body: Sequence[Stmt]) -> Iterator[Stmt]:
    """Every statement, nested ones included."""
    for stmt in body:
        yield stmt
        if isinstance(stmt, (For, Forever, If)):
            yield from statements(stmt.body)
        if isinstance(stmt, If):
            yield from statements(stmt.otherwise)


def stack_bytes(body: Sequence[Stmt]) -> int:
    """What the statements allocate."""
    return sum(stmt.padded_size for stmt in statements(body) if isinstance(stmt, Allocate))


def operands(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that one statement evaluates. A store's destination is given as a load."""
    match stmt:
        case Assign() | Return():
            return (stmt.value,)
        case Store():
            return (load(stmt.buffer, stmt.index, stmt.mask), stmt.value)
        case Call():
            return stmt.args if isinstance(stmt.callee, str) else (stmt.callee, *stmt.args)
        case For():
            return (stmt.start, stmt.stop)
        case If():
            return (stmt.condition,)
    return ()


def free_variables(body: Sequence[Stmt]) -> list[Var]:
    """The variables that the statements use and do not define, in their `order`."""
    used: set[Var] = set()
    defined: set[Var | None] = set()
    for stmt in statements(body):
        for operand in operands(stmt):
            used |= operand.free
        if isinstance(stmt, (Assign, For)):
            defined.add(stmt.var)
        elif isinstance(stmt, (Allocate, Call)):
            defined.add(stmt.address if isinstance(stmt, Allocate) else stmt.result)
    return sorted((v for v in used if v not in defined and v.lanes == 1), key=lambda v: v.order)


def map_statements(body: Sequence[Stmt], change: Callable[[Expr], Expr]) -> Iterator[Stmt]:
    """Copies of the statements, with each expression changed."""
    for stmt in body:
        parts: dict[str, Any] = {}
        for name in stmt.__slots__:
            part = getattr(stmt, name)
            if isinstance(part, list):
                parts[name] = list(map_statements(part, change))
            elif isinstance(part, tuple):
                parts[name] = tuple(map(change, part))
            elif isinstance(part, Expr) and name not in ("var", "address", "result"):
                parts[name] = change(part)
        yield replace(stmt, **parts)
