"""WebAssembly exports in Node, against ONNX Runtime and NumPy."""

import math
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node

import onnxite
from onnxite.export import web
from support import assert_matches, make_model, random, run_onnxruntime
from support.arrays import codes
from support.web import NEEDS_NODE, exported, outputs_in_node, parsed, with_module

pytestmark = NEEDS_NODE

BOTH = {"relaxed": False}, {"relaxed": True}
NAME = "</script>\"'`${x}\u2028*/"


def assert_right(model, folder, *feeds, **tolerance):
    for outputs in outputs_in_node(exported(model, folder), feeds, *BOTH):
        for feed, got in zip(feeds, outputs, strict=True):
            for one, want in zip(got, run_onnxruntime(model, feed), strict=True):
                assert_matches(one, want, **tolerance)


def test_a_network_is_right_at_any_size_and_the_same_on_any_threads(tmp_path):
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4, strides=[2, 1]),
        make_node("Tanh", ["c"], ["t"]),
        make_node("Transpose", ["t"], ["r"], perm=[0, 2, 3, 1]),
        make_node("MatMul", ["r", "v"], ["m"]),
        make_node("Softmax", ["m"], ["y"]),
    ]
    weights = {"w": random(19, 5, 3, 3) / 6, "v": random(19, 11)}
    model = make_model(nodes, {"x": random(1, 5, 4, 4)}, ["y"], weights)
    feeds = [{"x": random(n, 5, h, w)} for n, h, w in [(1, 1, 1), (2, 7, 9), (3, 130, 101)]]
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"n{axis}"
    options = *BOTH, *(x | {"threads": 3} for x in BOTH)
    results = outputs_in_node(exported(model, tmp_path), feeds, *options)
    for alone, together in zip(results[:2], results[2:], strict=True):
        for feed, (one,), (other,) in zip(feeds, alone, together, strict=True):
            assert_matches(one, run_onnxruntime(model, feed)[0])
            assert_array_equal(one, other)


def test_control_flow_and_sizes_that_depend_on_data(tmp_path):
    model = parsed("""g (float[n] x, int64 trips) => (float[] all, int64[] where) {
        yes = Constant<value = bool {1}>()
        last, all = Loop(trips, yes, x) <body = b (int64 i, bool c, float[] a) => (bool d, float[] e, float[] f) {
            d = Identity(c)  total = ReduceSum<keepdims = 0>(a)  zero = Constant<value = float {0}>()
            up = Greater(total, zero)
            e = If(up) <then_branch = t () => (float[] p) { p = Neg(a) },
                        else_branch = u () => (float[] q) { q = Add(a, a) }>
            f = Identity(e) }>
        r = Relu(last)  where = NonZero(r) }""")  # noqa: E501
    feeds = ({"x": random(n), "trips": np.array(trips)} for n, trips in [(1, 1), (9, 40), (5, 2)])
    assert_right(model, tmp_path, *feeds)


def test_relaxed_simd_is_in_products_and_loses_no_nan(tmp_path):
    nodes = [
        make_node("MatMul", ["x", "w"], ["m"]),
        make_node("Relu", ["m"], ["y"]),
        make_node("Less", ["x", "one"], ["less"]),
        make_node("Where", ["less", "x", "one"], ["z"]),
    ]
    x, weights = random(16, 32), random(32, 24)
    x[3, 5] = np.nan
    model = make_model(nodes, {"x": x}, ["y", "z"], {"w": weights, "one": np.float32(1)})
    for ((y, z),) in outputs_in_node(exported(model, tmp_path), [{"x": x}], *BOTH):
        assert_allclose(y, np.maximum(x @ weights, 0), atol=1e-5)
        assert_array_equal(z, np.where(x < 1, x, 1))
    files = [(tmp_path / file).read_bytes() for file in ("net.wasm", "net.relaxed.wasm")]
    assert [b"\xfd\x85\x02" in code for code in files] == [False, True]  # f32x4.relaxed_madd


def test_integer_products_are_exact(tmp_path):
    feed, weights = {"x": codes(np.uint8, 13, 67)}, codes(np.int8, 67, 21)
    model = make_model([make_node("MatMulInteger", ["x", "w"], ["y"])], feed, ["y"], {"w": weights})
    for ((y,),) in outputs_in_node(exported(model, tmp_path), [feed], *BOTH):
        assert_array_equal(y, feed["x"].astype(np.int32) @ weights)


@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.01), ("int8", 0.03), ("int4", 0.2)])
def test_precision_shrinks_the_weights(tmp_path, precision, error):
    feed, weights = {"x": random(3, 512)}, random(512, 256)
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], feed, ["y"], {"w": weights})
    folder, want = exported(model, tmp_path, precision=precision), feed["x"] @ weights
    assert (folder / "net.weights").stat().st_size < 0.6 * weights.nbytes
    for ((y,),) in outputs_in_node(folder, [feed], *BOTH):
        assert np.linalg.norm(y - want) < error * np.linalg.norm(want)


def test_javascript_stands_in_for_the_math_library(tmp_path):
    judges = {
        "Erf": np.vectorize(math.erf), "Exp": np.exp, "Log": np.log, "Sin": np.sin, "Cos": np.cos,
        "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Sinh": np.sinh,
        "Cosh": np.cosh, "Tanh": np.tanh, "Asinh": np.arcsinh, "Acosh": np.arccosh,
        "Atanh": np.arctanh,
    }  # fmt: skip
    special = [0, -0.0, 1, -1, 1e-300, np.inf, -np.inf, np.nan, 2.5, -3]
    x = np.array([*np.linspace(-7, 7, 90), *special])
    a, b = (np.ravel(grid) for grid in np.meshgrid(special, special))
    nodes = [make_node(op, ["x"], [op]) for op in judges]
    nodes += [make_node("Pow", ["a", "b"], ["Pow"]), make_node("Mod", ["a", "b"], ["Mod"], fmod=1)]
    feed = {"x": x, "a": a, "b": b}
    model = make_model(nodes, feed, [*judges, "Pow", "Mod"])
    ((outputs,),) = outputs_in_node(exported(model, tmp_path), [feed], {})
    with np.errstate(all="ignore"):
        wanted = [*(judge(x) for judge in judges.values()), np.power(a, b), np.fmod(a, b)]
    for got, want in zip(outputs, wanted, strict=True):
        assert_allclose(got, want, rtol=1e-14)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """It gives rows of a table, `n` times over."""
    nodes = [make_node("Gather", ["w", NAME], ["r"]), make_node("Tile", ["r", "n"], ["__proto__"])]
    feed = {NAME: np.array([1]), "n": np.array([1])}
    model = make_model(nodes, feed, ["__proto__"], {"w": random(600_000)}, symbolic=[NAME])
    return exported(model, tmp_path_factory.mktemp("table"))


def test_a_model_outlives_its_errors(table):
    body = """
    const model = await load({ maxMemory: 2 ** 25, threads: 2 });
    const ints = (...x) => ({ data: BigInt64Array.from(x, BigInt), dims: [x.length] });
    const run = (i, n = 1) => model.run({ [given.name]: i, n: ints(n) });
    const errors = [];
    for (const act of [
      () => model.run(), () => model.run({ n: ints(1) }), () => run(null),
      () => run({ data: [1], dims: [1] }), () => run({ ...ints(1), type: "uint64" }),
      () => run({ ...ints(1), dims: [2] }), () => run({ ...ints(1), dims: [1, 1] }),
      () => run({ ...ints(1), dims: [-1] }), () => run(ints(600000)), () => run(ints(1), 2 ** 23),
      () => run(ints(1), 2 ** 40), () => run({ data: new BigInt64Array(2 ** 22), dims: [2 ** 22] }),
      () => model.stream(),
    ]) errors.push(await failure(act));
    for (let n = 1; n < 7; n++) await run(ints(1), n * 2 ** 20);
    const [y] = Object.values(await run(ints(5, -1), 2));
    model.release();
    return [y, [...errors, await failure(() => run(ints(1)))]];"""
    y, errors = with_module(table, body, name=NAME)
    assert_array_equal(y, random(600_000)[[5, -1, 5, -1]])
    causes = [
        "expected the inputs", "expected the inputs", "BigInt64Array, got undefined",
        "BigInt64Array, got Array", "the type int64, got uint64", "need 2 elements, got 1",
        "got [1, 1]", "an array of sizes", "Gather", "out of memory: a tensor needs 33554432",
        "out of memory", "out of memory: the input", "no states", "released",
    ]  # fmt: skip
    for error, cause in zip(errors, causes, strict=True):
        assert cause in error


def test_memory_beyond_two_gigabytes_is_usable(table):
    """Its addresses are negative to JavaScript. Pages that nothing touches cost nothing."""
    script = (table / "net.mjs").read_text()
    start = "new Heap(LEAST_MEMORY, "
    assert start in script
    (table / "high.mjs").write_text(script.replace(start, "new Heap(3 * 2 ** 30, "))
    body = """
    const model = await (await import("./high.mjs")).load({ threads: 2 });
    return Object.values(await model.run(given.feed));"""
    (y,) = with_module(table, body, feed={NAME: np.array([7, 9]), "n": np.array([50_000])})
    assert_array_equal(y, np.tile(random(600_000)[[7, 9]], 50_000))


def test_loading_reports_progress_and_refuses_other_files(table):
    body = """
    const heard = [], whole = require("node:fs").readFileSync("net.weights");
    await load({ threads: 1, onProgress: (x) => heard.push([x.loaded, x.total]) });
    const swap = (end, x) => () => load({ locate: (file) => (file.endsWith(end) ? x : undefined) });
    const errors = [];
    for (const act of [
      swap("weights", new Response(whole)), swap("weights", "absent"),
      swap("weights", new Response("", { status: 404 })), swap("weights", whole.subarray(1)),
      swap("weights", Buffer.concat([whole, whole])), swap("weights", new ArrayBuffer(whole.length)),
      swap("wasm", "net.html"), () => load({ maxMemory: 3e6 }), () => load({ threads: 0 }),
      () => load({ thread: 1 }),
    ]) errors.push(await failure(act));
    return [heard, errors];"""  # noqa: E501
    heard, errors = with_module(table, body)
    assert len(heard) > 1
    assert heard == sorted(heard)
    assert heard[-1] == [(table / "net.weights").stat().st_size] * 2
    causes = [
        "no error", "cannot read the weights 'absent'", "status 404", "not this model's",
        "more than", "stamp differs", "not this module's", "out of memory: the block of weights",
        "threads must be", "unknown options: thread",
    ]  # fmt: skip
    for error, cause in zip(errors, causes, strict=True):
        assert cause in error


def test_the_page_gets_its_modules_name_and_keeps_its_own_variables(table):
    page = (table / "net.html").read_text()
    assert 'from "./net.mjs"' in page
    assert "`${name}: ${type}" in page


def test_an_export_replaces_only_its_own_files(table, tmp_path):
    folder = shutil.copytree(table, tmp_path / "copy")
    assert len(web.destinations(folder, "net")) == 7
    page = folder / "net.html"
    page.write_text(page.read_text().replace("<h1>", "<h1>My "))
    assert page not in web.destinations(folder, "net")
    with (folder / "net.mjs").open("a") as script:
        script.write("export const mine = 1;\n")
    with pytest.raises(onnxite.InputError, match=r"net\.mjs.*not as Onnxite wrote it"):
        web.destinations(folder, "net")
    with pytest.raises(onnxite.InputError, match="a module's name"):
        web.destinations(folder, 'a"b')


def test_the_command_line_exports_with_calibration(tmp_path):
    feed, weights = {"x": random(40, 256)}, random(256, 256)
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], feed, ["y"], {"w": weights})
    onnx.save(model, tmp_path / "net.onnx")
    np.savez(tmp_path / "typical.npz", **feed)
    options = "--target wasm32 -o out --precision int8 --calibration typical.npz"
    command = sys.executable, "-m", "onnxite", "export", "net.onnx", *options.split()
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    ((got,),), want = outputs_in_node(tmp_path / "out", [feed], {})[0], feed["x"] @ weights
    assert 1e-3 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.03


def test_what_needs_python_is_refused_and_nothing_is_written(tmp_path):
    model = parsed("g (string[2] x) => (string[2] y) { y = StringConcat(x, x) }")
    with pytest.raises(onnxite.UnsupportedError, match="host operators"):
        exported(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("state_precision", ["f32", "f16"])
def test_a_cache_grows_is_cut_back_copied_and_replaced(tmp_path, state_precision):
    model = parsed("""
    g (float[n, 2, s, 24] x, int64 pick, float[n, 2, p, 24] past_k, float[n, 2, p, 24] past_v)
        => (float[] y, float[] present_k, float[] present_v) {
        v = Neg(x)  present_k = Concat<axis = 2>(past_k, x)  present_v = Concat<axis = 2>(past_v, v)
        all = Attention(x, present_k, present_v)  y = Gather<axis = 2>(all, pick) }""")
    steps = [{"x": random(2, 2, s, 24, seed=s), "pick": np.array(0)} for s in (37, 1, 2)]
    past = random(2, 2, 5, 24) * 10.0 ** np.linspace(-9, 0, 24, dtype=np.float32)
    body = """
    const [[a, b, c], stream] = [given.steps, (await load({ threads: 2 })).stream()];
    const errors = [await failure(() => stream.run({ ...a, pick: given.bad }))];
    await stream.run(a);
    const twin = stream.copy();
    await stream.run(b);
    errors.push(await failure(() => stream.run({ ...c, pick: given.bad })));
    const [{ y: grown }, length] = [await stream.run(c), stream.length];
    stream.truncate(20);
    const [{ y: cut }, { y: copied }] = [await stream.run(c), await twin.run(c)];
    const { y: replaced } = await stream.run({ ...b, past_k: given.past, past_v: given.past });
    return { errors, length, ys: [grown, cut, copied, replaced], keys: stream.state("past_k") };"""
    folder = exported(model, tmp_path, state=True, state_precision=state_precision)
    got = with_module(folder, body, steps=steps, past=past, bad=np.array(99))

    (a, b, c), is_narrow = (step["x"] for step in steps), state_precision == "f16"
    pasts = [np.concatenate([a, b], 2), a[:, :, :20], a]
    feeds = [steps[2] | {"past_k": k, "past_v": -k} for k in pasts]
    feeds.append(steps[1] | {"past_k": past, "past_v": past})
    for y, feed in zip(got["ys"], feeds, strict=True):
        assert_matches(y, run_onnxruntime(model, feed)[0], atol=5e-3 if is_narrow else 1e-5)
    assert got["length"] == 37 + 1 + c.shape[2]
    assert ["Gather" in error for error in got["errors"]] == [True, True]
    keys = np.concatenate([past, b], 2)
    assert_array_equal(got["keys"], keys.astype(np.float16) if is_narrow else keys)


def test_a_replaced_state_starts_from_its_default(tmp_path):
    model = parsed("""g (float[2] x, float[2] state) => (float[2] y, float[2] stateN)
        <float[2] state = {10, 20}> { stateN = Add(state, x)  y = Neg(stateN) }""")
    body = """
    const [model, feed] = [await load({ threads: 1 }), { x: given.x }];
    const stream = model.stream(), ys = [await stream.run(feed), await stream.run(feed)];
    stream.truncate(0);
    return [[...ys, await stream.run(feed)].map(({ y }) => y), await failure(() => model.run(feed))];"""  # noqa: E501
    ys, error = with_module(exported(model, tmp_path, state=True), body, x=np.float32([1, 2]))
    assert_array_equal(ys, [[-11, -22], [-12, -24], [-11, -22]])
    assert "model.stream()" in error
