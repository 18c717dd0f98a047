"""Whether a model with gigabytes of external weights compiles, saves, loads and runs in memory of
about their size.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.compiling import OUR_TREE, run_python
from benchmarks.workloads import TOLERANCE
from benchmarks.zoo.core import Array, deviation

_TOKENS = [3, 1, 4, 15, 9]
_ROWS_PER_WIDTH = 16  # of the table of embeddings
_HIDDEN_PER_WIDTH = 4
# Arguments: the model, the artifact, the tokens.
_PROGRAM = """
import pickle, sys, time
import numpy as np, onnxite
tokens, start = np.array(sys.argv[3:], np.int64), time.monotonic()
model = onnxite.compile(sys.argv[1])
seconds, first = time.monotonic() - start, model(tokens)
model.save(sys.argv[2])
del model
answer = seconds, first, onnxite.load(sys.argv[2])(tokens)
"""


def write_model(path: Path, size: float, width: int) -> Array:
    """Embeddings and gated layers, with `size` bytes of random weights or a little more. Returns
    NumPy's result for the tokens.
    """
    rng, hidden = np.random.default_rng(0), _HIDDEN_PER_WIDTH * width
    nodes, tensors = [helper.make_node("Gather", ["table", "tokens"], ["x0"])], []
    with open(path.with_name("weights.bin"), "wb") as data:

        def weights(name: str, rows: int, columns: int, spread: float) -> Array:
            values = (rng.random((rows, columns), np.float32) - 0.5) * np.float32(spread)
            tensor = onnx.TensorProto(name=name, dims=values.shape, data_location="EXTERNAL")
            tensor.data_type = tensor.FLOAT
            tensor.external_data.add(key="location", value="weights.bin")
            tensor.external_data.add(key="offset", value=str(data.tell()))
            tensors.append(tensor)
            data.write(values.data)
            return values

        x, n = weights("table", _ROWS_PER_WIDTH * width, width, 4)[_TOKENS], 0
        while data.tell() < size:
            gate, up = (x @ weights(f"{w}{n}", width, hidden, 3 / width**0.5) for w in "GU")
            x = x + (np.tanh(gate) * up) @ weights(f"D{n}", hidden, width, 2 / hidden**0.5)
            nodes += [
                helper.make_node("MatMul", [f"x{n}", f"G{n}"], [f"gate{n}"]),
                helper.make_node("MatMul", [f"x{n}", f"U{n}"], [f"up{n}"]),
                helper.make_node("Tanh", [f"gate{n}"], [f"open{n}"]),
                helper.make_node("Mul", [f"open{n}", f"up{n}"], [f"hidden{n}"]),
                helper.make_node("MatMul", [f"hidden{n}", f"D{n}"], [f"down{n}"]),
                helper.make_node("Add", [f"x{n}", f"down{n}"], [f"x{n + 1}"]),
            ]
            n += 1
    tokens = helper.make_tensor_value_info("tokens", onnx.TensorProto.INT64, ["n"])
    result = helper.make_empty_tensor_value_info(f"x{n}")
    graph = helper.make_graph(nodes, "large", [tokens], [result], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    path.write_bytes(model.SerializeToString())
    return x


def check(gigabytes: float, width: int) -> bool:
    """Print the figures, and return whether the compiled and the loaded model were both right."""
    with tempfile.TemporaryDirectory() as name:
        path, saved = Path(name, "model.onnx"), Path(name, "model.oxt")
        expected = write_model(path, gigabytes * 1e9, width)
        (seconds, *outputs), peak = run_python(
            _PROGRAM, [path, saved, *_TOKENS], OUR_TREE, Path(name, "cache"), sampled=True
        )
        size = path.with_name("weights.bin").stat().st_size
    errors = [deviation([expected], [output]) for output in outputs]
    print(f"{size / 1e9:.2f} GB of weights, compiled in {seconds:.1f} s")
    print(f"Peak PSS of compiling, saving, loading and running: {peak / 1e9:.2f} GB")
    print(f"Error: {errors[0]:.1e} as compiled, {errors[1]:.1e} as loaded")
    return all(error <= TOLERANCE for error in errors)
