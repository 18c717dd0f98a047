"""From a graph that fails to a small one that fails in the same way."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzz.program import Program
from fuzz.trial import Failure


def _smaller(program: Program) -> Iterator[Program]:
    """The boldest cuts first. What a dropped node made becomes an input, with the judge's value."""
    nodes, outputs = program.nodes, program.outputs
    for node in nodes:
        for name in node.output:
            if [name] != outputs and not program.values[name].is_constant:
                yield program.keeping(nodes, [name])
    for name in outputs if len(outputs) > 2 else ():
        yield program.keeping(nodes, [other for other in outputs if other != name])
    for position in reversed(range(len(nodes))):
        if set(nodes[position].output).isdisjoint(outputs):
            yield program.keeping(nodes[:position] + nodes[position + 1 :], outputs)
    for run in program.runs if len(program.runs) > 1 else ():
        yield replace(program, runs=(run,))


def shrink(
    program: Program, failure: Failure, test: Callable[[Program], Failure | None], seconds: float
) -> tuple[Program, Failure]:
    deadline, tried = time.monotonic() + seconds, set()
    while True:
        for candidate in _smaller(program):
            if time.monotonic() > deadline:
                return program, failure
            key = (
                *(node.output[0] for node in candidate.nodes),
                *candidate.outputs,
                candidate.runs,
            )
            if key not in tried and candidate.is_faithful:
                tried.add(key)
                if (found := test(candidate)) is not None and found.kind == failure.kind:
                    program, failure = candidate, found
                    break
        else:
            return program, failure
