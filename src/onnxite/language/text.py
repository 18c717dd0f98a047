"""Text to tokens and back, with the folder's tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxite.errors import InputError, UnsupportedError
from onnxite.language.folder import Folder

_FILE = "tokenizer.json"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def needs_extra(package: str) -> UnsupportedError:
    return UnsupportedError(f"text needs {package}: pip install 'tokenizers<1' jinja2")


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        try:
            import tokenizers
        except ImportError:
            raise needs_extra("tokenizers") from None
        if not tokenizers.__version__.startswith("0."):
            raise needs_extra("a tokenizers before version 1")
        if (content := folder.text(_FILE)) is None:
            raise folder.error(_FILE, "is missing, and text needs it")
        try:
            self._inner = tokenizers.Tokenizer.from_str(content)
        except Exception as error:  # it raises nothing more exact
            raise folder.error(_FILE, f"is not a tokenizer: {error}") from error
        self._inner.no_truncation()
        self._inner.no_padding()

    def encode(self, text: str, *, adds_special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        return list(self._inner.encode(text, add_special_tokens=adds_special).ids)

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as it comes. A character that spans tokens is held back until it is whole."""
        # A token's text depends on the one before it, for spaces: so that stays in the window.
        window: list[int] = []
        shown, shown_text, text = 0, "", ""
        for token in tokens:
            window.append(token)
            text = self._inner.decode(window)
            if len(text) > len(shown_text) and not text.endswith(_INCOMPLETE):
                yield text[len(shown_text) :]
                del window[:shown]
                shown = len(window)
                text = shown_text = self._inner.decode(window)
        if rest := text[len(shown_text) :]:
            yield rest
