"""The older operators of `com.microsoft`."""

import numpy as np
import pytest

from onnxite import OnnxiteError
from support.judges import assert_matches
from support.nodes import Fixed, check, check_feeds, run

MS = "com.microsoft:"


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


def integers(high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(0, high, shape).astype(dtype)


@pytest.mark.parametrize("kind", [Fixed, np.asarray])
@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER"])
def test_conv_transpose_with_dynamic_pads(kind, auto_pad):
    operands = floats(2, 4, 3, 5), floats(4, 3, 3, 2), kind(np.array([1, 0, 2, 1])), floats(6)
    window = {"strides": [2, 1], "group": 2, "output_padding": [1, 0], "auto_pad": auto_pad}
    check(MS + "ConvTransposeWithDynamicPads", *operands, **window)


@pytest.mark.parametrize("sides", [(7,), (4, 5), (3, 2, 5)])
def test_max_pool_with_mask(sides):
    mask, rank = integers(4, 1, 3, *sides, dtype=np.int32), len(sides)
    window = {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank}
    check(MS + "MaxpoolWithMask", floats(2, 3, *sides), mask, symbolic=True, **window)


def test_products_of_16_bits_wrap():
    a, b = (integers(2**16, *shape, dtype=np.int16) for shape in ((2, 3, 40), (40, 9)))
    check(MS + "MatMulInteger16", a, b)


@pytest.mark.parametrize(("kind", "size"), [(0, 32), (1, 32), (2, 64)])
def test_matmul_fp_q4(kind, size):
    """ONNX Runtime has the kernel only for AVX-512."""
    a, codes, scales = floats(3, 100), integers(16, 5, 128 // size, size), floats(5, 128 // size, 1)
    zeros = integers(16, *scales.shape)
    runs = codes.reshape(5, -1, 2, 16)
    packed = (runs[:, :, 0] | runs[:, :, 1] << 4).reshape(5, -1, size // 2)
    blob = np.concatenate([scales.view(np.uint8), *[zeros] * (kind == 1), packed], 2)
    weights = ((codes - (zeros if kind == 1 else 8)) * scales).reshape(5, -1)[:, :100]
    operands = a, Fixed(blob.astype(np.uint8).ravel()), Fixed(np.array([100, 5]))
    got = run(MS + "MatMulFpQ4", *operands, blk_quant_type=kind)
    assert_matches(got, (a @ weights.T).astype(np.float32), atol=1e-4)


@pytest.mark.parametrize("attributes", [{"size": 3, "step": 2, "dim": 1}, {"size": 4}])
def test_unfold(attributes):
    check(MS + "UnfoldTensor", floats(2, 8, 4), symbolic=True, **attributes)


def test_sample_op():
    check(MS + "SampleOp", floats(2, 3))


def test_dynamic_time_warping():
    costs = [floats(9, 14), floats(1, 1), floats(6, 1), integers(2, 7, 7, dtype=np.float32)]
    check_feeds(MS + "DynamicTimeWarping", [{"x": x} for x in [*costs, floats(0, 3)]])


@pytest.mark.parametrize("size", [1, 3])
def test_repeated_ngrams_are_banned(size):
    feeds = [{"x": integers(3, 4, length), "scores": floats(4, 5)} for length in (20, 0, 1, 2, 3)]
    check_feeds(MS + "NGramRepeatBlock", feeds, ngram_size=size)


def test_bifurcation_detector():
    rng, feeds = np.random.default_rng(0), []
    for _ in range(200):
        source, current = (rng.integers(0, 3, rng.integers(0, 9)) for _ in range(2))
        start = rng.integers(0, len(source) + 1, 1)
        predicted = np.append(source[start[0] :], 1)
        predicted += rng.random(len(predicted)) < 0.2
        feeds.append({"source": source, "current": current, "start": start, "next": predicted})
    symbolic = ("source", "current", "next")
    check_feeds(MS + "BifurcationDetector", feeds, outputs=2, symbolic=symbolic, min_ngram_size=2)


WORDS = np.array([[1, 2, 3, 4, 5], [3, 0, 0, 0, 0], [2, 4, 0, 1, 0]], np.int32)
EMBEDDING = floats(7, 1, 2, 3), floats(7), floats(6, 3)


def test_word_embedding():
    check(MS + "WordConvEmbedding", WORDS, *EMBEDDING, symbolic=True, conv_window_size=2)
    assert not run(MS + "WordConvEmbedding", WORDS * 0, *EMBEDDING).any()


@pytest.mark.parametrize(("ways", "has_layer"), [(1, False), (2, True)])
def test_attentive_lstm(ways, has_layer):
    cell = floats(4, 2, 3), floats(ways, 20, 3 + (2 if has_layer else 6)), floats(ways, 20, 5)
    states = floats(ways, 2, 5), -floats(ways, 2, 5), floats(ways, 15)
    attention = floats(ways, 5, 4), floats(ways, 6, 4), floats(ways, 4), floats(2, 3, 6)
    operands = [*cell, floats(ways, 40), np.int32([4, 2]), *states, *attention, np.int32([2, 3])]
    operands += [floats(ways, 11, 2)] * has_layer
    options = {"direction": "bidirectional", "clip": 0.7} if ways == 2 else {"input_forget": 1}
    check(MS + "AttnLSTM", *operands, outputs=3, hidden_size=5, **options)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("NGramRepeatBlock", [np.array([[-1]]), floats(1, 4)], {"ngram_size": 1}, "out of range"),
        ("WordConvEmbedding", [WORDS * 2, *EMBEDDING], {}, "out of range"),
        ("BifurcationDetector", [np.array([3])] * 4, {}, "one more prediction"),
        ("MatMulFpQ4", [floats(1, 4), np.uint8([0] * 21), np.array([4, 2])], {}, "wrong shape"),
        ("ConvTransposeWithDynamicPads", [*[floats(1, 1, 2)] * 2, np.array([2, 1])], {}, "nothing"),
    ],
)
def test_bad_data_is_refused(op, operands, attributes, message):
    with pytest.raises(OnnxiteError, match=message):
        run(MS + op, *operands, **attributes)
