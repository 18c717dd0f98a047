"""Inputs and outputs that are bound to one buffer, which a run may then update in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import OnnxiteError
from onnxite.model import Model


def _can_lend(given: Array, into: Array) -> bool:
    """Whether they are one tensor, which native code can write where it lies."""
    flags = into.flags
    is_dense = flags.c_contiguous and flags.aligned and into.dtype.isnative
    is_same = (given.dtype, given.shape, given.strides) == (into.dtype, into.shape, into.strides)
    return is_same and is_dense and flags.writeable


def shared_pairs(inputs: Mapping[str, Any], outputs: Mapping[str, Array | None]) -> dict[str, str]:
    """The outputs' names by the inputs'. Memory that a third tensor has a part in is left out."""
    if all(into is None for into in outputs.values()):
        return {}
    spans: dict[tuple[int, int], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, arrays in enumerate((inputs, outputs)):
        for name, x in arrays.items():
            if isinstance(x, np.ndarray) and x.size:
                start = x.ctypes.data
                spans[start, start + x.nbytes][side].append(name)
    pairs, reached, ordered = {}, 0, sorted(spans)
    for position, (start, end) in enumerate(ordered, 1):
        is_apart = reached <= start and (position == len(ordered) or end <= ordered[position][0])
        reached = max(reached, end)
        match spans[start, end]:
            case [name], [output] if is_apart:
                into = outputs[output]
                if into is not None and _can_lend(inputs[name], into):
                    pairs[name] = output
    return pairs


def lending_form(model: Model, pairs: Mapping[str, str]) -> Model | None:
    """The model, compiled to update some of these in the caller's arrays; if it can update any."""
    if model._variants.recipe is None:  # an artifact
        return None
    try:
        form = Model(model._variants.with_options(state=dict(pairs), lends_state=True))
    except OnnxiteError:  # they are no pairs, or the file has changed: the plain form still runs
        return None
    return form if form.state else None
