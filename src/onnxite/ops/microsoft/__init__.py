"""The operators of ONNX Runtime's `com.microsoft` domain that published models hold."""

DOMAIN = "com.microsoft"
