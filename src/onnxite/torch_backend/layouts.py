"""Results with the strides that eager PyTorch gives them, which share memory where those do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from onnxite.pytorch.calls import formula_of


def _home(x: Any) -> tuple[int, Any] | None:
    return (x.untyped_storage()._cdata, x.dtype) if isinstance(x, torch.Tensor) else None


def _is_plain(x: torch.Tensor) -> bool:
    """Judged by the formulas, since to compare sizes would add guards."""
    step: Any = 1
    for size, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if formula_of(stride) != formula_of(step) and formula_of(size) != 1:
            return False
        step = step * size
    return True


class Layouts:
    """From the tensors that a graph was traced with, and gave."""

    def __init__(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        self._arguments = arguments
        self._owners = {_home(x): i for i, x in enumerate(arguments) if _home(x)}
        homes = Counter(map(_home, results))
        self._unusual = {
            i: x
            for i, x in enumerate(results)
            if _home(x) and (homes[_home(x)] > 1 or _home(x) in self._owners or not _is_plain(x))
        }

    def _sizes(self, arguments: Sequence[Any], results: Sequence[Any]) -> dict[Any, int]:
        pairs = [*zip(self._arguments, arguments, strict=True)]
        pairs += [(traced, results[i]) for i, traced in self._unusual.items()]
        sizes = {formula_of(x): value for x, value in pairs if isinstance(x, torch.SymInt)}
        for traced, real in (pair for pair in pairs if _home(pair[0])):
            sizes.update(zip(map(formula_of, traced.shape), real.shape, strict=True))
        return {formula: size for formula, size in sizes.items() if not isinstance(formula, int)}

    def applied(self, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        if not self._unusual:
            return results
        sizes, blocks = self._sizes(arguments, results), {}

        def number(size: Any) -> int:
            return int(size.node.expr.xreplace(sizes)) if isinstance(size, torch.SymInt) else size

        for i, traced in self._unusual.items():
            home, value = _home(traced), results[i]
            strides, offset = [*map(number, traced.stride())], number(traced.storage_offset())
            if (owner := self._owners.get(home)) is not None:
                offset -= number(self._arguments[owner].storage_offset())
                base = arguments[owner]
                results[i] = base.as_strided(value.shape, strides, base.storage_offset() + offset)
                continue
            if home not in blocks:
                count = number(traced.untyped_storage().nbytes()) // value.element_size()
                blocks[home] = value.new_empty(count)
            results[i] = blocks[home].as_strided(value.shape, strides, offset)
            distinct = tuple(slice(None if stride else 1) for stride in strides)
            results[i][distinct] = value[distinct]
        return results
