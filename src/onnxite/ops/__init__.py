"""The operator library. The names listed here are public; the other modules are not."""

import importlib
import pkgutil

from onnxite.locks import default_float_mode

with default_float_mode():  # Python rounds a module's constants as it imports it
    from onnxite.graph import Tensor, compute, cond, constant, loop, require
    from onnxite.ops import scalar
    from onnxite.ops.activations import relu, sigmoid
    from onnxite.ops.arithmetic import (
        add,
        clip,
        div,
        equal,
        greater,
        less,
        maximum,
        mean,
        minimum,
        mul,
        power,
        sub,
        sum,
        where,
    )
    from onnxite.ops.casting import cast
    from onnxite.ops.convolution import conv
    from onnxite.ops.detection import non_max_suppression, roi_pool
    from onnxite.ops.indexing import gather, slice
    from onnxite.ops.linear import matmul
    from onnxite.ops.normalization import layer_norm, softmax
    from onnxite.ops.pooling import average_pool, max_pool
    from onnxite.ops.reduction import reduce_max, reduce_mean, reduce_min, reduce_sum
    from onnxite.ops.reshaping import (
        concat,
        expand,
        flatten,
        reshape,
        shape,
        size,
        squeeze,
        transpose,
        unsqueeze,
    )
    from onnxite.ops.unary import abs, erf, exp, log, neg, sqrt, tanh

__all__ = [
    "Tensor",
    "abs",
    "add",
    "average_pool",
    "cast",
    "clip",
    "compute",
    "concat",
    "cond",
    "constant",
    "conv",
    "div",
    "equal",
    "erf",
    "exp",
    "expand",
    "flatten",
    "gather",
    "greater",
    "layer_norm",
    "less",
    "log",
    "loop",
    "matmul",
    "max_pool",
    "maximum",
    "mean",
    "minimum",
    "mul",
    "neg",
    "non_max_suppression",
    "power",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "relu",
    "require",
    "reshape",
    "roi_pool",
    "scalar",
    "shape",
    "sigmoid",
    "size",
    "slice",
    "softmax",
    "sqrt",
    "squeeze",
    "sub",
    "sum",
    "tanh",
    "transpose",
    "unsqueeze",
    "where",
]

# Importing a family registers its operators.
with default_float_mode():
    for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(_family.name)
