"""RE2's regular expressions, for Python's `re`."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import unicodedata

from onnxite.errors import ModelError, UnsupportedError

_Ranges = list[tuple[int, int]]

_POSIX = {
    "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "digit": "09",
    "cntrl": "\0\x1f\x7f\x7f", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~",
    "space": "\t\r  ", "upper": "AZ", "word": "09AZ__az", "xdigit": "09AFaf",
}  # fmt: skip
_PERL = {"d": _POSIX["digit"], "w": _POSIX["word"], "s": "\t\n\f\r  "}
_PIECE = re.compile(
    r"""\\Q(?P<quoted>.*?)(?:\\E|\Z) | \\(?P<p>[pP])(?:\{(?P<category>[^}]*)\}|(?P<letter>.))
    | \\x\{(?P<hex>[0-9a-fA-F]+)\} | \[:(?P<posix>\^?[a-z]+):\] | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_FLAGS = re.compile(r"\(\?([ims]*(?:-[ims]+)?)\)")
_OUTSIDE_A_CLASS = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\z": r"\Z"}


def _pairs(edges: str) -> _Ranges:
    return [(ord(low), ord(high)) for low, high in zip(edges[::2], edges[1::2], strict=True)]


@functools.cache
def _category(name: str) -> _Ranges:
    belongs = lambda code: name == "Any" or unicodedata.category(chr(code)).startswith(name)
    runs = (
        list(run) for inside, run in itertools.groupby(range(sys.maxunicode + 1), belongs) if inside
    )
    ranges = [(run[0], run[-1]) for run in runs]
    if not ranges:
        raise UnsupportedError(f"the Unicode class {name!r} is not supported")
    return ranges


def _members(ranges: _Ranges, negated: bool) -> str:
    """The inside of a character class."""
    if negated:
        lows, highs = (
            [0, *[b + 1 for _, b in ranges]],
            [*[a - 1 for a, _ in ranges], sys.maxunicode],
        )
        ranges = [(low, high) for low, high in zip(lows, highs, strict=True) if low <= high]
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


def _named_class(piece: re.Match[str]) -> str | None:
    text = piece[0]
    if piece["p"]:
        name = piece["category"] or piece["letter"] or "?"
        return _members(_category(name.lstrip("^")), name.startswith("^") != (piece["p"] == "P"))
    if piece["posix"] and (edges := _POSIX.get(piece["posix"].lstrip("^"))):
        return _members(_pairs(edges), piece["posix"].startswith("^"))
    if len(text) == 2 and text[1].lower() in _PERL:
        return _members(_pairs(_PERL[text[1].lower()]), text[1].isupper())
    return None


def _translate(pattern: str) -> str:
    parts: list[str] = []
    scopes: list[list[str]] = [[]]  # for each open group, the flags set within it so far
    opened, position = None, 0  # where the members of the current class begin
    while piece := _PIECE.match(pattern, position):
        text, start, position = piece[0], position, piece.end()
        if (members := _named_class(piece)) is not None:
            text = f"[{members}]" if opened is None else members
        elif piece["hex"]:
            text = f"\\U{int(piece['hex'], 16):08x}"
        elif piece["quoted"] is not None:
            text = re.escape(piece["quoted"])
        elif opened is not None:
            if text == "]" and start > opened:
                opened = None
            elif text in ("[", "&", "|", "~"):
                text = "\\" + text
        elif text == "[":
            opened = position + pattern.startswith("^", position)
        elif flags := _FLAGS.match(pattern, start):  # Python takes them only around a group
            text, position = f"(?{flags[1]}:", flags.end()
            scopes[-1].append(text)
        elif text == "(":
            scopes.append([])
            if re.match(r"\?<\w", pattern[position:]):
                text, position = "(?P", position + 1
        elif text == ")" and len(scopes) > 1:
            text *= 1 + len(scopes.pop())
        elif text == "|":
            text = ")" * len(scopes[-1]) + "|" + "".join(scopes[-1])
        elif text == "$" and "(?m" not in pattern:
            text = r"\Z"
        else:
            text = _OUTSIDE_A_CLASS.get(text, text)
        parts.append(text)
    return "".join(parts) + ")" * len(scopes[0])


@functools.lru_cache
def compiled_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(_translate(pattern))
    except (re.error, OverflowError) as error:
        raise ModelError(f"{pattern!r} is no regular expression: {error}") from None
