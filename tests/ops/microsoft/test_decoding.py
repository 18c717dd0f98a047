"""Attention over buffers, masked rows and multimodal positions, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import onnxite
from support import assert_agrees, assert_matches, random
from support.judges import run_onnxruntime
from support.nodes import check, model_and_feed, run

LOWEST = float(np.finfo(np.float32).min)


def ints(values):
    return np.array(values, np.int32)


def several(count, *shape):
    return [random(*shape, seed=seed) for seed in range(count)]


def check_with_scores(op, *operands, outputs=4, **attributes):
    op = f"com.microsoft:{op}"
    model, feed = model_and_feed(op, operands, num_heads=2, outputs=outputs, **attributes)
    model.graph.output[-1].type.tensor_type.elem_type = 1  # ONNX Runtime cannot infer it
    assert_agrees(model, feed)


DECODER = "DecoderMaskedMultiHeadAttention"
SHARED = {"past_present_share_buffer": 1, "output_qk": 1}


@pytest.mark.parametrize("past", [0, 3])
def test_a_decoder_writes_into_its_buffer(past):
    mask, bias = ints(random(4, past + 1) > 0), random(1, 2, 1, past + 1)
    operands = *several(3, 4, 1, 8), mask, bias, *several(2, 4, 2, 6, 4), ints([past])
    check_with_scores(DECODER, *operands, mask_filter_value=-2.0, scale=0.3, **SHARED)


@pytest.mark.parametrize("width", [ints([2]), None])
def test_a_decoder_follows_beams_only_through_its_past(width):
    beams = ints(random(2, 2, 6) > 0)
    beams[..., 3:] = -7
    operands = *several(3, 4, 1, 8), None, None, *several(2, 4, 2, 6, 4), ints([3]), width, beams
    check_with_scores(DECODER, *operands, random(24), symbolic=width is None, **SHARED)


def test_a_decoder_attends_to_an_encoder():
    operands = random(2, 1, 8), *several(2, 2, 2, 5, 4), ints(random(2, 5) > -1), *[None] * 6
    check_with_scores(DECODER, *operands, random(24), outputs=["y", "", "", "qk"], output_qk=1)


@pytest.mark.parametrize(
    ("past", "beam", "message"), [(6, 0, "the buffer is full"), (3, 2, "no such beam")]
)
def test_a_decoder_refuses_what_lies_outside_its_buffer(past, beam, message):
    beams = np.full((1, 2, 6), beam, np.int32)
    operands = *several(3, 2, 1, 8), None, None, *several(2, 2, 2, 6, 4), ints([past]), None, beams
    with pytest.raises(onnxite.OnnxiteError, match=message):
        run(f"com.microsoft:{DECODER}", *operands, num_heads=2, **SHARED)


@pytest.mark.parametrize("penalty", [LOWEST, -np.inf])
def test_causal_attention_with_rows_that_are_wholly_masked(penalty):
    mask, bias = ints([[0, 0, 0], [0, 1, 1]]), random(2, 1, 3, 3)
    bias[1, :, 1] = penalty
    attributes = {"unidirectional": 1, "mask_filter_value": penalty}
    check_with_scores("MultiHeadAttention", *several(3, 2, 3, 8), None, mask, bias, **attributes)
    operands = random(2, 3, 6), random(6, 24) / 3, random(24), mask
    check("com.microsoft:Attention", *operands, num_heads=2, **attributes)


def test_attention_takes_the_attributes_for_gpus_as_onnx_runtime_does():
    operands, op = (random(2, 3, 6), random(6, 24) / 3, random(24)), "com.microsoft:Attention"
    check(op, *operands, num_heads=2, past_present_share_buffer=1, outputs=2)
    codes = [(abs(x) * 30).astype(np.uint8) for x in operands[:2]]
    scales = [np.float32([0.03])] * 2
    check("com.microsoft:QAttention", *codes, operands[2], *scales, num_heads=2, do_rotary=1)


def test_attention_fills_a_shared_buffer():
    operands, op = (random(2, 3, 6), random(6, 24) / 3, random(24), None), "com.microsoft:Attention"
    buffer, options = random(2, 2, 2, 7, 4), {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    want, grown = run_onnxruntime(*model_and_feed(op, [*operands, buffer[..., :2, :]], **options))
    y, present = run(op, *operands, buffer, None, ints([2]), past_present_share_buffer=1, **options)
    assert_matches(y, want)
    assert_matches(present, np.concatenate([grown, buffer[..., 5:, :]], 3))


def test_attention_turns_its_queries_and_keys():
    x, weights, past = random(2, 3, 6), random(6, 24) / 3, random(2, 2, 2, 5, 4)
    angles = np.arange(8)[:, None] * 10_000.0 ** -np.array([0, 0.5])
    tables = [f(angles).astype(np.float32) for f in (np.cos, np.sin)]

    def judged(op, *operands, **options):
        return run_onnxruntime(
            *model_and_feed(f"com.microsoft:{op}", operands, num_heads=2, **options)
        )

    q, k, v = np.split(x @ weights, 3, -1)
    q, k = (
        judged("RotaryEmbedding", z, np.array([5]), *tables, rotary_embedding_dim=4)[0]
        for z in (q, k)
    )
    want = judged("MultiHeadAttention", q, k, v, None, None, None, *past, outputs=3)[0]
    got = run("com.microsoft:Attention", x, weights, None, None, past, num_heads=2, do_rotary=1)
    assert_matches(got, want)


def run_in_place(model, feed):
    """ONNX Runtime runs SparseAttention only if the past and the present are one buffer."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["in3_"])
    binding.bind_ortvalue_output("y2", values["in4_"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


SPARSE = "com.microsoft:SparseAttention"
BLOCKS = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 2, "outputs": 3}
ROWS = ints([[0, 1, 3, 5, 8], [0, 1, 1, 4, 7]])  # the second layout has an empty row
COLUMNS = ints([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 2, 0, 2, 3, 0, 0]])


def sparse_operands(queries, lengths):
    batch = len(lengths)
    new = random(batch, queries, 64, seed=2), *several(2, batch, queries, 32)
    return [*new, *several(2, batch, 2, 9, 16), ROWS, COLUMNS, ints(max(lengths)), ints(lengths)]


def test_sparse_attention_on_a_packed_prompt():
    q, k, v, *rest = sparse_operands(8, [8, 8])
    packed = np.concatenate([q, k, v], 2)
    check(SPARSE, packed, None, None, *rest, judge=run_in_place, scale=0.4, **BLOCKS)


@pytest.mark.parametrize(("queries", "lengths"), [(1, [7, 3]), (3, [5, 8]), (6, [6, 4])])
def test_sparse_attention_gives_each_entry_what_it_would_get_alone(queries, lengths):
    operands, tables = sparse_operands(queries, lengths), several(2, 9, 8)
    attributes = {"do_rotary": 1, **BLOCKS}
    results = run(SPARSE, *operands, *tables, symbolic=queries == 1, **attributes)
    for n, length in enumerate(lengths):
        new, past = [x[[n], :length] for x in operands[:3]], [x[[n]] for x in operands[3:5]]
        alone = *new, *past, ROWS, COLUMNS, ints(length), ints([length]), *tables
        wanted = run_in_place(*model_and_feed(SPARSE, alone, **attributes))
        for got, want in zip(results, wanted, strict=True):
            assert_matches(got[n, ..., :length, :], want[0, ..., :length, :])


@pytest.mark.parametrize(
    ("position", "wrong", "message"),
    [(5, ROWS + 2, "a row starts outside"), (7, ints(9), "layouts"), (8, ints([5]), "a length")],
)
def test_sparse_attention_refuses_wild_indices(position, wrong, message):
    operands = sparse_operands(1, [4])
    operands[position] = wrong
    with pytest.raises(onnxite.OnnxiteError, match=message):
        run(SPARSE, *operands, **BLOCKS)


@pytest.mark.parametrize(
    ("shape", "sections", "attributes"),
    [
        ((2, 3, 32), [2, 3, 3], {"num_heads": 2, "symbolic": True}),
        ((2, 2, 3, 16), [1, 2, 5], {"mrope_layout": 1, "interleaved": 1}),
        ((2, 3, 32), [3, 0, 1], {"num_heads": 2, "rotary_embedding_dim": 8, "scale": 0.5}),
    ],
)
def test_multimodal_rotary_embedding(shape, sections, attributes):
    positions = np.random.default_rng(0).integers(0, 6, (3, 2, 3))
    operands = random(*shape), positions, *several(2, 6, sum(sections))
    check("com.microsoft:MRotaryEmbedding", *operands, mrope_section=sections, **attributes)
