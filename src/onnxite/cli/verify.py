"""`onnxite verify`."""

from __future__ import annotations

import itertools
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxite
from onnxite.cli import common
from onnxite.errors import InputError, OnnxiteError
from onnxite.tools import peers, sources
from onnxite.tools import verify as checks

if TYPE_CHECKING:
    from onnxite.tools.diagnosis import Verdict

_LISTED_NODES = 12
_MARKS = {"rounding": "noisy", "expected": "apart"}


def _diagnose(
    path: Path, trials: list[checks.Trial], judge: peers.Peer, tolerance: float | None
) -> dict[str, Verdict]:
    """By label, for each trial that failed, up to the first that is not down to rounding."""
    verdicts: dict[str, Verdict] = {}
    compile = partial(onnxite.compile, cache=False)
    for trial in (trial for trial in trials if trial.wrong):
        common.complain(f"{trial.label}: looking for the first node that differs from {judge}...")
        verdict = checks.diagnose(sources.whole_model(path), trial, judge, compile, tolerance)
        verdicts[trial.label] = verdict
        if verdict.culprit != "rounding":
            break
    return verdicts


def _report(verdict: Verdict, folder: Path) -> dict[str, Any]:
    """Where the mismatch starts. An earlier report in `folder` is kept."""
    if verdict.case is None:
        return {"note": verdict.reason}
    numbered = (Path(f"{folder}-{n}") for n in itertools.count(2))
    free = next(p for p in itertools.chain([folder], numbered) if not p.exists())
    try:
        verdict.case.save(free)
    except OnnxiteError as error:
        return {"nodes": verdict.case.nodes, "note": f"cannot save a minimal model: {error}"}
    return {"nodes": verdict.case.nodes, "folder": str(free)}


def _print(trials: list[checks.Trial], verdicts: dict[str, Verdict], cause: dict[str, Any]) -> None:
    for trial in trials:
        common.say(trial.label)
        verdict = verdicts.get(trial.label)
        failure = _MARKS.get(verdict.culprit, "WRONG") if verdict else "WRONG"
        for name, found in trial.outputs.items():
            mark = "ok" if found.matches else failure
            common.say(f"  {mark:5} {found.error:7.1e}  {name}  {found.detail}".rstrip())
        if verdict:
            common.say(f"  {verdict.reason}")
    if nodes := cause.get("nodes"):
        more = f" and {len(nodes) - _LISTED_NODES} more" * (len(nodes) > _LISTED_NODES)
        common.say(f"first to differ: {', '.join(nodes[:_LISTED_NODES])}{more}")
        common.say(cause.get("note") or f"a minimal model and its inputs are in {cause['folder']}")


def verify(
    source: common.Location,
    against: Annotated[
        peers.Peer | None,
        typer.Option(help="The judge. By default stored data sets, else one that is installed."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="E", help="Of an output's usual size; 1e-4 for float32."),
    ] = None,
    report: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where to write a minimal failing model.")
    ] = Path("onnxite-mismatch"),
    inputs: common.Inputs = None,
    dims: common.Dims = None,
    seed: common.Seed = 0,
    shapes: common.Shapes = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Check a model's outputs; on a mismatch, find the nodes at fault.

    Folders named test_data_set_N beside the model hold stored answers, as in ONNX's own tests.

    \b
    Examples:
      onnxite verify model_folder
      onnxite verify model.onnx --against reference -i x=image.npy
    """
    path = sources.locate(source)
    model = common.open_model(path, threads, shapes)
    sets = [] if against or inputs or dims else checks.data_sets(path.parent)
    if sets:
        trials = list(checks.stored_trials(model, sets, tolerance))
    elif sources.is_artifact(path):
        raise InputError(
            "an artifact can be checked only against test_data_set_N folders beside it"
        )
    else:
        against = against or peers.default_judge()
        feeds, results = common.run_once(model, inputs, dims, seed)
        want = peers.load(against, path)(feeds)
        trials = [checks.trial(f"against {against}", feeds, results, want, tolerance)]
    verdicts, cause = {}, None
    failed = {trial.label for trial in trials if trial.wrong}
    if failed and not sources.is_artifact(path):
        verdicts = _diagnose(path, trials, against or peers.default_judge(), tolerance)
    for label, verdict in verdicts.items():
        if verdict.culprit == "rounding":
            failed.remove(label)
        else:
            cause = _report(verdict, report)
    if as_json:
        listed = {t.label: {name: d._asdict() for name, d in t.outputs.items()} for t in trials}
        told = {label: {"culprit": v.culprit, "reason": v.reason} for label, v in verdicts.items()}
        common.say_json(
            {"matches": not failed, "trials": listed, "verdicts": told, "divergence": cause}
        )
    else:
        _print(trials, verdicts, cause or {})
    if failed:
        raise typer.Exit(common.Exit.MISMATCH)
