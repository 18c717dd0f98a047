"""Users' own operators. Registering one imports neither `onnx` nor the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from onnxite.dtypes import as_dtype
from onnxite.errors import InputError
from onnxite.host import USER_PREFIX, host_op

if TYPE_CHECKING:
    from onnxite.graph import Tensor

F = TypeVar("F", bound=Callable[..., Any])
TypeRule: TypeAlias = Callable[..., Sequence[tuple[Any, Sequence[Any]]]]


class Custom(NamedTuple):
    build: Callable[..., Any]  # as an ONNX operator's function
    meaning: Any  # the user's code that decides what is compiled


CUSTOM: dict[tuple[str, str], Custom] = {}  # by domain and name; these hide built-in operators


def _key(domain: str, name: str) -> tuple[str, str]:
    if not isinstance(domain, str) or not isinstance(name, str) or not name:
        raise InputError(f"expected an operator's domain and name, got {domain!r} and {name!r}")
    return "" if domain == "ai.onnx" else domain, name


def custom_op(domain: str, name: str) -> Callable[[F], F]:
    """Register a function over `onnxite.ops` as an ONNX operator, which compiles like any other.

    It gets the node's inputs by position and its attributes by keyword, and returns a tensor or a
    tuple of them.
    """
    key = _key(domain, name)

    def register(function: F) -> F:
        @functools.wraps(function)
        def build(*inputs: Tensor | None, **attributes: Any) -> tuple[Tensor, ...]:
            from onnxite.graph import Tensor

            result = function(*inputs, **attributes)
            results = tuple(result) if isinstance(result, (tuple, list)) else (result,)
            if strays := [value for value in results if not isinstance(value, Tensor)]:
                raise InputError(f"a custom operator must return tensors, not {strays[0]!r}")
            return results

        CUSTOM[key] = Custom(build, function)
        return function

    return register


def _like_first_input(x: Tensor, *_: Any, **__: Any) -> list[tuple[Any, Sequence[Any]]]:
    return [(x.dtype, x.shape)]


def numpy_op(domain: str, name: str, *, types: TypeRule = _like_first_input) -> Callable[[F], F]:
    """Register a function of NumPy arrays as an ONNX operator, which native code calls back.

    `types` gets the same arguments, with symbolic tensors for arrays, and returns a (dtype, shape)
    pair for each output. A dimension of None is known only once the function has run.
    """
    key = _key(domain, name)
    stable_name = USER_PREFIX + ".".join(filter(None, key))

    def build(*inputs: Tensor | None, **attributes: Any) -> tuple[Tensor, ...]:
        from onnxite.graph import host

        rule = types(*inputs, **attributes)
        try:
            outputs = [(as_dtype(dtype), list(shape)) for dtype, shape in rule]
        except (TypeError, ValueError):
            raise InputError(f"types must return (dtype, shape) pairs, not {rule!r}") from None
        call = {"given": [x is not None for x in inputs], "attributes": attributes}
        return tuple(host(stable_name, [x for x in inputs if x is not None], outputs, call))

    def register(function: F) -> F:
        @host_op(stable_name)
        def run(*arrays: Any, given: Sequence[bool], attributes: dict[str, Any]) -> Any:
            remaining = iter(arrays)
            return function(
                *[next(remaining) if is_given else None for is_given in given], **attributes
            )

        # The function itself is looked up at each call, so it is no part of what is compiled.
        CUSTOM[key] = Custom(build, (USER_PREFIX, types))
        return function

    return register


def registered_fingerprint() -> str | None:
    """Text that changes whenever the custom operators do; None if that cannot be promised."""
    from onnxite.fingerprint import fingerprint  # `load` starts sooner without hashlib

    return fingerprint([(key, custom.meaning) for key, custom in sorted(CUSTOM.items())])
