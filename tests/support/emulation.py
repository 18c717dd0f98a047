"""Running code for another CPU."""

import os
import shlex

import pytest

from benchmarks.c_driver import Driver, emulator
from onnxite.api import compile_with, recipe_of
from onnxite.errors import UnsupportedError
from onnxite.export.toolchain import Toolchain
from onnxite.target import TARGETS, host, host_features

# A command that runs any x86-64 program on an emulated CPU with every feature.
_X86_EMULATOR = shlex.split(os.environ.get("ONNXITE_TEST_X86_EMULATOR", ""))


def needs_to_run(arch):
    if (prefix := emulator(arch)) is None:
        pytest.skip(f"running {arch} code needs qemu-user and that architecture's libc")
    try:
        Toolchain.find(arch)
    except UnsupportedError as error:
        pytest.skip(str(error))
    return prefix


def runner(target, model, folder, **options):
    """A function from feeds to outputs. On this CPU, it also checks every access to memory."""
    wanted = TARGETS[target]
    if wanted.features <= host_features():
        compiled = compile_with(model, target=target, checked=True, threads=2, **options)
        return lambda feeds: list(compiled.run(feeds).values())
    if wanted.arch == host().arch and not _X86_EMULATOR:
        pytest.skip(f"this CPU is no {target}")
    prefix = needs_to_run(wanted.arch) or _X86_EMULATOR
    driver = Driver(recipe_of(model, target=target, **options).build(), folder)
    return lambda feeds: driver.run(feeds, prefix).outputs
