"""BeamSearch and WhisperBeamSearch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import float32
from onnxite.errors import ModelError, UnsupportedError
from onnxite.graph import Tensor, bind, compute, cond, require
from onnxite.ops.control.subgraphs import Subgraph
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.search import decoders
from onnxite.ops.microsoft.search.beams import Beams
from onnxite.ops.microsoft.search.generation import (
    Choice,
    Text,
    generate,
    last_logits,
    length_limit,
)
from onnxite.ops.microsoft.search.scores import Rules, Timestamps, forced
from onnxite.ops.reductions.normalization import log_softmax, softmax
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import scalar
from onnxite.symbolic import as_index

_GPT, _T5, _WHISPER = range(3)


@onnx_op("WhisperBeamSearch", domain=DOMAIN)
def whisper_beam_search(
    input_ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None,
    num_beams: Tensor,
    num_return_sequences: Tensor,
    length_penalty: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    decoder_input_ids: Tensor | None = None,
    logits_processor: Tensor | None = None,
    cross_qk_layer_head: Tensor | None = None,
    extra_decoding_ids: Tensor | None = None,
    temperature: Tensor | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = _WHISPER,
    decoder_start_token_id: int = -1,
    early_stopping: int = 0,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    translate_token_id: int = -1,
    transcribe_token_id: int = -1,
    start_of_lm_token_id: int = -1,
    no_speech_token_id: int = -1,
    no_timestamps_token_id: int = -1,
    beginning_timestamp_token_id: int = -1,
    decoder_output_cross_qk: int = 0,
    outputs: int = 1,
) -> tuple[Tensor | None, ...]:
    """Open in the spec: as BeamSearch. `extra_decoding_ids` are forced with a score of 0, and
    `non_speech_probs` come from the prompt's last position; ONNX Runtime does neither on a CPU.
    `cross_qk` is refused, as there.
    """
    if decoder_output_cross_qk:
        raise UnsupportedError("decoder_output_cross_qk is not supported")
    require(model_type in (_GPT, _T5, _WHISPER), f"model_type {model_type} is unknown")
    require(min(eos_token_id, pad_token_id) >= 0, "eos_token_id or pad_token_id is negative")
    limit, pad, start = length_limit(max_length), pad_token_id, decoder_start_token_id
    width = bind(scalar(num_beams), num_beams, likely=4)
    count = bind(scalar(num_return_sequences), num_return_sequences, likely=1)
    require(as_index(width) > 0, "num_beams must be positive")
    require(sym.within(count - 1, width), "num_return_sequences must be from 1 to num_beams")
    if model_type == _GPT:
        first = init_decoder or decoder
        model = decoders.gpt(input_ids, attention_mask, first, decoder, width, limit, pad)
    elif encoder is None:
        raise ModelError(f"model_type {model_type} needs an encoder")
    elif model_type == _T5:
        model = decoders.t5(input_ids, attention_mask, encoder, decoder, width, limit, pad, start)
    else:
        model = decoders.whisper(
            input_ids, decoder_input_ids, encoder, decoder, width, limit, start
        )

    batch = input_ids.shape[0]
    masks = vocab_mask, prefix_vocab_mask
    rules = Rules(
        batch, width, eos_token_id, min_length, repetition_penalty, no_repeat_ngram_size, *masks
    )
    timestamps = Timestamps(
        beginning_timestamp_token_id,
        eos_token_id,
        never=(no_timestamps_token_id, start_of_lm_token_id),
        only_before=(start, translate_token_id, transcribe_token_id),
    )
    is_timed = (
        model_type == _WHISPER
        and logits_processor is not None
        and sym.equal(scalar(logits_processor), 1)
    )
    penalty = scalar(1.0 if length_penalty is None else length_penalty, float32)
    beams = Beams(batch, width, eos_token_id, pad, penalty, early_stopping == 1)

    def choose(logits: Tensor, text: Text, states: list[Tensor]) -> Choice:
        plain = rules.apply(log_softmax(logits), text, temperature)
        (scores,) = cond(is_timed, lambda: [timestamps.apply(plain, text)], lambda: [plain])
        if extra_decoding_ids is not None:
            scores = forced(scores, text, extra_decoding_ids, batch, width)
        choice = beams.step(scores, text, states)
        return choice if outputs > 2 else replace(choice, record=None)

    sequences, states, sums = generate(model, choose, beams.initial(limit), limit, pad, vocab_size)
    scores = silence = None
    if sums is not None:
        steps, _, words = sums.shape
        scores = compute([steps, batch, width, words], lambda s, b, k, w: sums[s, b * width + k, w])
    if outputs > 4:
        chances = softmax(last_logits(model.results[0], batch * width, vocab_size))
        known = sym.within(no_speech_token_id, chances.shape[1])
        require(known, "no_speech_token_id is out of range")
        silence = compute([batch], lambda item: chances[item * width, no_speech_token_id])
    return *beams.best(sequences, states, count), scores, None, silence


@onnx_op("BeamSearch", domain=DOMAIN)
def beam_search(
    *inputs: Any, model_type: int = _GPT, outputs: int = 1, **attributes: Any
) -> tuple[Tensor | None, ...]:
    """Open in the spec: a banned token scores the least finite float, and `scores` is 0 for steps
    after the last. Only Whisper reads `decoder_input_ids`. Without `early_stopping`, when an item
    ends may depend on the items before it in the batch, as in ONNX Runtime. Caches of a fixed
    size follow their beams, and `vocab_size` cuts the logits short; its CPU kernel does neither.
    """
    return whisper_beam_search(*inputs, model_type=model_type, outputs=outputs, **attributes)[:3]
