"""The exceptions that ONNX Runtime's callers catch. Each is an `OnnxiteError` too."""

import re

from onnxite.errors import (
    InputError,
    ModelError,
    OnnxiteError,
    RunError,
    ShapeError,
    UnreadableError,
    UnsupportedError,
)


class Fail(RunError):
    pass


class InvalidArgument(InputError):
    pass


class NoSuchFile(ModelError):
    pass


class InvalidProtobuf(ModelError):
    pass


class InvalidGraph(ModelError):
    pass


class NotImplemented(UnsupportedError):
    pass


class MissingInputsError(InputError, ValueError):
    """ONNX Runtime raises a plain ValueError."""


class RuntimeException(RunError):
    pass


# ONNX Runtime chooses a class at each place that fails. The first that fits here is its choice.
_CHOICES: tuple[tuple[type[OnnxiteError], str, type[OnnxiteError]], ...] = (
    (UnreadableError, "the model is empty", InvalidArgument),
    (UnreadableError, "", InvalidProtobuf),
    (ModelError, r"\w+ .*: its input .* is not defined", InvalidArgument),
    (ModelError, r"\w+ .*: its attribute", InvalidGraph),
    (ShapeError, "", Fail),
    (ModelError, r"\w+ .*: its inputs differ in type", Fail),
    (ModelError, "", InvalidGraph),
    (UnsupportedError, r"unsupported operators: \w+(,|$)", InvalidGraph),  # of ONNX's own domain
    (UnsupportedError, r"unsupported operators|opset \d+", Fail),
    (UnsupportedError, "", NotImplemented),
    (InputError, "", InvalidArgument),
    (
        RunError,
        r"(Gather|GatherND|Scatter(Elements|ND)?|ArrayFeatureExtractor|Expand) ",
        InvalidArgument,
    ),
    (RunError, "Cast ", RuntimeException),
)


def translated(error: OnnxiteError) -> OnnxiteError:
    if isinstance(error.__cause__, FileNotFoundError):
        return NoSuchFile(str(error))
    fitting = (
        to
        for kind, start, to in _CHOICES
        if isinstance(error, kind) and re.match(start, str(error))
    )
    return next(fitting, Fail)(str(error))


# The rest are never raised, but are named in `except` clauses.


class EngineError(OnnxiteError):
    pass


class EPFail(OnnxiteError):
    pass


class ModelLoaded(OnnxiteError):
    pass


class NoModel(OnnxiteError):
    pass
