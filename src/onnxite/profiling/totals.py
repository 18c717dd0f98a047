"""The operator and the layer that a fused kernel's time is put down to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_COSTLY = re.compile(r"Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")
_BLOCK = re.compile(r".*?[/._]\d+(?=[/.])")  # up to the first numbered module


def _main(nodes: Sequence[str]) -> str:
    """The product among them, or else the last, whose result the kernel stores."""
    named = [node for node in nodes if node] or ["copy"]
    return next((node for node in named if _COSTLY.search(node.split()[0])), named[-1])


def operator_of(nodes: Sequence[str]) -> str:
    return _main(nodes).split()[0]


def layer_of(nodes: Sequence[str]) -> str:
    """Exporters name a node by its path among the modules, as `/encoder/layer.3/output/MatMul`."""
    quoted = re.search(r"""(['"])(.*?)\1""", _main(nodes))
    name = quoted[2] if quoted else _main(nodes)
    block = _BLOCK.match(name)
    return block[0] if block else name.rpartition("/")[0] or name


def summed(times: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The largest first."""
    totals: dict[str, float] = defaultdict(float)
    for name, seconds in times:
        totals[name] += seconds
    return dict(sorted(totals.items(), key=lambda total: -total[1]))
