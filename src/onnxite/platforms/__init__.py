"""What differs between operating systems.

`interface.py` says what a platform provides. Each has a folder here and an entry in `PLATFORMS`.
Any of them can be imported on any system, since code is compiled and exported for others too.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext

from onnxite.platforms.interface import Platform
from onnxite.platforms.linux import LINUX

PLATFORMS = {platform.name: platform for platform in (LINUX,)}


def find() -> Platform | None:
    """The platform that this process runs on, for work that can do without one."""
    return PLATFORMS.get(sys.platform)


def default_float_mode() -> AbstractContextManager[None]:
    """Round to nearest, keep denormals and trap on nothing. A new thread inherits this."""
    return here.threads.default_float_mode() if (here := find()) else nullcontext()
