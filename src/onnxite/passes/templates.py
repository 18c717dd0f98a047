"""Formulas over stand-ins for their tensors, so that a repeated layer is analysed once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxite.graph import Read, Tensor, nodes
from onnxite.graph.primitives import TRACKED_SIZE
from onnxite.graph.tensor import read
from onnxite.symbolic import Expr


def _redirected(node: Expr, targets: Mapping[Tensor, Tensor], done: dict[Expr, Expr]) -> Expr:
    """A `rewriter` would redirect a read again where an operation folds to it."""
    if (result := done.get(node)) is None:
        args = [_redirected(arg, targets, done) if arg.reads else arg for arg in node.args]
        result = read(targets[node.tensor], args) if isinstance(node, Read) else node.rebuild(args)
        done[node] = result
    return result


def _reading(body: Expr, old: tuple[Tensor, ...], new: tuple[Tensor, ...]) -> Expr:
    return _redirected(body, dict(zip(old, new, strict=True)), {}) if old else body


@dataclass(frozen=True, eq=False)
class Template:
    node: nodes.Compute  # of its output, only the type counts
    tensors: tuple[Tensor, ...]  # all that it reads

    def body_over(self, tensors: tuple[Tensor, ...]) -> Expr:
        """Its formula with these in place of its own. Reads of constants may fold only now."""
        return _reading(self.node.body, self.tensors, tensors)


def _stands_for_itself(x: Tensor) -> bool:
    """Its values may be indices, and then decide what a formula is."""
    is_table = x.constant is not None and not x.dtype.is_float and x.likely_size <= TRACKED_SIZE
    return is_table or x.known is not None


class Templates:
    def __init__(self) -> None:
        self.derived: set[Tensor] = set()  # tensors that will be constants, and their stand-ins
        self._stand_ins: dict[Hashable, Tensor] = {}
        self._templates: dict[Hashable, Template] = {}
        self._of_nodes: dict[nodes.Compute, Template] = {}

    def stand_in(self, x: Tensor) -> Tensor:
        """A new one."""
        if _stands_for_itself(x):
            return x
        like = Tensor(x.dtype, x.shape)
        if x.constant is not None:
            like.constant = np.broadcast_to(np.nan, x.constant.shape)  # no read of a NaN folds
        if x in self.derived:
            self.derived.add(like)
        return like

    def _numbered(self, number: int, x: Tensor) -> Tensor:
        if _stands_for_itself(x):
            return x
        key = number, x.dtype, x.shape, x.constant is None, x in self.derived
        if (like := self._stand_ins.get(key)) is None:
            like = self._stand_ins[key] = self.stand_in(x)
        return like

    def of(self, node: nodes.Compute) -> Template:
        """The one for all nodes that are alike. Its tensors stand for the node's `inputs`."""
        if (template := self._of_nodes.get(node)) is None:
            inputs = tuple(node.inputs())
            tensors = tuple(map(self._numbered, range(len(inputs)), inputs))
            key = node.axes, node.output.shape, tensors, _reading(node.body, inputs, tensors)
            if (template := self._templates.get(key)) is None:
                template = self._templates[key] = Template(replace(node, body=key[-1]), tensors)
            self._of_nodes[node] = template
        return template
