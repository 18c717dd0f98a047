"""A plan as JSON, and back. Decoding builds only plain values and the runtime's own records.

The names of those records and of their fields are part of the artifact format. A new field needs
a default, which is what older files get.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxite.dtypes import DType, as_dtype
from onnxite.errors import UnsupportedError
from onnxite.runtime import program, signature
from onnxite.runtime.abi import ALIGNMENT


def saved_fields(record: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(record):
        fields = dataclasses.fields(record)
        return tuple(x.name for x in fields if x.init and x.metadata != program.UNSAVED)
    return tuple(getattr(record, "_fields", ()))


_RECORDS = {
    value.__name__: value
    for module in (program, signature)
    for value in vars(module).values()
    if isinstance(value, type) and value.__module__.startswith(__package__) and saved_fields(value)
}


def encode(value: Any) -> tuple[bytes, bytes]:
    """JSON text, and the binary data that it points into."""
    data = bytearray()

    def span(content: bytes) -> list[int]:
        data.extend(bytes(-len(data) % ALIGNMENT))
        data.extend(content)
        return [len(data) - len(content), len(content)]

    def array(x: np.ndarray[Any, Any]) -> dict[str, Any]:
        if x.dtype.kind in "OUST":
            return {
                "$": "objects",
                "shape": x.shape,
                "items": [plain(y) for y in x.ravel().tolist()],
            }
        element = as_dtype(x.dtype)
        content = span(x.astype(element.numpy, copy=False).tobytes())
        return {"$": "array", "element": element.name, "shape": x.shape, "span": content}

    def plain(x: Any) -> Any:
        if x is None or type(x) in (bool, int, str):
            return x
        if type(x) is float:
            return x if math.isfinite(x) else {"$": "float", "value": repr(x)}
        if _RECORDS.get(type(x).__name__) is type(x):
            return {"$": type(x).__name__} | {
                name: plain(getattr(x, name)) for name in saved_fields(x)
            }
        if isinstance(x, tuple):
            return [plain(item) for item in x]
        if isinstance(x, list):
            return {"$": "list", "items": [plain(item) for item in x]}
        if isinstance(x, Mapping):
            return {"$": "map", "items": [plain(pair) for pair in x.items()]}
        if isinstance(x, bytes):
            return {"$": "bytes", "span": span(x)}
        if isinstance(x, DType):
            return {"$": "element", "value": x.name}
        if isinstance(x, np.ndarray):
            return array(x)
        if isinstance(x, np.generic):
            return {"$": "scalar", "value": array(np.asarray(x))}
        raise UnsupportedError(f"the model cannot be saved: it holds a {type(x).__name__}")

    return json.dumps(plain(value), separators=(",", ":")).encode(), bytes(data)


def decode(text: bytes, data: bytes) -> Any:
    """The inverse of `encode`. A field that this version does not know is passed over."""
    names = {name: saved_fields(record) for name, record in _RECORDS.items()}

    def content(span: list[int]) -> bytes:
        return data[span[0] : span[0] + span[1]]

    def build(x: Any) -> Any:
        if type(x) is not dict:
            return tuple(map(build, x)) if type(x) is list else x
        match kind := x["$"]:
            case "float":
                return float(x["value"])
            case "list":
                return list(build(x["items"]))
            case "map":
                return dict(build(x["items"]))
            case "bytes":
                return content(x["span"])
            case "element":
                return as_dtype(x["value"])
            case "array":
                dtype = as_dtype(x["element"]).numpy
                return np.frombuffer(content(x["span"]), dtype).reshape(x["shape"])
            case "objects":
                return np.fromiter(build(x["items"]), object).reshape(x["shape"])
            case "scalar":
                return build(x["value"])[()]
        return _RECORDS[kind](**{name: build(x[name]) for name in names[kind] if name in x})

    return build(json.loads(text))
