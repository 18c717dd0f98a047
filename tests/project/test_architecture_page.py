"""The architecture page shows what the compiler really prints, and lists its passes."""

import re
from pathlib import Path

import pytest
from onnx import helper

from onnxite.driver import compiler, pipeline
from onnxite.driver.options import Options
from onnxite.frontend import import_model
from onnxite.target import TARGETS
from support import make_model, random

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
EXCERPTS = dict(re.findall(r"(?s)\*\*`([\w-]+)`\.\*\*.*?```text\n(.*?)```", PAGE))


@pytest.mark.parametrize("stage", ["graph", "fuse", "products", "pack", "loops", "llvm", "asm"])
def test_an_excerpt_is_from_its_stage(stage):
    steps = [("MatMul", "xw", "p"), ("Add", "pb", "q"), ("Relu", "q", "y")]
    nodes = [helper.make_node(op, inputs, result) for op, inputs, result in steps]
    model = make_model(nodes, {"x": random(1, 64)}, ["y"], {"w": random(64, 32), "b": random(32)})
    graph = import_model(model, {"x": ("n", 64)})
    text = compiler.stage_text(graph, Options(TARGETS["x86-64-v3"]), stage)
    for line in EXCERPTS[stage].splitlines():
        assert re.search(".*".join(map(re.escape, line.split("..."))), text), line


def test_the_passes_are_listed_in_order():
    listed = re.findall(r"(?m)^\| `([\w-]+)` \| `(?:passes|cpu)` \|", PAGE)
    assert listed == [step.name for step in pipeline.PASSES]
