"""A profile as one HTML page that loads nothing from the network."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from html import escape
from importlib import resources
from string import Template

from onnxite.profiling.profile import KernelProfile, Profile

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 960, 380, 64, 46, 16
_INTENSITIES = (-2, 3)  # powers of ten, in FLOP a byte
_DECADES = 4  # of GFLOP/s


def loops_by_kernel(module: str) -> dict[str, str]:
    """Each kernel's loop IR, from the text of its module, followed by the functions it calls."""
    functions = {text[4 : text.index("(")]: text for text in module.split("\n\n") if text}
    loops = {}
    for name, text in functions.items():
        if name.endswith("_task"):
            called = dict.fromkeys(re.findall(r"= (\w+)\(", text))
            parts = [text, *[functions[callee] for callee in called if callee in functions]]
            loops[name.removesuffix("_task")] = "\n\n".join(parts)
    return loops


def _roofline(profile: Profile) -> Iterator[str]:
    """Logarithmic on both axes. A kernel that is off the plot is drawn at its edge."""
    least, most = _INTENSITIES
    top = math.ceil(math.log10(profile.peak_gflops * 1.2))
    floor = _HEIGHT - _BOTTOM

    def scaled(value: float, lo: int, hi: int) -> float:
        return min(max((math.log10(max(value, 1e-9)) - lo) / (hi - lo), 0), 1)

    def x(intensity: float) -> float:
        return round(_LEFT + scaled(intensity, least, most) * (_WIDTH - _LEFT - 2 * _MARGIN), 1)

    def y(gflops: float) -> float:
        return round(floor - scaled(gflops, top - _DECADES, top) * (floor - _MARGIN), 1)

    for value in (10.0**power for power in range(least, most + 1)):
        yield f'<path class="grid" d="M{x(value)} {_MARGIN}V{floor}"/>'
        yield f'<text x="{x(value)}" y="{floor + 18}" text-anchor="middle">{value:g}</text>'
    for value in (10.0**power for power in range(top - _DECADES, top + 1)):
        yield f'<path class="grid" d="M{_LEFT} {y(value)}H{x(10**most)}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{value:g}</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle">FLOP a byte</text>'
    upright = f"translate(14 {floor / 2}) rotate(-90)"
    yield f'<text transform="{upright}" text-anchor="middle">GFLOP/s</text>'
    peak, rate = profile.peak_gflops, profile.peak_gbytes
    start = max(10.0**least, 10.0 ** (top - _DECADES) / rate)
    corners = f"M{x(start)} {y(start * rate)}L{x(peak / rate)} {y(peak)}H{x(10**most)}"
    yield f'<path class="roof" d="{corners}"/>'
    slowest = max((kernel.seconds for kernel in profile.kernels), default=1)
    for k in profile.kernels:
        radius = 2.5 + 9 * math.sqrt(k.seconds / slowest)
        yield (
            f'<circle data-kernel="{k.number}" cx="{x(k.flops / max(k.bytes, 1))}" '
            f'cy="{y(k.gflops)}" r="{radius:.1f}">'
            f"<title>{escape(k.operators)}: {k.seconds * 1e3:.3f} ms</title></circle>"
        )


def _rows(profile: Profile, k: KernelProfile, total: float) -> str:
    figures = (
        (k.number, "d"),
        (k.seconds * 1e3, ".3f"),
        (k.seconds / total, ".1%"),
        (k.calls, "d"),
        (k.gflops, ".1f"),
        (k.gbytes, ".1f"),
        (profile.efficiency(k), ".0%"),
    )
    cells = "".join(f'<td data-value="{value}">{value:{spec}}</td>' for value, spec in figures)
    nodes = "".join(f"<li>{escape(node)}</li>" for node in k.nodes)
    return (
        f'<tbody id="k{k.number}" data-function="{escape(k.function)}"><tr tabindex="0">{cells}'
        f"<td>{escape(k.operators)}</td><td>{escape(k.result)}</td></tr>"
        f'<tr hidden><td colspan="9"><h3>ONNX nodes</h3><ul>{nodes}</ul>'
        f"<h3>Schedule</h3><p>{escape(k.schedule)}</p><h3>Loop IR</h3><pre></pre></td></tr></tbody>"
    )


def _items(seconds: Mapping[str, float], total: float) -> str:
    return "".join(
        f"<li>{x * 1e3:.3f} ms, {x / total:.1%}: {escape(name)}</li>" for name, x in seconds.items()
    )


def html_report(profile: Profile, title: str, loops: Mapping[str, str]) -> str:
    """`loops` has the loop IR of each kernel function, or is empty where there is none to show."""
    total = sum(kernel.seconds for kernel in profile.kernels)
    used = dict.fromkeys(kernel.function for kernel in profile.kernels)
    page = Template(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return page.substitute(
        title=escape(title),
        milliseconds=f"{profile.seconds * 1e3:.3f}",
        threads=profile.threads,
        count=len(profile.kernels),
        gflops=f"{sum(k.flops for k in profile.kernels) / profile.seconds / 1e9:.1f}",
        peak_gflops=f"{profile.peak_gflops:.0f}",
        peak_gbytes=f"{profile.peak_gbytes:.0f}",
        view=f"0 0 {_WIDTH} {_HEIGHT}",
        roofline="\n".join(_roofline(profile)),
        by_operator=_items(profile.by_operator, total),
        by_layer=_items(profile.by_layer, total),
        rows="\n".join(_rows(profile, kernel, total) for kernel in profile.kernels),
        loops="\n".join(
            f'<template id="{escape(name)}">{escape(loops[name])}</template>'
            for name in used
            if name in loops
        ),
    )
