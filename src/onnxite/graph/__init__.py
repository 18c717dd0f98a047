"""The graph IR: typed values, the primitives, and regions."""

from onnxite.graph.control import cond, loop
from onnxite.graph.elementwise import (
    broadcast_index,
    broadcast_read,
    broadcast_shapes,
    elementwise,
    operate,
    require_broadcasts,
)
from onnxite.graph.graph import Graph
from onnxite.graph.handwriting import Writable, handwritten
from onnxite.graph.primitives import bind, compute, concat, constant, host, same
from onnxite.graph.tensor import Read, Tensor
from onnxite.graph.tracer import assume, require

__all__ = [
    "Graph",
    "Read",
    "Tensor",
    "Writable",
    "assume",
    "bind",
    "broadcast_index",
    "broadcast_read",
    "broadcast_shapes",
    "compute",
    "concat",
    "cond",
    "constant",
    "elementwise",
    "handwritten",
    "host",
    "loop",
    "operate",
    "require",
    "require_broadcasts",
    "same",
]
