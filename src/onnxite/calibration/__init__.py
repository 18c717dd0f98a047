"""Learning from typical inputs: the scales of 8-bit codes, and which layers must stay wider."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real

import numpy as np

from onnxite.calibration.feeds import Feeds, all_results
from onnxite.calibration.studies import Study
from onnxite.driver.recipe import Recipe
from onnxite.driver.settings import RunSettings
from onnxite.errors import InputError
from onnxite.target import host_features

__all__ = ["Feeds", "calibrated"]


def calibrated(
    recipe: Recipe, settings: RunSettings, feeds: Iterable[Feeds] | None, max_error: float | None
) -> Recipe:
    """From the user's arguments, which are checked. Feeds are kept only for `max_error`."""
    tuning = recipe.options.tuning
    if max_error is not None and not (isinstance(max_error, Real) and max_error >= 0):
        raise InputError(f"max_error must be a number from 0 up, such as 0.01, got {max_error!r}")
    if feeds is None:
        if max_error is not None:
            raise InputError("max_error needs calibration data, to measure the error on")
        return recipe
    if tuning.precision == "f32":
        raise InputError("calibration needs a precision other than f32, such as int8")
    if isinstance(feeds, Mapping):
        feeds = [feeds]
    if isinstance(feeds, (str, bytes, np.ndarray)) or not isinstance(feeds, Iterable):
        raise InputError(f"calibration must be dicts of inputs by name, got {type(feeds).__name__}")
    if max_error is not None and recipe.targets:
        raise InputError("max_error is measured on one target's code: compile for each by itself")
    if max_error is not None and not (target := recipe.options.target).features <= host_features():
        raise InputError(f"max_error is measured by running, and this CPU cannot run {target.name}")
    study = Study(recipe, settings)
    kept = [] if max_error is None else [copy.deepcopy(feed) for feed in feeds]
    feeds = feeds if max_error is None else kept
    if tuning.precision == "int8":
        tuning = replace(tuning, scales=study.scales(feeds))
    elif max_error is None:
        deque(all_results(study.model(tuning), feeds), 0)
    if max_error is not None:
        tuning = study.within(tuning, kept, max_error)
    return recipe.with_tuning(tuning)
