"""`onnxite chat`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxite
from onnxite.cli import common
from onnxite.cli.precision import Precision
from onnxite.errors import InputError

if TYPE_CHECKING:
    from onnxite.language import LanguageModel
    from onnxite.language.settings import Options


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def _questions() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if question := input("> " if sys.stdin.isatty() else "").strip():
                yield question


def _answer(model: LanguageModel, messages: list[dict[str, str]], options: Options) -> str:
    """Shown as it comes. Ctrl-C cuts it short."""
    ids = model.encode(messages)
    tokens, times, pieces = model.tokens(ids, **options), [time.perf_counter()], []

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    with suppress(KeyboardInterrupt):
        for piece in model.text(timed()):
            pieces.append(piece)
            common.say(piece, end="")
            sys.stdout.flush()
    print(flush=True)
    count = len(times) - 1
    figures = [f"{count} token{'s' * (count != 1)}"]
    if count > 1:
        figures.append(f"{(count - 1) / (times[-1] - times[1]):.1f} tokens/s")
    if count:
        figures.append(f"the first after {times[1] - times[0]:.2f} s")
    if model.context is not None and len(ids) + count > model.context:
        figures.append("and the context is full")
    common.complain(f"[{', '.join(figures)}]")
    return "".join(pieces)


def chat(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, a file in one, or hf:OWNER/REPO.")
    ],
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="Answer this, and end.")
    ] = None,
    system: Annotated[str | None, _option("TEXT", "The system message.")] = None,
    limit: Annotated[int | None, _option("N", "The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, _option("T", "0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, _option("K", "Keep the K likeliest; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _option("P", "Keep the likeliest that sum to P.")] = None,
    min_p: Annotated[float | None, _option("P", "Keep those P times the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, _option("R", "1 is no penalty.")] = None,
    seed: Annotated[int | None, _option("N", "For answers that repeat.")] = None,
    precision: Precision = None,
    threads: common.Threads = None,
) -> None:
    """Talk with a language model.

    Each line of input is a turn. Ctrl-C cuts an answer short, and Ctrl-D ends. Sampling follows the
    model's own defaults, but for the options given.

    \b
    Examples:
      onnxite chat hf:HuggingFaceTB/SmolLM2-135M-Instruct
      onnxite chat folder/onnx/model_q4.onnx --prompt "Why is the sky blue?" --temperature 0.7
    """
    from onnxite.language.settings import Settings

    options: Options = {
        "limit": limit,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    Settings().changed(**options)  # a bad value should not wait for a download and a compile
    if prompt is not None and not prompt.strip():
        raise InputError("the prompt is empty")
    model = onnxite.language_model(source, threads, precision)
    messages = [] if system is None else [{"role": "system", "content": system}]
    for question in _questions() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": _answer(model, messages, options)})
