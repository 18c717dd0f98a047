"""The campaign over random graphs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from fuzz import workers
from fuzz.campaign import JUDGING, Finding, Outcome
from fuzz.generate import generate
from fuzz.judge import rounded
from fuzz.program import Program
from fuzz.shrink import shrink
from fuzz.trial import Build, Failure, examine, mismatch
from onnxite.dtypes import Array
from onnxite.tools import peers
from onnxite.tools.divergence import Case
from onnxite.tools.facts import operator_names
from onnxite.tools.twin import twin

_TRAITS = {"lanes": "vectors", "unrolled": "unrolled", r"in (\d\d+|[2-9]) slice": "sliced"}


def schedule_names(note: str) -> Iterator[str]:
    """A schedule's note, less its sizes."""
    for line in note.splitlines():
        words = re.match(r"[A-Za-z -]*", line)[0].strip().removesuffix(" of")
        yield "+".join([words, *[name for sign, name in _TRAITS.items() if re.search(sign, line)]])


def _kinds_of_values(program: Program) -> Iterator[str]:
    for value in (program.values[name] for node in program.nodes for name in node.output):
        yield value.dtype.name
        if value.has_outliers:
            yield "outliers"


def text_of(program: Program) -> str:
    model = program.model()
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > 64:
            tensor.ClearField("raw_data")
    return onnx.printer.to_text(model.graph)


def _reference_answers(program: Program) -> dict[int, dict[str, Array]]:
    reference = peers.load(peers.Peer.REFERENCE, twin(program.model()))
    return {
        run: reference({name: program.values[name].arrays[run] for name in program.feeds(run)})
        for run in program.runs
    }


def _judges_differ(program: Program, build: Build) -> bool:
    """Whether the reference evaluator sides with us, against ONNX Runtime."""
    try:
        answers = _reference_answers(program)
    except peers.PeerError:
        return False
    for name in program.outputs:
        value = program.values[name]
        for run, answer in answers.items():
            if mismatch(rounded(answer[name], value.dtype), value, run):
                value.arrays[run] = answer[name]
    return examine(program, build)[0] is None


def _leaves_a_gap(program: Program) -> bool:
    """Whether the reference too refuses a Concat, for a part that has a length but no elements.
    ONNX Runtime does not check its shape, and leaves its place unwritten. Bodies are not seen.
    """
    try:
        _reference_answers(program)
    except peers.PeerError as error:
        if "dimensions except for the concatenation axis" not in str(error):
            return False
        joins = [node for node in program.nodes if node.op_type == "Concat"]
        return any(node.op_type in ("If", "Loop", "Scan") for node in program.nodes) or any(
            not x.size and x.shape[node.attribute[0].i]
            for node in joins
            for name in node.input
            for x in program.values[name].arrays
        )
    return False


@dataclass(frozen=True)
class Graphs:
    rules: tuple[str, ...] = ()
    target: str | None = None
    patience: float = 60  # seconds, after which a graph counts as a hang
    shrinking: float = 30  # seconds for each failure

    def _build(self, seed: int) -> Build:
        drawn = Build.draw(seed)
        return drawn._replace(target=self.target or drawn.target)

    def attempt(self, seed: int, announce: workers.Announce) -> Outcome:
        announce(JUDGING)
        program, build = generate(seed, self.rules), self._build(seed)
        announce("compiling and running")
        failure, notes = examine(program, build)
        reached = {
            "operators": set(operator_names(program.nodes)),
            "schedules": {name for note in notes for name in schedule_names(note)},
            "builds": {build.target, *["checked"] * build.checked},
            "values": set(_kinds_of_values(program)),
        }
        return Outcome(failure, reached)

    def explain(self, seed: int, failure: Failure, folder: Path | None) -> Finding:
        program, build = generate(seed, self.rules), self._build(seed)

        def test(candidate: Program, way: Build = build) -> Failure | None:
            result = workers.isolated(lambda _: examine(candidate, way)[0], self.patience)
            return Failure(result.how) if isinstance(result, workers.Death) else result

        program, failure = shrink(program, failure, test, self.shrinking)
        text = f"{build}\n{text_of(program)}"
        if (failure.kind == "mismatch" and _judges_differ(program, build)) or (
            failure.kind == "false refusal" and _leaves_a_gap(program)
        ):
            return Finding(failure._replace(kind="the judges differ"), text, is_ours=False)
        if failure.kind == "mismatch":
            plain = test(program, build._replace(optimize=False))
            text += f"\nwith no passes: {plain.kind if plain else 'right'}"
        if folder is not None:
            run = program.runs[0]
            outputs = {name: program.values[name].stored(run) for name in program.outputs}
            Case(program.model(), program.feeds(run), outputs).save(folder)
        return Finding(failure, text)
