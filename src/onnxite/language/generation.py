"""`language_model`, and what it gives."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from onnxite.errors import InputError
from onnxite.language.batch import decode_batch
from onnxite.language.config import read_config
from onnxite.language.decoder import Decoder
from onnxite.language.folder import Folder
from onnxite.language.reader import Reader
from onnxite.language.sampling import Sampler
from onnxite.language.settings import Options, Settings
from onnxite.language.template import ChatTemplate, Message
from onnxite.language.text import Tokenizer


def _items(values: Any, what: str) -> Iterator[Any]:
    with suppress(TypeError):
        if isinstance(values, Iterable) and not isinstance(values, (str, bytes)):
            return iter(values)
    raise InputError(f"expected a list of {what}, got {type(values).__name__}")


class LanguageModel:
    """From `onnxite.language_model`. Any number of threads may generate with it at once."""

    def __init__(self, folder: Folder, threads: int | None, precision: str | None) -> None:
        config = read_config(folder)
        self._folder, self._defaults = folder, config.defaults
        self._decoder = Decoder(folder, config, threads, precision)
        self.model = self._decoder.model
        self.context = self._decoder.context
        self.vocabulary = self._decoder.vocabulary
        # The last reader, while nobody uses it. To take it is atomic, so it has one user at most.
        self._idle: deque[Reader] = deque(maxlen=1)

    def tokens(self, ids: Iterable[int], **options: Unpack[Options]) -> Iterator[int]:
        """The tokens that follow `ids`, up to `limit`, a stop token or the end of the context.

        The other options are `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty` and
        `seed`. A start that `ids` shares with the last call's tokens is not read again.
        """
        return self._generate(self._prompt(ids), self._defaults.changed(**options))

    def batch(
        self, prompts: Iterable[Iterable[int]], **options: Unpack[Options]
    ) -> Iterator[tuple[int, int]]:
        """As `tokens`, for several prompts: pairs of a prompt's index and its next token."""
        settings = self._defaults.changed(**options)
        checked = [self._prompt(ids) for ids in _items(prompts, "prompts")]
        ends = [self._end(prompt, settings) for prompt in checked]
        return decode_batch(self._decoder, checked, settings, ends)

    def chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> Iterator[str]:
        """The assistant's answer, in pieces of text. The options are those of `tokens`."""
        return self.text(self.tokens(self._conversation(messages), **options))

    def encode(self, prompt: str | Sequence[Message]) -> list[int]:
        """The ids of a plain text, or of a conversation that awaits the assistant's answer."""
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, adds_special=True)
        return self._conversation(prompt)

    def text(self, tokens: Iterable[int]) -> Iterator[str]:
        """The tokens' text as they come, in whole characters, without the special tokens."""
        return self._tokenizer.pieces(map(self._token, _items(tokens, "token ids")))

    def __repr__(self) -> str:
        return f"<LanguageModel {self._folder.name!r}>"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._folder)

    def _conversation(self, messages: Sequence[Message]) -> list[int]:
        return self._tokenizer.encode(self._template.render(messages), adds_special=False)

    def _token(self, token: Any) -> int:
        is_integer = type(token) is int or isinstance(token, np.integer)
        if not (is_integer and 0 <= int(token) < self.vocabulary):
            last = self.vocabulary - 1
            raise InputError(f"a token id must be an integer from 0 to {last}, got {token!r:.80}")
        return int(token)

    def _prompt(self, ids: Iterable[int]) -> list[int]:
        prompt = list(map(self._token, _items(ids, "token ids")))
        if not prompt:
            raise InputError("the prompt is empty: it needs at least one token")
        if self.context is not None and len(prompt) > self.context:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, and the model's context holds "
                f"{self.context:,}"
            )
        return prompt

    def _end(self, prompt: list[int], settings: Settings) -> float:
        """The longest that the sequence may get. Its last token is never read."""
        end = math.inf if self.context is None else self.context + 1
        return end if settings.limit is None else min(end, len(prompt) + int(settings.limit))

    def _generate(self, prompt: list[int], settings: Settings) -> Iterator[int]:
        room = self._end(prompt, settings) - len(prompt)
        if not room:
            return
        sample = Sampler(settings, prompt, self.vocabulary)
        try:
            reader = self._idle.pop()
        except IndexError:
            reader = Reader(self._decoder)
        try:
            logits = reader.start(prompt)
            while (token := sample(logits)) not in settings.stop:
                yield token
                if not (room := room - 1):
                    return
                logits = reader.read([token])
        finally:
            self._idle.append(reader)


def language_model(
    name: str | os.PathLike[str], threads: int | None = None, precision: str | None = None
) -> LanguageModel:
    """Open a folder of Optimum, transformers.js or onnxruntime-genai, and compile its model.

    `name` is the folder or a model's file in it, on disk or as `hf:OWNER/REPO[/PATH]`. `threads`
    and `precision` are those of `compile`; with no precision, the model runs as its file says.
    """
    return LanguageModel(Folder.named(name), threads, precision)
