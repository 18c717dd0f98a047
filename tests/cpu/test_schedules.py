"""Each schedule, at sizes around its edges, on each width of vector, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import onnxite
from onnxite import ops
from onnxite.driver.compiler import build, stage_text
from onnxite.driver.options import Options
from onnxite.ops.reductions.normalization import instance_norm
from onnxite.runtime.executable import Executable
from onnxite.target import TARGETS, host
from support import assert_matches, random

# LLVM splits vectors that are wider than the CPU's, so every shape of schedule runs anywhere.
SHAPES = {
    name: replace(
        host(),
        vector_bytes=target.vector_bytes,
        vector_registers=target.vector_registers,
        address_registers=target.address_registers,
        l2_bytes=target.l2_bytes,
    )
    for name, target in TARGETS.items()
    if target.is_basic
}
every_target = pytest.mark.parametrize("target", SHAPES.values(), ids=SHAPES)


def runner(function, target, **types):
    """Runs on one thread and on three, which must give the same bits."""
    program = build(onnxite.trace(function, **types), Options(target))
    one, three = (Executable(program, threads, 1 << 32) for threads in (1, 3))

    def run(*arrays):
        (result,), (again,) = one.call(arrays), three.call(arrays)
        assert result.tobytes() == again.tobytes()
        return result

    run.schedules = " ".join(kernel.schedule for kernel in program.plan.kernels)
    return run


def convolve(x, w, pad=0, stride=1, group=1):
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    patches = sliding_window_view(x, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    patches = patches.reshape(len(x), group, -1, *patches.shape[2:])
    with np.errstate(invalid="ignore"):
        y = np.einsum("ngchwij,gfcij->ngfhw", patches, w.reshape(group, -1, *w.shape[1:]))
    return y.reshape(len(x), -1, *y.shape[3:]).astype(np.float32)


@every_target
@pytest.mark.parametrize(("depth", "columns"), [(2, 17), (33, 100), (2500, 70)])
def test_product_with_constant_weights(target, depth, columns):
    w = random(depth, columns) / np.float32(depth**0.5)
    run = runner(lambda x: ops.relu(ops.matmul(x, ops.constant(w))), target, x=f"f32[n, {depth}]")
    assert "tiles" in run.schedules
    for rows in (0, 1, 2, 5, 6, 7, 9, 300):
        x = random(rows, depth)
        assert_matches(run(x), np.maximum(x @ w, 0))


@every_target
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_product_of_inputs_of_any_size(target, dtype):
    run = runner(ops.matmul, target, a=f"{dtype}[g, m, k]", b=f"{dtype}[g, k, n]")
    for m, k, n in [(1, 1, 1), (3, 0, 5), (7, 9, 0), (13, 40, 15), (50, 17, 65), (9, 130, 161)]:
        a, b = random(2, m, k, dtype=dtype), random(2, k, n, dtype=dtype)
        assert_matches(run(a, b), a @ b)


@every_target
@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "stride", "group"),
    [
        (3, 20, 7, 2, 1),
        (19, 37, 3, 2, 1),
        (24, 36, 1, 1, 3),
        (21, 21, 3, 1, 21),
        (8, 16, 5, 2, 8),
        (20, 20, 7, 1, 20),
    ],
)
def test_convolution(target, channels, filters, kernel, stride, group):
    w, pad = random(filters, channels // group, kernel, kernel) / kernel, kernel // 2
    options = {"pads": [pad] * 4, "strides": [stride] * 2, "group": group}
    conv = lambda x: ops.conv(x, ops.constant(w), **options)
    run = runner(conv, target, x=f"f32[n, {channels}, h, w]")
    for batch, height, width in [(1, 1, 1), (2, 7, 18), (1, 35, 33)]:
        x = random(batch, channels, height, width)
        assert_matches(run(x), convolve(x, w, pad, stride, group))


@every_target
@pytest.mark.parametrize("pad", [0, 1])
def test_winograd_stays_within_its_stated_error(target, pad):
    w = random(70, 45, 3, 3) / np.float32((45 * 9) ** 0.5)
    run = runner(
        lambda x: ops.conv(x, ops.constant(w), pads=[pad] * 4), target, x="f32[n, 45, h, w]"
    )
    assert "winograd" in run.schedules
    for batch, height, width in [(1, 3, 3), (2, 6, 9), (1, 30, 27)]:
        x = random(batch, 45, height, width)
        assert_matches(run(x), convolve(x, w, pad), rtol=0, atol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
def test_winograd_spreads_no_nan_or_infinity(bad):
    w = random(48, 48, 3, 3) / 50
    run = runner(lambda x: ops.conv(x, ops.constant(w), pads=[1] * 4), host(), x="f32[1, 48, h, w]")
    assert "winograd" in run.schedules
    x = random(1, 48, 16, 16)
    x[0, 5, 6, 9] = bad
    assert_matches(run(x), convolve(x, w, 1), atol=1e-4)


def assert_no_leak(run, x, w, group=1):
    """Each output is as near the truth as its own window's terms allow."""
    scale = np.sqrt(convolve(np.square(x, dtype=float) / 1e30, w * w, 1, 1, group)) * 1e15
    assert (abs(run(x) - convolve(x, w, 1, 1, group)) <= 2e-4 * scale).all()


@every_target
@pytest.mark.parametrize(("size", "block"), [("h, w", "4x4"), ("10, 2", "2x2")])
def test_winograd_keeps_an_outlier_to_its_own_windows(target, size, block):
    w = random(64, 90, 3, 3) / 30
    conv = lambda x: ops.conv(x, ops.constant(w), pads=[1] * 4)
    run = runner(conv, target, x=f"f32[16, 90, {size}]")
    assert f"winograd F({block}" in run.schedules
    x = random(16, 90, 10, 9 if block == "4x4" else 2)
    for i, image in enumerate(x):  # at each place in a block, and of each size
        image[5 * i, 2 + i // 4, i % 4 % x.shape[3]] = 10.0 ** (1 + i)
    assert_no_leak(run, x, w)
    x[:, :, :6, 1:] = -9999  # a raster's no-data value
    assert_no_leak(run, x, w)


def test_winograd_weighs_a_channel_by_its_filters():
    w, x = random(96, 48, 3, 3) / 20, random(1, 96, 12, 12)
    w[48:, 7] /= 1e6
    x[0, 48 + 7] *= 1e6  # loud, but of no more account than the rest
    x[0, 48 + 9, 5, 5] = 1e6
    conv = lambda x: ops.conv(x, ops.constant(w), pads=[1] * 4, group=2)
    run = runner(conv, host(), x="f32[1, 96, h, w]")
    assert "winograd" in run.schedules
    assert_no_leak(run, x, w, group=2)


@pytest.mark.parametrize(("unread", "by_winograd"), [(1, True), (24, False)])
def test_a_channel_that_a_filter_ignores_excuses_no_outlier(unread, by_winograd):
    w, x = random(64, 48, 3, 3) / 20, random(1, 48, 12, 12)
    w[32:, :unread] = w[:32, -unread:] = 0
    x[0, 0], x[0, 30, 5, 5] = -1e9, 1e6
    run = runner(lambda x: ops.conv(x, ops.constant(w), pads=[1] * 4), host(), x="f32[1, 48, h, w]")
    assert ("winograd" in run.schedules) == by_winograd
    assert_no_leak(run, x, w)


def test_an_outlier_under_a_tap_of_zeros_disturbs_nothing():
    w, x = random(64, 48, 3, 3) / 20, random(1, 48, 12, 12)
    w[32:] *= np.pad([[1]], 1)
    x[0, 1, ::2, ::2] = 1e6
    run = runner(lambda x: ops.conv(x, ops.constant(w), pads=[1] * 4), host(), x="f32[1, 48, h, w]")
    assert_no_leak(run, x, w)


@every_target
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_and_softmax(target, axis):
    total = runner(lambda x: ops.reduce_sum(x, [axis]), target, x="f32[m, n]")
    softmax = runner(lambda x: ops.softmax(x, axis=axis), target, x="f32[m, n]")
    assert "lanes" in softmax.schedules
    for shape in [(1, 1), (3, 15), (17, 16), (5, 65), (130, 257)]:
        x = random(*shape)
        assert_matches(total(x), x.sum(axis, keepdims=True))
        assert_matches(softmax(x), np.exp(x) / np.exp(x).sum(axis, keepdims=True))


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("x86-64-v4", "%zmm"),
        ("x86-64-v3", "vfmadd231ps"),
        ("x86-64-v2", "mulps"),
        ("aarch64", "fmla"),
    ],
)
def test_each_target_gets_its_own_vector_instructions(name, instruction):
    graph = onnxite.trace(lambda x: ops.matmul(x, ops.constant(random(64, 64))), x="f32[n, 64]")
    assert instruction in stage_text(graph, Options(TARGETS[name]), "asm")


def test_equal_kernels_compile_once_and_share_memory():
    def layers(x):
        for seed in range(8):
            x = ops.relu(ops.matmul(x, ops.constant(random(512, 512, seed=seed))))
        return x

    plan = build(onnxite.trace(layers, x="f32[4, 512]"), Options(host())).plan
    assert len(plan.kernels) == 8
    assert len({kernel.function for kernel in plan.kernels}) == 1
    assert plan.slots == 4  # the output, scratch, and two that take turns


@every_target
@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
def test_transposing_map(target, dtype):
    turn = lambda x, y: ops.transpose(x, [0, 2, 1]) + y
    run = runner(turn, target, x=f"{dtype}[g, m, n]", y=f"{dtype}[g, n, m]")
    assert "transposing" in run.schedules
    for m, n in [(1, 1), (0, 4), (16, 32), (17, 15), (50, 67)]:
        x, y = (np.abs(random(2, *shape) * 30).astype(dtype) for shape in ((m, n), (n, m)))
        assert_matches(run(x, y), x.transpose(0, 2, 1) + y)


def test_the_size_of_an_image_chooses_for_or_against_winograd():
    w = random(128, 128, 3, 3) / np.float32((128 * 9) ** 0.5)
    shrunk = lambda x: ops.conv(
        x, ops.constant(np.eye(128, dtype="f")[..., None, None]), strides=[32] * 2
    )
    run = runner(
        lambda x: ops.conv(shrunk(x), ops.constant(w), pads=[1] * 4), host(), x="f32[1, 128, h, w]"
    )
    assert "winograd" in run.schedules and "or if" in run.schedules
    for height, width in [(33, 1), (290, 260)]:
        x = random(1, 128, height, width)
        assert_matches(run(x), convolve(x[..., ::32, ::32], w, 1), rtol=0, atol=1e-4)


@every_target
def test_a_few_filters_share_each_pixel(target):
    w = random(3, 40, 5, 5) / 30
    widened = lambda x: ops.conv(x, ops.constant(np.ones((40, 1, 1, 1), "f")))  # channels-last
    run = runner(lambda x: ops.conv(widened(x), ops.constant(w)), target, x="f32[n, 1, h, w]")
    for shape in [(1, 1, 5, 5), (2, 1, 9, 27)]:
        x = random(*shape)
        assert_matches(run(x), convolve(x.repeat(40, 1), w), atol=1e-4)


def test_a_statistic_of_each_channel_never_walks_across_memory():
    w, ones = random(128, 2, 1, 1), ops.constant(np.ones(128, "f"))
    norm = lambda x: instance_norm(ops.conv(x, ops.constant(w), strides=[4, 4]), ones, ones)
    run = runner(
        lambda x: ops.conv(norm(x), ops.constant(w[None, :, 0])), host(), x="f32[n, 2, h, w]"
    )
    assert "128 x" in run.schedules and ") x" not in run.schedules
    for shape in [(1, 2, 9, 30), (2, 2, 170, 90)]:
        y = convolve(x := random(*shape), w, stride=4)
        y = (y - y.mean((2, 3), keepdims=True)) / np.sqrt(y.var((2, 3), keepdims=True) + 1e-5) + 1
        assert_matches(run(x), convolve(y, w[None, :, 0]), atol=1e-3)


def test_threads_share_the_depth_of_a_product_with_few_results():
    bias = random(22)
    run = runner(
        lambda a, b: ops.matmul(a, b) + ops.constant(bias), host(), a="f32[9, k]", b="f32[k, 22]"
    )
    assert run.schedules.count("tiles") == 2
    for depth in (0, 1, 2048, 2049, 9000):
        a, b = random(9, depth), random(depth, 22, seed=1)
        assert_matches(run(a, b), a @ b + bias, atol=1e-3)


def test_the_gate_of_each_channel_is_not_computed_for_each_pixel():
    w = random(20, 32)
    gated = lambda x, z: x * ops.reshape(ops.sigmoid(ops.matmul(z, ops.constant(w))), [1, 32, 1, 1])
    run = runner(gated, host(), x="f32[1, 32, 9, 9]", z="f32[1, 20]")
    assert ": 1 rows" in run.schedules
    x, z = random(1, 32, 9, 9), random(1, 20)
    assert_matches(run(x, z), x / (1 + np.exp(-z @ w))[..., None, None])
