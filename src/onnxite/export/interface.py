"""How a model's inputs and outputs are named and typed in C."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnxite.dtypes import as_dtype
from onnxite.errors import InputError, UnsupportedError
from onnxite.platforms import PLATFORMS
from onnxite.runtime.program import Plan
from onnxite.runtime.signature import TensorInfo

# The lower-case words that C, C++, their compilers or the systems' headers have taken.
_TAKEN = re.compile(
    r"""alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|class|co_await
    |co_return|co_yield|compl|complex|concept|const|const_cast|consteval|constexpr|constinit
    |continue|decltype|default|delete|do|double|dynamic_cast|else|enum|errno|explicit|export|extern
    |false|float|for|friend|goto|if|imaginary|inline|int|linux|long|math_errhandling|mutable
    |namespace|new|noexcept|noreturn|not|not_eq|nullptr|operator|or|or_eq|private|protected|public
    |register|reinterpret_cast|requires|restrict|return|short|signed|sizeof|static|static_assert
    |static_cast|stderr|stdin|stdout|struct|switch|template|this|thread_local|throw|true|try
    |typedef|typeid|typename|typeof|typeof_unqual|union|unix|unsigned|using|virtual|void|volatile
    |while|xor|xor_eq|cdecl|far|near|pascal|hyper|interface|small|\w+_t|st_[acm]time""",
    re.VERBOSE,
)
# Those of any platform, so that one name serves for them all.
_SYSTEM_LIBRARIES = {name for x in PLATFORMS.values() for name in x.linking().SYSTEM_LIBRARIES}


def identifier(text: str, fallback: str) -> str:
    """Lower case, which keeps it clear of nearly all macros."""
    word = re.sub("[^a-z0-9]+", "_", text.lower()).strip("_")
    return word if word[:1].isalpha() else f"{fallback}_{word}".rstrip("_")


def library_name(text: str) -> str:
    """The name to give a library when the user chooses none."""
    name = identifier(text, "model")
    return f"model_{name}" if name in _SYSTEM_LIBRARIES else name


def distinct(texts: Iterable[str], fallback: str) -> list[str]:
    """A usable identifier for each text, no two alike."""
    names: list[str] = []
    for text in texts:
        word = identifier(text, fallback)
        name, count = f"{word}_" if _TAKEN.fullmatch(word) else word, 1
        while name in names:
            count += 1
            name = f"{word}_{count}"
        names.append(name)
    return names


@dataclass(frozen=True)
class Member:
    """An input or output, as a member of a struct."""

    name: str
    info: TensorInfo

    @property
    def element(self) -> str:
        """A type that C lacks is carried as its bits."""
        dtype = as_dtype(self.info.element)
        if dtype.is_narrow or dtype.kind == "uint":
            return f"uint{8 * dtype.itemsize}_t"
        named = {"float32": "float", "float64": "double", "bool": "bool"}
        return named.get(dtype.name, f"{dtype.name}_t")

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.info.shape or ()

    @property
    def rank(self) -> int:
        return len(self.shape)


def _members(infos: Sequence[TensorInfo], side: str) -> tuple[Member, ...]:
    for info in infos:
        if not info.is_plain or as_dtype(info.element).kind == "handle":
            raise UnsupportedError(
                f"only tensors of numbers, of a fixed rank, can cross into C: not the {side} {info}"
            )
    return tuple(map(Member, distinct((info.name for info in infos), side), infos))


@dataclass(frozen=True)
class Interface:
    name: str
    inputs: tuple[Member, ...]  # this and the next leave out the states
    outputs: tuple[Member, ...]
    states: tuple[Member, ...]

    @classmethod
    def of(cls, plan: Plan, name: str) -> Interface:
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
            raise InputError(f"a library's name must be a C identifier, which {name!r} is not")
        if name in _SYSTEM_LIBRARIES:
            raise InputError(f"{name} is a system library: choose another name")
        if plan.host_calls:
            calls = dict.fromkeys(call.origin or call.name for call in plan.host_calls)
            raise UnsupportedError(
                f"a C library cannot hold host operators, which run in Python: {'; '.join(calls)}"
            )
        pairs, inputs = {x.input: x.output for x in plan.states}, plan.signature.inputs
        return cls(
            name,
            _members([x for x in inputs if x.name not in pairs], "input"),
            _members([x for x in plan.signature.outputs if x.name not in pairs.values()], "output"),
            _members([x for x in inputs if x.name in pairs], "state"),
        )
