"""An export's files appear together, once all are built."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxite import platforms
from onnxite.errors import InputError


@contextmanager
def staged(directory: Path, paths: Iterable[Path]) -> Iterator[Path]:
    """A folder to build in, from which the files with the names of `paths` then move there."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Not from `tempfile`: on Windows its files would stay closed to other users.
        (scratch := directory / f".{os.urandom(8).hex()}").mkdir()
        try:
            yield scratch
            for path in paths:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, Path(scratch, path.name))
                platforms.nearest().files.replace(Path(scratch, path.name), path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write to {str(directory)!r}: {error.strerror}") from error
