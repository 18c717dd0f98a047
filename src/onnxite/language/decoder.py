"""A compiled language model, and the inputs that it needs beside the tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxite.api import compile_with
from onnxite.driver.settings import RunSettings
from onnxite.dtypes import Array
from onnxite.errors import InputError, ModelError, UnsupportedError
from onnxite.language.config import Config
from onnxite.language.folder import Folder
from onnxite.runtime.signature import TensorInfo
from onnxite.tuning import precision_named

# Each input that exporters use, from the ids, the mask and the positions of one run.
_INPUTS: dict[str, Callable[[Array, Array, Array], Any]] = {
    "input_ids": lambda ids, mask, positions: ids,
    "attention_mask": lambda ids, mask, positions: mask,
    "position_ids": lambda ids, mask, positions: positions,
    "token_type_ids": lambda ids, mask, positions: np.zeros_like(ids),
    "use_cache_branch": lambda ids, mask, positions: np.array([mask.shape[1] > ids.shape[1]]),
    "num_logits_to_keep": lambda ids, mask, positions: np.array(1),
}


class Axes(NamedTuple):
    """Of a state. A recurrent layer's state does not grow."""

    batch: int
    growing: int | None

    @classmethod
    def of(cls, state: TensorInfo, batch: int | str) -> Axes:
        free = [(axis, dim) for axis, dim in enumerate(state.shape or ()) if isinstance(dim, str)]
        along = next((axis for axis, dim in free if dim == batch), 0)
        return cls(along, next((axis for axis, _ in free if axis != along), None))


class Decoder:
    def __init__(
        self, folder: Folder, config: Config, threads: int | None, precision: str | None
    ) -> None:
        # These are checked first, so that a complaint from the compile is about the model.
        precision = precision_named("f32" if precision is None else precision)
        RunSettings.of(threads, None)
        path = folder.model(config.file)
        refusal = ModelError(
            f"{folder.name!r} is not a language model with a cache: {path.name} must map input_ids "
            "and past keys and values to logits and present ones"
        )
        self.logits = config.names.get("logits", "logits")
        try:
            self.model = compile_with(
                path,
                threads=threads,
                precision=precision,
                state=config.state,
                state_precision="auto",
                last_rows=(self.logits,),
            )
        except InputError as error:
            raise refusal from error

        usual = {own: name for name, own in config.names.items()}
        states = [info for info in self.model.inputs if info.name in self.model.state]
        fed = {usual.get(x.name, x.name): x for x in self.model.inputs if x not in states}
        if unknown := [name for name in fed if name not in _INPUTS]:
            raise UnsupportedError(f"{str(path)!r} needs inputs beside its tokens: {unknown[:4]}")
        ids = fed["input_ids"].shape or () if "input_ids" in fed else ()
        logits = next(x.shape or () for x in self.model.outputs if x.name == self.logits)
        if not states or len(ids) != 2 or len(logits) != 3:
            raise refusal
        vocabulary = logits[-1] if isinstance(logits[-1], int) else config.vocabulary
        if vocabulary is None:
            raise folder.error("config.json", "gives no vocab_size, and nor does the model")

        self.vocabulary: int = vocabulary
        self.context = config.context
        self.axes = {info.name: Axes.of(info, ids[0]) for info in states}
        self.can_cut = all(axes.growing is not None for axes in self.axes.values())
        self.takes_batches = isinstance(ids[0], str)
        self.reads_singly = ids[1] == 1
        # The branch that has a past was traced for one token, so it may lack the causal mask.
        self.is_merged = "use_cache_branch" in fed
        self._fed = fed.keys()
        self._inputs = [(info.name, _INPUTS[name], info.dtype) for name, info in fed.items()]
        self._counts = np.empty((2, 1, 0), np.int64)

    def feeds(self, ids: Array, mask: Array, positions: Array) -> dict[str, Array]:
        return {
            name: make(ids, mask, positions).astype(dtype, copy=False)
            for name, make, dtype in self._inputs
        }

    def feeds_after(self, length: int, tokens: Sequence[int]) -> dict[str, Array]:
        """For one sequence, of which `length` tokens have been read."""
        end, counts = length + len(tokens), self._counts
        if counts.shape[2] < end:  # replaced and never changed, so threads may share it
            counts = self._counts = np.array([[np.ones(2 * end)], [np.arange(2 * end)]], np.int64)
        return self.feeds(np.array([tokens]), counts[0, :, :end], counts[1, :, length:end])

    @cached_property
    def padding(self) -> str | None:
        """The side on which a shorter sequence's cache may be padded, if any.

        Most models append to the cache, and need to be told the positions. GroupQueryAttention
        writes at the length that the mask sums to. One run on a masked row tells which this does.
        """
        if not self.can_cut or "attention_mask" not in self._fed:
            return None
        stream = self.model.stream()
        stream.run(self.feeds_after(0, [0]))
        name, (_, axis) = next(iter(self.axes.items()))
        marked = {name: np.full_like(stream.state[name], 0.5)}
        ids = np.zeros((1, 1), np.int64)
        stream.run(self.feeds(ids, np.array([[0, 1]]), ids) | marked)
        if (stream.state[name].take(0, axis) != 0.5).any():
            return "right"
        return "left" if "position_ids" in self._fed else None
