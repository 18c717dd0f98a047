"""Operators that the other primitives cannot say, written with the loop builder."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxite.dtypes import DType
from onnxite.graph import nodes
from onnxite.graph.primitives import widened_if_half
from onnxite.graph.tensor import Tensor, as_declared
from onnxite.graph.tracer import current
from onnxite.loops import Buffer, Builder, parameter
from onnxite.symbolic import Dim, Expr, Scalar, Var, as_index, cast, ravel


class Writable:
    """An output of a kernel: `out[i, j] = value` stores, and `out[i, j]` reads it back."""

    def __init__(self, builder: Builder, dtype: DType, shape: Sequence[Dim]) -> None:
        self.tensor = Tensor(dtype.wide if dtype.is_half else dtype, shape)
        self._builder, self.shape, self.dtype = builder, self.tensor.shape, dtype
        self.buffer = Buffer(parameter("out"), self.tensor.dtype, as_index(self.tensor.size))
        self.accesses: list[tuple[Expr, ...]] = []  # the elements that are stored or read back

    def _position(self, at: Dim | Sequence[Dim]) -> Expr:
        self.accesses.append(tuple(map(as_index, at if isinstance(at, (tuple, list)) else (at,))))
        return ravel(self.accesses[-1], self.shape)

    def __getitem__(self, at: Dim | Sequence[Dim]) -> Expr:
        return cast(self.buffer[self._position(at)], self.dtype)

    def __setitem__(self, at: Dim | Sequence[Dim], value: Scalar) -> None:
        held = cast(value, self.buffer.dtype) if self.dtype.is_half else value
        self._builder.store(self.buffer, self._position(at), held)


def handwritten(
    write: Callable[..., None],
    outputs: Sequence[Tensor | tuple[DType, Sequence[Dim]]],
    *,
    tasks: Dim = 1,
    work: Dim = 1,
    only_overwrites: bool = False,
) -> list[Tensor]:
    """The outputs that `write(builder, task, *outputs)` fills, for each task below `tasks`.

    Tasks may run at once, so no two may touch one element; `work` is a rough count of the
    operations in one. An output given as a tensor starts as a copy of it, and must precede those
    given as (dtype, shape), which start undefined. Scratch memory is an output that is not used.
    A kernel cannot fail: `require` what it needs before it. One that `only_overwrites` has one
    output, and one store to it, at indices that it has `let`.
    """
    copies = tuple(x for x in outputs if isinstance(x, Tensor))
    assert tuple(outputs[: len(copies)]) == copies, "outputs that start as copies come first"
    types = [(x.dtype, x.shape) if isinstance(x, Tensor) else x for x in outputs]
    builder, task, tracer = Builder(), Var("task", extent=as_index(tasks)), current()
    handles = [Writable(builder, dtype, shape) for dtype, shape in types]
    write(builder, task, *handles)
    tracer.add(
        nodes.Handwritten(
            outputs=tuple(handle.tensor for handle in handles),
            operands=tuple(map(widened_if_half, copies)),
            buffers=tuple(handle.buffer for handle in handles),
            task=task,
            work=as_index(work),
            body=tuple(builder.body),
            overwrites=handles[0].accesses[0] if only_overwrites else (),
            origins=tracer.origins,
        )
    )
    return [as_declared(handle.tensor, handle.dtype) for handle in handles]
