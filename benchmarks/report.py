"""Measurements as Markdown and as JSON."""

import contextlib
import json
import os
import platform
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks.engines import ENGINES, is_held_to_avx2
from benchmarks.measure import Result, Row

NO_RESULT = "-"


def machine() -> str:
    fields = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    name = fields.get("model name", platform.machine())
    flags = fields.get("flags", "").split()
    name += " (AVX-512)" if "avx512f" in flags else " (AVX2)" if "avx2" in flags else ""
    name += ", held to AVX2" if is_held_to_avx2() else ""
    return f"{name}, {os.cpu_count()} CPUs, {platform.system()}"


def versions(rows: Sequence[Row]) -> dict[str, str]:
    found = {}
    for engine in rows[0].results:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[ENGINES[engine].title] = metadata.version(engine)
    return found


def by_threads(rows: Sequence[Row]) -> dict[int, list[Row]]:
    groups: dict[int, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.threads, []).append(row)
    return groups


def threads_title(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def summary(rows: Sequence[Row]) -> str:
    """The geometric mean, and how many rows it leaves out."""
    speedups = [row.speedup for row in rows if row.speedup]
    if not speedups:
        return "no row has both Onnxite and a peer"
    return (
        f"geometric mean {statistics.geometric_mean(speedups):.2f}x, "
        f"lowest {min(speedups):.2f}x, over {len(speedups)} of {len(rows)} rows"
    )


def as_markdown(rows: Sequence[Row]) -> str:
    titles = [ENGINES[engine].title for engine in rows[0].results]
    setup = [machine(), *(f"{name} {version}" for name, version in versions(rows).items())]
    parts = ["; ".join(setup) + "."]
    for threads, group in by_threads(rows).items():
        speed_header = [
            *(f"{t} ms" for t in titles),
            "Speedup",
            *(f"{t} compile s" for t in titles),
        ]
        parts += [
            f"### {threads_title(threads)}",
            _table(speed_header, group, [_speed_cells(row) for row in group]),
            f"Speedup over the faster peer: {summary(group)}.",
            "Memory in MB: resident while running / that above a one-node model / peak.",
            _table(titles, group, [[_memory(r) for r in row.results.values()] for row in group]),
        ]
    failures = [
        f"- {ENGINES[engine].title}, {row.model} {row.data}, {threads_title(row.threads)}: "
        + textwrap.shorten(result.failure, 240)
        for row in rows
        for engine, result in row.results.items()
        if result.failure
    ]
    if failures:
        parts += ["### No result", "\n".join(failures)]
    return "\n\n".join(parts)


def as_json(rows: Sequence[Row]) -> str:
    records = [asdict(row) | {"speedup": row.speedup} for row in rows]
    document = {"machine": machine(), "versions": versions(rows), "rows": records}
    return json.dumps(document, indent=1) + "\n"


def _figure(value: float | None) -> str:
    if value is None:
        return NO_RESULT
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _speed_cells(row: Row) -> list[str]:
    return [
        *(_figure(result.latency_ms) for result in row.results.values()),
        f"{row.speedup:.2f}x" if row.speedup else NO_RESULT,
        *(NO_RESULT if r.failure else f"{r.compile_s:.2f}" for r in row.results.values()),
    ]


def _memory(result: Result) -> str:
    if result.failure:
        return NO_RESULT
    return f"{result.resident_mb:.0f} / {result.above_baseline_mb:.0f} / {result.peak_mb:.0f}"


def _table(header: list[str], rows: Sequence[Row], cells: list[list[str]]) -> str:
    """Padded, so that it reads as well on a terminal as rendered."""
    lines = [["Model", *header]]
    lines += [[f"{row.model}, {row.data}", *rest] for row, rest in zip(rows, cells, strict=True)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    padded = [[name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in lines]
    padded.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
