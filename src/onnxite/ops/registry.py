"""Which function implements which ONNX operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from onnxite.custom import find_custom

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """An operator's meaning from opset `since` until the next that is registered."""

    domain: str
    name: str
    since: int
    function: Callable[..., Any]

    @cached_property
    def parameters(self) -> inspect.Signature:
        return inspect.signature(self.function)


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def onnx_op(name: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register a function as an ONNX operator.

    It gets the node's inputs by position, None for an omitted one, and its attributes by keyword.
    If it has a parameter `opset` or `outputs`, that gets the domain's version, or how many outputs
    the node lists; `channel_block` gets the size of ONNX Runtime's blocks of channels.
    `declared_types` gets the element type that the model declares for each output, or 0.
    It returns a tensor or a tuple of them; surplus ones are dropped.
    """

    def register(function: F) -> F:
        versions = OPERATORS.setdefault((domain, name), [])
        versions[:] = [version for version in versions if version.since != since]
        versions.append(Operator(domain, name, since, function))
        versions.sort(key=lambda version: version.since)
        return function

    return register


def lookup(domain: str, name: str, opset: int) -> Operator | None:
    if function := find_custom(domain, name):
        return Operator(domain, name, 1, function)
    versions = OPERATORS.get((domain, name), [])
    return next((version for version in reversed(versions) if version.since <= opset), None)
