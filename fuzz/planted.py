"""Miscompilations planted in the compiler, to show that the fuzzer finds such things."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from onnxite.cpu.products import packing
from onnxite.graph import nodes
from onnxite.loops import Builder
from onnxite.lowering import emitter
from onnxite.lowering.memory import Views
from onnxite.symbolic import TRUE, algebra, as_index


def _wrap(owner: Any, name: str, wrong: Callable[..., Any]) -> AbstractContextManager[Any]:
    """`wrong` gets the real function, and then its arguments."""
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: wrong(real, *args, **kwargs))


def _unmasked_tail() -> AbstractContextManager[Any]:
    """A vector's last lanes are stored past the end of a row."""

    def store(real, b, buffer, index, value, mask=TRUE):
        real(b, buffer, index, value, mask if mask.lanes == 1 else TRUE)

    return _wrap(Builder, "store", store)


def _loose_proof() -> AbstractContextManager[Any]:
    """The algebra proves a <= b where only a <= b + 1 holds."""

    def at_most(real, a, b):
        return real(a, algebra.add(b, as_index(1)) if a.free else b)

    return _wrap(algebra, "at_most", at_most)


def _early_reuse() -> AbstractContextManager[Any]:
    """A block is reused after its first reader, not its last."""

    def last_uses(real, views, region):
        first = real(views, nodes.Region(region.nodes[::-1], ()))
        readers = {views[x].root: node for node in region.nodes[::-1] for x in node.inputs()}
        return {**first, **readers}

    return _wrap(Views, "last_uses", last_uses)


def _forgotten_padding() -> AbstractContextManager[Any]:
    """Register tiles read the neighbouring row in place of the padding."""
    return _wrap(packing, "unguarded", lambda real, left: (real(left)[0], TRUE))


def _maximum_from_zero() -> AbstractContextManager[Any]:
    """A running maximum starts at 0, so it is wrong where all terms are negative."""
    return _wrap(emitter, "identity", lambda real, how, t: real(how.replace("max", "add"), t))


PLANTS = {
    plant.__name__.strip("_"): plant
    for plant in (
        _unmasked_tail,
        _loose_proof,
        _early_reuse,
        _forgotten_padding,
        _maximum_from_zero,
    )
}
