"""Generation beside onnxruntime-genai and llama.cpp."""

DEFAULT_DIR = "~/.cache/onnx-zoo-language"
