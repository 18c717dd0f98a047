"""Regular expressions, which ONNX gives in RE2's syntax. They match in linear time."""

from __future__ import annotations

import functools
from typing import Any

from onnxite.errors import ModelError


@functools.lru_cache
def compiled_pattern(pattern: str) -> Any:
    """Of the matches at one place it takes the longest, as ONNX Runtime's tokenizer does."""
    import re2  # few models need it

    options = re2.Options()
    options.log_errors, options.longest_match, options.never_capture = False, True, True
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ModelError(f"{pattern!r} is no regular expression: {cause}") from None
