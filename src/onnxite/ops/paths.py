"""Branches and loops over any values: containers, and tensors whose rank depends on the path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from onnxite import graph
from onnxite import symbolic as sym
from onnxite.errors import ShapeError
from onnxite.graph import Tensor, require
from onnxite.graph.control import Arm, decided, join, sole_survivor
from onnxite.ops.containers import Value
from onnxite.ops.forms import Form, flatten_all, form_of, rebuild_all, unify
from onnxite.symbolic import Dim, Expr, Scalar
from onnxite.symbolic.expr import next_serial


def merge(then: Arm[Value], otherwise: Arm[Value]) -> list[Value]:
    """The results of whichever arm is taken."""
    if (survivor := sole_survivor(then, otherwise)) is not None:
        return survivor
    first, second = then.results, otherwise.results
    require(len(first) == len(second), "the branches differ in their number of results")
    since = min(then.since, otherwise.since)
    forms = [
        unify(form_of(a, since), form_of(b, since)) for a, b in zip(first, second, strict=True)
    ]
    flat = [arm.then(partial(flatten_all, forms, arm.results)) for arm in (then, otherwise)]
    return rebuild_all(forms, join(*flat))


def choose(
    condition: Scalar, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """The results of one function or the other."""
    test = decided(condition)
    if isinstance(test, sym.Const):
        return list(then() if test else otherwise())
    first, second = Arm[Value](test), Arm[Value](~test)
    return merge(first.then(then), second.then(otherwise))


def switch(key: Expr, cases: Sequence[int], build: Callable[[int], Sequence[Value]]) -> list[Value]:
    """`build(key)`, for a key that is one of the ascending `cases`."""
    if len(cases) == 1:
        return list(build(cases[0]))
    middle = len(cases) // 2
    below, above = (partial(switch, key, half, build) for half in (cases[:middle], cases[middle:]))
    return choose(key < cases[middle], below, above)


def as_tensor(value: Value, role: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ShapeError(f"{role} must be a tensor of one rank")
    return value


class _WidenedError(Exception):
    """A loop's states do not keep the forms that its body was traced with."""

    def __init__(self, forms: list[Form]) -> None:
        self.forms = forms


Step = Callable[[Expr, list[Value]], tuple[Scalar, Sequence[Value], Sequence[Value]]]


def repeat(
    step: Step, initial: Sequence[Value], *, limit: Dim | None = None, start: Scalar = True
) -> tuple[list[Value], list[Tensor]]:
    """`graph.loop`, where a state may be any value, and may change its rank or its length."""
    since, forms = next_serial(), list(map(form_of, initial))

    def body(trip: Expr, states: list[Tensor]) -> tuple[Scalar, list[Tensor], list[Tensor]]:
        again, following, stacked = step(trip, rebuild_all(forms, states))
        wider = [unify(f, form_of(x, since)) for f, x in zip(forms, following, strict=True)]
        if not all(map(Form.agrees, forms, wider)):
            raise _WidenedError(wider)
        return (
            again,
            flatten_all(forms, following),
            [as_tensor(x, "a scan output") for x in stacked],
        )

    while True:
        try:
            finals, stacks = graph.loop(body, flatten_all(forms, initial), limit=limit, start=start)
        except _WidenedError as widened:
            forms = widened.forms
        else:
            return rebuild_all(forms, finals), stacks
