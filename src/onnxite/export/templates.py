"""The C templates beside this file."""

from __future__ import annotations

from importlib.resources import files
from string import Template

from onnxite.platforms.interface import Platform


def template(file: str, platform: Platform) -> str:
    """With the platform's fields filled in, and the model's left open."""
    linking = platform.linking()
    return Template((files(__package__) / f"{file}.in").read_text()).safe_substitute(
        platform=platform.title,
        system=linking.system_glue(),
        static_library=linking.STATIC_LIBRARY.format(name="${name}"),
        library_flags=" ".join(linking.LIBRARY_FLAGS),
    )
