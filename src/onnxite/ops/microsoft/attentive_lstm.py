"""An LSTM inside TensorFlow's attention wrapper, with Bahdanau's attention."""

from __future__ import annotations

from typing import Any

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, concat, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.products.matrices import matmul
from onnxite.ops.products.recurrent import Direction, Projected, lstm_cell, recurrent
from onnxite.ops.reductions.normalization import softmax
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_all, require_shape
from onnxite.symbolic import Expr, apply, as_index


def _of_direction(weights: Tensor, index: int) -> Tensor:
    return compute(weights.shape[1:], lambda *at: weights[index, *at])


def _context(
    query: Tensor, keys: Tensor, v: Tensor, memory: Tensor, lengths: Tensor | None
) -> Tensor:
    """[batch, depth]: the steps of the memory, weighted by how their keys suit the query."""
    batch, steps, depth = memory.shape

    def score(n: Expr, t: Expr) -> Expr:
        term = lambda k: v[k] * apply("tanh", keys[n, t, k] + query[n, k])
        total = sym.reduce("add", v.shape, term)
        if lengths is None:
            return total
        return sym.select(t < as_index(lengths[n]), total, float("-inf"))

    shares = softmax(compute([batch, steps], score))
    return compute(
        [batch, depth],
        lambda n, j: sym.reduce("add", [steps], lambda t: shares[n, t] * memory[n, t, j]),
    )


@onnx_op("AttnLSTM", domain=DOMAIN)
def attentive_lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    query_weights: Tensor,
    memory_weights: Tensor,
    v: Tensor,
    memory: Tensor,
    memory_lengths: Tensor | None = None,
    layer: Tensor | None = None,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Open in the spec: each row of W goes on past the input's weights with the attention's."""
    for operand in (x, weights, recurrence, query_weights, memory_weights, memory):
        require(operand is not None and operand.rank == 3, "expected rank 3", operand)
    (_, batch, width), (ways, gates, hidden) = x.shape, recurrence.shape
    (_, steps, depth), size = memory.shape, query_weights.shape[2]
    attended = depth if layer is None else layer.shape[-1]
    require_shape(weights, "W", ways, gates, width + attended)
    require_shape(query_weights, "QW", ways, hidden, size)
    require_shape(memory_weights, "MW", ways, depth, size)
    require_shape(v, "V", ways, size)
    require_shape(memory, "M", batch, steps, depth)
    require_shape(memory_lengths, "memory_seq_lens", batch)
    require_shape(layer, "AW", ways, hidden + depth, attended)
    if memory_lengths is not None:
        fits = lambda n: sym.within(as_index(n) - 1, steps)
        require_all(memory_lengths, fits, "a length is out of range", memory)
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    require(sym.equal(ways, directions), f"expected weights for {directions} direction(s)", weights)
    keys = [matmul(memory, _of_direction(memory_weights, index)) for index in range(directions)]
    inner = lstm_cell(peepholes, input_forget)

    def cell(own: Direction, projected: Projected, states: list[Tensor]) -> list[Tensor]:
        """The attention follows from `h`, but is 0 at first. A third state tells which holds."""
        h, c, has_begun = states
        query = matmul(h, _of_direction(query_weights, own.index))
        seen = _context(query, keys[own.index], _of_direction(v, own.index), memory, memory_lengths)
        if layer is not None:
            seen = matmul(concat([h, seen], 1), _of_direction(layer, own.index))
        attention = compute(
            seen.shape, lambda n, j: sym.branch(hidden > 0, has_begun[n, 0], 0) * seen[n, j]
        )
        into_gates = compute([attended, gates], lambda k, j: weights[own.index, j, width + k])
        totals = matmul(attention, into_gates)
        following = inner(own, lambda which: projected(which) + own.gate(totals, which), [h, c])
        return [*following, compute(h.shape, lambda *_: sym.const(1, x.dtype))]

    of_input = compute([ways, gates, width], lambda *at: weights[at])
    operands = (x, of_input, recurrence, bias, lengths, [initial_h, initial_c, None])
    return recurrent(cell, 4, ["Sigmoid", "Tanh", "Tanh"], *operands, **attributes)[:3]
