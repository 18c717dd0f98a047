"""Sentences, as tokens or as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxite.errors import InputError
from onnxite.tools import sources
from onnxite.tools.files.context import TOKENIZER, Context, library

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def _encoded(texts: Sequence[str], context: Context, length: int | str) -> list[Any]:
    if (path := sources.beside(context.model, TOKENIZER)) is None:
        raise InputError(f"--text needs a {TOKENIZER} beside the model")
    kind = library("tokenizers", "text").Tokenizer
    try:
        tokenizer = kind.from_file(str(path))
        fixed = length if isinstance(length, int) else None
        tokenizer.enable_padding(**(tokenizer.padding or {}) | {"length": fixed})
        if fixed:
            tokenizer.enable_truncation(fixed)
        encodings: list[Any] = tokenizer.encode_batch(list(texts))
    except Exception as error:  # it raises no narrower class
        raise InputError(f"cannot tokenize with {str(path)!r}: {error}") from error
    return encodings


def read(texts: Sequence[str], context: Context) -> dict[str, Any]:
    """Several are a batch."""
    infos = {info.name: info for info in context.inputs}
    if "input_ids" not in infos:
        info = context.input_for("", lambda x: x.element == "string", "text or 'input_ids'")
        array = np.array(texts, object).reshape(-1, *[1] * (len(info.shape or ()) - 1))
        context.tell_read("--text", "as it is", {info.name: array})
        return {info.name: array}
    encodings = _encoded(texts, context, (infos["input_ids"].shape or ["any"])[-1])
    values = {
        name: np.array([getattr(x, field) for x in encodings], infos[name].dtype)
        for name, field in _FIELDS.items()
        if name in infos
    }
    cut = sum(bool(x.overflowing) for x in encodings)
    said = f"{values['input_ids'].shape[1]} tokens" + f", {cut} text(s) cut short" * bool(cut)
    context.tell(f"--text: {said} (by {TOKENIZER}) -> {', '.join(values)}")
    return values
