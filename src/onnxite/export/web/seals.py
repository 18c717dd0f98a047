"""Each file of code ends with a digest of the rest, which tells that an export wrote it."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

_DIGITS = 32
_SECTION = b"onnxite"
# A custom section: its kind, its size, and its name with that name's size.
_SECTION_HEAD = bytes([0, 1 + len(_SECTION) + _DIGITS, len(_SECTION)]) + _SECTION
_LABEL = "Written by Onnxite: "
_SEAL = re.compile(
    b"(?:%b|(?://|<!--) %b)([0-9a-f]{%d})(?:(?: -->)?\n)?"
    % (re.escape(_SECTION_HEAD), _LABEL.encode(), _DIGITS)
)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


def sealed_module(code: bytes) -> bytes:
    return code + _SECTION_HEAD + _digest(code).encode()


def seal_of(module: bytes) -> str:
    return module[-_DIGITS:].decode()


def sealed_text(text: str, comment: str) -> bytes:
    """`comment` is the language's, with `{}` for its words."""
    return f"{text}{comment.format(_LABEL + _digest(text.encode()))}\n".encode()


def has_seal(path: Path) -> bool:
    """Edited or not."""
    return _SEAL.search(path.read_bytes()) is not None


def is_intact(path: Path) -> bool:
    content = path.read_bytes()
    return any(
        seal.end() == len(content) and seal[1].decode() == _digest(content[: seal.start()])
        for seal in _SEAL.finditer(content)
    )
