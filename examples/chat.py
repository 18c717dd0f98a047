"""Chat with SmolLM2, which streams its answer token by token.

    pip install 'onnxite[hub]' 'tokenizers>=1'
    python examples/chat.py                              # a conversation; Ctrl-D ends it
    python examples/chat.py "Why is the sky blue?"       # one answer

One compiled model serves both the prompt and each new token: its lengths are symbolic.
"""

import argparse
import sys
import time
from collections.abc import Iterator

import numpy as np

import onnxite

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|im_end|>"


def turn(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}{END}\n"


class Decoder:
    """A causal language model, with the keys and values of all that it has read."""

    def __init__(self, model: onnxite.Model) -> None:
        self.model, self.length = model, 0
        self.past = {
            info.name: np.zeros((1, info.shape[1], 0, info.shape[3]), info.dtype)
            for info in model.inputs
            if info.name.startswith("past_key_values.")
        }

    def read(self, tokens: list[int]) -> int:
        """The likeliest token to follow these."""
        length = self.length + len(tokens)
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(self.length, length)[None],
        }
        outputs = self.model.run(feeds | self.past)
        self.past = {n: outputs[n.replace("past_key_values", "present")] for n in self.past}
        self.length = length
        return int(outputs["logits"][0, -1].argmax())

    def answer(self, prompt: list[int], end: int, limit: int) -> Iterator[int]:
        token = self.read(prompt)
        for _ in range(limit):
            if token == end:
                return
            yield token
            token = self.read([token])


def questions() -> Iterator[str]:
    while True:
        try:
            yield input("> ")
        except EOFError:
            return


def main() -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Chat with SmolLM2.")
    parser.add_argument("question", nargs="?")
    parser.add_argument("--model", help="an ONNX export with a KV cache; by default the hub's")
    parser.add_argument("--limit", type=int, default=256, help="tokens in one answer")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    path = options.model or hf_hub_download(REPOSITORY, "onnx/model.onnx")
    decoder = Decoder(onnxite.compile(path))

    unread = turn("system", "You are a helpful assistant.")
    for question in [options.question] if options.question else questions():
        prompt = tokenizer.encode(f"{unread}{turn('user', question)}<|im_start|>assistant\n").ids
        text, times = tokenizer.decode_stream(), []
        for token in decoder.answer(prompt, tokenizer.token_to_id(END), options.limit):
            print(text.step(token) or "", end="", flush=True)
            times.append(time.perf_counter())
        print()
        if len(times) > 1:
            print(f"[{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens/s]", file=sys.stderr)
        unread = f"{END}\n"


if __name__ == "__main__":
    main()
