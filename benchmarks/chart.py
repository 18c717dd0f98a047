"""The speedups as bars that grow from 1x on a log scale, so a loss is as long as an equal win."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measure import Row
from benchmarks.report import by_threads, machine, summary, threads_title

FASTER, SLOWER = "#0072b2", "#d55e00"  # distinct under every common colour blindness


def draw(rows: Sequence[Row], path: Path) -> None:
    groups = by_threads(rows)
    count = max(map(len, groups.values()))
    figure = Figure(figsize=(2.4 + 4.4 * len(groups), 1.7 + 0.3 * count), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    extreme = max([1.5, *(max(row.speedup, 1 / row.speedup) for row in rows if row.speedup)])
    for axes, (threads, group) in zip(panels, groups.items(), strict=True):
        _draw_panel(axes, group, reach=extreme**1.35)
        axes.set_title(f"{threads_title(threads)}\n{summary(group)}", fontsize=9)
    figure.suptitle("Onnxite's speed over the faster peer's", fontweight="bold")
    figure.supxlabel(machine(), fontsize=8, color="0.35")
    # A fixed salt and no date: the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "onnxite"}):
        figure.savefig(path, dpi=120, metadata={"Date": None})


def _draw_panel(axes: Axes, rows: Sequence[Row], reach: float) -> None:
    axes.set_xscale("log", base=2)
    for place, row in enumerate(rows):
        speedup = row.speedup or 1
        wins = speedup >= 1
        axes.barh(place, speedup - 1, left=1, height=0.7, color=FASTER if wins else SLOWER)
        axes.annotate(
            f"{speedup:.2f}x" if row.speedup else "no result",
            (speedup, place),
            xytext=(4 if wins else -4, 0),
            textcoords="offset points",
            ha="left" if wins else "right",
            va="center",
            fontsize=9,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlim(1 / reach, reach)
    axes.xaxis.set_major_formatter("{x:.3g}x")
    axes.set_xlabel("\N{LEFTWARDS ARROW} slower      faster \N{RIGHTWARDS ARROW}")
    axes.set_yticks(range(len(rows)), [f"{row.model}, {row.data}" for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
