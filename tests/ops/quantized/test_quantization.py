"""The standard quantization operators, and the integer and blocked tiles under them."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import onnxite
from onnxite.api import compile_with
from onnxite.cpu.chains.nodes import Chain
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.driver.options import Options
from onnxite.driver.pipeline import optimize
from onnxite.frontend import import_model
from onnxite.ops.quantized.gguf import _FORMATS
from onnxite.target import TARGETS, host, host_features
from support import assert_agrees, assert_matches, make_model, random, run_reference
from support.arrays import I8, U8, codes, scales
from support.emulation import runner

RUNNABLE = [
    "host",
    *[n for n in ("x86-64-v3", "x86-64-v2") if TARGETS[n].features <= host_features()],
]


def contractions(model):
    graph = optimize(import_model(model), Options(host()))
    links = [link.node for n in graph.body.walk() if isinstance(n, Chain) for link in n.links]
    return [n for n in (*graph.body.walk(), *links) if isinstance(n, PackedProduct)]


def assert_right(model, *feeds, target="host", **tolerance):
    """The checked build also shows that no access is out of bounds."""
    ours = compile_with(model, target=target, checked=True)
    for feed in feeds:
        for got, want in zip(ours.run(feed).values(), run_reference(model, feed), strict=True):
            assert_matches(got, want, **tolerance)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("left", "right"), [(U8, I8), (I8, U8)])
def test_integer_matmul_is_exact_at_an_odd_depth(target, left, right):
    weights = {"b": codes(right, 37, 83), "za": codes(left), "zb": codes(right, 83, seed=1)}
    node = make_node("MatMulInteger", ["a", "b", "za", "zb"], ["y"])
    model = make_model([node], {"a": codes(left, 1, 37)}, ["y"], weights)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    assert len(contractions(model)) == 1
    assert_right(model, *[{"a": codes(left, rows, 37)} for rows in (0, 1, 7, 300)], target=target)


@pytest.mark.parametrize("target", RUNNABLE)
def test_pairs_of_extreme_products_do_not_saturate(target):
    a, b = np.full((9, 64), 255, U8), np.tile(np.array([-128, 127], I8), (64, 20))
    model = make_model([make_node("MatMulInteger", ["a", "b"], ["y"])], {"a": a}, ["y"], {"b": b})
    assert_right(model, {"a": a}, target=target)


@pytest.mark.parametrize("target", RUNNABLE[:2])
def test_every_operand_and_size_of_an_integer_matmul_may_arrive_at_run_time(target):
    def feed(batch, rows, depth, columns):
        return {
            "a": codes(I8, batch, rows, depth),
            "b": codes(U8, depth, columns),
            "za": codes(I8, batch, rows, 1, seed=1),
            "zb": codes(U8, columns, seed=1),
        }

    example = feed(1, 1, 1, 1)
    model = make_model(
        [make_node("MatMulInteger", list(example), ["y"])], example, ["y"], symbolic=example
    )
    sizes = [(2, 5, 1, 3), (1, 9, 30, 70), (3, 2, 0, 4), (1, 1, 7, 17)]
    assert_right(model, *[feed(*size) for size in sizes], target=target)


@pytest.mark.parametrize("target", RUNNABLE[:2])
@pytest.mark.parametrize(
    ("channels", "filters", "window"),
    [
        (3, 20, {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
        (1, 16, {"dilations": [2, 2], "pads": [2, 2, 2, 2]}),
        (10, 34, {"group": 2, "pads": [1, 1, 1, 1]}),
        (18, 18, {"group": 18, "pads": [1, 1, 1, 1]}),
        (32, 24, {"pads": [1, 1, 1, 1]}),
    ],
)
def test_integer_convolution_pads_with_the_zero_point(target, channels, filters, window):
    feed = {"x": codes(U8, 2, channels, 7, 9), "zx": np.array(99, U8)}
    weights = {"w": codes(U8, filters, channels // window.get("group", 1), 3, 3), "zw": codes(U8)}
    node = make_node("ConvInteger", ["x", "w", "zx", "zw"], ["y"], **window)
    assert_right(make_model([node], feed, ["y"], weights), feed, target=target)


def residual_block(dtype, zero):
    """Scales are powers of two, so the float reference is exact too."""
    weights = {
        "w": codes(I8, 16, 16, 3, 3) // 8,
        "sw": (2.0 ** -(np.arange(16) % 3 + 7)).astype(np.float32),
        "zw": np.zeros(16, I8),
        "s": np.float32(1 / 32),
        "z": np.array(zero, dtype),
    }
    steps = [
        make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        make_node("DequantizeLinear", ["q", "s", "z"], ["d"]),
        make_node("DequantizeLinear", ["w", "sw", "zw"], ["f"], axis=0),
        make_node("Conv", ["d", "f"], ["c"], pads=[1, 1, 1, 1]),
        make_node("Add", ["c", "d"], ["r"]),
        make_node("QuantizeLinear", ["r", "s", "z"], ["y"]),
    ]
    feed = {"x": random(1, 16, 6, 11)}
    return make_model(steps, feed, ["y", "q"], weights), feed


@pytest.mark.parametrize("target", RUNNABLE[:2])
@pytest.mark.parametrize(("dtype", "zero"), [(U8, 0), (U8, 120), (I8, -128), (I8, 5)])
def test_a_float_convolution_of_dequantized_tensors_runs_on_their_codes(target, dtype, zero):
    model, feed = residual_block(dtype, zero)
    (product,) = contractions(model)
    assert (product.total.dtype.name, product.output.dtype.numpy) == ("int32", dtype)
    assert_right(model, feed, target=target)


@pytest.mark.parametrize("target", ["aarch64", "aarch64-dotprod", "x86-64-v3-vnni"])
def test_other_cpus_give_the_same_codes(target, tmp_path):
    model, feed = residual_block(U8, 120)
    outputs = runner(target, model, tmp_path)(feed)
    for got, want in zip(outputs, run_reference(model, feed), strict=True):
        assert_matches(got, want)


@pytest.mark.parametrize(("left", "right"), [("int4", "uint4"), ("uint2", "int4")])
def test_products_of_codes_narrower_than_a_byte(left, right):
    left, right = getattr(ml_dtypes, left), getattr(ml_dtypes, right)
    weights = {
        "b": codes(right, 22, 40),
        "s": np.float32(0.5),
        "za": codes(left),
        "zb": codes(right),
    }
    steps = [
        make_node("DequantizeLinear", ["a", "s", "za"], ["u"]),
        make_node("DequantizeLinear", ["b", "s", "zb"], ["v"]),
        make_node("MatMul", ["u", "v"], ["y"]),
    ]
    feed = {"a": codes(left, 5, 22)}
    assert_right(make_model(steps, feed, ["y"], weights, opset=25), feed)


def test_scales_that_vary_along_the_sum_stay_inside_it():
    weights = {"b": codes(I8, 24, 40), "sa": scales(24), "sb": scales(24, seed=1)}
    steps = [
        make_node("DequantizeLinear", ["a", "sa"], ["u"], axis=1),
        make_node("DequantizeLinear", ["b", "sb"], ["v"], axis=0),
        make_node("MatMul", ["u", "v"], ["y"]),
    ]
    feed = {"a": codes(I8, 5, 24)}
    assert_right(make_model(steps, feed, ["y"], weights), feed)


def test_a_float_sum_too_long_for_int32_does_not_wrap():
    feed, weights = {"a": np.full((2, 70_000), 255, U8)}, {"b": np.full((70_000, 8), -128, I8)}
    steps = [
        make_node("DequantizeLinear", ["a", "s"], ["u"]),
        make_node("DequantizeLinear", ["b", "s"], ["v"]),
        make_node("MatMul", ["u", "v"], ["y"]),
    ]
    assert_right(make_model(steps, feed, ["y"], weights | {"s": np.float32(1)}), feed, rtol=1e-3)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    ("dtype", "block", "symmetric"), [(ml_dtypes.int4, 32, True), (U8, 128, False)]
)
def test_blocked_weights_stay_packed_for_any_number_of_rows(target, dtype, block, symmetric):
    depth, columns = 1216, 75
    blocks = -(-depth // block)
    zeros = np.zeros((blocks, columns), dtype) if symmetric else codes(dtype, blocks, columns)
    weights = {"w": codes(dtype, depth, columns), "s": scales(blocks, columns), "z": zeros}
    steps = [
        make_node("DequantizeLinear", ["w", "s", "z"], ["f"], axis=0, block_size=block),
        make_node("MatMul", ["x", "f"], ["y"]),
    ]
    model = make_model(steps, {"x": random(1, depth)}, ["y"], weights)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    (product,) = contractions(model)
    assert product.operands[0].constant.nbytes < 2 * depth * columns
    feeds = [{"x": random(rows, depth)} for rows in (1, 2, 5, 6, 7, 270)]
    assert_right(model, *feeds, target=target, atol=1e-3)


def test_quantizing_saturates_beyond_int32_and_sends_nan_to_the_lowest_code():
    x = np.array([np.nan, np.inf, -np.inf, 1e20, -1e20, 2.5, 3.5], np.float32)
    weights = {"s": np.float32(1), "z": np.int8(3)}
    model = make_model(
        [make_node("QuantizeLinear", ["x", "s", "z"], ["y"])], {"x": x}, ["y"], weights
    )
    assert onnxite.compile(model).run({"x": x})["y"].tolist() == [-128, 127, -128, 127, -128, 5, 7]


def test_dynamic_quantization_of_any_shape():
    node = make_node("DynamicQuantizeLinear", ["x"], ["y", "s", "z"])
    model = make_model([node], {"x": random(1, 1, 1)}, ["y", "s", "z"], symbolic=["x"])
    inputs = [random(2, 5, 77), np.abs(random(1, 1, 3)), -np.abs(random(3, 1, 16))]
    assert_agrees(model, *[{"x": x} for x in (*inputs, np.zeros((1, 2, 3), np.float32))])


def test_scales_of_the_wrong_length_are_refused_at_run_time():
    feed = {"x": codes(U8, 2, 5), "s": scales(4)}
    model = make_model(
        [make_node("DequantizeLinear", ["x", "s"], ["y"])], feed, ["y"], symbolic=feed
    )
    with pytest.raises(onnxite.OnnxiteError, match="one for each position on axis 1"):
        onnxite.compile(model).run(feed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", _FORMATS)
def test_gguf_formats_decode_random_bytes_as_the_reference_does(name):
    elements, size, _ = _FORMATS[name]
    node = make_node(
        "DequantizePacked", ["x"], ["y"], format=f"gguf:{name}", shape=[4, 2 * elements]
    )
    feed = {"x": codes(U8, 8 * size)}
    assert_right(make_model([node], feed, ["y"], opset=29), feed, rtol=0, atol=0)


@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.parametrize("form", [{"bits": 3}, {"radix": 3, "group_size": 39}])
def test_unpack_undoes_pack(word, form):
    steps = [
        make_node("Pack", ["x"], ["p"], axis=0, output_type=word, **form),
        make_node("Unpack", ["p", "n"], ["y"], axis=0, **form),
    ]
    feeds = [{"x": codes(U8, n, 3) % 3, "n": np.array(n)} for n in (0, 1, 100)]
    assert_right(make_model(steps, feeds[0], ["p", "y"], opset=29, symbolic=["x"]), *feeds)
