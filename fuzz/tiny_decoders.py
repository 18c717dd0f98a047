"""Tiny subgraphs for the search operators. Their logits depend on all that they are fed."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import numpy_helper, parser

WIDTH, _POSITIONS = 4, 32
_CACHE = f"float[rows, 1, ?, {WIDTH}]"
_JOIN = "{present} = Concat<axis = -2>({past}, {new})"
_WRITE = """
    count{present} = Shape<start = -2, end = -1>({new})
    from{present} = Cast<to = 7>(past_sequence_length)
    to{present} = Add(from{present}, count{present})
    head{present} = Slice({past}, zero, from{present}, time)
    tail{present} = Slice({past}, to{present}, far, time)
    {present} = Concat<axis = -2>(head{present}, {new}, tail{present})
"""


class Decoders:
    """Graphs that share their weights. With `shared`, the caches have a fixed size.

    `head` names an outer value [WIDTH, words] that makes the logits, in place of their own.
    """

    def __init__(
        self, rng: np.random.Generator, words: int, *, shared: bool = False, head: str = "head"
    ) -> None:
        shapes = {
            "embeddings": (words, WIDTH),
            "head": (WIDTH, words),
            "places": (_POSITIONS, WIDTH),
        }
        self._constants = {n: rng.standard_normal(s, np.float32) for n, s in shapes.items()}
        axes = {"zero": 0, "one": 1, "time": -2, "last": -1, "far": 99}
        self._constants |= {name: np.array([value]) for name, value in axes.items()}
        self._logits = f"float[rows, ?, {words}] logits"
        self._score = f"sum = Add(words, context)  wave = Sin(sum)  logits = MatMul(wave, {head})"
        self._append = _WRITE if shared else _JOIN
        self._length = ", int32[1] past_sequence_length" * shared

    def _graph(self, inputs: str, outputs: str, body: str) -> onnx.GraphProto:
        graph = parser.parse_graph(f"part ({inputs}) => ({outputs}) {{ {body} }}")
        used = {name for node in graph.node for name in node.input}
        graph.initializer.extend(
            numpy_helper.from_array(x, name) for name, x in self._constants.items() if name in used
        )
        return graph

    def gpt(self) -> onnx.GraphProto:
        cache = f"float[2, rows, 1, ?, {WIDTH}]"
        return self._graph(
            "int32[rows, ?] input_ids, int32[rows, ?] position_ids, int32[rows, ?] attention_mask,"
            f"{cache} past_0 {self._length}",
            f"{self._logits}, {cache} present_0",
            f"""
            bare = Gather(embeddings, input_ids)  place = Gather(places, position_ids)
            words = Add(bare, place)  heads = Unsqueeze(words, one)  key = Unsqueeze(heads, zero)
            value = Cos(key)  new = Concat<axis = 0>(key, value)
            {self._append.format(present="present_0", past="past_0", new="new")}
            length = Shape<start = 1>(attention_mask)  filled = Slice(present_0, zero, length, time)
            both = ReduceSum<keepdims = 0>(filled, zero)  cached = Squeeze(both, one)
            mask = Cast<to = 1>(attention_mask)  weights = Unsqueeze(mask, one)
            context = MatMul(weights, cached)  {self._score}
            """,
        )

    def encoder(self, *, audio: bool = False, reads_prompt: bool = True) -> onnx.GraphProto:
        inputs = "int32[rows, ?] encoder_input_ids, int32[rows, ?] encoder_attention_mask"
        body = """
            bare = Gather(embeddings, encoder_input_ids)
            mask = Cast<to = 1>(encoder_attention_mask)
            weights = Unsqueeze(mask, last)  encoder_hidden_states = Mul(bare, weights)
        """
        if audio:
            inputs = f"float[rows, ?, {WIDTH}] encoder_input_ids"
            body = "encoder_hidden_states = Tanh(encoder_input_ids)"
        outputs = f"{_CACHE} present_key_cross_0, {_CACHE} present_value_cross_0"
        body += """
            present_key_cross_0 = Unsqueeze(encoder_hidden_states, one)
            present_value_cross_0 = Cos(present_key_cross_0)
        """
        if not reads_prompt:
            return self._graph(inputs, outputs, body)
        return self._graph(
            f"{inputs}, int32[rows, ?] decoder_input_ids",
            f"{self._logits}, float[rows, ?, {WIDTH}] encoder_hidden_states,"
            f"{_CACHE} present_key_self_0, {_CACHE} present_value_self_0, {outputs}",
            f"""{body}
            words = Gather(embeddings, decoder_input_ids)
            present_key_self_0 = Unsqueeze(words, one)
            present_value_self_0 = Neg(present_key_self_0)
            context = ReduceSum(encoder_hidden_states, one)  {self._score}
            """,
        )

    def decoder(self, *, audio: bool = False, tokens: str = "1") -> onnx.GraphProto:
        mask = "" if audio else "int32[rows, ?] encoder_attention_mask,"
        kinds = [f"{part}_{side}_0" for side in ("self", "cross") for part in ("key", "value")]
        appends = [
            self._append.format(present=f"present_{kind}", past=f"past_{kind}", new=new)
            for kind, new in zip(kinds, ("new", "negated"), strict=False)
        ]
        return self._graph(
            f"int32[rows, {tokens}] input_ids, {mask}"
            + ",".join(f"{_CACHE} past_{kind}" for kind in kinds)
            + self._length,
            f"{self._logits}, {_CACHE} present_key_self_0, {_CACHE} present_value_self_0",
            f"""
            words = Gather(embeddings, input_ids)  new = Unsqueeze(words, one)
            negated = Neg(new)  {" ".join(appends)}
            bent = Tanh(present_value_self_0)  crossed = Mul(past_key_cross_0, past_value_cross_0)
            all = Concat<axis = 2>(present_key_self_0, bent, crossed)
            context = ReduceSum<keepdims = 0>(all, time)  {self._score}
            """,
        )
