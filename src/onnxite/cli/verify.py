"""`onnxite verify`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxite
from onnxite.calibration import Feeds
from onnxite.cli import common
from onnxite.cli.given import Dims, Given, Inputs, Mean, Seed, Std, Texts
from onnxite.cli.precision import Calibration, MaxError, Narrowing, Precision
from onnxite.errors import InputError, OnnxiteError
from onnxite.runtime import artifact
from onnxite.tools import peers, sources, tensors
from onnxite.tools import verify as checks
from onnxite.tools.feeds import input_names
from onnxite.tools.narrowing import compare
from onnxite.tuning import precision_named

if TYPE_CHECKING:
    from onnxite.tools.diagnosis import Verdict

_LISTED_NODES = 12
_SECONDS = 0.5  # for which each precision is timed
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


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _print_comparison(found: dict[str, Any]) -> None:
    common.say(f"{found['precision']} against f32\n  relative error    cosine  top class")
    for name, x in found["outputs"].items():
        cosine, top = _figure(x["cosine"], ".6f"), _figure(x["top_class"], ".1%")
        common.say(f"  {x['relative_error']:14.2e}{cosine:>10}{top:>11}  {name}")
    times = f"{found['ms']:.3g} ms against {found['f32_ms']:.3g}"
    common.say(f"speed-up {found['speedup']:.2f}x: {times}")
    if not found["layers"]:
        common.say("no layer loses anything")
        return
    common.say("the layers that lose most, by the outputs' error with that one alone narrow")
    for layer in found["layers"][:_LISTED_NODES]:
        common.say(f"  {layer['relative_error']:14.2e}  {layer['name']}")


def _compare(
    model: onnxite.Model, runs: Sequence[Feeds], tolerance: float | None, as_json: bool
) -> None:
    """With float32. Only the user can say how much error is too much."""
    found = compare(model, runs, _SECONDS)
    errors = (x["relative_error"] for x in found["outputs"].values())
    found["matches"] = tolerance is None or all(error <= tolerance for error in errors)
    common.say_json(found) if as_json else _print_comparison(found)
    if not found["matches"]:
        common.complain(f"the relative error is above the tolerance, {tolerance}")
        raise typer.Exit(common.Exit.MISMATCH)


def verify(
    source: common.Location,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="JUDGE",
            help="onnxruntime or reference; for an artifact, its ONNX model. "
            "By default stored data sets, else a judge that is installed.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="E", help="Of an output's usual size; 1e-4 for float32."),
    ] = None,
    report: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where to write a minimal failing model.")
    ] = Path("onnxite-mismatch"),
    inputs: Inputs = None,
    texts: Texts = None,
    mean: Mean = None,
    std: Std = None,
    dims: Dims = None,
    seed: Seed = 0,
    shapes: common.Shapes = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Check a model's outputs; on a mismatch, find the nodes at fault.

    Folders named test_data_set_N beside the model hold stored answers, as in ONNX's own tests.
    With --precision, it compares with float32: the error, the speed, and the layers that lose most.

    \b
    Examples:
      onnxite verify model_folder
      onnxite verify model.onnx --against reference -i x=image.npy
      onnxite verify model.oxt --against model.onnx
      onnxite verify model.onnx --precision int8 --calibration samples
    """
    path, narrowing = sources.locate(source), Narrowing(precision, calibration, max_error)
    given = Given(inputs, texts, mean, std, dims, seed)
    sets = [] if against or given.is_asked else checks.data_sets(path.parent)
    is_narrow = precision is not None and precision_named(precision) != "f32"
    if is_narrow and against:
        raise InputError("--precision compares with float32, and takes no --against")
    is_peer = against in [*peers.Peer]
    if against and not is_peer and not artifact.is_artifact(path):
        raise InputError(f"--against takes {' or '.join(peers.Peer)}, and got {against!r}")
    judge = partial(peers.Peer, str(against)) if is_peer else peers.default_judge
    original = sources.locate(against) if against and not is_peer else path
    model = common.open_model(path, narrowing, threads, shapes)
    if is_narrow:
        runs = [tensors.read_inputs([str(folder)], input_names(model)) for folder in sets]
        if not (runs or given.is_asked) and calibration:
            runs = [*narrowing.feeds(path)]
        _compare(model, runs or [given.run_once(model, path)[0]], tolerance, as_json)
        return
    if sets:
        trials = list(checks.stored_trials(model, sets, tolerance))
    else:
        if artifact.is_artifact(original):
            raise InputError(
                "an artifact needs --against MODEL.onnx, or test_data_set_N folders beside it"
            )
        if model.precision != "f32" and tolerance is None:
            raise InputError(
                f"the artifact is in {model.precision}: say by --tolerance what will do"
            )
        feeds, results = given.run_once(model, original)
        answers = peers.load(judge(), original)(feeds)
        if absent := results.keys() - answers.keys():
            raise InputError(
                f"{str(original)!r} has no output {min(absent)!r}, as the artifact has"
            )
        want = {name: answers[name] for name in results}
        trials = [checks.trial(f"against {judge()}", feeds, results, want, tolerance)]
    verdicts, cause = {}, None
    failed = {trial.label for trial in trials if trial.wrong}
    if failed and not artifact.is_artifact(path):
        verdicts = _diagnose(path, trials, judge(), tolerance)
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
