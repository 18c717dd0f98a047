"""Making states of some inputs and outputs. Where it can, a run changes a state in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from onnxite.dtypes import DType
from onnxite.errors import InputError
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.graph import State
from onnxite.graph.primitives import define
from onnxite.passes.cleanup import remove_unused, sizes_only
from onnxite.passes.states import updates
from onnxite.passes.states.finding import (
    Branched,
    Change,
    Changed,
    Finder,
    Renewed,
    Unchanged,
    parts_of,
)
from onnxite.passes.states.sizes import Sizes
from onnxite.runtime.containers import first_ports
from onnxite.runtime.pairs import state_pairs
from onnxite.runtime.program import Cut, StateInfo
from onnxite.runtime.signature import TensorInfo
from onnxite.symbolic import (
    MAX_SIZE,
    Dim,
    Expr,
    Shape,
    Var,
    as_index,
    convert,
    estimate,
    maximum,
    rewriter,
)


def _check_pair(past: TensorInfo, present: TensorInfo) -> None:
    for info in (past, present):
        if not info.is_plain or info.dtype.hasobject:
            raise InputError(f"a state must be a tensor of numbers with one rank, and not {info}")
    sizes = zip(past.shape or (), present.shape or (), strict=False)
    clashes = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if clashes or (past.element, len(past.shape or ())) != (
        present.element,
        len(present.shape or ()),
    ):
        raise InputError(f"the output {present} cannot be the next value of the input {past}")


class _Store:
    """A state's memory. The axis that grows is the slowest, so that no row ever changes place."""

    def __init__(self, number: int, past: Tensor, dtype: DType, grows: int | None) -> None:
        self.number, self.past, self.dtype = number, past, dtype
        self.order = sorted(range(past.rank), key=lambda d: d != grows)
        self.first = self.tensor(past.shape, range(past.rank))

    def picked(self, values: Sequence[Dim], axes: Sequence[int]) -> list[Dim]:
        """In the order of memory, from values for these `axes` of the state."""
        return [values[axes.index(d)] for d in self.order]

    def tensor(self, shape: Sequence[Dim], axes: Sequence[int]) -> Tensor:
        return Tensor(self.dtype, self.picked(shape, axes), self.past.name)

    def view(self, x: Tensor, stored: Tensor, axes: Sequence[int]) -> nodes.Compute:
        node = define(x.shape, lambda *at: convert(stored[self.picked(at, axes)], x.dtype))
        return replace(node, outputs=(x,))

    def placed(
        self, update: nodes.Update, old: Tensor | None, shape: Sequence[Dim], axes: Sequence[int]
    ) -> nodes.Update:
        at = [x for x in self.picked(update.overwrites, axes) if isinstance(x, Expr)]
        update = replace(update, operands=(old,) if old is not None else ())
        return update.storing(self.tensor(shape, axes), at)


class _Editor:
    """Collects the changes for all states, and then rebuilds the graph once."""

    def __init__(self) -> None:
        self._replaced: dict[nodes.Node, list[nodes.Node]] = {}
        self._endings: dict[nodes.Region, list[nodes.Node]] = defaultdict(list)
        self._stand_ins: dict[Tensor, Tensor] = {}  # for the outputs of branches
        self._results: dict[tuple[nodes.Region, int], Tensor] = {}
        self._learnt: dict[nodes.Node, dict[tuple[Dim, ...], Var]] = defaultdict(dict)

    def make(self, change: Change, store: _Store, region: nodes.Region) -> Shape:
        """Gives the state's shape at the end of the region."""
        if isinstance(change, Branched):
            return self._in_arms(change, store)
        if isinstance(change, Renewed):
            x = change.tensor
            update = updates.copying(x, [0] * x.rank, store.number)
            self._endings[region].append(store.placed(update, None, x.shape, range(x.rank)))
            return x.shape
        if isinstance(change, Unchanged):
            return store.past.shape
        (x,), stored, body = change.node.outputs, store.first, list[nodes.Node]()
        for update in _updates(change, store.number):
            update = replace(update, origins=change.node.origins)
            body.append(store.placed(update, stored, x.shape, change.axes))
            (stored,) = body[-1].outputs
        self._replaced[change.node] = [*body, store.view(x, stored, change.axes)]
        return tuple(x.shape[change.axes.index(d)] for d in range(x.rank))

    def _in_arms(self, change: Branched, store: _Store) -> Shape:
        """The branch's result becomes an empty tensor, whose dimensions tell it the sizes."""
        node, learnt = change.node, self._learnt[change.node]
        arms = zip(change.arms, node.regions, strict=True)
        shapes = [self.make(arm, store, region) for arm, region in arms]
        for sizes in zip(*shapes, strict=True):
            if sizes not in learnt and not all(isinstance(n, int) and n == sizes[0] for n in sizes):
                learnt[sizes] = Var(
                    "rows", bounds=(0, MAX_SIZE), estimate=max(map(estimate, sizes))
                )
        final = tuple(learnt.get(sizes, sizes[0]) for sizes in zip(*shapes, strict=True))
        for region, shape in zip(node.regions, shapes, strict=True):
            empty = sizes_only([*region.results[change.position].shape, *shape])
            self._endings[region].append(empty)
            self._results[region, change.position] = empty.output
        x = node.outputs[change.position]
        self._stand_ins[x] = sizes_only([*x.shape, *final]).output
        return final

    def rebuilt(self, region: nodes.Region) -> nodes.Region:
        body: list[nodes.Node] = []
        for node in region.nodes:
            if isinstance(node, nodes.If) and node in self._learnt:
                node = replace(
                    node,
                    outputs=tuple(self._stand_ins.get(x, x) for x in node.outputs),
                    symbols=(*node.symbols, *self._learnt[node].values()),
                    regions=tuple(map(self.rebuilt, node.regions)),
                )
            body += self._replaced.get(node, [node])
        results = (self._results.get((region, i), x) for i, x in enumerate(region.results))
        return nodes.Region((*body, *self._endings[region]), tuple(results))


def _updates(change: Changed, state: int) -> list[nodes.Update]:
    node = change.node
    if isinstance(node, nodes.Handwritten):
        return [updates.scattering(node, state)]
    if isinstance(node, nodes.Compute) and change.rows:
        return [updates.computing(node, change.rows, state)]
    found, (first, *parts) = [], node.operands
    starts = [size if d == change.along else 0 for d, size in enumerate(first.shape)]
    for part in parts:
        found.append(updates.copying(part, starts, state))
        starts = [n + part.shape[d] if d == change.along else 0 for d, n in enumerate(starts)]
    return found


def _growing_axes(change: Change, past: Tensor) -> set[int]:
    return {
        part.axes[part.along]
        for part in parts_of(change)
        if isinstance(part, Changed) and part.along is not None
        if part.node.outputs[0].shape[part.along] != past.shape[part.axes[part.along]]
    }


def _only_overwrites(change: Change | None, past: Tensor) -> bool:
    """A dense array's rows would have to move if it shrank. To grow it is refused at run time."""
    if not isinstance(change, Changed) or isinstance(change.node, nodes.Concat):
        return False
    if (axis := change.along) is None:
        return True
    size, old = as_index(change.node.outputs[0].shape[axis]), past.shape[change.axes[axis]]
    return maximum(size, old) is size


def _narrowest(change: Change, past: Tensor) -> DType | None:
    """A state that the model rounds to 16 bits on its way is stored so."""
    types = {t for part in parts_of(change) if not isinstance(part, Renewed) for t in part.types}
    halves = {dtype for dtype in types if dtype.is_half} or {past.dtype}
    return halves.pop() if len(halves) == 1 else None


class _Keeper:
    def __init__(self, graph: Graph, sizes: Sizes, *, lent: bool) -> None:
        self._graph, self._sizes, self._lent = graph, sizes, lent
        self._finder, self._editor = Finder(graph, sizes.settled), _Editor()
        self._states: list[State] = []
        self._views: list[nodes.Compute] = []  # that make the model's inputs of the states
        self._replacements: list[Tensor] = []

    def add(self, names: tuple[str, str], past: Tensor, present: Tensor) -> bool:
        """Whether it could."""
        given = Tensor(past.dtype, self._sizes.settled(past), past.name)
        change = self._finder.change(past, present)
        dtype = None if change is None else _narrowest(change, past)
        growing = set() if change is None else _growing_axes(change, given)
        if dtype is None or len(growing) > 1:
            change, dtype, growing = None, past.dtype, set()
        if self._lent and not (dtype is past.dtype and _only_overwrites(change, past)):
            return False
        grows = min(growing, default=None)
        store = _Store(len(self._states), given, dtype, None if self._lent else grows)
        self._views.append(store.view(past, store.first, range(past.rank)))
        if change is None:
            self._replacements.append(present)
            final, forgets = None, True
        else:
            final = self._editor.make(change, store, self._graph.body)
            forgets = grows is None and any(isinstance(x, Changed) for x in parts_of(change))
        layout, start = tuple(map(Cut, store.order)), self._sizes.start(past, present, grows)
        info = StateInfo(*names, dtype.name, layout, start, grows, forgets)
        self._states.append(State(info, given, store.first, final))
        return True

    def graph(self, gone: Container[int]) -> Graph:
        """Without the outputs at the positions that are `gone`."""
        body, pasts = self._editor.rebuilt(self._graph.body), [x.output for x in self._views]
        results = [x for position, x in enumerate(body.results) if position not in gone]
        fed = [x for x in self._graph.inputs if x not in pasts]
        left = {n for x in fed for n in x.shape}
        first = [*[x for x in self._sizes.bindings() if x.symbol not in left], *self._views]
        graph = replace(
            self._graph,
            inputs=(*fed, *[x.stored for x in self._states]),
            body=nodes.Region((*first, *body.nodes), (*results, *self._replacements)),
            states=tuple(self._states),
        )
        others = [view for x in pasts for view in self._finder.views_of(x)]
        return remove_unused(_reading_through(graph, [*self._views, *others]))


def keep_states(graph: Graph, state: Mapping[str, str] | bool, *, lent: bool) -> Graph:
    """States that are `lent` lie in the caller's dense arrays. Pairs that cannot are left out."""
    signature = graph.signature
    takes, gives = ({x.name: x for x in infos} for infos in (signature.inputs, signature.outputs))
    pairs, outputs = state_pairs(state, [*takes], [*gives]), first_ports(signature.outputs)
    for name, output in pairs.items():
        _check_pair(takes[name], gives[output])
    inputs = {name: graph.inputs[port] for name, port in first_ports(signature.inputs).items()}
    fed = {name: x for name, x in inputs.items() if name not in pairs and takes[name].is_plain}
    keeper = _Keeper(graph, Sizes(graph, fed, [inputs[name] for name in pairs]), lent=lent)
    gone = {
        outputs[output]
        for name, output in pairs.items()
        if keeper.add((name, output), inputs[name], graph.outputs[outputs[output]])
    }
    return keeper.graph(gone)


def _reading_through(graph: Graph, views: Sequence[nodes.Compute]) -> Graph:
    """Fusion would store a view that another region reads, which is a copy of the whole state."""
    makers = {view.output: view for view in views}

    def formula(read: Expr) -> Expr | None:
        if not isinstance(read, Read) or read.tensor not in makers:
            return None
        return through(makers[read.tensor].element(read.args))

    through = rewriter(formula)
    return graph.with_nodes(lambda n: n if makers.keys().isdisjoint(n.inputs()) else n.map(through))
