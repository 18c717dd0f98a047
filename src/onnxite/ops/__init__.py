"""The operator library. The names that `public` lists are public; the other modules are not.

They are imported on first use, since a model needs only the modules of its own operators.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxite.ops.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        public = importlib.import_module(f"{__name__}.public")
        if name != "__all__" and name not in public.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
