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


def fetch(repository: str, file: str) -> Path | None:
    """A file on the hub, in the hub's cache. None if it is not there or, offline, in the cache."""
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise UnsupportedError(f"{repository} needs the hub: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(repository, file))
    except EntryNotFoundError:
        return None
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise ModelError(f"cannot fetch {file} of {repository}: {cause}") from error


def not_fetched(repository: str, file: str) -> ModelError:
    cause = "there is no such file, or the hub cannot be reached"
    return ModelError(f"cannot fetch {file} of {repository}: {cause}")


def fetch_model(repository: str, file: str) -> Path | None:
    """As `fetch`, with the model's external data."""
    path = fetch(repository, file)
    for location in _external_files(path) if path else ():
        if not fetch(repository, part := (Path(file).parent / location).as_posix()):
            raise not_fetched(repository, part)
    return path


def _download(name: str) -> Path:
    owner, _, rest = name.removeprefix(HUB_PREFIX).partition("/")
    repository, _, file = rest.partition("/")
    if not (owner and repository and file):
        raise InputError(f"expected hf:OWNER/REPO/FILE, got {name!r}")
    if (path := fetch_model(f"{owner}/{repository}", file)) is None:
        raise not_fetched(f"{owner}/{repository}", file)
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
