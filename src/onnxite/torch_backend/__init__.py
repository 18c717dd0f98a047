"""`torch.compile(module, backend="onnxite")`, which finds this through an entry point.

PyTorch passes a graph's weights as arguments. They are compiled in, so each call looks whether they
are still the same.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from onnxite import api
from onnxite.errors import InputError
from onnxite.pytorch.tensors import refuse_gradients, to_tensor
from onnxite.torch_backend import weights
from onnxite.torch_backend.layouts import Layouts

_KEPT = 64  # forms of one graph, which may serve every layer of a model


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """A graph of its fed arguments alone. It also gives the new values of those that it writes."""

    def __init__(self, graph: _Graph, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.inner, self._graph = graph.module, graph
        self._numbers = {i: arguments[i] for i in graph.numbers}
        for i in graph.weights:
            self.register_buffer(f"weight{i}", arguments[i].detach())

    def forward(self, *fed: Any) -> Any:
        graph = self._graph
        values: dict[int, Any] = dict(zip(graph.fed, fed, strict=True))
        copies = {i: x.clone() for i, x in values.items() if isinstance(x, torch.Tensor)}
        versions = {i: x._version for i, x in copies.items()}
        values |= copies | self._numbers | {i: getattr(self, f"weight{i}") for i in graph.weights}
        values |= {i: values[owner].shape[axis] for i, (owner, axis) in graph.sizes.items()}
        results = self.inner(*(values[i] for i in sorted(values)))
        return [*results], {i: x for i, x in copies.items() if x._version != versions[i]}


class _Form:
    """The graph, compiled for some weights and numbers."""

    def __init__(self, graph: _Graph, arguments: Sequence[Any]) -> None:
        own = [arguments[i] for i in graph.weights]
        self.marks, self.samples = weights.marks(own), weights.Samples(own)
        self.numbers, self._fed = [arguments[i] for i in graph.numbers], graph.fed
        with torch.inference_mode(False):  # in which no tensor would count its writes
            self._model = api.compile(
                _Bound(graph, arguments),
                example=tuple(arguments[i] for i in graph.fed),
                dynamic=(tuple(graph.dynamic),) if any(graph.dynamic) else None,
                **{"threads": torch.get_num_threads(), **graph.options},
            )

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        results, written = self._model(*(arguments[i] for i in self._fed))
        for i, value in written.items():
            arguments[i].copy_(value)
        return [*map(to_tensor, results)]  # with no tensor to go by, a model gives arrays


class _Graph:
    """Its arguments, by position, are weights, what is fed, sizes of that, and fixed numbers."""

    def __init__(self, module: Any, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.module, self.options = module, options
        nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
        traced = [node.meta.get("example_value") for node in nodes]
        tensors = [i for i, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        self.weights = [i for i in tensors if weights.is_weight(examples[i], nodes[i])]
        axes = {
            (i, axis): str(size)
            for i in tensors
            for axis, size in enumerate(getattr(traced[i], "shape", ()))
            if isinstance(size, torch.SymInt) and i not in self.weights
        }
        auto, owners = torch.export.Dim.AUTO, {name: place for place, name in axes.items()}
        symbols = {i: str(x) for i, x in enumerate(traced) if isinstance(x, torch.SymInt)}
        self.sizes = {i: owners[name] for i, name in symbols.items() if name in owners}
        self.fed = sorted({*tensors, *symbols} - {*self.weights, *self.sizes})
        self.dynamic = [
            auto if i in symbols else {axis: auto for j, axis in axes if j == i} or None
            for i in self.fed
        ]
        self.numbers = sorted({*range(len(nodes))} - {*tensors, *symbols})
        given = [
            getattr(x, "meta", {}).get("example_value") for x in module.graph.output_node().args[0]
        ]
        self._layouts, self._forms = Layouts(traced, given), list[_Form]()

    def run(self, *arguments: Any) -> list[Any]:
        refuse_gradients(arguments)
        return self._layouts.applied(arguments, self._results(arguments))

    def _results(self, arguments: Sequence[Any]) -> list[Any]:
        marks = weights.marks([arguments[i] for i in self.weights])
        numbers = [arguments[i] for i in self.numbers]
        for form in self._forms:
            if form.marks == marks and form.numbers == numbers and form.samples.are_same():
                with suppress(InputError):  # its export may take fewer sizes than the graph does
                    return form.run(arguments)
        addresses = [address for address, _ in marks]
        current = (x for x in self._forms if x.marks == marks and x.samples.are_same())
        others = (x for x in self._forms if [address for address, _ in x.marks] != addresses)
        form = _Form(self, arguments)
        results = form.run(arguments)
        self._forms = [form, *current, *others][:_KEPT]
        return results


def backend(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are those of `onnxite.compile`. The graph is compiled when it is first called."""
    return _Graph(graph, examples, options or {}).run
