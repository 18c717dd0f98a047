"""Remembering the algebra's results. A model's layers ask the same of it again and again."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])

_ENTRIES = 1 << 13  # of each function
_clears: list[Callable[[], None]] = []


def memoized(function: _F) -> _F:
    """For a function of indices alone. What it holds stays alive, so values would pin weights."""
    cached = lru_cache(_ENTRIES, typed=True)(function)
    _clears.append(cached.cache_clear)
    return cast(_F, cached)


def forget() -> None:
    for clear in _clears:
        clear()
