"""The C types of functions outside a module.

The loop IR passes and gets int64 words, and the code generator converts them at the call.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class CType(Enum):
    VOID = auto()
    INT = auto()  # or an enum
    INT64 = auto()
    SIZE = auto()  # an integer as wide as a pointer
    POINTER = auto()


VOID, INT, INT64, SIZE, POINTER = CType


@dataclass(frozen=True)
class Prototype:
    result: CType
    parameters: tuple[CType, ...]
    variadic: CType | None = None  # the type of any further arguments


# Any module may call these. Others it lists in `Module.externs`.
STANDARD_C = {
    "free": Prototype(VOID, (POINTER,)),
    "malloc": Prototype(POINTER, (SIZE,)),
    "memcpy": Prototype(POINTER, (POINTER, POINTER, SIZE)),
    "memmove": Prototype(POINTER, (POINTER, POINTER, SIZE)),
    "memset": Prototype(POINTER, (POINTER, INT, SIZE)),
}
