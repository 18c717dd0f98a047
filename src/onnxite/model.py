"""A compiled model, as users call it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxite.driver.guard import Output, check_outputs
from onnxite.driver.variants import Overrides, Variants
from onnxite.dtypes import Array
from onnxite.errors import InputError
from onnxite.runtime import artifact, tables
from onnxite.runtime.arguments import as_input, check_destination
from onnxite.runtime.executable import Control, Executable
from onnxite.runtime.program import Plan, Program
from onnxite.stream import Stream

if TYPE_CHECKING:
    from onnxite.profiling.profile import Profile


def _no_shortcut(arguments: tuple[Any, ...]) -> None:
    return None


def _from_plain(state: Mapping[str, Any]) -> Model:
    """Pickles name this function, and nothing else of ours, so it can never move."""
    return Model(Variants.from_plain(state), state["paths"])


def __getattr__(name: str) -> Callable[..., Model]:
    """Pickles of release 0.1.0 ask for `_unpickle` first, and then for classes that are gone."""
    if name != "_unpickle":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from onnxite.driver import released

    return lambda *parts: _from_plain(released.model_state(*parts))


class Model:
    """Native code for one model, from `onnxite.compile` or `onnxite.load`.

    Any number of threads may call it at once.
    """

    def __init__(self, variants: Variants, paths: Sequence[str] = ()) -> None:
        """`paths` are the files that it was compiled from."""
        first = variants.first_form
        signature = first.plan.signature if isinstance(first, Program) else first.signature
        self._variants, self._paths = variants, tuple(paths)
        self._declared = first.declared
        self.overridable = first.declared.overridable
        optional = {info.name for info in self.overridable}
        self.inputs = tuple(info for info in signature.inputs if info.name not in optional)
        self.outputs = signature.outputs
        self.metadata = dict(signature.metadata)

        self._infos = {info.name: info for info in (*self.overridable, *signature.inputs)}
        self._input_names = tuple(info.name for info in self.inputs)
        self._output_names = tuple(info.name for info in self.outputs)
        self._required = {info.name for info in self.inputs if not info.optional}
        self._folded = optional - {info.name for info in signature.inputs}
        self.threads = variants.threads
        tuning = first.plan if isinstance(first, Program) else variants.tuning
        self.precision: str = tuning.precision
        self.widened: dict[str, str] = dict(tuning.widened)
        states = first.plan.states if isinstance(first, Program) else ()
        self.state = {x.input: x.output for x in states}
        executable = variants.first
        self._shortcut: Callable[[tuple[Any, ...]], tuple[Array, ...] | None] = _no_shortcut
        is_plain = all(info.is_plain for info in (*signature.inputs, *self.outputs))
        if (
            executable
            and not executable.needs_python
            and is_plain
            and not states
            and self.inputs == signature.inputs
        ):
            self._shortcut = executable.attempt

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The one output, or a tuple of them."""
        results = None if kwargs else self._shortcut(args)
        if results is None:
            names = self._input_names
            only = next(iter(args)) if len(args) == 1 and not kwargs else None
            if len(names) > 1 and tables.as_table(only):
                args, kwargs = (), self._columns(only)
            if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
                raise InputError(f"expected the inputs {list(names)}, each once")
            results = self._results(dict(zip(names, args, strict=False), **kwargs))
        return results[0] if len(results) == 1 else results

    def run(
        self,
        feeds: Mapping[str, Any] | Any,
        *,
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """The outputs by name, in the graph's order.

        `feeds` are the inputs by name, or a table. Outputs named in `out` are written into its
        arrays. After `timeout` seconds, the run stops with a `RunError`.
        """
        if timeout is None:
            results = self._results(feeds)
        else:
            results = self._execute(feeds, Control.within(timeout))[1]
        named = dict(zip(self._output_names, results))  # noqa: B905 (a keyword doubles its cost)
        if out is not None:
            if not isinstance(out, Mapping) or not out.keys() <= named.keys():
                raise InputError(f"out must map some of the outputs {list(named)} to arrays")
            for name, into in out.items():
                check_destination(name, named[name], into)
            for name, into in out.items():
                into[...], named[name] = named[name], into
        return named

    async def run_async(
        self, feeds: Mapping[str, Any] | Any, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """As `run`, on a thread of the event loop's. To cancel the task stops the run."""
        import asyncio  # `load` starts sooner without it

        control = Control() if timeout is None else Control.within(timeout)
        try:
            _, results = await asyncio.to_thread(self._execute, feeds, control)
        except asyncio.CancelledError:
            control.stop()
            raise
        return dict(zip(self._output_names, results, strict=True))

    def trim(self) -> None:
        """Give back the working memory that earlier runs took. Streams keep their states."""
        self._variants.trim()

    def stream(self) -> Stream:
        """Runs that pass the model's state from one to the next, starting from none."""
        if not self.state:
            raise InputError(
                "the model has no state: compile it with state=True, or name the pairs"
            )
        return Stream(self._variants, self._prepared, self._required)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an artifact, which `onnxite.load` opens with no compiler."""
        check_outputs([Output(path)], self._paths)
        artifact.write(self._program, path)

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        """Where the time goes, kernel by kernel."""
        return self._profile(feeds, seconds=1.0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_plain, (self._variants.to_plain() | {"paths": self._paths},)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(repr, infos)) for infos in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs})>"

    @property
    def _program(self) -> Program:
        first = self._variants.first_form
        if not isinstance(first, Program):
            raise InputError(first.reason)
        return first

    def _with_shapes(self, shapes: Overrides) -> Model:
        return Model(self._variants.with_shapes(shapes), self._paths)

    def _results(self, feeds: Mapping[str, Any]) -> tuple[Any, ...]:
        if type(feeds) is dict and len(feeds) == len(self._input_names):
            results = self._shortcut(tuple(map(feeds.get, self._input_names)))
            if results is not None:
                return results
        return self._execute(feeds, None)[1]

    def _execute(
        self, feeds: Mapping[str, Any], control: Control | None
    ) -> tuple[Executable, tuple[Any, ...]]:
        """The outputs for any valid feeds, and the variant that gave them."""
        if not isinstance(feeds, Mapping):
            feeds = self._columns(feeds)
        if not self._required <= feeds.keys() <= self._infos.keys():
            raise InputError(f"expected the inputs {list(self._input_names)}, got {list(feeds)}")
        executable, results = self._variants.call(*self._prepared(feeds), control)
        return executable, tuple(results)

    def _columns(self, value: Any) -> dict[str, Any]:
        if (table := tables.as_table(value)) is None:
            kind = type(value).__name__
            raise InputError(f"expected a dict of inputs by name, or a table, got {kind}")
        return tables.feeds(table, self.inputs)

    def _prepared(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Overrides]:
        """The values to run on, and the shapes that name their variant."""
        values: dict[str, Any] = dict.fromkeys(self._input_names)
        overrides: Overrides = {}
        for name, value in feeds.items():
            info = self._infos[name]
            if info.sequence or (info.optional and value is None):
                values[name] = value
                continue
            values[name] = array = as_input(info, value)
            if info.shape is None and not info.optional:
                overrides[name] = (None,) * array.ndim
            elif name in self._folded:
                overrides[name] = info.shape or ()
        return values, overrides

    def _profile(self, feeds: Mapping[str, Any], seconds: float) -> Profile:
        from onnxite.profiling.profile import profile  # it brings in the compiler

        def run(control: Control) -> Plan:
            return self._execute(feeds, control)[0].program.plan

        return profile(run, self.threads, seconds)
