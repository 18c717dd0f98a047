"""The numbers by which the portable stages choose between right answers.

A back end's costs extend these. None of them can make a result wrong.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class FoldingCosts:
    always_worth_storing: int = 1 << 16  # bytes, which are read sooner than computed
    most_growth: int = 16  # in bytes stored, where the other choice is to compute them on every run


@dataclass(frozen=True)
class FusionCosts:
    largest_kernel: int = 160  # operations: LLVM's time grows faster than a kernel does
    largest_formula: int = 480  # nodes, with the index arithmetic, for the same reason
    largest_view: int = 12  # nodes of a formula that reads nothing, and costs about one read
    most_repeats: int = 3  # of one cheap step, before storing its result costs less
    table_uses: int = 64  # of each element of a small tensor, which make storing it free
    largest_mask: int = 16  # operations, that each reader computes again
    smallest_mask: int = 1 << 20  # elements; one that cannot be so large is read sooner
    most_inlined_parts: int = 4  # of a `Concat`: each is a branch for every element
    most_siblings: int = 8  # each is read at an offset of its own, so its readers are new kernels


@dataclass(frozen=True)
class ReductionCosts:
    most_unrolled_terms: int = 27  # a 3x3x3 window; more is much code for little gain
    most_unrolled_row: int = 32  # of a larger window, whose other axes stay loops around it
    small_body: int = 24  # nodes: cheap enough to copy, or to compute in place of a jump
    partial_sums: int = 4  # enough to hide the latency of an addition


@dataclass(frozen=True)
class MemoryCosts:
    most_candidates: int = 256  # free slots that a tensor chooses among, which keeps that linear
    most_slack: int = 64  # times its size: a small tensor must not hold a large slot long
    small_slot: int = 4096  # bytes, below which sizes count as equal


@dataclass(frozen=True)
class StaticScaleCosts:
    """A smaller layer gains less by integer sums than it loses by making codes for them."""

    fewest_terms: int = 16
    fewest_columns: int = 8


@dataclass(frozen=True, kw_only=True)
class Costs:
    least_fill: float = 0.5  # of a vector's lanes; an axis that fills fewer is not worth vectors
    folding: FoldingCosts = FoldingCosts()
    fusion: FusionCosts = FusionCosts()
    reductions: ReductionCosts = ReductionCosts()
    memory: MemoryCosts = MemoryCosts()
    static_scales: StaticScaleCosts = StaticScaleCosts()
