"""Every error that a user can cause."""


class OnnxiteError(Exception):
    """The base of all of Onnxite's errors."""


class ModelError(OnnxiteError):
    """The model cannot be read, or breaks a rule of ONNX."""


class UnreadableError(ModelError):
    """The file is missing, or is not a whole ONNX model."""


class ShapeError(ModelError):
    """An operator was given operands whose types, shapes or values cannot fit."""


class UnsupportedError(OnnxiteError):
    """The model or platform is valid, but needs something that Onnxite lacks."""


class InputError(OnnxiteError):
    """An input or an option is not what was expected."""


class RunError(OnnxiteError):
    """A run stopped at a failed check. The model stays usable."""
