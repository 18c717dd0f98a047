"""A model's text and data as parts of C source, where they stay text and data."""

from __future__ import annotations

import re
from collections.abc import Iterable


def indented(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def string(text: str | bytes) -> str:
    """A C literal. `?` is escaped too, since it could start a trigraph."""
    escape = lambda match: b"\\%03o" % match[0][0]
    data = text.encode(errors="replace") if isinstance(text, str) else text
    content = re.sub(rb'[^ -~]|["\\?]', escape, data)
    return f'"{content.decode()}"'


def comment(text: str) -> str:
    harmless = re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", "_", text)
    return f"/* {harmless} */"
