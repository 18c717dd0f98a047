"""Running code for another architecture."""

import pytest

from benchmarks.c_driver import emulator
from onnxite.errors import UnsupportedError
from onnxite.export.toolchain import Toolchain


def needs_to_run(arch):
    if (prefix := emulator(arch)) is None:
        pytest.skip(f"running {arch} code needs qemu-user and that architecture's libc")
    try:
        Toolchain.find(arch)
    except UnsupportedError as error:
        pytest.skip(str(error))
    return prefix
