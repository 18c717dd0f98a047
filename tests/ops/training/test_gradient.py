"""Gradient, judged by central differences of the reference evaluator."""

import numpy as np
import onnx.parser
import pytest

import onnxite
from onnxite.errors import UnsupportedError
from support import assert_matches, random, run_reference

HEAD = '<ir_version: 8, opset_import: ["": 18, "ai.onnx.preview.training": 1]>'
GRADIENT = "ai.onnx.preview.training.Gradient"


def model(body, outputs, x, w):
    declared = lambda array: f"double[{', '.join(map(str, array.shape))}]"
    text = f"{HEAD} g ({declared(x)} x, {declared(w)} w) => ({outputs}) {{ {body} }}"
    return onnx.parser.parse_model(text)


def differences(forward, feeds, name, step=1e-6):
    result = np.zeros_like(feeds[name])
    for at in np.ndindex(result.shape):
        bump = np.zeros_like(result)
        bump[at] = step
        up, down = (
            run_reference(forward, feeds | {name: feeds[name] + d})[0].sum() for d in (bump, -bump)
        )
        result[at] = (up - down) / (2 * step)
    return result


CASES = {
    "dense": ("p = MatMul(x, w) s = Softmax(p) t = Tanh(p) y = Mul(s, t)", (3, 4), (4, 2)),
    "broadcast": ("d = Div(x, w) a = Abs(d) s = Sqrt(a) y = Max(s, x)", (2, 3), (3,)),
    "windows": (
        """c = Conv<strides = [2, 1], pads = [1, 1, 1, 0]>(x, w) r = Sigmoid(c)
        y = MaxPool<kernel_shape = [2, 2]>(r)""",
        (1, 2, 5, 4),
        (2, 2, 3, 2),
    ),
    "moves": (
        """c = Concat<axis = 0>(x, w) i = Constant<value = int64[4] {4, 0, 4, -2}>()
        g = Gather(c, i) f = Flatten<axis = 0>(g) s = Sin(f) y = ReduceProd(s)""",
        (2, 3),
        (3, 3),
    ),
    "normalization": (
        "m = ReduceMean(x) d = Sub(x, m) n = ReduceL2(d) u = Div(d, n) y = Mul(u, w)",
        (2, 5),
        (5,),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_gradient_matches_differences(case):
    body, *shapes = CASES[case]
    x, w = (random(*shape, dtype=np.float64, seed=i) for i, shape in enumerate(shapes))
    gradient = f'{body} dx, dw = {GRADIENT}<xs = ["x", "w"], y = "y">(x, w)'
    got = onnxite.compile(model(gradient, "double[] dx, double[] dw", x, w))(x, w)
    for name, ours in zip("xw", got, strict=True):
        want = differences(model(body, "double[] y", x, w), {"x": x, "w": w}, name)
        assert_matches(ours, want)


def test_second_derivative_at_another_point():
    x, w = random(4, dtype=np.float64), random(4, dtype=np.float64, seed=1)
    body = f"""y = Sin(x)
        slope = {GRADIENT}<xs = ["x"], y = "y">(x)
        bend = {GRADIENT}<xs = ["x"], y = "slope">(w)"""
    slope, bend = onnxite.compile(model(body, "double[] slope, double[] bend", x, w))(x, w)
    assert_matches(slope, np.cos(x))
    assert_matches(bend, -np.sin(w))


def test_what_cannot_be_differentiated_is_named():
    x = random(40, dtype=np.float64)
    body = f"""axis = Constant<value = int64 {{0}}>() y = CumSum(x, axis)
        dx = {GRADIENT}<xs = ["x"], y = "y">(x)"""
    with pytest.raises(UnsupportedError, match=r"CumSum 'y'.* cannot be differentiated"):
        onnxite.compile(model(body, "double[] dx", x, x))
