"""Seeded inputs that resemble what the models meet in use."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.zoo.core import Array, Feed, Hub, open_model, run

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MINILM = Hub("Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9")

SENTENCES = (
    "The ferry left the harbour at seven, an hour before the fog lifted.",
    "Nobody on board had seen the island, though all of them had heard of it.",
    "A baker from the north carried twelve loaves and a borrowed map.",
    "The captain said that the crossing would be dull, and she was wrong.",
    "By noon the wind had turned and the engine had begun to cough.",
    "Two children counted gulls while their father repaired a lantern.",
    "It was a wonderful trip, in spite of the cold and the terrible coffee.",
    "When land came into view, the whole deck fell silent for a minute.",
)

# The first two sentences and a greeting in IPA.
PHONEMES = (
    "ðə fˈɛɹi lˈɛft ðə hˈɑːɹbɚɹ æt sˈɛvən, ɐn ˈaʊɚ bᵻfˌɔːɹ ðə fˈɑːɡ lˈɪftᵻd.",
    "nˈoʊbɑːdi ˌɑːn bˈɔːɹd hæd sˈiːn ðɪ ˈaɪlənd, ðˌoʊ ˈɔːl əv ðˌɛm hæd hˈɜːd ʌv ɪt.",
    "ɡˈʊd mˈɔːɹnɪŋ.",
)


def prose(start: int, count: int) -> str:
    return " ".join(SENTENCES[(start + i) % len(SENTENCES)] for i in range(count))


def pictures(seed: int, batch: int, height: int, width: int) -> Array:
    """Coloured blobs on a smooth ground with some grain: NCHW, in [0, 1]."""
    rng = np.random.default_rng(seed)
    images = []
    for _ in range(batch):
        ground = Image.fromarray(rng.integers(0, 256, (5, 5, 3), dtype=np.uint8))
        image = ground.resize((width, height), Image.Resampling.BICUBIC)
        pen = ImageDraw.Draw(image)
        for _ in range(12):
            x, y = rng.uniform(0, 0.8, 2) * (width, height)
            w, h = rng.uniform(0.05, 0.35, 2) * (width, height)
            shape = pen.ellipse if rng.random() < 0.5 else pen.rectangle
            shape((x, y, x + w, y + h), fill=tuple(rng.integers(0, 256, 3).tolist()))
        images.append(np.asarray(image) / 255 + rng.normal(0, 0.02, (height, width, 3)))
    return _channels_first(np.clip(images, 0, 1))


def printed_text(seed: int, batch: int, height: int, width: int, size: int) -> Array:
    """Lines of dark print, `size` pixels tall, on paper: NCHW, in [0, 1]."""
    rng = np.random.default_rng(seed)
    font = ImageFont.load_default(size)
    images = []
    for _ in range(batch):
        image = Image.new("RGB", (width, height), (245, 243, 236))
        pen = ImageDraw.Draw(image)
        for top in range(size // 8, height - size, 2 * size):
            line = SENTENCES[rng.integers(len(SENTENCES))]
            pen.text((size // 4, top), line, fill=(25, 25, 35), font=font)
        images.append(np.asarray(image) / 255 + rng.normal(0, 0.01, (height, width, 3)))
    return _channels_first(np.clip(images, 0, 1))


def _channels_first(images: Array) -> Array:
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), dtype=np.float32)


def imagenet_scaled(images: Array) -> Array:
    mean = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
    spread = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)
    return (images - mean) / spread


def voice(seed: int, samples: int, rate: int) -> Array:
    """A vowel-like sound: a wavering pitch, three moving formants, syllable beats."""
    rng = np.random.default_rng(seed)
    time = np.arange(samples) / rate
    pitch = rng.uniform(110, 190) * (1 + 0.15 * np.sin(2 * np.pi * 1.7 * time))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    formants = [
        centre * (1 + 0.3 * np.sin(2 * np.pi * rng.uniform(2, 4) * time))
        for centre in (600, 1400, 2600)
    ]
    wave = np.zeros(samples)
    for n in range(1, int(rate / 2 / pitch.max())):
        gain = sum(1 / (1 + ((n * pitch - f) / 90) ** 2) for f in formants)
        wave += gain / n * np.sin(n * phase)
    wave *= 0.55 - 0.45 * np.cos(2 * np.pi * 4 * time)
    wave = 0.4 * wave / np.abs(wave).max() + rng.normal(0, 0.002, samples)
    return wave.astype(np.float32)


def _tokenizer(hub: Hub) -> Tokenizer:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub.file("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def encoder_tokens(hub: Hub, lengths: Sequence[int], start: int = 0) -> Feed:
    """One row of prose per length, with its special tokens, padded on the right."""
    tokenizer = _tokenizer(hub)
    ids = np.zeros((len(lengths), max(lengths)), np.int64)
    mask = np.zeros_like(ids)
    for row, length in enumerate(lengths):
        tokenizer.enable_truncation(length)
        ids[row, :length] = tokenizer.encode(prose(start + row, length)).ids
        mask[row, :length] = 1
    return {"input_ids": ids, "attention_mask": mask}


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{i}.{part}" for i in range(layers) for part in ("key", "value")]


def decoder_feeds(path: Path, hub: Hub, layers: int, heads: int, head_size: int) -> list[Feed]:
    """A prefill, the decode step after it, and a padded batch that extends a past."""
    tokenizer, runtime = _tokenizer(hub), open_model(path)
    past_names = cache_names("past_key_values", layers)

    def step(ids: Array, mask: Array, start: int, stop: int) -> Feed:
        """The inputs for tokens start..stop; the past comes from a real prefill."""
        if start:
            outputs = run(runtime, step(ids, mask, 0, start))
            past = [outputs[name] for name in cache_names("present", layers)]
        else:
            past = [np.zeros((len(ids), heads, 0, head_size), np.float32)] * 2 * layers
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
        return {
            "input_ids": ids[:, start:stop].copy(),
            "attention_mask": mask[:, :stop].copy(),
            "position_ids": positions[:, start:stop].copy(),
            **dict(zip(past_names, past, strict=True)),
        }

    ids = np.array([tokenizer.encode(prose(i, 8)).ids[:65] for i in (0, 3)], np.int64)
    mask = np.ones_like(ids)
    mask[1, :3] = 0
    return [
        step(ids[:1], mask[:1], 0, 64),
        step(ids[:1], mask[:1], 64, 65),
        step(ids, mask, 13, 18),
    ]
