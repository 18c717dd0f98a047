"""The innermost step of a product, for each number format and instruction set."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from onnxite.dtypes import DType, bfloat16, float32, float64, int8, int16, int32, uint8
from onnxite.loops.vector import Dot, dot
from onnxite.symbolic import Expr, apply, const

Format: TypeAlias = Literal["float32", "float64", "bfloat16", "bytes", "pairs", "blocks"]

LARGEST_SHORT_SUM = 2**15 - 1
LARGEST_CODE = 127  # of a rounded activation
# Sums in 16 bits cannot overflow if the Euclidean lengths of their operands are within these.
LONGEST_ACTIVATIONS = 208
LONGEST_WEIGHTS = LARGEST_SHORT_SUM // LONGEST_ACTIVATIONS
LARGEST_ROUNDED_BLOCK = 64


@dataclass(frozen=True)
class Blocks:
    """Packed weights that are (code - zero) * scale, with a scale for every `size` positions.

    A block is rows of 32-bit words: the scales, the zero points unless all are `zero`, and then
    the unsigned codes, consecutive positions in a word from its lowest bits up. With scales of
    16 bits, a step is two blocks: one row has the scales of both, and the codes of both follow.
    """

    size: int
    bits: int
    zero: int | None
    scale: DType = float32

    def __str__(self) -> str:
        zero = "" if self.zero is None else f"z{self.zero}"
        return f"q{self.bits}x{self.size}{zero}" + f"_{self.scale}" * self.scale.is_half

    @property
    def centre(self) -> int:
        """The zero point; or, where each block has its own, the middle code."""
        return 2 ** (self.bits - 1) if self.zero is None else self.zero

    @property
    def span(self) -> int:
        """The positions in a step."""
        return self.size * float32.itemsize // self.scale.itemsize

    @property
    def head(self) -> int:
        return 2 if self.zero is None else 1

    @property
    def rows(self) -> int:
        return self.head + self.span * self.bits // 32


@dataclass(frozen=True)
class Rounded:
    """Activations as code * scale, in blocks that meet `Blocks` of weights in integer sums.

    A block is 32-bit words: the signed codes; the scale; the `start` of a sum, which takes the
    weights' `offset` off; and, if it `has_sum`, the sum of the codes as a float.
    """

    size: int
    bits: int  # of the weights: the codes are in the order in which shifts bring those out
    offset: int
    is_short: bool  # whether sums are in 16 bits, one for each half of a word
    has_sum: bool

    def __str__(self) -> str:
        return f"{self.size}_{self.bits}_{self.offset}{'h' * self.is_short}{'s' * self.has_sum}"

    @property
    def scale(self) -> int:
        return self.size // 4

    @property
    def start(self) -> int:
        return self.scale + 1

    @property
    def sum(self) -> int:
        return self.scale + 2

    @property
    def words(self) -> int:
        return self.sum + self.has_sum

    @property
    def is_bounded(self) -> bool:
        """Whether each half of the codes is at most `LONGEST_ACTIVATIONS` long."""
        return self.is_short and self.bits == 8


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
    widening: str = ""  # where the instruction sums in 16 bits, the one that adds those in pairs
    square: str = ""  # one that takes two rows by two columns, each two words deep
    words: int = 1  # that a tile takes together, for `widening` or for `square`

    def __str__(self) -> str:
        words = f"x{self.words}" * (self.words > 1) + "_short" * bool(self.widening)
        return f"{self.total}_{self.left}_{self.scales or self.right}{words}"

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
    def rounded(self) -> Rounded | None:
        """The form of the left operand, where blocks of codes meet."""
        if (blocks := self.scales) is None or self.left.is_float:
            return None
        offset = blocks.centre - 128 * self.flips
        size, is_short = min(blocks.size, LARGEST_ROUNDED_BLOCK), bool(self.widening)
        return Rounded(size, blocks.bits, offset, is_short, has_sum=blocks.zero is None)

    @property
    def unpacks(self) -> bool:
        """Whether the weights must become float32, which many rows had better share."""
        return self.left is float32 and (self.scales is not None or self.right is not float32)

    @property
    def takes_squares(self) -> bool:
        return bool(self.square) and self.words > 1

    @property
    def flips(self) -> bool:
        """Whether the codes of blocks must lose 128, to fit an instruction for signed ones."""
        return self.right is int8 and self.scales is not None and self.scales.bits == 8

    @property
    def terms(self) -> int:
        """The summed positions in one step of a tile."""
        return self.scales.span if self.scales else self.depth * self.words

    @property
    def step(self) -> int:
        """The elements of the left operand in one step."""
        rounded = self.rounded
        return self.terms // rounded.size * rounded.words if rounded else self.terms

    @property
    def rows(self) -> int:
        """The packed words of each column in one step."""
        return self.scales.rows if self.scales else self.words

    def accumulate(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """With `widening`, the total is a 16-bit sum in each half of a word."""
        if self.depth == 1:
            return apply("fma", left, right, total)
        name = self.square if self.takes_squares else self.instruction
        form = Dot(
            self.left,
            self.right,
            name,
            self.adds,
            bool(self.widening),
            keeps_order=bool(self.widening or self.scales),
        )
        return dot(form, total, left, right)

    def widened(self, total: Expr, halves: Expr) -> Expr:
        """`total` plus both 16-bit sums."""
        form = Dot(int16, int16, self.widening, adds=False)
        return dot(form, total, halves, const(0x0001_0001, int32))


def _on(kernel: Microkernel, instruction: str, vector_bytes: int, *needs: str) -> Microkernel:
    return replace(
        kernel, instruction=f"llvm.{instruction}", needs=needs, vector_bytes=vector_bytes
    )


def _with_matrices(kernel: Microkernel, matrix: str, needs: str) -> Microkernel:
    return replace(kernel, needs=(*kernel.needs, needs), matrix=f"matrix.{matrix}")


def _with_squares(kernel: Microkernel, square: str, needs: str) -> Microkernel:
    return replace(kernel, needs=(*kernel.needs, needs), square=f"llvm.aarch64.neon.{square}")


def _short(pairs: Microkernel, instruction: str, needs: str) -> Microkernel:
    kernel = Microkernel(uint8, int8, int32, adds=False, widening=pairs.instruction)
    return _on(kernel, instruction, pairs.vector_bytes, needs)


_PAIRS = Microkernel(int16, int8, int32, adds=False)
_PAIRS_512 = _on(_PAIRS, "x86.avx512.pmaddw.d.512", 64, "avx512bw")
_PAIRS_256 = _on(_PAIRS, "x86.avx2.pmadd.wd", 32, "avx2")
_PAIRS_128 = _on(_PAIRS, "x86.sse2.pmadd.wd", 16, "sse3")
_PAIRS_WASM = _on(_PAIRS, "wasm.dot", 16, "simd128")
_VNNI = _on(Microkernel(uint8, int8, int32), "x86.avx512.vpdpbusd.512", 64, "avx512vnni")
_SDOT = _on(Microkernel(int8, int8, int32), "aarch64.neon.sdot.v4i32.v16i8", 16, "dotprod")
_BYTES = (
    _VNNI,
    _on(_VNNI, "x86.avx512.vpdpbusd.256", 32, "avxvnni"),
    _SDOT,
    _short(_PAIRS_512, "x86.avx512.pmaddubs.w.512", "avx512bw"),
    _short(_PAIRS_256, "x86.avx2.pmadd.ub.sw", "avx2"),
    _short(_PAIRS_128, "x86.ssse3.pmadd.ub.sw.128", "ssse3"),
)
_HALVES = Microkernel(bfloat16, bfloat16, float32)
_HALVES_512 = _on(_HALVES, "x86.avx512bf16.dpbf16ps.512", 64, "avx512bf16")

# For each format, a CPU uses the first that it can run.
MICROKERNELS: dict[Format, tuple[Microkernel, ...]] = {
    "float32": (Microkernel(float32, float32, float32),),
    "float64": (Microkernel(float64, float64, float64),),
    "bfloat16": (
        _with_matrices(_HALVES_512, "dot_bf16", "amx-bf16"),
        _HALVES_512,
        _with_squares(_on(_HALVES, "aarch64.neon.bfdot.v4f32.v8bf16", 16), "bfmmla", "bf16"),
    ),
    "bytes": (
        _with_matrices(_VNNI, "dot_u8_i8", "amx-int8"),
        _with_squares(_SDOT, "smmla.v4i32.v16i8", "i8mm"),
        *_BYTES,
    ),
    "pairs": (_PAIRS_512, _PAIRS_256, _PAIRS_128, _PAIRS_WASM, _PAIRS),
    # The same instructions with their operands exchanged, since these weights have no sign.
    "blocks": tuple(replace(k, left=k.right, right=k.left, total=float32) for k in _BYTES),
}
