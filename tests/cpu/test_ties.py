"""A table that is both looked up and multiplied by is stored once."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

from onnxite.api import compile_with
from support import make_model, random, run_onnxruntime
from support.layers import apart, weights

ROWS, WIDTH = 1100, 128
FEED = {"ids": np.array([0, 1099, -1, 517, 64])}


def tied(table, head):
    nodes = [
        make_node("Gather", ["table", "ids"], ["rows"]),
        make_node("Tanh", ["rows"], ["hidden"]),
        make_node("MatMul", ["hidden", "head"], ["logits"]),
    ]
    constants = {"table": table, "head": head}
    return make_model(nodes, FEED, ["rows", "logits"], constants, symbolic=["ids"])


def bits_a_weight(model):
    return model._program.weights.size * 8 / (ROWS * WIDTH)


@pytest.mark.parametrize(
    ("precision", "error"), [("f32", 0), ("bf16", 0.004), ("int8", 0.03), ("int4", 0.03)]
)
def test_a_transposed_copy_is_read_from_the_layer(precision, error):
    table = weights(ROWS, WIDTH, depth=WIDTH) * np.exp(random(WIDTH))
    proto = tied(table, table.T.copy())
    model = compile_with(proto, precision=precision, checked=True)
    (rows, logits), want = model(**FEED), run_onnxruntime(proto, FEED)
    assert apart(rows, want[0]) <= error
    assert apart(logits, want[1]) <= error + 1e-6
    assert bits_a_weight(model) < (10 if "int" in precision else 35)


def test_a_table_that_differs_in_one_place_stays():
    table = weights(ROWS, WIDTH, depth=WIDTH)
    head = table.T.copy()
    table[-1, -1] = 7
    assert compile_with(tied(table, head))(**FEED)[0][1, -1] == 7


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("scale", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_blocks_of_codes_serve_both_and_exact_scales_take_16_bits(scale, level):
    codes = np.random.default_rng(0).integers(0, 256, (ROWS, WIDTH // 2), np.uint8)
    scales = (random(ROWS, WIDTH // 32) / 50).astype(scale).astype(np.float32)
    shared = {"domain": "com.microsoft", "bits": 4, "block_size": 32}
    nodes = [
        make_node("GatherBlockQuantized", ["table", "ids", "scales"], ["rows"], **shared),
        make_node(
            "MatMulNBits",
            ["rows", "head", "scales"],
            ["logits"],
            K=WIDTH,
            N=ROWS,
            accuracy_level=level,
            **shared,
        ),
    ]
    constants = {"table": codes, "head": codes.reshape(ROWS, -1, 16), "scales": scales}
    proto = make_model(nodes, FEED, ["rows", "logits"], constants, symbolic=["ids"])
    model = compile_with(proto, checked=True)
    (rows, logits), want = model(**FEED), run_onnxruntime(proto, FEED)
    assert np.array_equal(rows, want[0])
    assert apart(logits, want[1]) < (0.02 if level else 1e-6)
    assert bits_a_weight(model) < (4.8 if level and scale is not np.float32 else 5.3)
