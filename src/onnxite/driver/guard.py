"""What may be written over. Every job that writes files asks here, before it starts its work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnxite.errors import InputError


class Output(NamedTuple):
    path: str | os.PathLike[str]
    # For a file whose name the user did not choose: whether the one there now is Onnxite's.
    is_ours: Callable[[], bool] | None = None


def _plainest(path: str | os.PathLike[str]) -> str:
    return os.path.normcase(os.path.realpath(path))


def _identity(path: str | os.PathLike[str]) -> tuple[int, int] | str | None:
    """The same under every name and link of a file. None if there is no such file."""
    with suppress(OSError, ValueError):
        found = os.stat(path)
        return (found.st_dev, found.st_ino) if found.st_ino else _plainest(path)
    return None


def _refusal(output: Output, cause: str) -> InputError:
    return InputError(f"cannot write {os.fspath(output.path)!r}: {cause}")


def check_outputs(outputs: Sequence[Output], reads: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse outputs that would destroy something: a file that the job reads, another output, or
    a file of the user's that they did not name. `reads` is gone through only if an output exists.
    """
    places: dict[tuple[int, int] | str, Output] = {}
    for output in outputs:
        place = _identity(output.path) or _plainest(output.path)
        if place in places:
            raise _refusal(output, f"it is also the output {os.fspath(places[place].path)!r}")
        places[place] = output
    existing = [output for output in outputs if os.path.lexists(output.path)]
    for path in reads if existing else ():
        if (place_read := _identity(path)) in places:
            raise _refusal(
                places[place_read],
                f"it is {os.fspath(path)!r}, which is read; "
                "the model itself, its data and its inputs are never written over",
            )
    for output in existing:
        is_file = os.path.isfile(output.path)
        if not is_file and os.path.exists(output.path):
            raise _refusal(output, "it is not a regular file")
        try:
            is_free = output.is_ours is None or (is_file and output.is_ours())
        except OSError as error:
            raise _refusal(output, f"the file there cannot be read: {error.strerror}") from error
        if not is_free:
            raise _refusal(
                output, "the file there is not as Onnxite wrote it: move it, or choose another name"
            )
    for output in outputs:
        if output.is_ours is None and not os.path.isdir(
            os.path.dirname(os.path.realpath(output.path))
        ):
            raise _refusal(output, "its folder does not exist")
