"""How tokens are chosen, and when to end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

from onnxite.errors import InputError

_FILTERS = ("temperature", "top_k", "top_p", "min_p")


class Options(TypedDict, total=False):
    """What a call may say. None means the folder's default."""

    limit: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: int | Iterable[int] | None


_Rule = tuple[type, Callable[[Any], bool], str]
_COUNT: _Rule = Integral, lambda x: x >= 0, "an integer, 0 or more"
_SHARE: _Rule = Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"
_RULES: dict[str, _Rule] = {
    "limit": _COUNT,
    "temperature": (Real, lambda x: 0 <= x <= sys.float_info.max, "a finite number, 0 or more"),
    "top_k": _COUNT,
    "top_p": _SHARE,
    "min_p": _SHARE,
    "repetition_penalty": (Real, lambda x: 1e-6 <= x <= 1e6, "a number from 1e-6 to 1e6"),
    "seed": _COUNT,
}


def _checked(name: str, value: Any, rule: _Rule) -> Any:
    kind, holds, wanted = rule
    if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
        raise InputError(f"{name} must be {wanted}, got {value!r}")
    return value


def _stop_tokens(stop: Any) -> frozenset[int]:
    several = isinstance(stop, Iterable) and not isinstance(stop, (str, bytes))
    return frozenset(
        int(_checked("a stop token", x, _COUNT)) for x in (stop if several else [stop])
    )


class Settings(NamedTuple):
    samples: bool = False  # or else it takes the likeliest token, whatever the temperature
    limit: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: frozenset[int] = frozenset()

    def changed(self, /, **options: Any) -> Settings:
        """With these `Options`, which are checked. To give a filter is to ask for sampling."""
        values: dict[str, Any] = {}
        for name, value in options.items():
            if name not in Options.__annotations__:
                known = ", ".join(Options.__annotations__)
                raise InputError(f"there is no option {name!r}; there are {known}")
            if value is not None:
                is_stop = name == "stop"
                values[name] = (
                    _stop_tokens(value) if is_stop else _checked(name, value, _RULES[name])
                )
        return self._replace(**values, samples=self.samples or any(x in values for x in _FILTERS))

    @property
    def is_greedy(self) -> bool:
        return not self.samples or self.temperature == 0 or self.top_k == 1 or self.top_p == 0
