"""The checked build: a test before every access to a buffer that has an extent.

An access that would fail is not made: its function returns, and so does the entry, after the
kernel. Tasks and routines have no context, so they leave word in a global. It is never cleared:
code that has once reached out of bounds is not to be trusted, and each later run says so.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from onnxite.dtypes import bool_
from onnxite.loops import Builder, Load, Module, address_of, any_lane, ir
from onnxite.lowering.records import words
from onnxite.runtime.abi import WORD, Context, Status
from onnxite.symbolic import Expr, as_index, equal, find
from onnxite.symbolic.expr import make_op

_FAULT = "fault"  # 0; then `_UNPLACED`; then, once the entry has seen it, 1 + the kernel's number
_UNPLACED = -1


def _is_outside(access: Load, extent: Expr) -> Expr:
    """Built as written, since the algebra would prove it false by the very ranges on trial."""
    below = make_op("lt", bool_, (access.index, as_index(0)))
    return any_lane(access.mask & (below | make_op("le", bool_, (extent, access.index))))


def _check(b: Builder, body: Sequence[ir.Stmt], kernels: Collection[str]) -> None:
    fault = address_of(_FAULT)
    for stmt in body:
        # An index may hold a load, which is the older node, and must be tested first.
        for access in sorted(find(Load, *ir.operands(stmt)), key=lambda load: load.serial):
            if access.buffer.extent is not None:
                with b.when(_is_outside(access, access.buffer.extent)):
                    b.call("atomic.compare_swap", fault, 0, _UNPLACED)
                    b.return_if(True, Status.OUT_OF_BOUNDS)
        for block in b.reopen(stmt):
            _check(b, block, kernels)
        if isinstance(stmt, ir.Call) and stmt.callee in kernels:
            context, number = stmt.args[:2]
            with b.when(~equal(b.call("atomic.load", fault), 0)):
                b.call("atomic.compare_swap", fault, _UNPLACED, number + 1)
                b.store(words(context), Context.FAULT, b.call("atomic.load", fault))
                b.return_if(True, Status.OUT_OF_BOUNDS)


def checked(module: Module, kernels: Collection[str] = ()) -> Module:
    """A part of a model's code, with its accesses tested. The entry calls the `kernels`."""
    functions = []
    for function in module.functions:
        b = Builder()
        _check(b, function.body, kernels)
        functions.append(replace(function, body=b.body))
    return replace(module, functions=functions, globals={_FAULT: WORD}, shares_globals=True)
