"""Pickles of release 0.1.0, which hold its private classes, as the plain data of later ones.

Such a pickle looks up `onnxite.model._unpickle` before any of those classes, and that imports this
module, which stands in for the release's `onnxite.recipe`. Its objects, and its `Target`, are read
only through `vars`, so today's classes may have any fields.
"""

from __future__ import annotations

import os
import sys
from collections import namedtuple
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

from onnxite.driver.contents import ModelFiles
from onnxite.driver.recipe import Recipe
from onnxite.runtime.encoding import encode
from onnxite.runtime.program import Declared
from onnxite.target import host

_STAND_IN = sys.modules["onnxite.recipe"] = ModuleType("onnxite.recipe")
vars(_STAND_IN).update(
    Recipe=SimpleNamespace,
    Options=SimpleNamespace,
    Uncompiled=namedtuple("Uncompiled", "reason signature declared"),
)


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
    if not isinstance(saved, bytes):  # its record gets the fields that were added since
        saved = encode((saved.reason, saved.signature, Declared(**vars(saved.declared))))
    return {
        "first": saved,
        "recipe": recipe,
        "settings": {"threads": threads, "max_memory": max_memory},
        "paths": (recipe["source"],) if recipe and isinstance(recipe["source"], str) else (),
    }


def session_recipe(attributes: dict[str, Any]) -> Recipe:
    """A session kept its source beside its model, and nothing of a file but its path."""
    options = {"target": host(), "dimensions": dict(attributes["_sess_options"]._dimensions)}
    return Recipe.from_plain(_recipe(attributes["_source"], options, True, None))
