"""What a narrower precision costs and gains, beside float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxite.calibration.closeness import flat, relative_error
from onnxite.calibration.feeds import Feeds
from onnxite.calibration.studies import Study, Switchboard
from onnxite.driver.settings import RunSettings
from onnxite.dtypes import Array
from onnxite.model import Model
from onnxite.tools.bench import race
from onnxite.tuning import Tuning


def _cosine(got: Array, want: Array) -> float | None:
    if got.shape != want.shape or want.dtype.kind in "biuOU":
        return None
    kept = np.isfinite(want)
    got, want = (x[kept].astype(np.float64) for x in (got, want))
    lengths = np.linalg.norm(got) * np.linalg.norm(want)
    return float(got @ want / lengths) if 0 < lengths < np.inf else None


def _top_class(got: Sequence[Any], want: Sequence[Any]) -> float | None:
    """The share of rows, along the last axis, whose largest element is in the same place."""
    agreed = []
    for a, b in zip(got, want, strict=True):
        if not isinstance(b, np.ndarray) or b.dtype.kind in "biuOU" or a.shape != b.shape:
            return None
        if b.ndim and b.shape[-1] > 1:
            agreed.append(a.argmax(-1) == b.argmax(-1))
    return float(flat(agreed).mean()) if flat(agreed).size else None


def _figures(got: Sequence[Any], want: Sequence[Any]) -> dict[str, float | None]:
    pair = flat(got), flat(want)
    return {
        "relative_error": relative_error(*pair),
        "cosine": _cosine(*pair),
        "top_class": _top_class(got, want),
    }


def compare(narrow: Model, feeds: Sequence[Feeds], seconds: float) -> dict[str, Any]:
    """`narrow` must have kept its recipe. Its speed is taken on the first feed."""
    recipe = narrow._variants.recipe
    assert recipe is not None
    study = Study(recipe, RunSettings.of(narrow.threads, None))
    wide = study.model(Tuning())
    got, want = ([model.run(feed) for feed in feeds] for model in (narrow, wide))
    times = race({"narrow": narrow.run, "f32": wide.run}, feeds[0], seconds)
    losses = Switchboard(study, recipe.options.tuning, feeds).losses()
    return {
        "precision": narrow.precision,
        "outputs": {
            name: _figures([each[name] for each in got], [each[name] for each in want])
            for name in want[0]
        },
        "ms": times["narrow"].median_ms,
        "f32_ms": times["f32"].median_ms,
        "speedup": times["f32"].median_ms / times["narrow"].median_ms,
        "layers": [
            {"name": name, "relative_error": loss} for name, loss in losses.items() if loss > 0
        ],
        "widened": narrow.widened,
    }
