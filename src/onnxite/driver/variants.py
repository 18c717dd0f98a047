"""The compiled forms of one model. The first serves nearly every call; others are made on demand.

A variant is named by the shapes that it overrides. There is one for each rank of an input that
declares none, for each set of weights that is overridden, for sizes that differ where the model
gave them one name, and for exact shapes that break some other assumption.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from onnxite import host, platforms
from onnxite.driver.lock import compiling
from onnxite.driver.recipe import Recipe
from onnxite.driver.settings import RunSettings
from onnxite.driver.source import Uncompiled
from onnxite.dtypes import Array
from onnxite.errors import InputError, RunError, ShapeError, UnsupportedError
from onnxite.runtime import artifact, fleet
from onnxite.runtime.containers import flatten, unflatten
from onnxite.runtime.encoding import decode, encode
from onnxite.runtime.executable import AssumptionError, Control, Executable
from onnxite.runtime.program import Program
from onnxite.runtime.signature import TensorInfo
from onnxite.runtime.states import States
from onnxite.tuning import Tuning

Overrides: TypeAlias = dict[str, tuple[int | str | None, ...]]
Functions: TypeAlias = Mapping[str, Callable[..., Any]]

_KEPT = 8  # each holds its own packed weights


def _tensors(executable: Executable) -> list[TensorInfo]:
    inputs = executable.program.plan.signature.inputs
    return [info for info in inputs if info.is_plain]


def _clashing_names(infos: Sequence[TensorInfo], values: Mapping[str, Array]) -> set[str]:
    sizes: dict[str, set[int]] = {}
    for info in infos:
        for dim, size in zip(info.shape or (), values[info.name].shape, strict=True):
            if isinstance(dim, str):
                sizes.setdefault(dim, set()).add(size)
    return {name for name, found in sizes.items() if len(found) > 1}


def _call(
    executable: Executable, values: Mapping[str, Any], control: Control | None, *, lends: bool
) -> list[Any]:
    plan = executable.program.plan
    signature = plan.signature
    if not plan.states:
        arrays = flatten(signature.inputs, [values[info.name] for info in signature.inputs])
        return list(unflatten(signature.outputs, executable.call(arrays, control)))
    states = States(executable)
    if lends:
        states.lend(values)
    else:
        for state in plan.states:
            states.put(state.input, values[state.input])
    results = states.run(values, control)
    results |= {x.output: values[x.input] if lends else states.get(x.input) for x in plan.states}
    return [results[info.name] for info in signature.outputs]


class Variants:
    """`recipe` is None if the model was loaded, or needs no other form. `functions` are its NumPy
    operators, by default those that are registered now.
    """

    def __init__(
        self,
        first_form: Program | Uncompiled,
        recipe: Recipe | None,
        settings: RunSettings,
        functions: Functions | None = None,
    ) -> None:
        self.first_form, self.recipe, self._settings = first_form, recipe, settings
        self._functions = host.users_operators() if functions is None else dict(functions)
        self.threads = settings.threads or platforms.current().resources.default_threads()
        self._max_memory = settings.max_memory or platforms.current().resources.default_memory()
        self._others: dict[Any, Executable] = {}  # from the least recently used to the most
        self.first: Executable | None = None
        if isinstance(first_form, Program):
            try:
                artifact.check_cpu(first_form, "the model")
            except UnsupportedError:
                return  # a model for another CPU can still be saved
            self.first = self._load(first_form)

    @property
    def tuning(self) -> Tuning:
        """That of later builds."""
        return self.recipe.options.tuning if self.recipe else Tuning()

    def with_shapes(self, shapes: Overrides) -> Variants:
        assert self.recipe is not None
        return self.with_options(shapes=self.recipe.with_shapes(shapes).options.shapes)

    def with_options(self, **changes: Any) -> Variants:
        """The same version of the model, compiled otherwise. It must have kept its recipe."""
        assert self.recipe is not None
        recipe = replace(self.recipe, options=replace(self.recipe.options, **changes))
        return Variants(recipe.first_form(), recipe, self._settings, self._functions)

    def to_plain(self) -> dict[str, Any]:
        """What a pickle holds."""
        first = self.first_form
        return {
            "first": artifact.dumps(first) if isinstance(first, Program) else encode(tuple(first)),
            "recipe": self.recipe and self.recipe.to_plain(),
            "settings": self._settings._asdict(),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Variants:
        first, recipe = plain["first"], plain["recipe"]
        return cls(
            artifact.loads(first) if isinstance(first, bytes) else Uncompiled(*decode(*first)),
            None if recipe is None else Recipe.from_plain(recipe),
            RunSettings(**plain["settings"]),
        )

    def executable(self, overrides: Overrides) -> Executable:
        if not overrides and isinstance(self.first_form, Program):
            return self.first or self._load(self.first_form)
        key = frozenset(overrides.items())
        found = self._others.get(key)
        if found is None:
            with compiling:
                found = self._others.get(key) or self._build(overrides)
                self._others[key] = found
                for stale in list(self._others)[:-_KEPT]:
                    self._others.pop(stale, None)
        else:
            self._others[key] = self._others.pop(key, found)
        return found

    def _load(self, program: Program) -> Executable:
        artifact.check_cpu(program, "the model")
        program = fleet.for_this_cpu(program)
        for call in program.plan.host_calls:
            if call.name not in self._functions:
                self._functions[call.name] = host.lookup(call.name)
        bound = replace(program, plan=replace(program.plan, functions=self._functions))
        return Executable(
            bound,
            self.threads,
            self._max_memory,
            self._settings.flush_denormals,
            self._settings.seed,
        )

    def trim(self) -> None:
        for executable in filter(None, (self.first, *self._others.values())):
            executable.trim()

    def overrides_of(self, executable: Executable) -> Overrides:
        return next((dict(key) for key, x in self._others.items() if x is executable), {})

    def _build(self, overrides: Overrides) -> Executable:
        if self.recipe is None:
            raise InputError(
                "a loaded model cannot be compiled again, as these inputs need: "
                f"save it from onnxite.compile(..., shapes={overrides})"
            )
        recipe = self.recipe  # a variant is saved only in a folder
        recipe = recipe if recipe.folder else recipe.only_for(recipe.options.target)
        return self._load(recipe.with_shapes(overrides).build())

    def _shapes_avoiding(
        self, error: AssumptionError, failed: Executable, values: Mapping[str, Any]
    ) -> Overrides:
        """The shapes under which the assumption is not made."""
        infos = _tensors(failed)
        clashing = _clashing_names(infos, values)
        if not clashing:
            return {info.name: values[info.name].shape for info in infos}
        strict = self.recipe.strict_names if self.recipe else set()
        if clashing & strict:
            raise InputError(str(error)) from None
        return {
            info.name: tuple(
                dim if isinstance(dim, int) or dim in strict else None for dim in info.shape or ()
            )
            for info in infos
        }

    def call(
        self, values: Mapping[str, Any], overrides: Overrides, control: Control | None
    ) -> tuple[Executable, list[Any]]:
        """The outputs, and the variant that gave them."""
        first_error, lends = None, self.recipe is not None and self.recipe.options.lends_state
        while True:
            try:
                executable = self.executable(overrides)
                values = {**executable.program.declared.defaults, **values}
                return executable, _call(executable, values, control, lends=lends)
            except AssumptionError as error:
                first_error = first_error or str(error)
                needed = overrides | self._shapes_avoiding(error, executable, values)
                if needed == overrides:
                    raise InputError(first_error) from None
                overrides = needed
            except (InputError, RunError, ShapeError) as error:
                if first_error is None:
                    raise
                raise InputError(f"{first_error}\n{error}") from None
