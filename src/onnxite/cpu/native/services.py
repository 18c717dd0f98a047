"""The native runtime's working memory, profile, seeds and permissions."""

from __future__ import annotations

from collections.abc import Callable

from onnxite.loops import Builder, address_of
from onnxite.lowering.records import field, slot_record, words
from onnxite.runtime.abi import ALIGNMENT, WORD, Context, Event, Slot
from onnxite.symbolic import Expr, equal, maximum, select

_SEED_BYTES = 7  # so that counting on from it cannot overflow

GLOBALS = {"matrix_answer": WORD}  # 0 until the system is asked, and then 1 more than its answer


def _drop(b: Builder, context: Expr, slot: Expr) -> None:
    record = slot_record(context, slot)
    b.call("deallocate", record[Slot.ADDRESS], record[Slot.CAPACITY])
    b.store(words(context), Context.MEMORY, field(context, Context.MEMORY) - record[Slot.CAPACITY])
    b.store(record, Slot.ADDRESS, 0)
    b.store(record, Slot.CAPACITY, 0)


def reserve(b: Builder, context: Expr, slot: Expr, wanted: Expr, keep: Expr) -> None:
    _reserve(b, context, slot, wanted, keep, stays=True)


def reserve_output(b: Builder, context: Expr, slot: Expr, wanted: Expr, keep: Expr) -> None:
    _reserve(b, context, slot, wanted, keep, stays=False)


def _reserve(
    b: Builder, context: Expr, slot: Expr, wanted: Expr, keep: Expr, *, stays: bool
) -> None:
    record = slot_record(context, slot)
    needed = b.let(maximum(wanted, 1))
    b.return_if(needed <= record[Slot.CAPACITY], record[Slot.ADDRESS])
    others = field(context, Context.MEMORY) - field(record.address, Slot.CAPACITY)
    room = b.let(field(context, Context.MAX_MEMORY) - others)
    b.store(words(context), Context.VALUES, needed)
    b.return_if(needed > room, 0)
    with b.when(equal(keep, 0)):
        _drop(b, context, slot)
    # A block that keeps its contents is being appended to, so it doubles.
    size = b.let(select((keep > 0) & (needed <= room // 2), needed * 2, needed))
    block = b.call("allocate", size, ALIGNMENT, int(stays))
    b.return_if(equal(block, 0), 0)
    with b.when(keep > 0):
        b.call("memcpy", block, record[Slot.ADDRESS], keep)
        _drop(b, context, slot)
    b.store(record, Slot.ADDRESS, block)
    b.store(record, Slot.CAPACITY, size)
    b.store(words(context), Context.MEMORY, field(context, Context.MEMORY) + size)
    b.return_if(True, block)


def release(b: Builder, context: Expr, slots: Expr) -> None:
    with b.loop(slots) as slot:
        _drop(b, context, slot)


def record(b: Builder, context: Expr, kernel: Expr, start: Expr, flops: Expr, moved: Expr) -> None:
    log = words(b.let(field(context, Context.PROFILE)))
    count = b.let_index(log[0])
    with b.when(count < log[1]):
        for name, value in zip(
            Event, (kernel, start, b.call("clock_ns"), flops, moved), strict=False
        ):
            b.store(log, 2 + count * int(Event.WORDS) + name, value)
    b.store(log, 0, count + 1)


def reseed(b: Builder, context: Expr) -> None:
    """It relies on no state, which a fork, or a snapshot of the machine, would copy."""
    b.return_if(field(context, Context.SEED) < 0, 0)
    filled = b.call("fill_random", words(context).address_of(Context.SEED), _SEED_BYTES)
    with b.when(equal(filled, 0)):  # a sandbox may refuse it
        stirred = field(context, Context.SEED) + b.call("clock_ns") + b.call("process_id") * 2**34
        b.store(words(context), Context.SEED, stirred % 256**_SEED_BYTES)


def allow_matrices(b: Builder) -> None:
    """Only a model that uses them asks, since they enlarge every signal's frame in the process."""
    answer = address_of("matrix_answer")
    with b.when(equal(b.call("atomic.load", answer), 0)):
        b.call("atomic.swap", answer, 1 + b.call("request_matrices"))
    b.return_if(True, b.call("atomic.load", answer) - 1)


FUNCTIONS: tuple[Callable[..., None], ...] = (
    reserve,
    reserve_output,
    release,
    record,
    reseed,
    allow_matrices,
)
