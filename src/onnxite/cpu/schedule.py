"""What a schedule gives the kernel that runs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxite.loops import Builder
from onnxite.symbolic import Dim, Expr, Var

THREADS = Var("threads", bounds=(1, 2**31), estimate=1)  # may shape units, never arithmetic
GRAIN = 2000  # cycles: a unit of work this long hides the cost of finding its place


@dataclass(frozen=True)
class Schedule:
    """Work cut into `units` that may run in any order, on any thread, with the same result."""

    units: Dim
    cycles: Dim  # a rough total, which decides whether to wake other threads
    flops: Dim
    note: str
    emit: Callable[[Builder, Expr, Expr, Expr], None]  # (builder, begin, end, scratch address)
    scratch: Dim = 0  # bytes for each thread
