"""The cases, by family."""

import numpy as np

from benchmarks.cliffs.case import Case

CASES: list[Case] = []


def case(name: str, nodes: str, **operands: object) -> None:
    CASES.append(Case(name, nodes, operands))


def _floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


MAP, TOKENS = "f32[n=1, 64, h=112, w=112]", "f32[n=2, s=384, 768]"
MATRIX, LOGITS = "f32[a=1500, b=1000]", "f32[n=8, 50257]"

# Elementwise
for op in ("Sigmoid", "Gelu", "Erf", "Softplus", "Sin", "Round"):
    case(op.lower(), f"y = {op}(x)", x=TOKENS + " * 4")
case("exp-underflowing", "y = Exp(x)", x=TOKENS + " * 110")
case("pow", "a = Abs(x) y = Pow(a, p)", x=TOKENS, p=_floats(1.7))
case("add-channels", "y = Add(x, b)", x=MAP, b="const f32[64, 1, 1]")
case("add-two-maps", "y = Add(x, z)", x=MAP, z="f32[m=1, 64, i=112, j=112]")
case("add-outer", "y = Add(p, q)", p="f32[a=1500, 1]", q="f32[1, b=1000]")
case("scale-pixels", "y = Mul(x, k)", x="f32[n=1, h=720, w=1280, 3]", k="const f32[3]")
case("where", "y = Where(c, x, z)", c="bool[n=2, s=384, 1]", x=TOKENS, z=TOKENS)
case("cast-half", "y = Cast<to = 10>(x)", x=TOKENS)
case("div-int64", "y = Div(x, k)", x="i64[n=500000] < 1000000", k=[7])
case(
    "photo-to-planes",
    "f = Cast<to = 1>(x) y = Transpose<perm = [0, 3, 1, 2]>(f)",
    x="u8[n=1, h=720, w=1280, 3] < 256",
)

# Movement
case("transpose-matrix", "y = Transpose(x)", x=MATRIX)
case("transpose-to-nhwc", "y = Transpose<perm = [0, 2, 3, 1]>(x)", x=MAP)
case("transpose-heads", "y = Transpose<perm = [0, 2, 1, 3]>(x)", x="f32[n=2, s=384, 12, 64]")
case("transpose-bytes", "y = Transpose(x)", x="u8[a=2000, b=2000] < 256")
case("depth-to-space", 'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', x=MAP)
case("space-to-depth", "y = SpaceToDepth<blocksize = 2>(x)", x=MAP)
case("concat-channels", "y = Concat<axis = 1>(x, z)", x=MAP, z=MAP)
case("concat-columns", "y = Concat<axis = 1>(x, z)", x="f32[n=100000, 4]", z="f32[n=100000, 1]")
case(
    "slice-strided", "y = Slice(x, i, j, a, k)", x=MAP, i=[0, 1], j=[2**31] * 2, a=[2, 3], k=[2, 2]
)
case("flip", "y = Slice(x, i, j, a, i)", x=MAP, i=[-1], j=[-(2**31)], a=[3])
case("tile", "y = Tile(x, r)", x="f32[a=300, b=250]", r=[4, 4])
case("expand", "s = Shape(z) y = Expand(x, s)", x="f32[n=2, 1, 768]", z=TOKENS)
for mode in ("constant", "reflect", "edge"):
    case(f"pad-{mode}", f'y = Pad<mode = "{mode}">(x, p)', x=MAP, p=[0, 0, 3, 3] * 2)
case("embedding", "y = Gather(t, i)", t="const f32[30000, 384]", i="i64[n=4, s=512] < 30000")
case("gather-columns", "y = Gather<axis = 1>(x, i)", x=MATRIX, i="i64[k=500] < 1000")
case(
    "gather-elements", "y = GatherElements<axis = 1>(x, i)", x=MATRIX, i="i64[a=1500, k=500] < 1000"
)
case("gather-nd", "y = GatherND(x, i)", x="f32[a=300, b=200, 32]", i="i64[k=20000, 2] < 200")
case(
    "scatter-rows",
    "y = ScatterND(x, i, u)",
    x=MATRIX,
    i=np.arange(0, 1500, 5)[:, None],
    u="f32[300, b=1000]",
)
case(
    "scatter-add-rows",
    'y = ScatterND<reduction = "add">(x, i, u)',
    x="f32[n=5000, 64]",
    i="i64[e=20000, 1] < 5000",
    u="f32[e=20000, 64]",
)
case(
    "scatter-add-edges",
    's = Shape(u) e = Expand(i, s) y = ScatterElements<reduction = "add">(x, e, u)',
    x="f32[n=5000, 64]",
    i="i64[e=20000, 1] < 5000",
    u="f32[e=20000, 64]",
)
case("nonzero", "y = NonZero(x)", x="bool[a=1000, b=1000]")
case("compress", "y = Compress<axis = 0>(x, k)", x="f32[n=25000, 84]", k="bool[n=25000]")
case("one-hot", "y = OneHot(i, d, v)", i="i64[n=2000] < 1000", d=1000, v=_floats(0, 1))
case("trilu", "y = Trilu(x)", x=MATRIX)
case(
    "loop-sets-cells",
    """y = Loop(trips, "", x) <body = b (int64 i, bool go, float[] s) => (bool on, float[] next) {
        on = Identity(go) at = Gather(places, i) v = Gather(values, i) next = ScatterND(s, at, v)
    }>""",
    x="f32[a=256, b=256]",
    trips=500,
    places="i64[500, 1, 2] < 256",
    values="f32[500, 1]",
)

# Reductions
for op, axes in ("Sum", [0]), ("Sum", [1]), ("Sum", [0, 1]), ("Max", [1]), ("LogSumExp", [1]):
    case(f"{op.lower()}-axes-{''.join(map(str, axes))}", f"y = Reduce{op}(x, a)", x=MATRIX, a=axes)
case("mean-channels", "y = ReduceMean(x, a)", x=MAP, a=[1])
case("norm-of-points", "y = ReduceL2(x, a)", x="f32[n=300000, 3]", a=[1])
case("argmax-vocabulary", "y = ArgMax<axis = 1>(x)", x=LOGITS)
case("argmax-classes", "y = ArgMax<axis = 1>(x)", x="f32[n=1, 21, h=256, w=256]")
case("argmax-short-rows", "y = ArgMax<axis = 1>(x)", x="f32[n=50000, 10]")
case("softmax-vocabulary", "y = Softmax(x)", x=LOGITS + " * 10")
case("softmax-sharp", "y = Softmax(x)", x=MATRIX + " * 70")
case("softmax-classes", "y = Softmax<axis = 1>(x)", x="f32[n=1, 21, h=256, w=256]")
case("softmax-short-rows", "y = Softmax(x)", x="f32[n=100000, 5]")
case("layer-norm", "y = LayerNormalization(x, g, g)", x=TOKENS, g="const f32[768]")
case("instance-norm", "y = InstanceNormalization(x, g, g)", x=MAP, g="const f32[64]")
case("batch-norm", "v = Abs(g) y = BatchNormalization(x, g, g, g, v)", x=MAP, g="const f32[64]")
GROUP_NORM = """ r = Reshape(a, groups) z = InstanceNormalization(r, g, g) s = Shape(a)
    m = Reshape(z, s) b = Mul(m, k) """
GROUP_WEIGHTS = {"groups": [0, 16, -1], "g": "const f32[16]", "k": "const f32[64, 1, 1]"}
case(
    "group-norm-exported",
    "a = Identity(x)" + GROUP_NORM + "y = Identity(b)",
    x=MAP,
    **GROUP_WEIGHTS,
)
case(
    "group-norm-between-convs",
    "a = Conv(x, w)" + GROUP_NORM + "t = Sigmoid(b) u = Mul(b, t) y = Conv(u, w)",
    x=MAP,
    w="const f32[64, 64, 1, 1]",
    **GROUP_WEIGHTS,
)
case("lrn", "y = LRN<size = 5>(x)", x="f32[n=1, 64, h=56, w=56]")
for axis in (0, 1):
    case(f"cumsum-axis-{axis}", "y = CumSum(x, a)", x=MATRIX, a=axis)
case("cumsum-signal", "y = CumSum(x, a)", x="i64[n=1000000] < 3", a=0)
case("topk-vocabulary", "y, i = TopK(x, k)", x=LOGITS, k=[50])
case("topk-boxes", "y, i = TopK(x, k)", x="f32[n=1, b=200000]", k=[1000])
case("topk-experts", "y, i = TopK(x, k)", x="f32[n=4096, 64]", k=[4])
case("topk-channels", "y, i = TopK<axis = 1>(x, k)", x="f32[n=1, 80, h=64, w=64]", k=[4])
case("sort", "y, i = TopK(x, k)", x="f32[n=16, 4096]", k=[4096])
case("unique", "y = Unique(x)", x="i64[n=100000] < 5000")

# Products
for name, a, b in (
    ("tall", "f32[m=512, 1024]", "f32[1024, 1024]"),
    ("open", "f32[m=512, k=512]", "f32[k=512, n=512]"),
    ("one-row", "f32[m=1, 2048]", "f32[2048, 2048]"),
    ("one-column", "f32[m=2048, 2048]", "f32[2048, 1]"),
    ("deep", "f32[m=16, k=100000]", "f32[k=100000, 16]"),
    ("small-batches", "f32[n=20000, 4, 4]", "f32[n=20000, 4, 4]"),
    ("weights", "f32[m=512, 1024]", "const f32[1024, 1024]"),
    ("weights-on-left", "const f32[512, 1024]", "f32[1024, n=512]"),
    ("few-columns", "f32[m=20000, 256]", "const f32[256, 3]"),
    ("double", "f64[m=512, 512]", "const f64[512, 512]"),
    ("int32", "i32[m=256, 256] < 100", "i32[256, 256] < 100"),
):
    case(f"matmul-{name}", "y = MatMul(a, b)", a=a, b=b)
for rows in (4, 256):
    case(
        f"gemm-{rows}-queries",
        "y = Gemm<transB = 1>(a, b)",
        a=f"f32[m={rows}, 768]",
        b="f32[n=2048, 768]",
    )
case("gemm-deep", "y = Gemm<transA = 1>(a, a)", a="f32[m=200000, 16]")
case("matmul-deep-8-rows", "y = MatMul(a, b)", a="f32[8, k=100000]", b="f32[k=100000, 32]")
case("gemm-turned-left", "y = Gemm<transA = 1>(a, a)", a="f32[m=4096, 256]")
case(
    "einsum-three",
    'y = Einsum<equation = "ij,jk,kl->il">(a, b, c)',
    a="f32[i=1000, j=1000]",
    b="f32[j=1000, k=1000]",
    c="f32[k=1000, l=2]",
)
HEADS = "f32[n=1, s=384, 12, 64]"
case("einsum-scores", 'y = Einsum<equation = "bqhd,bkhd->bhqk">(q, k)', q=HEADS, k=HEADS)
case(
    "relative-gather",
    """p = MatMul(q, r) s = Shape<end = 2>(p) t = Shape(i) u = Concat<axis = 0>(s, t)
    e = Expand(i, u) y = GatherElements<axis = 3>(p, e)""",
    q="f32[n=1, 12, s=256, 64]",
    r="f32[1, 12, 64, 512]",
    i="i64[s=256, s=256] < 512",
)
case(
    "relative-shift",
    """p = MatMul(q, r) z = Pad(p, pads) s = Shape(z) t = Gather(s, swap) u = Reshape(z, t)
    v = Slice(u, one, end, two) w = Shape(p) y = Reshape(v, w)""",
    q="f32[n=1, 8, s=256, 64]",
    r="f32[1, 8, 64, r=511]",
    pads=[0, 0, 0, 1, 0, 0, 0, 0],
    swap=[0, 1, 3, 2],
    one=[1],
    end=[2**31],
    two=[2],
)
for name, length, scale, attributes in (
    ("short", 256, 1, ""),
    ("sharp", 512, 9, ""),
    ("long", 4096, 1, ""),
    ("causal", 4096, 1, "<is_causal = 1>"),
):
    heads = f"f32[n=1, 2, s={length}, 64] * {scale}"
    case(f"attention-{name}", f"y = Attention{attributes}(q, k, v)", q=heads, k=heads, v=heads)
    if name == "long":
        spelled = (
            "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
        )
        case("attention-spelled-out", spelled, q=heads, k=heads, v=heads)
for op, gates in ("LSTM", 4), ("GRU", 3):
    for batch in (1, 16):
        weights = f"const f32[1, {gates * 256}, 256] * 0.06"
        case(
            f"{op.lower()}-batch-{batch}",
            f"y = {op}<hidden_size = 256>(x, w, r)",
            x=f"f32[s=100, n={batch}, 256]",
            w=weights,
            r=weights,
        )

# Vision
for name, channels, side, weights, attributes in (
    ("3x3", 64, 56, "64, 64, 3, 3", "pads = [1, 1, 1, 1]"),
    ("1x1", 256, 56, "64, 256, 1, 1", "group = 1"),
    ("stem", 3, 224, "64, 3, 7, 7", "pads = [3, 3, 3, 3], strides = [2, 2]"),
    ("to-colours", 32, 128, "3, 32, 9, 9", "pads = [4, 4, 4, 4]"),
    ("dilated", 128, 32, "128, 128, 3, 3", "pads = [6, 6, 6, 6], dilations = [6, 6]"),
    ("depthwise-3x3", 96, 112, "96, 1, 3, 3", "pads = [1, 1, 1, 1], group = 96"),
    ("depthwise-7x7", 96, 56, "96, 1, 7, 7", "pads = [3, 3, 3, 3], group = 96"),
    ("depthwise-31x31", 64, 56, "64, 1, 31, 31", "pads = [15, 15, 15, 15], group = 64"),
    ("groups-of-4", 128, 56, "128, 4, 3, 3", "pads = [1, 1, 1, 1], group = 32"),
    ("groups-of-8", 128, 56, "128, 8, 3, 3", "pads = [1, 1, 1, 1], group = 16"),
    ("blur", 1, 720, "1, 1, 5, 5", "pads = [2, 2, 2, 2]"),
):
    image = f"f32[n=1, {channels}, h={side}, w={side}]"
    case(f"conv-{name}", f"y = Conv<{attributes}>(x, k)", x=image, k=f"const f32[{weights}]")
case(
    "conv-sound",
    "y = Conv<pads = [9, 9], dilations = [3]>(x, k)",
    x="f32[n=1, 64, t=8000]",
    k="const f32[64, 64, 7]",
)
case(
    "conv-volume",
    "y = Conv<pads = [1, 1, 1, 1, 1, 1]>(x, k)",
    x="f32[n=1, 16, d=24, h=24, w=24]",
    k="const f32[32, 16, 3, 3, 3]",
)
case(
    "conv-transposed",
    "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, k)",
    x="f32[n=1, 64, h=48, w=48]",
    k="const f32[64, 32, 4, 4]",
)
case(
    "unet-block",
    """a = Conv<pads = [1, 1, 1, 1]>(x, k) b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1]>(c, k) s = Shape(b) u = Resize<mode = "linear">(d, "", "", s)
    j = Concat<axis = 1>(b, u) y = Conv<pads = [1, 1, 1, 1]>(j, m)""",
    x="f32[n=1, 32, h=96, w=96]",
    k="const f32[32, 32, 3, 3]",
    m="const f32[32, 64, 3, 3]",
)
for size in (4, 8):
    case(
        f"bottleneck-groups-of-{size}",
        f"""a = Conv(x, k) b = Conv<pads = [1, 1, 1, 1], group = {152 // size}>(a, m)
        c = Relu(b) y = Conv(c, k)""",
        x="f32[n=1, 152, h=28, w=28]",
        k="const f32[152, 152, 1, 1]",
        m=f"const f32[152, {size}, 3, 3]",
    )
for op in ("MaxPool", "AveragePool"):
    for name, side, stride, image in (
        ("2x2", 2, 2, MAP),
        ("3x3", 3, 2, MAP),
        ("13x13", 13, 1, "f32[n=1, 256, h=20, w=20]"),
        ("31x31", 31, 1, "f32[n=1, 1, h=352, w=352]"),
    ):
        window = (
            f"kernel_shape = {[side] * 2}, strides = {[stride] * 2}, pads = {[(side - 1) // 2] * 4}"
        )
        case(f"{op.lower()}-{name}", f"y = {op}<{window}>(x)", x=image)
case(
    "averagepool-overhanging",
    "y = AveragePool<kernel_shape = [640, 640], strides = [640, 640], ceil_mode = 1>(x)",
    x="f32[n=8, 1280, h=7, w=7]",
)
case("global-average", "y = GlobalAveragePool(x)", x="f32[n=8, 2048, h=7, w=7]")
for mode in ("nearest", "linear", "cubic"):
    case(
        f"resize-{mode}",
        f'y = Resize<mode = "{mode}">(x, "", s)',
        x="f32[n=1, 64, h=56, w=56]",
        s=_floats(1, 1, 2, 2),
    )
case(
    "resize-photo",
    'y = Resize<mode = "linear">(x, "", "", s)',
    x="f32[1, 3, h=720, w=1280]",
    s=[1, 3, 640, 640],
)
case(
    "resize-to-match",
    's = Shape(z) y = Resize<mode = "linear">(x, "", "", s)',
    x="f32[n=1, 21, h=64, w=64]",
    z="bool[n=1, 21, i=256, j=256]",
)
case(
    "grid-sample",
    "y = GridSample(x, g)",
    x="f32[n=1, 32, h=96, w=128]",
    g="f32[n=1, h=96, w=128, 2]",
)
case(
    "roi-align",
    """a = Abs(p) b = Add(a, side) r = Concat<axis = 1>(a, b)
    y = RoiAlign<output_height = 7, output_width = 7, sampling_ratio = 2>(x, r, i)""",
    x="f32[n=1, 256, h=50, w=68]",
    p="f32[r=100, 2] * 30",
    side=_floats(18),
    i="i64[r=100] < 1",
)
case(
    "suppression",
    "y = NonMaxSuppression(b, s, k, t, t)",
    b="f32[n=1, b=5000, 4]",
    s="f32[n=1, 4, b=5000]",
    k=[100],
    t=_floats(0.5),
)

# Signals
for length in (4096, 65536, 20011):
    case(f"dft-{length}", "y = DFT(x)", x=f"f32[1, n={length}, 1]")
case("dft-frames", "y = DFT<onesided = 1>(x)", x="f32[f=300, 512, 1]")
case(
    "stft", "y = STFT(x, hop, w)", x="f32[n=1, t=16000, 1]", hop=160, w=np.hanning(400).astype("f")
)

# Quantized
STEP, ZERO = np.float32(0.01), np.uint8(128)
case("quantize", "y = QuantizeLinear(x, s, z)", x=TOKENS, s=STEP, z=ZERO)
case("dequantize", "y = DequantizeLinear(x, s, z)", x="u8[n=2, s=384, 768] < 256", s=STEP, z=ZERO)
case("quantize-dynamic", "y, s, z = DynamicQuantizeLinear(x)", x=TOKENS)
case(
    "matmul-bytes",
    "y = MatMulInteger(a, b, z)",
    a="u8[m=256, 768] < 256",
    b="const i8[768, 768] < 64",
    z=ZERO,
)

# Text and tables
WORDS = ", ".join(f'"w{i}"' for i in range(20000))
NUMBERS = list(range(20000))
case(
    "label-encoder",
    f"y = ai.onnx.ml.LabelEncoder<keys_strings = [{WORDS}], values_int64s = {NUMBERS}>(x)",
    x="str[n=200] < 25000",
)
case(
    "tf-idf",
    f"""y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1,
    max_skip_count = 0, ngram_counts = [0], ngram_indexes = {NUMBERS},
    pool_strings = [{WORDS}]>(x)""",
    x="str[n=8, s=100] < 25000",
)
