"""Write operators.md from the registry: `python docs/generate_operators.py`."""

import inspect
import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from onnxite.frontend.library import NEWEST, OLDEST_OPSET, is_supported
from onnxite.frontend.schemas import find_schema
from onnxite.ops.registry import all_operators, lookup
from onnxite.runtime.containers import MAX_UNDECLARED_RANK

PAGE = Path(__file__).with_name("operators.md")
OPEN = "Open in the spec:"

INTRODUCTION = f"""\
# Operators

This page is generated: after changing an operator, run `python docs/generate_operators.py`.

Onnxite implements opsets {OLDEST_OPSET} to {NEWEST[""]} of `ai.onnx`. An older model goes through
`onnx.version_converter` first, and a newer one is refused. A model's own functions are inlined.
Nodes that no output needs are dropped, and so need not be supported. For an operator that is not
here, see [Adding an operator](adding-an-operator.md).

## Values

| ONNX type | In Python |
|---|---|
| tensor | an array; after an `If`, or a `Squeeze` with no axes, its rank may vary |
| sequence of tensors | a list of arrays, of any shapes and ranks |
| optional | its value, or `None` |
| map, or sequence of maps | a dict, or a list of dicts |

Of the shape declared for the tensors in a sequence or an optional input, only the rank is checked;
where none is declared, it may be up to {MAX_UNDECLARED_RANK}.
Sparse tensors are made dense; a sparse input takes an array, or a SciPy matrix. Sequences of
sequences are refused. Declared output shapes are ignored.

A `float16` or `bfloat16` tensor is `float32` between nodes, also through subgraphs, a `Loop`'s
states and sequences. It is rounded only at a `Cast` or `CastLike` from another type, where its bits
or its text are taken, and on leaving the model. An output that also feeds other nodes feeds them
unrounded. Weights, and whatever else is only moved, stay narrow in memory.
`QuantizeLinear` divides in its scale's type, or in its `precision`, as the spec says.

[Reliability](reliability.md#limits) lists the limits on rank, nesting and size.

## ONNX's backend interface

`onnxite.backend` has `prepare`, `run_model`, `run_node`, `is_compatible` and `supports_device`, and
the classes `Backend` and `BackendRep`. `prepare` compiles, and passes its keywords to
`onnxite.compile`. `tests/ops/test_onnx_suite.py` runs ONNX's node tests through it, and lists each
expected failure with its reason.
"""

MICROSOFT = """\
## ONNX Runtime's own operators

Every operator that ONNX Runtime 1.32 runs on a CPU is here, but for `MemcpyFromHost` and
`MemcpyToHost`, which only a model split between devices holds. Operators that it has only for GPUs
are refused. Where its kernel ignores what its documentation promises, the last table says which we
follow.

A model that ONNX Runtime saved at its highest level holds `com.microsoft.nchwc` operators, whose
weights lie in blocks of 8 or 16 channels, as suited the CPU that saved it. The file does not say
which. Onnxite reads it off padded channels, reshapes, and the sizes of trained filters. Where none
of these shows it, as with random weights, Onnxite takes the block that ONNX Runtime would here, and
refuses a target with another.
"""

WINDOWS = """\
A pooling window that is larger than its padded input, by less than a stride, has one position and
covers what is there: a 2x2 `MaxPool` of stride 2 on `[[0, 1, 2, 3]]` is `[[1, 3]]`. Larger by less
than two strides it has none, and beyond that it is an error. `DeformConv` counts in the same way.
In every other convolution such a window is an error. So is pooling over an empty spatial axis, and
a `ConvTranspose` or `MaxUnpool` whose padding leaves nothing.
"""


def names_by_domain() -> dict[str, list[str]]:
    names = defaultdict(set)
    standard = [(s.domain, s.name) for s in onnx.defs.get_all_schemas()]
    for domain, name in [*all_operators(), *standard]:
        names[domain].add(name)
    return {domain: sorted(names[domain]) for domain in sorted(names)}


def entry(domain: str, name: str) -> tuple[str, str]:
    """The operator's group, and its name with the first opset in which it works."""
    every = range(1 if domain else OLDEST_OPSET, NEWEST.get(domain, 1) + 1)
    defined = [opset for opset in every if find_schema(domain, name, opset)] or every
    works = [opset for opset in defined if is_supported(domain, name, opset)]
    if not works:
        return "Not supported", name
    text = name if works[0] == every[0] else f"{name}({works[0]})"
    return "Built in" if lookup(
        domain, name, works[-1]
    ) else "Expanded from ONNX's definition", text


def domain_section(domain: str, names: list[str]) -> str:
    groups = defaultdict(list)
    for name in names:
        group, text = entry(domain, name)
        groups[group].append(text)
    paragraphs = [
        textwrap.fill(f"**{group}:** {', '.join(groups[group])}.", 100) for group in sorted(groups)
    ]
    return "\n\n".join([f"### `{domain or 'ai.onnx'}`", *paragraphs])


def open_points() -> str:
    """Operators that share a paragraph of their docstrings share a row."""
    operators = defaultdict(dict)
    for (domain, name), versions in sorted(all_operators().items()):
        for version in versions:
            for paragraph in (inspect.getdoc(version.function) or "").split("\n\n"):
                if note := " ".join(paragraph.split()).partition(OPEN)[2].strip():
                    operators[note][f"{domain}.{name}".lstrip(".")] = None
    rows = [
        "| {} | {} |".format(", ".join(names), (note[0].upper() + note[1:]).replace("|", r"\|"))
        for note, names in operators.items()
    ]
    return "\n".join(["| Operator | What Onnxite does |", "|---|---|", *rows])


def page() -> str:
    parts = [
        INTRODUCTION.rstrip(),
        "## By domain",
        "A number in brackets is the first opset that has the operator.",
        *[domain_section(domain, names) for domain, names in names_by_domain().items()],
        MICROSOFT.rstrip(),
        "## Where the spec leaves the answer open",
        "Onnxite follows ONNX Runtime, where that gives an answer.",
        WINDOWS.rstrip(),
        open_points(),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
