"""The campaign over ONNX's node tests, which cover every operator, in the checked build.

A seed picks a case, and makes some of its dimensions symbolic and some of its inputs constant. The
stored answer must still come out; and then the model is fed bad inputs.
"""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from fuzz import workers
from fuzz.campaign import Finding, Outcome
from fuzz.files import MAX_MEMORY
from fuzz.inputs import abuse
from fuzz.trial import Failure, guarded, raised
from onnxite.api import compile_with
from onnxite.tools.compare import difference
from onnxite.tools.facts import operator_names

# Their stored answers are NumPy's random draws, or are wrong.
_UNANSWERED = "bernoulli|training_dropout|averagepool_3d_dilations_large_count_include_pad_is_1"
# These need some sizes at compile time: one sets a rank, and the other ONNX's expansion.
_NEED_SIZES = "gathernd|causal_conv_with_state"


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


class Nodes:
    patience = 60.0

    def __init__(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the cases overflow on purpose as they are built
            cases = load_model_tests(kind="node")
        self._cases = [case for case in cases if not re.search(_UNANSWERED, case.name)]
        Random(0).shuffle(self._cases)

    def _variant(self, seed: int) -> tuple[onnx.ModelProto, dict[str, Any], list[Any]]:
        case, g = self._cases[seed % len(self._cases)], Random(seed)
        model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
        model.CopyFrom(case.model)
        graph, symbolic, constant = model.graph, g.choice([0, 0.5, 1, 1]), g.choice([0, 0, 0.5])
        symbolic *= not re.search(_NEED_SIZES, case.name)
        feeds = dict(zip((value.name for value in graph.input), map(_plain, inputs), strict=False))
        for value in list(graph.input):
            if not value.type.HasField("tensor_type") or value.name not in feeds:
                continue
            if g.random() < constant:
                graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
                graph.input.remove(value)
            elif feeds[value.name].ndim > 1 or feeds[value.name].dtype != np.int64:  # not a shape
                for position, dim in enumerate(value.type.tensor_type.shape.dim):
                    if g.random() < symbolic:
                        dim.dim_param = f"{value.name}{position}"
        return model, feeds, [_plain(output) for output in outputs]

    def attempt(self, seed: int, announce: workers.Announce) -> Outcome:
        proto, feeds, wanted = self._variant(seed)
        reached = {"operators": set(operator_names(proto.graph.node))}
        announce("compiling and running")
        try:
            model = compile_with(proto, threads=1, max_memory=MAX_MEMORY, cache=False, checked=True)
            got = model.run({name: guarded(x, at_end=True) for name, x in feeds.items()})
        except Exception as error:
            return Outcome(raised(error), reached)
        for (name, x), want in zip(got.items(), wanted, strict=True):
            is_float32 = getattr(want, "dtype", None) == np.float32
            if detail := difference(x, want, 1e-3 if is_float32 else None).detail:
                return Outcome(Failure("mismatch", f"{name}: {detail}"), reached)
        failure, ends = abuse(Random(seed), model, [feeds], announce)
        return Outcome(failure, reached | ends)

    def explain(self, seed: int, failure: Failure, folder: Path | None) -> Finding:
        inputs = map(onnx.helper.printable_value_info, self._variant(seed)[0].graph.input)
        return Finding(failure, f"{self._cases[seed % len(self._cases)].name}: {' '.join(inputs)}")
