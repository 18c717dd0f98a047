"""How a model runs. Unlike `Options`, none of this changes its code."""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

from onnxite.errors import InputError

_MOST = 2**62  # native code takes a limit as an int64


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a positive integer, got {value!r}")
    return min(int(value), _MOST)


class RunSettings(NamedTuple):
    """As the user chose. None is whatever the machine allows."""

    threads: int | None = None
    max_memory: int | None = None
    flush_denormals: bool = False
    seed: int | None = None  # of random operators that name none

    @classmethod
    def of(
        cls, threads: Any, max_memory: Any, flush_denormals: bool = False, seed: int | None = None
    ) -> RunSettings:
        """From the user's arguments, which are checked."""
        return cls(
            _count("threads", threads), _count("max_memory", max_memory), flush_denormals, seed
        )
