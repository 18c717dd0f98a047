"""The thread pool, shared by all models and callers of a process.

A caller offers its job to whichever workers are idle, and starts on it at once. Each taker has a
contiguous share of the units, so that data stays in its core's cache from kernel to kernel, and
steals from the others when that runs out. An offer that nobody has picked up by the end is
withdrawn, so a caller never waits for a worker to wake. Sleepers wake one another, as a tree.

A long kernel's units are taken a few milliseconds' worth at a time, and between those the caller
looks whether the run is to stop.

A worker outlives the caller that started it, so it keeps nothing of that thread's: not its
floating-point mode, stack size, signal mask or affinity.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from onnxite.loops import Builder, address_of
from onnxite.lowering.records import asked_to_stop, field, words
from onnxite.runtime.abi import WORD, Context, Status
from onnxite.symbolic import Dim, Expr, as_index, clamp, equal, maximum, minimum

MAX_THREADS = 256
_SPIN_NANOSECONDS = 300_000  # longer than the gaps within a run, and between back-to-back runs
_SPINS_PER_LOOK = 128
_CHUNKS_PER_SHARE = 4  # each grab takes this fraction of what is left
_CYCLES_PER_THREAD = 6000  # of a kernel, which pay for an offer
_FIRST_GRAB_CYCLES = 2_000_000  # by a kernel's estimate, which may be ten times too low
_GRAB_NANOSECONDS = 8_000_000  # of the later grabs, by the pace of the one before
_GRAB_GROWTH = 8  # at most, since units may differ in length
_LINE_WORDS = 16  # two cache lines, since prefetchers fetch them in pairs
_AFFINITY_NANOSECONDS = 2_000_000  # between looks, for each thread: a look takes a microsecond
_IDLE, _BUSY, _STOP = 0, 1, 2  # any other mail is the address of a job


class _Worker(IntEnum):
    MAIL = 0
    ASLEEP = 1
    STARTED = 2
    HANDLE = 3
    PREPARE_AT = 4  # a time; 0 until it is started
    MUTEX = 16
    CONDITION = 24
    WORDS = 32


class _Job(IntEnum):
    TASK = 0
    CLOSURE = 1
    UNITS = 2
    THREADS = 3
    FIRST_GRAB = 4  # units; all of them, unless the kernel is long
    JOINED = 5
    FINISHED = 6
    FLUSH_DENORMALS = 7
    CURSORS = _LINE_WORDS  # each share's next unit, a line apart; then the workers on offer


GLOBALS = {"workers": MAX_THREADS * _Worker.WORDS * WORD, "watches_forks": WORD}


def _at(record: Expr, position: int | Expr) -> Expr:
    return words(record).address_of(position)


def _worker(number: Expr) -> Expr:
    return _at(address_of("workers"), number * int(_Worker.WORDS))


def run_timed(b: Builder, task: Expr, closure: Expr, begin: Expr, end: Expr, thread: Expr) -> None:
    """Gives the most units that the next grab should take."""
    started = b.call("clock_ns")
    b.call(task, closure, begin, end, thread)
    taken = b.let(maximum(b.call("clock_ns") - started, _GRAB_NANOSECONDS // _GRAB_GROWTH))
    b.return_if(True, maximum((end - begin) * _GRAB_NANOSECONDS // taken, 1))


def take_part(b: Builder, job: Expr, thread: Expr, context: Expr) -> None:
    """Gives a status. Only the caller has a `context`, and it stops the others."""
    task, closure, units, threads, first = (b.let(field(job, name)) for name in list(_Job)[:5])
    most = b.variable(0, "most")
    b.assign(most, first)

    def cursor_of(share: Expr) -> Expr:
        return _at(job, share * _LINE_WORDS + _Job.CURSORS)

    with b.loop(threads) as turn:
        share = b.let((thread + turn) % threads)
        stop = b.let(units * (share + 1) // threads)
        with b.forever():
            left = stop - b.call("atomic.load", cursor_of(share))
            b.break_if(left <= 0)
            count = b.let(clamp(left // _CHUNKS_PER_SHARE, 1, most))
            begin = b.call("atomic.add", cursor_of(share), count)
            b.break_if(begin >= stop)
            grab = (closure, begin, minimum(begin + count, stop), thread)
            with b.when(first >= units):
                b.call(task, *grab)
            with b.otherwise():
                b.assign(most, b.call("run_timed", task, *grab))
                with b.when(~equal(context, 0)), b.when(asked_to_stop(b, context)):
                    with b.loop(threads) as each:
                        b.call("atomic.swap", cursor_of(each), units)
                    b.return_if(True, Status.CANCELLED)


def run_alone(
    b: Builder, context: Expr, task: Expr, closure: Expr, units: Expr, first: Expr
) -> None:
    with b.when(first >= units):
        b.call(task, closure, 0, units, 0)
        b.return_if(True, Status.OK)
    begin, most = b.variable(0, "begin"), b.variable(0, "most")
    b.assign(most, first)
    with b.forever():
        end = b.let(minimum(begin + most, units))
        b.assign(most, b.call("run_timed", task, closure, begin, end, 0))
        b.break_if(equal(end, units))
        b.return_if(asked_to_stop(b, context), Status.CANCELLED)
        b.assign(begin, end)


def _sleep_until_mail(b: Builder, worker: Expr) -> None:
    mutex = _at(worker, _Worker.MUTEX)
    b.call("lock", mutex)
    b.call("atomic.swap", _at(worker, _Worker.ASLEEP), 1)
    with b.when(equal(b.call("atomic.load", worker), _IDLE)):
        b.call("await_notice", _at(worker, _Worker.CONDITION), mutex)
    b.call("atomic.swap", _at(worker, _Worker.ASLEEP), 0)
    b.call("unlock", mutex)
    number = b.let((worker - _worker(as_index(0))) // (_Worker.WORDS * WORD))
    with b.loop(minimum(2 * number + 3, MAX_THREADS), start=2 * number + 1) as child:
        mail = b.call("atomic.load", _worker(child))
        with b.when(mail > _STOP):
            b.call("wake", _worker(child))


def _will_be_woken(b: Builder, number: Expr, job: Expr) -> Expr:
    """By its parent in the tree, if that too sleeps on this job."""
    parent = b.let(_worker(maximum(number - 1, 0) // 2))
    is_asleep = b.call("atomic.load", _at(parent, _Worker.ASLEEP)) > 0
    return (number > 0) & is_asleep & equal(b.call("atomic.load", parent), job)


def serve(b: Builder, worker: Expr) -> None:
    spins, idle_since = b.variable(0, "spins"), b.variable(0, "idle_since")
    with b.forever():
        job = b.call("atomic.load", worker)
        b.return_if(equal(job, _STOP), 0)
        with b.when(job <= _BUSY):
            b.call("pause")
            b.assign(spins, spins + 1)
            with b.when(equal(spins % _SPINS_PER_LOOK, 0)):
                now = b.call("clock_ns")
                with b.when(equal(spins, _SPINS_PER_LOOK)):
                    b.assign(idle_since, now)
                with b.when(now - idle_since > _SPIN_NANOSECONDS):
                    _sleep_until_mail(b, worker)
                    b.assign(spins, 0)
        with b.otherwise(), b.when(equal(b.call("atomic.compare_swap", worker, job, _BUSY), job)):
            b.call("float_mode.enter", field(job, _Job.FLUSH_DENORMALS))
            b.call("take_part", job, b.call("atomic.add", _at(job, _Job.JOINED), 1) + 1, 0)
            b.call("atomic.swap", worker, _IDLE)
            b.call("atomic.add", _at(job, _Job.FINISHED), 1)
            b.assign(spins, 0)


def prepare(b: Builder, worker: Expr, again_at: Expr) -> None:
    """A thread is started, moved or stopped only by whoever holds its mail."""
    b.return_if(~equal(b.call("atomic.compare_swap", worker, _IDLE, _BUSY), _IDLE), 0)
    with b.when(equal(b.call("atomic.load", _at(worker, _Worker.STARTED)), 0)):
        started = b.call("start_thread", _at(worker, _Worker.HANDLE), address_of("serve"), worker)
        b.call("atomic.swap", _at(worker, _Worker.STARTED), started)
    with b.when(b.call("atomic.load", _at(worker, _Worker.STARTED)) > 0):
        b.call("widen_affinity", field(worker, _Worker.HANDLE))
    b.call("atomic.swap", _at(worker, _Worker.PREPARE_AT), again_at)
    b.call("atomic.swap", worker, _IDLE)


def wake(b: Builder, worker: Expr) -> None:
    with b.when(b.call("atomic.load", _at(worker, _Worker.ASLEEP)) > 0):
        b.call("lock", _at(worker, _Worker.MUTEX))
        b.call("notify", _at(worker, _Worker.CONDITION))
        b.call("unlock", _at(worker, _Worker.MUTEX))


def stop_workers(b: Builder) -> None:
    """End the threads that are idle. A later job starts them again."""
    with b.loop(MAX_THREADS) as number:
        worker = b.let(_worker(number))
        with b.when(equal(b.call("atomic.compare_swap", worker, _IDLE, _STOP), _IDLE)):
            with b.when(b.call("atomic.load", _at(worker, _Worker.STARTED)) > 0):
                b.call("wake", worker)
                b.call("join_thread", field(worker, _Worker.HANDLE))
                b.call("atomic.swap", _at(worker, _Worker.STARTED), 0)
            b.call("atomic.swap", _at(worker, _Worker.PREPARE_AT), 0)
            b.call("atomic.swap", worker, _IDLE)


def forget_workers(b: Builder) -> None:
    """In a forked child, which has none of its parent's threads."""
    b.call("memset", address_of("workers"), 0, GLOBALS["workers"])


def parallel(
    b: Builder, context: Expr, task: Expr, closure: Expr, units: Expr, cycles: Expr
) -> None:
    """Call `task(closure, begin, end, thread)` on all units, unless the run is to stop."""
    b.return_if(asked_to_stop(b, context), Status.CANCELLED)
    first = b.let(maximum(units // (maximum(cycles, 0) // _FIRST_GRAB_CYCLES + 1), 1))
    pool_size = b.let(minimum(field(context, Context.THREADS), MAX_THREADS))
    threads = b.let(minimum(minimum(pool_size, units), cycles // _CYCLES_PER_THREAD))
    block = b.variable(0, "block")
    with b.when(threads > 1):  # on the heap, since a caller's stack may be smaller than a job
        b.assign(block, b.call("malloc", (_Job.CURSORS + threads * (_LINE_WORDS + 1)) * WORD))
    with b.when(equal(block, 0)):
        b.return_if(True, b.call("run_alone", context, task, closure, units, first))
    with b.when(equal(b.call("atomic.swap", address_of("watches_forks"), 1), 0)):
        b.call("call_after_fork", address_of("forget_workers"))

    job = words(b.let(block, "job"))
    fields: list[Dim] = [
        task,
        closure,
        units,
        threads,
        first,
        0,
        0,
        field(context, Context.FLUSH_DENORMALS),
    ]
    for name, value in zip(_Job, fields, strict=False):
        b.store(job, name, value)
    with b.loop(threads) as share:
        b.store(job, share * _LINE_WORDS + _Job.CURSORS, units * share // threads)

    offered = words(job.address_of(_Job.CURSORS + threads * _LINE_WORDS))
    helpers, now = b.variable(0, "helpers"), b.call("clock_ns")
    with b.loop(pool_size - 1) as number:
        b.break_if(equal(helpers, threads - 1))
        worker = b.let(_worker(number))
        with b.when(b.call("atomic.load", _at(worker, _Worker.PREPARE_AT)) <= now):
            b.call("prepare", worker, now + pool_size * _AFFINITY_NANOSECONDS)
        with b.when(equal(b.call("atomic.compare_swap", worker, _IDLE, job.address), _IDLE)):
            b.store(offered, helpers, number)
            b.assign(helpers, helpers + 1)
    with b.loop(b.let(helpers)) as i:
        chosen = b.let_index(offered[i])
        with b.when(~_will_be_woken(b, chosen, job.address)):
            b.call("wake", _worker(chosen))
    status = b.call("take_part", job.address, 0, context)

    with b.loop(b.let(helpers)) as number:
        mail = b.call("atomic.compare_swap", _worker(as_index(offered[number])), job.address, _IDLE)
        with b.when(equal(mail, job.address)):
            b.assign(helpers, helpers - 1)
    spins = b.variable(0, "spins")
    with b.forever():
        b.break_if(equal(b.call("atomic.load", job.address_of(_Job.FINISHED)), helpers))
        b.call("pause")
        b.assign(spins, spins + 1)
        with b.when(equal(spins % (16 * _SPINS_PER_LOOK), 0)):
            b.call("yield_core")  # the helper may be waiting for this very core
    b.call("free", job.address)
    b.return_if(True, status)


FUNCTIONS: tuple[Callable[..., None], ...] = (
    run_timed,
    take_part,
    run_alone,
    serve,
    prepare,
    wake,
    stop_workers,
    forget_workers,
    parallel,
)
