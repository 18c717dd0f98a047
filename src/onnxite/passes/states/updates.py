"""The loops that write only what is new of a state. `Update.storing` then says where that lies."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields, replace

from onnxite.graph import Tensor, nodes
from onnxite.loops import Buffer, Builder
from onnxite.passes.states.rows import Rows
from onnxite.symbolic import Dim, Expr, Var, as_index, product, substituter, unravel


class _Loops:
    """A task for each `outer` position. The last of the further axes runs in vectors."""

    def __init__(self, outer: Sequence[Dim]) -> None:
        self.b, self._task = Builder(), Var("task", extent=as_index(product(outer)))
        self.at = [self.b.let(index) for index in unravel(self._task, outer)]
        self._open = ExitStack()

    def enter(self, extents: Sequence[Dim]) -> None:
        for position, extent in enumerate(extents, 1):
            loop = self.b.each if position == len(extents) else self.b.loop
            self.at.append(self._open.enter_context(loop(extent)))

    def storing(self, value: Expr, at: Sequence[Expr], work: Dim, state: int) -> nodes.Update:
        with self._open:
            self.b.store(Buffer(as_index(0), value.dtype), 0, value)
        body, work = tuple(self.b.body), as_index(work)
        return nodes.Update(
            buffers=(), task=self._task, work=work, body=body, overwrites=tuple(at), state=state
        )


def copying(part: Tensor, starts: Sequence[Dim], state: int) -> nodes.Update:
    loops = _Loops(part.shape[:-1])
    loops.enter(part.shape[-1:])
    at = [index + start for index, start in zip(loops.at, starts, strict=True)]
    return loops.storing(part[loops.at], at, product(part.shape[-1:]), state)


def computing(node: nodes.Compute, rows: Rows, state: int) -> nodes.Update:
    shape, axis = node.output.shape, rows.axis
    loops = _Loops(shape[:axis])
    outer = zip(node.axes, loops.at, strict=False)
    here = substituter({v: index for v, index in outer if isinstance(v, Var)})
    first, count = (loops.b.let(here(x)) for x in (rows.first, rows.length))
    loops.enter([count, *shape[axis + 1 :]])
    at, row = list(loops.at), first + loops.at[axis]
    at[axis] = row % shape[axis] if rows.wraps else row
    value = replace(node, body=rows.value).element(at)
    return loops.storing(value, at, product(shape[axis + 1 :]), state)


def scattering(node: nodes.Handwritten, state: int) -> nodes.Update:
    return nodes.Update(**{x.name: getattr(node, x.name) for x in fields(node)}, state=state)
