"""What `install` and `set_seed` have chosen for the sessions to come."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Defaults:
    threads: int | None = None
    precision: str = "f32"
    artifacts: Path | None = None
    target: str | Sequence[str] = "host"
    comparisons: Path | None = None  # where they are noted, if calls are to be compared
    seed: int | None = None


DEFAULTS = Defaults()
