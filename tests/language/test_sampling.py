"""The sampler draws from the distribution that sorting all the logits defines."""

import numpy as np
import pytest

from onnxite import InputError, RunError
from onnxite.language.sampling import Sampler
from onnxite.language.settings import Settings

SIZE, DRAWS = 1003, 6000
LOGITS = np.random.default_rng(0).standard_normal(SIZE).astype(np.float32) * 3
LOGITS[[-1, -2, 0]] = LOGITS.max() + np.array([0.5, -0.3, -0.6])  # at the blocks' edges
LOGITS[100:200] = -np.inf


def sampler(prompt=(0,), **options):
    return Sampler(Settings().changed(**{"seed": 0} | options), list(prompt), SIZE)


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    p = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    p /= p.sum()
    p[(np.cumsum(p) - p >= top_p) | (p < min_p * p[0])] = 0
    return np.bincount(order, p / p.sum(), len(logits))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 3.0, "top_k": 50},
        {"temperature": 2.0, "top_k": 1000},
        {"top_k": 10**30},
        {"top_p": 0.3},
        {"top_p": 0.9, "temperature": 1.5},
        {"min_p": 0.1},
        {"top_p": 0.8, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.7},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution(options):
    sample, expected = sampler(**options), probabilities(LOGITS, **options) * DRAWS
    counts = np.bincount([sample(LOGITS) for _ in range(DRAWS)], minlength=SIZE)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-300},
        {"temperature": 1e-300, "top_k": 5},
        {"top_k": 1},
        {"top_p": 0},
        {"top_p": 1e-9},
        {"min_p": 1},
    ],
    ids=str,
)
def test_the_extremes_are_greedy(options):
    sample = sampler(**options)
    assert {sample(LOGITS) for _ in range(50)} == {LOGITS.argmax()}


def test_the_highest_temperature_still_leaves_out_the_impossible():
    sample = sampler(temperature=1e300)
    tokens = [sample(LOGITS) for _ in range(500)]
    assert np.isfinite(LOGITS[tokens]).all() and len(set(tokens)) > 300


@pytest.mark.parametrize("shift", [0, -30])
def test_the_penalty_lowers_each_seen_token_once(shift):
    logits, seen = LOGITS + np.float32(shift), [SIZE - 1, SIZE - 1]
    sample = sampler(seen, temperature=0, repetition_penalty=1.25)
    for _ in range(40):
        lowered = logits.copy()
        lowered[seen] = np.where(logits < 0, logits * 1.25, logits / 1.25)[seen]
        seen.append(sample(logits))
        assert seen[-1] == lowered.argmax()


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize(
    ("where", "value"), [(517, np.nan), (-1, np.nan), (3, np.inf), (..., -np.inf), (..., np.nan)]
)
def test_logits_that_are_not_finite_are_an_error(options, where, value):
    logits = LOGITS.copy()
    logits[where] = value
    with pytest.raises(RunError, match="NaN or infinite"):
        sampler(**options)(logits)


def test_a_seed_repeats_and_no_seed_does_not():
    def draws(seed):
        sample = sampler(temperature=2.0, seed=seed)
        return [sample(LOGITS) for _ in range(30)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(None) != draws(None)


def test_half_precision_logits_are_sampled():
    sample = sampler(top_k=3)
    assert {sample(LOGITS.astype(np.float16)) for _ in range(200)} == {*np.argsort(LOGITS)[-3:]}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"temperature": 10**400},
        {"temperature": "1"},
        {"top_k": 1.5},
        {"top_k": True},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"limit": -1},
        {"seed": -1},
        {"stop": "end"},
        {"stop": [1.0]},
        {"topk": 1},
    ],
    ids=lambda options: str(options)[:30],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Settings().changed(**options)
