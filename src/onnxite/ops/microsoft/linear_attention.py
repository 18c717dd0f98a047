"""Attention as a recurrence over a matrix of fixed size for each head."""

from __future__ import annotations

from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, loop, operate, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import transpose, view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_shape, widened
from onnxite.symbolic import Dim, Expr

RULES = ("linear", "gated", "delta", "gated_delta")


def _heads(x: Tensor, count: Dim, like: Tensor) -> Tensor:
    """[batch, tokens, heads * size] as [batch, tokens, heads, size]."""
    require(x.rank == 3, "expected a batch of sequences", x)
    require_shape(x, "an input", *like.shape[:2], x.shape[2])
    require(sym.equal(x.shape[2] % count, 0), "it does not divide into its heads", x, count)
    return view(x, [*x.shape[:2], count, x.shape[2] // count])


def _gate(x: Tensor | None, name: str, like: Tensor, heads: int, *widths: Dim) -> Tensor:
    require(x is not None, f"the update rule needs {name}")
    assert x is not None
    require(x.rank == 3, "expected a batch of sequences", x)
    is_shared = sym.equal(x.shape[2], 1)
    require(is_shared | (x.shape[2] >= heads), f"{name} has the wrong length", x)
    gate = _heads(x, sym.as_dim(sym.clamp(sym.as_index(x.shape[2]), 1, heads)), like)
    fits = sym.any_of(sym.equal(gate.shape[3], width) for width in widths)
    require(fits, f"{name} has the wrong length", x)
    return gate


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None,
    kept: Tensor | None,
    rate: Tensor | None,
    readers: Dim,
    length: Callable[[Expr], Expr] | None = None,
    *,
    gives_changes: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The last state, what `readers` heads read from each state, and the values written to it.

    The state is [batch, heads, depth, width], and all else is [batch, tokens, heads, size].
    A sequence's state stays as it is after its `length`.
    """
    (batch, tokens, heads, width), depth = v.shape, k.shape[3]
    shape = [batch, heads, depth, width]

    def step(t: Expr, states: list[Tensor]) -> tuple[bool, list[Tensor], list[Tensor]]:
        def now(x: Tensor, n: Expr, head: Expr, i: Dim, of: Dim = heads) -> Expr:
            return x[n, t, head // (of // x.shape[2]), sym.minimum(i, x.shape[3] - 1)]

        (old,) = states
        if kept is not None:
            old = compute(shape, lambda n, h, i, j: states[0][n, h, i, j] * now(kept, n, h, i))

        def news(n: Expr, h: Expr, j: Expr) -> Expr:
            if rate is None:
                return now(v, n, h, j)
            recalled = sym.reduce("add", [depth], lambda i: old[n, h, i, j] * now(k, n, h, i))
            return now(rate, n, h, 0) * (now(v, n, h, j) - recalled)

        added = compute([batch, heads, width], news)

        def written(n: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
            total = old[n, h, i, j] + now(k, n, h, i) * added[n, h, j]
            return sym.select(length is None or t < length(n), total, states[0][n, h, i, j])

        new = compute(shape, written)

        def read(n: Expr, h: Expr, j: Expr) -> Expr:
            own = h // (readers // heads)
            return sym.reduce(
                "add", [depth], lambda i: now(q, n, h, i, readers) * new[n, own, i, j]
            )

        return True, [new], [compute([batch, readers, width], read), *[added] * gives_changes]

    start = compute(shape, lambda *_: sym.const(0, v.dtype)) if past is None else past
    (state,), histories = loop(step, [start], limit=tokens)
    reads, *changes = (transpose(history, [1, 0, 2, 3]) for history in histories)
    return state, reads, changes[0] if changes else None


def scaled(y: Tensor, scale: float, depth: Dim) -> Tensor:
    """A `scale` of 0 stands for the inverse root of `depth`."""
    return y * (scale or 1 / sym.apply("sqrt", sym.cast(sym.as_index(depth), y.dtype)))


@onnx_op("LinearAttention", domain=DOMAIN)
@widened
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    """Several states may share a key's head, and several queries a state, or the reverse."""
    require(update_rule in RULES, f"the update rule {update_rule!r} is unknown")
    require(not state_window, "a window of states is not supported")
    fewer, more = sorted((q_num_heads, kv_num_heads))
    require(fewer > 0 and more % fewer == 0, "one number of heads must divide the other")
    q, v = _heads(query, q_num_heads, query), _heads(value, kv_num_heads, query)
    (batch, tokens, _, depth), width = q.shape, v.shape[3]
    require(depth > 0, "the query's heads are empty", query)
    key_heads = sym.as_dim(sym.maximum(sym.as_index(key.shape[-1] // depth), 1))
    require(sym.equal(kv_num_heads % key_heads, 0), "the key has the wrong length", key)
    k = _heads(key, key_heads, query)
    require_shape(k, "the key", batch, tokens, key_heads, depth)
    require_shape(past, "past_state", batch, kv_num_heads, depth, width)
    kept = rate = None
    if "gated" in update_rule:
        kept = operate("exp", _gate(decay, "decay", query, kv_num_heads, 1, depth))
    if "delta" in update_rule:
        rate = _gate(beta, "beta", query, kv_num_heads, 1)
    state, y, _ = recurrence(q, k, v, past, kept, rate, more)
    return scaled(view(y, [batch, tokens, more * width]), scale, depth), state
