"""The graph under construction, and the requirements that operators state about it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxite.errors import ShapeError
from onnxite.graph.limits import Allowance
from onnxite.graph.nodes import Check, Node
from onnxite.graph.tensor import Tensor, of_this_trace
from onnxite.runtime.abi import ERROR_VALUES
from onnxite.symbolic import Const, Expr, Scalar, as_expr, as_index


@dataclass
class Block:
    """The nodes of a region so far, and what they already compute."""

    nodes: list[Node] = field(default_factory=list)
    seen: dict[Hashable, Any] = field(default_factory=dict)


class Tracer:
    def __init__(self) -> None:
        self.blocks = [Block()]
        self.origin = ""  # the model's node being built, as errors name it
        self.strings: dict[str, int] = {"": 0}
        self.may_round: dict[str, bool] = {}  # as a `Graph` has it
        self.symbols = 0
        self.allowance = Allowance()
        self.joinable = 1 << 24  # bytes of constants that may yet be joined; the rest is a pass's

    @property
    def origins(self) -> tuple[str, ...]:
        return (self.origin,) if self.origin else ()

    def add(self, node: Node) -> None:
        self.blocks[-1].nodes.append(node)

    def allow_rounding(self, is_allowed: bool) -> None:
        """Nodes may share a name, and then all must allow it."""
        self.may_round[self.origin] = self.may_round.get(self.origin, True) and is_allowed

    def recall(self, key: Hashable) -> Any:
        for block in self.blocks:
            if key in block.seen:
                return block.seen[key]
        return None

    def remember(self, key: Hashable, value: Any) -> None:
        self.blocks[-1].seen[key] = value

    @contextmanager
    def block(self, block: Block | None = None) -> Iterator[Block]:
        self.blocks.append(block or Block())
        try:
            yield self.blocks[-1]
        finally:
            self.blocks.pop()


TRACER: ContextVar[Tracer] = ContextVar("tracer")


def current() -> Tracer:
    return of_this_trace(TRACER)


def literal(text: str) -> str:
    """Text as a format string."""
    return text.replace("{", "{{").replace("}", "}}")


def _check(
    kind: Literal["run", "assumption"], condition: Scalar, message: str, about: tuple[Any, ...]
) -> None:
    test = as_expr(condition)
    if isinstance(test, Const):
        if not test:
            details = "\n  " + "    ".join(map(str, about)) if about else ""
            raise ShapeError(message + details)
        return
    tracer = current()
    if tracer.recall(("check", test)):
        return
    tracer.remember(("check", test), True)
    values: list[Expr] = []

    def quote(item: Any) -> str:
        if isinstance(item, Tensor):
            name = literal(f"{item.name!r}: ") if item.name else ""
            return f"{name}{item.dtype}[{', '.join(map(quote, item.shape))}]"
        if not isinstance(item, Expr) or not item.dtype.is_integer or len(values) == ERROR_VALUES:
            return literal(str(item))
        values.append(as_index(item))
        return f"{{{len(values) - 1}}}"

    text = literal(f"{tracer.origin}: {message}" if tracer.origin else message)
    if about:
        text += "\n  " + "    ".join(map(quote, about))
    tracer.add(Check(condition=test, message=text, values=tuple(values), kind=kind))


def require(condition: Scalar, message: str, *about: Tensor | Scalar | str) -> None:
    """State a requirement: it is dropped if proven, an error if refuted, and else checked at run
    time. The message is followed by the types of the tensors, and the integers, in `about`.
    """
    _check("run", condition, message, about)


def assume(condition: Scalar, message: str, *about: Tensor | Scalar | str) -> None:
    """Rule out a valid but freakish case, to keep shapes simple. Where it does come up, the model
    is compiled again for those very input shapes, so `condition` should depend on them alone.
    """
    _check("assumption", condition, message, about)
