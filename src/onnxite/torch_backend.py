"""`torch.compile(module, backend="onnxite")`, which finds this through an entry point.

PyTorch passes a graph's weights as arguments. They are compiled in, so each call looks whether they
are still the same.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxite import api
from onnxite.errors import InputError
from onnxite.pytorch.tensors import refuse_gradients, to_tensor

_KEPT = 64  # forms of one graph, which may serve every layer of a model
_SAMPLES = 8  # pairs of bytes, of each weight


def _is_weight(value: Any, node: Any) -> bool:
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    is_ours = isinstance(value, torch.Tensor) and value.is_floating_point()
    return isinstance(value, torch.nn.Parameter) or (is_ours and bool(marked))


def _marks(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in weights]


class _Samples:
    """A write through `.data` counts as no version, but shows in nearly any of the bytes."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        spans = [(x.data_ptr(), x.numel() - 1, x.element_size()) for x in weights if _is_dense(x)]
        places = [
            start + size * (last * i // (_SAMPLES - 1)) + byte
            for start, last, size in spans
            for i in range(_SAMPLES)
            for byte in (0, size - 1)
        ]
        least = min(places, default=0)
        extent = max(places, default=0) - least + bool(places)
        self._memory = np.ctypeslib.as_array((ctypes.c_uint8 * extent).from_address(least or 1))
        self._offsets = np.array(places, np.int64) - least
        self._first: bytes = self._read()

    def _read(self) -> bytes:
        return bytes(self._memory.take(self._offsets))

    def are_same(self) -> bool:
        return bool(self._read() == self._first)


def _is_dense(x: torch.Tensor) -> bool:
    """Whether its elements lie among the first `numel` of its memory."""
    room = x.untyped_storage().nbytes() - int(x.storage_offset()) * x.element_size()
    return x.device.type == "cpu" and 0 < x.numel() * x.element_size() <= room


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """A graph with all of its arguments but the activations."""

    def __init__(self, graph: _Graph, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.inner, self._graph = graph.module, graph
        self._numbers = {i: arguments[i] for i in graph.numbers}
        for i in graph.weights:
            self.register_buffer(f"weight{i}", arguments[i].detach())

    def forward(self, *activations: torch.Tensor) -> Any:
        graph = self._graph
        values: dict[int, Any] = dict(zip(graph.activations, activations, strict=True))
        values |= {i: getattr(self, f"weight{i}") for i in graph.weights} | self._numbers
        values |= {i: values[owner].shape[axis] for i, (owner, axis) in graph.sizes.items()}
        return self.inner(*(values[i] for i in sorted(values)))


class _Form:
    """The graph, compiled for some weights and numbers."""

    def __init__(self, graph: _Graph, arguments: Sequence[Any]) -> None:
        self._weights = [arguments[i].detach() for i in graph.weights]  # keeps their memory
        self.marks = _marks([arguments[i] for i in graph.weights])
        self.numbers, self.samples = [arguments[i] for i in graph.numbers], _Samples(self._weights)
        example = tuple(arguments[i].detach() for i in graph.activations)
        dynamic = (tuple(graph.dynamic),) if any(graph.dynamic) else None
        options = {"threads": torch.get_num_threads(), **graph.options}
        self.model: Any = api.compile(
            _Bound(graph, arguments), example=example, dynamic=dynamic, **options
        )


class _Graph:
    """Its arguments, by position, are weights, activations, sizes of those, and other numbers."""

    def __init__(self, module: Any, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.module, self.options = module, options
        nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
        traced = [node.meta.get("example_value") for node in nodes]
        tensors = [i for i, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        self.weights = [i for i in tensors if _is_weight(examples[i], nodes[i])]
        self.activations = [i for i in tensors if i not in self.weights]
        axes = {
            (i, axis): str(size)
            for i in self.activations
            for axis, size in enumerate(getattr(traced[i], "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        auto, owners = torch.export.Dim.AUTO, {name: place for place, name in axes.items()}
        self.dynamic = [{a: auto for j, a in axes if j == i} or None for i in self.activations]
        symbols = {i: str(x) for i, x in enumerate(traced) if isinstance(x, torch.SymInt)}
        self.sizes = {i: owners[name] for i, name in symbols.items() if name in owners}
        self.numbers = sorted({*range(len(nodes))} - {*tensors, *self.sizes})
        self._forms: list[_Form] = []

    def run(self, *arguments: Any) -> Any:
        refuse_gradients(arguments)
        marks = _marks([arguments[i] for i in self.weights])
        numbers = [arguments[i] for i in self.numbers]
        activations = [arguments[i] for i in self.activations]
        for form in self._forms:
            if form.marks == marks and form.numbers == numbers and form.samples.are_same():
                try:
                    return _tensors(form.model(*activations), activations)
                except InputError:  # the export may have kept to fewer sizes than the graph takes
                    continue
        addresses = [address for address, _ in marks]
        current = (x for x in self._forms if x.marks == marks and x.samples.are_same())
        others = (x for x in self._forms if [address for address, _ in x.marks] != addresses)
        form = _Form(self, arguments)
        results = _tensors(form.model(*activations), activations)
        self._forms = [form, *current, *others][:_KEPT]
        return results


def _tensors(results: Any, activations: Sequence[Any]) -> Any:
    """With no tensor to go by, a model gives arrays."""
    return results if activations else [*map(to_tensor, results)]


def backend(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are those of `onnxite.compile`. The graph is compiled when it is first called."""
    return _Graph(graph, examples, options or {}).run
