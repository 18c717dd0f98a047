"""Learning from typical inputs: the scales of 8-bit codes, and which layers must stay wider."""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import starmap
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from onnxite.driver.recipe import Recipe
from onnxite.driver.settings import RunSettings
from onnxite.driver.variants import Variants
from onnxite.dtypes import PRECISIONS, Array, Precision
from onnxite.errors import InputError, RunError
from onnxite.model import Model
from onnxite.target import host, host_features
from onnxite.tuning import SWITCHES, Scales, Tuning, precision_named, wider_than

Feeds: TypeAlias = Mapping[str, Any]
Results: TypeAlias = Mapping[str, Any]

_CODES = 255
_NARROWEST_CHANNEL = 1 / 256  # of the widest: the data may just have missed what it holds
_COARSEST_STEP = 0.35  # of a usual value; beyond it, outliers have taken the codes
_FEEDS_TO_RANK = 4  # each layer costs a run of each
_EIGHT_BITS_SHARE = 0.1  # of the error of four


class LabelledFeeds(dict[str, Any]):
    """With what errors call them, such as the name of their file."""

    def __init__(self, label: str, feeds: Feeds) -> None:
        super().__init__(feeds)
        self.label = label


class _Spread:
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
        zero = int(
            np.clip(round(_CODES * below / (below + above)), below > 0, _CODES - (above > 0))
        )
        due = np.maximum(-self.least / max(zero, 1), self.greatest / max(_CODES - zero, 1))
        steps = np.sqrt(np.maximum(due, due.max() * _NARROWEST_CHANNEL) * due.max())
        if (steps * self.nonzero).sum() > _COARSEST_STEP * self.size.sum():
            return None
        return Scales.of(zero, steps, self.total / self.count)


def _leaves(value: Any) -> Iterator[Array]:
    if isinstance(value, (list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif value is not None:
        yield np.asarray(value)


def flat(values: Any) -> Array:
    """All the elements of an output, or of a list of them."""
    return np.concatenate([x.ravel() for x in _leaves(values)] or [np.zeros(0)])


def relative_error(got: Array, want: Array) -> float:
    """The norm of the difference over that of `want`. Of other types, the share that differs."""
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind in "biuOU":
        return float(np.mean(got != want)) if want.size else 0.0
    got, want = got.astype(np.float64), want.astype(np.float64)
    differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
    apart, size = (
        np.linalg.norm(got[differs] - want[differs]),
        np.linalg.norm(want[np.isfinite(want)]),
    )
    return 0.0 if apart == 0 else float(apart / size) if size and np.isfinite(apart) else math.inf


def _worst_error(got: Sequence[Results], want: Sequence[Results]) -> float:
    pairs = ([flat([each[name] for each in side]) for side in (got, want)] for name in want[0])
    return max((relative_error(*pair) for pair in pairs), default=0.0)


class Study:
    """Forms of one model, run on some feeds. Code for another CPU is judged by this one's."""

    def __init__(self, recipe: Recipe, settings: RunSettings) -> None:
        if not recipe.options.target.features <= host_features():
            recipe = replace(recipe, options=replace(recipe.options, target=host()))
        self._recipe, self._settings = recipe, settings

    def model(self, tuning: Tuning) -> Model:
        recipe = self._recipe.with_tuning(tuning)
        return Model(Variants(recipe.first_form(), recipe.kept(), self._settings))

    def scales(self, feeds: Iterable[Feeds]) -> dict[str, Scales]:
        spreads: dict[str, _Spread] = {}
        observer = self.model(Tuning("int8", study="sites"))
        for label, feed in _labelled(feeds):
            for key, x in _run(observer, label, feed).items():
                channels, _, layer = key.split(" ", 2)
                if not np.isfinite(x).all():
                    raise InputError(f"{label} brings NaN or infinity to {layer}")
                spreads.setdefault(key, _Spread(x.shape[int(channels)])).add(x, int(channels))
        if spreads and not any(x.count for x in spreads.values()):
            raise InputError("the calibration data is empty: its arrays have no elements")
        return {key: scales for key, x in spreads.items() if (scales := x.scales())}

    def within(self, tuning: Tuning, feeds: Sequence[Feeds], max_error: float) -> Tuning:
        """Switches keep layers apart, and so are only a guide: the real code has the last word."""
        want = list(_results(self.model(Tuning()), feeds))

        def measure(tuning: Tuning) -> float:
            return _worst_error([*_results(self.model(tuning), feeds)], want)

        if measure(tuning) <= max_error:
            return tuning
        board = Switchboard(self, tuning, feeds)
        moves, count, aim, stride = board.moves(), 0, max_error, 1
        while count < len(moves):
            enough = len(moves)
            count = min(count + stride, enough)
            while count < enough:
                middle = (count + enough) // 2
                if _worst_error(board.run(dict(moves[:middle])), want) <= aim:
                    enough = middle
                else:
                    count = middle + 1
            tuning = replace(tuning, widened=dict(moves[:count]))
            if (error := measure(tuning)) <= max_error:
                return tuning
            aim, stride = aim * max_error / error, 2 * stride
        raise InputError(
            f"max_error={max_error} cannot be met: the outputs vary by more with every layer in f32"
        )


class Switchboard:
    """A form of the model in which each layer's precision is chosen at run time, on some feeds."""

    def __init__(self, study: Study, tuning: Tuning, feeds: Sequence[Feeds]) -> None:
        model = study.model(replace(tuning, study="switches"))
        # Each variant has layers, and so switches, of its own.
        variant = cache(lambda shapes: model._with_shapes(dict(shapes)) if shapes else model)
        self._runs = [(variant(frozenset(model._prepared(x)[1].items())), x) for x in feeds]
        self._narrowest = {n: p for form, _ in self._runs for n, p in _layers(form).items()}

    def run(self, widened: Mapping[str, Precision], count: int | None = None) -> list[Results]:
        """On the first `count` feeds."""

        def switch(name: str, own: Precision) -> int:
            limit = PRECISIONS.index(widened.get(name, own))
            return sum(PRECISIONS.index(step) > limit for step in (own, *wider_than(own)))

        return [
            form.run({**feed, SWITCHES: np.array([*starmap(switch, _layers(form).items())], "i4")})
            for form, feed in self._runs[:count]
        ]

    def losses(self) -> dict[str, float]:
        """The outputs' error if a layer alone is narrow, the largest first."""
        wide: dict[str, Precision] = dict.fromkeys(self._narrowest, "f32")
        want = self.run(wide, _FEEDS_TO_RANK)
        errors = {
            name: _worst_error(self.run(wide | {name: own}, _FEEDS_TO_RANK), want)
            for name, own in self._narrowest.items()
        }
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def moves(self) -> list[tuple[str, Precision]]:
        """Each way to widen a layer by a step, the one that helps most first."""
        gains = {
            (name, precision): loss * _EIGHT_BITS_SHARE**step
            for name, loss in self.losses().items()
            for step, precision in enumerate(wider_than(self._narrowest[name]))
        }
        return sorted(gains, key=lambda move: -gains[move])


def _layers(switched: Model) -> dict[str, Precision]:
    """How narrow each may be, in the order of their switches."""
    return {name: precision_named(text) for name, text in switched.metadata.items()}


def _labelled(feeds: Iterable[Feeds]) -> Iterator[tuple[str, Feeds]]:
    number = -1
    for number, feed in enumerate(feeds):
        label = feed.label if isinstance(feed, LabelledFeeds) else f"feed {number}"
        yield f"calibration {label}", feed
    if number < 0:
        raise InputError("the calibration data is empty: give at least one dict of inputs")


def _run(model: Model, label: str, feed: Feeds) -> Results:
    try:
        executable, results = model._execute(feed, None)
    except (InputError, RunError) as error:
        raise InputError(f"{label} does not fit the model: {error}") from None
    outputs = executable.program.plan.signature.outputs  # each variant of a study has its own
    return {info.name: result for info, result in zip(outputs, results, strict=True)}


def _results(model: Model, feeds: Iterable[Feeds]) -> Iterator[Results]:
    return (_run(model, label, feed) for label, feed in _labelled(feeds))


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
    study = Study(recipe, settings)
    kept = [] if max_error is None else [copy.deepcopy(feed) for feed in feeds]
    feeds = feeds if max_error is None else kept
    if tuning.precision == "int8":
        tuning = replace(tuning, scales=study.scales(feeds))
    elif max_error is None:
        deque(_results(study.model(tuning), feeds), 0)
    return recipe.with_tuning(
        tuning if max_error is None else study.within(tuning, kept, max_error)
    )
