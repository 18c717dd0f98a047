"""A recording, as one channel of samples."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from onnxite.errors import InputError
from onnxite.runtime.signature import TensorInfo
from onnxite.tools.files.context import PREPROCESSOR, Context, library, settings

SUFFIXES = ".wav", ".flac"
_EPSILON = 1e-7  # of wav2vec 2.0's normalization


def _suits(info: TensorInfo) -> bool:
    shape = info.shape or ()
    is_one_row = all(dim == 1 or isinstance(dim, str) for dim in shape[:-1])
    return "float" in info.element and len(shape) in (1, 2, 3) and is_one_row


def read(path: Path, name: str, context: Context) -> dict[str, Any]:
    config = settings(context.model, PREPROCESSOR)
    if config.get("feature_size", 1) != 1:
        raise InputError(f"by {PREPROCESSOR}, the model takes a spectrogram, and not samples")
    info = context.input_for(name, _suits, "samples")
    with path.open("rb") as file:
        channels, rate = library("soundfile").read(file, dtype="float32", always_2d=True)
    samples, steps = channels.mean(axis=1), [f"{len(channels) / rate:.3g} s at {rate} Hz"]
    if channels.shape[1] > 1:
        steps.append(f"{channels.shape[1]} channels mixed")
    if (wanted := config.get("sampling_rate", rate)) != rate:
        samples, rate = library("soxr").resample(samples, rate, wanted), wanted
        steps.append(f"resampled to {rate} Hz")
    if config.get("do_normalize") and samples.size:
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + _EPSILON)
        steps.append("normalized")
    values = {info.name: samples[(None,) * (len(info.shape or ()) - 1)].astype(info.dtype)}
    for other in context.inputs:
        if re.fullmatch("sr|sampl(e|ing)_rate", other.name.lower()):
            values[other.name] = np.full([1] * len(other.shape or ()), rate, other.dtype)
    context.tell_read(path, ", ".join(steps), values)
    return values
