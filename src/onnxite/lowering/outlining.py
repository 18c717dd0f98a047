"""Cut a long entry function into parts, since LLVM's time grows faster than a function's length.

Variables that several parts mention live in a frame on the heap: each is stored wherever it is
assigned, and loaded where a part begins. What the entry allocates lives there too. The entry
returns early only to fail, so a part's non-zero status is passed on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from onnxite.loops import Buffer, Builder, Function, Module, ir, parameter
from onnxite.runtime.abi import ALIGNMENT, WORD, Status
from onnxite.symbolic import Var, equal

LONGEST_WHOLE = 4000  # statements
_LONGEST_PART = 300


def _length(body: Sequence[ir.Stmt]) -> int:
    return sum(1 for _ in ir.statements(body))


def _assigned(stmt: ir.Stmt) -> Var | None:
    if isinstance(stmt, ir.Allocate):
        return stmt.address
    if isinstance(stmt, ir.Call):
        return stmt.result
    return stmt.var if isinstance(stmt, ir.Assign) else None


def _used(statements: Iterable[ir.Stmt]) -> set[Var]:
    return {v for s in statements for e in ir.operands(s) for v in e.free if v.lanes == 1}


def _breaks(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.If):
        return any(map(_breaks, (*stmt.body, *stmt.otherwise)))
    return isinstance(stmt, ir.Break)


def _stays(stmt: ir.Stmt) -> bool:
    """Whether it remains in the entry, with its blocks cut in turn. Vectors fit no frame."""
    if not isinstance(stmt, (ir.If, ir.Forever)):
        return _breaks(stmt)
    has_vectors = any(isinstance(s, ir.Assign) and s.var.lanes > 1 for s in stmt.body)
    return _breaks(stmt) or (_length([stmt]) > _LONGEST_PART and not has_vectors)


def _pieces(body: Sequence[ir.Stmt]) -> Iterator[ir.Stmt | list[ir.Stmt]]:
    """The statements that stay, and between them the runs that become parts."""
    run: list[ir.Stmt] = []
    length = 0
    for stmt in body:
        stays = _stays(stmt)
        if run and (stays or length >= _LONGEST_PART):
            yield run
            run, length = [], 0
        if stays:
            yield stmt
        else:
            run.append(stmt)
            length += _length([stmt])
    if run:
        yield run


def _mentions(body: Sequence[ir.Stmt]) -> Iterator[Var]:
    """Each variable, once for every piece that mentions it."""
    for piece in _pieces(body):
        if isinstance(piece, list):
            inside = list(ir.statements(piece))
            assigned = (v for v in map(_assigned, inside) if v is not None and v.lanes == 1)
            yield from _used(inside).union(assigned)
        else:
            yield from _used([piece])
            for block in ir.blocks(piece):
                yield from _mentions(block)


class _Outliner:
    def __init__(self, entry: Function) -> None:
        self._frame, self._size = parameter("frame"), 0
        counts = Counter((*entry.params, *_mentions(entry.body)))
        shared = sorted((v for v, n in counts.items() if n > 1), key=lambda v: v.order)
        self._cells = {v: Buffer(self._frame + self._take(WORD), v.dtype) for v in shared}
        self.functions: list[Function] = []

        whole = Builder()
        self._cut(whole, entry.body)
        self.functions.append(Function("all_parts", (self._frame,), whole.body))
        b = Builder()
        block = b.call("malloc", self._size + ALIGNMENT)
        b.return_if(equal(block, 0), Status.OUT_OF_MEMORY)
        b.define(self._frame, block + -block % ALIGNMENT)
        for param in entry.params:
            self._save(b, param)
        status = b.call("all_parts", self._frame)
        b.call("free", block)
        b.return_if(True, status)
        self.functions.append(replace(entry, body=b.body))

    def _take(self, size: int, alignment: int = WORD) -> int:
        offset = -(-self._size // alignment) * alignment
        self._size = offset + size
        return offset

    def _save(self, b: Builder, var: Var | None) -> None:
        if var is not None and var in self._cells:
            b.store(self._cells[var], 0, var)

    def _restore(self, b: Builder, statements: Iterable[ir.Stmt]) -> None:
        for var in sorted(
            filter(self._cells.__contains__, _used(statements)), key=lambda v: v.order
        ):
            b.assign(var, self._cells[var][0])

    def _cut(self, b: Builder, body: Sequence[ir.Stmt]) -> None:
        for piece in _pieces(body):
            if isinstance(piece, list):
                part, name = Builder(), f"part{len(self.functions)}"
                self._restore(part, ir.statements(piece))
                self._copy(part, piece)
                self.functions.append(Function(name, (self._frame,), part.body))
                status = b.call(name, self._frame)
                b.return_if(~equal(status, Status.OK), status)
            else:
                self._restore(b, [piece])
                for block in b.reopen(piece):
                    self._cut(b, block)

    def _copy(self, b: Builder, body: Sequence[ir.Stmt]) -> None:
        for stmt in body:
            if isinstance(stmt, ir.Allocate):
                b.define(stmt.address, self._frame + self._take(stmt.size, ALIGNMENT))
            else:
                for block in b.reopen(stmt):
                    self._copy(b, block)
            self._save(b, _assigned(stmt))


def outlined(module: Module) -> Module:
    """A model's module, with its entry in parts if it is long, or would take much stack."""
    functions = []
    for function in module.functions:
        is_long = function.exported and (
            _length(function.body) > LONGEST_WHOLE or ir.stack_bytes(function.body) > ir.MOST_STACK
        )
        functions += _Outliner(function).functions if is_long else [function]
    return replace(module, functions=functions)
