"""Users' own operators. Registering one imports neither `onnx` nor the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from onnxite.dtypes import as_dtype
from onnxite.errors import InputError, UnsupportedError
from onnxite.host import USER_PREFIX, host_op

if TYPE_CHECKING:
    from onnxite.graph import Tensor

F = TypeVar("F", bound=Callable[..., Any])
TypeRule: TypeAlias = Callable[..., Sequence[tuple[Any, Sequence[Any]]]]
Key: TypeAlias = tuple[str, str]  # a domain and a name
Build: TypeAlias = Callable[..., Any]  # as an ONNX operator's function
Operators: TypeAlias = Mapping[Key, Build | None]  # None is whatever is registered by that name

CUSTOM: dict[Key, Build] = {}  # these hide built-in operators


class _Import(NamedTuple):
    operators: Operators | None
    asked: dict[Key, None]


_import: ContextVar[_Import] = ContextVar("import")


def find_custom(domain: str, name: str) -> Build | None:
    """The user's operator by this name. Within `using`, the one that the model was made with."""
    key, current = (domain, name), _import.get(None)
    if current is not None:
        current.asked[key] = None
    if current is None or current.operators is None:
        return CUSTOM.get(key)
    if key not in current.operators:
        return None
    if found := current.operators[key] or CUSTOM.get(key):
        return found
    raise UnsupportedError(
        f"the model was made with the custom operator {_dotted(key)!r}: register it"
    )


@contextmanager
def using(operators: Operators | None) -> Iterator[dict[Key, None]]:
    """Import with these operators alone, or for None with all that are registered now.

    It gives the names that are looked up meanwhile, whether they are a custom operator's or not.
    """
    current = _Import(operators, {})
    token = _import.set(current)
    try:
        yield current.asked
    finally:
        _import.reset(token)


def _dotted(key: Key) -> str:
    return ".".join(filter(None, key))


def _key(domain: str, name: str) -> Key:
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

        CUSTOM[key] = build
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
    stable_name = USER_PREFIX + _dotted(key)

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

        CUSTOM[key] = build
        return function

    return register
