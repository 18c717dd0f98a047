"""Onnxite beside ONNX Runtime and OpenVINO, on real models."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
