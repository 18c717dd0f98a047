"""Fourier transforms and filter banks."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxite
from support import assert_agrees, assert_matches, make_model, random
from support.nodes import assert_folded_and_run, node_model


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1]


def as_parts(z):
    return np.stack([z.real, z.imag], axis=-1)


@pytest.mark.parametrize("n", [1, 12, 67, 400, 2 * 101, 2**16])
def test_static_lengths(n):
    x = random(2, n, 2, dtype=np.float64)
    model = onnxite.compile(make_model([make_node("DFT", ["x"], ["y"])], {"x": x}, ["y"]))
    assert_matches(model(x), as_parts(np.fft.fft(as_complex(x))), rtol=0, atol=1e-10)


def test_a_constant_signal():
    x = random(1, 70, 2)
    assert_folded_and_run("DFT", [x], as_parts(np.fft.ifft(as_complex(x))), inverse=1)


@pytest.mark.parametrize("inverse", [0, 1])
def test_one_sided_with_run_time_length_and_axis(inverse):
    x = random(5, 9, 1 + inverse)
    node = make_node("DFT", ["x", "n", "axis"], ["y"], onesided=1, inverse=inverse)
    inputs = {"x": x, "n": np.array(1), "axis": np.array(0)}
    model = onnxite.compile(make_model([node], inputs, ["y"], symbolic=["x"]))
    for n, axis in (1, 0), (7, 1), (16, 1), (30, 0), (4096, 1):
        if inverse:
            want = np.fft.irfft(as_complex(x), n, axis)[..., None]
        else:
            want = as_parts(np.fft.rfft(x[..., 0], n, axis))
        assert_matches(model(x, np.array(n), np.array(axis)), want)
    assert model(x[:0], np.array(4), np.array(-2)).size == 0
    for n, axis, message in (0, 0, "must be positive"), (4, 2, "last axis"), (4, 3, "out of range"):
        with pytest.raises(onnxite.OnnxiteError, match=message):
            model(x, np.array(n), np.array(axis))


@pytest.mark.parametrize("operands", [["window"], ["", "length"], ["window", "length"]])
def test_stft(operands):
    constants = {"step": np.int64(160), "window": random(400), "length": np.int64(400)}
    node = make_node("STFT", ["x", "step", *operands], ["y"])
    signals = [random(2, n, 1) for n in (1000, 400)]
    model = onnxite.compile(make_model([node], {"x": signals[0]}, ["y"], constants, symbolic=["x"]))
    window = constants["window"] if "window" in operands else 1
    for x in signals:
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, axis=1)[:, ::160]
        assert_matches(model(x), as_parts(np.fft.rfft(frames * window)))
    with pytest.raises(onnxite.OnnxiteError, match="longer than the signal"):
        model(random(2, 399, 1))


def test_mel_weight_matrix():
    names = ["bins", "length", "rate", "low", "high"]
    rows = [(80, 400, 16000, 0, 8000), (20, 16, 8192, 20, 4000), (5, 511, 44100, 300, 9000)]
    types = [np.int64] * 3 + [np.float32] * 2
    feeds = [dict(zip(names, map(np.array, row, types), strict=True)) for row in rows]
    assert_agrees(make_model([make_node("MelWeightMatrix", names, ["y"])], feeds[0], ["y"]), *feeds)


def test_any_length_that_arrives_at_run_time():
    model = onnxite.compile(node_model("DFT", {"x": random(2, 5, 2)}, opset=20))
    for n in (1, 2, 3, 16, 257, 1000, 1024, 20_011):
        x = random(2, n, 2)
        want = np.fft.fft(x.astype(np.float64) @ [1, 1j])
        assert_matches(model(x), np.stack([want.real, want.imag], -1).astype(np.float32))
