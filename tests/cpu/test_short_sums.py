"""Products of bytes are exact, whichever instruction takes them."""

import numpy as np
import pytest
from onnx.helper import make_node

from onnxite.api import recipe_of
from onnxite.driver.compiler import stage_text
from onnxite.target import TARGETS
from support import make_model, random, run_reference
from support.arrays import I8, U8, codes
from support.emulation import runner
from support.layers import with_any_batch

SPREADS = 4, 11, 19, 32, 90  # which suit sums of 8, 4, 2 and 1 words, and none


def spread_out(spread, *shape):
    """With a few of the largest, side by side."""
    w = np.rint(random(*shape) * spread).clip(-128, 127).astype(I8)
    w.reshape(-1)[:: w.size // 3] = 127
    return w


def products():
    nodes, constants = [], {"zero": U8(7)}
    for spread in SPREADS:
        matrix = constants[f"m{spread}"] = spread_out(spread, 256, 43)
        matrix[:2, 0], matrix[-4:, -1] = 127, -128
        constants[f"f{spread}"] = spread_out(spread, 24, 32, 3, 3)
        nodes += [
            make_node("MatMulInteger", ["a", f"m{spread}", "zero"], [f"p{spread}"]),
            make_node("ConvInteger", ["x", f"f{spread}"], [f"c{spread}"], pads=[1] * 4),
        ]
    example = {"a": codes(U8, 1, 256), "x": codes(U8, 1, 32, 4, 5)}
    return with_any_batch(make_model(nodes, example, [n.output[0] for n in nodes], constants))


@pytest.mark.parametrize("target", TARGETS)
def test_the_worst_activations_give_exact_sums(target, tmp_path):
    model = products()
    run = runner(target, model, tmp_path)
    matrices = [spread_out(spread, 256, 43).T[:6] for spread in SPREADS]
    worst = np.concatenate([sign * m > 0 for m in matrices for sign in (1, -1)]).astype(U8) * U8(
        255
    )
    feeds = [
        {"a": worst, "x": codes(U8, len(worst), 32, 4, 5)},
        {"a": np.full((1, 256), 255, U8), "x": np.full((1, 32, 4, 5), 255, U8)},
    ]
    for feed in feeds:
        for got, want in zip(run(feed), run_reference(model, feed), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("target", "routines"),
    [
        ("x86-64-v3", ["i8x8_short", "i8x4_short", "i8x2_short", "u8_i8_short", "mend_", "i16_i8"]),
        ("aarch64-i8mm", ["smmla"]),
    ],
)
def test_those_products_take_every_way(target, routines):
    recipe = recipe_of(products(), target=target)
    text = stage_text(recipe.graph(), recipe.options, "llvm")
    assert [name for name in routines if name not in text] == []
