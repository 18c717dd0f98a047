"""The floating-point operators of `com.microsoft`, against ONNX Runtime."""

import numpy as np
import pytest

import onnxite
from support import assert_agrees, assert_matches, random, run_onnxruntime
from support.nodes import Fixed, check, model_and_feed


def ms(op, *operands, **options):
    check(f"com.microsoft:{op}", *operands, **options)


def ints(values):
    return np.array(values, np.int32)


def flags(*shape):
    return (random(*shape) > -0.5).astype(np.int32)


def test_gelu_family():
    x, bias = 3 * random(2, 3, 9), Fixed(random(9))
    ms("Gelu", x)
    ms("BiasGelu", x, bias)
    ms("FastGelu", x, bias)
    ms("QuickGelu", x)


@pytest.mark.parametrize(
    ("a", "b", "attributes"),
    [
        ((2, 5, 3), (4, 5), {"transA": 1, "transB": 1, "alpha": 0.3}),
        ((3, 2, 6, 5), (4, 2, 6, 5), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ((5,), (5, 4), {"transA": 1}),
    ],
)
def test_fused_matmul(a, b, attributes):
    ms("FusedMatMul", random(*a), random(*b), **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", {}),
        ("Celu", {"activation_alpha": 0.7}),
        ("Selu", {"activation_alpha": 0.4, "activation_gamma": 2.0}),
        ("ParametricSoftplus", {"activation_alpha": 0.4, "activation_beta": 2.0}),
    ],
)
def test_fused_gemm(activation, parameters):
    operands = random(3, 5), Fixed(random(9, 5)), random(9)
    ms("FusedGemm", *operands, transB=1, beta=0.5, activation=activation, **parameters)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Clip", [-1.0, 2.0]), ("LeakyRelu", [0.2]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv_adds_before_it_activates(activation, parameters):
    operands = random(1, 3, 5, 5), Fixed(random(8, 3, 3, 3)), Fixed(random(8)), random(1, 8, 3, 3)
    ms("FusedConv", *operands, activation=activation, activation_params=parameters)


def test_skip_layer_norms():
    x, gamma, beta, bias = random(2, 3, 9), *(Fixed(random(9, seed=k)) for k in range(3))
    ms("SkipLayerNormalization", x, random(3, 9), gamma, beta, bias, outputs=4)
    ms("SkipLayerNormalization", x, random(1, 3, 9), gamma, epsilon=0.1)
    ms("SkipSimplifiedLayerNormalization", x, 2 * x, gamma, bias, outputs=4)
    check("SimplifiedLayerNormalization", x, gamma, outputs=2, opset=14, symbolic=True)


def test_embed_layer_norm():
    ids, words, positions = ints([[1, 6, 0], [2, 2, 5]]), Fixed(random(7, 9)), Fixed(random(4, 9))
    norm, mask = (Fixed(random(9)), Fixed(random(9, seed=1))), ints([[1, 1, 0], [1, 0, 0]])
    everything = ids, ids % 2, words, positions, Fixed(random(2, 9)), *norm, mask, ints([[3, 0, 1]])
    ms("EmbedLayerNormalization", *everything, outputs=3)
    ms(
        "EmbedLayerNormalization",
        ids,
        None,
        words,
        positions,
        None,
        *norm,
        outputs=2,
        symbolic=True,
    )


@pytest.mark.parametrize(
    "mask",
    [None, ints([2, 5]), ints([4, 5, 1, 2]), flags(2, 5), flags(2, 5, 5)],
    ids=["none", "ends", "ends and starts", "keys", "pairs"],
)
def test_attention_masks(mask):
    operands = random(2, 5, 6), Fixed(0.4 * random(6, 28)), Fixed(random(28)), mask
    ms("Attention", *operands, num_heads=2, qkv_hidden_sizes=[8, 8, 12], mask_filter_value=-3.0)


def test_causal_attention_with_a_past():
    operands = random(2, 3, 6), Fixed(0.4 * random(6, 24)), Fixed(random(24)), flags(2, 7)
    past = random(2, 2, 2, 4, 4)
    ms("Attention", *operands, past, num_heads=2, unidirectional=1, scale=0.3, outputs=2)
    ms("Attention", *operands[:3], None, None, random(1, 2, 3, 3), num_heads=2)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_past(unidirectional):
    q, k, v = (random(2, 3, 8, seed=seed) for seed in range(3))
    past = random(2, 2, 4, 4), random(2, 2, 4, 4, seed=1)
    operands = q, k, v, random(24), ints([7, 6]), random(2, 1, 3, 7), *past
    ms(
        "MultiHeadAttention",
        *operands,
        num_heads=2,
        unidirectional=unidirectional,
        outputs=3,
        symbolic=True,
    )


def test_cross_attention():
    q = random(2, 3, 8)
    ms("MultiHeadAttention", q, random(2, 5, 8), random(2, 5, 6), None, flags(2, 5), num_heads=2)
    ms("MultiHeadAttention", q, random(2, 5, 8), random(2, 5, 6), num_heads=2, unidirectional=1)
    cached = random(2, 2, 5, 4), random(2, 2, 5, 4, seed=1)
    ms("MultiHeadAttention", q, *cached, random(24), num_heads=2)


def test_multi_head_attention_gives_its_scores():
    operands = *(random(2, 3, 8, seed=seed) for seed in range(3)), None, None, random(2, 2, 3, 3)
    model, feed = model_and_feed(
        "com.microsoft:MultiHeadAttention", operands, num_heads=2, outputs=4
    )
    model.graph.output[3].type.tensor_type.elem_type = 1  # ONNX Runtime cannot infer it
    assert_agrees(model, feed)


def test_packed_multi_head_attention_equals_the_unpacked():
    packed, op = random(2, 3, 2, 3, 4), "com.microsoft:MultiHeadAttention"
    apart = [packed[:, :, :, i].reshape(2, 3, 8) for i in range(3)]
    (want,) = run_onnxruntime(*model_and_feed(op, apart, num_heads=2))
    for operands in ([packed], [apart[0], packed[:, :, :, 1:]]):
        model, feed = model_and_feed(op, operands, num_heads=2)
        assert_matches(onnxite.compile(model)(**feed), want)


def test_multi_head_attention_follows_beams_through_a_buffer():
    new, op = [random(2, 1, 8, seed=seed) for seed in range(3)], "com.microsoft:MultiHeadAttention"
    buffers, beams = [random(2, 2, 5, 4, seed=k) for k in range(2)], ints([[[1, 0, 1, 0, 0]] * 2])
    pasts = [np.stack([x[[1, 0, 1], :, [0, 1, 2]].swapaxes(0, 1)] * 2) for x in buffers]
    plain = model_and_feed(op, [*new, None, None, None, *pasts], num_heads=2, outputs=3)
    want, keys, _ = run_onnxruntime(*plain)
    operands = [*new, None, None, None, *buffers, ints([3]), beams]
    model, feed = model_and_feed(op, operands, num_heads=2, outputs=3)
    got, present, _ = onnxite.compile(model)(**feed)
    buffers[0][:, :, 3] = keys[:, :, 3]
    assert_matches(got, want)
    assert_matches(present, buffers[0])


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 16), [2], {}),
        ((2, 2, 3, 8), [[0, 5, 1], [2, 2, 4]], {"interleaved": 1, "scale": 2.0}),
        ((2, 3, 24), [[0, 5, 1], [2, 2, 4]], {"num_heads": 2, "rotary_embedding_dim": 8}),
        ((2, 3, 16), [1], {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(shape, positions, attributes):
    tables = Fixed(random(6, 4)), Fixed(random(6, 4, seed=1))
    ms("RotaryEmbedding", random(*shape), np.array(positions), *tables, **attributes, symbolic=True)


def grouped(queries, totals, capacity):
    """GroupQueryAttention's first seven operands."""
    batch = len(totals)
    new = [random(batch, queries, n, seed=seed) for seed, n in enumerate((64, 32, 32))]
    past = [random(batch, 2, capacity, 16, seed=seed) for seed in range(2)]
    return [*new, *past, ints(totals) - 1, ints(max(totals))]


def gqa(*operands, outputs=3, **options):
    ms("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=outputs, **options)


TABLES = Fixed(random(12, 8)), Fixed(random(12, 8, seed=1))


@pytest.mark.parametrize(
    ("queries", "totals", "capacity"),
    [(4, [4, 4], 0), (4, [4, 2], 0), (1, [6, 3], 5), (1, [6, 3], 9), (3, [7], 4)],
    ids=["prompt", "padded prompt", "growing cache", "roomy cache", "second prompt"],
)
def test_group_query_attention_steps(queries, totals, capacity):
    gqa(*grouped(queries, totals, capacity), *TABLES, do_rotary=1, symbolic=capacity == 5)


@pytest.mark.parametrize(
    "attributes",
    [
        {"local_window_size": 2, "softcap": 1.5, "scale": 0.4},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"qk_output": 1, "outputs": 4},
        {"qk_output": 2, "outputs": 4},
    ],
    ids=str,
)
def test_group_query_attention_attributes(attributes):
    gqa(*grouped(3, [7], 4), **attributes)


def test_group_query_attention_packed_with_positions_bias_and_sinks():
    q, k, v, *rest = grouped(3, [7], 4)
    extras = np.array([[9, 2, 5]]), random(1, 4, 3, 7), random(4)
    packed = np.concatenate([q, k, v], 2)
    gqa(packed, None, None, *rest, *TABLES, *extras, do_rotary=1, rotary_interleaved=1)


def test_a_first_prompt_counts_on_from_its_first_position():
    gqa(*grouped(3, [3, 3], 0), *TABLES, np.array([[2, 7, 1], [5, 5, 0]]), do_rotary=1)


@pytest.mark.parametrize(("queries", "totals"), [(1, [6, 3]), (3, [7])])
def test_group_query_attention_with_more_positions_than_tokens(queries, totals):
    positions = np.array([[9, 2, 5, 0], [4, 7, 1, 3]])[: len(totals)]
    gqa(*grouped(queries, totals, 7), *TABLES, positions, do_rotary=1)


@pytest.mark.parametrize("window", [0, 2])
@pytest.mark.parametrize("attributes", [{}, {"qk_output": 2, "outputs": 4}], ids=str)
def test_group_query_attention_with_an_empty_window(window, attributes):
    gqa(*grouped(4, [4, 1], 0), local_window_size=window, **attributes)


@pytest.mark.parametrize("attributes", [{}, {"qk_output": 1, "outputs": 4}], ids=str)
def test_group_query_attention_with_rows_that_the_bias_hides(attributes):
    bias = random(1, 1, 3, 7)
    bias[:, :, 0], bias[:, :, 1] = -np.inf, np.finfo(np.float32).min
    gqa(*grouped(3, [7], 4), None, None, None, bias, **attributes)


def test_group_query_attention_without_a_past():
    operands = grouped(3, [3], 0)
    gqa(*operands[:3], None, None, *operands[5:])


def test_group_query_attention_over_a_cache_that_gets_no_new_keys():
    q, k, v, *rest = grouped(2, [5], 5)
    gqa(q, k[:, :0], v[:, :0], *rest, *TABLES, do_rotary=1)


def assert_specified_rows_agree(operands, outputs, cached, **attributes):
    """Only the first `outputs[n]` rows of the result and `cached[n]` of the caches are defined."""
    op = "com.microsoft:GroupQueryAttention"
    model, feed = model_and_feed(op, operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes)
    pairs = zip(onnxite.compile(model)(**feed), run_onnxruntime(model, feed), strict=True)
    for (got, want), rows in zip(pairs, (outputs, cached, cached), strict=True):
        assert got.shape == want.shape
        for n, count in enumerate(rows):
            assert_matches(got[n, ..., :count, :], want[n, ..., :count, :])


@pytest.mark.parametrize("positions", [None, np.arange(12)[::-1].reshape(3, 4).copy()])
def test_group_query_attention_on_padded_chunks(positions):
    operands = [*grouped(3, [6, 2, 4], 9), *TABLES, positions, *[None] * 6, ints([2, 2, 0])]
    assert_specified_rows_agree(operands, [2, 2, 0], [6, 2, 4], do_rotary=1)


@pytest.mark.parametrize(("queries", "total", "kept"), [(1, 6, 3), (4, 11, 5), (7, 7, 4)])
def test_group_query_attention_evicts_from_a_sliding_cache(queries, total, kept):
    operands = [*grouped(queries, [total], 5), *TABLES, None, random(1, 1, queries, total)]
    attributes = {"sliding_window_cache": 1, "local_window_size": 3, "do_rotary": 1}
    assert_specified_rows_agree(operands, [queries], [kept], **attributes)


@pytest.mark.parametrize(("bits", "kind"), [(8, "PER_TENSOR"), (4, "PER_CHANNEL")])
@pytest.mark.parametrize("past", [0, 4])
def test_group_query_attention_with_a_quantized_cache(bits, kind, past):
    operands = grouped(2, [past + 2], past)
    stored = np.random.default_rng(0).integers(0, 256, (2, 1, 2, past, 2 * bits))
    operands[3:5] = stored.astype(np.int8 if bits == 8 else np.uint8)
    scale = np.float32([0.02]) if bits == 8 else 0.2 + random(1, 2, 1, 16) ** 2 / 9
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    gqa(*operands, *[None] * 5, scale, scale, **attributes)


def test_group_query_attention_normalizes_each_head():
    operands, weights = grouped(3, [7], 4), (random(16), random(16, seed=1))
    op, heads = "com.microsoft:GroupQueryAttention", {"num_heads": 4, "kv_num_heads": 2}
    model, feed = model_and_feed(op, [*operands, *[None] * 7, *weights], **heads)
    for i, weight in enumerate(weights):
        x = operands[i].reshape(1, 3, -1, 16)
        x = x / np.sqrt((x * x).mean(3, keepdims=True) + 1e-6) * weight
        operands[i] = x.reshape(1, 3, -1)
    want = run_onnxruntime(*model_and_feed(op, operands, outputs=3, **heads))[0]
    assert_matches(onnxite.compile(model)(**feed), want)


def test_group_query_attention_refuses_lengths_beyond_its_cache():
    op = "com.microsoft:GroupQueryAttention"
    model, feed = model_and_feed(op, grouped(1, [9], 4), num_heads=4, kv_num_heads=2)
    with pytest.raises(onnxite.OnnxiteError, match="seqlens_k does not fit"):
        onnxite.compile(model)(**feed)


def test_namesakes_of_standard_operators():
    x = random(2, 3, 4, 5)
    ms("ExpandDims", x, Fixed(ints(-2)))
    ms("GatherND", x, ints([[1, 2], [0, 1]]))
    ms("GridSample", x, random(2, 3, 3, 2), padding_mode="border")
    ms("Pad", x, Fixed(np.int64([0, 0, 1, 2, 0, 1, 0, 3])), np.float32([7]))
    ms("Trilu", x, np.array(-1, np.int64), upper=0)
    ms("Range", ints(3), ints(9))
    ms("Range", ints(9), ints(3), ints(-4))
    ms("Unique", np.float32([2, 1, 1, 3, 4, 3]), outputs=3)


def test_max_pool_with_channels_last():
    x = (random(2, 7, 6, 9) * 40).astype(np.int8)
    ms("NhwcMaxPool", x, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 2], ceil_mode=1)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    ms("CDist", random(5, 33), Fixed(random(9, 33, seed=1)), metric=metric, symbolic=True)


@pytest.mark.parametrize("n", [1, 2, 9])
def test_inverse_swaps_rows(n):
    diagonal = np.eye(n, dtype=np.float32)
    ms("Inverse", random(2, 3, n, n) * (1 - diagonal) + 5 * diagonal[::-1], symbolic=True)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.float32, np.float64, object])
@pytest.mark.parametrize("attributes", [{}, {"seed": 42, "positive": 0}])
def test_murmur_hash(dtype, attributes):
    texts = np.array(["", "a", "été", "four", "sevente", "eight ch"], object)
    x = texts if dtype is object else abs(random(3, 11) * 1e8).astype(dtype)
    ms("MurmurHash3", x, rtol=0, atol=0, **attributes)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [[3, 9], [1, 2]])
def test_crop_and_resize(mode, size):
    boxes = np.float32([[0, 0, 1, 1], [0.9, 0.13, 0.2, 0.71], [-0.3, 0.4, 0.55, 1.3]])
    operands = random(2, 3, 7, 10), boxes, ints([1, 0, 1]), ints(size)
    ms("CropAndResize", *operands, mode=mode, extrapolation_value=-5.0)


def test_a_box_in_no_image_is_refused():
    operands = random(2, 3, 7, 10), random(1, 4), ints([2]), ints([2, 2])
    model, feed = model_and_feed("com.microsoft:CropAndResize", operands)
    with pytest.raises(onnxite.OnnxiteError, match="out of range"):
        onnxite.compile(model).run(feed)


@pytest.mark.parametrize(
    ("x", "past", "attributes"),
    [
        ((2, 6, 9), None, {}),
        ((2, 6, 1), (2, 6, 3), {"activation": "silu"}),
        ((2, 6, 5), (2, 6, 6), {"dilation": 2}),
        ((2, 5, 2, 3), (2, 3, 2, 3), {"channels_last": 1}),
    ],
)
def test_causal_conv_with_state(x, past, attributes):
    operands = random(*x), Fixed(random(6, 1, 4)), Fixed(random(6)), past and random(*past, seed=1)
    ms("CausalConvWithState", *operands, outputs=2, symbolic=True, **attributes)


@pytest.mark.parametrize(
    ("rule", "heads", "decays", "rates"),
    [
        ("linear", (2, 2, 2), 0, 0),
        ("gated", (4, 2, 2), 2 * 8, 0),
        ("delta", (2, 2, 2), 0, 1),
        ("gated_delta", (2, 2, 4), 4, 4),
    ],
)
@pytest.mark.parametrize("has_past", [False, True])
def test_linear_attention(rule, heads, decays, rates, has_past):
    q, k, v = (random(2, 5, heads[i] * size, seed=i) / 3 for i, size in enumerate((8, 8, 9)))
    past = random(2, heads[2], 8, 9) if has_past else None
    decay = -abs(random(2, 5, decays)) if decays else None
    beta = abs(random(2, 5, rates)) / 3 if rates else None
    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    attributes["symbolic"] = has_past and rule in ("linear", "gated")
    ms("LinearAttention", q, k, v, past, decay, beta, outputs=2, **attributes)
