"""`onnxite verify`."""

from __future__ import annotations

import itertools
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxite
from onnxite.cli import common
from onnxite.errors import InputError, OnnxiteError
from onnxite.tools import peers, sources
from onnxite.tools import verify as checks

_LISTED_NODES = 12


def _explain(
    path: Path, failed: checks.Trial, judge: peers.Peer, tolerance: float | None, folder: Path
) -> dict[str, Any]:
    """Where the mismatch starts. An earlier report in `folder` is kept."""
    common.complain(f"looking for the first node that differs from {judge}...")
    try:
        compile = partial(onnxite.compile, cache=False)
        case = checks.first_divergence(sources.whole_model(path), failed, judge, compile, tolerance)
        if case is None:
            return {"note": f"no node differs from {judge} on these inputs"}
        numbered = (Path(f"{folder}-{n}") for n in itertools.count(2))
        free = next(p for p in itertools.chain([folder], numbered) if not p.exists())
        case.save(free)
    except OnnxiteError as error:
        return {"note": f"cannot narrow it down: {error}"}
    return {"nodes": case.nodes, "folder": str(free)}


def _print(trials: list[checks.Trial]) -> None:
    for trial in trials:
        common.say(trial.label)
        for name, found in trial.outputs.items():
            verdict = "ok   " if found.matches else "WRONG"
            common.say(f"  {verdict} {found.error:7.1e}  {name}  {found.detail}".rstrip())


def verify(
    source: common.Source,
    against: Annotated[
        peers.Peer | None,
        typer.Option(help="The judge. By default stored data sets, else one that is installed."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="E", help="Of an output's largest value; 1e-4 for float32."),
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
    if not as_json:
        _print(trials)
    failed = next((trial for trial in trials if trial.wrong), None)
    cause = None
    if failed is not None and not sources.is_artifact(path):
        cause = _explain(path, failed, against or peers.default_judge(), tolerance, report)
    if as_json:
        listed = {t.label: {name: d._asdict() for name, d in t.outputs.items()} for t in trials}
        common.say_json({"matches": failed is None, "trials": listed, "divergence": cause})
    elif cause is not None and "note" in cause:
        common.say(cause["note"])
    elif cause is not None:
        nodes = cause["nodes"]
        more = f" and {len(nodes) - _LISTED_NODES} more" * (len(nodes) > _LISTED_NODES)
        common.say(f"first to differ: {', '.join(nodes[:_LISTED_NODES])}{more}")
        common.say(f"a minimal model and its inputs are in {cause['folder']}")
    if failed is not None:
        raise typer.Exit(common.Exit.MISMATCH)
