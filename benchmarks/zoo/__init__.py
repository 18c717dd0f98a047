"""Real ONNX models with inputs and reference outputs."""
