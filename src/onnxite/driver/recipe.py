"""From a source and its options to a program. The compiler is imported only on a cache miss."""

from __future__ import annotations

import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxite import platforms
from onnxite.driver.lock import compiling
from onnxite.driver.options import STATE_PRECISIONS, Options
from onnxite.driver.progress import progress
from onnxite.driver.source import RanksNeededError, Source, SourceVersion, Uncompiled, is_graph
from onnxite.driver.tracing import Traceable
from onnxite.errors import InputError, ModelError
from onnxite.runtime import fleet
from onnxite.runtime.program import Declared, Follower, Program
from onnxite.target import ALL_TARGETS, Target, host_features, resolve_all
from onnxite.tuning import Tuning, precision_named

if TYPE_CHECKING:
    from onnxite.driver.pieces import Store
    from onnxite.frontend.inputs import Shapes
    from onnxite.graph import Graph

_SIZES = range(2**62)
_WORTH_TIDYING = 0.5  # seconds of compiling; a full collection is not free


def _shape(name: str, shape: Any) -> tuple[int | str | None, ...]:
    def is_dim(dim: Any) -> bool:
        return int(dim) in _SIZES if isinstance(dim, Integral) else isinstance(dim, str | None)

    if not isinstance(shape, (tuple, list)) or not all(map(is_dim, shape)):
        raise InputError(
            f"the shape of {name!r} must be a tuple of sizes, names and None, got {shape!r}"
        )
    return tuple(int(dim) if isinstance(dim, Integral) else dim for dim in shape)


def _output_names(outputs: Any) -> tuple[str, ...]:
    names = tuple(outputs) if isinstance(outputs, Iterable) else ()
    if isinstance(outputs, str) or not names or not all(isinstance(n, str) for n in names):
        raise InputError(f"outputs must be a list of tensors' names, got {outputs!r}")
    return names


def _state(state: Any) -> dict[str, str] | bool:
    if state is None or isinstance(state, bool):
        return bool(state)
    names = (*state, *state.values()) if isinstance(state, Mapping) else [None]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"state must be True, or map inputs' names to outputs', got {state!r}")
    return dict(state)


def _return_free_memory() -> None:
    """A compile leaves much garbage, whose memory the C library would keep for reuse."""
    if here := platforms.find():
        here.memory.return_free_memory()


def _overlaid(record: Any, values: Mapping[str, Any]) -> Any:
    """A field that only another release knows is passed over, or keeps its value."""
    return replace(record, **{f.name: values[f.name] for f in fields(record) if f.name in values})


def _target_from_plain(cpu: Mapping[str, Any]) -> Target:
    nearest = next(known for known in ALL_TARGETS.values() if known.features <= cpu["features"])
    target: Target = _overlaid(nearest, cpu)
    return target


def _best_here(targets: Sequence[Target]) -> Target:
    return next((x for x in targets if x.features <= host_features()), targets[-1])


@dataclass(frozen=True)
class Recipe:
    """All that a build needs."""

    version: SourceVersion
    options: Options
    use_cache: bool
    # All that it builds for, the best first, if they are several. The options have this CPU's.
    targets: tuple[Target, ...] = ()
    folder: Path | None = None  # of artifacts, to start from and to fill

    @classmethod
    def of(
        cls,
        source: Source,
        *,
        shapes: Shapes | None = None,
        outputs: Sequence[str] | None = None,
        target: str | Target | Sequence[str | Target] = "host",
        cache: bool = True,
        precision: str = "f32",
        state: Mapping[str, str] | bool | None = None,
        state_precision: str = "f32",
        folder: Path | None = None,
        **flags: Any,
    ) -> Recipe:
        """From the user's arguments, which are checked. `flags` are other fields of `Options`."""
        if (shapes or outputs is not None) and is_graph(source):
            raise InputError("a traced graph has its shapes and outputs already, from `trace`")
        if shapes is not None and not isinstance(shapes, Mapping):
            raise InputError(f"shapes must be a dict of shapes by input name, got {shapes!r}")
        names = None if outputs is None else _output_names(outputs)
        fixed = {name: _shape(name, shape) for name, shape in (shapes or {}).items()}
        tuning = Tuning(precision_named(precision))
        if state_precision not in STATE_PRECISIONS:
            raise InputError(
                f"state_precision must be one of {STATE_PRECISIONS}, got {state_precision!r}"
            )
        flags |= {"state": _state(state), "state_precision": state_precision}
        targets = resolve_all(target)
        options = Options(_best_here(targets), shapes=fixed, outputs=names, tuning=tuning, **flags)
        return cls(
            SourceVersion(source), options, cache, targets if len(targets) > 1 else (), folder
        )

    def only_for(self, target: Target) -> Recipe:
        return replace(self, options=replace(self.options, target=target), targets=(), folder=None)

    def with_shapes(self, shapes: Shapes) -> Recipe:
        """The same version, with these shapes over those in the options."""
        options = replace(self.options, shapes={**self.options.shapes, **shapes})
        return replace(self, options=options)

    def with_tuning(self, tuning: Tuning) -> Recipe:
        return replace(self, options=replace(self.options, tuning=tuning))

    def kept(self) -> Recipe | None:
        """The recipe for later builds, if its source can serve them."""
        version = self.version.kept()
        return None if version is None else replace(self, version=version)

    @property
    def strict_names(self) -> set[str]:
        """The dimensions that the user named. Unlike a model's own names, these are promises."""
        source = self.version.source
        shapes = source.shapes if isinstance(source, Traceable) else self.options.shapes
        return {dim for shape in shapes.values() for dim in shape if isinstance(dim, str)}

    def graph(self) -> Graph:
        """What `build` starts from."""
        with self.version.checked(self.options, None):
            return self.version.graph(self.options)[0]

    def first_form(self) -> Program | Uncompiled:
        try:
            return self.build()
        except RanksNeededError as error:
            return error.uncompiled

    def build(self) -> Program:
        if self.folder is not None:
            return self._from_folder(self.folder)
        if self.targets:
            whole = fleet.joined([self.only_for(target).build() for target in self.targets])
            return replace(whole, declared=self._with_options(whole.declared))

        from onnxite.driver import cache  # `load` starts sooner without it

        version, is_first = self.version, self.version.digests is None
        folder = cache.private_folder() if self.use_cache else None
        with version.checked(self.options, folder) as files, ExitStack() as endings:
            shelf = cache.Shelf.of(folder)
            entry = shelf.entry(files or version.source, self.options) if shelf else None
            if entry:
                if (found := entry.read()) and not version.is_custom(found):
                    return found
                endings.callback(entry.close)
            kernels = shelf.kernels(self.options.target, self.options.checked) if shelf else None
            program = self._compile_tidily(kernels, entry.follow if entry else None)
            is_same = files is None or (files.model.are_same() and files.data.are_same())
            if files and not is_same and not (is_first and files.are_read_at_once):
                raise ModelError(
                    f"{version.source!r} or its data changed while it was being compiled"
                )
            if shelf and kernels and shelf.is_current():
                if is_kept := is_same and not version.is_custom(program):
                    endings.pop_all()
                shelf.keep(kernels, entry if is_kept else None, program)
            return program

    @property
    def _target_names(self) -> str:
        return ",".join(target.name for target in self.targets or [self.options.target])

    def _with_options(self, declared: Declared) -> Declared:
        return replace(declared, options={"target": self._target_names} | self.options.described())

    def _from_folder(self, place: Path) -> Program:
        from onnxite.driver import cache, folder
        from onnxite.driver.contents import digests_of

        build, version = replace(self, folder=None).build, self.version
        notes = cache.private_folder() if self.use_cache else None
        with version.checked(self.options, notes) as files:
            is_bytes = isinstance(version.source, bytes)
            digests = digests_of(version.source) if is_bytes else files and files.digests
        if not digests:
            return build()
        return folder.kept_in(
            place, digests, self.options, self._target_names, build, version.is_custom
        )

    def to_plain(self) -> dict[str, Any] | None:
        """What a pickle holds."""
        if (version := self.version.to_plain()) is None:
            return None
        options = vars(self.options) | {"target": dict(vars(self.options.target))}
        options["tuning"] = self.options.tuning.to_plain()
        targets = [dict(vars(target)) for target in self.targets]
        return version | {"options": options, "use_cache": self.use_cache, "targets": targets}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Recipe:
        targets = tuple(map(_target_from_plain, plain.get("targets", ())))
        target = _best_here(targets or [_target_from_plain(plain["options"]["target"])])
        options = plain["options"] | {"target": target}
        if "tuning" in options:
            options["tuning"] = Tuning.from_plain(options["tuning"])
        version = SourceVersion.from_plain(plain)
        return cls(version, _overlaid(Options(target), options), plain["use_cache"], targets)

    def _compile(
        self, report: Callable[[str], None], kernels: Store | None, follower: Follower | None
    ) -> Program:
        from onnxite.driver.pieces import Pieces
        from onnxite.driver.shared_code import SharedCode

        with Pieces(kernels) as pieces:
            if "onnxite.driver.compiler" not in sys.modules:  # its start is hidden by the imports
                pieces.hire()
            SharedCode(self.options.target, pieces)
            from onnxite.driver import compiler

            graph, declared = self.version.graph(self.options)
            program = compiler.build(graph, self.options, report, pieces, follower)
        program = replace(program, declared=self._with_options(declared))
        self.version.remember_code(self.options, graph, program)
        return program

    def _compile_tidily(self, kernels: Store | None, follower: Follower | None) -> Program:
        source = self.version.source
        label = os.path.basename(source) if isinstance(source, str) else "the model"
        with compiling, progress(label) as report:
            started = time.process_time()
            program = compiling.run(lambda: self._compile(report, kernels, follower))
            if time.process_time() - started < _WORTH_TIDYING:
                return program
            # The plan's small objects lie scattered among the garbage, and would pin its pages.
            plan = pickle.dumps(program.plan)
            parts = {name: part for name, part in vars(program).items() if name != "plan"}
            del program
            _return_free_memory()
            return Program(pickle.loads(plan), **parts)
