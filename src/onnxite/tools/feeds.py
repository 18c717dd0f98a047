"""Seeded inputs that a real model accepts, from its signature alone.

A signature says nothing of which values are valid, so this goes by the names that exporters give
to masks, positions, lengths and caches, and tries several sizes until the model takes one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxite.dtypes import as_dtype
from onnxite.errors import InputError, RunError
from onnxite.runtime.signature import TensorInfo

if TYPE_CHECKING:
    from onnxite.model import Model

_SIZES = (64, 48, 224, 512, 32, 3, 1)  # for symbolic dimensions, in the order tried
_INTEGER_LIMITS = (100, 2, 1)  # token ids; then indices into anything that is not empty
_SAMPLE_RATE = 16000
_WORDS = ("the", "ferry", "left", "before", "noon")


def _symbol_size(shape: Sequence[int | str], position: int, size: int) -> int:
    name = str(shape[position]).lower()
    is_state = len(shape) == 3 and position == 1 and isinstance(shape[0], int) and shape[0] > 1
    if "batch" in name or is_state or (position == 0 and len(shape) > 1 and "seq" not in name):
        return 1
    if "past" in name and "+" not in name:  # an empty cache: all lengths are then the same
        return 0
    return 3 if "channel" in name else size


def _integers(name: str, shape: Sequence[int], size: int, limit: int, rng: Any) -> Any:
    if "mask" in name:
        return np.ones(shape)
    if re.search("type|segment|past|offset|speaker|^sid$", name):
        return np.zeros(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if re.search(r"len(gth)?s?$|seqlen", name):
        return np.full(shape, size)
    if re.search("^sr$|rate", name):
        return np.full(shape, _SAMPLE_RATE)
    return rng.integers(0, limit, shape)


def _values(info: TensorInfo, shape: Sequence[int], size: int, limit: int, rng: Any) -> Any:
    name, dtype = info.name.lower(), as_dtype(info.element)
    if dtype.kind == "handle":
        return np.array(rng.choice(_WORDS, shape), object)
    if dtype.is_integer:
        values = _integers(name, shape, size, min(limit, int(dtype.highest) + 1), rng)
    elif "mask" in name:
        values = np.ones(shape)
    elif dtype.kind == "bool":
        values = np.zeros(shape) if "cache" in name else rng.integers(0, 2, shape)
    else:
        values = rng.uniform(0.5, 1, shape) if "scale" in name else rng.standard_normal(shape)
    return np.array(values).astype(info.dtype)


def _candidates(
    inputs: Sequence[TensorInfo], given: Mapping[str, Any], dims: Mapping[str, int], seed: int
) -> Iterator[dict[str, Any]]:
    known = dict(dims)
    for info in inputs:
        if info.name in given:
            pairs = zip(info.shape or (), getattr(given[info.name], "shape", ()), strict=False)
            known |= {dim: n for dim, n in pairs if isinstance(dim, str)}
    missing = [(x, x.shape or ()) for x in inputs if x.name not in given and x.is_plain]
    # What the user gave is the best guess at a length that the signature does not tie to it.
    likely = [n for n in list(known.values())[-1:] if n > 1]
    is_open = any(isinstance(d, str) and d not in known for _, shape in missing for d in shape)
    has_integers = any(as_dtype(info.element).is_integer for info, _ in missing)
    for limit in _INTEGER_LIMITS[: None if has_integers else 1]:
        for size in [*likely, *_SIZES][: None if is_open else 1]:
            rng, sizes, feeds = np.random.default_rng(seed), dict(known), dict(given)
            for info, declared in missing:
                shape = [
                    dim
                    if isinstance(dim, int)
                    else sizes.setdefault(dim, _symbol_size(declared, i, size))
                    for i, dim in enumerate(declared)
                ]
                feeds[info.name] = _values(info, shape, size, limit, rng)
            yield feeds


def input_names(model: Model) -> list[str]:
    """All that may be fed."""
    return [info.name for info in (*model.inputs, *model.overridable)]


def complete(
    model: Model, given: Mapping[str, Any], dims: Mapping[str, int] | None = None, seed: int = 0
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs, with seeded values for those not `given`; and the outputs that they give.

    `dims` fixes symbolic dimensions by name.
    """
    if all(info.name in given for info in model.inputs) and not dims:
        return dict(given), model.run(given)
    for info in model.inputs:
        if info.name not in given and not info.optional and not info.is_plain:
            raise InputError(f"input {info.name!r} is a {info.type}, which cannot be made up")
    symbols = {dim for info in model.inputs for dim in info.shape or () if isinstance(dim, str)}
    if unknown := set(dims or ()) - symbols:
        raise InputError(f"{min(unknown)!r} is none of the symbolic dimensions {sorted(symbols)}")
    failures = []
    for feeds in _candidates(model.inputs, given, dims or {}, seed):
        try:
            return feeds, model.run(feeds)
        except (InputError, RunError) as error:
            failures.append(error)
    first = failures[0]
    raise type(first)(f"{first}\nSome inputs were made up; give real ones, or their sizes.")
