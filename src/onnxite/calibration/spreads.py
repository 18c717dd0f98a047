"""From the values that a site has held to its scales."""

from __future__ import annotations

import math

import numpy as np

from onnxite.dtypes import Array
from onnxite.tuning import Scales

_CODES = 255
_NARROWEST_CHANNEL = 1 / 256  # of the widest: the data may just have missed what it holds
_COARSEST_STEP = 0.35  # of a usual value; beyond it, outliers have taken the codes
_ENOUGH_VALUES = 256  # of each channel, to tell half of how it differs from the others


class Spread:
    """What is known of each channel of a site."""

    def __init__(self, channels: int) -> None:
        self.least, self.greatest, self.total, self.size, self.nonzero = np.zeros((5, channels))
        self.count = 0

    def add(self, x: Array, channels: int) -> None:
        others = tuple(d for d in range(x.ndim) if d != channels)
        self.least = np.minimum(self.least, x.min(others, initial=0))
        self.greatest = np.maximum(self.greatest, x.max(others, initial=0))
        self.total = self.total + x.sum(others, np.float64)
        self.size = self.size + np.abs(x).sum(others, np.float64)
        self.nonzero = self.nonzero + np.count_nonzero(x, others)
        self.count += x.size // len(self.total)

    def scales(self) -> Scales | None:
        """None where fixed ones would not do. A narrow channel gets half of its due, in bits:
        the rest is headroom, and keeps its weights from growing small beside the others.
        """
        below, above = -self.least.min(), self.greatest.max()
        if not np.finfo(np.float16).smallest_subnormal < below + above < math.inf:
            return None
        nearest = round(_CODES * below / (below + above))
        zero = int(np.clip(nearest, below > 0, _CODES - (above > 0)))
        due = np.maximum(-self.least / max(zero, 1), self.greatest / max(_CODES - zero, 1))
        trust = self.count / (self.count + _ENOUGH_VALUES)
        steps = due.max() * np.maximum(due / due.max(), _NARROWEST_CHANNEL) ** (trust / 2)
        if (steps * self.nonzero).sum() > _COARSEST_STEP * self.size.sum():
            return None
        return Scales.of(zero, steps, self.total / self.count)
