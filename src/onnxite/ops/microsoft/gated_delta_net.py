"""Linear attention with its gates' activations, on sequences that may differ in length."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import float32
from onnxite.graph import Tensor, bind, compute, operate, require
from onnxite.ops.elementwise.activations import sigmoid, softplus
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.linear_attention import RULES, recurrence, scaled
from onnxite.ops.microsoft.token_runs import Runs, equal_runs, ragged_runs
from onnxite.ops.movement.reshaping import concat, transpose, view
from onnxite.ops.reductions.reduction import reduce_sum
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_shape, scalar
from onnxite.symbolic import Dim, Expr, as_index, product

_GATES = {"none": None, "softplus": softplus, "qwen": softplus, "sigmoid": sigmoid, "kda": sigmoid}


def _unpacked(x: Tensor, state: Tensor | None) -> list[Tensor]:
    """The queries, keys and values that lie side by side in the last axis."""
    require(state is not None and state.rank == 4, "packed QKV needs an initial_state of rank 4")
    assert state is not None
    _, heads, width, depth = state.shape
    require(x.rank > 0 and depth > 0, "there are no keys", x, state)
    keys = (x.shape[-1] - heads * width) // (2 * depth)
    fits = sym.equal(x.shape[-1], 2 * keys * depth + heads * width) & (keys > 0)
    require(fits, "packed QKV does not fit the state", x, state)

    def part(start: Dim, count: Dim, size: Dim) -> Tensor:
        shape = [*x.shape[:-1], count, size]
        return compute(shape, lambda *at: x[*at[:-2], start + at[-2] * size + at[-1]])

    query, key = part(0, keys, depth), part(keys * depth, keys, depth)
    return [query, key, part(2 * keys * depth, heads, width)]


def _runs(tokens: Sequence[Dim], offsets: Tensor | None, state: Tensor | None) -> tuple[Runs, Dim]:
    """The sequences, and the length of the longest."""
    if offsets is not None:
        require(len(tokens) == 1, "cu_seqlens needs one axis of tokens")
        runs = ragged_runs(offsets, tokens[0])
        lengths = compute([runs.batch], runs.length)
        return runs, bind(sym.reduce("max", [runs.batch], lambda n: lengths[n]), likely=tokens[0])
    if len(tokens) == 2:
        return equal_runs(*tokens), tokens[1]
    require(state is not None and state.rank == 4, "the batch needs cu_seqlens or initial_state")
    assert state is not None
    batch = state.shape[0]
    require(batch > 0, "there are no sequences", state)
    require(sym.equal(tokens[0] % batch, 0), "the tokens do not divide among the states", state)
    return equal_runs(batch, tokens[0] // batch), tokens[0] // batch


def _log_decay(
    x: Tensor, a_log: Tensor | None, bias: Tensor | None, activation: str, lowest: float
) -> Tensor:
    """`x` is [..., heads, 1 or depth]."""
    if _GATES[activation] is None:
        return x
    require(a_log is not None and bias is not None, "the gate needs a_log and dt_bias")
    assert a_log is not None and bias is not None
    heads, width = x.shape[-2:]
    require_shape(a_log, "a_log", heads)
    if bias.rank != 1:
        require_shape(bias, "dt_bias", heads, width)
    fits = sym.equal(bias.size, heads) | sym.equal(bias.size, heads * width)
    require(fits, "dt_bias has the wrong length", bias)
    each = bias.size // heads
    table = view(bias, [heads, each])
    x += compute([heads, width], lambda h, i: table[h, sym.minimum(i, each - 1)])
    speed = view(operate("exp", a_log), [heads, 1])
    return (
        softplus(x) * speed * -1 if _GATES[activation] is softplus else sigmoid(x * speed) * lowest
    )


def _unit_rows(x: Tensor, epsilon: float) -> Tensor:
    return x / operate("sqrt", reduce_sum(x * x, [-1]) + epsilon)


def _captures(x: Tensor, capacity: int, is_captured: Callable[[Expr, Expr], Expr]) -> Tensor:
    """The first tokens of [batch, tokens, heads, size], as a row for each sequence."""
    shape = [x.shape[0], capacity, *x.shape[2:]]
    first = compute(shape, lambda *at: sym.branch(is_captured(*at[:2]), x[at], 0))
    return view(first, [shape[0], product(shape[1:])])


@onnx_op("GatedDeltaNet", domain=DOMAIN)
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    offsets: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    past: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    capture_count: Tensor | None = None,
    is_capturing: Tensor | None = None,
    *,
    update_rule: str = "gated_delta",
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: bool = False,
    scale: float = 0.0,
    chunk_size: int = 64,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the last states, and the decays, keys and changes of the first tokens.

    Open in the spec: `qk_l2_norm` adds 1e-12 under the root, or 1e-6 with the sigmoid gate. What
    is not captured in `state_update` is 0.
    """
    require(update_rule in RULES, f"the update rule {update_rule!r} is unknown")
    require(gate_activation in _GATES, f"the gate activation {gate_activation!r} is unknown")
    require(beta_activation in ("none", "sigmoid"), f"{beta_activation!r} is no beta activation")
    require(("gated" in update_rule) == (decay is not None), "decay does not fit the update rule")
    require(("delta" in update_rule) == (beta is not None), "beta does not fit the update rule")
    require((key is None) == (value is None), "key and value go together")
    if key is None or value is None:
        query, key, value = _unpacked(query, past)
    require(query.rank == value.rank in (3, 4), "expected tokens, heads and features", query, value)
    (*tokens, key_heads, depth), (heads, width) = query.shape, value.shape[-2:]
    require_shape(key, "the key", *query.shape)
    require_shape(value, "the value", *tokens, heads, width)
    require_shape(beta, "beta", *tokens, heads)
    require(sym.all_of(n > 0 for n in (key_heads, heads, depth)), "a size is 0", key, value)
    require(sym.equal(heads % key_heads, 0), "the keys' heads must divide the values'", key, value)
    runs, longest = _runs(tokens, offsets, past)
    require_shape(past, "initial_state", runs.batch, heads, width, depth)

    def padded(x: Tensor) -> Tensor:
        """As float32 [batch, longest, heads, size]."""
        each = [*x.shape[len(tokens) :], 1][:2]
        if offsets is None:
            return view(converted(x, float32), [runs.batch, longest, *each])
        rows = view(converted(x, float32), [*tokens, *each])
        return compute(
            [runs.batch, longest, *each],
            lambda n, t, h, i: rows[sym.minimum(runs.start(n) + t, tokens[0] - 1), h, i],
        )

    q, k, v = padded(query), padded(key), padded(value)
    if qk_l2_norm:
        epsilon = 1e-6 if _GATES[gate_activation] is sigmoid else 1e-12
        q, k = _unit_rows(q, epsilon), _unit_rows(k, epsilon)
    kept = rate = None
    if decay is not None:
        require_shape(decay, "decay", *tokens, heads, *[depth] * (decay.rank == query.rank))
        log = _log_decay(padded(decay), a_log, dt_bias, gate_activation, gate_lower_bound)
        kept = operate("exp", log)
    if beta is not None:
        rate = sigmoid(padded(beta)) if beta_activation == "sigmoid" else padded(beta)
    start = None if past is None else transpose(past, [0, 1, 3, 2])
    length = None if offsets is None else runs.length
    state, reads, changes = recurrence(
        q, k, v, start, kept, rate, heads, length, gives_changes=state_update_capacity > 0
    )
    if offsets is None:
        y = view(reads, value.shape)
    else:
        y = compute(value.shape, lambda t, h, j: reads[*runs.locate(t), h, j])

    is_counted = runs.captured(capture_count, state_update_capacity)
    is_active = sym.TRUE if is_capturing is None else ~sym.equal(as_index(scalar(is_capturing)), 0)
    updates = compute([runs.batch, 0], lambda *_: 0.0)
    if changes is not None:
        kept = compute([*v.shape[:3], 1], lambda *_: 1.0) if kept is None else kept
        is_captured = lambda n, t: is_active & is_counted(n, t)
        parts = (_captures(x, state_update_capacity, is_captured) for x in (kept, k, changes))
        updates = concat(*parts, axis=1)
    return converted(scaled(y, scale, depth), query.dtype), transpose(state, [0, 1, 3, 2]), updates
