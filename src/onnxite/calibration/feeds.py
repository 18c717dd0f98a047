"""Running a model on a user's calibration data, with errors that say which feed is at fault."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from onnxite.errors import InputError, RunError
from onnxite.model import Model

Feeds: TypeAlias = Mapping[str, Any]
Results: TypeAlias = Mapping[str, Any]


class LabelledFeeds(dict[str, Any]):
    """With what errors call them, such as the name of their file."""

    def __init__(self, label: str, feeds: Feeds) -> None:
        super().__init__(feeds)
        self.label = label


def labelled(feeds: Iterable[Feeds]) -> Iterator[tuple[str, Feeds]]:
    number = -1
    for number, feed in enumerate(feeds):
        label = feed.label if isinstance(feed, LabelledFeeds) else f"feed {number}"
        yield f"calibration {label}", feed
    if number < 0:
        raise InputError("the calibration data is empty: give at least one dict of inputs")


def results_of(model: Model, label: str, feed: Feeds) -> Results:
    try:
        executable, results = model._execute(feed, None)
    except (InputError, RunError) as error:
        raise InputError(f"{label} does not fit the model: {error}") from None
    outputs = executable.program.plan.signature.outputs  # each variant of a study has its own
    return {info.name: result for info, result in zip(outputs, results, strict=True)}


def all_results(model: Model, feeds: Iterable[Feeds]) -> Iterator[Results]:
    return (results_of(model, label, feed) for label, feed in labelled(feeds))
