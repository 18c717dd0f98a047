"""A few nodes in ONNX's text, with inputs of a realistic size."""

import re
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from benchmarks.zoo.core import Array, Feed

_OPERAND = re.compile(r"(const )?(\w+)\[(.*)\](?: ([*<]) (\S+))?")
_TYPES = {"f16": "f2", "f32": "f4", "f64": "f8", "i8": "i1", "i32": "i4", "i64": "i8", "u8": "u1"}
_TYPES |= {"bool": "?", "str": "O"}
_OPSETS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}
_ATTENTION_OPSET = 23  # ONNX Runtime lacks RoiAlign there


def _values(kind: str, shape: list[int], bound: float, rng: np.random.Generator) -> Array:
    dtype = np.dtype(_TYPES[kind])
    if dtype.kind == "f":
        return (rng.uniform(-1, 1, shape) * bound).astype(dtype)
    numbers = rng.integers(0, 2 if kind == "bool" else int(bound), shape)
    return (
        np.char.add("w", numbers.astype(str)).astype(dtype)
        if kind == "str"
        else numbers.astype(dtype)
    )


@dataclass(frozen=True)
class Case:
    """The nodes give `y`. An operand is a constant array or list, or text:

    - `"f32[n=4, 64]"`: an input whose dimension `n` is symbolic, and fed 4. Floats lie within 1 of
      0, or within 30 after `* 30`.
    - `"i64[8] < 100"`: integers from 0 to 99.
    - `"const f32[64, 64]"`: a weight.
    """

    name: str
    nodes: str
    operands: dict[str, Any]

    def build(self, *, symbolic: bool) -> tuple[onnx.ModelProto, Feed]:
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        graph, feeds = onnx.parser.parse_graph(f"g () => () {{ {self.nodes} }}"), {}
        graph.output.append(helper.make_empty_tensor_value_info("y"))
        for name, operand in self.operands.items():
            if not isinstance(operand, str):
                graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
                continue
            is_weight, kind, text, _, bound = _OPERAND.fullmatch(operand).groups()
            dims = [dim.strip().rpartition("=") for dim in text.split(",") if dim]
            array = _values(kind, [int(size) for _, _, size in dims], float(bound or 1), rng)
            if is_weight:
                graph.initializer.append(numpy_helper.from_array(array, name))
                continue
            shape = [symbol if symbolic and symbol else int(size) for symbol, _, size in dims]
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, shape))
            feeds[name] = array
        versions = _OPSETS | ({"": _ATTENTION_OPSET} if "= Attention" in self.nodes else {})
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds
