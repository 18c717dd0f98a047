"""Load compiled code and call it. Knows nothing of ONNX or of the compiler."""
