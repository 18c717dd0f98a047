"""A model's data sets, and whether an engine's answer to one is right."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.zoo.catalog import ENTRIES
from benchmarks.zoo.core import INFO_FILE, Array, Feed, deviation, read_tensors

TOLERANCE = 1e-4
SPREAD_FACTOR = 4
RMS_TOLERANCES = {entry.name: entry.rms_tolerance for entry in ENTRIES if entry.rms_tolerance}

# A decoder's prefill and its decode step are different jobs, so both are headline rows.
HEADLINE_SETS = {"smollm2-135m": (0, 1), "smollm2-135m-q4": (0, 1)}


@dataclass(frozen=True)
class Workload:
    label: str
    feeds: Feed
    expected: Feed
    tolerance: float
    by_rms: bool = False

    def error(self, outputs: Sequence[Array]) -> float:
        """How far `outputs` are from the reference: infinite for a wrong type, or a NaN."""
        expected = list(self.expected.values())
        if _types(outputs) != _types(expected):
            return float("inf")
        error = (relative_rms if self.by_rms else deviation)(expected, outputs)
        return float("inf") if np.isnan(error) else error


class ZooModel:
    """A folder in the zoo's layout."""

    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self.path = folder.resolve() / "model.onnx"
        self._records = json.loads((folder / INFO_FILE).read_text())["data_sets"]
        self.sets = range(len(self._records))

    def workload(self, index: int) -> Workload:
        folder = self.path.parent / f"test_data_set_{index}"
        rms = RMS_TOLERANCES.get(self.name)
        tolerance = rms or max(TOLERANCE, SPREAD_FACTOR * self._records[index]["ort_spread"])
        feeds, expected = read_tensors(folder, "input"), read_tensors(folder, "output")
        return Workload(f"set {index}", feeds, expected, tolerance, by_rms=rms is not None)

    def batched(self, batch: int) -> Workload | None:
        """Set 0 repeated `batch` times, or None if no data set shows which axis is the batch."""
        batches = [next(iter(record["inputs"].values()))[:1] for record in self._records]
        if batches[0] != [1] or all(size == [1] for size in batches):
            return None

        def tile(side: str, name: str, array: Array) -> Array:
            for axis in range(array.ndim):
                if [record[side][name][axis : axis + 1] for record in self._records] == batches:
                    return np.repeat(array, batch, axis)
            return array

        first = self.workload(0)
        return replace(
            first,
            label=f"batch {batch}",
            feeds={name: tile("inputs", name, a) for name, a in first.feeds.items()},
            expected={name: tile("outputs", name, a) for name, a in first.expected.items()},
        )


def _types(arrays: Sequence[Array]) -> list[tuple[object, ...]]:
    return [(array.dtype, array.shape) for array in arrays]


def relative_rms(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    errors = [
        np.linalg.norm(want.astype(np.float64) - got) / max(np.linalg.norm(want), 1e-30)
        for want, got in zip(expected, actual, strict=True)
    ]
    return float(np.max(errors))
