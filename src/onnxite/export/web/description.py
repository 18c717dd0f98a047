"""What the JavaScript must know of a program, as plain data."""

from __future__ import annotations

import base64
from string import Formatter
from typing import Any

from onnxite.dtypes import Array, as_dtype
from onnxite.errors import UnsupportedError
from onnxite.platforms.web import linking
from onnxite.runtime import abi
from onnxite.runtime.program import Program, StateInfo
from onnxite.runtime.signature import TensorInfo


def _array(element: str) -> str:
    """The typed array that holds it. A type that JavaScript lacks is carried as its bits."""
    dtype = as_dtype(element)
    bits = 8 * dtype.itemsize
    if dtype.is_float and not dtype.is_narrow:
        return f"Float{bits}Array"
    kind = "Int" if dtype.kind == "int" and not dtype.is_narrow else "Uint"
    return f"{'Big' * (bits == 64)}{kind}{bits}Array"


def _tensor(info: TensorInfo, side: str) -> dict[str, Any]:
    if not info.is_plain or as_dtype(info.element).kind == "handle":
        raise UnsupportedError(
            "only tensors of numbers, of a fixed rank, can cross into JavaScript: "
            f"not the {side} {info}"
        )
    dims = list(info.shape or ())
    return {"name": info.name, "type": info.element, "dims": dims, "array": _array(info.element)}


def _state(info: TensorInfo, state: StateInfo, default: Array | None) -> dict[str, Any]:
    return _tensor(info, "state") | {
        "stored": state.element,
        "storedArray": _array(state.element),
        "cuts": [cut._asdict() for cut in state.layout],
        "start": state.start if default is None else default.shape,
        "initial": None if default is None else base64.b64encode(default.tobytes()).decode(),
        "grows": state.grows,
        "forgets": state.forgets,
    }


def _message(message: str) -> list[str | int]:
    """Texts, and the positions of the values to quote between them."""
    parts: list[str | int] = []
    for text, field, _, _ in Formatter().parse(message):
        parts += [text, int(field)] if field else [text]
    return parts


def of(program: Program) -> dict[str, Any]:
    plan, defaults = program.plan, program.declared.defaults
    if plan.host_calls:
        calls = dict.fromkeys(call.origin or call.name for call in plan.host_calls)
        raise UnsupportedError(
            f"WebAssembly cannot hold host operators, which run in Python: {'; '.join(calls)}"
        )
    pairs, inputs = {x.input: x.output for x in plan.states}, plan.signature.inputs
    outputs, by_name = plan.signature.outputs, {x.name: x for x in inputs}
    records = abi.Context, abi.Slot, abi.Table, abi.Status
    return {
        "inputs": [_tensor(x, "input") for x in inputs if x.name not in pairs],
        "outputs": [_tensor(x, "output") for x in outputs if x.name not in pairs.values()],
        "states": [_state(by_name[x.input], x, defaults.get(x.input)) for x in plan.states],
        "slots": plan.slots,
        "checks": [_message(check.message) for check in plan.checks],
        "abi": {
            **{record.__name__: {x.name: x.value for x in record} for record in records},
            **{name: getattr(abi, name) for name in ("ENTRY", "RUNTIME_TABLE", "ALIGNMENT")},
            **{name: getattr(linking, name) for name in ("FIRST_PAGES", "STACK_BYTES")},
        },
    }
