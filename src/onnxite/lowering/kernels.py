"""Kernels as functions. Each is emitted once, however many nodes it serves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxite.cpu.chains.schedule import chain
from onnxite.cpu.maps.handwritten import handwritten
from onnxite.cpu.maps.nests import normalize
from onnxite.cpu.maps.pointwise import pointwise
from onnxite.cpu.maps.transposing import transposing
from onnxite.cpu.native.pool import MAX_THREADS
from onnxite.cpu.products.formula import Product
from onnxite.cpu.products.schedule import products
from onnxite.cpu.products.tiles import Tile, Unpacking, tile_function
from onnxite.cpu.schedule import THREADS, Schedule
from onnxite.cpu.winograd.schedule import winograd
from onnxite.dtypes import int64
from onnxite.graph import Tensor, nodes
from onnxite.graph.primitives import axes_of
from onnxite.graph.tensor import stored
from onnxite.loops import Builder, Function, Load, address_of, parameter
from onnxite.loops.ir import MOST_STACK, Allocate, Stmt, free_variables, stack_bytes
from onnxite.lowering.memory import Views
from onnxite.lowering.operands import Operands, Parameters
from onnxite.lowering.records import call_runtime, field
from onnxite.runtime.abi import Context, Status, Table
from onnxite.symbolic import TRUE, Dim, Expr, Var, as_index, equal, estimate, extent_of, minimum
from onnxite.target import Target

_WORTH_SHARING = 12_000  # cycles; less is over before another core has caught up


class Launch(NamedTuple):
    """`function(context, number, *addresses of tensors, *symbols)` gives a status."""

    function: str
    note: str
    symbols: tuple[Var, ...]
    can_fail: bool
    flops: Dim
    tensors: tuple[Tensor, ...] = ()


def _off_stack(b: Builder, body: Sequence[Stmt], room: Expr) -> Expr:
    """Copy the statements, with what they allocate laid out from `room` on. Gives its end."""
    for stmt in body:
        if isinstance(stmt, Allocate):
            b.define(stmt.address, room)
            room += stmt.padded_size
        else:
            for block in b.reopen(stmt):
                room = _off_stack(b, block, room)
    return room


class Kernels:
    def __init__(self, views: Views, target: Target, scratch_slot: int) -> None:
        self.functions: list[Function] = []
        self._views, self._target, self._scratch_slot = views, target, scratch_slot
        self._parameters = Parameters()
        self._launches: dict[Hashable, Launch] = {}
        self._shared: set[str] = set()
        self._zeros: dict[int, Tensor] = {}

    def operands(self) -> Operands:
        return Operands(self._views, self._parameters, self._target)

    def launch(self, node: nodes.Node) -> Launch:
        operands = self.operands()
        key, schedule = self._plan(node, operands)
        key = (key, tuple(operands.buffers.values()))
        if key not in self._launches:
            self._launches[key] = self._emit(schedule(), operands)
        return self._launches[key]._replace(tensors=tuple(operands.buffers))

    def copy(self, source: Tensor, into: Tensor) -> Launch:
        operands, axes = self.operands(), axes_of(source.shape)
        key = (axes, operands.element(into, axes), operands.lower(source[axes]))
        if key not in self._launches:
            self._launches[key] = self._emit(self._map(*key), operands)
        return self._launches[key]._replace(tensors=tuple(operands.buffers))

    def _plan(
        self, node: nodes.Node, operands: Operands, threads: Dim = THREADS
    ) -> tuple[Hashable, Callable[[], Schedule]]:
        """What identifies the node's kernel, and how to schedule it if it is new."""
        target = self._target
        if isinstance(node, nodes.Chain):
            order = self._views.order
            return chain(
                node, operands, self._parameters, order, target, partial(self._plan, threads=1)
            )
        if isinstance(node, nodes.Winograd):
            direct = self._product(node, operands)
            weights, importance = map(operands.buffer, node.operands[1:])
            fast = (direct, weights, importance, node.block)
            return fast, lambda: winograd(*fast, target, self._use_tile, self._use)
        if isinstance(node, nodes.Compute):
            nest = (node.axes, operands.element(node.output, node.at), operands.lower(node.body))
            return nest, lambda: self._map(*nest)
        if isinstance(node, nodes.Contract):
            product = self._product(node, operands)
            return product, lambda: products(product, target, self._use_tile, threads)
        assert isinstance(node, nodes.Handwritten)
        schedule = handwritten(node, operands, target)
        return node, lambda: schedule

    def _map(self, axes: Sequence[Expr], target: Expr, body: Expr) -> Schedule:
        nest = normalize(axes, target, body)
        return transposing(nest, self._target) or pointwise(nest, self._target)

    def _product(self, node: nodes.Contract, operands: Operands) -> Product:
        left, guard, matrix, epilogue, *at = map(operands.lower, node.expressions)
        assert isinstance(left, Load)
        right = operands.buffer(node.operands[0])
        zeros = as_index(0)
        if guard is not TRUE or isinstance(node, nodes.Winograd):
            size = estimate(extent_of(node.run)) * left.dtype.itemsize
            row = self._zeros.setdefault(size, stored(np.zeros(size, np.uint8)))
            zeros = operands.buffer(row).address
        return Product(
            node.batch, node.rows, node.column, node.taps, node.run, left, guard, zeros, right,
            matrix, node.panel, node.total, epilogue, operands.element(node.output, at),
            node.blocks, node.operands[0].constant is not None,
        )  # fmt: skip

    def _use_tile(self, tile: Tile | Unpacking) -> str:
        return self._use(tile.name, lambda: tile_function(tile, self._target))

    def _use(self, name: str, build: Callable[[], Function]) -> str:
        """The name of a function that kernels share, which is built on first use."""
        if name not in self._shared:
            self._shared.add(name)
            self.functions.append(build())
        return name

    def _task(self, name: str, schedule: Schedule, scratch: Var) -> tuple[list[Var], Dim]:
        """Emit the function that runs some of the units.

        Gives the variables that it takes from a closure, and the bytes of scratch for a thread.
        """
        params = closure, begin, end, thread = tuple(
            map(parameter, ("closure", "begin", "end", "thread"))
        )
        b, prologue = Builder(), Builder()
        own = (
            b.let(scratch + thread * schedule.scratch, "scratch")
            if schedule.scratch != 0
            else as_index(0)
        )
        schedule.emit(b, begin, end, own)
        each = schedule.scratch
        if (allocated := stack_bytes(b.body)) > MOST_STACK:
            body, b, each = b.body, Builder(), each + allocated
            _off_stack(b, body, b.let(scratch + THREADS * schedule.scratch + thread * allocated))
        captured = [v for v in free_variables(b.body) if v not in params]
        for position, var in enumerate(captured):
            prologue.define(var, field(closure, position))
        self.functions.append(Function(name, params, prologue.body + b.body, note=schedule.note))
        return captured, each

    def _emit(self, schedule: Schedule, operands: Operands) -> Launch:
        name = f"kernel{len(self._launches)}"
        context, number, scratch = map(parameter, ("context", "number", "scratch"))
        captured, scratch_each = self._task(f"{name}_task", schedule, scratch)

        b = Builder()
        b.define(THREADS, minimum(field(context, Context.THREADS), MAX_THREADS))
        b.return_if(as_index(schedule.units) <= 0, Status.OK)
        profiled, started = field(context, Context.PROFILE) > 0, b.variable(0, "started")
        with b.when(profiled):
            b.assign(started, call_runtime(b, context, Table.CLOCK))
        if scratch_each != 0:
            size = THREADS * scratch_each
            b.define(
                scratch,
                call_runtime(b, context, Table.RESERVE, context, self._scratch_slot, size, 0),
            )
            b.return_if(equal(scratch, 0), Status.OUT_OF_MEMORY)
        closure = b.stack(int64, len(captured), "closure")
        for position, var in enumerate(captured):
            b.store(closure, position, var)
        with b.when(as_index(schedule.cycles) < _WORTH_SHARING):
            b.call(f"{name}_task", closure.address, 0, schedule.units, 0)
        with b.otherwise():
            task = address_of(f"{name}_task")
            call_runtime(b, context, Table.PARALLEL, context, task, closure.address, schedule.units)
        with b.when(profiled):
            moved = sum(x.size * x.dtype.itemsize for x in operands.buffers)
            call_runtime(b, context, Table.RECORD, context, number, started, schedule.flops, moved)

        addresses = [self._parameters.address(i) for i in range(len(operands.buffers))]
        fixed = (context, number, *addresses)
        symbols = tuple(v for v in free_variables(b.body) if v not in fixed)
        self.functions.append(Function(name, (*fixed, *symbols), b.body))
        return Launch(name, schedule.note, symbols, scratch_each != 0, schedule.flops)
