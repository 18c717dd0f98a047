"""The C templates beside this file."""

from __future__ import annotations

import re
from importlib.resources import files
from string import Template

from onnxite.platforms.interface import Platform


def template(file: str, platform: Platform, *, has_state: bool) -> str:
    """With the calls that run it and the platform's fields filled in, and the model's left open."""
    linking, here = platform.linking(), files(__package__)
    calls = here / ("streams" if has_state else "plain") / f"{file}.in"
    return Template((here / f"{file}.in").read_text()).safe_substitute(
        calls=calls.read_text().removesuffix("\n"),
        platform=platform.title,
        system=linking.system_glue(),
        advice=linking.ADVICE.format(name="${name}"),
        example_libraries=linking.EXAMPLE_LIBRARIES.format(name="${name}"),
    )


def public_functions(name: str, platform: Platform, *, has_state: bool) -> set[str]:
    header = template("header.h", platform, has_state=has_state)
    return {name + suffix for suffix in re.findall(r"\$\{name\}(_\w+)\(", header)}
