"""Finding a language model's files, on disk or on the hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxite.errors import InputError, ModelError
from onnxite.tools import sources

GENAI_CONFIG = "genai_config.json"
_CONFIGS = GENAI_CONFIG, "config.json"
# Optimum's and transformers.js's names. The first that is there is taken.
_USUAL_MODELS = tuple(
    f"{place}{stem}{suffix}.onnx"
    for suffix in ("", "_fp16", "_q4", "_q4f16", "_int8", "_quantized", "_uint8", "_bnb4")
    for stem in ("model", "decoder_model_merged")
    for place in ("", "onnx/")
)


@dataclass(frozen=True)
class Folder:
    name: str  # as the user gave it
    path: Path  # on disk, or within the repository
    chosen: str | None = None  # the model's file, if the user named it
    repository: str | None = None  # on the hub

    @classmethod
    def named(cls, name: str | os.PathLike[str]) -> Folder:
        """A folder or a model in one: on disk, or else as `[hf:]OWNER/REPO[/PATH]`."""
        if not isinstance(name, (str, os.PathLike)):
            raise InputError(f"expected a folder or a name on the hub, got {type(name).__name__}")
        text = os.fsdecode(name)
        if os.path.isdir(text):
            return cls(text, Path(text).absolute())
        if os.path.exists(text):
            return cls._around(text, Path(text).absolute())
        if text.startswith(sources.HUB_PREFIX):
            return cls._on_hub(text)
        is_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", text)
        if is_name and not text.endswith(".onnx") and not os.path.exists(os.path.dirname(text)):
            return cls._on_hub(text)
        raise ModelError(f"cannot read {text!r}: there is no such folder or file")

    @classmethod
    def _around(cls, name: str, file: Path) -> Folder:
        """transformers.js keeps its models one level below the configuration."""
        path = file.parent
        if path.name == "onnx" and not any((path / x).exists() for x in _CONFIGS):
            path = path.parent
        return cls(name, path, file.relative_to(path).as_posix())

    @classmethod
    def _on_hub(cls, name: str) -> Folder:
        parts = name.removeprefix(sources.HUB_PREFIX).rstrip("/").split("/")
        if len(parts) < 2 or {"", ".", ".."} & set(parts):
            raise InputError(f"expected hf:OWNER/REPO, or a folder or file in it, got {name!r}")
        repository, inner, chosen = "/".join(parts[:2]), parts[2:], None
        if inner and inner[-1].endswith(".onnx"):
            depth = 2 if inner[-2:-1] == ["onnx"] else 1
            inner, chosen = inner[:-depth], "/".join(inner[-depth:])
        folder = cls(name, Path(*inner), chosen, repository)
        if not any(folder._find(file, sources.fetch) for file in _CONFIGS):
            raise sources.not_fetched(repository, "/".join([*inner, "config.json"]))
        return folder

    def _find(self, file: str, fetch: Callable[[str, str], Path | None]) -> Path | None:
        path = self.path / file
        if self.repository:
            return fetch(self.repository, path.as_posix())
        return path if os.path.lexists(path) else None

    def text(self, file: str) -> str | None:
        path = self._find(file, sources.fetch)
        try:
            return None if path is None else path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise self.error(file, f"cannot be read: {error}") from error

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (text := self.text(file)) is None:
            return {}
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.error(file, f"is not JSON: {error}") from error
        if not isinstance(content, dict):
            raise self.error(file, "must hold a JSON object")
        return content

    def error(self, file: str, complaint: str) -> ModelError:
        return ModelError(f"{file} of {self.name!r} {complaint}")

    def model(self, configured: str | None) -> Path:
        """The file that the user or the configuration names, or else the usual one."""
        wanted = self.chosen or configured
        for file in [wanted] if wanted else _USUAL_MODELS:
            if path := self._find(file, sources.fetch_model):
                return path
        if wanted:
            raise ModelError(f"{self.name!r} has no {wanted}")
        others = () if self.repository else (*self.path.glob("*.onnx"), *self.path.glob("*/*.onnx"))
        example = f", such as {str(min(others))!r}" if others else ""
        raise ModelError(f"{self.name!r} has no ONNX model under a usual name: name one{example}")
