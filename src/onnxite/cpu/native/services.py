"""The native runtime's working memory, clock and seeds."""

from __future__ import annotations

from collections.abc import Callable

from onnxite.dtypes import int32, int64
from onnxite.loops import Builder
from onnxite.lowering.records import field, slot_record, words
from onnxite.runtime.abi import ALIGNMENT, HUGE_PAGE, Context, Event, Slot
from onnxite.symbolic import Expr, as_index, equal, maximum, select

_MADV_DONTNEED, _MADV_HUGEPAGE = 4, 14
_CLOCK_MONOTONIC = 1
_GETRANDOM = {"x86_64": 318, "aarch64": 278}  # by number, since glibc before 2.25 has no wrapper
_GRND_NONBLOCK = 1
_SEED_BYTES = 7  # so that counting on from it cannot overflow


def _drop(b: Builder, context: Expr, slot: Expr) -> None:
    record = slot_record(context, slot)
    capacity = field(record.address, Slot.CAPACITY)
    with b.when(capacity >= HUGE_PAGE):  # `free` alone may leave the pages resident
        b.call("madvise", record[Slot.ADDRESS], capacity - capacity % HUGE_PAGE, _MADV_DONTNEED)
    b.call("free", record[Slot.ADDRESS])
    b.store(words(context), Context.MEMORY, field(context, Context.MEMORY) - record[Slot.CAPACITY])
    b.store(record, Slot.ADDRESS, 0)
    b.store(record, Slot.CAPACITY, 0)


def reserve(b: Builder, context: Expr, slot: Expr, wanted: Expr, keep: Expr) -> None:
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
    block, is_huge = b.stack(int64, 1), size >= HUGE_PAGE
    alignment = select(is_huge, HUGE_PAGE, ALIGNMENT)
    failed = b.call("posix_memalign", block.address, alignment, size, returns=int32)
    b.return_if(~equal(failed, 0), 0)
    with b.when(is_huge):
        b.call("madvise", block[0], size, _MADV_HUGEPAGE)
    with b.when(keep > 0):
        b.call("memcpy", block[0], record[Slot.ADDRESS], keep)
        _drop(b, context, slot)
    b.store(record, Slot.ADDRESS, block[0])
    b.store(record, Slot.CAPACITY, size)
    b.store(words(context), Context.MEMORY, field(context, Context.MEMORY) + size)
    b.return_if(True, block[0])


def release(b: Builder, context: Expr, slots: Expr) -> None:
    with b.loop(slots) as slot:
        _drop(b, context, slot)


def clock_ns(b: Builder) -> None:
    time = b.stack(int64, 2)
    b.call("clock_gettime", _CLOCK_MONOTONIC, time.address)
    b.return_if(True, time[0] * 10**9 + time[1])


def record(b: Builder, context: Expr, kernel: Expr, start: Expr, flops: Expr, moved: Expr) -> None:
    log = words(b.let(field(context, Context.PROFILE)))
    count = b.let_index(log[0])
    with b.when(count < log[1]):
        for name, value in zip(
            Event, (kernel, start, b.call("clock_ns"), flops, moved), strict=False
        ):
            b.store(log, 2 + count * int(Event.WORDS) + name, value)
    b.store(log, 0, count + 1)


def reseed_on(arch: str) -> Callable[..., None]:
    def reseed(b: Builder, context: Expr) -> None:
        """It relies on no state, which a fork, or a snapshot of the machine, would copy."""
        seed = words(context).address_of(Context.SEED)
        got = b.call("syscall", _GETRANDOM[arch], seed, _SEED_BYTES, _GRND_NONBLOCK)
        with b.when(~equal(got, _SEED_BYTES)):  # a sandbox may refuse it
            process = as_index(b.call("getpid", returns=int32))
            stirred = field(context, Context.SEED) + b.call("clock_ns") + process * 2**34
            b.store(words(context), Context.SEED, stirred % 256**_SEED_BYTES)

    return reseed


FUNCTIONS: tuple[Callable[..., None], ...] = (reserve, release, clock_ns, record)
