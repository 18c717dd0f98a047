"""What the command line takes as a model: a file, a folder, an artifact or a hub name."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from onnxite.driver.contents import data_names
from onnxite.errors import InputError, ModelError, UnsupportedError
from onnxite.runtime import artifact

if TYPE_CHECKING:
    from onnx import ModelProto

HUB_PREFIX = "hf:"

_Path = TypeVar("_Path", bound=PurePath)
_fetched: dict[Path, tuple[str, PurePosixPath]] = {}  # a model's repository, and its file there


def _cause(error: Exception) -> str:
    """The hub says 401 to anyone without a token, whatever is wrong."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private and HF_TOKEN gives no access"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    return " ".join(str(error).split()) or repr(error)


def _ask_hub(function: str, repository: str, *file: str) -> Any:
    """`repository` may end in `@REVISION`. None means a file that is not to be had."""
    try:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise UnsupportedError(f"{repository} needs the hub: pip install huggingface_hub") from None
    name, _, revision = repository.partition("@")
    try:
        return getattr(huggingface_hub, function)(name, *file, revision=unquote(revision) or None)
    except EntryNotFoundError:
        return None
    except Exception as error:  # the hub's errors have no common base
        what = file[0] if file else "the list of files"
        raise ModelError(f"cannot fetch {what} of {repository}: {_cause(error)}") from error


def fetch(repository: str, file: str) -> Path | None:
    """A file on the hub, in the hub's cache. None if it is not there or, offline, in the cache."""
    found = _ask_hub("hf_hub_download", repository, file)
    return None if found is None else Path(found)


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


def _only_model(repository: str) -> str:
    files = sorted(x for x in _ask_hub("list_repo_files", repository) or () if x.endswith(".onnx"))
    if not files:
        raise ModelError(f"{repository} has no ONNX file")
    if len(files) > 1:
        names = "".join(f"\n  {HUB_PREFIX}{repository}/{file}" for file in files)
        raise InputError(f"{repository} has several ONNX files; name one:{names}")
    return str(files[0])


def _download(name: str) -> Path:
    owner, _, rest = name.removeprefix(HUB_PREFIX).partition("/")
    repository, _, file = rest.partition("/")
    if not (owner and repository):
        raise InputError(f"expected hf:OWNER/REPO[@REVISION][/FILE], got {name!r}")
    repository = f"{owner}/{repository}"
    file = file or _only_model(repository)
    if (path := fetch_model(repository, file)) is None:
        raise not_fetched(repository, file)
    _fetched[path] = repository, PurePosixPath(file)
    return path


def homes(model: _Path) -> list[_Path]:
    """Where the files that describe it may be. Exporters put models one level down, in `onnx`."""
    return [model.parent, *[model.parent.parent] * (model.parent.name == "onnx")]


def beside(model: Path, file: str) -> Path | None:
    """Such a file, fetched if the model was."""
    if model in _fetched:
        repository, inner = _fetched[model]
        found = (fetch(repository, str(home / file)) for home in homes(inner))
        return next(filter(None, found), None)
    return next((x / file for x in homes(model.absolute()) if (x / file).is_file()), None)


def _external_files(path: Path) -> list[str]:
    """The files that hold a model's weights. The compiler reports a model that is damaged."""
    with suppress(OSError, TypeError, ModelError):
        if path.is_file() and not artifact.has_magic(path):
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
