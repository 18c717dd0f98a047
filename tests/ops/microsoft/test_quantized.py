"""ONNX Runtime's quantized operators, and models from its quantizers, against itself."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxite
from support import assert_agrees, make_model, random, run_onnxruntime
from support.arrays import I8, U8, codes, scales
from support.nodes import node_model


def microsoft(op, feed, weights, order=None, **options):
    return node_model(f"com.microsoft:{op}", feed, weights, order=order, symbolic=(), **options)


def assert_same_codes(model, feed):
    """Implementations round their intermediate values differently, which rarely moves a code."""
    (got,), (want,) = onnxite.compile(model).run(feed).values(), run_onnxruntime(model, feed)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert len(np.unique(want)) > 4
    difference = np.abs(got.astype(int) - want)
    assert difference.max() <= 1
    assert difference.mean() < 0.02


def pair(name, scale, zero, dtype=U8):
    return {f"{name}_scale": np.float32(scale), f"{name}_zero": np.array(zero, dtype)}


def small_weights(*shape):
    """Without VNNI, ONNX Runtime saturates on weights of the full range."""
    return codes(I8, *shape) // 2


@pytest.mark.parametrize(
    ("name", "y_scale", "attributes"),
    [
        ("QLinearSigmoid", 1 / 200, {}),
        ("QLinearLeakyRelu", 0.031, {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", 0.011, {"channels_last": 1}),
        ("QLinearAveragePool", 0.023, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("QLinearSoftmax", 1 / 256, {"axis": 2, "opset_": 13}),
        ("QLinearSoftmax", 1 / 256, {"axis": 2, "opset_": 11}),
    ],
)
def test_unary(name, y_scale, attributes):
    feed = {"x": codes(U8, 2, 6, 5, 7)}
    weights = pair("x", 0.037, 120) | pair("y", y_scale, 0 if "Softmax" in name else 40)
    assert_same_codes(microsoft(name, feed, weights, **attributes), feed)


@pytest.mark.parametrize("name", ["QLinearAdd", "QLinearMul", "QLinearWhere", "QLinearConcat"])
def test_binary(name):
    feed = {"a": codes(I8, 3, 40), "b": codes(I8, 1, 40)}
    weights = pair("a", 0.021, -3, I8) | pair("b", 0.013, 9, I8) | pair("y", 0.037, 5, I8)
    operands, result = ["a", *pair("a", 0, 0), "b", *pair("b", 0, 0)], list(pair("y", 0, 0))
    if name == "QLinearConcat":
        model = microsoft(name, feed, weights, result + operands, axis=0)
    elif name == "QLinearWhere":
        feed["c"] = random(3, 40) > 0
        model = microsoft(name, feed, weights, ["c", *operands, *result])
    else:
        model = microsoft(name, feed, weights, operands + result)
    assert_same_codes(model, feed)


@pytest.mark.parametrize("quantized_result", [False, True])
def test_qgemm(quantized_result):
    feed = {"a": codes(U8, 30, 7)}
    weights = pair("a", 0.02, 131) | {
        "b": small_weights(21, 30),
        "b_scale": scales(21),
        "b_zero": small_weights(21) // 8,
        "c": codes(np.int16, 21).astype(np.int32) // 16,
    }
    weights |= pair("y", 0.1, 128) if quantized_result else {}
    model = microsoft("QGemm", feed, weights, alpha=0.5, transA=1, transB=1)
    (assert_same_codes if quantized_result else assert_agrees)(model, feed)


def test_dynamic_quantize_matmul():
    feed = {"a": random(2, 5, 33)}
    weights = {"b": small_weights(33, 20), "s": scales(20), "z": small_weights(20), "c": random(20)}
    assert_agrees(microsoft("DynamicQuantizeMatMul", feed, weights), feed)


def test_a_scale_may_have_more_axes_than_its_weights():
    feed, weights = {"a": random(2, 5, 33)}, {"b": small_weights(33, 20), "s": scales(1, 1, 20)}
    assert_agrees(microsoft("DynamicQuantizeMatMul", feed, weights), feed)


def test_matmul_integer_to_float():
    feed = {"a": codes(U8, 2, 5, 33), "b": small_weights(2, 33, 20)}
    weights = {"sa": scales(1), "sb": scales(2, 1, 20), "za": codes(U8, 1)}
    assert_agrees(microsoft("MatMulIntegerToFloat", feed, weights), feed)


@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros"),
    [
        (4, 32, 256, None),
        (4, 128, 320, "packed"),
        (4, 16, 250, "packed"),
        (4, 32, 256, "float"),
        (8, 64, 256, "packed"),
        (2, 32, 256, None),
    ],
)
def test_matmul_n_bits(bits, block, depth, zeros):
    columns, blocks = 90, -(-depth // block)
    weights = {"b": codes(U8, columns, blocks, block * bits // 8), "s": scales(columns * blocks)}
    if zeros == "packed":
        weights["z"] = codes(U8, columns * -(-blocks * bits // 8))
    if zeros == "float":
        weights["z"] = random(columns, blocks) + 8
    order = ["a", "b", "s", "z" if zeros else "", "", "bias"]
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    weights["bias"] = random(columns)
    model = microsoft("MatMulNBits", {"a": random(1, 1, depth)}, weights, order, **attributes)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "rows"
    assert_agrees(model, *[{"a": random(1, rows, depth)} for rows in (1, 20)], atol=1e-4)


def test_matmul_n_bits_with_weights_and_block_numbers_at_run_time():
    feed = {"a": random(3, 64), "b": codes(U8, 20, 4, 8), "s": scales(20, 4)}
    feed["g"] = (codes(U8, 64) % 4).astype(np.int32)
    model = microsoft("MatMulNBits", feed, {}, ["a", "b", "s", "", "g"], K=64, N=20, block_size=16)
    assert_agrees(model, feed)
    with pytest.raises(onnxite.OnnxiteError, match="a block is out of range"):
        onnxite.compile(model).run(feed | {"g": feed["g"] + 1})


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("dtype", [U8, ml_dtypes.int4])
def test_gather_block_quantized(dtype, with_zeros):
    each = 2 if dtype is U8 else 1
    weights = {"data": codes(dtype, 11, 48 // each), "s": scales(11, 3)}
    weights |= {"z": codes(dtype, 11, -(-3 // each))} if with_zeros else {}
    feed = {"i": np.array([[0, -1, 5], [10, -11, 11]])}
    order = ["data", "i", *list(weights)[1:]]
    assert_agrees(microsoft("GatherBlockQuantized", feed, weights, order, block_size=16), feed)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(quant_type):
    feed, weights = {"a": random(3, 41)}, {"b": codes(U8, 431), "s": scales(27)}
    model = microsoft("MatMulBnb4", feed, weights, K=41, N=21, block_size=32, quant_type=quant_type)
    assert_agrees(model, feed)


def test_qattention():
    feed = {"x": codes(U8, 2, 7, 32)}
    weights = {"w": small_weights(32, 96), "bias": random(96), "sx": scales(), "sw": scales(96) / 8}
    weights |= {"mask": np.array([7, 4], np.int32), "zx": np.array(121, U8), "zw": np.zeros(96, I8)}
    assert_agrees(microsoft("QAttention", feed, weights, num_heads=4), feed)


def test_qembed_layer_normalization():
    feed = {"ids": codes(U8, 2, 5).astype(np.int32) % 9, "segments": np.ones((2, 5), np.int32)}
    shapes = [(9, 24), (6, 24), (2, 24), (24,), (24,)]
    weights = {f"t{i}": codes(U8, *shape, seed=i) for i, shape in enumerate(shapes)}
    weights["mask"] = np.ones((2, 5), np.int32)
    weights |= {f"s{i}": scales(seed=i) for i in range(5)}
    weights |= {f"z{i}": codes(U8, seed=i) for i in range(5)}
    assert_agrees(microsoft("QEmbedLayerNormalization", feed, weights, outputs=2), feed)


def test_dynamic_quantize_lstm():
    feed = {"x": random(4, 2, 10)}
    weights = {"w": small_weights(2, 10, 32), "r": small_weights(2, 8, 32), "b": random(2, 64)}
    weights |= {
        "sw": scales(2, 32),
        "zw": np.zeros((2, 32), I8),
        "sr": scales(2),
        "zr": np.zeros(2, I8),
    }
    order = ["x", "w", "r", "b", "", "", "", "", "sw", "zw", "sr", "zr"]
    model = microsoft(
        "DynamicQuantizeLSTM", feed, weights, order, hidden_size=8, direction="bidirectional"
    )
    assert_agrees(model, feed, atol=0.01)  # ONNX Runtime rounds the hidden state
    assert_agrees(
        microsoft(
            "DynamicQuantizeLSTM",
            {"x": feed["x"][:1]},
            weights,
            order,
            hidden_size=8,
            direction="bidirectional",
        ),
        {"x": feed["x"][:1]},
    )


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_network_from_onnxruntimes_quantizer(form, tmp_path):
    from onnxruntime import quantization

    weights = {"w1": random(16, 3, 3, 3) / 5, "b1": random(16), "w2": random(16, 1, 3, 3) / 3}
    weights |= {"w3": random(16, 16, 1, 1) / 4, "w4": random(10, 16), "b4": random(10)}
    steps = [
        make_node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1, 1, 1, 1]),
        make_node("Relu", ["c1"], ["r1"]),
        make_node("MaxPool", ["r1"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Conv", ["p", "w2"], ["c2"], pads=[1, 1, 1, 1], group=16),
        make_node("Conv", ["c2", "w3"], ["c3"]),
        make_node("Add", ["c3", "p"], ["a"]),
        make_node("GlobalAveragePool", ["a"], ["g"]),
        make_node("Flatten", ["g"], ["f"]),
        make_node("Gemm", ["f", "w4", "b4"], ["y"], transB=1),
    ]
    feed, path = {"x": random(4, 3, 12, 12)}, tmp_path / "quantized.onnx"
    source = onnx.shape_inference.infer_shapes(make_model(steps, feed, ["y"], weights))
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        feeds = iter([feed])
        reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
        options = {"per_channel": True, "reduce_range": True}
        quantization.quantize_static(
            source, path, reader, quantization.QuantFormat[form], **options
        )
    model = onnx.load(path)
    (want,) = run_onnxruntime(model, feed)
    assert_agrees(model, feed, rtol=0, atol=np.ptp(want) / 200)  # one step of the output


@pytest.mark.parametrize(
    ("first", "second"), [((6,), (1,)), ((1,), (6,)), ((6, 1), (6,)), ((1,), (2, 6, 1))]
)
def test_the_scales_of_a_product_come_in_either_order(first, second):
    feed = {"a": codes(U8, 2, 6, 10)}
    weights = {"b": small_weights(10, 6), "sa": scales(*first), "sb": scales(*second, seed=1)}
    assert_agrees(microsoft("MatMulIntegerToFloat", feed, weights), feed)
