"""What many tests share. The commonest names are here too."""

from support.arrays import random
from support.judges import assert_agrees, assert_matches, run_onnxruntime, run_reference
from support.models import compiled, compiled_for, graph_of, make_model, outputs_of

__all__ = [
    "assert_agrees",
    "assert_matches",
    "compiled",
    "compiled_for",
    "graph_of",
    "make_model",
    "outputs_of",
    "random",
    "run_onnxruntime",
    "run_reference",
]
