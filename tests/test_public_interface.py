"""What has been released stays: each command's options, and each public function's parameters.

A line of `public_interface.txt` may gain optional parameters, and lines may be added.
"""

import inspect
import re
from pathlib import Path

import typer

import onnxite
from onnxite.cli import app
from onnxite.profiling.profile import Profile

LISTED = Path(__file__).with_name("public_interface.txt")


def commands(name, command):
    yield " ".join([name, *[flag for option in command.params for flag in option.opts]])
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub("<function .*?>", "...", str(bare))


def functions(name, value):
    """A class stands for its public methods."""
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield f"{name}{signature(value)}"
    elif inspect.isclass(value):
        for member in sorted(m for m in vars(value) if m[0] != "_" or m == "__call__"):
            yield from functions(f"{name}.{member}", getattr(value, member))


def interface():
    yield from commands("onnxite", typer.main.get_command(app))
    for module in (onnxite, onnxite.ops, onnxite.ops.scalar, onnxite.ort, onnxite.backend):
        for name in module.__all__:
            yield from functions(f"{module.__name__}.{name}", getattr(module, name))
    yield from functions("onnxite.ort.InferenceSession", onnxite.ort.InferenceSession.__init__)
    for method in (Profile.to_json, Profile.chrome_trace):
        yield from functions(f"onnxite.Model.profile().{method.__name__}", method)


def test_the_interface_is_the_one_listed():
    assert list(interface()) == LISTED.read_text().splitlines()
