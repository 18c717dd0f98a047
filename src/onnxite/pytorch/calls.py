"""How a call of an exported program becomes a run of its ONNX model.

The export follows one path through the module's Python. ONNX keeps no record of the sizes and the
constants for which that path is right, so they are checked here.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.utils import _pytree as pytree

from onnxite.errors import InputError

_REMEMBERED = 1024  # sets of shapes that have passed
_ASSERT = "aten._assert_scalar.default"


def formula_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, (torch.SymInt, torch.SymBool)) else size


def _assertions(program: Any) -> Iterator[Any]:
    """What its graph asserts of sizes, or did before those nodes were removed."""
    for node in program.graph.nodes:
        if str(node.target) == _ASSERT and isinstance(node.args[0], torch.fx.Node):
            yield formula_of(node.args[0].meta.get("val"))
    values = (node.meta.get("val") for node in program.graph.nodes)
    modes = (getattr(value, "fake_mode", None) for value in values)
    if known := next((mode.shape_env for mode in modes if mode and mode.shape_env), None):
        yield from (x.expr for group in known.deferred_runtime_asserts.values() for x in group)


class Convention:
    """`names` are the model's inputs. `given` is the program that the user made, if they did."""

    def __init__(
        self,
        program: Any,
        names: Sequence[str],
        signature: inspect.Signature | None,
        given: Any = None,
    ) -> None:
        specs = program.graph_signature
        self._takes = [x.arg for x in specs.input_specs if x.kind == InputKind.USER_INPUT]
        self._gives = [x.arg for x in specs.output_specs]
        self._in_spec, self._out_spec = program.call_spec
        self._names, self._signature = names, signature
        positional, keywords = pytree.tree_unflatten(self._takes, self._in_spec)
        self._keywords, self._positional = [*keywords], len(positional)

        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        fed = [values[x.name] for x in self._takes if not isinstance(x, ConstantArgument)]
        self._shapes = [[*map(formula_of, getattr(x, "shape", [x]))] for x in fed]
        self._are_numbers = [not hasattr(x, "shape") for x in fed]  # whose values are as sizes
        self._ranges = dict(program.range_constraints)
        self._asserted = {*_assertions(program), *(_assertions(given) if given else ())}
        self._guards = getattr(given.module(), "_guards_fn", None) if given else None
        self._lenient = 2 if given else 0  # torch takes sizes of 0 and 1 where its least is 2
        self._check_shapes = lru_cache(_REMEMBERED)(self._check_shapes_anew)

    @property
    def fixed_sizes(self) -> dict[str, int]:
        """Of the symbols that turned out to have one value."""
        ranges = self._ranges.items()
        return {str(symbol): int(x.lower) for symbol, x in ranges if x.lower == x.upper}

    def _arranged(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """As the example was: so many by position, and the rest by name."""
        if self._signature and len(args) != self._positional:
            names = list(self._signature.parameters)
            named = dict(zip(names, args, strict=False))
            if len(named) == len(args) and named.keys().isdisjoint(kwargs):
                kwargs = named | dict(kwargs)
                args = tuple(kwargs.pop(x) for x in names[: self._positional] if x in kwargs)
        return args, dict(kwargs)

    def inputs(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            leaves = self._in_spec.flatten_up_to(self._arranged(args, kwargs))
        except ValueError:
            raise InputError(
                f"expected arguments like the example's: {self._positional} by position, "
                f"and {self._keywords} by name, nested in the same way"
            ) from None
        fed = []
        for wanted, value in zip(self._takes, leaves, strict=True):
            if not isinstance(wanted, ConstantArgument):
                fed.append(value)
            elif type(value) is not type(wanted.value) or value != wanted.value:
                raise InputError(
                    f"{wanted.name!r} was {wanted.value!r} in the example, and is compiled in"
                )
        if self._guards:
            try:
                self._guards(*(_like_tensor(leaf) for leaf in leaves))
            except (AssertionError, AttributeError, IndexError) as error:
                raise InputError(f"the program was not exported for this: {error}") from None
        return dict(zip(self._names, fed, strict=True))

    def check(self, feeds: Mapping[str, Any]) -> None:
        if self._ranges and all(name in feeds for name in self._names):
            pairs = zip(map(feeds.__getitem__, self._names), self._are_numbers, strict=True)
            self._check_shapes(
                tuple((int(x),) if is_number else np.shape(x) for x, is_number in pairs)
            )

    def _check_shapes_anew(self, shapes: Sequence[Sequence[int]]) -> None:
        import sympy

        sizes, places, derived = {}, {}, []
        for name, wanted, shape in zip(self._names, self._shapes, shapes, strict=True):
            for axis, (formula, size) in enumerate(zip(wanted, shape, strict=False)):
                if getattr(formula, "is_Symbol", False) and formula not in sizes:
                    sizes[formula] = sympy.Integer(size)
                    places[formula] = sympy.Symbol(f"{name}.shape[{axis}]", integer=True)
                elif not isinstance(formula, int):
                    derived.append(sympy.Eq(formula, size))
        rules = [*derived, *(x for x in self._asserted if hasattr(x, "xreplace"))]
        for symbol in sizes.keys() & self._ranges.keys():
            bounds = self._ranges[symbol]
            if bounds.lower > self._lenient:
                rules.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
            if bounds.upper.is_Integer:
                rules.append(sympy.Le(symbol, bounds.upper, evaluate=False))
        for rule in rules:
            if rule.xreplace(sizes) is sympy.false:
                raise InputError(
                    f"the module was exported for sizes where {rule.xreplace(places)}, "
                    f"and got {[list(shape) for shape in shapes]}"
                )

    def results(self, outputs: Sequence[Any]) -> Any:
        remaining = iter(outputs)

        def leaf(kind: Any) -> Any:
            if isinstance(kind, ConstantArgument):
                return kind.value
            return next(remaining) if isinstance(kind, TensorArgument) else next(remaining).item()

        return pytree.tree_unflatten([*map(leaf, self._gives)], self._out_spec)


def _like_tensor(value: Any) -> Any:
    return torch.empty(value.shape, device="meta") if isinstance(value, np.ndarray) else value
