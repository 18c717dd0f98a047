"""From what a session is given to its model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from onnxite.api import compile_with
from onnxite.driver.guard import Output, check_outputs
from onnxite.driver.settings import RunSettings
from onnxite.driver.variants import Variants
from onnxite.errors import (
    OnnxiteError,
)
from onnxite.model import Model
from onnxite.ort import errors
from onnxite.ort.defaults import DEFAULTS
from onnxite.ort.options import SessionOptions
from onnxite.runtime import artifact


def _model(source: str | bytes, options: SessionOptions) -> Model:
    settings: dict[str, Any] = {
        "threads": max(options.intra_op_num_threads, 0) or DEFAULTS.threads,
        "max_memory": None,
        "flush_denormals": options._entries.get("session.set_denormal_as_zero") == "1",
        "seed": DEFAULTS.seed,
    }
    if isinstance(source, str) and artifact.is_artifact(source):
        program = artifact.read_guarded(source, verify_weights=False)
    elif isinstance(source, bytes) and source.startswith(artifact.MAGIC):
        program = artifact.loads(source)
    else:
        return compile_with(
            source,
            **settings,
            keep_recipe=True,  # for scalars that come as vectors, and buffers that are shared
            precision=options._entries.get("onnxite.precision", DEFAULTS.precision),
            dimensions=dict(options._dimensions),
            target=DEFAULTS.target,
            folder=DEFAULTS.artifacts,
        )
    return Model(Variants(program, None, RunSettings.of(**settings)))


def _write_whole(source: str | bytes, path: str) -> None:
    """Tools go on from the file that they asked for. The model as it is means the same."""
    from onnxite.tools import sources

    if isinstance(source, str):
        check_outputs([Output(path)], sources.files_of(Path(source)))
        source = sources.whole_model(Path(source)).SerializeToString()
    artifact.write_atomically(path, [source])


def opened(source: str | bytes, options: SessionOptions) -> Model:
    try:
        model = _model(source, options)
        if (copy := os.fspath(options.optimized_model_filepath)).endswith(
            ".onnx"
        ) and copy != source:
            _write_whole(source, copy)
    except OnnxiteError as error:
        raise errors.translated(error) from None
    return model
