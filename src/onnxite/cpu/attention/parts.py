"""A few queries against many keys: threads share the keys, and the last to finish adds all up."""

from __future__ import annotations

from onnxite.cpu.attention.softmax import Rows
from onnxite.cpu.schedule import COMMON
from onnxite.dtypes import LOWEST_FLOAT32, float32
from onnxite.loops import Buffer, Builder, lane
from onnxite.lowering.vector_math.elementary import exp_of_negative
from onnxite.runtime.abi import ALIGNMENT
from onnxite.symbolic import Dim, Expr, as_index, equal, maximum, select


class Parts:
    """Each part of a head leaves, for each query: its sums, its totals and its largest score."""

    def __init__(self, count: Expr, heads: Dim, queries: Expr, pitch: Dim, lanes: int) -> None:
        self.count, self._queries, self._pitch, self._lanes = count, queries, pitch, lanes
        self._row = pitch + 2 * lanes
        self.counter_bytes = as_index(select(count > 1, heads * ALIGNMENT, 0))
        floats = as_index(select(count > 1, heads * count * queries * self._row, 0))
        self._left = Buffer(COMMON + self.counter_bytes, float32, floats)
        self.bytes = self.counter_bytes + floats * float32.itemsize

    def _at(self, head: Expr, part: Expr, query: Expr) -> Expr:
        return ((head * self.count + part) * self._queries + query) * self._row + lane(self._lanes)

    def leave(self, b: Builder, head: Expr, part: Expr, rows: Rows, sums: Buffer) -> Expr:
        """Gives whether it is the head's last part to be done."""
        pitch, lanes = self._pitch, self._lanes
        with b.loop(self._queries) as r:
            at = self._at(head, part, r)
            with b.loop(pitch // lanes) as v:
                b.store(self._left, at + v * lanes, sums[r * pitch + v * lanes + lane(lanes)])
            b.store(self._left, at + pitch, rows.totals[r * lanes + lane(lanes)])
            b.store(self._left, at + pitch + lanes, rows.largest[r])
        return equal(b.call("atomic.add", COMMON + head * ALIGNMENT, 1), self.count - 1)

    def gather(self, b: Builder, head: Expr, rows: Rows, sums: Buffer) -> None:
        """Into `rows` and `sums`, which are zeros. The order is that of the keys."""
        pitch, lanes, left = self._pitch, self._lanes, self._left
        with b.loop(self._queries) as r:
            largest = b.variable(LOWEST_FLOAT32, "largest", lanes)
            with b.loop(self.count) as part:
                b.assign(largest, maximum(largest, left[self._at(head, part, r) + pitch + lanes]))
            with b.loop(self.count) as part:
                at, own = self._at(head, part, r), r * lanes + lane(lanes)
                share = b.let(exp_of_negative(b.let(left[at + pitch + lanes] - largest)))
                b.store(rows.totals, own, rows.totals[own] + share * left[at + pitch])
                with b.loop(pitch // lanes) as v:
                    own = r * pitch + v * lanes + lane(lanes)
                    b.store(sums, own, sums[own] + share * left[at + v * lanes])
