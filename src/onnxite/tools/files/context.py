"""What a reader of ordinary files may ask: the model's inputs, its folder, and the options."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxite.errors import InputError, UnsupportedError
from onnxite.runtime.signature import TensorInfo
from onnxite.tools import sources

PREPROCESSOR, TOKENIZER, CONFIG = "preprocessor_config.json", "tokenizer.json", "config.json"
SIDE_FILES = PREPROCESSOR, TOKENIZER, CONFIG


def library(name: str, extra: str = "files") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(
            f"this needs Onnxite's `{extra}` extra, for the module {name.partition('.')[0]}"
        ) from None


def settings(model: Path, file: str) -> dict[str, Any]:
    """Of a JSON file beside the model. Empty if there is none."""
    if (path := sources.beside(model, file)) is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {str(path)!r}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{str(path)!r} must hold a JSON object")
    return content


@dataclass(frozen=True)
class Context:
    model: Path
    inputs: Sequence[TensorInfo]
    tell: Callable[[str], None]  # hears what was done to a file
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def tell_read(self, source: object, how: str, values: Mapping[str, Any]) -> None:
        shapes = ", ".join(f"{name}{list(np.shape(value))}" for name, value in values.items())
        self.tell(f"{source}: {how} -> {shapes}" if how else f"{source}: -> {shapes}")

    def inputs_named(self, name: str) -> list[TensorInfo]:
        """With no name, all of them."""
        return [x for x in self.inputs if x.name == name or not name]

    def input_for(self, name: str, suits: Callable[[TensorInfo], bool], what: str) -> TensorInfo:
        """The one of that name; or with no name, the only one that suits."""
        named = self.inputs_named(name)
        found = [x for x in named if x.is_plain and suits(x)]
        if len(found) == 1:
            return found[0]
        advice = "several could take it: give NAME=FILE" if found else f"none takes {what}"
        raise InputError(f"of the inputs {named}, {advice}")
