"""Rules that grow a graph. Each takes the draft and one of its values, and adds some nodes."""

from fuzz.rules import (  # noqa: F401
    blocked,
    control,
    decoders,
    early_microsoft,
    elementwise,
    heavy,
    hybrid_models,
    movement,
    networks,
    searches,
    sparse,
    special,
)
from fuzz.rules.registry import RULES
from fuzz.rules.withdrawn import OLD_OPSET, OLD_RULES

__all__ = ["OLD_OPSET", "OLD_RULES", "RULES"]
