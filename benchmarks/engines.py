"""How each engine loads and runs a model. An engine is imported only in its own process."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from benchmarks.borrowed import open_session

Run = Callable[[dict[str, NDArray[Any]]], list[NDArray[Any]]]

OURS = "onnxite"
_ISA_LIMIT = "ONEDNN_MAX_CPU_ISA"  # OpenVINO reads it, and each engine's process inherits it


def hold_to_avx2() -> list[str]:
    """Gives the engines that can be held to it."""
    os.environ[_ISA_LIMIT] = "AVX2"
    return [OURS, "openvino"]


def is_held_to_avx2() -> bool:
    return os.environ.get(_ISA_LIMIT) == "AVX2"


@dataclass(frozen=True)
class Engine:
    title: str
    load: Callable[..., Run]  # (module, path, threads, **options)


def _load_onnxite(onnxite: ModuleType, path: str, threads: int, **options: Any) -> Run:
    target = "x86-64-v3" if is_held_to_avx2() else "host"
    model = onnxite.compile(path, threads=threads, target=target, cache=False, **options)
    return lambda feeds: list(model.run(feeds).values())


def _load_onnxruntime(onnxruntime: ModuleType, path: str, threads: int) -> Run:
    session = open_session(onnxruntime, path, threads)
    return lambda feeds: session.run(None, feeds)


def _load_openvino(openvino: ModuleType, path: str, threads: int, exact: bool = True) -> Run:
    """Unless `exact`, it chooses its own precision: bfloat16, on a CPU that has it."""
    config = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"} if exact else {}
    config |= {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Latency mode otherwise uses fewer threads than asked for when CPUs share a core.
        "ENABLE_HYPER_THREADING": True,
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True, share_outputs=True).values())


# Keyed by the name of the module to import.
ENGINES = {
    OURS: Engine("Onnxite", _load_onnxite),
    "onnxruntime": Engine("ONNX Runtime", _load_onnxruntime),
    "openvino": Engine("OpenVINO", _load_openvino),
}
