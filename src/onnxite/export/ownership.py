"""Whether a file is one that an export wrote, told from its content: an export keeps no list."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from onnxite.export.templates import public_functions, template
from onnxite.platforms.interface import Platform
from onnxite.runtime import abi, artifact

_STAMP_BYTES = 32
_ARCHIVE = b"!<arch>\n"
_MEMBER = re.compile(rb"(.{16}).{32}(\d[\d ]{9})`\n")  # its name and size
_STRUCT_LINES = r"(?:    /\* .* \*/\n    struct \{ .* \} \w+;\n|    char none; /\* .* \*/\n)*"
# What each field of a template may have been filled with. Whole lines include their ends.
_FIELDS = {
    "name": r"\w+",
    "arch": r"\w+",
    "inputs": _STRUCT_LINES,
    "outputs": _STRUCT_LINES,
    "states": r"(?:    \w+, /\* .* \*/\n)+",
    "fill": r"""(?:(?:    (?:const int64_t \w+ = (?:1|argc > 2 \? atoll\(argv\[2\]\) : 256)"""
    r"""|in\.\w+\.shape\[\d+\] = \w+"""
    r"""|in\.\w+\.data = calloc\((?:1|count\([\w.]+, \d+\)), sizeof\([\w ]+\)\));)?\n)+""",
    "show": r"""(?: {8}show\("\w+", [\w.]+, \d+, count\([\w.]+, \d+\) \? [\w.]+\[0\] : 0\);\n)*""",
    "free": r"(?:(?:    free\(\(void \*\)in\.\w+\.data\);)?\n)+",
}


def stamp_of(weights: memoryview) -> str:
    """What follows the weights in their file."""
    return hashlib.sha256(weights).hexdigest()[:_STAMP_BYTES]


def _forms(file: str, platform: Platform) -> list[str]:
    """An export with states may replace one without, and the other way round."""
    return [template(file, platform, has_state=has_state) for has_state in (False, True)]


def _pattern(form: str) -> str:
    pieces = re.split(r"\$\{(\w+)\}\n?", form)
    return "".join(_FIELDS[x] if i % 2 else re.escape(x) for i, x in enumerate(pieces))


def is_unedited(file: str, platform: Platform, path: Path) -> bool:
    text = path.read_text("latin-1")
    return any(re.fullmatch(_pattern(form), text) for form in _forms(file, platform))


def began_as_example(platform: Platform, path: Path) -> bool:
    """Edited or not."""
    first_line = _pattern(template("example.c", platform, has_state=False).partition("\n")[0])
    return re.match(first_line, path.read_text("latin-1")) is not None


def is_weights(path: Path) -> bool:
    content = memoryview(artifact.mapped(path))
    stamp = bytes(content[-_STAMP_BYTES:])
    return stamp.isalnum() and stamp == stamp_of(content[:-_STAMP_BYTES]).encode()


def is_static_library(path: Path) -> bool:
    """One to which the user has added members is theirs."""
    content, members, at = artifact.mapped(path), set(), len(_ARCHIVE)
    while header := _MEMBER.match(content, at):
        members.add(re.sub(rb"^kernels\d+", b"kernels", header[1].rstrip(b" /")))
        at = header.end() + (int(header[2]) + 1) // 2 * 2
    is_alike = members - {b""} == {b"glue.o", b"kernels.o", b"runtime.o"}  # the index has no name
    return is_alike and content.find(abi.ENTRY.encode()) >= 0


def is_shared_library(name: str, platform: Platform, path: Path) -> bool:
    """One that the user has linked again, with functions of their own, is theirs."""
    interfaces = [public_functions(name, platform, has_state=x) for x in (False, True)]
    functions = platform.linking().exported_functions(path.read_bytes())
    runtimes = {function for function in functions if function.startswith(abi.RUNTIME_TABLE)}
    return len(runtimes) == 1 and functions - runtimes in interfaces
