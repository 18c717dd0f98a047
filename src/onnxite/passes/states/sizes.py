"""What a model says of its states' sizes, beyond their declared shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxite.graph import Graph, Tensor, nodes
from onnxite.symbolic import Const, Dim, Shape, Var, as_dim, as_index, is_op, stride


class Sizes:
    def __init__(self, graph: Graph, fed: Mapping[str, Tensor], pasts: Sequence[Tensor]) -> None:
        """`fed` are the inputs that are no states, by name."""
        self._named = {n: (name, d) for name, x in fed.items() for d, n in enumerate(x.shape)}
        self._batches = {x.shape[0]: (name, 0) for name, x in fed.items() if x.rank}
        ifs = (node for node in graph.body.walk() if isinstance(node, nodes.If))
        self._branches = {x: node for node in ifs for x in node.outputs}
        own = {n for x in pasts for n in x.shape if n not in self._named}
        # A size that only states name, and that every run requires to equal a known one.
        self._required: dict[Var, Dim] = {}
        for node in graph.body.nodes:
            if isinstance(node, nodes.Check) and is_op(node.condition, "eq"):
                for a, b in (node.condition.args, node.condition.args[::-1]):
                    if (
                        isinstance(a, Var)
                        and a in own
                        and (isinstance(b, Const) or b in self._named)
                    ):
                        self._required.setdefault(a, as_dim(b))

    def settled(self, x: Tensor) -> Shape:
        return tuple(self._required.get(n, n) if isinstance(n, Var) else n for n in x.shape)

    def bindings(self) -> list[nodes.Bind]:
        """Of the symbols that `settled` takes away."""
        return [nodes.Bind(symbol=v, value=as_index(n)) for v, n in self._required.items()]

    def start(
        self, past: Tensor, present: Tensor, grows: int | None
    ) -> tuple[int | tuple[str, int], ...]:
        """A size that no other input names is 0, unless it comes out fixed, or as their batch's."""

        def size(axis: int, dim: Dim) -> int | tuple[str, int]:
            if not isinstance(dim, Var) or axis == grows:
                return dim if isinstance(dim, int) else 0
            outcomes = self._outcomes(present, axis)
            if any(n is not dim and stride(as_index(n), dim) == 1 for n in outcomes):
                return self._named.get(dim, 0)  # it grows, if not in place
            later = (n if isinstance(n, int) else self._batches.get(n) for n in outcomes)
            return self._named.get(dim) or next(filter(None, later), 0)

        return tuple(size(axis, dim) for axis, dim in enumerate(self.settled(past)))

    def _outcomes(self, x: Tensor, axis: int) -> list[Dim]:
        node = self._branches.get(x)
        arms = [region.results[node.outputs.index(x)] for region in node.regions] if node else []
        return [x.shape[axis], *[size for arm in arms for size in self._outcomes(arm, axis)]]
