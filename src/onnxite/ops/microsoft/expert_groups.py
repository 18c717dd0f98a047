"""Tokens gathered by expert, so that one pass over an expert's weights serves several."""

from __future__ import annotations

from typing import NamedTuple

from onnxite import symbolic as sym
from onnxite.dtypes import int64
from onnxite.graph import Tensor, Writable, bind, compute, handwritten
from onnxite.loops import Builder
from onnxite.symbolic import Dim, Expr, as_index, ceil_div


class Groups(NamedTuple):
    """Groups are equally tall, so an expert's last one is filled up with the first token."""

    experts: Tensor  # of each group
    tokens: Tensor  # [group, row]
    places: Tensor  # the row, counted through all groups, of each of a token's choices


def group_by_expert(chosen: Tensor, experts: Dim, tallest: int) -> Groups:
    """`chosen` is [tokens, choices]. A group is as tall as an expert's even share of them."""
    height = sym.as_dim(sym.clamp(as_index(ceil_div(chosen.size, experts)), 1, tallest))
    most = chosen.size // height + experts

    def write(
        b: Builder, _: Expr, owners: Writable, tokens: Writable, places: Writable, rows: Writable
    ) -> None:
        with b.loop(experts) as e:
            rows[e] = 0
        with b.loop(chosen.shape[0]) as t, b.loop(chosen.shape[1]) as s:
            rows[as_index(chosen[t, s])] += 1
        # Each expert's count becomes its next free row. The number of groups follows them.
        count = b.variable(0, "groups")
        with b.loop(experts) as e:
            first = b.let(count)
            b.assign(count, first + ceil_div(b.let_index(rows[e]), height))
            rows[e] = first * height
            with b.loop(b.let(count), start=first) as group:
                owners[group] = e
                with b.loop(height) as row:
                    tokens[group * height + row] = 0
        rows[experts] = count
        with b.loop(chosen.shape[0]) as t, b.loop(chosen.shape[1]) as s:
            expert = b.let_index(chosen[t, s])
            place = b.let_index(rows[expert])
            places[t, s], tokens[place], rows[expert] = place, t, place + 1

    shapes = [most], [most * height], chosen.shape, [experts + 1]
    owners, tokens, places, rows = handwritten(write, [(int64, shape) for shape in shapes])
    count = bind(rows[experts], likely=sym.minimum(chosen.size, experts))
    return Groups(owners, compute([count, height], lambda g, r: tokens[g * height + r]), places)
