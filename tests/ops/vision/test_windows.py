"""Convolution and pooling: window arithmetic, empty tensors and omitted inputs."""

from tempfile import TemporaryDirectory

import numpy as np
import pytest

import onnxite
from onnxite.tools import peers
from support import assert_agrees, assert_matches, random, run_reference
from support.nodes import Fixed, check, model_and_feed, run


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((4,), {"strides": [2], "pads": [1, 1]}),
        ((5,), {"strides": [3], "dilations": [2], "pads": [4, 1], "output_padding": [2]}),
        ((3,), {"strides": [4], "dilations": [6]}),
        ((2,), {"strides": [5], "pads": [1, 0]}),
        ((3,), {"dilations": [3], "pads": [7, 0]}),
        ((3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ((4, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER", "group": 2}),
        ((3, 2), {"strides": [2, 1], "output_shape": [10, 5], "group": 4}),
        ((2, 1, 3), {"strides": [2, 1, 2]}),
    ],
    ids=str,
)
def test_conv_transpose_places_every_tap(kernel, attributes):
    x = random(2, 4, *[5] * len(kernel))
    bias = random(9 * attributes.get("group", 1))
    check(
        "ConvTranspose", x, Fixed(random(4, 9, *kernel)), Fixed(bias), **attributes, symbolic=True
    )


def test_same_padding_is_never_negative():
    x, one = random(1, 1, 8), Fixed(np.ones((1, 1, 1), np.float32))
    y = run("Conv", x, one, strides=[4], auto_pad="SAME_UPPER")
    np.testing.assert_array_equal(y, x[..., ::4])


def test_conv_transpose_with_weights_fed_at_run_time():
    check("ConvTranspose", random(1, 4, 6), random(4, 3, 5), strides=[2], group=2, symbolic=True)


def test_conv_transpose_keeps_an_infinity_under_its_own_taps():
    x = np.array([[[1, np.inf, 1]]], np.float32)
    y = run("ConvTranspose", x, Fixed(np.ones((1, 1, 3), np.float32)), strides=[2])
    assert y.ravel().tolist() == [1, 1, np.inf, np.inf, np.inf, 1, 1]


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [0, 3, 2, 0], "strides": [2, 3]},
        {"pads": [4, 4, 4, 4], "dilations": [3, 2], "group": 2},
        {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
        {"auto_pad": "VALID", "strides": [4, 1]},
        {"auto_pad": "", "pads": [1, 1, 1, 1]},
    ],
    ids=str,
)
def test_conv_window_arithmetic(attributes):
    weights = random(10, 4 // attributes.get("group", 1), 2, 3)
    check("Conv", random(2, 4, 7, 6), Fixed(weights), **attributes, symbolic=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint8])
@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_indexes_the_first_of_equal_maxima(dtype, storage_order):
    x = np.random.default_rng(0).integers(1, 4, (2, 3, 6, 5)).astype(dtype)
    attributes = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    check(
        "MaxPool",
        x,
        outputs=2,
        storage_order=storage_order,
        symbolic=dtype is np.float32,
        **attributes,
    )


def test_max_pool_never_indexes_padding_that_ties():
    x = np.zeros((1, 1, 3), np.uint8)
    _, indices = run("MaxPool", x, outputs=2, kernel_shape=[2], pads=[1, 1])
    assert indices.ravel().tolist() == [0, 0, 1, 2]


def test_max_pool_indexes_a_nan():
    x = np.array([[[5, np.nan, 1, 2]]], np.float32)
    y, indices = run("MaxPool", x, outputs=2, kernel_shape=[2], strides=[2])
    np.testing.assert_array_equal(y.ravel(), [np.nan, 2])
    assert indices.ravel().tolist() == [1, 3]


@pytest.mark.parametrize("shape", [None, np.array([2, 1, 5, 7])], ids=["inferred", "given"])
def test_max_unpool(shape):
    indices = np.random.default_rng(0).permutation(48)[:12].reshape(2, 1, 2, 3)
    operands = [random(2, 1, 2, 3), indices] + ([] if shape is None else [Fixed(shape)])
    check("MaxUnpool", *operands, kernel_shape=[2, 2], strides=[2, 2], symbolic=True)


def test_max_unpool_refuses_an_index_outside_the_result():
    with pytest.raises(onnxite.OnnxiteError, match="index is out of range"):
        run("MaxUnpool", random(1, 1, 2), np.array([[[0, 3]]]), kernel_shape=[2])


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_pools(p):
    x = random(2, 3, 7, 6)
    check("LpPool", x, p=p, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1)
    check("GlobalLpPool", x, p=p)


@pytest.mark.parametrize(
    ("op", "weights", "attributes", "shape"),
    [
        ("Conv", (8, 3, 3), {}, (0, 8, 3)),
        ("ConvTranspose", (3, 8, 3), {"strides": [2]}, (0, 8, 11)),
        ("MaxPool", None, {"kernel_shape": [2]}, (0, 3, 4)),
        ("GlobalMaxPool", None, {}, (0, 3, 1)),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_an_empty_batch_gives_an_empty_result(op, weights, attributes, shape, symbolic):
    operands = [random(0, 3, 5)] + ([Fixed(random(*weights))] if weights else [])
    assert run(op, *operands, symbolic=symbolic, **attributes).shape == shape


def agrees_at_each_size(op, operands, sizes, **options):
    """ONNX Runtime's answer, or an error where it has one. `operands` makes them for a size.

    The symbolic model is saved and loaded, so it cannot compile again for a freakish size.
    """
    symbolic, _ = model_and_feed(op, operands(sizes[-1]), symbolic=True, **options)
    with TemporaryDirectory() as folder:
        onnxite.compile(symbolic).save(f"{folder}/model.oxt")
        loaded = onnxite.load(f"{folder}/model.oxt")
        for size in sizes:
            static, feed = model_and_feed(op, operands(size), **options)
            try:
                want = peers.load(peers.Peer.ONNXRUNTIME, symbolic)(feed)
            except peers.PeerError:
                want = None
            for run_it in (loaded.run, lambda feed, model=static: onnxite.compile(model).run(feed)):
                if want is None:
                    with pytest.raises(onnxite.OnnxiteError, match=r"larger|empty|nothing"):
                        run_it(feed)
                else:
                    for name, got in run_it(feed).items():
                        assert_matches(got, want[name], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"ceil_mode": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("AveragePool", {"count_include_pad": 1, "opset": 18}),
        ("AveragePool", {"count_include_pad": 1, "opset": 18, "ceil_mode": 1}),
        ("LpPool", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3], "strides": [3]},
        {"kernel_shape": [7], "strides": [2], "pads": [1, 0]},
    ],
    ids=["overhang", "none-or-error"],
)
def test_a_pooling_window_larger_than_its_input(op, options, window):
    agrees_at_each_size(op, lambda n: [random(2, 3, n)], [0, 2, 4, 5, 7], **window, **options)


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "VALID"},
        {"kernel_shape": [2, 3], "strides": [3, 3], "dilations": [2, 2], "storage_order": 1},
    ],
)
def test_a_window_may_overhang_along_one_axis_or_both(window):
    agrees_at_each_size("MaxPool", lambda n: [random(1, 2, 1, n)], [1, 4, 8], outputs=2, **window)


def test_a_quantized_window_larger_than_its_input():
    scale, zero = Fixed(np.array(1, np.float32)), Fixed(np.array(0, np.uint8))
    operands = np.array([[[40, 80]]], np.uint8), scale, zero, scale, zero
    window = {"kernel_shape": [3], "strides": [3]}
    assert run("com.microsoft:QLinearAveragePool", *operands, **window) == [[[60]]]
    assert run("com.microsoft:QLinearAveragePool", *operands, count_include_pad=1, **window) == 40


@pytest.mark.parametrize("op", ["Conv", "ConvInteger", "QLinearConv"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_refuses_a_window_larger_than_its_input(op, stride):
    def operands(n):
        x, w = (np.ones((1, 1, m, m), "f4" if op == "Conv" else "u1") for m in (n, 3))
        codes = [Fixed(np.array(1, np.float32)), Fixed(np.array(0, np.uint8))]
        return [x, *codes, Fixed(w), *codes, *codes] if op == "QLinearConv" else [x, Fixed(w)]

    agrees_at_each_size(op, operands, [2, 3], strides=[stride, stride])


def test_a_deformable_window_may_overhang():
    operands = random(1, 2, 2, 2), Fixed(random(3, 2, 3, 3)), random(1, 18, 1, 1)
    check("DeformConv", *operands, strides=[2, 2])


def test_padding_that_leaves_nothing_is_an_error():
    weights = Fixed(random(1, 1, 2))
    agrees_at_each_size("ConvTranspose", lambda n: [random(1, 1, n), weights], [1, 2], pads=[1, 1])
    unpooled = lambda n: [random(1, 1, n), np.zeros((1, 1, n), np.int64)]
    agrees_at_each_size("MaxUnpool", unpooled, [0, 1], kernel_shape=[2], strides=[2])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_a_global_pool_refuses_an_empty_image(op):
    agrees_at_each_size(op, lambda n: [random(1, 2, 3, n)], [0, 1])


@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv_with_groups_and_offsets_off_the_map(masked):
    operands = [random(1, 4, 4, 5), Fixed(random(2, 2, 2, 2)), 3 * random(1, 16, 2, 4)]
    operands += [None, random(1, 8, 2, 4)] if masked else [random(2)]
    attributes = {"strides": [2, 1], "pads": [1, 0, 0, 1], "dilations": [1, 2]}
    check(
        "DeformConv",
        *operands,
        group=2,
        offset_group=2,
        judge=run_reference,
        **attributes,
        symbolic=True,
    )


def test_deform_conv_reads_zero_at_absurd_offsets():
    offset = np.array([1e30, -np.inf, np.inf], np.float32).reshape(1, 1, 3)
    assert not run("DeformConv", random(1, 1, 3), Fixed(random(1, 1, 1)), offset).any()


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "sampling_ratio"), [(10, 0), (16, 0), (16, 2)])
def test_roi_align_with_regions_outside_inverted_and_absent(mode, opset, sampling_ratio):
    rois = np.array([[1, 2, 13, 9], [-9, -7, 5, 30], [8, 8, 3, 3], [40, 40, 50, 50]], np.float32)
    operands = random(2, 3, 6, 7), rois, np.array([1, 0, 1, 0])
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "mode": mode}
    model, feed = model_and_feed(
        "RoiAlign",
        operands,
        opset=opset,
        symbolic=True,
        sampling_ratio=sampling_ratio,
        **attributes,
    )
    if opset == 16 and not sampling_ratio:  # ONNX Runtime cannot count samples below zero
        rois[2] = 3
    assert_agrees(model, feed, feed | {"in1_": rois[:0], "in2_": operands[2][:0]})


@pytest.mark.parametrize("name", ["pads", "strides", "dilations"])
def test_an_attribute_that_would_overflow_positions_is_refused(name):
    values = [2**62, 1, 1, 1] if name == "pads" else [2**62, 1]
    conv = lambda x, w: onnxite.ops.conv(x, w, **{name: values})
    with pytest.raises(onnxite.ShapeError, match="too large"):
        onnxite.trace(conv, x="f32[1, 2, h, w]", w="f32[2, 2, 3, 3]")
