"""Why a model's outputs are not the expected ones.

A model that is sensitive to rounding must not hide a real fault. So the nodes are tried first, with
the judge's values put in at every step, where a last bit could be magnified. Only if all of them
hold is the mismatch put down to rounding, and only if the judge differs as much from itself.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import ModelProto

from onnxite.tools import opinions, peers
from onnxite.tools.compare import difference
from onnxite.tools.divergence import Case, all_values, cut_at, minimize, needed_for
from onnxite.tools.twin import twin

_MOST_SUSPECTS = 8
_FEWEST_CUT = 33  # smaller tensors may be shapes, which the compiler must be able to follow

# "expected" is the judge or the stored answer; "open" is where no second judge settles it.
Culprit = Literal["onnxite", "expected", "rounding", "open"]


class Verdict(NamedTuple):
    culprit: Culprit
    reason: str
    case: Case | None = None  # the nodes at which the difference arises


class Inquiry:
    """Into one mismatch. `whole` holds the expected values of the outputs that differ."""

    def __init__(
        self,
        whole: Case,
        judge: peers.Peer,
        ours: Callable[[ModelProto], peers.Run],
        tolerance: float | None,
    ) -> None:
        self._whole, self._judge, self._ours, self._tolerance = whole, judge, ours, tolerance

    def _agree(self, got: Mapping[str, Any], want: Mapping[str, Any] | None) -> bool:
        return want is not None and opinions.agree(got, want, self._tolerance)

    def _narrow_rounding(self, case: Case, got: Mapping[str, Any]) -> Verdict | None:
        """Where the expected values are the judge's, and only its own rounding sets them apart."""
        if twin(case.model) == case.model:
            return None
        if not self._agree(got, opinions.answer(self._judge, case)):
            return None
        if not self._agree(peers.load(self._judge, case.model)(case.inputs), case.outputs):
            return None
        reason = "rounds to narrow floats between nodes; kept in float32, it agrees with Onnxite"
        return Verdict("rounding", f"{self._judge} {reason}")

    def _sensitive(self, case: Case, got: Mapping[str, Any]) -> Verdict | None:
        spread = opinions.sensitivity(self._judge, case, got, self._tolerance)
        if spread is None:
            return None
        return Verdict(
            "rounding",
            f"the model is that sensitive to rounding: {self._judge} differs from itself by "
            f"{spread:.1e} when the last bits of the weights and inputs change",
        )

    def _second_opinion(self, case: Case) -> Verdict:
        judge, got = self._judge, self._ours(case.model)(case.inputs)
        first = opinions.answer(judge, case)
        if self._agree(got, first):  # the cut, or the judge, had rounded to a narrow float
            return Verdict("rounding", f"{judge} agrees with Onnxite on these nodes alone", case)
        if excuse := self._sensitive(case, got):
            return excuse._replace(case=case)
        (other,) = set(peers.Peer) - {judge}
        second = opinions.answer(other, case)
        if second is None:
            return Verdict("open", f"{other} cannot be asked for a second opinion", case)
        if self._agree(got, second):
            return Verdict("expected", f"{judge} is off: {other} agrees with Onnxite", case)
        if self._agree(second, first or case.outputs):
            return Verdict("onnxite", f"Onnxite is off: {other} agrees with {judge}", case)
        return Verdict("open", f"Onnxite, {judge} and {other} all differ", case)

    def _suspect(self, values: dict[str, Any], cuts: set[str], cleared: set[str]) -> Case | None:
        """The first nodes that go wrong, when the judge's values are put in at the cuts."""
        model, feeds = cut_at(self._whole, values, cuts)
        got = self._ours(model)(feeds)
        for node in needed_for(self._whole.model.graph.node, [*self._whole.outputs]):
            for name in node.output:
                if name in cleared or name not in got:
                    continue
                if difference(got[name], values[name], self._tolerance).matches:
                    continue
                if opinions.quantizes(node) and opinions.tips_a_few_codes(got[name], values[name]):
                    continue
                if case := minimize(model, values | feeds, name, self._ours, self._tolerance):
                    return case
        return None

    def _around_steps(self, values: Mapping[str, Any]) -> set[str]:
        nodes = needed_for(self._whole.model.graph.node, [*self._whole.outputs])
        steps = filter(opinions.is_step, nodes)
        names = {name for node in steps for name in (*node.input, *node.output)}
        arrays = {n: x for n, x in values.items() if isinstance(x, np.ndarray)}
        return {name for name in names & arrays.keys() if arrays[name].size >= _FEWEST_CUT}

    def verdict(self, got: Mapping[str, Any]) -> Verdict:
        whole = self._whole
        if excuse := self._narrow_rounding(whole, got):
            return excuse
        values = all_values(whole.model, whole.inputs, partial(peers.load, self._judge))
        steps, cleared = self._around_steps(values), set[str]()
        excuse = self._sensitive(whole, got)
        if excuse and not steps:  # nothing to cut at, so a search would meet the same noise
            return excuse
        opinions_so_far: list[Verdict] = []
        while case := self._suspect(values, steps | cleared, cleared):
            found = self._second_opinion(case)
            if found.culprit in ("onnxite", "open"):
                return found
            opinions_so_far.append(found)
            if len(opinions_so_far) == _MOST_SUSPECTS:
                return found._replace(culprit="open", reason=f"{found.reason}; more nodes differ")
            cleared |= case.outputs.keys()
        if excuse:
            return excuse
        if self._agree(got, {name: values[name] for name in whole.outputs}):
            reason = f"the stored answer is off: no node differs from {self._judge} on these inputs"
            return Verdict("expected", reason)
        if off := next((v for v in opinions_so_far if v.culprit == "expected"), None):
            return off
        # The cuts may have undone the very fusion that is at fault.
        for name in whole.outputs:
            if case := minimize(whole.model, values, name, self._ours, self._tolerance):
                return self._second_opinion(case)
        return Verdict("open", f"no node differs from {self._judge} by itself")
