"""Pickles of release 0.1.0, which hold its private classes, as the plain data of later ones.

Those objects are read only through `vars`. So when `Recipe` and `Options` of `onnxite.recipe`, or
`Target` of `onnxite.target`, move, any empty class under the old name will do; for
`onnxite.recipe.Uncompiled`, any tuple of three fields.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from onnxite.driver.contents import ModelFiles
from onnxite.runtime.encoding import encode


def _files(source: Any, stamp: tuple[int, int] | None) -> ModelFiles | None:
    """All that was kept of a file is its size and `mtime`."""
    if isinstance(source, str):
        with suppress(OSError):
            found = os.stat(source)
            if stamp in (None, (found.st_size, found.st_mtime_ns)):
                return ModelFiles.at(source, None)
    return None


def _recipe(source: Any, options: dict[str, Any], use_cache: bool, stamp: Any) -> dict[str, Any]:
    files = _files(source, stamp)
    return {
        "source": source,
        "options": options | {"target": vars(options["target"])},
        "use_cache": use_cache,
        "operators": None,
        "digests": files.digests if files else (),
        "traced": None,
    }


def model_state(
    saved: Any, recipe: Any, threads: int | None, max_memory: int | None
) -> dict[str, Any]:
    if recipe is not None:
        old = vars(recipe)
        recipe = _recipe(old["source"], vars(old["options"]), old["_use_cache"], old["_stamp"])
    return {
        "first": saved if isinstance(saved, bytes) else encode(tuple(saved)),
        "recipe": recipe,
        "settings": {"threads": threads, "max_memory": max_memory},
        "paths": (recipe["source"],) if recipe and isinstance(recipe["source"], str) else (),
    }


def session_recipe(source: Any, dimensions: dict[str, int], target: Any) -> dict[str, Any]:
    """A session kept its source beside its model, and nothing of a file but its path."""
    return _recipe(source, {"target": target, "dimensions": dict(dimensions)}, True, None)
