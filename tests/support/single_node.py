"""One operator as a model."""

from onnx import helper

import onnxite
from support import assert_agrees, make_model, run_onnxruntime


class Fixed:
    """An operand that is an initializer."""

    def __init__(self, array):
        self.array = array


def single(op, operands, *, outputs=1, opset=21, symbolic=False, **attributes):
    """The model and its feed. An operand of None is omitted. `op` may start with `domain:`."""
    domain, _, name = op.rpartition(":")
    named = {f"in{i}_": x for i, x in enumerate(operands)}
    constants = {n: x.array for n, x in named.items() if isinstance(x, Fixed)}
    feed = {n: x for n, x in named.items() if x is not None and n not in constants}
    inputs = ["" if x is None else n for n, x in named.items()]
    results = [f"out{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    node = helper.make_node(name, inputs, results, domain=domain, **attributes)
    wanted = [result for result in results if result]
    return make_model([node], feed, wanted, constants, opset, feed if symbolic else ()), feed


def check(op, *operands, judge=run_onnxruntime, rtol=1e-4, atol=2e-5, **options):
    assert_agrees(*single(op, operands, **options), judge=judge, rtol=rtol, atol=atol)


def run(op, *operands, **options):
    model, feed = single(op, operands, **options)
    return onnxite.compile(model)(**feed)
