"""Making states of some inputs and outputs. Where it can, a run changes a state in place."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from onnxite.dtypes import DType
from onnxite.errors import InputError
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.graph import State
from onnxite.passes.cleanup import remove_unused
from onnxite.passes.states.editing import Editor, Store
from onnxite.passes.states.finding import (
    Change,
    Changed,
    Finder,
    Renewed,
    parts_of,
)
from onnxite.passes.states.sizes import Sizes
from onnxite.runtime.containers import first_ports
from onnxite.runtime.pairs import state_pairs
from onnxite.runtime.program import Cut, StateInfo
from onnxite.runtime.signature import TensorInfo
from onnxite.symbolic import (
    Expr,
    as_index,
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
        self._finder, self._editor = Finder(graph, sizes.settled), Editor()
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
        store = Store(len(self._states), given, dtype, None if self._lent else grows)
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
