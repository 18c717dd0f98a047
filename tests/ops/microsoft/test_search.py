"""The search operators, over tiny decoders."""

import numpy as np
import pytest

import onnxite
from fuzz.tiny_decoders import Decoders
from support.judges import assert_matches, run_onnxruntime
from support.nodes import node_model

WORDS, EOS, PAD = 11, 2, 1
LENGTHS = ["input_ids_", "max_length", "min_length"]
MASKS = ["repetition_penalty", "vocab_mask", "prefix_vocab_mask", "mask_"]
BEAMS = [*LENGTHS, "num_beams", "num_return_sequences", "length_penalty", *MASKS]
WHISPER = [*BEAMS, "prompt", "logits_processor", "", "extra_ids", "temperature"]
GREEDY = [*LENGTHS, *MASKS, "presence_mask", "seed"]
OPERANDS = {"BeamSearch": BEAMS, "WhisperBeamSearch": WHISPER}
TIMESTAMPS = {
    "decoder_start_token_id": 3,
    "translate_token_id": 4,
    "transcribe_token_id": 5,
    "start_of_lm_token_id": 6,
    "no_timestamps_token_id": 7,
    "beginning_timestamp_token_id": 8,
}


def ints(*values):
    return np.array(values, np.int32)


def decoders(words=WORDS, **options):
    return Decoders(np.random.default_rng(1), words, **options)


def random_feed(seed, op, omit=(), words=WORDS):
    rng = np.random.default_rng(seed)
    batch, given, beams = rng.integers(1, 5, 3)
    draw = lambda stop, *shape: rng.integers(stop, size=shape, dtype=np.int32)
    choose = lambda *values: rng.choice(values, 1).astype(np.float32)
    feed = {
        "input_ids_": draw(words, batch, given),
        "max_length": ints(given + rng.integers(2, 12)),
        "min_length": ints(rng.integers(given + 2)),
        "num_beams": ints(beams),
        "num_return_sequences": ints(rng.integers(beams) + 1),
        "length_penalty": choose(0, 0.6, 1, 2),
        "repetition_penalty": choose(0.8, 1, 1.5),
        "vocab_mask": np.sign(draw(9, words)),
        "prefix_vocab_mask": np.sign(draw(4, batch, words)),
        "mask_": np.sign(draw(4, batch, given)),
        "prompt": draw(min(words, 12), batch, given),
        "logits_processor": ints(rng.integers(3) > 0),
        "temperature": choose(0.7, 1, 1.3),
        "seed": draw(1000, 1),
    }
    if op == "WhisperBeamSearch":
        feed["input_ids_"] = rng.standard_normal((batch, 3, 4), np.float32)
        del feed["mask_"]
    names = OPERANDS.get(op, GREEDY[: 7 if op == "GreedySearch" else None])
    return {name: x for name, x in feed.items() if name in names and name not in omit}


def search_model(op, feed, **options):
    order = [name if name in feed else "" for name in OPERANDS.get(op, GREEDY)]
    while not order[-1]:
        order.pop()
    options = {"eos_token_id": EOS, "pad_token_id": PAD, "symbolic": feed} | options
    return node_model(f"com.microsoft:{op}", feed, order=order, **options)


def check_search(op, *, judged=None, omit=(), words=WORDS, runs=12, **options):
    """ONNX Runtime runs the node with the attributes `judged` in place of its own."""
    feeds = [random_feed(seed, op, omit, words) for seed in range(runs)]
    model = search_model(op, feeds[0], **options)
    ours, standard = onnxite.compile(model), search_model(op, feeds[0], **options | (judged or {}))
    for feed in feeds:
        got, want = list(ours.run(feed).values()), run_onnxruntime(standard, feed)
        if len(got) > 2:  # ONNX Runtime does not write the steps that it does not run
            want[2][~got[2].any((1, 2, 3))] = 0
        if op not in OPERANDS:  # nor the tokens after all rows have ended
            ended = np.logical_and.accumulate((got[0] == PAD).all(0)[::-1])[::-1]
            want[0][:, 1:][:, ended[:-1]] = PAD
        for x, y in zip(got, want, strict=True):
            assert_matches(x, y, atol=1e-4)


def test_beam_search_of_gpt():
    check_search("BeamSearch", decoder=decoders().gpt(), outputs=3, no_repeat_ngram_size=2)


@pytest.mark.parametrize("reads_prompt", [True, False])
def test_beam_search_of_t5(reads_prompt):
    """The older encoder also runs the decoder's first step. Caches of one size change nothing."""
    tokens = "?" if reads_prompt else "1"
    check_search(
        "BeamSearch",
        encoder=decoders().encoder(reads_prompt=reads_prompt),
        decoder=decoders(shared=not reads_prompt).decoder(tokens=tokens),
        judged={"decoder": decoders().decoder(tokens=tokens)},
        model_type=1,
        decoder_start_token_id=0,
        early_stopping=int(reads_prompt),
        outputs=2,
        omit=MASKS if reads_prompt else (),
    )


def whisper_graphs(words):
    parts = decoders(words)
    return {"encoder": parts.encoder(audio=True), "decoder": parts.decoder(audio=True)}


def test_whisper_with_timestamps():
    check_search("WhisperBeamSearch", words=64, outputs=3, **whisper_graphs(64), **TIMESTAMPS)


def test_whisper_forces_extra_tokens_and_gives_the_chance_of_silence():
    feed = random_feed(1, "WhisperBeamSearch", omit=[*MASKS, "logits_processor", "temperature"])
    feed["extra_ids"] = ints([7, 9], [6, -1])
    outputs = ["sequences", "", "scores", "", "silence"]
    options = {"outputs": outputs, "no_speech_token_id": 5, "symbolic": (), **whisper_graphs(WORDS)}
    got = onnxite.compile(search_model("WhisperBeamSearch", feed, **options)).run(feed)
    added = got["sequences"][:, 0, feed["prompt"].shape[1] :]
    assert (added[0, :2].tolist(), added[1, 0]) == ([7, 9], 6)
    del feed["extra_ids"]
    model = search_model("WhisperBeamSearch", feed, **options)
    assert_matches(got["silence"], np.exp(run_onnxruntime(model, feed)[1][0, :, 0, 5]))


def test_greedy_search_with_a_first_decoder_and_caches_of_one_size():
    first = Decoders(np.random.default_rng(2), WORDS, shared=True).gpt()
    decoder = decoders(shared=True).gpt()
    check_search("GreedySearch", decoder=decoder, init_decoder=first, no_repeat_ngram_size=3)


@pytest.mark.parametrize("custom", [0, 1])
def test_sampling_draws_what_onnxruntime_does(custom):
    options = {"top_p": 0.8, "temperature": 1.5, "min_tokens_to_keep": 2, "custom": custom}
    check_search("Sampling", decoder=decoders().gpt(), omit=MASKS * custom, **options)


def test_sampling_shuns_present_tokens_and_the_padding_of_the_vocabulary():
    feed = {"input_ids_": ints([3, 4], [5, 6]), "max_length": ints(9)}
    feed["presence_mask"] = 1 - np.eye(WORDS, dtype=np.int32)[[7, 4]]
    options = {"top_p": 0.9, "presence_penalty": 50.0, "vocab_size": WORDS, "symbolic": ()}
    model = search_model("Sampling", feed, decoder=decoders(16).gpt(), outputs=2, **options)
    ours = onnxite.compile(model)
    sequences, filtered = ours(**feed)
    assert sequences[:, 2:].tolist() == [[7] * 7, [4] * 7]
    assert_matches(filtered == np.float32(-1e20), feed["presence_mask"] == 1)
    with pytest.raises(onnxite.OnnxiteError, match="max_length must be more"):
        ours(**feed | {"max_length": ints(2)})
