"""A model's states, as the fields of the templates in `streams/`."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate

from onnxite.dtypes import Array
from onnxite.export.interface import Interface, Member
from onnxite.export.literals import comment, indented, string
from onnxite.runtime import fleet
from onnxite.runtime.program import Program, StateInfo


def header_fields(interface: Interface) -> dict[str, object]:
    lines = (f"{interface.name}_state_{x.name}, {comment(repr(x.info))}" for x in interface.states)
    return {"states": indented(lines)}


def _braced(values: Iterable[object]) -> str:
    """C has no empty initializer."""
    return f"{{{', '.join(map(str, values)) or '{0}'}}}"


def _axis(interface: Interface, declared: int | str, start: int | tuple[str, int]) -> str:
    fixed = declared if isinstance(declared, int) else "NONE"
    if isinstance(start, int):
        return _braced([fixed, start, "NONE"])
    member = next(x.name for x in interface.inputs if x.info.name == start[0])
    return _braced([fixed, 0, f"offsetof({interface.name}_inputs, {member}.shape[{start[1]}])"])


def _record(
    interface: Interface, x: Member, state: StateInfo, first: int, default: Array | None
) -> str:
    start = state.start if default is None else default.shape
    fields = {
        "name": string(x.info.name),
        "type": string(x.info.type),
        "defaultData": "NULL" if default is None else string(default.tobytes()),
        "rank": x.rank,
        "cutCount": len(state.layout),
        "firstDimension": first,
        "grows": "NONE" if state.grows is None else state.grows,
        "itemSize": x.info.dtype.itemsize,
        "forgets": int(state.forgets),
        "storage": f"AS_{'DECLARED' if state.element == x.info.element else state.element.upper()}",
        "axes": _braced(_axis(interface, *sizes) for sizes in zip(x.shape, start, strict=True)),
        "cuts": _braced(map(_braced, state.layout)),
    }
    return _braced(f".{name} = {value}" for name, value in fields.items()) + ","


def glue_fields(interface: Interface, program: Program) -> dict[str, object]:
    plans, defaults = [x.plan for x in fleet.builds(program)], program.declared.defaults
    *firsts, dimensions = accumulate((x.rank for x in interface.states), initial=0)

    def table(states: Iterable[StateInfo]) -> list[str]:
        rows = zip(interface.states, states, firsts, strict=True)
        records = (_record(interface, x, s, first, defaults.get(s.input)) for x, s, first in rows)
        return ["{", *records, "},"]

    return {
        "state_count": len(interface.states),
        "state_dimensions": dimensions,
        "most_cuts": max([1, *[len(state.layout) for plan in plans for state in plan.states]]),
        "states": indented(line for plan in plans for line in table(plan.states)),
    }
