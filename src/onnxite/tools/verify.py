"""Comparing a compiled model with stored answers, or with another implementation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxite.errors import InputError, OnnxiteError
from onnxite.model import Model
from onnxite.tools import peers
from onnxite.tools.compare import Difference, difference
from onnxite.tools.feeds import input_names
from onnxite.tools.tensors import read_data_set

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxite.tools.diagnosis import Verdict


class Trial(NamedTuple):
    """One set of inputs, and how each output compared."""

    label: str
    feeds: Mapping[str, Any]
    got: Mapping[str, Any]
    want: Mapping[str, Any]
    outputs: dict[str, Difference]

    @property
    def wrong(self) -> list[str]:
        return [name for name, found in self.outputs.items() if not found.matches]


def trial(
    label: str,
    feeds: Mapping[str, Any],
    got: Mapping[str, Any],
    want: Mapping[str, Any],
    tolerance: float | None,
) -> Trial:
    return Trial(label, feeds, got, want, {n: difference(got[n], want[n], tolerance) for n in want})


def data_sets(folder: Path) -> list[Path]:
    return sorted(folder.glob("test_data_set_*"), key=lambda path: (len(path.name), path.name))


def stored_trials(model: Model, sets: list[Path], tolerance: float | None) -> Iterator[Trial]:
    for folder in sets:
        feeds = read_data_set(folder, "input", input_names(model))
        want = read_data_set(folder, "output", [info.name for info in model.outputs])
        if not want:
            raise InputError(f"{str(folder)!r} holds no output_N.pb to compare with")
        yield trial(folder.name, feeds, model.run(feeds), want, tolerance)


def diagnose(
    model: ModelProto,
    failed: Trial,
    judge: peers.Peer,
    compile: Callable[[ModelProto], Model],
    tolerance: float | None = None,
) -> Verdict:
    from onnxite.tools.diagnosis import Inquiry, Verdict
    from onnxite.tools.divergence import Case

    whole = Case(model, dict(failed.feeds), {name: failed.want[name] for name in failed.wrong})
    try:
        return Inquiry(whole, judge, lambda part: compile(part).run, tolerance).verdict(failed.got)
    except OnnxiteError as error:
        return Verdict("open", f"cannot narrow it down: {error}")
