"""Branches and loops over any values: containers, and tensors whose rank depends on the path."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from onnxite import graph
from onnxite import symbolic as sym
from onnxite.errors import ShapeError
from onnxite.graph import Tensor, compute, require
from onnxite.graph.control import Arm, decided, join, sole_survivor
from onnxite.ops.control.containers import Element, Packed, Unranked, Value, in_shapes
from onnxite.ops.control.forms import Form, flatten_all, form_of, rebuild_all, unify
from onnxite.ops.support.limits import MOST_GAINED_RANK
from onnxite.runtime.containers import RANK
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


def by_rank(x: Element, build: Callable[[Tensor], Value]) -> Value:
    """`build(x)`, in a branch for each rank that `x` may have."""
    if isinstance(x, Tensor):
        return build(x)
    return switch(x.rank, sorted(x.shapes), lambda rank: [build(x.ranked(rank))])[0]


def as_element(value: Value, role: str) -> Element:
    if not isinstance(value, Element):
        raise ShapeError(f"{role} must be a tensor")
    return value


def contents(value: Value, role: str) -> Tensor:
    """A tensor's elements, for a use that does not depend on its shape."""
    x = as_element(value, role)
    return x if isinstance(x, Tensor) else x.data


class _WidenedError(Exception):
    """A loop's states do not keep the forms that its body was traced with."""

    def __init__(self, forms: list[Form]) -> None:
        self.forms = forms


Step = Callable[[Expr, list[Value]], tuple[Scalar, Sequence[Value], Sequence[Value]]]


def _stack(form: Form, stacks: Iterator[Tensor]) -> Element:
    """A scan output, from the stacks of its form's plain tensors."""
    data = next(stacks)
    if not form.is_packed:
        return data
    tables = next(stacks)
    trips, _, width = tables.shape
    alike = lambda i, j: sym.equal(tables[i, 0, j], tables[0, 0, j])
    steady = compute((), lambda: sym.reduce("min", [trips, width], alike))
    require(steady[()], "a scan output changes its shape between trips")

    def cell(_: Expr, j: Expr) -> Expr:
        blank = sym.select(sym.equal(j, RANK), min(form.shapes), 0)
        return sym.branch(trips > 0, tables[0, 0, j], blank)

    item = Packed(data, compute([1, width], cell), form.shapes).only()
    shapes = {rank + 1: (trips, *dims) for rank, dims in item.shapes.items()}
    return Unranked(data, item.rank + 1, shapes)


def _up_to_rank(x: Value, highest: int) -> Value:
    if not isinstance(x, Unranked) or max(x.shapes) <= highest:
        return x
    require(x.rank <= highest, f"a state's rank grows past {highest}")
    return in_shapes(x.data, x.rank, {n: dims for n, dims in x.shapes.items() if n <= highest})


def repeat(
    step: Step, initial: Sequence[Value], *, limit: Dim | None = None, start: Scalar = True
) -> tuple[list[Value], list[Element]]:
    """`graph.loop`, where a state may be any value, and may change its rank or its length."""
    since, forms = next_serial(), list(map(form_of, initial))
    item_forms: list[Form] = []
    highest: list[int] = []  # of each state's ranks, which might otherwise never settle

    def body(trip: Expr, states: list[Tensor]) -> tuple[Scalar, list[Tensor], list[Tensor]]:
        again, following, items = step(trip, rebuild_all(forms, states))
        if highest:
            following = [*map(_up_to_rank, following, highest)]
        else:
            highest[:] = [max([MOST_GAINED_RANK, *form_of(x).shapes]) for x in following]
        wider = [unify(f, form_of(x, since)) for f, x in zip(forms, following, strict=True)]
        if not all(map(Form.agrees, forms, wider)):
            raise _WidenedError(wider)
        item_forms[:] = [form_of(as_element(x, "a scan output"), since) for x in items]
        return again, flatten_all(forms, following), flatten_all(item_forms, items)

    while True:
        try:
            finals, stacks = graph.loop(body, flatten_all(forms, initial), limit=limit, start=start)
        except _WidenedError as widened:
            forms = widened.forms
        else:
            rest = iter(stacks)
            return rebuild_all(forms, finals), [_stack(form, rest) for form in item_forms]
