"""Tokens are ONNX Runtime's, however the stream is cut, shared or batched."""

import functools
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import onnxite
from onnxite.language.reader import CHUNK
from support.language import CONTEXT, WORDS, judged, prompt_of, write_folder

KINDS = ["optimum", "positionless", "merged", "genai"]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return functools.cache(
        lambda kind: onnxite.language_model(write_folder(tmp_path_factory.mktemp(kind), kind), 2)
    )


@pytest.fixture
def model(opened):
    return opened("optimum")


@pytest.fixture
def runs(monkeypatch):
    """The shape of the ids in each run."""
    shapes, run = [], onnxite.Stream.run

    def counted(stream, feeds):
        shapes.append(feeds["input_ids"].shape)
        return run(stream, feeds)

    monkeypatch.setattr(onnxite.Stream, "run", counted)
    return shapes


def greedy(model, prompt, limit):
    return list(model.tokens(prompt, limit=limit, stop=()))


def answers(pairs, count):
    pairs = list(pairs)
    return [[token for index, token in pairs if index == i] for i in range(count)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [1, 7, CHUNK + 1, CHUNK + 30])
def test_greedy_tokens_are_onnx_runtimes(opened, kind, length):
    prompt = prompt_of(length, seed=length)
    expected = judged(prompt, 30, kind)
    assert len(set(expected)) > 5
    assert greedy(opened(kind), prompt, 30) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_may_extend_repeat_or_leave_the_last(opened, kind):
    first = prompt_of(20)
    longer = first + judged(first, 5, kind) + prompt_of(6, 1)
    for prompt in first, longer, longer, first[:12] + prompt_of(4, 2), first[:3], prompt_of(9, 3):
        assert greedy(opened(kind), prompt, 5) == judged(prompt, 5, kind)


def test_a_prompt_is_read_in_chunks_and_only_once(model, runs):
    prompt = prompt_of(CHUNK + 10, 4)
    answer = greedy(model, prompt, 3)
    assert runs == [(1, CHUNK), (1, 10), (1, 1), (1, 1)]
    runs.clear()
    greedy(model, [*prompt, *answer, 5, 6], 1)
    assert runs == [(1, 3)]


def test_two_generators_take_turns(model):
    prompts = prompt_of(10), prompt_of(10)[:6] + prompt_of(3, 1)
    greedy(model, prompts[0], 2)
    both = zip(*[model.tokens(x, limit=12, stop=()) for x in prompts], strict=True)
    assert [list(x) for x in zip(*both, strict=True)] == [judged(x, 12) for x in prompts]


def test_an_abandoned_generator_leaves_its_work_and_a_paused_one_goes_on(model, runs):
    prompt, expected = prompt_of(15, 5), judged(prompt_of(15, 5), 8)
    assert list(islice(model.tokens(prompt, stop=()), 4)) == expected[:4]
    runs.clear()
    paused = model.tokens(prompt, limit=8, stop=())
    assert next(paused) == expected[0] and runs == [(1, 1)]
    assert greedy(model, prompt[:5], 4) == judged(prompt[:5], 4)
    assert list(paused) == expected[1:]


def test_an_interrupt_just_after_a_run_spoils_nothing(model, monkeypatch):
    prompt, run = prompt_of(9, 6), onnxite.Stream.run
    tokens = model.tokens(prompt, stop=())
    longer = [*prompt, next(tokens), 3]

    def interrupted(stream, feeds):
        run(stream, feeds)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(onnxite.Stream, "run", interrupted)
        next(tokens)
    assert greedy(model, longer, 6) == judged(longer, 6)


def test_threads_share_a_model(model):
    prompts = [prompt_of(8) + prompt_of(i, i) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: greedy(model, x, 15), prompts))
    assert found == [judged(x, 15) for x in prompts]


def test_a_stop_token_ends_the_answer_and_is_left_out(model):
    expected = judged([1, 2], 10)
    assert list(model.tokens([1, 2], stop=[expected[6]])) == expected[: expected.index(expected[6])]
    assert greedy(model, [1, 2], 0) == []


@pytest.mark.parametrize("kind", ["optimum", "genai"])
def test_generation_ends_with_the_context(opened, kind):
    prompt = prompt_of(CONTEXT - 2)
    assert greedy(opened(kind), prompt, None) == judged(prompt, 3, kind)


def test_the_penalty_counts_the_prompt_and_the_answer(model):
    def choose(logits, sequence):
        logits[sequence] = np.where(logits < 0, logits * 2, logits / 2)[sequence]
        return logits.argmax()

    prompt = prompt_of(100)
    found = list(model.tokens(prompt, limit=30, stop=(), repetition_penalty=2))
    assert found == judged(prompt, 30, choose=choose) != judged(prompt, 30)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [(5, 5, 5), (9, 1, 20, 9), (4,), ()], ids=str)
def test_a_batch_gives_each_prompt_its_own_answer(opened, kind, lengths):
    prompts = [prompt_of(length, seed) for seed, length in enumerate(lengths)]
    found = answers(opened(kind).batch(prompts, limit=12, stop=()), len(prompts))
    assert found == [judged(x, 12, kind) for x in prompts]


@pytest.mark.parametrize("kind", ["optimum", "genai"])
def test_a_batch_is_one_run_a_step_and_drops_what_has_ended(opened, kind, runs):
    prompts = [prompt_of(n, n) for n in (CONTEXT - 3, 3, 11, 6, 8)]
    whole = [judged(x, min(25, CONTEXT + 1 - len(x)), kind) for x in prompts]
    stop = {whole[1][8], whole[2][12], whole[3][16]}
    expected = [x[: next((i for i, t in enumerate(x) if t in stop), None)] for x in whole]
    assert answers(opened(kind).batch(prompts, limit=25, stop=stop), 5) == expected
    rows = [rows for rows, _ in runs[runs.index((5, 1)) :]]
    assert len(rows) < 25 and rows == sorted(rows, reverse=True) and rows[-1] < 4


def test_equal_prompts_in_a_batch_are_sampled_apart(model):
    options = {"limit": 20, "stop": (), "temperature": 3.0, "seed": 7}
    first, second = answers(model.batch([[1, 2]] * 2, **options), 2)
    assert list(model.tokens([1, 2], **options)) == first != second


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ([0] * (CONTEXT + 1), f"{CONTEXT + 1} tokens.*context holds {CONTEXT}"),
        ([1, WORDS], f"from 0 to {WORDS - 1}, got {WORDS}"),
        ([-1], "got -1"),
        ([1.0], "integer"),
        (np.ones((1, 3), np.int64), "integer"),
        ("Hi", "list of token ids"),
        (5, "list of token ids"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_bad_prompt_is_refused_at_the_call(model, prompt, message):
    with pytest.raises(onnxite.InputError, match=message):
        model.tokens(prompt)
    with pytest.raises(onnxite.InputError, match=message):
        model.batch([[1], prompt])
