"""WebAssembly in a JavaScript engine. The module in `export/web` is its operating system."""

from __future__ import annotations

from onnxite.platforms.interface import Guest, Joining, SystemCalls


def _system_calls(_: str) -> SystemCalls:
    from onnxite.platforms.web import system_calls

    return system_calls.CALLS


def _linking() -> Joining:
    from onnxite.platforms.web import linking

    return linking


WEB = Guest(
    name="web",
    title="WebAssembly",
    triple="{arch}-unknown-unknown",
    system_calls=_system_calls,
    linking=_linking,
)
