"""Options of sessions and runs. Those that tune ONNX Runtime's own workings are only kept."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from onnxite.ort import errors
from onnxite.runtime.executable import Control


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Entries(dict[str, str]):
    def __missing__(self, key: str) -> str:
        raise RuntimeError(f"no configuration entry has the key {key!r}")


class SessionOptions:
    def __init__(self) -> None:
        self.intra_op_num_threads = self.inter_op_num_threads = 0
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        self.execution_order = ExecutionOrder.DEFAULT
        self.enable_cpu_mem_arena = self.enable_mem_pattern = self.enable_mem_reuse = True
        self.enable_profiling = self.use_deterministic_compute = False
        self.use_per_session_threads = True
        self.log_severity_level, self.log_verbosity_level = -1, 0
        self.logid = self.optimized_model_filepath = ""
        self.profile_file_prefix = "onnxruntime_profile_"
        self._entries = _Entries()
        self._dimensions: dict[str, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entries": dict(self._entries)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SessionOptions.__init__(self)  # an option that the pickle lacks keeps its default
        vars(self).update(state, _entries=_Entries(state["_entries"]))

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._dimensions[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._dimensions[denotation] = int(size)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entries[key]

    def register_custom_ops_library(self, path: str, /) -> None:
        """The library is not loaded: a model that needs its operators is refused, naming them."""

    def add_initializer(self, *args: Any) -> None:
        """Refused, since to pass over it would change the answers."""
        raise errors.NotImplemented(
            "weights cannot be replaced through the options: edit the model"
        )

    add_external_initializers = add_initializer


class RunOptions:
    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._entries, self._control = _Entries(), Control()

    @property
    def terminate(self) -> bool:
        """Once set, from any thread, runs with these options fail: at a loop's next trip."""
        return self._control.stopped

    @terminate.setter
    def terminate(self, stop: bool) -> None:
        if stop:
            self._control.stop()
        elif self._control.stopped:
            self._control = Control()

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entries[key]
