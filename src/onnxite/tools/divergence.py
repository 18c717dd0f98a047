"""From a model that gives a wrong answer to the fewest nodes that do.

Looking at every intermediate tensor at once would undo the fusion that may be at fault. So this
bisects on a window of the nodes, which is fed the judge's values, and which always fails.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from onnxite.errors import InputError, OnnxiteError
from onnxite.runtime.artifact import write_atomically
from onnxite.tools.compare import difference
from onnxite.tools.peers import Run
from onnxite.tools.tensors import proto_bytes


class Case(NamedTuple):
    model: ModelProto
    inputs: dict[str, Any]
    outputs: dict[str, Any]

    @property
    def nodes(self) -> list[str]:
        working = (node for node in self.model.graph.node if node.op_type != "Constant")
        return [f"{n.op_type} {n.name or next(iter(n.output), '')!r}" for n in working]

    def save(self, folder: Path) -> None:
        """In ONNX's test layout, which `onnxite verify` reads."""
        data = folder / "test_data_set_0"
        try:
            data.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"cannot make {str(data)!r}: {error.strerror}") from error
        for prefix, values in (("input", self.inputs), ("output", self.outputs)):
            for position, (name, value) in enumerate(values.items()):
                write_atomically(data / f"{prefix}_{position}.pb", [proto_bytes(name, value)])
        write_atomically(folder / "model.onnx", [self.model.SerializeToString()])


def reads(node: NodeProto) -> Iterator[str]:
    """The names that the node uses, in its subgraphs too."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        graph: GraphProto
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from (value.name for value in graph.output)
            for inner in graph.node:
                yield from reads(inner)


def needed_for(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]


def all_values(
    model: ModelProto, feeds: Mapping[str, Any], judge: Callable[[ModelProto], Run]
) -> dict[str, Any]:
    """The inputs, and the judge's value of each node's outputs."""
    exposed = ModelProto()
    exposed.CopyFrom(model)
    listed = {value.name for value in model.graph.output}
    inner = [name for node in model.graph.node for name in node.output if name not in listed]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, filter(None, inner)))
    return dict(feeds) | judge(exposed)(feeds)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray):
        raise InputError(f"{name!r} is not a tensor")
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, value.shape)


def _varying(nodes: Sequence[NodeProto], inputs: Iterable[str]) -> set[str]:
    found = set(inputs)
    for node in nodes:
        if not found.isdisjoint(reads(node)):
            found.update(node.output)
    return found


def cut_at(
    whole: Case, values: Mapping[str, Any], cuts: Collection[str]
) -> tuple[ModelProto, dict[str, Any]]:
    """A model and its feeds. Each cut is an output, and its readers get its `values` instead."""
    model = ModelProto()
    model.CopyFrom(whole.model)
    graph, feeds = model.graph, dict(whole.inputs)
    varying = _varying(graph.node, feeds)
    listed = {value.name for value in graph.output}
    fed = {
        n: f"{n}@judge" for node in graph.node for n in node.output if n in cuts and n in varying
    }
    for node in graph.node:
        node.input[:] = [fed.get(name, name) for name in node.input]
    for name, alias in fed.items():
        feeds[alias] = values[name]
        graph.input.append(_declared(alias, values[name]))
        if name not in listed:
            graph.output.append(_declared(name, values[name]))
    return model, feeds


class Windows:
    """Parts of a model, as models of their own. What was constant in it stays so."""

    def __init__(self, model: ModelProto, values: Mapping[str, Any]) -> None:
        self._model, self._values = model, values
        self._inputs = {value.name: value for value in model.graph.input if value.name in values}
        self._varying = _varying(model.graph.node, self._inputs)

    def case(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> Case:
        source, values = self._model, self._values
        nodes = needed_for(nodes, outputs)
        made = {name for node in nodes for name in node.output}
        used = dict.fromkeys(n for node in nodes for n in reads(node) if n not in made)
        cut = [name for name in used if name in values]
        feeds = {name: values[name] for name in cut if name in self._varying}
        graph = helper.make_graph(
            nodes,
            source.graph.name or "part",
            [self._inputs.get(name) or _declared(name, value) for name, value in feeds.items()],
            [_declared(name, values[name]) for name in outputs],
            [t for t in source.graph.initializer if t.name in used and t.name not in values]
            + [numpy_helper.from_array(np.asarray(values[n]), n) for n in cut if n not in feeds],
        )
        model = helper.make_model(
            graph,
            opset_imports=source.opset_import,
            functions=source.functions,
            ir_version=max(source.ir_version, 4),  # older ones list each weight as an input
        )
        return Case(model, feeds, {name: values[name] for name in outputs})


def minimize(
    model: ModelProto,
    values: Mapping[str, Any],
    output: str,
    ours: Callable[[ModelProto], Run],
    tolerance: float | None = None,
) -> Case | None:
    """The first few nodes behind the wrong `output` that go wrong by themselves, if any do."""
    windows, nodes = Windows(model, values), needed_for(model.graph.node, [output])

    def attempt(start: int, stop: int, outputs: Sequence[str]) -> str | None:
        """The first of the outputs that the window gets wrong."""
        try:
            case = windows.case(nodes[start:stop], outputs)
            got = ours(case.model)(case.inputs)
        except OnnxiteError:  # this cut does not stand alone
            return None
        return next((n for n in outputs if not difference(got[n], values[n], tolerance)[1]), None)

    def crossing(stop: int) -> list[str]:
        later = {name for node in nodes[stop:] for name in reads(node)}
        made = (name for node in nodes[:stop] for name in node.output)
        return [name for name in made if name in later and isinstance(values[name], np.ndarray)]

    if not nodes or attempt(0, len(nodes), [output]) is None:
        return None
    right, wrong = 0, len(nodes)
    while wrong - right > 1:
        middle = (right + wrong) // 2
        if (found := attempt(0, middle, crossing(middle))) is None:
            right = middle
        else:
            wrong, output = middle, found
    if attempt(0, wrong, [output]) is None:
        return windows.case(nodes[:wrong], crossing(wrong))
    nodes = needed_for(nodes[:wrong], [output])
    fails, passes = 0, len(nodes)
    while passes - fails > 1:
        middle = (fails + passes) // 2
        if attempt(middle, len(nodes), [output]) is None:
            passes = middle
        else:
            fails = middle
    return windows.case(nodes[fails:], [output])
