"""Which function implements which ONNX operator."""

from __future__ import annotations

import importlib
import inspect
import os
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, TypeVar

from onnxite.custom import find_custom
from onnxite.platforms import default_float_mode

F = TypeVar("F", bound=Callable[..., Any])

# The families to search first, as most models need no others.
_USUAL = ("elementwise", "movement", "reductions", "generators", "products", "vision", "quantized")


@dataclass(frozen=True)
class Operator:
    """An operator's meaning from opset `since` until the next that is registered."""

    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    _fitting: set[tuple[int, tuple[str, ...]]] = field(default_factory=set, compare=False)

    @cached_property
    def parameters(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def misfit(self, inputs: int, keywords: tuple[str, ...]) -> str | None:
        """Why the function cannot be called with so many inputs and these keywords, if so."""
        if (inputs, keywords) not in self._fitting:
            try:
                self.parameters.bind(*range(inputs), **dict.fromkeys(keywords))
            except TypeError as error:
                return str(error)
            self._fitting.add((inputs, keywords))
        return None


_registered: dict[tuple[str, str], list[Operator]] = {}


def onnx_op(name: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register a function as an ONNX operator.

    It gets the node's inputs by position, None for an omitted one, and its attributes by keyword.
    If it has a parameter `opset` or `outputs`, that gets the domain's version, or how many outputs
    the node lists; `channel_block` gets the size of ONNX Runtime's blocks of channels.
    `declared_types` gets the element type that the model declares for each output, or 0.
    It returns a tensor or a tuple of them; surplus ones are dropped.
    """

    def register(function: F) -> F:
        versions = _registered.setdefault((domain, name), [])
        homes = {version.function.__module__ for version in versions}
        assert homes <= {function.__module__}, f"the versions of {name} must be in one module"
        versions[:] = [version for version in versions if version.since != since]
        versions.append(Operator(domain, name, since, function))
        versions.sort(key=lambda version: version.since)
        return function

    return register


@cache
def _members(*folders: str) -> list[pkgutil.ModuleInfo]:
    found = pkgutil.iter_modules([os.path.join(os.path.dirname(__file__), *folders)])
    return sorted(found, key=lambda m: _USUAL.index(m.name) if m.name in _USUAL else len(_USUAL))


def _modules(*folders: str) -> Iterator[str]:
    for member in _members(*folders):
        if member.ispkg:
            yield from _modules(*folders, member.name)
        elif folders:
            yield ".".join((__package__, *folders, member.name))


@cache
def _import(module: str) -> None:
    with default_float_mode():  # Python rounds a module's constants as it imports it
        importlib.import_module(module)


def all_operators() -> dict[tuple[str, str], list[Operator]]:
    """The versions of each, by domain and name."""
    for module in _modules():
        _import(module)
    return _registered


@cache
def _search(domain: str, name: str) -> None:
    """Import modules until one registers the operator."""
    for module in _modules():
        if versions := _registered.get((domain, name)):
            _import(versions[0].function.__module__)  # another thread may be half way through it
            return
        _import(module)


def lookup(domain: str, name: str, opset: int) -> Operator | None:
    if function := find_custom(domain, name):
        return Operator(domain, name, 1, function)
    _search(domain, name)
    versions = _registered.get((domain, name), [])
    return next((version for version in reversed(versions) if version.since <= opset), None)
