"""RNN, GRU and LSTM against ONNX Runtime."""

import numpy as np
import pytest

import onnxite
from support import assert_matches, random, run_onnxruntime
from support.nodes import Fixed, check, model_and_feed

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN = 9


def operands(op, steps=4, directions=1, lengths=None, fixed=Fixed):
    rows = GATES[op] * HIDDEN
    shapes = (directions, rows, 5), (directions, rows, HIDDEN), (directions, 2 * rows)
    given = [random(steps, 3, 5), *[fixed(0.4 * random(*shape)) for shape in shapes]]
    given += [None if lengths is None else np.array(lengths, np.int32)]
    given += [random(directions, 3, HIDDEN)]
    if op == "LSTM":
        given += [random(directions, 3, HIDDEN, seed=1), fixed(random(directions, 3 * HIDDEN))]
    return given


def options(op):
    return {"outputs": 2 + (op == "LSTM"), "hidden_size": HIDDEN}


@pytest.mark.parametrize("op", GATES)
def test_both_directions_stop_at_each_sequence_length(op):
    given = operands(op, directions=2, lengths=[4, 0, 2])
    check(op, *given, direction="bidirectional", **options(op), symbolic=True)


@pytest.mark.parametrize("op", GATES)
def test_weights_fed_at_run_time_and_optional_inputs_omitted(op):
    check(op, *operands(op, fixed=np.asarray)[:3], direction="reverse", **options(op))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", {"clip": 0.4, "input_forget": 1}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
        ("RNN", {"clip": 0.4, "activations": ["Relu"]}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"]}),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "ScaledTanh", "Affine"],
                "activation_alpha": [0.7, 0.3],
                "activation_beta": [1.2, 0.1],
            },
        ),
    ],
    ids=str,
)
def test_attributes(op, attributes):
    check(op, *operands(op), **attributes, **options(op))


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layout_is_the_transpose(op):
    given = operands(op, directions=2, lengths=[1, 4, 3])
    attributes = {"direction": "bidirectional", **options(op)}
    y, *states = run_onnxruntime(*model_and_feed(op, given, **attributes))
    given = [x.swapaxes(0, 1) if np.ndim(x) == 3 else x for x in given]
    model, feed = model_and_feed(op, given, layout=1, **attributes)
    expected = [y.transpose(2, 0, 1, 3), *[state.swapaxes(0, 1) for state in states]]
    for got, want in zip(onnxite.compile(model)(**feed), expected, strict=True):
        assert_matches(got, want)


def test_a_single_step():
    check("LSTM", *operands("LSTM", steps=1), **options("LSTM"))


@pytest.mark.parametrize("symbolic", [False, True])
def test_no_steps_give_no_outputs_and_a_zero_state(symbolic):
    model, feed = model_and_feed(
        "GRU", operands("GRU", steps=0), symbolic=symbolic, **options("GRU")
    )
    y, state = onnxite.compile(model)(**feed)
    assert y.shape == (0, 1, 3, HIDDEN)
    assert_matches(state, np.zeros((1, 3, HIDDEN), np.float32))


def test_a_length_beyond_the_input_is_an_error():
    model, feed = model_and_feed("RNN", operands("RNN", lengths=[1, 5, 1]), **options("RNN"))
    with pytest.raises(onnxite.OnnxiteError, match="length is out of range"):
        onnxite.compile(model)(**feed)
