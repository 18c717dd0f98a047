"""How the subgraphs of GPT, T5 and Whisper are fed. A row is one beam of one item of the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxite import symbolic as sym
from onnxite.dtypes import as_dtype, int32
from onnxite.graph import Tensor, compute, require
from onnxite.ops.control.branching import contents
from onnxite.ops.control.subgraphs import Subgraph
from onnxite.ops.reductions.scans import cumsum
from onnxite.ops.support.axes import replaced
from onnxite.ops.support.operands import require_shape
from onnxite.symbolic import Dim, Expr, as_index

Results = list[Tensor]  # the logits, and then the caches of keys and values


@dataclass(frozen=True)
class Decoding:
    """A model that has read its prompt."""

    prompt: Tensor  # [rows, tokens]
    results: Results
    beams: Dim
    row_axis: int  # of the caches
    step: Callable[[Tensor, Dim, list[Tensor]], Results]  # from sequences, their length and caches


def _call(graph: Subgraph, inputs: Sequence[Tensor]) -> Results:
    results = graph.call(inputs)
    require(all(isinstance(x, Tensor) for x in results), "a subgraph's output has no fixed rank")
    return [contents(x, "a subgraph's output") for x in results]


def _for_each_beam(x: Tensor, beams: Dim) -> Tensor:
    require(x.rank > 0, "expected a batch axis", x)
    return compute([x.shape[0] * beams, *x.shape[1:]], lambda row, *at: x[[row // beams, *at]])


def _require_tokens(x: Tensor, name: str) -> None:
    require(x.rank == 2 and x.dtype is int32, f"{name} must be a matrix of int32", x)
    require(as_index(x.shape[1]) > 0, f"{name} holds no tokens", x)


def _last(sequences: Tensor, length: Dim, count: Dim = 1) -> Tensor:
    return compute([sequences.shape[0], count], lambda row, i: sequences[row, length - count + i])


def _counts_of_words(ids: Tensor, pad: int) -> Tensor:
    """How many tokens up to each are not padding."""
    return cumsum(compute(ids.shape, lambda *at: sym.cast(~sym.equal(ids[at], pad), int32)), 1)


def _buffer_inputs(count: int, filled: Dim, batch: Dim, beams: Dim, limit: Dim) -> list[Tensor]:
    """The last inputs of a decoder whose caches have a fixed size: how much of them is filled, the
    number of beams, and which beam holds each position. That is its own, as caches are reordered.
    """
    require(count in (0, 1, 3), "the decoder's inputs do not fit its outputs")
    return [
        compute([1], lambda _: sym.cast(as_index(filled), int32)),
        compute([1], lambda _: sym.cast(as_index(beams), int32)),
        compute([batch, beams, limit], lambda _, beam, __: sym.cast(beam, int32)),
    ][:count]


def gpt(
    ids: Tensor,
    mask: Tensor | None,
    first: Subgraph,
    decoder: Subgraph,
    beams: Dim,
    limit: Dim,
    pad: int,
) -> Decoding:
    _require_tokens(ids, "input_ids")
    require_shape(mask, "attention_mask", *ids.shape)
    (batch, given), layers = ids.shape, decoder.outputs - 1
    require(layers > 0 and first.outputs == decoder.outputs, "expected logits and then the caches")
    rows, counts = batch * beams, _counts_of_words(ids, pad)

    def run(graph: Subgraph, tokens: Tensor, places: Tensor, length: Dim, past: Results) -> Results:
        def visible(row: Expr, i: Expr) -> Expr:
            at = row // beams, sym.minimum(i, given - 1)
            shown = sym.cast(~sym.equal(ids[at], pad), int32) if mask is None else mask[at]
            return sym.select(i < given, shown, 1)

        extra, filled = len(graph.inputs) - 3 - layers, length - tokens.shape[1]
        rest = _buffer_inputs(extra, filled, batch, beams, limit)
        return _call(graph, [tokens, places, compute([rows, length], visible), *past, *rest])

    def step(sequences: Tensor, length: Dim, past: Results) -> Results:
        added = sym.cast(as_index(length - given - 1), int32)
        places = compute([rows, 1], lambda row, _: counts[row // beams, given - 1] + added)
        return run(decoder, _last(sequences, length), places, length, past)

    require(len(first.inputs) >= 3 + layers, "the decoder's inputs do not fit its outputs")
    declared = first.inputs[3]
    sizes = [size for size in declared.shape[2::2] if isinstance(size, int)]
    require(len(declared.shape) == 5 and len(sizes) == 2, "past_0 must declare its heads' sizes")
    room = limit if len(first.inputs) > 3 + layers else 0
    zero = sym.const(0, as_dtype(declared.element_type))
    empty = compute([2, rows, sizes[0], room, sizes[1]], lambda *_: zero)
    places = compute(ids.shape, lambda *at: sym.select(sym.equal(ids[at], pad), 0, counts[at] - 1))
    prompt = _for_each_beam(ids, beams)
    results = run(first, prompt, _for_each_beam(places, beams), given, [empty] * layers)
    return Decoding(prompt, results, beams, 1, step)


def _encoded(
    prompt: Tensor,
    encoded: Results,
    sources: dict[str, Tensor],
    decoder: Subgraph,
    beams: Dim,
    limit: Dim,
) -> Decoding:
    """`encoded` is the caches of cross-attention, perhaps after the prompt's logits, the hidden
    states and the caches of self-attention. The decoder takes by name any of `sources`.
    """
    count, (batch, given) = decoder.outputs - 1, prompt.shape
    require(count > 0 and len(encoded) in (count, 2 + 2 * count), "the subgraphs' outputs differ")
    has_read_prompt = len(encoded) > count
    if has_read_prompt:
        sources = sources | {"encoder_hidden_states": encoded[1]}
    for x in encoded:
        require(x.rank > 0 and sym.equal(x.shape[0], batch), "the batch sizes differ", x, prompt)
    require(all(x.rank == 4 for x in encoded[2 * has_read_prompt :]), "a cache must have rank 4")
    context = [_for_each_beam(sources[x.name], beams) for x in decoder.inputs if x.name in sources]
    crossed = [_for_each_beam(x, beams) for x in encoded[-count:]]
    extra = len(decoder.inputs) - 1 - len(context) - 2 * count
    require(extra >= 0, "the decoder's inputs do not fit its outputs")
    takes_one_token = [*decoder.inputs[0].shape[1:]] == [1]

    def step(sequences: Tensor, length: Dim, past: Results) -> Results:
        tokens = _last(sequences, length, 1 if takes_one_token else length)
        rest = _buffer_inputs(extra, length - 1, batch, beams, limit)
        return _call(decoder, [tokens, *context, *past, *crossed, *rest])

    def cache(x: Tensor, filled: Dim) -> Tensor:
        shape = replaced(x.shape, 2, limit if extra else filled)
        return compute(shape, lambda *at: sym.branch(at[2] < filled, x[at], 0))

    prompt = _for_each_beam(prompt, beams)
    if not has_read_prompt:
        return Decoding(prompt, step(prompt, given, [cache(x, 0) for x in crossed]), beams, 0, step)
    logits, _, *past = (_for_each_beam(x, beams) for x in encoded[: 2 + count])
    return Decoding(prompt, [logits, *[cache(x, x.shape[2]) for x in past]], beams, 0, step)


def _start_tokens(batch: Dim, start: int) -> Tensor:
    require(start >= 0, "decoder_start_token_id is needed")
    return compute([batch, 1], lambda *_: sym.const(start, int32))


def t5(
    ids: Tensor,
    mask: Tensor | None,
    encoder: Subgraph,
    decoder: Subgraph,
    beams: Dim,
    limit: Dim,
    pad: int,
    start: int,
) -> Decoding:
    _require_tokens(ids, "input_ids")
    require_shape(mask, "attention_mask", *ids.shape)
    if mask is None:  # only padding on the left is hidden
        counts = _counts_of_words(ids, pad)
        mask = compute(ids.shape, lambda *at: sym.minimum(counts[at], 1))
    prompt = _start_tokens(ids.shape[0], start)
    encoded = _call(encoder, [ids, mask, prompt][: max(len(encoder.inputs), 2)])
    sources = {"encoder_input_ids": ids, "encoder_attention_mask": mask}
    return _encoded(prompt, encoded, sources, decoder, beams, limit)


def whisper(
    features: Tensor,
    prompt: Tensor | None,
    encoder: Subgraph,
    decoder: Subgraph,
    beams: Dim,
    limit: Dim,
    start: int,
) -> Decoding:
    require(features.rank == 3, "the input features must have rank 3", features)
    if prompt is None:
        prompt = _start_tokens(features.shape[0], start)
    _require_tokens(prompt, "decoder_input_ids")
    require_shape(prompt, "decoder_input_ids", features.shape[0], prompt.shape[1])
    require(encoder.outputs == 2 * decoder.outputs, "the subgraphs' outputs differ")
    return _encoded(prompt, _call(encoder, [features, prompt]), {}, decoder, beams, limit)
