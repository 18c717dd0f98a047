"""What a platform provides."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol


class Threads(Protocol):
    """The state of the calling thread."""

    def default_float_mode(self) -> AbstractContextManager[None]: ...

    def stack_bytes(self) -> int | None: ...


class Platform(NamedTuple):
    name: str
    threads: Threads
