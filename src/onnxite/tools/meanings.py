"""What outputs stand for: a classifier's labels, and a sentence's embedding."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import InputError
from onnxite.tools.files.context import CONFIG, settings

_TOP, _MOST_ROWS = 5, 8


class Pooling(StrEnum):
    MEAN = "mean"
    FIRST = "first"


def _is_floats(value: Any, rank: int) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == rank and "float" in value.dtype.name


def _chances(scores: Array, are_independent: bool) -> Array:
    with np.errstate(all="ignore"):
        if are_independent:
            return np.asarray(1 / (1 + np.exp(-scores)))
        if (scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=1e-3):
            return scores
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def top_classes(
    model: Path, outputs: Mapping[str, Any]
) -> dict[str, list[list[tuple[str, float]]]]:
    """Of outputs with a column for each label: the first rows' likeliest, with their chances."""
    matrices = {name: x for name, x in outputs.items() if _is_floats(x, 2) and x.shape[1] > 1}
    config = settings(model, CONFIG) if matrices else {}
    if not isinstance(labels := config.get("id2label"), dict):
        return {}
    are_independent = config.get("problem_type") == "multi_label_classification"
    return {
        name: [
            [(str(labels.get(str(i), i)), float(row[i])) for i in np.argsort(-row)[:_TOP]]
            for row in _chances(scores[:_MOST_ROWS].astype(np.float64), are_independent)
        ]
        for name, scores in matrices.items()
        if scores.shape[1] == len(labels)
    }


def embedding(outputs: Mapping[str, Any], feeds: Mapping[str, Any], pooling: Pooling) -> Array:
    """A vector of length 1 for each text, from the first output that has one for each token."""
    tokens = next((x for x in outputs.values() if _is_floats(x, 3) and x.size), None)
    if tokens is None:
        raise InputError("--pool needs an output of the shape [texts, tokens, width]")
    mask = np.asarray(feeds.get("attention_mask", ()))
    weights = (mask != 0 if mask.shape == tokens.shape[:2] else np.ones(tokens.shape[:2]))[
        ..., None
    ]
    wide = tokens.astype(np.float64)
    pooled = wide[:, 0] if pooling is Pooling.FIRST else (wide * weights).sum(axis=1)
    lengths = np.linalg.norm(pooled, axis=1, keepdims=True)
    return np.asarray(pooled / np.where(lengths, lengths, 1), np.float32)
