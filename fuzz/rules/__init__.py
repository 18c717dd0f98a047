"""Rules that grow a graph. Each takes the draft and one of its values, and adds some nodes."""

from fuzz.rules import control, decoders, elementwise, hybrid_models, movement, networks, special  # noqa: F401
from fuzz.rules.registry import RULES

__all__ = ["RULES"]
