"""The script, its types and its page, from the files beside this one.

A model's names enter them only as JSON, in ASCII.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

_PARTS = "math", "heap", "files", "threads", "machine", "tensors", "streams", "model"


def _read(file: str) -> str:
    return (files(__package__) / file).read_text("utf-8")


def script(facts: Mapping[str, Any]) -> str:
    fields = "".join(f"  {name}: {json.dumps(value)},\n" for name, value in facts.items())
    parts = (_read(f"{part}.js") for part in _PARTS)
    return "\n".join([f"const MODEL = {{\n{fields}}};\n", *parts])


def _interface(name: str, tensors: Sequence[Mapping[str, Any]], kind: str) -> str:
    members = "".join(f"  {json.dumps(x['name'])}: {kind}<{x['array']}>;\n" for x in tensors)
    return f"export interface {name} {{\n{members}}}\n"


def types(facts: Mapping[str, Any]) -> str:
    return "\n".join(
        [
            _interface("Inputs", facts["inputs"], "Feed"),
            _interface("Outputs", facts["outputs"], "Tensor"),
            _interface("States", facts["states"], "Feed"),
            _read("types.d.ts"),
        ]
    )


def page(name: str) -> str:
    """`name` has been checked, and holds nothing that HTML or a URL would interpret."""
    return _read("page.html").replace("@NAME@", name)
