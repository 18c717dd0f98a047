"""Access to the records of `runtime.abi` from the loop IR."""

from __future__ import annotations

from collections.abc import Callable

from onnxite.dtypes import int64
from onnxite.loops import Buffer, Builder, Function, parameter
from onnxite.runtime.abi import Context, Slot, Table
from onnxite.symbolic import Dim, Expr, Var, as_index, equal


def words(address: Dim) -> Buffer:
    return Buffer(as_index(address), int64)


def field(address: Dim, position: Dim) -> Expr:
    return as_index(words(address)[position])


def slot_record(context: Expr, slot: Dim) -> Buffer:
    return words(words(context).address_of(Context.SLOTS + slot * int(Slot.WORDS)))


def swap_blocks(b: Builder, one: Buffer, other: Buffer) -> None:
    """Those of two slots' records."""
    for name in (Slot.ADDRESS, Slot.CAPACITY):
        kept = b.let(one[name])
        b.store(one, name, other[name])
        b.store(other, name, kept)


def call_runtime(b: Builder, context: Expr, function: Table, *args: Dim) -> Var:
    return b.call(field(field(context, Context.TABLE), function), *args)


def asked_to_stop(b: Builder, context: Expr) -> Expr:
    """Only for the thread that called the model."""
    asked = b.variable(0, "asked")
    b.assign(asked, b.call("atomic.load", words(context).address_of(Context.CANCEL)))
    poll = b.let(field(context, Context.POLL))
    with b.when(equal(asked, 0) & ~equal(poll, 0)):
        b.assign(asked, b.call(poll, context))
    return b.let(~equal(asked, 0))


def enter_float_mode(b: Builder, context: Expr) -> Var:
    """Put this thread in the run's floating-point mode. Gives the mode that it had."""
    return b.call("float_mode.enter", field(context, Context.FLUSH_DENORMALS))


def define(write: Callable[..., None], name: str = "", *, exported: bool = False) -> Function:
    """The function that `write(builder, *parameters)` spells, its parameters all words."""
    code = write.__code__
    params = tuple(parameter(param) for param in code.co_varnames[1 : code.co_argcount])
    b = Builder()
    write(b, *params)
    return Function(name or write.__name__, params, b.body, exported)
