"""The C text of an export, from the templates beside this file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib.resources import files
from string import Formatter, Template

from onnxite import platforms
from onnxite.errors import UnsupportedError
from onnxite.export import states
from onnxite.export.interface import Interface, Member, distinct
from onnxite.export.literals import comment, indented, string
from onnxite.export.templates import template
from onnxite.runtime import abi, fleet
from onnxite.runtime.program import Build, Program
from onnxite.target.features import FEATURES, Cpuid

_EXAMPLE_SIZE = "argc > 2 ? atoll(argv[2]) : 256"  # 256 suits the strides of most networks


def _filled(file: str, program: Program, **values: object) -> str:
    text = template(file, platforms.named(program.platform), has_state=bool(program.plan.states))
    return Template(text).substitute(values)


def _struct(members: Sequence[Member], qualifier: str) -> str:
    def declaration(member: Member) -> str:
        shape = f" int64_t shape[{member.rank}];" if member.rank else ""
        return f"struct {{ {qualifier}{member.element} *data;{shape} }} {member.name};"

    lines = [line for x in members for line in (comment(repr(x.info)), declaration(x))]
    return indented(lines or ["char none; /* C has no empty struct */"])


def header(interface: Interface, program: Program) -> str:
    return _filled(
        "header.h",
        program,
        name=interface.name,
        arch=program.arch,
        inputs=_struct(interface.inputs, "const "),
        outputs=_struct(interface.outputs, ""),
        **states.header_fields(interface),
    )


def _message(message: str) -> str:
    """A Python format string for the glue, where value `i` is the two bytes 1 and `i` + 1."""
    parts = Formatter().parse(message)
    return string(
        "".join(
            re.sub("[\0\1]", "?", text) + (f"\1{int(field) + 1:c}" if field else "")
            for text, field, _, _ in parts
        )
    )


def _ports(struct: str, members: Sequence[Member]) -> str:
    def port(x: Member) -> str:
        data = f"offsetof({struct}, {x.name}.data)"
        shape = f"offsetof({struct}, {x.name}.shape)" if x.rank else "0"
        return f"{{{string(x.info.name)}, {data}, {shape}, {x.rank}}},"

    return indented(map(port, members))


def _cpu_test(feature: str) -> str:
    test = FEATURES[feature]
    function = "hasCpuid" if isinstance(test, Cpuid) else "hasHwcap"
    return f'if (!{function}({", ".join(map(hex, test))})) return "{feature}";'


def _build_parts(index: int, build: Build, entry: str) -> str:
    if unknown := set(build.features) - FEATURES.keys():
        raise UnsupportedError(f"a C library cannot test a CPU for {', '.join(sorted(unknown))}")
    return Template((files(__package__) / "build.c.in").read_text()).substitute(
        index=index,
        entry=entry,
        checks=indented(f"{_message(check.message)}," for check in build.plan.checks),
        cpu_tests=indented(map(_cpu_test, build.features)),
    )


def glue(
    interface: Interface, program: Program, *, entries: Sequence[str], runtime: str, stamp: str
) -> str:
    """`entries` are the functions of the program's builds."""
    builds = fleet.builds(program)
    name, records = interface.name, (abi.Context, abi.Slot, abi.Table, abi.Status)
    return _filled(
        "glue.c",
        program,
        name=name,
        runtime=runtime,
        stamp=string(stamp),
        weights_size=program.weights.size,
        abi=indented(f"{r.__name__.upper()}_{x.name} = {x.value}," for r in records for x in r),
        slots=max(build.plan.slots for build in builds),
        input_count=len(interface.inputs),
        output_count=len(interface.outputs),
        dimensions=sum(member.rank for member in interface.outputs),
        inputs=_ports(f"{name}_inputs", interface.inputs),
        outputs=_ports(f"{name}_outputs", interface.outputs),
        build_count=len(builds),
        build_parts="\n".join(_build_parts(i, x, entries[i]) for i, x in enumerate(builds)),
        builds=indented(
            f"{{{entries[i]}, missingFeature{i}, checkMessages{i}, {x.weights_start}ull}},"
            for i, x in enumerate(builds)
        ),
        **states.glue_fields(interface, program),
    )


def example(interface: Interface, program: Program) -> str:
    sizes: dict[str, str] = {}
    for member in interface.inputs:
        symbols = [dim for dim in member.shape if isinstance(dim, str)]
        for position, symbol in enumerate(symbols):
            is_batch = position == 0 and member.rank > 1
            sizes.setdefault(symbol, "1" if is_batch else _EXAMPLE_SIZE)
    names = dict(zip(sizes, distinct((f"n_{symbol}" for symbol in sizes), "n"), strict=True))

    fill = [f"const int64_t {names[symbol]} = {size};" for symbol, size in sizes.items()]
    for x in interface.inputs:
        dims = [names[dim] if isinstance(dim, str) else str(dim) for dim in x.shape]
        fill += [f"in.{x.name}.shape[{axis}] = {dim};" for axis, dim in enumerate(dims)]
        count = f"count(in.{x.name}.shape, {x.rank})" if x.rank else "1"
        fill.append(f"in.{x.name}.data = calloc({count}, sizeof({x.element}));")
    show = []
    for x in interface.outputs:
        shape = f"out.{x.name}.shape" if x.rank else "NULL"
        first = f"count({shape}, {x.rank}) ? out.{x.name}.data[0] : 0"
        show.append(f'    show("{x.name}", {shape}, {x.rank}, {first});')
    return _filled(
        "example.c",
        program,
        name=interface.name,
        fill=indented(fill),
        show=indented(show),
        free=indented(f"free((void *)in.{x.name}.data);" for x in interface.inputs),
    )
