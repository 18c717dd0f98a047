"""Host operators, by stable name: what native code calls back into Python for.

A host operator is a function of NumPy arrays. It gets the inputs of `graph.host(...)` by position
and its attributes by keyword, and returns an array or a tuple of them. Strings and other Python
objects come and go as object arrays. The inputs are the operator's own to keep or change.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from onnxite.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

USER_PREFIX = "user:"  # of the names of users' own operators

_OPERATORS: dict[str, Callable[..., Any]] = {}


def host_op(name: str) -> Callable[[F], F]:
    """Register a function. Artifacts refer to it by `name`, so that can never change."""

    def register(function: F) -> F:
        _OPERATORS[name] = function
        return function

    return register


def users_operators() -> dict[str, Callable[..., Any]]:
    """As they are registered now."""
    return {name: f for name, f in list(_OPERATORS.items()) if name.startswith(USER_PREFIX)}


def lookup(name: str) -> Callable[..., Any]:
    if name not in _OPERATORS and not name.startswith(USER_PREFIX):
        for family in pkgutil.walk_packages(__path__, f"{__name__}."):
            importlib.import_module(family.name)  # which registers its operators
    if name in _OPERATORS:
        return _OPERATORS[name]
    if name.startswith(USER_PREFIX):
        raise UnsupportedError(
            f"the model calls the NumPy operator {name.removeprefix(USER_PREFIX)!r}: "
            "register it with onnxite.numpy_op first"
        )
    raise UnsupportedError(f"the model needs the host operator {name!r}, from a newer Onnxite")
