"""The exceptions that ONNX Runtime's callers catch. Each is an `OnnxiteError` too."""

from onnxite.errors import InputError, ModelError, OnnxiteError, RunError, UnsupportedError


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


# The rest are never raised, but are named in `except` clauses.


class RuntimeException(OnnxiteError):
    pass


class EngineError(OnnxiteError):
    pass


class EPFail(OnnxiteError):
    pass


class ModelLoaded(OnnxiteError):
    pass


class NoModel(OnnxiteError):
    pass
