"""Running JavaScript in Node, with arrays that cross as tensors in both directions."""

import base64
import json
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_RELAXED = "--experimental-wasm-relaxed-simd"
_SCRIPT = """
const revive = (_, x) => {
  if (x?.base64 === undefined) return x;
  const bytes = new Uint8Array(Buffer.from(x.base64, "base64"));
  return { type: x.type, dims: x.dims, data: new globalThis[x.array](bytes.buffer) };
};
const flatten = (_, x) => {
  if (!ArrayBuffer.isView(x?.data)) return x;
  const bytes = Buffer.from(x.data.buffer, x.data.byteOffset, x.data.byteLength);
  return { type: x.type, dims: x.dims, base64: bytes.toString("base64") };
};
require("node:stream/consumers").text(process.stdin)
  .then((text) => (async (given) => { BODY })(JSON.parse(text, revive)))
  .then((result) => console.log(JSON.stringify(result ?? null, flatten)));
"""


class NodeError(Exception):
    pass


@cache
def _flags() -> list[str]:
    """Before Node 21, relaxed SIMD must be asked for."""
    return [_RELAXED] * (_RELAXED in subprocess.check_output(["node", "--v8-options"], text=True))


def _encoded(x: np.ndarray) -> dict[str, Any]:
    bits = 8 * x.dtype.itemsize
    if x.dtype in (np.float32, np.float64):
        array = f"Float{bits}Array"
    else:
        array = f"{'Big' * (bits == 64)}{'Int' if x.dtype.kind == 'i' else 'Uint'}{bits}Array"
    data = base64.b64encode(x.tobytes()).decode()
    return {"type": x.dtype.name, "dims": x.shape, "array": array, "base64": data}


def _decoded(x: dict[str, Any]) -> Any:
    if "base64" not in x:
        return x
    dtype = getattr(ml_dtypes, x["type"], x["type"])
    return np.frombuffer(base64.b64decode(x["base64"]), dtype).reshape(x["dims"])


def in_node(folder: Path, body: str, *, timeout: float = 600, **given: Any) -> Any:
    """What an async function with this body returns. It finds the arguments in `given`."""
    done = subprocess.run(
        ["node", *_flags(), "-e", _SCRIPT.replace("BODY", body)],
        input=json.dumps(given, default=_encoded),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    if done.returncode:
        raise NodeError(done.stderr.strip())
    return json.loads(done.stdout, object_hook=_decoded)
