"""The innermost step of a product, for each number format and instruction set."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxite.dtypes import DType, float32, float64, int8, int16, int32, uint8
from onnxite.loops.vector import Dot, dot
from onnxite.symbolic import Expr, apply


@dataclass(frozen=True)
class Blocks:
    """Packed weights that are (code - zero) * scale, with a scale for every `size` positions.

    A block is rows of 32-bit words: the scales, the zero points unless all are `zero`, and then
    the unsigned codes, consecutive positions in a word from its lowest bits up.
    """

    size: int
    bits: int
    zero: int | None

    def __str__(self) -> str:
        zero = "" if self.zero is None else f"z{self.zero}"
        return f"q{self.bits}x{self.size}{zero}"

    @property
    def head(self) -> int:
        return 2 if self.zero is None else 1

    @property
    def rows(self) -> int:
        return self.head + self.size * self.bits // 32


@dataclass(frozen=True)
class Microkernel:
    """total += left * right, in each lane of a vector, over `depth` summed positions at once.

    The left operand holds those positions side by side, as one word that all lanes share. The
    right one is packed with a `word` of them for each column, the first position lowest.
    """

    left: DType
    right: DType  # a float that is narrower than `left` is widened as it is loaded
    total: DType
    scales: Blocks | None = None  # along the sum, where `right` is decoded from blocks of codes
    instruction: str = ""  # LLVM's name for the dot product; without one, plain arithmetic
    adds: bool = True  # whether the instruction takes the total too, and so needs no register
    needs: tuple[str, ...] = ()  # the CPU's features
    vector_bytes: int = 0  # the instruction's width
    matrix: str = ""  # the intrinsic that multiplies whole matrix registers, for many rows

    def __str__(self) -> str:
        return f"{self.total}_{self.left}_{self.scales or self.right}"

    @property
    def depth(self) -> int:
        return self.total.itemsize // self.left.itemsize

    @property
    def word(self) -> DType:
        """The element of the packed operand."""
        if self.scales:
            return int32
        return (
            self.right
            if self.depth == 1
            else {2: int16, 4: int32}[self.depth * self.right.itemsize]
        )

    @property
    def step(self) -> int:
        """The summed positions in one step of a tile: a row of words, or a block."""
        return self.scales.size if self.scales else self.depth

    def accumulate(self, total: Expr, left: Expr, right: Expr) -> Expr:
        if self.depth == 1:
            return apply("fma", left, right, total)
        return dot(Dot(self.left, self.right, self.instruction, self.adds), total, left, right)


def _bytes(left: DType, instruction: str, needs: str, vector_bytes: int) -> Microkernel:
    return Microkernel(left, int8, int32, None, instruction, True, (needs,), vector_bytes)


def _pairs(instruction: str = "", needs: str = "", vector_bytes: int = 0) -> Microkernel:
    return Microkernel(int16, int8, int32, None, instruction, False, (needs,), vector_bytes)


_VNNI = _bytes(uint8, "llvm.x86.avx512.vpdpbusd.512", "avx512vnni", 64)

# For each `right` and `total`, a CPU uses the first that it can run.
MICROKERNELS = (
    Microkernel(float32, float32, float32),
    Microkernel(float64, float64, float64),
    replace(_VNNI, needs=(*_VNNI.needs, "amx-int8"), matrix="matrix.dot_u8_i8"),
    _VNNI,
    _bytes(uint8, "llvm.x86.avx512.vpdpbusd.256", "avxvnni", 32),
    _bytes(int8, "llvm.aarch64.neon.sdot.v4i32.v16i8", "dotprod", 16),
    _pairs("llvm.x86.avx512.pmaddw.d.512", "avx512bw", 64),
    _pairs("llvm.x86.avx2.pmadd.wd", "avx2", 32),
    _pairs("llvm.x86.sse2.pmadd.wd", "sse3", 16),
    _pairs(),
)
