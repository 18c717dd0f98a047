"""Forms of one model that are run to learn about it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import starmap

import numpy as np

from onnxite.calibration.closeness import worst_error
from onnxite.calibration.feeds import Feeds, Results, all_results, labelled, results_of
from onnxite.calibration.spreads import Spread
from onnxite.driver.recipe import Recipe
from onnxite.driver.settings import RunSettings
from onnxite.driver.variants import Variants
from onnxite.dtypes import PRECISIONS, Precision
from onnxite.errors import InputError
from onnxite.model import Model
from onnxite.target import host, host_features
from onnxite.tuning import SWITCHES, Scales, Tuning, precision_named, wider_than

_FEEDS_TO_RANK = 4  # each layer costs a run of each
_EIGHT_BITS_SHARE = 0.1  # of the error of four


class Study:
    """Forms of one model, run on some feeds. A model for another CPU is observed on this one."""

    def __init__(self, recipe: Recipe, settings: RunSettings) -> None:
        target = recipe.options.target
        recipe = recipe.only_for(target if target.features <= host_features() else host())
        # Feeds for calibration are whole, and a state changes no layer.
        self._recipe = replace(recipe, options=replace(recipe.options, state=False))
        self._settings = settings

    def model(self, tuning: Tuning) -> Model:
        recipe = self._recipe.with_tuning(tuning)
        return Model(Variants(recipe.first_form(), recipe.kept(), self._settings))

    def scales(self, feeds: Iterable[Feeds]) -> dict[str, Scales]:
        spreads: dict[str, Spread] = {}
        observer = self.model(Tuning("int8", study="sites"))
        for label, feed in labelled(feeds):
            for key, x in results_of(observer, label, feed).items():
                channels, _, layer = key.split(" ", 2)
                if not np.isfinite(x).all():
                    raise InputError(f"{label} brings NaN or infinity to {layer}")
                spreads.setdefault(key, Spread(x.shape[int(channels)])).add(x, int(channels))
        if spreads and not any(x.count for x in spreads.values()):
            raise InputError("the calibration data is empty: its arrays have no elements")
        return {key: scales for key, x in spreads.items() if (scales := x.scales())}

    def within(self, tuning: Tuning, feeds: Sequence[Feeds], max_error: float) -> Tuning:
        """Switches keep layers apart, and so are only a guide: the real code has the last word."""
        want = list(all_results(self.model(Tuning()), feeds))

        def measure(tuning: Tuning) -> float:
            return worst_error([*all_results(self.model(tuning), feeds)], want)

        if measure(tuning) <= max_error:
            return tuning
        board = Switchboard(self, tuning, feeds)
        moves, count, aim, stride = board.moves(), 0, max_error, 1
        while count < len(moves):
            enough = len(moves)
            count = min(count + stride, enough)
            while count < enough:
                middle = (count + enough) // 2
                if worst_error(board.run(dict(moves[:middle])), want) <= aim:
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
            name: worst_error(self.run(wide | {name: own}, _FEEDS_TO_RANK), want)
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
