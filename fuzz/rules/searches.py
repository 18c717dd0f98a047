"""Text generation over tiny decoders."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuzz.judge import Noise, need
from fuzz.program import RUNS, Draft, Value, sizes
from fuzz.rules.registry import rule
from fuzz.tiny_decoders import WIDTH, Decoders

_SEARCHES = ("BeamSearch", "BeamSearch", "WhisperBeamSearch", "GreedySearch", "Sampling")
# The judge moves the logits by far more than they round, and so rejects a search with a near tie.
_MARGIN = Noise(1e-4)


@rule(0.3)
def search(g: Draft, _: Value) -> Value:
    need(all(node.op_type not in _SEARCHES for node in g.nodes))  # each is slow to compile
    op = g.choice(_SEARCHES)
    words, batch, given = g.randint(9, 20), g.dim(3, 1), g.dim(3, 1)
    head = g.input([g.rng.standard_normal((WIDTH, words))] * RUNS, np.float32)
    head.noise = [_MARGIN] * RUNS
    parts = Decoders(g.rng, words, head=head.name)
    shapes = list(zip(sizes(batch), sizes(given), strict=True))
    ids = g.input([g.rng.integers(words, size=shape) for shape in shapes], np.int32)
    count = lambda n: g.operand([n], np.int32)
    factor = lambda *options: g.operand([g.choice(options)], np.float32) if g.flag() else None
    limit, repetition = max(sizes(given)) + g.randint(2, 5), factor(0.8, 1.5)
    allowed = g.operand(g.rng.permutation(words) > 1, np.int32) if g.flag() else None
    attributes: dict[str, Any] = {
        "eos_token_id": g.randrange(words),
        "pad_token_id": g.randrange(words),
        "no_repeat_ngram_size": g.choice([0, 0, 2, 3]),
        "decoder": parts.gpt(),
    }
    if op == "Sampling":
        attributes |= {"top_p": g.uniform(0.3, 0.95), "custom": g.flag(), "min_tokens_to_keep": 1}
    if "Beam" not in op:  # ONNX Runtime leaves unwritten what follows the end of all rows
        inputs = [ids, count(limit), count(limit - 1), repetition, allowed]
        return g.op(f"com.microsoft.{op}", *inputs, **attributes)
    beams, prompt, is_audio = g.randint(1, 3), None, op == "WhisperBeamSearch"
    if is_audio or g.flag():
        attributes |= {
            "encoder": parts.encoder(audio=is_audio, reads_prompt=is_audio or g.chance(0.5)),
            "decoder": parts.decoder(audio=is_audio),
            "model_type": 1 + is_audio,
            "decoder_start_token_id": g.randrange(words),
        }
    if is_audio:
        features = [g.rng.standard_normal((rows, 2, WIDTH)) for rows in sizes(batch)]
        prompt, ids = ids if g.flag() else None, g.input(features, np.float32)
    counts = map(count, (limit, g.randrange(limit), beams, g.randint(1, beams)))
    inputs = [ids, *counts, factor(0, 0.6, 2), repetition, allowed, None, None, prompt]
    attributes["early_stopping"] = g.flag()
    return g.choice(g.ops(f"com.microsoft.{op}", 2, *inputs, **attributes))
