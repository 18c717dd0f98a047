"""Every number of the CPU's cost formulas. Each only chooses between right answers."""

from __future__ import annotations

from dataclasses import dataclass

from onnxite.target import Target
from onnxite.target.costs import Costs


@dataclass(frozen=True)
class MapCosts:
    """In cycles, counting one for a whole load or store."""

    operation: float = 0.5  # two start in each cycle
    scattered_lane: int = 2  # a gather or a scatter takes its lanes one by one
    unknown_stride: int = 2  # a test, at run time, of whether the lanes are adjacent
    ragged_lane: int = 4  # masking each term, where the lanes' sums differ in length
    across_lanes: int = 8  # a tree of shuffles that ends a sum
    row_start: int = 4  # of each further row that such a sum takes, with its masked end
    turning: int = 8  # operations for each element of a square that is transposed
    cheap_strides: range = range(-1, 5)  # what code generation does with vectors and shuffles
    picks_to_copy: int = 2  # of each element, which pay for a copy that makes picks whole vectors
    turned_block: tuple[int, int] = (1024, 16)  # elements read in a row, and rows, in a unit
    most_interleaved: int = 4  # channels that are stored as shuffled vectors, each a shuffle more
    most_unrolled_loads: int = 160  # in a loop's body, beyond which it is only more code
    usual_copies: int = 4  # of a sum, unrolled, which hide the latency of an addition
    most_shared_copies: int = 4  # of the shorter of two axes, whose sums share their operands
    copies_given_up: int = 2  # the factor by which fewer copies still beat a ragged end
    registers_per_copy: int = 4  # an unrolled copy's total, and its operands


@dataclass(frozen=True, kw_only=True)
class ProductCosts:
    least_column_fill: float = 0.25  # of a vector: even so, tiles beat a reduction for each output
    fewest_rows_to_pack: int = 4  # must share the cost of packing on every run
    most_turned_vectors: int = 2  # of rows that become columns, so that no operand is packed whole
    turned_rows_per_column: int = 16  # at least, or turning the result would cost as much
    most_vectors: int = 5  # in a tile's row; wider, it has too few rows to share its loads
    fewest_tile_rows: int = 3  # likewise
    load_share: float = 1 / 8  # of a multiply-add: loads cost a little even when not the limit
    weight_load_extra: float = 0.75  # of that again, since weights come from further away
    cached_weights: int  # bytes that stay in cache from one block of rows to the next
    slice_bytes: int  # of a panel, which shares the cache with the next, fetched meanwhile
    fewest_block_tiles: int = 8  # over cached weights: just enough to pay for a table of rows
    most_block_rows: int = 256  # other weights must serve many rows once they are fetched
    enough_panels: int = 16  # for each thread, so that one more or less does not matter
    fewest_part_tiles: int = 2  # in a thread's part of a panel, or it would fetch it for too few
    prefetched_lines: int = 2  # in each step: so two tiles fetch all of the usual next slice
    fetching_tiles: int = 3  # so many fetch all of it, where a step is many lines
    streaming_rows: int = 2  # a tile of so few waits for memory, and prefetches every line
    stream_ahead: int = 4096  # bytes: a lone tile streams its weights, best a page ahead
    largest_unrolled_epilogue: int = 64  # nodes; a larger one hides its loop's cost anyway
    uncached_bytes: int  # of a tensor that an epilogue should prefetch
    deep_part: int  # terms, for each thread that shares a deep product with few results
    fewest_deep_parts: int = 4  # of such a product
    unit_rows: int = 64  # about so many, with one panel, make a unit
    most_deep_units: int = 2  # with more, threads share the results and not the sum
    fewest_matrix_rows: int = 8  # fewer leave matrix registers too empty to beat vectors
    matrix_speedup: int = 4  # of those over vectors, in practice
    most_matrix_lines: int = 16  # prefetched for each chunk; more would wait for one another
    registers_per_sum: int = 4  # while codes are unpacked, each sum needs room for the steps
    most_held_words: int = 2  # of a short sum whose operands all fit in registers, by the totals
    # Cycles for a word of bytes and a vector of sums: in short sums of so many words; as two
    # words of 16-bit pairs; and as a remainder that the short sums have no room for.
    short_sum_cycles: tuple[tuple[int, float], ...] = ((1, 1.0), (2, 0.83), (4, 0.75), (8, 0.69))
    pairs_cycles: float = 1.3
    remainder_cycles: float = 1.3
    terms_per_short_word: int = 8  # of a product: only a deep one is worth coarser weights
    sampled_columns: int = 64  # of the weights, which tell how many remainders all have


@dataclass(frozen=True)
class RoundingCosts:
    """Of products whose operands are rounded to fewer bits."""

    fewest_weights: int = 2048  # or the kernel that rounds would take longer to start
    operations: int = 8  # to round a vector of activations
    integer_share: float = 0.32  # of the time of float32 sums
    terms_to_scale: int = 2  # that time again, for each block's scales
    worth_it: float = 0.8  # of the float32 time, since it also errs more
    block_sizes: tuple[int, ...] = (64, 32)  # for 8 bits; 4 bits take the last


@dataclass(frozen=True, kw_only=True)
class WinogradCosts:
    cycles_per_point: float = 2.5  # to transform one vector, in or out
    cycles_per_row: int = 12  # of each call of a tile
    bytes_per_cycle: int = 9  # at which weights arrive from memory
    unhidden: float = 1 / 4  # of the shorter of fetching and computing, which mostly overlap
    taps_worth: int = 3  # it takes about as long as so many of the direct sum's nine
    worth_it: float = 0.85  # of the direct time: it also rounds more, and stores more
    large_image: int = 4  # times the likely side: if it pays there, the real size chooses
    patches_ahead: int = 3  # far enough for a prefetch to arrive
    cache_bytes: int
    weights_share: float = 2 / 3  # of the cache, up to which weights stay there between groups
    group_share: float = 3 / 4  # of the rest, leaving room for the input and the output
    fewest_group_tiles: tuple[int, int] = (2, 3)  # with cached weights; and to pay for a fetch
    most_group_tiles: int = 5  # more gain nothing, and leave threads too few groups


@dataclass(frozen=True, kw_only=True)
class ChainCosts:
    most_stages: int = 5  # each needs a window in cache, and widens the halo
    fewest_steps: int = 16  # or threads would go without
    most_repeated_cycles: float = 0.15  # for each element: a thread computes its halo again
    shares_per_thread: int = 4  # where starting one costs nothing, so that they even out
    longest_unit: int = 30_000_000  # cycles, since a run stops only between units
    even_rounds: int = 2  # with so many units for each thread, one left over matters little
    cached_bytes: int  # constants must fit in this, and a tensor that fits needs no chain
    step_bytes: int  # of all windows, which leaves room for the constants and the operands


@dataclass(frozen=True, kw_only=True)
class LongSumCosts:
    part: int  # elements, which stay in cache and pay for a unit
    fewest_terms: int  # of a sum that is cut
    most_partial_sums: int = 1 << 16  # in case the results turn out to be many


@dataclass(frozen=True, kw_only=True)
class AttentionCosts:
    keys: int  # in a block: enough to hide what each query does once a block
    block_bytes: int  # of scores, which leaves room in cache for the keys and values
    fewest_queries: int = 48  # in a unit, which pay for its start
    keys_per_query: int = 16  # a unit takes a query more for so many keys, which it must fetch
    most_parts: int = 32  # of the keys, for threads to share if one unit has all of the queries
    cycles_to_weigh: int = 12  # a vector of scores


@dataclass(frozen=True, kw_only=True)
class CpuCosts(Costs):
    multiply_adds: int = 2  # vectors that start in each cycle
    sums_in_flight: int = 8  # keep those busy, since each takes four cycles
    worth_sharing: int = 12_000  # cycles; less is over before another core has caught up
    grain: int = 2000  # cycles: a unit of work this long hides the cost of finding its place
    longest_unit: int = 4000  # cycles, beyond which threads could end far apart
    enough_units: int = 32  # for the threads of a large machine
    maps: MapCosts = MapCosts()
    rounding: RoundingCosts = RoundingCosts()
    long_sums: LongSumCosts
    products: ProductCosts
    winograd: WinogradCosts
    attention: AttentionCosts
    chains: ChainCosts


def costs_of(target: Target) -> CpuCosts:
    cache = target.l2_bytes
    part = min(cache // 16, 1 << 15)
    return CpuCosts(
        long_sums=LongSumCosts(part=part, fewest_terms=part // 16),
        products=ProductCosts(
            cached_weights=cache // 2,
            slice_bytes=cache // 4,
            uncached_bytes=2 * cache,
            deep_part=min(cache // 256, 2048),
        ),
        winograd=WinogradCosts(cache_bytes=cache),
        attention=AttentionCosts(keys=min(cache // 1024, 512), block_bytes=cache // 4),
        chains=ChainCosts(cached_bytes=cache // 2, step_bytes=cache // 4),
    )
