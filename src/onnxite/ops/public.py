"""The names of `onnxite.ops`."""

from onnxite.platforms import default_float_mode

with default_float_mode():  # Python rounds a module's constants as it imports it
    import onnxite.ops.scalar as scalar
    from onnxite.graph import Tensor, compute, cond, constant, loop, require
    from onnxite.ops.elementwise.activations import relu, sigmoid
    from onnxite.ops.elementwise.arithmetic import (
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
    from onnxite.ops.elementwise.casting import cast
    from onnxite.ops.elementwise.unary import abs, erf, exp, log, neg, sqrt, tanh
    from onnxite.ops.movement.indexing import gather, slice
    from onnxite.ops.movement.reshaping import (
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
    from onnxite.ops.products.matrices import matmul
    from onnxite.ops.reductions.normalization import layer_norm, softmax
    from onnxite.ops.reductions.reduction import reduce_max, reduce_mean, reduce_min, reduce_sum
    from onnxite.ops.vision.convolution import conv
    from onnxite.ops.vision.detection import non_max_suppression, roi_pool
    from onnxite.ops.vision.pooling import average_pool, max_pool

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
