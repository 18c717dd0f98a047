"""Each call on both engines, and a table of their differences when the process ends."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxite.ort import real
from onnxite.tools.compare import difference

_TIMED = 10_000  # the latest calls


@dataclass
class _Tally:
    label: str
    calls: int = 0
    differing: int = 0
    error: float = 0
    failure: str = ""
    seconds: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_TIMED))

    def __str__(self) -> str:
        timed = [*self.seconds][1:] or self.seconds  # a first call also reserves memory
        if not timed:
            return f"{self.calls:7} {'-':>7} {'-':>8} {'-':>11} {'-':>9} {'-':>6}  {self.label}"
        ours, theirs = (1000 * statistics.median(side) for side in zip(*timed, strict=True))
        return (
            f"{self.calls:7} {self.differing:7} {self.error:8.1e} {ours:11.3f} {theirs:9.3f} "
            f"{theirs / ours:5.2f}x  {self.label}"
        )


_tallies: dict[int, dict[str, _Tally]] = {}  # by process, since a fork copies them


def _print_table() -> None:
    tallies = _tallies[os.getpid()].values()
    lines = [
        f"Onnxite against ONNX Runtime, in {multiprocessing.current_process().name}",
        "  calls  differ    error  Onnxite ms    ORT ms  speed  model",
        *map(str, tallies),
        *(f"ONNX Runtime failed on {x.label}: {x.failure}" for x in tallies if x.failure),
    ]
    print("\n".join(lines), file=sys.stderr, flush=True)


def _tally(label: str) -> _Tally:
    if os.getpid() not in _tallies:
        # Unlike `atexit`, this serves a worker too.
        multiprocessing.util.Finalize(None, _print_table, exitpriority=0)
    return _tallies.setdefault(os.getpid(), {}).setdefault(label, _Tally(label))


class Comparison:
    """Of one model. ONNX Runtime's failures are reported, and change nothing for the program."""

    def __init__(self, source: str | bytes, threads: int) -> None:
        self._source, self._threads = source, threads
        self._label = repr(source) if isinstance(source, str) else f"{len(source):,} bytes"
        self._session: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Comparison, (self._source, self._threads)

    def _rival(self) -> Any:
        if self._session is None:
            options = real.package().SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = self._threads, 4
            # Its threads would otherwise spin through our turn.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            self._session = real.package().InferenceSession(
                self._source, options, providers=["CPUExecutionProvider"]
            )
        return self._session

    def run(
        self, ours: Callable[[], list[Any]], names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> list[Any]:
        """Our results. Theirs come first, since ours may write into the feeds."""
        tally = _tally(self._label)
        tally.calls += 1
        try:
            rival, start = self._rival(), time.perf_counter()
            want = rival.run(names, dict(feeds))
        except Exception as error:  # it fails in ways of its own
            tally.failure = str(error).strip().partition("\n")[0]
            return ours()
        middle = time.perf_counter()
        tally.differing += 1  # unless ours too gives an answer
        got = ours()
        tally.seconds.append((time.perf_counter() - middle, middle - start))
        found = difference(got, want)
        tally.differing -= found.matches
        tally.error = max(tally.error, found.error)
        return got
