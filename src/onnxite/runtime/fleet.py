"""A program that holds code for several kinds of CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxite.dtypes import Array
from onnxite.runtime.program import Build, Program, allocate_weights, weights_alignment
from onnxite.target import host_features


def _are_equal(a: Array, b: Array) -> bool:
    """In pieces, since comparing makes an array as large."""
    step = 1 << 20
    pieces = (slice(at, at + step) for at in range(0, a.size, step))
    return a.size == b.size and all(np.array_equal(a[piece], b[piece]) for piece in pieces)


def joined(programs: Sequence[Program]) -> Program:
    """Of one model's programs, the best first. Blocks of weights that are equal are kept once."""
    *better, last = programs
    blocks, end, builds = [(0, last.weights)], last.weights.size, []
    for program in better:
        own = program.weights
        start = next((at for at, block in blocks if _are_equal(block, own)), None)
        if start is None:
            start = end + -end % weights_alignment(own.size)
            blocks.append((start, own))
            end = start + own.size
        builds.append(Build(program.plan, program.features, program.code, start))
    weights = allocate_weights(end)
    for start, block in blocks:
        weights[start : start + block.size] = block
    return replace(last, weights=weights, weights_file=None, better=tuple(builds))


def builds(program: Program) -> tuple[Build, ...]:
    """The best first. Any program has at least its own."""
    return *program.better, Build(program.plan, program.features, program.code, 0)


def for_this_cpu(program: Program) -> Program:
    """With only the best code that this CPU can run; or, if it can run none, the last."""
    for build in program.better:
        if host_features().issuperset(build.features):
            return replace(
                program,
                plan=build.plan,
                features=build.features,
                code=build.code,
                weights=program.weights[build.weights_start :],
                weights_file=None,
                better=(),
            )
    return replace(program, better=())
