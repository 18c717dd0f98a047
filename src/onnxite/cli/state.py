"""The options that give a model state, which `compile`, `export` and `inspect` take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from onnxite.cli.common import parse_pairs
from onnxite.driver.options import STATE_PRECISIONS
from onnxite.errors import InputError

Usual = Annotated[
    bool, typer.Option("--state", help="Keep state in streams, paired by the usual names.")
]
Pairs = Annotated[
    list[str] | None,
    typer.Option(
        "--state-pair", metavar="INPUT=OUTPUT", help="Keep this output as the input's next value."
    ),
]
Precision = Annotated[
    str | None,
    typer.Option(
        "--state-precision",
        metavar="NAME",
        help=f"Of attention's caches: {', '.join(STATE_PRECISIONS)}. By default f32.",
    ),
]


def arguments(usual: bool, pairs: Sequence[str] | None, precision: str | None) -> dict[str, Any]:
    """Those of `compile` that the options ask for."""
    if usual and pairs:
        raise InputError("--state pairs the usual names: give it or --state-pair, not both")
    if state := usual or parse_pairs(pairs, ".+", "--state-pair INPUT=OUTPUT"):
        return {"state": state, "state_precision": "f32" if precision is None else precision}
    if precision is not None:
        raise InputError("--state-precision needs --state or --state-pair")
    return {}
