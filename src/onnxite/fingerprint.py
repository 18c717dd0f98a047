"""A digest of what a Python function would do: its code, and every value that the code names."""

from __future__ import annotations

import builtins
import dis
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxite.dtypes import DType

# The cache's key covers these packages' versions.
_KNOWN_PACKAGES = frozenset(
    {"builtins", "functools", "itertools", "math", "ml_dtypes", "numpy", "onnxite", "operator"}
    | {"_functools", "_operator"}
)
# Their ways to learn something that is not in the code.
_IMPURE_NAMES = frozenset(
    {"__import__", "eval", "exec", "getattr", "globals", "hash", "id", "input", "open", "vars"}
    | {"fromfile", "genfromtxt", "load", "loadtxt", "memmap", "random"}
)


class _OpaqueError(Exception):
    pass


def _is_known(module: str | None) -> bool:
    parts = (module or "").split(".")
    return parts[0] in _KNOWN_PACKAGES and _IMPURE_NAMES.isdisjoint(parts)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    used = {}
    for code in _codes(function.__code__):
        if not _IMPURE_NAMES.isdisjoint(code.co_names):
            raise _OpaqueError
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME" and not _is_known(step.argval):
                raise _OpaqueError
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                name = step.argval
                used[name] = function.__globals__.get(name, getattr(builtins, name, None))
    return used


def _spell(value: Any, seen: dict[int, int]) -> Any:
    """Plain values in nested lists. `seen` numbers the functions so far, which may be recursive."""
    kind = type(value)
    if value is None or value is ... or kind in (bool, int, float, complex, str, bytes):
        return value
    if isinstance(value, (DType, np.dtype)):
        return [kind.__name__, repr(value)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return [repr(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
    if isinstance(value, types.ModuleType) and _is_known(value.__name__):
        return ["module", value.__name__]
    if kind in (tuple, list):
        parts = list(value)
    elif kind in (set, frozenset):
        parts = sorted(value, key=repr)
    elif kind is dict:
        parts = list(value.items())
    elif kind in (range, slice):
        parts = [value.start, value.stop, value.step]
    elif kind is functools.partial:
        parts = [value.func, value.args, value.keywords]
    elif kind is types.CodeType:
        parts = [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        parts += [value.co_argcount, value.co_kwonlyargcount, value.co_flags]
        parts += [value.co_freevars, value.co_exceptiontable]
    elif kind is types.FunctionType:
        if id(value) in seen:
            return ["function", seen[id(value)]]
        seen[id(value)] = len(seen)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_known(value.__globals__.get("__name__")) and value.__name__ not in _IMPURE_NAMES:
            parts = [value.__module__, value.__code__, cells]
        else:
            parts = [value.__code__, cells, _globals_of(value), vars(value)]
        parts += [value.__defaults__, value.__kwdefaults__]
    elif _is_library_callable(value):
        parts = [getattr(value, "__module__", ""), value.__name__]
    else:
        raise _OpaqueError
    return [kind.__name__, *[_spell(part, seen) for part in parts]]


def _is_library_callable(value: Any) -> bool:
    """A class or a native function of a known package, bound to no object."""
    owner = getattr(value, "__self__", None)
    return (
        callable(value)
        and getattr(value, "__name__", "open") not in _IMPURE_NAMES
        and (owner is None or isinstance(owner, types.ModuleType))
        and _is_known(getattr(value, "__module__", None) or type(value).__module__)
    )


def fingerprint(value: Any) -> str | None:
    """None if it reaches something, such as an object or a file, that could change unseen."""
    try:
        return hashlib.sha256(repr(_spell(value, {})).encode()).hexdigest()
    except (_OpaqueError, RecursionError, ValueError):
        return None
