"""Regular expressions, by RE2 as the spec asks. Only a model that has a pattern imports it."""

from __future__ import annotations

import functools
from typing import Any

from onnxite.errors import ModelError


@functools.lru_cache
def compiled_pattern(pattern: str, *, longest: bool = False) -> Any:
    """With `longest`, that is the alternative that wins; otherwise it is the first."""
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors = longest, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ModelError(f"{pattern!r} is no regular expression: {cause}") from None
