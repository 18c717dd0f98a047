"""Whatever the integer algebra simplifies or proves holds at every point, by Python's integers."""

import itertools
import math
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from onnxite import symbolic as sym
from onnxite.symbolic import Const, Poly, Var, algebra

N, M = sym.symbol("n"), sym.symbol("m")
SIGNED = Var("s", bounds=(-3, 4))
AXES = [sym.axis("i", N), sym.axis("j", 4), sym.axis("k", 2 * M + 1)]
LEAVES = {v.name: v for v in (N, M, SIGNED, *AXES)}
POINTS = [
    dict(zip(LEAVES, (n, m, s, i, j, k), strict=True))
    for n, m, s, j in itertools.product((1, 2, 7), (0, 1, 6), (-3, 0, 4), (0, 1, 3))
    for i, k in {(0, 0), (n - 1, 2 * m), (n // 2, m), (0, 2 * m), (n - 1, 0)}
]
MEANINGS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}
OTHERS = {
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "not": operator.not_,
    "index": operator.pos,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
}

numbers = st.sampled_from([1, 2, 3, 4, 8, 12, -1, -2, -5, 0])
formulas = st.recursive(
    st.sampled_from([*LEAVES]) | numbers,
    lambda inner: (
        st.tuples(st.sampled_from([*MEANINGS]), inner, inner | numbers)
        | st.tuples(st.just("add"), st.tuples(st.just("mul"), inner, numbers), inner)
    ),
    max_leaves=7,
)
thorough = settings(max_examples=80, deadline=None, derandomize=True, database=None)


def built(formula):
    if isinstance(formula, tuple):
        return sym.apply(formula[0], *map(built, formula[1:]))
    return LEAVES[formula] if isinstance(formula, str) else sym.as_index(formula)


def meaning(formula, point):
    if isinstance(formula, tuple):
        return MEANINGS[formula[0]](*(meaning(part, point) for part in formula[1:]))
    return point.get(formula, formula)


def defined(*some):
    """Each point where nothing is divided by zero, with the formulas' values there."""
    for point in POINTS:
        try:
            yield point, *(meaning(formula, point) for formula in some)
        except ZeroDivisionError:
            continue


def value(expr, point):
    if isinstance(expr, (Const, Var)):
        return expr.value if isinstance(expr, Const) else point[expr.name]
    if isinstance(expr, Poly):
        return sum(c * math.prod(value(x, point) for x in m) for m, c in expr.terms.items())
    return (MEANINGS | OTHERS)[expr.kind](*(value(x, point) for x in expr.args))


@thorough
@given(formulas)
def test_simplifying_keeps_the_value_and_bounds_it(formula):
    expr = built(formula)
    for point, want in defined(formula):
        assert expr.lo <= value(expr, point) == want <= expr.hi, point


@thorough
@given(formulas, formulas, st.sampled_from(["lt", "le", "eq"]))
def test_a_comparison_is_settled_only_where_it_always_holds(a, b, kind):
    for other in (b, ("add", a, b), ("min", a, b), ("floordiv", a, 2)):
        expr = sym.apply(kind, built(a), built(other))
        for point, x, y in defined(a, other):
            assert value(expr, point) == OTHERS[kind](x, y), (other, point)


@thorough
@given(formulas)
def test_extremes_bound_an_index_over_its_axes(formula):
    ranges = {v: (sym.as_index(0), v.extent - 1) for v in AXES}
    least, most = (algebra.extreme(built(formula), ranges, upper=up) for up in (False, True))
    for point, want in defined(formula):
        assert least is None or value(least, point) <= want, point
        assert most is None or want <= value(most, point), point


@thorough
@given(formulas, st.sampled_from(AXES))
def test_a_stride_is_the_step_between_neighbours(formula, axis):
    step = sym.stride(built(formula), axis)
    for point, want in defined(formula) if step is not None else ():
        start = value(built(formula), point | {axis.name: 0})
        assert want == start + point[axis.name] * value(step, point)


@thorough
@given(formulas, st.lists(st.sampled_from([2, 3, 8, N]), min_size=1, max_size=3), st.randoms())
def test_recombining_a_reshaped_index_keeps_its_value(formula, shape, random):
    at = sym.unravel(built(formula), [1, *shape])
    strides = [random.choice([dense, dense, 5]) for dense in sym.dense_strides([1, *shape])]
    index = sum(i * step for i, step in zip(at, strides, strict=True))
    recombined = sym.recombine(index)
    for point, _ in defined(formula):
        assert value(recombined, point) == value(index, point), point


def test_a_symbolic_factor_of_a_divisor_cancels():
    area = N * (2 * M + 1)
    position = AXES[1] * area + AXES[0] * (2 * M + 1) + AXES[2]
    assert position // (2 * area) is AXES[1] // 2
    for point in POINTS:
        assert value(position % (2 * area), point) == value(position, point) % value(
            2 * area, point
        )
