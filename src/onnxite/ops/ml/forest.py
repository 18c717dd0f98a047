"""Decision trees as one table that is walked without branches.

Every test becomes `column <= threshold`, which NaN fails. Where NaN must pass, the test is made on
the negated feature with its outcomes exchanged. A test of equality or membership becomes a small
search over intervals.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from onnxite.dtypes import Array
from onnxite.graph import require

# The words of a record. CHILDREN locates two adjacent records: where the test fails, and passes.
# A leaf's threshold is NaN and it is its own first child, so a walk that reaches it stays.
THRESHOLD, COLUMN, CHILDREN, LEAF, RECORD = range(5)


class Mode(IntEnum):
    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Forest:
    """A model's tests, as parallel arrays. A root or a child is a test's position, or `~leaf`."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    on_true: Array
    on_false: Array
    nan_is_true: Array
    members: Mapping[int, Array]
    leaves: int


@dataclass(frozen=True)
class Table:
    """Column c is feature `features[c]` times `signs[c]`."""

    records: Array
    roots: Array  # positions in `records`
    depths: Array
    is_balanced: bool
    features: Array
    signs: Array


@dataclass
class _Tests:
    """Each asks whether feature * sign <= threshold."""

    features: Array
    signs: Array
    thresholds: Array
    passed: Array
    failed: Array


def _just_below(values: Array) -> Array:
    """Thresholds t such that `x <= t` means `x < value`."""
    return np.where(values == -np.inf, np.nan, np.nextafter(values, -np.inf)).astype(values.dtype)


def _comparisons(forest: Forest) -> _Tests:
    is_greater = np.isin(forest.modes, (Mode.BRANCH_GT, Mode.BRANCH_GTE))
    is_strict = np.isin(forest.modes, (Mode.BRANCH_LT, Mode.BRANCH_GT))
    flip = forest.nan_is_true  # then ask the opposite question, which NaN rightly fails
    signs = np.where(is_greater ^ flip, -1, 1)
    bounds = (forest.thresholds * signs).astype(forest.thresholds.dtype)
    thresholds = np.where(is_strict ^ flip, _just_below(bounds), bounds)
    thresholds[flip & np.isnan(bounds)] = np.inf
    passed = np.where(flip, forest.on_false, forest.on_true)
    failed = np.where(flip, forest.on_true, forest.on_false)
    return _Tests(forest.features, signs, thresholds, passed, failed)


def _with_searches(forest: Forest, tests: _Tests) -> _Tests:
    """Rewrite the tests of equality and membership, adding what more they need."""
    added: list[tuple[int, int, float, int, int]] = []

    def search(feature: int, edges: Array, outcomes: list[int]) -> int:
        """The test that leads to `outcomes[i]` for values above edge i - 1, up to edge i."""
        if not len(edges):
            return outcomes[0]
        half = len(edges) // 2
        low = search(feature, edges[:half], outcomes[: half + 1])
        high = search(feature, edges[half + 1 :], outcomes[half + 1 :])
        added.append((feature, 1, edges[half], low, high))
        return len(forest.modes) + len(added) - 1

    for i in np.flatnonzero(forest.modes >= Mode.BRANCH_EQ).tolist():
        mode, hit, miss = forest.modes[i], forest.on_true[i], forest.on_false[i]
        on_nan = hit if forest.nan_is_true[i] or mode == Mode.BRANCH_NEQ else miss
        if mode == Mode.BRANCH_NEQ:
            hit, miss = miss, hit
        values = np.unique(forest.members.get(i, forest.thresholds[i : i + 1]))
        values = values[~np.isnan(values)].astype(forest.thresholds.dtype)
        edges = np.stack([_just_below(values), values], 1).ravel()
        tests.passed[i] = search(forest.features[i], edges, [miss, *[hit, miss] * len(values)])
        tests.signs[i], tests.thresholds[i], tests.failed[i] = 1, np.inf, on_nan
    if not added:
        return tests
    columns = zip(vars(tests).values(), zip(*added, strict=True), strict=True)
    return _Tests(*[np.concatenate([old, np.array(new, old.dtype)]) for old, new in columns])


def _depths(passed: Array, failed: Array, leaves: int) -> tuple[Array, Array]:
    """For each test and then each leaf: the longest walk from it, and that of a coin's tosses."""
    count = len(passed)
    longest, typical = np.zeros(count + leaves, np.int64), np.zeros(count + leaves)
    is_known, pending = np.arange(count + leaves) >= count, np.arange(count)
    while len(pending):
        is_ready = is_known[passed[pending]] & is_known[failed[pending]]
        require(bool(is_ready.any()), "the nodes form a cycle")
        ready, pending = pending[is_ready], pending[~is_ready]
        longest[ready] = 1 + np.maximum(longest[passed[ready]], longest[failed[ready]])
        typical[ready] = 1 + (typical[passed[ready]] + typical[failed[ready]]) / 2
        is_known[ready] = True
    return longest, typical


def tabulate(forest: Forest) -> Table:
    links = np.concatenate([forest.roots, forest.on_true, forest.on_false])
    require(
        bool(np.all((links >= -forest.leaves) & (links < len(forest.modes)))), "a node is missing"
    )
    require(bool(np.all(forest.features >= 0)), "a feature's number is negative")
    require(bool(np.isin(forest.modes, list(Mode)).all()), "a node's mode is unknown")
    tests = _with_searches(forest, _comparisons(forest))
    count, trees = len(tests.features), len(forest.roots)

    def number(link: Array) -> Array:
        return np.where(link < 0, count + ~link, link)  # leaves follow the tests

    roots, passed, failed = map(number, (forest.roots, tests.passed, tests.failed))
    longest, typical = _depths(passed, failed, forest.leaves)

    held = np.concatenate([roots, np.stack([failed, passed], 1).ravel()])  # by each record
    is_leaf = held >= count
    require(RECORD * len(held) < 2**31, "the trees are too large")
    keys, columns = np.unique(2 * tests.features + (tests.signs < 0), return_inverse=True)

    def or_leaf(values: Array, blank: float) -> Array:
        return np.asarray(np.append(values, blank)[np.minimum(held, count)])

    real, word = forest.thresholds.dtype, f"i{forest.thresholds.itemsize}"
    records = np.empty((len(held), RECORD), word)
    records[:, THRESHOLD] = or_leaf(tests.thresholds, np.nan).astype(real).view(word)
    records[:, COLUMN] = or_leaf(columns, 0)
    records[:, CHILDREN] = RECORD * np.where(is_leaf, np.arange(len(held)), trees + 2 * held)
    records[:, LEAF] = np.where(is_leaf, held - count, 0)
    return Table(
        records=records.ravel(),
        roots=RECORD * np.arange(trees),
        depths=longest[roots],
        is_balanced=bool(longest[roots].sum() <= typical[roots].sum() + 4 * trees),
        features=keys // 2,
        signs=1 - 2 * (keys % 2),
    )
