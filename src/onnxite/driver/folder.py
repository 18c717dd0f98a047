"""A folder of artifacts, which one machine fills and others start from.

Unlike the cache, it knows an artifact only by its model and options, so any machine and any later
release finds it.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxite.driver.contents import digest_of
from onnxite.driver.options import Options
from onnxite.errors import InputError, ModelError, UnsupportedError
from onnxite.runtime import artifact
from onnxite.runtime.program import Program


def _path(folder: Path, digests: Sequence[str], options: Options) -> Path:
    key = json.dumps([digests, options.described()], sort_keys=True)
    system = f"{options.target.platform}-{options.target.arch}"
    return folder / f"{digest_of(key.encode())[:32]}-{system}.oxt"


def kept_in(
    folder: Path,
    digests: Sequence[str],
    options: Options,
    targets: str,
    build: Callable[[], Program],
    is_custom: Callable[[Program], bool],
) -> Program:
    """The folder's program, or else a new one, which it then holds.

    For the target "host", any that runs here will do, and one that does not is left to its CPUs.
    """
    path = _path(folder, digests, options)
    try:
        found = artifact.read_guarded(path, verify_weights=False, any_cpu=targets != "host")
        if targets in ("host", found.declared.options.get("target")):
            return found
    except ModelError:  # it is missing or damaged
        pass
    except UnsupportedError as error:
        warnings.warn(f"a model is compiled, though a folder has it: {error}", stacklevel=2)
        return build()
    program = build()
    if is_custom(program):  # the user's own operators are in no digest
        return program
    try:
        folder.mkdir(parents=True, exist_ok=True)
        artifact.write(program, path)
    except (OSError, InputError) as error:
        warnings.warn(f"a model was compiled, and is not kept: {error}", stacklevel=2)
    return program
