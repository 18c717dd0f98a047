"""A spinner on the terminal while a long compile runs."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 1.0
_FRAME_SECONDS = 0.1


@contextmanager
def progress(label: str) -> Iterator[Callable[[str], None]]:
    """Gives the function to tell of each step. Nothing shows unless stderr is a terminal."""
    steps = ["reading the model"]
    if not getattr(sys.stderr, "isatty", bool)():
        yield steps.append
        return
    done = threading.Event()

    def show() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            while not done.wait(_FRAME_SECONDS):
                status.update(Text(f"Compiling {label}: {steps[-1]}"))

    spinner = threading.Thread(target=show, daemon=True)
    spinner.start()
    try:
        yield steps.append
    finally:
        done.set()
        spinner.join()
