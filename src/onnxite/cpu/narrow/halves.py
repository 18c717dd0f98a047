"""Products of bfloat16 operands; or, with no instruction for those, of bfloat16 weights."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from onnxite.cpu.attention.nodes import Attention
from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Microkernel
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.cpu.products.packing import arranged
from onnxite.dtypes import Array, bfloat16
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.deferred import mapped
from onnxite.graph.primitives import define
from onnxite.graph.tensor import stored
from onnxite.symbolic import Const, convert, extent_of


def _storing_halves(node: nodes.Node, output: Tensor) -> nodes.Node | None:
    match node:
        case nodes.Compute():
            return replace(node, outputs=(output,), body=convert(node.body, bfloat16))
        case PackedProduct():
            return replace(node, outputs=(output,), epilogue=convert(node.epilogue, bfloat16))
        case Attention():
            values = _storing_halves(node.values, output)
            assert isinstance(values, PackedProduct)
            return replace(node, outputs=(output,), values=values)
    return None


def _halves(weights: Array) -> Array:
    return weights.astype(np.float32, copy=False).astype(bfloat16.numpy)


def _in_pairs(weights: Array) -> Array:
    bits = _halves(weights).view(np.uint16).astype(np.int32)
    return np.asarray(bits[..., ::2, :] | bits[..., 1::2, :] << 16)


class Halver:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._cpu, self.layouts = cpu, dict(graph.layouts)
        self._weights: dict[tuple[Tensor, bool], tuple[Microkernel, tuple[Tensor, ...]]] = {}
        self._sources: dict[Tensor, Tensor] = {}  # of the rounded copies

    def narrowed(self, node: PackedProduct, before: list[nodes.Node]) -> PackedProduct:
        """The nodes `before` it may gain one that rounds its left operand."""
        kernel, run, read = self._cpu.microkernels.get("bfloat16"), extent_of(node.run), node.left
        if kernel is None or not isinstance(run, Const) or run.value % kernel.depth:
            return self._with_weights_alone(node)
        assert isinstance(read, Read)
        kernel, operands = self._packed(node.operands[0], kernel)
        left = self._rounded(read.tensor, node, before)[read.args]
        steps = node.steps // kernel.step
        return replace(node, microkernel=kernel, operands=operands, left=left, steps=steps)

    def _with_weights_alone(self, node: PackedProduct) -> PackedProduct:
        """Widening them costs a little, which only weights that come from far away repay."""
        (weights,), costs = node.operands, self._cpu.costs
        is_far = weights.likely_size * weights.dtype.itemsize > costs.products.cached_weights
        if weights.dtype.is_half or node.stays_cached or not is_far:
            return node
        kernel, operands = self._packed(weights, replace(node.microkernel, right=bfloat16))
        return replace(node, microkernel=kernel, operands=operands)

    def _packed(self, x: Tensor, kernel: Microkernel) -> tuple[Microkernel, tuple[Tensor, ...]]:
        assert x.constant is not None
        if (key := (x, kernel.depth > 1)) not in self._weights:
            run, panel = x.constant.shape[-2:]
            if kernel.depth == 1:
                halves = mapped(x.constant, 1, [panel], bfloat16.numpy, _halves)
                self._weights[key] = kernel, (stored(halves),)
            else:
                words = mapped(x.constant, 2, (run // 2, panel), np.int32, _in_pairs)
                self._weights[key] = arranged(kernel, words, 1, self._cpu)
        return self._weights[key]

    def _rounded(self, x: Tensor, user: nodes.Node, before: list[nodes.Node]) -> Tensor:
        for node in reversed(before):
            if node.outputs and self._sources.get(node.outputs[0]) is x:
                return node.outputs[0]
            if x in node.outputs:
                break
        copy = define(x.shape, lambda *at: convert(x[at], bfloat16))
        before.append(replace(copy, origins=user.origins))
        self._sources[copy.output] = x
        if x in self.layouts:
            self.layouts[copy.output] = self.layouts[x]
        return copy.output

    def without_copies(self, region: nodes.Region, readers: Counter[Tensor]) -> nodes.Region:
        """A tensor that is only read to be rounded is rounded where it is made."""
        made = (x for node in region.nodes for x in node.outputs if x in self._sources)
        copies = {self._sources[x]: x for x in made if readers[self._sources[x]] == 1}
        body, done = [], set()
        for node in region.nodes:
            copy = copies.get(node.outputs[0]) if node.outputs else None
            if copy is not None and (direct := _storing_halves(node, copy)):
                body.append(direct)
                done.add(copy)
            elif done.isdisjoint(node.outputs):
                body.append(node)
        return nodes.Region(tuple(body), region.results)
