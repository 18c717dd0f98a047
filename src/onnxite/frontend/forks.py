"""Tracing nodes once for each rank that a tensor may have, until the paths can rejoin."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial

from onnxite import symbolic as sym
from onnxite.frontend.limits import MAX_OPEN_FORKS, MAX_OPEN_LENGTH
from onnxite.frontend.structure import Node
from onnxite.graph import Tensor, compute, require
from onnxite.graph.control import Arm, decided
from onnxite.ops.control.branching import merge, switch
from onnxite.ops.control.containers import Unranked, Value
from onnxite.ops.support.operands import UnknownLengthError

Scope = ChainMap[str, Value | None]  # None for an input that a function's caller omits
Apply = Callable[[Node, Scope], None]
IsLive = Callable[[str], bool]

_ANY_RANK = frozenset(("Identity", "Optional", "OptionalGetElement", "OptionalHasElement"))
_ANY_RANK |= {"SequenceConstruct", "SequenceInsert"}

_open_forks = ContextVar("open_forks", default=0)  # around the node being traced


class Path:
    """Takes a graph's nodes in order. Those that depend on an open fork go to each of its arms."""

    def __init__(self, scope: Scope, apply: Apply) -> None:
        self.scope, self._apply = scope, apply
        self.fork: Fork | None = None

    def _unranked_operand(self, node: Node) -> str | None:
        if not node.domain and node.op in _ANY_RANK:
            return None
        return next((n for n in node.uses if isinstance(self.scope.get(n), Unranked)), None)

    def feed(self, node: Node, is_live: IsLive) -> None:
        """`is_live` tells whether a value is used after this node."""
        if self.fork is None or not self.fork.reaches(node):
            name = self._unranked_operand(node)
            if name is None:
                self._apply(node, self.scope)
                return
            self.fork = self.fork or Fork(name, self.scope, self._apply)
        self.fork.feed(node, is_live)
        depth = _open_forks.get()
        is_deep = depth >= MAX_OPEN_FORKS and (
            depth >= 2 * MAX_OPEN_FORKS or not self.fork.holds_known_values()
        )
        if is_deep or self.fork.is_settled():
            self.close()

    def close(self) -> None:
        if self.fork is not None:
            self.scope.update(self.fork.close())
            self.fork = None


class Fork:
    def __init__(self, name: str, scope: Scope, apply: Apply) -> None:
        value = scope[name]
        assert isinstance(value, Unranked)
        self._name, self._live = name, {name: None}  # the values that differ between the arms
        tests = {rank: sym.equal(value.rank, rank) for rank in sorted(value.shapes)}
        possible = [rank for rank in tests if decided(tests[rank]) is sym.TRUE] or list(tests)
        self._arms: list[tuple[Arm[Value], Path]] = []
        for rank in possible:
            path = Path(scope.new_child(), apply)
            arm = Arm[Value](tests[rank]).then(partial(_ranked, value, rank))
            path.scope.update(zip([name], arm.results, strict=False))
            self._arms.append((arm, path))

    def _each(self, action: Callable[[Path], Sequence[Value] | None]) -> None:
        def continued(arm: Arm[Value], path: Path) -> tuple[Arm[Value], Path]:
            return arm.then(lambda: action(path) or ()), path

        self._arms = [continued(*pair) for pair in self._arms]

    @property
    def _typed(self) -> list[Path]:
        return [path for arm, path in self._arms if arm.error is None]

    def reaches(self, node: Node) -> bool:
        return not self._live.keys().isdisjoint(node.uses)

    def feed(self, node: Node, is_live: IsLive) -> None:
        token = _open_forks.set(_open_forks.get() + 1)
        try:
            self._each(lambda path: path.feed(node, is_live))
        finally:
            _open_forks.reset(token)
        self._live |= dict.fromkeys(filter(None, node.outputs))
        for name in (*node.uses, *node.outputs):
            if not is_live(name):
                self._live.pop(name, None)

    def _tensors(self, name: str) -> list[Tensor]:
        return [x for path in self._typed if isinstance(x := path.scope.get(name), Tensor)]

    def holds_known_values(self) -> bool:
        """Whether rejoining now would leave to run time what is known, such as a shape."""
        tensors = (x for name in self._live for x in self._tensors(name))
        return any(x.constant is not None or x.known is not None for x in tensors)

    def is_settled(self) -> bool:
        """Whether nothing is lost by rejoining now."""
        if any(path.fork for path in self._typed):
            return False
        ranks_agree = all(len({x.rank for x in self._tensors(name)}) <= 1 for name in self._live)
        return len(self._typed) <= 1 or (ranks_agree and not self.holds_known_values())

    def close(self) -> dict[str, Value]:
        self._each(Path.close)
        names = [name for name in self._live if name != self._name or len(self._typed) == 1]
        self._each(lambda path: [x for name in names if (x := path.scope[name]) is not None])
        first, *others = (arm for arm, _ in self._arms)
        return dict(zip(names, _chain(first, others), strict=True))


def _ranked(value: Unranked, rank: int) -> list[Value]:
    return [value.ranked(rank)]


def _chain(first: Arm[Value], others: Sequence[Arm[Value]]) -> list[Value]:
    """The results of the one arm whose condition holds."""
    if not others:
        return first.inline()
    return merge(first, Arm[Value](~first.condition).then(partial(_chain, others[0], others[1:])))


def with_known_lengths(
    operate: Callable[[Sequence[Value | None]], Sequence[Value]], inputs: Sequence[Value | None]
) -> Sequence[Value]:
    """`operate(inputs)`, in a branch for each length of any last axis that it must know."""
    try:
        return operate(inputs)
    except UnknownLengthError as error:
        operand = error.operand
        if operand is None or not any(x is operand for x in inputs):
            raise
    # Pad takes two values for each axis.
    most = max(MAX_OPEN_LENGTH, *[2 * x.rank for x in inputs if isinstance(x, Tensor)])
    length = sym.as_index(operand.shape[-1])
    require(length <= most, f"an operand of undeclared length has more than {most} values", operand)

    def of_length(count: int) -> Sequence[Value]:
        def fixed(x: Value | None) -> Value | None:
            if isinstance(x, Tensor) and x.shape == operand.shape:
                return compute([*x.shape[:-1], count], lambda *at: x[at])
            return x

        return with_known_lengths(operate, list(map(fixed, inputs)))

    return switch(length, range(most + 1), of_length)
