"""From what the user gave to a program. The compiler is imported only on a miss in the cache."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxite import custom
from onnxite.driver.lock import compiling
from onnxite.driver.options import Options
from onnxite.driver.progress import progress
from onnxite.driver.tracing import ORIGINS, Traceable
from onnxite.errors import InputError, ModelError
from onnxite.runtime.program import Declared, Program
from onnxite.runtime.signature import Signature
from onnxite.target import TARGETS

if TYPE_CHECKING:
    from onnxite.driver.contents import ModelFiles
    from onnxite.frontend.inputs import Shapes
    from onnxite.graph import Graph

_WORTH_TIDYING = 0.5  # seconds of compiling; a full collection is not free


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


def _return_free_memory() -> None:
    """A compile leaves copies of the weights behind, which the C library would keep for reuse."""
    gc.collect()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _changed(what: str) -> ModelError:
    return ModelError(f"these inputs need another compile, but {what}")


def _overlaid(record: Any, values: Mapping[str, Any]) -> Any:
    """A field that only another release knows is passed over, or keeps its value."""
    return replace(record, **{f.name: values[f.name] for f in fields(record) if f.name in values})


@dataclass
class Recipe:
    """A path, bytes, a ModelProto, a graph or a `Traceable`, with its options.

    Its first build fixes which version of the model is meant. A later one is of that, or fails.
    """

    source: Any
    options: Options
    use_cache: bool
    # The custom operators as they were registered. One that is None goes by its name alone.
    operators: Mapping[custom.Key, custom.Custom | None] | None = field(
        default_factory=lambda: dict(custom.CUSTOM)
    )
    digests: tuple[str, ...] | None = None  # of a path's files; empty if they could not be read
    paths: tuple[str, ...] = ()  # of those files
    # Python code may depend on anything, so it is known by its work: for these shapes, this graph.
    traced: tuple[Shapes, str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, os.PathLike):
            self.source = os.fsdecode(self.source)
        elif isinstance(self.source, (bytearray, memoryview)):
            self.source = bytes(self.source)

    def kept(self) -> Recipe | None:
        """The recipe for variants, safe from a change of directory and from edits to a proto."""
        source = self.source
        if isinstance(source, str):
            source = str(Path(source).absolute())
        elif is_graph(source):
            if source not in ORIGINS:
                return None
            source = ORIGINS[source]
        elif hasattr(source, "CopyFrom"):
            source = type(source)()
            source.CopyFrom(self.source)
        return replace(self, source=source)

    def to_plain(self) -> dict[str, Any] | None:
        """What a pickle holds. None for a traced function, which may well not pickle."""
        source = self.source
        if isinstance(source, Traceable):
            return None
        return {
            "source": source if isinstance(source, (str, bytes)) else source.SerializeToString(),
            "options": vars(self.options) | {"target": dict(vars(self.options.target))},
            "use_cache": self.use_cache,
            "operators": None if self.operators is None else sorted(self.operators),
            "digests": self.digests,
            "traced": self.traced,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Recipe:
        cpu, names = plain["options"]["target"], plain["operators"]
        nearest = next(known for known in TARGETS.values() if known.features <= cpu["features"])
        options = _overlaid(
            Options(nearest), plain["options"] | {"target": _overlaid(nearest, cpu)}
        )
        operators = None if names is None else dict.fromkeys(names)
        source, use_cache = plain["source"], plain["use_cache"]
        return cls(source, options, use_cache, operators, plain["digests"], traced=plain["traced"])

    @property
    def strict_names(self) -> set[str]:
        """The dimensions that the user named. Unlike a model's own names, these are promises."""
        shapes = self.source.shapes if isinstance(self.source, Traceable) else self.options.shapes
        return {dim for shape in shapes.values() for dim in shape if isinstance(dim, str)}

    def options_for(self, shapes: Shapes) -> Options:
        return replace(self.options, shapes={**self.options.shapes, **shapes})

    def graph(self, shapes: Shapes) -> Graph:
        """What `build` starts from."""
        self._check_files(None)
        self._check_code()
        return self._import(self.options_for(shapes))[0]

    def first_form(self) -> Program | Uncompiled:
        try:
            return self.build()
        except RanksNeededError as error:
            return error.model

    def build(self, shapes: Shapes | None = None) -> Program:
        """`shapes` makes a variant, overriding the shapes in the options."""
        from onnxite.driver import cache  # `load` starts sooner without it

        options, is_first = self.options_for(shapes or {}), self.digests is None
        folder = cache.private_folder() if self.use_cache else None
        files = self._check_files(folder)
        self._check_code()
        entry = cache.Entry.of(folder, files or self.source, options)
        if entry and (found := entry.read()) and not self._meets_custom(found):
            return found
        program = self._compile_tidily(options)
        is_same = files is None or (files.model.are_same() and files.data.are_same())
        # A model's own file is read at once, so a first build from it alone is of one version.
        if files and not is_same and (files.data.files or not is_first):
            raise ModelError(f"{self.source!r} or its data changed while it was being compiled")
        if entry and is_same and not self._meets_custom(program):
            entry.write(program)
        return program

    def _check_files(self, notes: Path | None) -> ModelFiles | None:
        if not isinstance(self.source, str):
            return None
        from onnxite.driver.contents import ModelFiles

        files = ModelFiles.at(self.source, notes)
        if self.digests is None:
            self.digests, self.paths = (files.digests, files.paths) if files else ((), ())
        elif files is None or files.digests != self.digests:
            raise _changed(f"{self.source!r} or its external data has changed or gone")
        return files

    def _check_code(self) -> None:
        if self.traced is None:
            return
        from onnxite.graph.digest import digest

        shapes, first = self.traced
        if digest(self._import(replace(self.options, shapes=shapes))[0]) != first:
            is_function = isinstance(self.source, Traceable)
            code = "the traced function" if is_function else "a custom operator"
            raise _changed(f"{code}, or something that it reads, has changed")

    def _meets_custom(self, program: Program) -> bool:
        names = custom.CUSTOM if self.operators is None else self.operators
        return not names.keys().isdisjoint(program.declared.operators)

    def _import(self, options: Options) -> tuple[Graph, Declared]:
        with custom.using(self.operators) as asked:
            graph, declared = compiling.run(lambda: import_source(self.source, options))
        return graph, replace(declared, operators=tuple(asked))

    def _compile(self, options: Options, report: Callable[[str], None]) -> Program:
        from onnxite.driver import compiler
        from onnxite.graph.digest import digest

        graph, declared = self._import(options)
        program = replace(compiler.build(graph, options, report), declared=declared)
        may_run_again = (
            program.plan.assumes if is_graph(self.source) else self._meets_custom(program)
        )
        if self.traced is None and may_run_again:
            self.traced = options.shapes, digest(graph)
        return program

    def _compile_tidily(self, options: Options) -> Program:
        label = os.path.basename(self.source) if isinstance(self.source, str) else "the model"
        with compiling, progress(label) as report:
            started = time.process_time()
            program = compiling.run(lambda: self._compile(options, report))
            if time.process_time() - started < _WORTH_TIDYING:
                return program
            # The plan's small objects lie scattered among the garbage, and would pin its pages.
            plan = pickle.dumps(program.plan)
            parts = {name: part for name, part in vars(program).items() if name != "plan"}
            del program
            _return_free_memory()
            return Program(pickle.loads(plan), **parts)
