"""Modules and programs of PyTorch. Its other modules import torch, and this one does not."""

from __future__ import annotations

import sys
from typing import Any


def is_from_torch(source: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    return torch is not None and isinstance(source, (torch.nn.Module, torch.export.ExportedProgram))
