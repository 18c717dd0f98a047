"""Write `released/`: what users of Onnxite 0.1.0 (commit 117ea4e) have stored, beside artifacts.

It was run once, with that commit on the path, and is never run again. A pickle holds its source's
absolute path, so the script needs to make the folder /models, which it then removes.
"""

import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser

import onnxite
import onnxite.ort
from onnxite.cli import main
from onnxite.target import TARGETS

TARGET = "x86-64-v2"
MTIME_NS = 1_700_000_000 * 10**9
_HEADER = '<ir_version: 10, opset_import: ["": 21]>\n'
SOURCES = {
    "names.onnx": _HEADER
    + """g (float[n] a, float[n] b) => (float[m] y) <float two = {2}> {
        both = Concat<axis = 0>(a, b)
        y = Mul(both, two)
    }""",
    "scalar.onnx": _HEADER + "g (float x) => (float y) { y = Neg(x) }",
}
NO_RANK = _HEADER + "g (float[] x, float k) => (float[] y) <float k = {3}> { y = Mul(x, k) }"
DEFAULT = np.arange(1025, dtype=np.float32)  # just too large to stay an input


def write_sources(folder):
    folder.mkdir()
    for name, text in SOURCES.items():
        (folder / name).write_text(text)
        os.utime(folder / name, ns=(MTIME_NS, MTIME_NS))


def _models(folder):
    def compiled(source, **options):
        return onnxite.compile(source, target=TARGET, cache=False, **options)

    text = "g (float[1025] x, float[1025] w) => (float[1025] y) { y = Add(x, w) }"
    default = onnx.parser.parse_model(_HEADER + text)
    default.graph.initializer.append(onnx.numpy_helper.from_array(DEFAULT, "w"))
    compiled(folder / "names.onnx").save(folder / "names.oxt")
    with mock.patch("onnxite.target.host", return_value=TARGETS[TARGET]):
        session = onnxite.ort.InferenceSession(folder / "scalar.onnx")
    return {
        "path": compiled(folder / "names.onnx", threads=3),
        "bytes": compiled(default.SerializeToString(), max_memory=1 << 20),
        "proto": compiled(onnx.parser.parse_model(NO_RANK)),
        "artifact": onnxite.load(folder / "names.oxt"),
        "session": session,
    }


if __name__ == "__main__":
    sources, released = Path("/models"), Path(__file__).with_name("released")
    released.mkdir()
    write_sources(sources)
    try:
        for name, model in _models(sources).items():
            (released / f"{name}.pickle").write_bytes(pickle.dumps(model))
        main(["export", "/models/names.onnx", "-o", str(released / "export"), "--target", TARGET])
    finally:
        shutil.rmtree(sources)
