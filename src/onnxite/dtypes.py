"""Element types. Each element takes a whole number of bytes, as it does in NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxite.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]
Precision: TypeAlias = Literal["f32", "bf16", "int8", "int4"]  # of a model's products

PRECISIONS: tuple[Precision, ...] = ("f32", "bf16", "int8", "int4")  # from the widest

LOWEST_FLOAT32 = float(np.finfo(np.float32).min)  # the least that is finite


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so compare with `is`."""

    name: str
    short: str
    kind: Literal["bool", "int", "uint", "float", "handle"]
    bits: int
    onnx: int

    def __repr__(self) -> str:
        return self.short

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @cached_property
    def itemsize(self) -> int:
        return (self.bits + 7) // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def is_narrow(self) -> bool:
        """Whether the type is for storage only: its arithmetic happens in `wide`."""
        return self.bits < 32 if self.is_float else self.is_integer and self.bits < 8

    @cached_property
    def is_half(self) -> bool:
        """Whether it is float16 or bfloat16, whose computed values stay float32 until rounded."""
        return self.is_float and self.bits == 16

    @cached_property
    def wide(self) -> DType:
        if not self.is_narrow:
            return self
        return {"float": float32, "int": int8, "uint": uint8}[self.kind]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type of arrays at the boundary."""
        if self.kind == "handle":
            return np.dtype(object)
        if self.is_narrow and self is not float16:
            import ml_dtypes  # slow to import, and most models never need it

            scalar: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        return np.dtype(self.name)

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """The type of arrays as native code sees them."""
        return np.dtype(np.int64) if self.kind == "handle" else self.numpy

    @cached_property
    def lowest(self) -> int | float:
        """The identity of `max`."""
        if self.is_float:
            return -float("inf")
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @cached_property
    def highest(self) -> int | float:
        """The identity of `min`."""
        if self.is_float:
            return float("inf")
        return (1 << self.bits - (self.kind == "int")) - 1


bool_ = DType("bool", "bool", "bool", 1, 9)
int2 = DType("int2", "i2", "int", 2, 26)
int4 = DType("int4", "i4", "int", 4, 22)
int8 = DType("int8", "i8", "int", 8, 3)
int16 = DType("int16", "i16", "int", 16, 5)
int32 = DType("int32", "i32", "int", 32, 6)
int64 = DType("int64", "i64", "int", 64, 7)
uint2 = DType("uint2", "u2", "uint", 2, 25)
uint4 = DType("uint4", "u4", "uint", 4, 21)
uint8 = DType("uint8", "u8", "uint", 8, 2)
uint16 = DType("uint16", "u16", "uint", 16, 4)
uint32 = DType("uint32", "u32", "uint", 32, 12)
uint64 = DType("uint64", "u64", "uint", 64, 13)
float4_e2m1fn = DType("float4_e2m1fn", "f4e2m1", "float", 4, 23)
float6_e2m3fn = DType("float6_e2m3fn", "f6e2m3", "float", 6, 27)
float6_e3m2fn = DType("float6_e3m2fn", "f6e3m2", "float", 6, 28)
float8_e4m3fn = DType("float8_e4m3fn", "f8e4m3fn", "float", 8, 17)
float8_e4m3fnuz = DType("float8_e4m3fnuz", "f8e4m3fnuz", "float", 8, 18)
float8_e5m2 = DType("float8_e5m2", "f8e5m2", "float", 8, 19)
float8_e5m2fnuz = DType("float8_e5m2fnuz", "f8e5m2fnuz", "float", 8, 20)
float8_e8m0fnu = DType("float8_e8m0fnu", "f8e8m0", "float", 8, 24)
float16 = DType("float16", "f16", "float", 16, 10)
bfloat16 = DType("bfloat16", "bf16", "float", 16, 16)
float32 = DType("float32", "f32", "float", 32, 1)
float64 = DType("float64", "f64", "float", 64, 11)
# Native code holds a Python value as its number in the run's table of objects.
string = DType("string", "str", "handle", 64, 8)
object_ = DType("object", "object", "handle", 64, -1)

# Beside such a number there is no room for a fraction, so the low bits are the rounded value.
ROUNDERS = {float32: 1.5 * 2**23, float64: 1.5 * 2**52}

ALL = tuple(value for value in list(globals().values()) if isinstance(value, DType))
_BY_KEY: dict[object, DType] = {key: t for t in ALL for key in (t.name, t.short, t.onnx)}


@lru_cache  # NumPy is slow to work out a name
def _of_numpy(dtype: np.dtype[Any]) -> DType | None:
    return string if dtype.kind in "OUST" else _BY_KEY.get(dtype.name)


def as_dtype(spec: Any) -> DType:
    """The type meant by a name, an ONNX type number, or anything that NumPy takes as a dtype."""
    if isinstance(spec, DType):
        return spec
    found = _BY_KEY.get(spec) if isinstance(spec, (str, int)) else _of_numpy(np.dtype(spec))
    if found is None:
        raise UnsupportedError(f"element type {spec!r} is not supported")
    return found
