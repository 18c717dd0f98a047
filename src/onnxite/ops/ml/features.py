"""Scalers, encoders and the other operators that prepare features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import DType, float32, int64, object_, string
from onnxite.errors import ModelError
from onnxite.graph import (
    Tensor,
    compute,
    concat,
    constant,
    elementwise,
    host,
    require,
    require_broadcasts,
)
from onnxite.graph.tracer import current
from onnxite.ops.ml.scores import class_labels, ml_op, working_type
from onnxite.ops.movement.indexing import take
from onnxite.ops.movement.reshaping import view
from onnxite.ops.support.operands import converted, require_all, truncated_index
from onnxite.ops.text.lookup import positions_among, translated
from onnxite.symbolic import Expr, as_index, product

_KINDS = {"string": string, "int64": int64, "float": float32}
_DEFAULTS = {"string": "_Unused", "int64": -1, "float": -0.0}


def _constant(values: Any, dtype: DType) -> Tensor:
    return constant(np.array(values, object) if dtype is string else values, dtype)


def _per_feature(values: Sequence[float], x: Tensor) -> Tensor:
    """One value for all features, or one for each."""
    given = constant(values[0] if len(values) == 1 else values, x.dtype)
    require_broadcasts(given, x.shape, x)
    return given


@ml_op("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = converted(x, working_type(x))
    return converted((x - _per_feature(offset, x)) * _per_feature(scale, x), float32)


@ml_op("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return elementwise(lambda v: sym.cast(sym.cast(v, working_type(x)) > threshold, x.dtype), x)


@ml_op("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    require(norm in ("MAX", "L1", "L2"), f"norm {norm!r} is unknown")
    require(x.rank > 0, "the input is a scalar", x)
    x = converted(x, working_type(x))

    def divisor(*row: Expr) -> Expr:
        if norm == "MAX":
            return sym.reduce("max", x.shape[-1:], lambda c: x[*row, c])
        if norm == "L1":
            return sym.reduce("add", x.shape[-1:], lambda c: abs(x[*row, c]))
        return sym.apply("sqrt", sym.reduce("add", x.shape[-1:], lambda c: x[*row, c] * x[*row, c]))

    divisors = compute(x.shape[:-1], divisor)
    safe = elementwise(lambda d: sym.select(sym.equal(d, 0), 1, d), divisors)
    return compute(x.shape, lambda *at: sym.cast(x[at] / safe[at[:-1]], float32))


@ml_op("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    fills = imputed_value_floats if x.dtype.is_float else imputed_value_int64s
    require(len(fills) > 0, "there is no imputed value of the input's type", x)

    def is_missing(v: Expr) -> Expr:
        if not x.dtype.is_float:
            return sym.equal(sym.cast(v, int64), replaced_value_int64)
        return (
            sym.is_nan(v) if np.isnan(replaced_value_float) else sym.equal(v, replaced_value_float)
        )

    return elementwise(
        lambda v, fill: sym.select(is_missing(v), fill, v), x, _per_feature(fills, x)
    )


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    """Open in the spec: the indices are flattened, and a vector gives a matrix of one row."""
    require(x.rank > 0, "the input is a scalar", x)
    require_all(
        indices, lambda i: sym.within(as_index(i), x.shape[-1]), "an index is out of range", x
    )
    rows = view(x, [1, x.size]) if x.rank == 1 else x
    return take(rows, view(indices, [indices.size]), rows.rank - 1)


@ml_op("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Open in the spec: each input is cut, or padded with zeros, to its `inputdimensions`."""
    require(len(inputs) == len(inputdimensions) > 0, "inputdimensions needs a size for each input")

    def fitted(x: Tensor, width: int) -> Tensor:
        rows = view(x, [1, x.size] if x.rank < 2 else [x.shape[0], product(x.shape[1:])])
        element = lambda n, c: sym.branch(c < rows.shape[1], sym.cast(rows[n, c], float32), 0)
        return compute((rows.shape[0], width), element)

    return concat(list(map(fitted, inputs, inputdimensions)), 1)


@ml_op("OneHotEncoder")
def one_hot_encoder(
    x: Tensor,
    *,
    cats_int64s: Sequence[int] | None = None,
    cats_strings: Sequence[str] | None = None,
    zeros: bool = True,
) -> Tensor:
    categories = class_labels(cats_int64s, cats_strings)
    positions = positions_among(
        categories, elementwise(truncated_index, x) if x.dtype.is_float else x
    )
    if not zeros:
        require_all(positions, lambda position: position >= 0, "a category is unknown")
    element = lambda *at: sym.cast(sym.equal(positions[at[:-1]], at[-1]), float32)
    return compute((*x.shape, categories.size), element)


@ml_op("CategoryMapper")
def category_mapper(
    x: Tensor,
    *,
    cats_strings: Sequence[str] = (),
    cats_int64s: Sequence[int] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    strings, numbers = _constant(cats_strings, string), _constant(cats_int64s, int64)
    if x.dtype is string:
        return translated(x, strings, numbers, _constant(default_int64, int64))
    return translated(x, numbers, strings, _constant(default_string, string))


@ml_op("LabelEncoder")
def label_encoder_by_position(
    x: Tensor, *, classes_strings: Sequence[str] = (), **defaults: Any
) -> Tensor:
    numbers = range(len(classes_strings))
    return category_mapper(x, cats_strings=classes_strings, cats_int64s=numbers, **defaults)


def _listed(attributes: Mapping[str, Any], prefix: str) -> Tensor:
    """Whichever of an attribute's typed forms is given."""
    if (tensor := attributes.get(f"{prefix}_tensor")) is not None:
        return constant(np.ravel(tensor))
    for kind, dtype in _KINDS.items():
        if (values := attributes.get(f"{prefix}_{kind}s")) is not None:
            return _constant(values, dtype)
    raise ModelError(f"it has no {prefix}")


@ml_op("LabelEncoder", since=2)
def label_encoder(x: Tensor, **attributes: Any) -> Tensor:
    keys, values = _listed(attributes, "keys"), _listed(attributes, "values")
    kind = "string" if values.dtype is string else "float" if values.dtype.is_float else "int64"
    default = attributes.get("default_tensor", attributes.get(f"default_{kind}", _DEFAULTS[kind]))
    return translated(x, keys, values, _constant(default, values.dtype))


@ml_op("ZipMap")
def zip_map(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] | None = None,
    classlabels_strings: Sequence[str] | None = None,
) -> Tensor:
    require(bool(classlabels_int64s) != bool(classlabels_strings), "expected one list of labels")
    keys = list(classlabels_int64s or classlabels_strings or ())
    fits = x.rank in (1, 2) and sym.equal(x.shape[-1], len(keys))
    require(fits, f"expected a score for each of {len(keys)} labels", x)
    return host("onnx.ml.zip_map", [x], [(object_, ())], {"keys": keys})[0]


@ml_op("CastMap")
def cast_map(
    x: Tensor, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    dtype = _KINDS.get(cast_to.removeprefix("TO_").lower())
    if dtype is None or map_form not in ("DENSE", "SPARSE") or max_map < 1:
        raise ModelError(f"cannot cast a map {cast_to!r}, {map_form!r}, with max_map {max_map}")
    width = max_map if map_form == "SPARSE" else None
    attributes = {"to": dtype.name, "width": width}
    return host("onnx.ml.cast_map", [x], [(dtype, (1, width))], attributes)[0]


@ml_op("DictVectorizer")
def dict_vectorizer(
    x: Tensor,
    *,
    int64_vocabulary: Sequence[int] | None = None,
    string_vocabulary: Sequence[str] | None = None,
) -> Tensor:
    """The result has the type that the map's values are declared to have, or else float32."""
    require(bool(int64_vocabulary) != bool(string_vocabulary), "expected one vocabulary")
    keys = list(int64_vocabulary or string_vocabulary or ())
    dtype = current().recall(("map values", x)) or float32
    attributes = {"keys": keys, "to": dtype.name}
    return host("onnx.ml.map_values", [x], [(dtype, (1, len(keys)))], attributes)[0]
