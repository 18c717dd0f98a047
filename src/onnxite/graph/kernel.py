"""Operators that the other primitives cannot say, written with the loop builder."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxite.dtypes import DType
from onnxite.graph import nodes
from onnxite.graph.tensor import Tensor
from onnxite.graph.tracer import current
from onnxite.loops import Buffer, Builder, parameter
from onnxite.symbolic import Dim, Expr, Scalar, Var, as_index, ravel


class Writable:
    """An output of a kernel: `out[i, j] = value` stores, and `out[i, j]` reads it back."""

    def __init__(self, builder: Builder, tensor: Tensor) -> None:
        self._builder, self.shape, self.dtype = builder, tensor.shape, tensor.dtype
        self.buffer = Buffer(parameter("out"), tensor.dtype, as_index(tensor.size))

    def _position(self, at: Dim | Sequence[Dim]) -> Expr:
        return ravel(at if isinstance(at, (tuple, list)) else (at,), self.shape)

    def __getitem__(self, at: Dim | Sequence[Dim]) -> Expr:
        return self.buffer[self._position(at)]

    def __setitem__(self, at: Dim | Sequence[Dim], value: Scalar) -> None:
        self._builder.store(self.buffer, self._position(at), value)


def kernel(
    write: Callable[..., None],
    outputs: Sequence[Tensor | tuple[DType, Sequence[Dim]]],
    *,
    tasks: Dim = 1,
    work: Dim = 1,
) -> list[Tensor]:
    """The outputs that `write(builder, task, *outputs)` fills, for each task below `tasks`.

    Tasks may run at once, so no two may touch one element; `work` is a rough count of the
    operations in one. An output given as a tensor starts as a copy of it, and must precede those
    given as (dtype, shape), which start undefined. Scratch memory is an output that is not used.
    A kernel cannot fail: `require` what it needs before it.
    """
    copies = tuple(x for x in outputs if isinstance(x, Tensor))
    assert tuple(outputs[: len(copies)]) == copies, "outputs that start as copies come first"
    results = [Tensor(x.dtype, x.shape) if isinstance(x, Tensor) else Tensor(*x) for x in outputs]
    builder, task, tracer = Builder(), Var("task", extent=as_index(tasks)), current()
    handles = [Writable(builder, result) for result in results]
    write(builder, task, *handles)
    tracer.add(
        nodes.Kernel(
            outputs=tuple(results),
            operands=copies,
            buffers=tuple(handle.buffer for handle in handles),
            task=task,
            work=as_index(work),
            body=tuple(builder.body),
            origins=tracer.origins,
        )
    )
    return results
