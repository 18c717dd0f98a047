"""Greedy tokens in float32, beside those of a plain loop on Onnxite and on ONNX Runtime."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import onnxite
from benchmarks.borrowed import open_session

TOKENS = 100
PROMPT = "The lighthouse keeper opened the door, and there stood"
OTHER_PROMPT = "Here are three facts about the Moon."  # its neighbour in a batch

Feeds = dict[str, NDArray[Any]]


def _plain_loop(run: Callable[[Feeds], Feeds], inputs: Sequence[str], past: Feeds, ids: list[int]):
    """It passes the whole cache in and out."""
    sequence, length = list(ids), 0
    for _ in range(TOKENS):
        feeds = past | {
            "input_ids": np.array([sequence[length:]]),
            "attention_mask": np.ones((1, len(sequence)), np.int64),
            "position_ids": np.arange(length, len(sequence))[None],
            "use_cache_branch": np.array([length > 0]),
        }
        outputs = run({name: feeds[name] for name in inputs})
        past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
        length = len(sequence)
        sequence.append(int(outputs["logits"][0, -1].argmax()))
    return sequence[len(ids) :]


def _empty_past(folder: Path, shapes: Mapping[str, Sequence[Any]]) -> Feeds:
    def head_size(declared: Any) -> int:
        if isinstance(declared, int):
            return declared
        return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"][
            "head_size"
        ]

    return {
        name: np.zeros((1, shape[1], 0, head_size(shape[3])), np.float32)
        for name, shape in shapes.items()
        if name.startswith("past_key_values")
    }


def check(path: Path, threads: int) -> bool:
    """`path` is a model's file, in its folder."""
    model = onnxite.language_model(path, threads=threads)
    ids = model.encode(PROMPT)
    session = open_session(onnxruntime, str(path), threads)
    shapes = {x.name: x.shape for x in session.get_inputs()}
    past, names = _empty_past(path.parent, shapes), [x.name for x in session.get_outputs()]
    theirs = lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))
    expected = _plain_loop(theirs, list(shapes), past, ids)

    options = {"limit": TOKENS, "temperature": 0, "repetition_penalty": 1, "stop": ()}
    batch = model.batch([model.encode(f"{OTHER_PROMPT} {PROMPT}"), ids], **options)
    found = {
        "tokens": list(model.tokens(ids, **options)),
        "batch": [token for index, token in batch if index == 1],
        "run loop": _plain_loop(
            onnxite.compile(path, threads=threads).run, list(shapes), past, ids
        ),
    }
    verdicts = []
    for way, tokens in found.items():
        same = next((at for at, x in enumerate(tokens) if x != expected[at]), len(tokens))
        verdicts.append(f"{way} {same}")
    print(f"{path}: of ONNX Runtime's {TOKENS} ({len(set(expected))} distinct): ", end="")
    print(", ".join(verdicts), flush=True)
    return all(tokens == expected for tokens in found.values())
