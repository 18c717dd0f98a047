"""Other implementations of ONNX, as judges and as rivals."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxite.errors import OnnxiteError, UnsupportedError
from onnxite.tools.peer_session import open_session
from onnxite.tools.sources import whole_model

if TYPE_CHECKING:
    from onnx import ModelProto

Run = Callable[[Mapping[str, Any]], dict[str, Any]]


class Peer(StrEnum):
    ONNXRUNTIME = "onnxruntime"
    REFERENCE = "reference"


class PeerError(OnnxiteError):
    """The other implementation could not run the model."""


def _onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        module = importlib.import_module("onnxruntime")
    except ImportError:
        raise UnsupportedError("ONNX Runtime is missing: pip install onnxruntime") from None
    if module.InferenceSession.__module__.partition(".")[0] != "onnxruntime":
        raise UnsupportedError(
            "`onnxruntime` is Onnxite's own face in this process, so it cannot be the peer"
        )
    return module


def default_judge() -> Peer:
    try:
        _onnxruntime()
    except UnsupportedError:
        return Peer.REFERENCE
    return Peer.ONNXRUNTIME


@contextmanager
def blaming(peer: Peer) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except OnnxiteError:
        raise
    except Exception as error:  # a peer fails in ways of its own
        raise PeerError(f"{peer} cannot run the model: {str(error).strip()}") from error


def load(peer: Peer, source: Path | ModelProto, *, threads: int | None = None) -> Run:
    """With `threads`, the peer is at its fastest; without, it runs the nodes as written."""
    with blaming(peer):
        if peer is Peer.REFERENCE:
            import onnx.reference

            session = onnx.reference.ReferenceEvaluator(
                whole_model(source) if isinstance(source, Path) else source
            )
            names = session.output_names
        else:
            given = str(source) if isinstance(source, Path) else source.SerializeToString()
            session = open_session(_onnxruntime(), given, threads)
            names = [output.name for output in session.get_outputs()]

    def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
        with blaming(peer):
            return dict(zip(names, session.run(None, dict(feeds)), strict=True))

    return run
