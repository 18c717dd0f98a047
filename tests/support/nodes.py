"""One operator as a model, and checks of it."""

import numpy as np
from onnx import helper

import onnxite
from support.judges import assert_agrees, assert_matches, run_onnxruntime
from support.models import make_model


def node_model(
    op, feed, constants=None, *, order=None, outputs=1, opset=21, symbolic=("x",), **attributes
):
    """The node is named 'it'. `op` may start with `domain:`, and an attribute's name end in `_`.

    `order` lists the node's inputs, by default the feed's and then the constants. `outputs` is
    their names, or how many of y0, y1... there are. An omitted input or output is "".
    """
    domain, _, name = op.rpartition(":")
    inputs = [*feed, *(constants or {})] if order is None else order
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    attributes = {key.removesuffix("_"): value for key, value in attributes.items()}
    node = helper.make_node(name, inputs, results, name="it", domain=domain, **attributes)
    return make_model([node], feed, filter(None, results), constants, opset, symbolic)


class Fixed:
    """An operand that is an initializer."""

    def __init__(self, array):
        self.array = array


def model_and_feed(op, operands, *, symbolic=False, **options):
    """`node_model` for operands that have no names. One of None is omitted."""
    order = ["" if x is None else f"in{i}_" for i, x in enumerate(operands)]
    given = {name: x for name, x in zip(order, operands, strict=True) if name}
    constants = {name: x.array for name, x in given.items() if isinstance(x, Fixed)}
    feed = {name: x for name, x in given.items() if name not in constants}
    symbols = feed if symbolic else ()
    return node_model(op, feed, constants, order=order, symbolic=symbols, **options), feed


def run(op, *operands, **options):
    model, feed = model_and_feed(op, operands, **options)
    return onnxite.compile(model)(**feed)


def check(op, *operands, judge=run_onnxruntime, rtol=1e-4, atol=2e-5, **options):
    assert_agrees(*model_and_feed(op, operands, **options), judge=judge, rtol=rtol, atol=atol)


def check_feeds(op, feeds, constants=None, *, judge=run_onnxruntime, **options):
    """One compile agrees with the judge on each feed."""
    assert_agrees(node_model(op, feeds[0], constants, **options), *feeds, judge=judge)


def assert_folded_and_run(op, inputs, want, opset=29, rtol=1e-4, atol=1e-5, **attributes):
    """One node gives `want`, both on constants and on inputs that are fed. Returns both results."""
    arrays = [np.asarray(x) for x in inputs]
    results = [run(op, *xs, opset=opset, **attributes) for xs in (map(Fixed, arrays), arrays)]
    for got in results:
        assert_matches(got, want, rtol, atol)
    return results
