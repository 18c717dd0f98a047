"""What differs between operating systems.

`interface.py` says what a platform provides. Each has a folder here and an entry in `PLATFORMS`.
Any of them can be imported on any system, since code is compiled and exported for others too.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from platform import machine

from onnxite.errors import UnsupportedError
from onnxite.platforms.interface import Guest, Platform
from onnxite.platforms.linux import LINUX
from onnxite.platforms.web import WEB
from onnxite.platforms.windows import WINDOWS

PLATFORMS = {platform.name: platform for platform in (LINUX, WINDOWS)}
GUESTS = {WEB.name: WEB}
DEFAULT = LINUX.name  # what a target or a program is for if it names none


def named(name: str) -> Platform:
    if name not in PLATFORMS:
        raise UnsupportedError(f"unknown platform {name!r}; there are {', '.join(PLATFORMS)}")
    return PLATFORMS[name]


def for_code(name: str) -> Platform | Guest:
    """Any platform that code can be made for."""
    return GUESTS.get(name) or named(name)


def find() -> Platform | None:
    """The platform that this process runs on, for work that can do without one."""
    return next((platform for platform in PLATFORMS.values() if platform.is_current()), None)


def current() -> Platform:
    """The platform that this process runs on."""
    if here := find():
        return here
    raise unsupported_machine()


def nearest() -> Platform:
    """The current platform, or Linux, whose plain files and pages any POSIX system has."""
    return find() or LINUX


def system_name() -> str:
    """As its users know it, whether or not it is one of `PLATFORMS`."""
    return {"darwin": "macOS", "win32": "Windows", "linux": "Linux"}.get(sys.platform, sys.platform)


def unsupported_machine() -> UnsupportedError:
    return UnsupportedError(
        "Onnxite runs on Linux or Windows with x86-64-v2 or later, and on Linux with AArch64; "
        f"this is {system_name()} on {machine()}"
    )


def default_float_mode() -> AbstractContextManager[None]:
    """Round to nearest, keep denormals and trap on nothing. A new thread inherits this."""
    return here.threads.default_float_mode() if (here := find()) else nullcontext()
