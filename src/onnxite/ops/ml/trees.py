"""Tree ensembles."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import Array, DType, float32, float64
from onnxite.graph import Tensor, Writable, compute, constant, handwritten, require
from onnxite.loops import Builder
from onnxite.ops.ml.forest import CHILDREN, COLUMN, LEAF, RECORD, THRESHOLD, Forest, Mode, tabulate
from onnxite.ops.ml.scores import (
    TRANSFORMS,
    as_rows,
    best_class,
    class_labels,
    ml_op,
    transformed,
    two_sided,
    working_type,
)
from onnxite.ops.movement.indexing import take
from onnxite.ops.support.operands import converted
from onnxite.symbolic import Combiner, Dim, Expr, as_index

_AGGREGATES: dict[str, Combiner] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_WALKS_ABREAST = 8  # they are independent, so each hides the others' latency
_ROWS_PER_TASK = 256  # that pass through a group of trees while it is in cache
_MOST_SHARES, _GROUPS_PER_SHARE = 4, 4  # trees are shared out by the model alone, never by threads


@dataclass(frozen=True)
class _Votes:
    """Parallel arrays: each leaf's weight for a target."""

    leaves: Array
    targets: Array
    weights: Array


def _ballots(
    votes: _Votes, leaves: int, targets: int, combiner: Combiner, dtype: DType
) -> tuple[Tensor, Tensor | None]:
    """Weights as [leaf, slot], and each slot's target, or None if slot i is target i."""
    require(
        len(votes.leaves) == len(votes.targets) == len(votes.weights), "the leaves' lists differ"
    )
    require(
        bool(np.all((votes.targets >= 0) & (votes.targets < targets))), "a target is out of range"
    )
    order = np.argsort(votes.leaves, kind="stable")
    slots = np.empty_like(order)
    slots[order] = np.arange(len(order)) - np.searchsorted(votes.leaves[order], votes.leaves[order])
    width = int(slots.max(initial=0)) + 1
    is_dense = targets <= 2 * width
    neutral = {"add": 0.0, "min": np.inf, "max": -np.inf}[combiner]
    weights = np.full((leaves, targets if is_dense else width), neutral)
    merge = {"add": np.add, "min": np.minimum, "max": np.maximum}[combiner]
    merge.at(weights, (votes.leaves, votes.targets if is_dense else slots), votes.weights)
    if is_dense:
        return constant(weights.ravel(), dtype), None
    owners = np.zeros(weights.shape, np.int32)
    owners[votes.leaves, slots] = votes.targets
    return constant(weights.ravel(), dtype), constant(owners.ravel())


def _predict(rows: Tensor, forest: Forest, votes: _Votes, targets: int, aggregate: str) -> Tensor:
    """[samples, targets]. A target that gets no vote is 0."""
    require(aggregate in _AGGREGATES, f"aggregate_function {aggregate!r} is unknown")
    require(targets > 0 and len(forest.roots) > 0, "there are no targets or no trees")
    (samples, features), dtype, combiner = rows.shape, rows.dtype, _AGGREGATES[aggregate]
    table, trees = tabulate(forest), len(forest.roots)
    needed = int(table.features.max(initial=-1)) + 1
    require(as_index(features) >= needed, f"the trees need {needed} features", rows)
    sources, signs = constant(table.features), constant(table.signs, dtype)
    columns = compute((samples, sources.size), lambda n, c: rows[n, sources[c]] * signs[c])
    weights, owners = _ballots(votes, forest.leaves, targets, combiner, dtype)
    slots = weights.size // forest.leaves

    # Trees of like depth go abreast. The last group is filled up with walks that do not vote.
    abreast = min(_WALKS_ABREAST, trees)
    together = _WALKS_ABREAST // abreast  # samples, where the trees are few
    groups = -(-trees // abreast)
    order = np.argsort(-table.depths, kind="stable")
    records, depths = constant(table.records), constant(table.depths[order][::abreast])
    roots = constant(np.pad(table.roots[order], (0, groups * abreast - trees), "edge"))
    shares = max(min(_MOST_SHARES, groups // _GROUPS_PER_SHARE), 1)
    neutral = sym.identity(combiner, float64)  # sums of float32 are then exact, so ties stay ties
    combine = functools.partial(sym.apply, combiner)

    def walk(b: Builder, group: Expr, at: Sequence[Expr]) -> list[Expr]:
        """For each sample in turn, the leaf that each tree of the group gives it."""
        walks = [(n, b.variable(0, "place")) for n in at for _ in range(abreast)]
        for i, (_, place) in enumerate(walks):
            b.assign(place, roots[group * abreast + i % abreast])
        with b.loop(depths[group]):
            for n, place in walks:
                threshold = sym.bitcast(records[place + THRESHOLD], dtype)
                passes = columns[n, records[place + COLUMN]] <= threshold
                b.assign(place, as_index(records[place + CHILDREN]) + RECORD * as_index(passes))
            if not table.is_balanced:
                ended = (sym.equal(as_index(records[p + CHILDREN]), p) for _, p in walks)
                b.break_if(sym.all_of(ended))
        return [b.let_index(records[place + LEAF]) for _, place in walks]

    def ballots(group: Expr, leaves: Sequence[Expr], slot: Expr) -> list[tuple[Dim, Expr]]:
        """Pairs of a target and what to combine into it."""
        at = [leaf * slots + slot for leaf in leaves]
        terms = [
            sym.select(group * abreast + i < trees, sym.cast(weights[position], float64), neutral)
            for i, position in enumerate(at)
        ]
        if owners is None:
            return [(slot, functools.reduce(combine, terms))]
        return [(owners[position], term) for position, term in zip(at, terms, strict=True)]

    def write(b: Builder, task: Expr, totals: Writable) -> None:
        share, first = b.let(task % shares), b.let(task // shares * _ROWS_PER_TASK)
        stop = b.let(sym.minimum(first + _ROWS_PER_TASK, samples))
        with b.loop(stop, start=first) as row, b.loop(targets) as target:
            totals[share, row, target] = neutral
        turns, steps = sym.ceil_div(groups - share, shares), sym.ceil_div(stop - first, together)
        with b.loop(turns) as turn, b.loop(steps) as step:
            group = b.let(turn * shares + share)
            at = [first + step * together + j for j in range(together)]
            leaves = walk(b, group, [b.let(sym.minimum(n, stop - 1)) for n in at])
            for j, n in enumerate(at):
                with b.when(j == 0 or n < stop), b.loop(slots) as slot:
                    for owner, term in ballots(group, leaves[j * abreast :][:abreast], slot):
                        totals[share, n, owner] = combine(totals[share, n, owner], term)

    tasks = sym.ceil_div(samples, _ROWS_PER_TASK) * shares
    work = sym.minimum(samples, _ROWS_PER_TASK) * (32 * int(table.depths.sum()) // shares + 1)
    (totals,) = handwritten(write, [(float64, (shares, samples, targets))], tasks=tasks, work=work)

    def score(n: Expr, target: Expr) -> Expr:
        total = functools.reduce(combine, [totals[share, n, target] for share in range(shares)])
        if combiner != "add":
            return sym.select(sym.equal(total, neutral), 0, total)
        return total / trees if aggregate == "AVERAGE" else total

    return converted(compute((samples, targets), score), dtype)


def _integers(values: Sequence[int] | Array) -> Array:
    return np.asarray(values, np.int64).ravel()


def _require_parallel(*lists: Array) -> None:
    require(len({len(values) for values in lists}) == 1, "the nodes' lists differ in length")


def _flags(values: Sequence[int], count: int) -> Array:
    return _integers(values) != 0 if len(values) else np.zeros(count, bool)


@ml_op("TreeEnsemble", since=5)
def tree_ensemble(
    x: Tensor,
    *,
    tree_roots: Sequence[int],
    nodes_modes: Array,
    nodes_featureids: Sequence[int],
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    n_targets: int | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    require(0 <= aggregate_function < len(_AGGREGATES), "aggregate_function is unknown")
    require(0 <= post_transform < len(TRANSFORMS), "post_transform is unknown")
    rows, modes = as_rows(x, working_type(x)), _integers(nodes_modes)

    def links(positions: Sequence[int], are_leaves: Sequence[int]) -> Array:
        _require_parallel(modes, numbers := _integers(positions), flags := _integers(are_leaves))
        require(bool(np.all(numbers >= 0)), "a node is missing")
        return np.where(flags, ~numbers, numbers)

    listed = np.ravel([] if membership_values is None else membership_values)
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)))
    askers = np.flatnonzero(modes == Mode.BRANCH_MEMBER).tolist()
    require(len(askers) <= len(sets), "membership_values has too few sets")
    forest = Forest(
        roots=_integers(tree_roots),
        modes=modes,
        features=_integers(nodes_featureids),
        thresholds=np.ravel(nodes_splits).astype(rows.dtype.numpy),
        on_true=links(nodes_truenodeids, nodes_trueleafs),
        on_false=links(nodes_falsenodeids, nodes_falseleafs),
        nan_is_true=_flags(nodes_missing_value_tracks_true, len(modes)),
        members=dict(zip(askers, sets, strict=False)),
        leaves=len(leaf_targetids),
    )
    _require_parallel(modes, forest.features, forest.thresholds, forest.nan_is_true)
    votes = _Votes(np.arange(forest.leaves), _integers(leaf_targetids), np.ravel(leaf_weights))
    targets = n_targets or max(leaf_targetids, default=0) + 1
    scores = _predict(rows, forest, votes, targets, list(_AGGREGATES)[aggregate_function])
    return converted(transformed(scores, TRANSFORMS[post_transform]), x.dtype)


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    """An attribute that is either a list of floats or, with more precision, a tensor."""
    tensor = attributes.get(f"{name}_as_tensor")
    return np.asarray(attributes.get(name, ()), np.float32) if tensor is None else np.ravel(tensor)


def _listed_forest(
    x: Tensor, given: Mapping[str, Any], prefix: str
) -> tuple[Tensor, Forest, _Votes]:
    """The older operators' form, in which leaves are nodes too, and nodes have ids."""

    def ints(name: str) -> Array:
        return _integers(given.get(name, ()))

    thresholds, trees, ids = (
        _numbers(given, "nodes_values"),
        ints("nodes_treeids"),
        ints("nodes_nodeids"),
    )
    rows = as_rows(x, float64 if thresholds.dtype == np.float64 else working_type(x))
    codes = {"LEAF": -1, **Mode.__members__}
    modes = _integers([codes.get(name, len(Mode)) for name in given.get("nodes_modes", ())])
    features, on_true, on_false = (
        ints(f"nodes_{n}ids") for n in ("feature", "truenode", "falsenode")
    )
    nan_is_true = _flags(given.get("nodes_missing_value_tracks_true", ()), len(modes))
    _require_parallel(modes, trees, ids, thresholds, features, on_true, on_false, nan_is_true)
    require(len(modes) > 0, "there are no nodes")
    is_test = modes >= 0
    numbers: Array = np.where(is_test, np.cumsum(is_test) - 1, -np.cumsum(~is_test, dtype=np.int64))
    keys = (trees << 32) + ids
    order = np.argsort(keys)

    def links(tree: Array, node: Array) -> Array:
        _require_parallel(tree, node)
        wanted = (tree << 32) + node
        found = order[np.searchsorted(keys[order], wanted) % len(keys)]
        require(np.array_equal(keys[found], wanted), "a node is missing")
        return np.asarray(numbers[found])

    on_true, on_false = (links(trees[is_test], node[is_test]) for node in (on_true, on_false))
    firsts = np.unique(trees, return_index=True)[1]
    forest = Forest(
        roots=numbers[firsts],
        modes=modes[is_test],
        features=features[is_test],
        thresholds=thresholds[is_test].astype(rows.dtype.numpy),
        on_true=on_true,
        on_false=on_false,
        nan_is_true=nan_is_true[is_test],
        members={},
        leaves=int(np.sum(~is_test)),
    )
    voters = links(ints(f"{prefix}_treeids"), ints(f"{prefix}_nodeids"))
    targets, weights = ints(f"{prefix}_ids"), _numbers(given, f"{prefix}_weights")
    _require_parallel(voters, targets, weights)
    return rows, forest, _Votes(~voters[voters < 0], targets[voters < 0], weights[voters < 0])


def _with_base(scores: Tensor, base: Array) -> Tensor:
    require(len(base) in (0, 1, scores.shape[1]), "base_values needs a value for each target")
    return scores + constant(base, scores.dtype) if len(base) else scores


@ml_op("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Tensor,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Tensor:
    """Open in the spec: a tree's root is the first of its nodes."""
    scores = _predict(*_listed_forest(x, nodes, "target"), n_targets, aggregate_function)
    scores = _with_base(scores, _numbers(nodes, "base_values"))
    return converted(transformed(scores, post_transform), float32)


@ml_op("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] | None = None,
    classlabels_strings: Sequence[str] | None = None,
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Tensor, Tensor]:
    """Open in the spec: where there are two classes and all votes are for one, their sum is the
    second class's: its probability if no weight is negative and there is no transform, else its
    margin.
    """
    labels = class_labels(classlabels_int64s, classlabels_strings)
    classes, base = (
        len(classlabels_int64s or classlabels_strings or ()),
        _numbers(nodes, "base_values"),
    )
    rows, forest, votes = _listed_forest(x, nodes, "class")
    if classes != 2 or len(np.unique(votes.targets)) != 1:
        scores = _with_base(_predict(rows, forest, votes, classes, "SUM"), base)
        best, results = best_class(scores), transformed(scores, post_transform)
    else:
        single = _Votes(votes.leaves, np.zeros_like(votes.targets), votes.weights)
        scores = _with_base(_predict(rows, forest, single, 1, "SUM"), base[-1:])
        is_probability = post_transform == "NONE" and bool(np.all(votes.weights >= 0))
        best = compute(scores.shape[:1], lambda n: as_index(scores[n, 0] > is_probability / 2))
        results = two_sided(scores, post_transform, is_probability=is_probability)
    return take(labels, best, 0), converted(results, float32)
