"""How ONNX Runtime opens a model. The benchmarks load this file alone, so it imports no other."""

from types import ModuleType
from typing import Any


def open_session(onnxruntime: ModuleType, source: str | bytes, threads: int | None = None) -> Any:
    """With `threads`, it is at its fastest; without, it runs the nodes as written, on one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 1, 4
    if threads is None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        source, options, providers=["CPUExecutionProvider"], enable_fallback=0
    )
