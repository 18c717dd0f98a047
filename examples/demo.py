"""Compile a published sentence encoder, and set its answer and speed beside ONNX Runtime's."""

import os
import statistics
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import onnxite
from onnxite.tools.compare import difference

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENS = 128
TOLERANCE = 1e-4


def median_milliseconds(engines, rounds=5, calls=8):
    """Time the engines in turns, so that a change in the machine's load hits them all."""
    samples = {name: [] for name in engines}
    for _ in range(rounds):
        for name, run in engines.items():
            time.sleep(0.2)  # the other engine's threads spin for a while before they sleep
            for _ in range(calls):
                start = time.perf_counter()
                run()
                samples[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def main():
    print(f"Fetching {REPOSITORY} (90 MB, once)", flush=True)
    try:
        path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    except OSError as error:
        sys.exit(f"Could not fetch {REPOSITORY} from huggingface.co: {error}")

    threads = min(os.cpu_count() or 1, 4)
    print("Compiling it", flush=True)
    start = time.perf_counter()
    model = onnxite.compile(path, threads=threads)
    print(f"Compiled to native code in {time.perf_counter() - start:.1f} s", flush=True)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    ids = np.random.default_rng(0).integers(1000, 30000, (1, TOKENS), dtype=np.int64)
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
    ours = model.run(feeds)["last_hidden_state"]
    (theirs,) = session.run(["last_hidden_state"], feeds)
    error = difference(ours, theirs).error
    print(f"Worst difference from ONNX Runtime: {error:.1e} of the output's usual size")
    if not error <= TOLERANCE:
        sys.exit(f"That is more than the tolerance of {TOLERANCE:.0e}")

    print("Timing both", flush=True)
    latency = median_milliseconds(
        {"Onnxite": lambda: model.run(feeds), "ONNX Runtime": lambda: session.run(None, feeds)}
    )
    print(f"\n{TOKENS} tokens, {threads} threads, median latency:")
    for name, milliseconds in latency.items():
        print(f"  {name:<13}{milliseconds:7.1f} ms")
    print(f"Onnxite runs at {latency['ONNX Runtime'] / latency['Onnxite']:.2f}x its speed")


if __name__ == "__main__":
    main()
