"""From PyTorch to ONNX, by its own exporter, with what that leaves out of the model."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from onnxite.errors import InputError, UnsupportedError
from onnxite.pytorch.calls import Convention
from onnxite.pytorch.tensors import to_tensor


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter tells of packages that it could use, and of its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()[:1000]}"


def _own_tensor(value: Any) -> Any:
    """The exporter would take one tensor in two places for one input."""
    value = to_tensor(value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _varying(shape: Sequence[int]) -> list[int]:
    """Any axis of size 1 but a batch's may be there to broadcast, which a dynamic one cannot."""
    return [axis for axis, size in enumerate(shape) if size != 1 or (axis == 0 and len(shape) > 1)]


def _arguments(source: Any, example: Any, dynamic: Any) -> dict[str, Any]:
    if isinstance(source, torch.export.ExportedProgram):
        if example is not None or dynamic is not None:
            raise InputError("an ExportedProgram has its example and its dynamic sizes already")
        return {}
    if example is None:
        raise InputError("a module needs typical arguments to be traced with: example=(x,)")
    example = pytree.tree_map(
        _own_tensor, dict(example) if isinstance(example, Mapping) else example
    )
    kwargs = example if isinstance(example, dict) else {}
    args = () if kwargs else example if isinstance(example, tuple) else (example,)
    if dynamic is True:
        axes = torch.export.ShapesCollection()
        for tensor in pytree.tree_leaves(example):
            if isinstance(tensor, torch.Tensor):
                axes[tensor] = dict.fromkeys(_varying(tensor.shape), torch.export.Dim.AUTO)
        dynamic = axes.dynamic_shapes(source, args, kwargs)
    if args and isinstance(args[-1], dict):  # which the exporter would take for the keywords
        args = *args, {}
    return {"args": args, "kwargs": kwargs, "dynamic_shapes": dynamic or None}


def _refuse_writes(program: Any) -> None:
    """ONNX has no place for them, and the exporter would drop them."""
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise UnsupportedError(
                f"the module writes to {spec.target!r}, which a compiled model cannot do; "
                "if it is in training mode, call its eval()"
            )


def export(source: Any, example: Any, dynamic: Any) -> tuple[Any, Convention]:
    """A ModelProto, and how the source's arguments and results stand to its inputs and outputs."""
    if not find_spec("onnxscript"):
        raise UnsupportedError("PyTorch's exporter needs the `torch` extra: pip install onnxscript")
    try:
        arguments = _arguments(source, example, dynamic)
        with _quiet():
            exported: Any = torch.onnx.export(source, **arguments, dynamo=True, verbose=False)
    except InputError:
        raise
    except Exception as error:  # the user's code runs here, and may fail in any way
        raise UnsupportedError(
            f"PyTorch cannot export {type(source).__name__} to ONNX: {_cause(error)}"
        ) from error
    _refuse_writes(exported.exported_program)
    proto = exported.model_proto
    known = (inspect.signature(source.forward), None) if arguments else (None, source)
    return proto, Convention(exported.exported_program, [x.name for x in proto.graph.input], *known)
