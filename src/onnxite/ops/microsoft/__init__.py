"""The operators of ONNX Runtime's `com.microsoft` domain."""

DOMAIN = "com.microsoft"
BLOCKED_DOMAIN = "com.microsoft.nchwc"
