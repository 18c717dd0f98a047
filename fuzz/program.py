"""A random graph under construction, with the right answer for each of its values.

Each node is run by ONNX Runtime as it is added, on every run's values. So a rule needs no shape
inference: it proposes a node, and the node stays if it is valid and its answer is well defined.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzz import judge
from fuzz.judge import MOST_ELEMENTS, Noise, Rejected, need, rounded
from fuzz.sessions import as_sparse
from onnxite.dtypes import Array
from onnxite.tools.divergence import needed_for, reads
from onnxite.tools.twin import NARROW, wide

RUNS = 6  # sets of inputs for each graph: a run costs far less than a compile
EXACT = [Noise()] * RUNS
_NO_DATA = (-9999, -32768, 65504, 1e20, -1e30)  # what rasters hold where nothing was measured

Dim = int | tuple[int, ...]  # a symbolic dimension is its size in each run


def sizes(dim: Dim) -> tuple[int, ...]:
    return (dim,) * RUNS if isinstance(dim, int) else dim


def as_dim(each: Sequence[int]) -> Dim:
    return int(each[0]) if len(set(each)) == 1 else tuple(map(int, each))


@dataclass(eq=False)
class Value:
    name: str
    dtype: np.dtype[Any]  # as declared: the arrays of a narrow float are float32
    arrays: list[Array]
    noise: list[Noise]
    is_constant: bool = False
    is_sparse: bool = False  # as declared: its arrays are dense

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def shape(self) -> list[Dim]:
        return [as_dim(each) for each in zip(*(x.shape for x in self.arrays), strict=True)]

    @property
    def is_float(self) -> bool:
        return self.arrays[0].dtype.kind == "f"

    @property
    def is_single(self) -> bool:
        """Whether it is float32 between nodes."""
        return self.arrays[0].dtype == np.float32

    @property
    def has_outliers(self) -> bool:
        return any(noise.swayed is not None for noise in self.noise)

    def stored(self, run: int) -> Array:
        """As an input, a weight or an output holds it."""
        return rounded(self.arrays[run], self.dtype)

    def declared(self) -> onnx.ValueInfoProto:
        dims = [d if isinstance(d, int) else "n" + "_".join(map(str, d)) for d in self.shape]
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        dense = helper.make_tensor_value_info(self.name, element, dims)
        return as_sparse(dense) if self.is_sparse else dense


@dataclass
class Program:
    """Values that the nodes read and do not make are the model's inputs and weights."""

    nodes: list[onnx.NodeProto]
    outputs: list[str]
    values: dict[str, Value]
    opset: int
    runs: tuple[int, ...] = tuple(range(RUNS))

    def _sources(self) -> list[Value]:
        made = {name for node in self.nodes for name in node.output}
        used = dict.fromkeys([*(n for node in self.nodes for n in reads(node)), *self.outputs])
        return [self.values[name] for name in used if name in self.values and name not in made]

    def model(self) -> onnx.ModelProto:
        sources = self._sources()
        graph = helper.make_graph(
            self.nodes,
            "fuzzed",
            [x.declared() for x in sources if not x.is_constant],
            [self.values[name].declared() for name in self.outputs],
            [numpy_helper.from_array(x.stored(0), x.name) for x in sources if x.is_constant],
        )
        return judge.model_of(graph, self.opset)

    def feeds(self, run: int) -> dict[str, Array]:
        return {x.name: x.stored(run) for x in self._sources() if not x.is_constant}

    @property
    def is_faithful(self) -> bool:
        """Whether its inputs and weights can hold their values, as a narrow node's may not."""
        return all(
            np.array_equal(x.stored(run).astype(np.float32), x.arrays[run], equal_nan=True)
            for x in self._sources()
            if x.dtype in NARROW
            for run in self.runs
        )

    def keeping(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> Program:
        return replace(self, nodes=needed_for(nodes, outputs), outputs=list(outputs))


class Draft(Random):
    """What rules build with: the graph so far, and the random choices."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.values: dict[str, Value] = {}
        self.pool: list[Value] = []  # what later nodes may use
        self.is_symbolic, self.is_poisoned = self.chance(0.5), self.chance(0.12)
        self.has_outliers = not self.is_poisoned and self.chance(0.15)
        self.opset = self.choice([19, 21, 21, 23])
        self._late_operands = self.choice([0, 0, 0.1, 0.6])
        self._count = 0

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def flag(self) -> int:
        return self.randrange(2)

    def size(self, most: int = 40) -> int:
        """Small, or about the edge of a vector or a tile."""
        edge = self.choice([4, 6, 8, 8, 12, 16, 16, 24, 32, 48, 64, 96, 128, 256])
        size = self.randint(1, 7) if self.chance(0.35) else edge + self.choice([-1, 0, 0, 0, 1, 3])
        return size if size <= most else self.randint(1, most)

    def dim(self, most: int = 40, least: int = 0) -> Dim:
        if self.is_symbolic and self.chance(0.5):
            each = [self.size(most) for _ in range(RUNS - 1)] + [self.choice([0, 1, 1, 1, 2])]
            return as_dim([max(n, least) for n in each])
        return max(0 if self.chance(0.01) else self.size(most), least)

    def axis(self, rank: int) -> int:
        need(rank > 0)
        return self.randrange(-rank, rank)

    def name(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _add(self, value: Value) -> Value:
        need(all(x.size <= MOST_ELEMENTS for x in value.arrays))
        self.values[value.name] = value
        return value

    def _source(self, prefix: str, data: Sequence[Any], dtype: Any) -> Value:
        arrays = [rounded(x, dtype).astype(wide(dtype), copy=False) for x in data]
        arrays *= RUNS // len(arrays)
        return self._add(Value(self.name(prefix), np.dtype(dtype), arrays, EXACT, prefix == "c"))

    def constant(self, data: Any, dtype: Any = np.int64) -> Value:
        return self._source("c", [data], dtype)

    def input(self, arrays: Sequence[Any], dtype: Any = np.int64) -> Value:
        return self._source("x", arrays, dtype)

    def operand(self, data: Any, dtype: Any = np.int64) -> Value:
        """Mostly a constant; sometimes the same numbers, but fed at run time."""
        is_late = self.chance(self._late_operands)
        return self.input([data] * RUNS, dtype) if is_late else self.constant(data, dtype)

    def _data(self, shape: Sequence[int], dtype: Any, scale: float) -> Array:
        need(np.prod(shape) <= MOST_ELEMENTS)
        dtype = wide(dtype)
        kind = dtype.kind
        if kind == "f":
            return np.array(self.rng.standard_normal(shape) * scale, dtype)
        limit = 2 if kind == "b" else self.choice([3, 20, 120])
        return np.array(self.rng.integers(-limit * (kind == "i"), limit, shape), dtype)

    def _plant_outliers(self, x: Array, dtype: Any) -> Noise:
        """A few huge elements, or a patch of no data through all of the leading axes."""
        if not x.size:
            return Noise()
        swayed, most = np.zeros(x.shape, bool), 65504 if dtype == np.float16 else 1e30
        if x.ndim > 1 and self.chance(0.3):
            corner = [self.randrange(n) for n in x.shape[-2:]]
            swayed[..., *[slice(i, i + self.randint(1, 9)) for i in corner]] = True
            x[swayed] = np.clip(self.choice(_NO_DATA), -most, most)
        else:
            swayed.flat[self.rng.integers(x.size, size=self.randint(1, 3))] = True
            size = 10 ** self.uniform(4, self.choice([6, 12, 30]))
            x[swayed] = (
                min(size, most) * self.rng.uniform(0.5, 1, swayed.sum()) * self.choice([-1, 1])
            )
        return Noise(swayed=swayed)

    def fresh(self, shape: Sequence[Dim], dtype: Any, scale: float = 1) -> Value:
        """A new input."""
        arrays = [self._data([sizes(d)[run] for d in shape], dtype, scale) for run in range(RUNS)]
        for x in arrays[RUNS // 2 :]:
            if self.is_poisoned and x.dtype.kind == "f" and x.size:
                for _ in range(self.randrange(3)):
                    x.flat[self.randrange(x.size)] = self.choice([np.nan, np.inf, -np.inf, 0, -0.0])
        noise = EXACT
        if self.has_outliers and arrays[0].dtype.kind == "f" and (not self.pool or self.flag()):
            noise = [self._plant_outliers(x, dtype) for x in arrays[: RUNS // 2]] + EXACT[
                RUNS // 2 :
            ]
        value = self.input(arrays, dtype)
        value.noise = noise
        return value

    def weight(self, shape: Sequence[Dim], dtype: Any, scale: float = 1) -> Value:
        """Mostly a constant, where the shape allows."""
        fixed = [dim for dim in shape if isinstance(dim, int)]
        if len(fixed) == len(shape) and self.chance(0.85):
            return self.constant(self._data(fixed, dtype, scale), dtype)
        runs = ([sizes(dim)[run] for dim in shape] for run in range(RUNS))
        return self.input([self._data(each, dtype, scale) for each in runs], dtype)

    def like(self, shape: Sequence[Dim], dtype: Any) -> Value:
        """A value that exists already, which makes it a shared one, or a new one."""
        known = [x for x in self.pool if x.shape == list(shape) and x.dtype == dtype]
        if known and self.chance(0.7):
            return self.choice(known)
        return self.weight(shape, dtype) if self.chance(0.5) else self.fresh(shape, dtype)

    def ops(self, op: str, count: int, *inputs: Value | None, **attributes: Any) -> list[Value]:
        """Add a node with `count` outputs. Attributes that are None are left out."""
        domain, _, op = op.rpartition(".")
        names = [self.name() for _ in range(count)]
        given = [x.name if x else "" for x in inputs]
        while given and not given[-1]:
            given.pop()
        node = helper.make_node(op, given, names, domain=domain or None, **attributes)
        used = [self.values[name] for name in dict.fromkeys(reads(node)) if name in self.values]
        operands = [judge.Operand(x.name, x.dtype, x.arrays, x.noise) for x in used]
        is_constant = all(x.is_constant for x in used)
        results = [
            self._add(Value(*result, is_constant))
            for result in judge.evaluate(node, operands, self.opset, self.rng)
        ]
        self.nodes.append(node)
        self.pool += results
        return results

    def op(self, op: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.ops(op, 1, *inputs, **attributes)[0]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Undo what was added, if any of it is rejected."""
        nodes, pool = len(self.nodes), len(self.pool)
        try:
            yield
        except Rejected:
            del self.nodes[nodes:], self.pool[pool:]

    @contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """Nodes added inside go to the list, and their values end with it."""
        outer, known = (self.nodes, self.pool), set(self.values)
        inner = self.nodes = []
        self.pool = list(self.pool)
        try:
            yield inner
        finally:
            self.nodes, self.pool = outer
            for name in self.values.keys() - known:
                if name.startswith("v"):
                    del self.values[name]
