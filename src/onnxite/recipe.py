"""From what the user gave to a program. The compiler is imported only on a miss in the cache."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxite.custom import registered_fingerprint
from onnxite.errors import InputError, ModelError
from onnxite.locks import compiling
from onnxite.progress import progress
from onnxite.runtime.program import Declared, Program
from onnxite.runtime.signature import Signature
from onnxite.target import Target
from onnxite.tracing import ORIGINS, Traceable

if TYPE_CHECKING:
    from onnxite.frontend.inputs import Shapes
    from onnxite.graph import Graph

_WORTH_TIDYING = 0.5  # seconds of compiling; a full collection is not free


@dataclass(frozen=True)
class Options:
    """All, beside the model, that decides the program."""

    target: Target
    shapes: Shapes = field(default_factory=dict)
    outputs: tuple[str, ...] | None = None
    fast_conv: bool = True
    optimize: bool = True
    checked: bool = False
    dimensions: dict[str, int] = field(default_factory=dict)  # sizes for the model's own names


class Uncompiled(NamedTuple):
    """What is known of a model that cannot be compiled until the ranks of its inputs are seen."""

    reason: str
    signature: Signature
    declared: Declared


class RanksNeededError(InputError):
    def __init__(self, model: Uncompiled) -> None:
        super().__init__(model.reason)
        self.model = model


def is_graph(source: Any) -> bool:
    graphs = sys.modules.get("onnxite.graph.nodes")
    return isinstance(source, getattr(graphs, "Graph", ()))


def import_source(source: Any, options: Options) -> tuple[Graph, Declared]:
    if is_graph(source):
        return source, Declared()
    if isinstance(source, Traceable):
        return source.graph({**source.shapes, **options.shapes}), Declared()
    from onnxite.frontend import import_model, inputs, read_model

    model = read_model(source)
    shapes = {**inputs.sized_shapes(model, options.dimensions), **options.shapes}
    declared = inputs.declared(model, shapes)
    try:
        return import_model(model, shapes, options.outputs), declared
    except inputs.UnknownRankError as error:
        signature = inputs.declared_signature(model, shapes, options.outputs)
        raise RanksNeededError(Uncompiled(str(error), signature, declared)) from None


def _compile(source: Any, options: Options, report: Callable[[str], None]) -> Program:
    from onnxite import compiler

    graph, declared = import_source(source, options)
    settings = compiler.Settings(
        options.target,
        optimize=options.optimize,
        fast_conv=options.fast_conv,
        checked=options.checked,
    )
    return replace(compiler.build(graph, settings, report), declared=declared)


def _return_free_memory() -> None:
    """A compile leaves copies of the weights behind, which the C library would keep for reuse."""
    gc.collect()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _stamp(source: Any) -> tuple[int, int] | None:
    if isinstance(source, str):
        with suppress(OSError, ValueError):
            found = os.stat(source)
            return found.st_size, found.st_mtime_ns
    return None


class Recipe:
    """A path, bytes, a ModelProto, a graph or a `Traceable`, with its options."""

    def __init__(self, source: Any, options: Options, use_cache: bool) -> None:
        if isinstance(source, os.PathLike):
            source = os.fsdecode(source)
        elif isinstance(source, (bytearray, memoryview)):
            source = bytes(source)
        self.source, self.options, self._use_cache = source, options, use_cache
        self._stamp = _stamp(source)

    def kept(self) -> Recipe | None:
        """The recipe for variants, safe from a change of directory and from edits to a proto."""
        source = self.source
        if isinstance(source, str):
            source = os.path.join(os.getcwd(), source)
        elif is_graph(source):
            if source not in ORIGINS:
                return None
            source = ORIGINS[source]
        elif hasattr(source, "CopyFrom"):
            source = type(source)()
            source.CopyFrom(self.source)
        recipe = Recipe(source, self.options, self._use_cache)
        recipe._stamp = self._stamp
        return recipe

    @property
    def strict_names(self) -> set[str]:
        """The dimensions that the user named. Unlike a model's own names, these are promises."""
        shapes = self.source.shapes if isinstance(self.source, Traceable) else self.options.shapes
        return {dim for shape in shapes.values() for dim in shape if isinstance(dim, str)}

    def build(self, shapes: Shapes | None = None) -> Program:
        """`shapes` makes a variant, overriding the shapes in the options."""
        source, options = self.source, self.options
        if shapes:
            options = replace(options, shapes={**options.shapes, **shapes})
            if _stamp(source) != self._stamp:
                raise ModelError(
                    f"these inputs need another compile, but {source!r} has changed or gone"
                )

        def build() -> Program:
            label = os.path.basename(source) if isinstance(source, str) else "the model"
            with compiling, progress(label) as report:
                started = time.process_time()
                program = _compile(source, options, report)
                if time.process_time() - started < _WORTH_TIDYING:
                    return program
                # The plan's small objects lie scattered among the garbage, and would pin its pages.
                plan = pickle.dumps(program.plan)
                parts = {name: part for name, part in vars(program).items() if name != "plan"}
                del program
                _return_free_memory()
                return Program(pickle.loads(plan), **parts)

        from onnxite.cache import cached  # `load` starts sooner without it

        custom = registered_fingerprint() if self._use_cache else None
        return build() if custom is None else cached(source, (options, custom), build)
