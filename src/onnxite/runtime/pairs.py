"""Which outputs go back into which inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from onnxite.errors import InputError

_REMEMBERS = ".*(?:state|cache|hidden|mem).*"
# An input's name, and what exporters call its next value.
_USUAL = (
    (r"past_key_values(.*)", r"present\1"),
    (r"(.*)past(.*)", r"\1present\2"),
    (r"(state|h|c)0?", r"\1N"),
    (r"(state|h|c)0?", r"\1n"),
    (r"(.+)", r"new_\1"),
    (r"(.+)", r"next_\1"),
    (r"(.+)", r"\1_next"),
    (r"(.+)_len", r"\1_next_len"),
    (rf"({_REMEMBERS}?)(?:_in)?", r"\1_out"),
    (rf"(?:in_)?({_REMEMBERS})", r"out_\1"),
)


def _usual_output(name: str, outputs: Sequence[str]) -> str | None:
    matches = ((re.fullmatch(pattern, name), form) for pattern, form in _USUAL)
    names = (match.expand(form) for match, form in matches if match)
    return next((other for other in names if other in outputs), None)


def state_pairs(
    state: Mapping[str, str] | bool, inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, str]:
    """The outputs' names by the inputs', in the order of the inputs."""
    if state is True:
        state = {name: output for name in inputs if (output := _usual_output(name, outputs))}
        if not state:
            raise InputError(
                f"no output of {list(outputs)} is named as the next value of an input of "
                f"{list(inputs)}: name the pairs, as in state={{'past': 'present'}}"
            )
    pairs = state or {}
    for name, output in pairs.items():
        if name not in inputs:
            raise InputError(f"state names the input {name!r}; the inputs are {list(inputs)}")
        if output not in outputs:
            raise InputError(f"state names the output {output!r}; the outputs are {list(outputs)}")
        if [*pairs.values()].count(output) > 1:
            raise InputError(f"state gives the output {output!r} to more than one input")
    return {name: pairs[name] for name in inputs if name in pairs}
