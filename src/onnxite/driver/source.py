"""What the user gave, which version of it is meant, and the one way from there to a graph."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from onnxite import custom
from onnxite.driver.lock import compiling
from onnxite.driver.options import Options
from onnxite.driver.tracing import ORIGINS, Traceable
from onnxite.errors import InputError, ModelError
from onnxite.runtime.program import Declared, Program
from onnxite.runtime.signature import Signature

if TYPE_CHECKING:
    from onnxite.driver.contents import ModelFiles
    from onnxite.frontend import OnnxSource
    from onnxite.frontend.inputs import Shapes
    from onnxite.graph import Graph

Source: TypeAlias = "OnnxSource | Graph"


class Uncompiled(NamedTuple):
    """What is known of a model that cannot be compiled until the ranks of its inputs are seen."""

    reason: str
    signature: Signature
    declared: Declared


class RanksNeededError(InputError):
    def __init__(self, uncompiled: Uncompiled) -> None:
        super().__init__(uncompiled.reason)
        self.uncompiled = uncompiled


def is_graph(source: Any) -> bool:
    graphs = sys.modules.get("onnxite.graph.graph")
    return isinstance(source, getattr(graphs, "Graph", ()))


def _import(source: Any, options: Options) -> tuple[Graph, Declared]:
    if is_graph(source):
        return source, Declared()
    if isinstance(source, Traceable):
        return source.graph({**source.shapes, **options.shapes}), Declared()
    from onnxite.frontend import import_model, inputs, read_model

    proto = read_model(source)
    shapes = {**inputs.sized_shapes(proto, options.dimensions), **options.shapes}
    declared = inputs.declared(proto, shapes)
    try:
        return import_model(proto, shapes, options.outputs, options.target, options.state), declared
    except inputs.UnknownRankError as error:
        if options.state:
            raise InputError(f"a model with state needs its inputs' ranks: {error}") from None
        signature = inputs.declared_signature(proto, shapes, options.outputs)
        raise RanksNeededError(Uncompiled(str(error), signature, declared)) from None


def _changed(what: str) -> ModelError:
    return ModelError(f"these inputs need another compile, but {what}")


@dataclass
class SourceVersion:
    """A source as its first build found it. A later build is of that, or fails."""

    source: Any  # a `Source`; once kept, a graph gives way to its `Traceable`
    # The custom operators as they were registered. One that is None goes by its name alone.
    operators: custom.Operators | None = field(default_factory=lambda: dict(custom.CUSTOM))
    digests: tuple[str, ...] | None = None  # of a path's files; empty if they could not be read
    paths: tuple[str, ...] = ()  # of those files
    # Python code may depend on anything, so it is known by its work: for these shapes, this graph.
    traced: tuple[Shapes, str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, os.PathLike):
            self.source = os.fsdecode(self.source)
        elif isinstance(self.source, (bytearray, memoryview)):
            self.source = bytes(self.source)

    def graph(self, options: Options) -> tuple[Graph, Declared]:
        with custom.using(self.operators) as asked:
            graph, declared = compiling.run(lambda: _import(self.source, options))
        return graph, replace(declared, operators=tuple(asked))

    @contextmanager
    def checked(self, options: Options, notes: Path | None) -> Iterator[ModelFiles | None]:
        """Surrounds a build. Fail if the source has changed, or else give its files, if it has any.

        `notes` is a folder to remember their digests in. A first build asks for those last.
        """
        files = self._check_files(notes)
        self._check_code(options)
        try:
            yield files
        except RanksNeededError:
            self._remember_files(files)
            raise
        self._remember_files(files)

    def _remember_files(self, files: ModelFiles | None) -> None:
        if self.digests is None and isinstance(self.source, str):
            self.digests = files.digests if files else ()

    def remember_code(self, options: Options, graph: Graph, program: Program) -> None:
        """Note what the user's Python built, if a later build may run it again."""
        from onnxite.graph.digest import digest

        may_run_again = program.plan.assumes if is_graph(self.source) else self.is_custom(program)
        if self.traced is None and may_run_again:
            self.traced = options.shapes, digest(graph)

    def is_custom(self, program: Program) -> bool:
        """Whether one of the program's operators is, for this version, the user's own."""
        names = custom.CUSTOM if self.operators is None else self.operators
        return not names.keys().isdisjoint(program.declared.operators)

    def kept(self) -> SourceVersion | None:
        """For later builds: safe from a change of directory and from edits to a proto."""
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
            "operators": None if self.operators is None else sorted(self.operators),
            "digests": self.digests,
            "traced": self.traced,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> SourceVersion:
        operators = None if plain["operators"] is None else dict.fromkeys(plain["operators"])
        return cls(plain["source"], operators, plain["digests"], traced=plain["traced"])

    def _check_files(self, notes: Path | None) -> ModelFiles | None:
        if not isinstance(self.source, str):
            return None
        from onnxite.driver.contents import ModelFiles

        files = ModelFiles.at(self.source, notes)
        if self.digests is None:
            self.paths = files.paths if files else ()
        elif files is None or files.digests != self.digests:
            raise _changed(f"{self.source!r} or its external data has changed or gone")
        return files

    def _check_code(self, options: Options) -> None:
        if self.traced is None:
            return
        from onnxite.graph.digest import digest

        shapes, first = self.traced
        if digest(self.graph(replace(options, shapes=shapes))[0]) != first:
            is_function = isinstance(self.source, Traceable)
            code = "the traced function" if is_function else "a custom operator"
            raise _changed(f"{code}, or something that it reads, has changed")
