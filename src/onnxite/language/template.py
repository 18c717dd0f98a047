"""A conversation as the text that a model was trained on, by the folder's chat template."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from onnxite.errors import InputError, ModelError
from onnxite.language.folder import Folder
from onnxite.language.text import needs_extra

Message = Mapping[str, Any]


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _source(folder: Folder, config: Mapping[str, Any]) -> str:
    source = folder.text("chat_template.jinja") or config.get("chat_template")
    if isinstance(source, list):
        named = (x for x in source if isinstance(x, dict) and x.get("name") == "default")
        source = next(named, {}).get("template")
    if not isinstance(source, str) or not source:
        raise ModelError(
            f"{folder.name!r} has no chat template, in chat_template.jinja or "
            "tokenizer_config.json: is it a model that was tuned for chat?"
        )
    return source


class ChatTemplate:
    """With the names and the options that transformers gives a template, and in a sandbox."""

    def __init__(self, folder: Folder) -> None:
        try:
            from jinja2.ext import Extension
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise needs_extra("jinja2") from None

        class Generation(Extension):
            """It marks the answers for training, and changes no text."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        self._folder = folder
        config = folder.json("tokenizer_config.json")
        source = _source(folder, config)
        names: dict[str, Any] = {"raise_exception": _refuse, "tools": None, "documents": None}
        names["strftime_now"] = lambda form: datetime.now().strftime(form)
        for key, value in (*folder.json("special_tokens_map.json").items(), *config.items()):
            token = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(token, str):
                names[key] = token
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
        )
        environment.filters["tojson"] = _to_json
        try:
            self._template = environment.from_string(source, names)
        except Exception as error:  # a syntax error, or one from folding its constants
            raise folder.error("the chat template", f"is broken: {error}") from error

    def render(self, messages: Sequence[Message]) -> str:
        """Up to where the assistant's answer starts."""
        if (
            not isinstance(messages, (list, tuple))
            or not messages
            or not all(
                isinstance(x, Mapping) and isinstance(x.get("role"), str) and len(x) > 1
                for x in messages
            )
        ):
            raise InputError('expected a list of messages like {"role": "user", "content": "Hi"}')
        try:
            return self._template.render(messages=list(messages), add_generation_prompt=True)
        except InputError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise self._folder.error("the chat template", f"failed: {error}") from error
