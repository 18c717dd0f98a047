"""`onnxite compile`, `onnxite export` and `onnxite cache`."""

from __future__ import annotations

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxite.api import recipe_of
from onnxite.cli import common, state
from onnxite.cli.precision import Calibration, MaxError, Narrowing, Precision, describe_widened
from onnxite.driver import cache
from onnxite.driver.guard import Output, check_outputs
from onnxite.driver.recipe import Recipe
from onnxite.errors import InputError
from onnxite.runtime import artifact
from onnxite.runtime.program import Program
from onnxite.target import ALL_TARGETS, LEVELS, WASM32, resolve_all
from onnxite.tools import sources

Target = Annotated[
    str | None,
    typer.Option(
        metavar="CPU",
        help=f"host (the default), {', '.join([*LEVELS, *ALL_TARGETS])}; or several, with commas. "
        "For another system, start with linux- or windows-.",
    ),
]


def _recipe(
    path: Path, target: str | None, shapes: list[str] | None, narrowing: Narrowing, **keeping: Any
) -> Recipe:
    fixed, arguments = common.parse_shapes(shapes), narrowing.arguments(path) | keeping
    return recipe_of(path, shapes=fixed, target=target or "host", **arguments)


def _program(
    path: Path, target: str | None, shapes: list[str] | None, narrowing: Narrowing, **keeping: Any
) -> Program:
    if artifact.is_artifact(path):
        if target or shapes or keeping or narrowing.is_asked:
            raise InputError(
                "an artifact is compiled already: "
                "its target, shapes, state and precision cannot change"
            )
        return artifact.read(path, verify_weights=True, any_cpu=True)
    program = _recipe(path, target, shapes, narrowing, **keeping).build()
    if program.plan.widened:
        common.say(describe_widened(program.plan.widened))
    return program


def _platform(path: Path, target: str | None) -> str:
    if artifact.is_artifact(path):
        return artifact.read(path, any_cpu=True).platform
    return resolve_all(target or "host")[0].platform


def _announce(path: Path) -> None:
    common.say(f"{path} ({path.stat().st_size:,} bytes)")


def compile(
    source: common.Location,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, MODEL's name with .oxt."),
    ] = None,
    target: Target = None,
    shapes: common.Shapes = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    usual_state: state.Usual = False,
    state_pairs: state.Pairs = None,
    state_precision: state.Precision = None,
) -> None:
    """Compile a model into an artifact, which loads with no compiler.

    \b
    Examples:
      onnxite compile model.onnx -o model.oxt
      onnxite compile model.onnx --target x86-64-v3 --shape x=1,3,224,224
    """
    path, narrowing = sources.locate(source), Narrowing(precision, calibration, max_error)
    keeping = state.arguments(usual_state, state_pairs, state_precision)
    if target == WASM32.name:
        raise InputError("an artifact cannot hold WebAssembly: use `onnxite export`")
    is_named, output = output is not None, output or Path(f"{path.stem}.oxt")
    is_ours = None if is_named else partial(artifact.has_magic, output)
    check_outputs([Output(output, is_ours)], chain(sources.files_of(path), narrowing.files()))
    artifact.write(_program(path, target, shapes, narrowing, **keeping), output)
    _announce(output)


def export(
    source: common.Location,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Made if need be.")],
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="Of the files and functions; by default MODEL's."
        ),
    ] = None,
    target: Target = None,
    musl: Annotated[bool, typer.Option("--musl", help="For musl's C library, not glibc.")] = False,
    shapes: common.Shapes = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    usual_state: state.Usual = False,
    state_pairs: state.Pairs = None,
    state_precision: state.Precision = None,
) -> None:
    """Write a model as a C library: a header, libraries, weights and an example.

    With --target wasm32, it is a JavaScript module with WebAssembly instead.

    \b
    Examples:
      onnxite export model.onnx -o build --name vad
      onnxite export model.onnx -o build --target aarch64
      onnxite export model.onnx -o build --target windows-x86-64
      onnxite export model.onnx -o site --target wasm32
      onnxite export model.onnx -o build --state
    """
    from onnxite.export import destinations, export, web
    from onnxite.export.interface import library_name

    path, narrowing = sources.locate(source), Narrowing(precision, calibration, max_error)
    keeping = state.arguments(usual_state, state_pairs, state_precision)
    chosen = library_name(path.stem) if name is None else name
    reads = chain(sources.files_of(path), narrowing.files())
    if target == WASM32.name and not artifact.is_artifact(path):
        if musl:
            raise InputError("--musl is for a C library, and WebAssembly needs none")
        web.destinations(output, chosen, reads)
        written = web.export(_recipe(path, target, shapes, narrowing, **keeping), output, chosen)
        example = output / web.PAGE.format(name=chosen)
    else:
        destinations(output, chosen, reads, _platform(path, target))
        program = _program(path, target, shapes, narrowing, **keeping)
        written = export(program, output, chosen, musl=musl)
        example = output / "example.c"
    for file in written:
        _announce(file)
    if example not in written:
        common.say(f"{example} has been edited, and is left as it is")


def cache_info(as_json: common.Json = False) -> None:
    """Show where the cache is and how full."""
    usage = cache.usage()
    if as_json:
        common.say_json(usage._asdict() | {"directory": str(usage.directory)})
    else:
        fullness = f"{usage.size / 1e6:,.1f} of {usage.limit / 1e6:,.0f} MB"
        common.say(f"{usage.directory}: {usage.models} model(s), {fullness}")
        if usage.is_refused:
            common.say("it is not used, since other users have access to it")


def cache_clear() -> None:
    """Remove every compiled model from the cache."""
    usage = cache.usage()
    cache.clear()
    common.say(f"removed {usage.models} model(s), {usage.size / 1e6:,.1f} MB")


def register(app: typer.Typer) -> None:
    app.command(cls=common.Command)(compile)
    app.command(cls=common.Command)(export)
    caching = typer.Typer(no_args_is_help=True, help="Show or empty the cache of compiled models.")
    caching.command("info")(cache_info)
    caching.command("clear")(cache_clear)
    app.add_typer(caching, name="cache")
