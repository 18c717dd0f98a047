"""What Optimum needs of `onnxruntime.transformers`, for where ONNX Runtime is not installed."""
