"""How each engine generates greedily. An engine is imported only in its own process."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engines import OURS
from benchmarks.language.catalog import GGUF, INT4

Prompts = list[list[int]]  # of one length


class Onnxite:
    def __init__(self, home: Path, threads: int) -> None:
        import onnxite

        self._model = onnxite.language_model(home / INT4, threads=threads)

    def steps(self, prompts: Prompts, count: int) -> Iterator[object]:
        """An item for each token of every prompt. The first reads the prompts."""
        options = {"limit": count, "temperature": 0, "stop": ()}
        if len(prompts) == 1:
            return self._model.tokens(prompts[0], **options)
        return itertools.islice(self._model.batch(prompts, **options), 0, None, len(prompts))


class Genai:
    def __init__(self, home: Path, threads: int, **search: int) -> None:
        import onnxruntime_genai

        self._genai, self._search = onnxruntime_genai, search
        config = onnxruntime_genai.Config(str(home / INT4))
        session = f'{{"session_options": {{"intra_op_num_threads": {threads}}}}}'
        config.overlay(f'{{"model": {{"decoder": {session}}}}}')
        self._model = onnxruntime_genai.Model(config)

    def steps(self, prompts: Prompts, count: int) -> Iterator[object]:
        length = len(prompts[0]) + count + 1
        parameters = self._genai.GeneratorParams(self._model)
        sizes = {"max_length": length, "min_length": length, "batch_size": len(prompts)}
        search = self._search if len(prompts) == 1 else {}  # it cannot read a batch in chunks
        parameters.set_search_options(do_sample=False, **sizes, **search)
        generator = self._genai.Generator(self._model, parameters)

        def generate() -> Iterator[object]:
            generator.append_tokens(np.array(prompts, np.int32))
            while True:
                generator.generate_next_token()
                yield generator.get_next_tokens()

        return generate()


class Llama:
    """Through its C interface, which adds the least Python and takes batches."""

    def __init__(self, home: Path, threads: int, flash: bool) -> None:
        import llama_cpp as llama

        self._quiet = llama.llama_log_callback(lambda *_: None)
        llama.llama_log_set(self._quiet, None)
        llama.llama_backend_init()
        self._llama, self._threads, self._flash = llama, threads, flash
        defaults = llama.llama_model_default_params()
        self._model = llama.llama_model_load_from_file(bytes(home / GGUF), defaults)
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {home / GGUF}")
        self._words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._sizes, self._context, self._batch = None, None, None

    def steps(self, prompts: Prompts, count: int) -> Iterator[object]:
        self._reserve(len(prompts), len(prompts[0]) + count)

        def generate() -> Iterator[object]:
            start, unread = 0, prompts
            while True:
                chosen = self._read(start, unread)
                yield chosen
                start, unread = start + len(unread[0]), [[token] for token in chosen]

        return generate()

    def _reserve(self, rows: int, length: int) -> None:
        llama = self._llama
        if self._sizes != (rows, length):
            if self._context:
                llama.llama_free(self._context)
                llama.llama_batch_free(self._batch)
            options = llama.llama_context_default_params()
            options.n_ctx = options.n_batch = rows * length
            options.n_seq_max = rows
            options.n_threads = options.n_threads_batch = self._threads
            options.flash_attn_type = int(self._flash)
            self._context = llama.llama_init_from_model(self._model, options)
            self._sizes, self._batch = (rows, length), llama.llama_batch_init(rows * length, 0, 1)
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)

    def _read(self, start: int, rows: Prompts) -> list[int]:
        batch, width = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        for at, token in enumerate(itertools.chain(*rows)):
            row, column = divmod(at, width)
            batch.token[at], batch.pos[at], batch.logits[at] = token, start + column, False
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
        lasts = range(width - 1, batch.n_tokens, width)
        for at in lasts:
            batch.logits[at] = True
        if status := self._llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = (self._llama.llama_get_logits_ith(self._context, at) for at in lasts)
        return [int(np.ctypeslib.as_array(x, (self._words,)).argmax()) for x in logits]


class Engine(NamedTuple):
    title: str
    package: str
    load: type
    ways: dict[str, dict[str, Any]]  # its settings that are tried; the best counts


ENGINES = {
    OURS: Engine("Onnxite", "onnxite", Onnxite, {"": {}}),
    "genai": Engine(
        "onnxruntime-genai",
        "onnxruntime-genai",
        Genai,
        {"whole": {}, "chunks": {"chunk_size": 256}},
    ),
    "llama": Engine(
        "llama.cpp",
        "llama-cpp-python",
        Llama,
        {"flash": {"flash": True}, "plain": {"flash": False}},
    ),
}
