"""What a folder's JSON files say of its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from onnxite.errors import InputError, UnsupportedError
from onnxite.language.folder import GENAI_CONFIG, Folder
from onnxite.language.settings import Settings

# What architectures call their longest sequence.
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_USUAL_TOP_K = 50  # of transformers, for a folder that asks for sampling and gives none
_MOST_LAYERS = 10_000
# genai_config.json's keys for the patterns of the states' names, each with its usual value.
_STATE_KEYS = {
    ("past_key_names", "present_key_names"): ("past_key_values.%d.key", "present.%d.key"),
    ("past_value_names", "present_value_names"): ("past_key_values.%d.value", "present.%d.value"),
    ("past_names", "present_names"): (None, None),
}


@dataclass(frozen=True)
class Config:
    defaults: Settings
    context: int | None
    vocabulary: int | None
    file: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # the model's own, by the usual name
    state: Mapping[str, str] | Literal[True] = True


@dataclass(frozen=True)
class _Section:
    """A JSON object whose values are checked as they are taken. Null means absent."""

    folder: Folder
    file: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Folder, file: str) -> _Section:
        return cls(folder, file, folder.json(file))

    def get(self, key: str, kind: type) -> Any:
        value = self.values.get(key)
        if value is not None and (type(value) is not kind or (type(value) is int and value < 1)):
            words = {int: "a positive integer", str: "a string", dict: "an object"}
            wanted = words.get(kind, "true or false")
            raise self.folder.error(self.file, f"is wrong: {key} must be {wanted}, got {value!r}")
        return value

    def inner(self, key: str) -> _Section:
        return _Section(self.folder, self.file, self.get(key, dict) or {})


def read_config(folder: Folder) -> Config:
    genai = _Section.read(folder, GENAI_CONFIG)
    return _of_genai(genai) if genai.values else _of_transformers(folder)


def _of_transformers(folder: Folder) -> Config:
    model = _Section.read(folder, "config.json")
    if model.get("is_encoder_decoder", bool):
        raise _not_a_decoder(folder)
    if model.get("text_config", dict):
        model = model.inner("text_config")
    search = _Section.read(folder, "generation_config.json")
    ending = model if search.values.get("eos_token_id") is None else search
    context = next(filter(None, (model.get(key, int) for key in _CONTEXT_KEYS)), None)
    return Config(_defaults(search, ending), context, model.get("vocab_size", int))


def _of_genai(top: _Section) -> Config:
    model = top.inner("model")
    if model.get("encoder", dict):
        raise _not_a_decoder(top.folder)
    decoder = model.inner("decoder")
    file = decoder.get("filename", str)
    if file and (Path(file).is_absolute() or ".." in Path(file).parts):
        raise top.folder.error(top.file, f"names a model outside the folder: {file!r}")
    inputs, outputs = decoder.inner("inputs"), decoder.inner("outputs")
    names = {key: inputs.get(key, str) for key in ("input_ids", "attention_mask", "position_ids")}
    names["logits"] = outputs.get("logits", str)
    return Config(
        _defaults(top.inner("search"), model),
        model.get("context_length", int),
        model.get("vocab_size", int),
        file,
        {usual: own for usual, own in names.items() if own},
        _state_pairs(decoder) or True,
    )


def _state_pairs(decoder: _Section) -> dict[str, str]:
    """None under the usual names: the compiler finds those, even if only some layers have them."""
    inputs, outputs = decoder.inner("inputs"), decoder.inner("outputs")
    given = {keys: (inputs.get(keys[0], str), outputs.get(keys[1], str)) for keys in _STATE_KEYS}
    if given == _STATE_KEYS:
        return {}
    return {
        past.replace("%d", str(layer)): present.replace("%d", str(layer))
        for layer in range(min(decoder.get("num_hidden_layers", int) or 0, _MOST_LAYERS))
        for past, present in given.values()
        if past and present
    }


def _defaults(search: _Section, ending: _Section) -> Settings:
    given = {key: search.values.get(key) for key in _SAMPLING_KEYS}
    given["limit"] = search.get("max_new_tokens", int)
    samples = bool(search.get("do_sample", bool))
    if samples and given["top_k"] is None:
        given["top_k"] = _USUAL_TOP_K
    elif not samples and given["top_k"] == 1:  # it only says "greedy" again
        given["top_k"] = None
    stop = ending.values.get("eos_token_id")
    settings = Settings()
    for section, values in (search, given), (ending, {"stop": stop}):
        try:
            settings = settings.changed(**values)
        except InputError as error:
            raise section.folder.error(section.file, f"is wrong: {error}") from error
    return settings._replace(samples=samples)


def _not_a_decoder(folder: Folder) -> UnsupportedError:
    return UnsupportedError(
        f"{folder.name!r} is an encoder-decoder model: only decoder-only models can generate"
    )
