"""ONNX in: files, opsets, attributes and subgraphs. A thin map onto `ops`."""

from onnxite.platforms import default_float_mode

with default_float_mode():  # Python rounds a module's constants as it imports it
    from onnxite.frontend.files import OnnxSource, read_model
    from onnxite.frontend.importer import import_model

__all__ = ["OnnxSource", "import_model", "read_model"]
