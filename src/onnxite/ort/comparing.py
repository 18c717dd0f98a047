"""Each call on both engines, and a table of their differences when the program ends.

Each process notes its calls in a file, since a worker may be ended with no warning.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import math
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxite.ort import real
from onnxite.tools.compare import difference


class _Call(NamedTuple):
    model: str
    failure: str = ""
    error: float = math.inf
    matches: bool = False
    ours: float = 0  # seconds
    theirs: float = 0


def _row(calls: Sequence[_Call]) -> str:
    differing = sum(not call.matches for call in calls)
    figures = f"{'-':>8} {'-':>11} {'-':>9} {'-':>6}"
    if compared := [call for call in calls if not call.failure]:
        timed = compared[1:] or compared  # a first call also reserves memory
        ours = 1000 * statistics.median(call.ours for call in timed)
        theirs = 1000 * statistics.median(call.theirs for call in timed)
        error = max(call.error for call in compared)
        figures = f"{error:8.1e} {ours:11.3f} {theirs:9.3f} {theirs / ours:5.2f}x"
    failures = "".join(
        f"\n    {x}" for x in [*dict.fromkeys(c.failure for c in calls if c.failure)][:3]
    )
    return f"{len(calls):7} {differing:7} {figures}  {calls[0].model}{failures}"


def _print_table(folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a fork
        return
    models = defaultdict(list)
    for file in sorted(folder.iterdir()):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):  # a worker was ended as it wrote
                call = _Call(*json.loads(line))
                models[call.model].append(call)
    shutil.rmtree(folder, ignore_errors=True)
    heading = "  calls  differ    error  Onnxite ms    ORT ms  speed  model"
    rows = [heading, *map(_row, models.values())] if models else ["No session was run."]
    print("Onnxite against ONNX Runtime", *rows, sep="\n", file=sys.stderr)


def begin() -> Path:
    """The folder for the notes of this process and its workers."""
    real.package()
    folder = Path(tempfile.mkdtemp(prefix="onnxite-"))
    atexit.register(_print_table, folder, os.getpid())
    return folder


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class Comparison:
    """Of one model. ONNX Runtime's failures are reported, and change nothing for the program."""

    def __init__(self, source: str | bytes, threads: int, folder: Path) -> None:
        self._source, self._threads, self._folder = source, threads, folder
        self._session: Any = None
        if isinstance(source, str):
            self._label = repr(source)
        else:
            self._label = f"{len(source):,} bytes ({hashlib.sha256(source).hexdigest()[:8]})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Comparison, (self._source, self._threads, self._folder)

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

    def _note(self, *fields: Any) -> None:
        with suppress(FileNotFoundError), open(self._folder / str(os.getpid()), "ab") as file:
            file.write(json.dumps(_Call(self._label, *fields)).encode() + b"\n")

    def run(
        self, ours: Callable[[], list[Any]], names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> list[Any]:
        """Our results. Theirs come first, since ours may write into the feeds."""
        try:
            rival, start = self._rival(), time.perf_counter()
            want = rival.run(names, dict(feeds))
        except Exception as error:  # it fails in ways of its own
            self._note(f"ONNX Runtime failed: {_first_line(error)}")
            return ours()
        middle = time.perf_counter()
        try:
            got = ours()
        except Exception as error:
            self._note(f"Onnxite failed: {_first_line(error)}")
            raise
        end, found = time.perf_counter(), difference(got, want)
        self._note("", found.error, found.matches, end - middle, middle - start)
        return got
