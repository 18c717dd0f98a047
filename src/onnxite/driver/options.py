"""All, beside its source, that decides what a model is compiled to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from onnxite.target import Target
from onnxite.tuning import Tuning

if TYPE_CHECKING:
    from onnxite.frontend.inputs import Shapes

STATE_PRECISIONS = ("f32", "f16", "auto")


@dataclass(frozen=True)
class Options:
    target: Target
    shapes: Shapes = field(default_factory=dict)
    outputs: tuple[str, ...] | None = None
    dimensions: dict[str, int] = field(default_factory=dict)  # sizes for the model's own names
    tuning: Tuning = field(default_factory=Tuning)
    state: dict[str, str] | bool = False  # outputs' names by inputs'; or True, for the usual ones
    state_precision: str = "f32"
    lends_state: bool = False  # the caller's arrays are the states, where they need not move
    last_rows: tuple[str, ...] = ()  # outputs of which only the last row is wanted
    fast_conv: bool = True  # convolutions may use a faster algorithm, which rounds more
    optimize: bool = True  # off, every operator is a kernel of its own: a judge of the passes
    checked: bool = False  # every load and store is tested against its buffer

    def described(self) -> dict[str, Any]:
        """Those that are not as usual, but for the target, as JSON can hold them."""
        usual = vars(Options(self.target))
        found = {name: value for name, value in vars(self).items() if value != usual[name]}
        if found.pop("tuning", None):
            found["precision"] = self.tuning.precision
            found |= {"calibrated": True} if self.tuning.scales else {}
        return found
