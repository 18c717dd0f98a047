"""A kernel is a value: its name and its code depend on neither its graph nor its process."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import onnxite
from onnxite import ops
from onnxite.driver.compiler import stage_text
from onnxite.driver.options import Options
from onnxite.target import TARGETS
from support import random

AVX2 = TARGETS["x86-64-v3"]
PRINT_CODE = """
import sys
import numpy as np
import onnxite
from onnxite import ops
from onnxite.ops.reductions.scans import cumsum

def model(x, w):
    y = ops.conv(x, ops.constant(np.ones((32, 32, 3, 3), np.float32)), pads=[1] * 4)
    y = ops.max_pool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = ops.reshape(y, [0, 32, -1])
    return cumsum(ops.matmul(ops.softmax(ops.matmul(ops.transpose(y, [0, 2, 1]), y)), w), 1)

def trace():
    return onnxite.trace(model, x="f32[n, 32, h, w]", w="f32[k, 16]")

graph = trace() if sys.argv[1] == "early" else None  # before the back end's own variables exist
from onnxite.driver.compiler import stage_text
from onnxite.driver.options import Options
from onnxite.symbolic import axis
from onnxite.target import TARGETS

if graph is None:  # interned nodes that are older than the graph, and in another order
    kept = [axis(f"{v}{i}", n) for v in "ski" for i in (3, 2, 1, 0) for n in (32, 16, 3)]
    graph = trace()
print(stage_text(graph, Options(TARGETS["x86-64-v3"]), "llvm"))
"""


def tasks(function, target=AVX2, **types):
    text = stage_text(onnxite.trace(function, **types), Options(target), "llvm")
    found = re.findall(r"(?ms)^define internal i64 @(kernel_\w+_task)(.*?)^}", text)
    return dict(found)


def layer(x, seed=0):
    return ops.relu(ops.matmul(x, ops.constant(random(64, 48, seed=seed))))


def test_any_process_gives_the_same_code():
    texts = [
        subprocess.run(
            [sys.executable, "-c", PRINT_CODE, when],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        for seed, when in enumerate(("early", "late"))
    ]
    assert "winograd" in texts[0] and "tile_" in texts[0]
    assert texts[0].splitlines() == texts[1].splitlines()


def test_the_rest_of_the_graph_and_the_weights_do_not_matter():
    alone = tasks(layer, x="f32[n, 64]")
    among = tasks(lambda z, y: (ops.exp(z), z + 1, layer(y, seed=1)), z="f32[m]", y="f32[n, 64]")
    assert len(alone) == 1 and len(among) == 3
    assert alone.items() <= among.items()


@pytest.mark.parametrize(
    ("function", "kind", "target"),
    [
        (lambda x: layer(x) + 1, "f32[n, 64]", AVX2),
        (layer, "f32[5, 64]", AVX2),
        (layer, "f32[n, 64]", replace(AVX2, l2_bytes=4096)),
    ],
    ids=["formula", "shape", "target"],
)
def test_what_decides_the_code_decides_the_name(function, kind, target):
    assert tasks(function, target, x=kind).keys().isdisjoint(tasks(layer, x="f32[n, 64]"))


def test_equal_kernels_over_different_symbols_get_their_own_sizes():
    def twice(x):  # each loop's counter is a symbol of the same name
        step = lambda trip, states: (True, [states[0] + ops.scalar.cast(trip, "float32")], [])
        return [ops.loop(step, [x], limit=4)[0][0] for x in (x, x * 2)]

    x = random(40)
    first, second = onnxite.compile(onnxite.trace(twice, x="f32[40]"))(x)
    assert first == pytest.approx(x + 6) and second == pytest.approx(2 * x + 6)
