"""How narrow a model's arithmetic is, and what a calibration has found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from onnxite.dtypes import PRECISIONS, Array, Precision
from onnxite.errors import InputError

SWITCHES = "the switches of a study"  # an input's name


@dataclass(frozen=True)
class Scales:
    """Of one tensor's codes, which stand for (code - zero) * step."""

    zero: int
    table: bytes  # float32: the step of each channel, and then its mean

    @classmethod
    def of(cls, zero: int, steps: Array, means: Array) -> Scales:
        return cls(zero, np.array([steps, means], "<f4").tobytes())

    @property
    def steps(self) -> Array:
        return np.frombuffer(self.table, "<f4")[: len(self.table) // 8]

    @property
    def means(self) -> Array:
        return np.frombuffer(self.table, "<f4")[len(self.table) // 8 :]


@dataclass(frozen=True)
class Tuning:
    precision: Precision = "f32"
    widened: Mapping[str, Precision] = field(default_factory=dict)  # by a layer's name
    scales: Mapping[str, Scales] = field(default_factory=dict)  # by a site's key
    # In place of the model: one that gives what layers read, or whose layers can each be widened.
    study: Literal["sites", "switches"] | None = None

    @property
    def needs_sites(self) -> bool:
        return bool(self.scales) or self.study == "sites"

    def to_plain(self) -> dict[str, Any]:
        scales = {key: (x.zero, x.table) for key, x in self.scales.items()}
        return {"precision": self.precision, "widened": dict(self.widened), "scales": scales}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Tuning:
        scales = {key: Scales(*parts) for key, parts in plain["scales"].items()}
        return cls(plain["precision"], plain["widened"], scales)


def precision_named(name: object) -> Precision:
    for precision in PRECISIONS:
        if isinstance(name, str) and name.strip().lower() == precision:
            return precision
    raise InputError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")


def wider_than(precision: Precision) -> tuple[Precision, ...]:
    """The steps by which a layer is widened."""
    return ("int8", "f32") if precision == "int4" else ("f32",)
