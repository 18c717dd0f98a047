"""What the command line takes as a model: a file, a folder, an artifact or a hub name."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from onnxite.driver.contents import data_names
from onnxite.errors import InputError, ModelError, UnsupportedError
from onnxite.runtime import artifact

if TYPE_CHECKING:
    from onnx import ModelProto

HUB_PREFIX = "hf:"


def _download(name: str) -> Path:
    owner, _, rest = name.removeprefix(HUB_PREFIX).partition("/")
    repository, _, file = rest.partition("/")
    if not (owner and repository and file):
        raise InputError(f"expected hf:OWNER/REPO/FILE, got {name!r}")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError(f"{name} needs the hub: pip install huggingface_hub") from None

    def fetch(wanted: str) -> Path:
        try:
            return Path(hf_hub_download(f"{owner}/{repository}", wanted))
        except Exception as error:  # the hub's errors have no common base
            cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
            raise ModelError(f"cannot fetch {wanted} of {owner}/{repository}: {cause}") from error

    path = fetch(file)
    for location in _external_files(path):
        fetch((Path(file).parent / location).as_posix())
    return path


def _external_files(path: Path) -> list[str]:
    """The files that hold a model's weights. The compiler reports a model that is damaged."""
    with suppress(OSError, TypeError, ModelError):
        if path.is_file() and not has_magic(path):
            return data_names(artifact.mapped(path))
    return []


def files_of(path: Path) -> Iterator[Path]:
    """All that is read for a model or an artifact."""
    yield path
    yield from (path.parent / os.fsdecode(location) for location in _external_files(path))


def whole_model(path: Path) -> ModelProto:
    """With its external data read in."""
    from onnxite.frontend import external, read_model

    model = read_model(path)
    external.inline_external_data(model)
    return model


def required_inputs(path: Path) -> list[str]:
    from onnxite.frontend import read_model

    graph = read_model(path).graph
    defaults = {x.name for x in (*graph.initializer, *[s.values for s in graph.sparse_initializer])}
    return [value.name for value in graph.input if value.name not in defaults]


def locate(name: str) -> Path:
    """The file that `name` means, fetched if need be. A folder means its `model.onnx`."""
    if name.startswith(HUB_PREFIX):
        return _download(name)
    path = Path(name)
    return path / "model.onnx" if (path / "model.onnx").is_file() else path


def has_magic(path: Path) -> bool:
    """Whether the file starts as an artifact does."""
    with path.open("rb") as file:
        return file.read(len(artifact.MAGIC)) == artifact.MAGIC


def is_artifact(path: Path) -> bool:
    """By its name or its first bytes. Whatever opens it will report a file that cannot be read."""
    with suppress(OSError):
        if path.suffix != ".oxt" and path.is_file():
            return has_magic(path)
    return path.suffix == ".oxt"
