"""The C templates beside this file."""

from __future__ import annotations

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
        static_library=linking.STATIC_LIBRARY.format(name="${name}"),
        library_flags=" ".join(linking.LIBRARY_FLAGS),
    )
