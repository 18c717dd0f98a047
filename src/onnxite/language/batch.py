"""Several sequences in one stream, so that a step reads the weights once for all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxite.dtypes import Array
from onnxite.language.decoder import Decoder
from onnxite.language.reader import Reader
from onnxite.language.sampling import Sampler
from onnxite.language.settings import Settings

_State = Mapping[str, Array]


class _Batch:
    """Made from each sequence's own state. Unequal lengths need `decoder.padding`."""

    def __init__(self, decoder: Decoder, states: Sequence[_State], lengths: Sequence[int]) -> None:
        self._decoder, self._stream = decoder, decoder.model.stream()
        self.lengths = np.array(lengths)
        self._pads_left = len(set(lengths)) > 1 and decoder.padding == "left"
        self._unfed: dict[str, Array] = {}
        for name, axes in decoder.axes.items():
            parts = [state[name] for state in states]
            if axes.growing is not None and len(set(lengths)) > 1:
                parts = [self._padded(part, axes.growing) for part in parts]
            self._unfed[name] = np.concatenate(parts, axes.batch)

    def _padded(self, part: Array, axis: int) -> Array:
        widths, lack = [(0, 0)] * part.ndim, self.lengths.max() - part.shape[axis]
        widths[axis] = (lack, 0) if self._pads_left else (0, lack)
        return np.pad(part, widths)

    def _filled(self, lengths: Array) -> Array:
        """Which of the cache's rows hold a token, for each sequence."""
        rows = np.arange(lengths.max())
        return (rows[::-1] if self._pads_left else rows) < lengths[:, None]

    def step(self, tokens: Sequence[int]) -> Array:
        """The logits that follow one more token for each."""
        mask = self._filled(self.lengths + 1)
        feeds = self._decoder.feeds(np.array(tokens)[:, None], mask, self.lengths[:, None])
        outputs = self._stream.run(feeds | self._unfed)
        self.lengths, self._unfed = self.lengths + 1, {}
        logits: Array = outputs[self._decoder.logits][:, -1]
        return logits

    def only(self, rows: Sequence[int]) -> _Batch:
        filled = self._filled(self.lengths)
        states: list[dict[str, Array]] = [{} for _ in rows]
        for name, (batch, growing) in self._decoder.axes.items():
            parts = np.split((self._unfed or self._stream.state)[name], len(filled), batch)
            for state, row in zip(states, rows, strict=True):
                is_whole = growing is None or filled[row].all()
                state[name] = parts[row] if is_whole else parts[row].compress(filled[row], growing)
        return _Batch(self._decoder, states, self.lengths[list(rows)].tolist())


def _together(
    decoder: Decoder, prompts: Mapping[int, list[int]], settings: Settings, ends: Sequence[float]
) -> Iterator[tuple[int, int]]:
    samplers = {i: Sampler(settings, x, decoder.vocabulary, i) for i, x in prompts.items()}
    readers = [Reader(decoder) for _ in prompts]
    logits: Sequence[Array] | Array
    logits = [reader.start(x) for reader, x in zip(readers, prompts.values(), strict=True)]
    batch = _Batch(decoder, [x.stream.state for x in readers], [*map(len, prompts.values())])
    del readers
    indices = list(prompts)  # of the prompt in each row
    while True:
        tokens, live = [0] * len(indices), []
        for row, index in enumerate(indices):
            if index in samplers:
                tokens[row] = token = samplers[index](logits[row])
                if token not in settings.stop:
                    yield index, token
                if token in settings.stop or batch.lengths[row] + 1 >= ends[index]:
                    del samplers[index]
                else:
                    live.append(row)
        if not live:
            return
        # To drop rows copies the cache, so those that have ended idle along while they are few.
        is_full = decoder.context is not None and batch.lengths.max() >= decoder.context
        if is_full or 2 * len(live) <= len(indices):
            batch = batch.only(live)
            indices, tokens = [indices[row] for row in live], [tokens[row] for row in live]
        logits = batch.step(tokens)


def decode_batch(
    decoder: Decoder, prompts: Sequence[list[int]], settings: Settings, ends: Sequence[float]
) -> Iterator[tuple[int, int]]:
    """Each prompt's index with its next token, until its length is the one in `ends`.

    Prompts that this model cannot take together are batches of their own, one after another.
    """
    can_mix = len(set(map(len, prompts))) > 1 and decoder.takes_batches and decoder.padding
    groups: dict[int, dict[int, list[int]]] = {}
    for index, prompt in enumerate(prompts):
        if len(prompt) < ends[index]:
            key = 0 if can_mix else len(prompt) if decoder.takes_batches else index
            groups.setdefault(key, {})[index] = prompt
    for group in groups.values():
        yield from _together(decoder, group, settings, ends)
