"""The start of a trace, a graph's inputs, and the step from a finished trace to a `Graph`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from onnxite.dtypes import DType
from onnxite.graph import nodes
from onnxite.graph.elementwise import operate
from onnxite.graph.graph import Graph
from onnxite.graph.guesses import revise_guesses
from onnxite.graph.primitives import rounded
from onnxite.graph.tensor import ARITHMETIC, Tensor
from onnxite.graph.tracer import TRACER, Tracer, current
from onnxite.runtime.signature import Signature, TensorInfo
from onnxite.symbolic import LIKELY_SIZE, Dim, Var, show, symbol


@contextmanager
def tracing() -> Iterator[Tracer]:
    outer_tracer, outer_arithmetic = TRACER.set(Tracer()), ARITHMETIC.set(operate)
    try:
        yield current()
    finally:
        TRACER.reset(outer_tracer)
        ARITHMETIC.reset(outer_arithmetic)


def describe(name: str, tensor: Tensor) -> TensorInfo:
    shape = tuple(dim if isinstance(dim, int) else show(dim) for dim in tensor.shape)
    return TensorInfo(name, tensor.dtype.name, shape)


class Boundary:
    """Collects the inputs of the graph being traced. Dimensions with one name are one symbol."""

    def __init__(self) -> None:
        self.inputs: dict[str, Tensor] = {}
        self._symbols: dict[str, Var] = {}

    def input(self, name: str, dtype: DType, shape: Sequence[int | str | None]) -> Tensor:
        dims: list[Dim] = []
        for position, dim in enumerate(shape):
            if isinstance(dim, int):
                dims.append(dim)
                continue
            label = dim or f"{name}.{position}"
            is_batch = position == 0 and len(shape) > 1
            dims.append(
                self._symbols.setdefault(label, symbol(label, 1 if is_batch else LIKELY_SIZE))
            )
        self.inputs[name] = Tensor(dtype, dims, name)
        return self.inputs[name]

    def finish(
        self, outputs: Sequence[tuple[str, Tensor]], metadata: Mapping[str, str] | None = None
    ) -> Graph:
        tracer = current()
        signature = Signature(
            tuple(describe(name, tensor) for name, tensor in self.inputs.items()),
            tuple(describe(name, tensor) for name, tensor in outputs),
            dict(metadata or {}),
        )
        results = tuple(rounded(tensor) for _, tensor in outputs)
        body = nodes.Region(tuple(tracer.blocks[0].nodes), results)
        revise_guesses([*self.inputs.values()], body)
        inputs, strings = tuple(self.inputs.values()), tuple(tracer.strings)
        return Graph(inputs, body, signature, strings, may_round=tracer.may_round)
