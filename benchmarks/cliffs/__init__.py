"""The cliff finder: each family of operators beside ONNX Runtime, static and symbolic."""
