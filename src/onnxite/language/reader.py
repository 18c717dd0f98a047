"""One sequence's stream, which remembers the tokens that it has read."""

from __future__ import annotations

from onnxite.dtypes import Array
from onnxite.language.decoder import Decoder

CHUNK = 256  # tokens of a prompt in one run: enough to fill the tiles, and it bounds the memory


def _shared(a: list[int], b: list[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))


class Reader:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.stream = decoder.model.stream()
        self._tokens: list[int] = []

    def start(self, prompt: list[int]) -> Array:
        """The logits that follow `prompt`. Only what is new in it is read."""
        self._cut(self._reusable(prompt))
        while True:
            length = len(self._tokens)
            logits = self.read(prompt[length : length + self._chunk(prompt)])
            if len(self._tokens) == len(prompt):
                return logits

    def read(self, tokens: list[int]) -> Array:
        """The logits that follow these further tokens."""
        decoder = self._decoder
        outputs = self.stream.run(decoder.feeds_after(len(self._tokens), tokens))
        self._tokens += tokens
        logits: Array = outputs[decoder.logits][0, -1]
        return logits

    def _reusable(self, prompt: list[int]) -> int:
        length = len(self._tokens)
        # An interrupt may have come between a run and its record; or the cache is a window.
        if self.stream.length != length:
            return 0
        kept = _shared(self._tokens, prompt[:-1])  # the last token is read for its logits
        if kept < length and not self._decoder.can_cut:
            return 0
        # A merged model would read the rest a token at a time.
        return 0 if self._decoder.is_merged and 2 * kept < len(prompt) else kept

    def _cut(self, length: int) -> None:
        if length == 0:
            self.stream.reset()
        elif length < len(self._tokens):
            self.stream.truncate(length)
        del self._tokens[length:]

    def _chunk(self, prompt: list[int]) -> int:
        if self._decoder.reads_singly:
            return 1
        if self._decoder.is_merged:
            return 1 if self._tokens else len(prompt)
        return CHUNK
