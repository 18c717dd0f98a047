"""Products whose constant matrix is chosen at run time."""

import pytest
from onnx import helper

from support import random
from support.arrays import ints
from support.judges import assert_agrees
from support.models import make_model


@pytest.mark.parametrize(
    ("op", "x", "options", "picks"),
    [
        ("MatMul", random(3, 2, 24), random(4, 24, 33), [ints(3, 0, -2), ints(1, 1, 2)]),
        ("Conv", random(1, 32, 16, 16), random(2, 32, 32, 3, 3) / 17, [*ints(1, 0)]),
    ],
)
def test_a_gathered_operand_is_the_chosen_one(op, x, options, picks):
    nodes = [
        helper.make_node("Gather", ["options", "pick"], ["w"]),
        helper.make_node(op, ["x", "w"], ["y"]),
    ]
    feeds = [{"x": x, "pick": pick[...]} for pick in picks]
    assert_agrees(
        make_model(nodes, feeds[0], ["y"], {"options": options}, 21, ()), *feeds, atol=1e-4
    )
