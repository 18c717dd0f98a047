"""`onnxite inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from onnxite.api import recipe_of
from onnxite.cli import common, state
from onnxite.cli.precision import Calibration, MaxError, Narrowing, Precision
from onnxite.errors import InputError
from onnxite.runtime import artifact
from onnxite.tools import sources
from onnxite.tools.facts import facts


def _stage_text(
    path: Path,
    shapes: list[str] | None,
    stage: str,
    target: str,
    narrowing: Narrowing,
    **keeping: Any,
) -> str:
    from onnxite.driver import compiler

    if artifact.is_artifact(path):
        raise InputError("an artifact holds only machine code: inspect the model that it came from")
    arguments = narrowing.arguments(path) | keeping
    recipe = recipe_of(path, shapes=common.parse_shapes(shapes), target=target, **arguments)
    if recipe.targets:
        raise InputError(f"--stage shows the code of one target, and {target} is several")
    return compiler.stage_text(recipe.graph(), recipe.options, stage)


def _scaled(count: int | str, unit: str) -> str:
    if isinstance(count, str):  # a formula
        return f"{count} {unit}"
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {' kMGT'[power].strip()}{unit}"


def _describe_state(x: dict[str, Any]) -> str:
    growth = "" if x["grows"] is None else f", growing along axis {x['grows']}"
    return f"  {x['input']} <- {x['output']}: kept as {x['stored_as']}{growth}"


def inspect(
    source: common.Location,
    stage: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Print the IR: graph, a pass's name, optimized, loops, llvm or asm.",
        ),
    ] = None,
    target: Annotated[
        str, typer.Option(metavar="CPU", help="With --stage: such as x86-64-v4 or aarch64.")
    ] = "host",
    shapes: common.Shapes = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    usual_state: state.Usual = False,
    state_pairs: state.Pairs = None,
    state_precision: state.Precision = None,
    as_json: common.Json = False,
) -> None:
    """Show a model's signature, operators, work and memory; or its IR.

    \b
    Examples:
      onnxite inspect model.onnx
      onnxite inspect model.onnx --shape x=1,3,224,224 --stage loops
    """
    path, narrowing = sources.locate(source), Narrowing(precision, calibration, max_error)
    keeping = state.arguments(usual_state, state_pairs, state_precision)
    if stage is not None:
        text = _stage_text(path, shapes, stage, target, narrowing, **keeping)
        common.say_json({"stage": stage, "text": text}) if as_json else common.say(text)
        return
    if target != "host":
        raise InputError("--target needs --stage")
    found = facts(common.open_model(path, narrowing, shapes=shapes, any_cpu=True, **keeping), path)
    if as_json:
        common.say_json(found)
        return
    for side in ("inputs", "outputs"):
        common.say("\n".join([side, *[f"  {x['name']}: {x['type']}" for x in found[side]]]))
    if found["state"]:
        common.say("\n".join(["state", *map(_describe_state, found["state"])]))
    options = dict(found["options"])
    lines = {
        "target": f"{options.pop('target', 'a CPU')} on {found['platform']} ({found['arch']})",
        "needs": " ".join(found["features"][-1]),
        "options": ", ".join(f"{name}={value}" for name, value in options.items()),
        "operators": ", ".join(f"{name} x{count}" for name, count in found["operators"].items()),
        "host operators": ", ".join(found["host_operators"]) or "none",
        "precision": found["precision"],
        "kernels": f"{found['kernels']}, in {_scaled(found['code_bytes'], 'B')} of code",
        "weights": _scaled(found["weight_bytes"], "B"),
        "work": _scaled(found["flops"], "FLOP"),
        "peak memory": _scaled(found["peak_memory_bytes"], "B"),
    }
    for label, text in lines.items():
        if text:
            common.say(f"{label:<15} {text}")
