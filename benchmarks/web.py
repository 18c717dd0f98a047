"""Check and time a model's WebAssembly export in Node, beside onnxruntime-web."""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.node import in_node
from benchmarks.workloads import ZooModel
from onnxite.driver.recipe import Recipe
from onnxite.export import web

_ROUNDS = 3
_OURS = """
const started = performance.now();
const model = await (await import("./net.mjs")).load({ threads: given.threads });
const feeds = given.feeds;
"""
_PEER = """
const started = performance.now();
const ort = await import("onnxruntime-web");
ort.env.wasm.numThreads = given.threads;
const file = (await import("node:fs")).readFileSync(given.path);
const model = await ort.InferenceSession.create(file, { logSeverityLevel: 3 });
const tensor = ([name, x]) => [name, new ort.Tensor(x.type, x.data, x.dims)];
const feeds = given.feeds.map((x) => Object.fromEntries(Object.entries(x).map(tensor)));
"""
# An engine optimizes code once it is hot, so the first half of the runs is not counted.
_MEASURE = """
await model.run(feeds[0]);
const [first, times, outputs] = [performance.now() - started, [], []];
for (const end = performance.now() + 1000 * given.seconds; performance.now() < end || times.length < 4; ) {
  const before = performance.now();
  await model.run(feeds[0]);
  times.push(performance.now() - before);
}
for (const x of feeds) outputs.push(await model.run(x));
const later = times.slice(times.length >> 1).sort((a, b) => a - b);
return { first, latency: later[later.length >> 1], outputs };
"""  # noqa: E501


def report(model: ZooModel, threads: int, seconds: float, peer: Path | None) -> bool:
    """Whether every data set is right. `peer` is where npm has installed onnxruntime-web."""
    workloads = [model.workload(k) for k in model.sets]
    given = {"feeds": [x.feeds for x in workloads], "threads": threads, "seconds": seconds}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        web.export(Recipe.of(model.path, target="wasm32"), folder, "net")
        size = (folder / "net.wasm").stat().st_size
        engines = {"onnxite": (folder, _OURS)} | (
            {"onnxruntime-web": (peer, _PEER)} if peer else {}
        )
        results = {name: [] for name in engines}
        for _ in range(_ROUNDS):
            for name, (place, start) in engines.items():
                results[name].append(
                    in_node(place, start + _MEASURE, path=str(model.path), **given)
                )
    errors = [
        (x.error([outputs[name] for name in x.expected]), x.tolerance)
        for x, outputs in zip(workloads, results["onnxite"][0]["outputs"], strict=True)
    ]
    is_right = all(error <= tolerance for error, tolerance in errors)
    verdict = f"{'right' if is_right else 'WRONG'} (error {max(errors)[0]:.1e})"
    print(f"{model.name}: {verdict}, {size / 1e3:.0f} kB of code, {threads} thread(s)")
    for name, rounds in results.items():
        latency, first = (median(x[figure] for x in rounds) for figure in ("latency", "first"))
        print(f"  {name:16} {latency:9.3f} ms a run, {first:6.0f} ms to the first result")
    return is_right
