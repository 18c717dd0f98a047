"""What can be said of a model without running it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxite.model import Model
from onnxite.runtime.artifact import is_artifact
from onnxite.runtime.fleet import builds, for_this_cpu

if TYPE_CHECKING:
    from onnx import NodeProto


def operator_names(nodes: Iterable[NodeProto]) -> Iterator[str]:
    """One for each node, those of subgraphs included."""
    for node in nodes:
        yield node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from operator_names(graph.node)


def _operators(path: Path) -> dict[str, int]:
    if is_artifact(path):
        return {}
    from onnxite.frontend import read_model

    return dict(Counter(operator_names(read_model(path).graph.node)).most_common())


def _number(formula: str) -> int | str:
    return int(formula) if formula.isdigit() else formula


def facts(model: Model, path: Path) -> dict[str, Any]:
    """`flops` and `peak_memory_bytes` are numbers, or formulas in the symbolic dimensions."""
    program = for_this_cpu(model._program)
    plan = program.plan
    return {
        "inputs": [{"name": x.name, "type": x.type} for x in model.inputs],
        "outputs": [{"name": x.name, "type": x.type} for x in model.outputs],
        "state": [
            {"input": x.input, "output": x.output, "stored_as": x.element, "grows": x.grows}
            for x in plan.states
        ],
        "metadata": model.metadata,
        "operators": _operators(path),
        "host_operators": [call.origin for call in plan.host_calls],
        "platform": program.platform,
        "arch": program.arch,
        "features": [build.features for build in builds(model._program)],
        "options": program.declared.options,
        "precision": model.precision,
        "widened": model.widened,
        "kernels": len(plan.kernels),
        "code_bytes": len(program.code),
        "weight_bytes": model._program.weights.size,
        "flops": _number(plan.flops),
        "peak_memory_bytes": _number(plan.peak_memory),
    }
