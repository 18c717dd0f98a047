"""The runtime and the bridge, which serve every model in a process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from onnxite.driver.pieces import Piece, Pieces, request
from onnxite.target import ALL_TARGETS, Target

_PARTS = "runtime", "bridge"
_compiled: dict[Target, tuple[bytes, bytes]] = {}


class SharedCode:
    def __init__(self, target: Target, pieces: Pieces) -> None:
        """They ask the least of the CPU."""
        family = (known for known in ALL_TARGETS.values() if known.arch == target.arch)
        least = min(family, key=lambda known: len(known.features))
        self._target = replace(least, platform=target.platform)
        for part in () if self._target in _compiled else _PARTS:
            pieces.add(part, partial(request, part, self._target))

    def objects(self, done: Mapping[str, Piece]) -> tuple[bytes, bytes]:
        if self._target not in _compiled:
            runtime, bridge = (done[part].code for part in _PARTS)
            _compiled[self._target] = runtime, bridge
        return _compiled[self._target]
