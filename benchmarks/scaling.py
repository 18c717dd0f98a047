"""How compile time grows with the number of nodes, for several shapes of graph."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxite

WIDTH = 8
ROWS = 3


@dataclass
class Sketch:
    """A graph in the making, whose inputs are float matrices with a symbolic number of rows."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    weights: list[onnx.TensorProto] = field(default_factory=list)

    def input(self) -> str:
        self.inputs.append(f"x{len(self.inputs)}")
        return self.inputs[-1]

    def weight(self, *shape: int) -> str:
        number = len(self.weights)
        values = np.random.default_rng(number).uniform(-0.4, 0.4, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, f"w{number}"))
        return f"w{number}"

    def node(self, operator: str, *inputs: str, **attributes: int) -> str:
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [f"{name}_rows", WIDTH])
            for name in self.inputs
        ]
        outputs = [helper.make_empty_tensor_value_info(self.nodes[-1].output[0])]
        graph = helper.make_graph(self.nodes, "scaling", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def elementwise(g: Sketch, size: int) -> None:
    x = g.input()
    while len(g.nodes) < size:
        x = g.node("Abs", g.node("Mul", g.node("Neg", x), g.weight(WIDTH)))
        x = g.node("Add", x, g.weight(WIDTH))


def products(g: Sketch, size: int) -> None:
    x = g.input()
    while len(g.nodes) < size:
        product = g.node("MatMul", x, g.weight(WIDTH, WIDTH))
        x = g.node("Relu", g.node("Add", product, g.weight(WIDTH)))


def _branches(g: Sketch, size: int) -> list[str]:
    x = g.input()
    return [g.node("Relu", g.node("MatMul", x, g.weight(WIDTH, WIDTH))) for _ in range(size // 2)]


def summed(g: Sketch, size: int) -> None:
    g.node("Sum", *_branches(g, size))


def joined(g: Sketch, size: int) -> None:
    g.node("Concat", *_branches(g, size), axis=1)


def checked(g: Sketch, size: int) -> None:
    """Every input has its own number of rows, so each broadcast is checked at run time."""
    x = g.input()
    while len(g.nodes) < size:
        pair = g.node("Mul", g.input(), g.input())
        peak = g.node("ReduceMax", g.node("Abs", pair), keepdims=0)
        x = g.node("Add", g.node("Neg", x), peak)


def broadcast(g: Sketch, size: int) -> None:
    """The rows of the result depend on those of every input before it."""
    x = g.input()
    while len(g.nodes) < size:
        x = g.node("Add", g.node("Neg", g.node("Relu", x)), g.node("Abs", g.input()))


GRAPHS: dict[str, Callable[[Sketch, int], None]] = {
    graph.__name__: graph for graph in (elementwise, products, summed, joined, checked, broadcast)
}


def compile_seconds(name: str, size: int) -> float:
    """Processor time, which a busy machine disturbs least. The answer is checked."""
    sketch = Sketch()
    GRAPHS[name](sketch, size)
    model = sketch.model()
    start = time.process_time()
    compiled = onnxite.compile(model, cache=False)
    seconds = time.process_time() - start
    rng = np.random.default_rng(0)
    feeds = {x: rng.standard_normal((ROWS, WIDTH), np.float32) for x in sketch.inputs}
    (got,) = compiled.run(feeds).values()
    (want,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3, err_msg=f"{name}, {size} nodes")
    return seconds


def report(names: Sequence[str], small: int, large: int) -> None:
    compile_seconds("products", 10)  # imports, and the native runtime
    print(f"| Graph | {small:,} nodes | {large:,} nodes | Ratio |\n|---|---|---|---|")
    for name in names:
        first, second = compile_seconds(name, small), compile_seconds(name, large)
        print(f"| {name} | {first:.1f} s | {second:.1f} s | {second / first:.1f} |", flush=True)
