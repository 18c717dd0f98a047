"""Join relocatable ELF objects into one, as `ld -r` does."""

from __future__ import annotations

import struct
from collections.abc import Container, Sequence

from onnxite.platforms.elf import reading
from onnxite.platforms.elf.reading import (
    ALLOC,
    EXECUTE,
    GLOBAL,
    NOBITS,
    RELA,
    RELOCATION,
    SECTION,
    SYMBOL,
    SYMTAB,
    WRITE,
    Section,
    section_table,
)

_PROGBITS, _STRTAB, _LINKS_INFO = 1, 3, 0x40
_FUNCTION, _SECTION_SYMBOL = 2, 3
_HEADER_BYTES = 64
_ALIGNMENT = 64  # of each object's code, so that a loop's speed does not depend on its neighbours
_TEXT, _CONSTANTS, _ZEROS = 1, 2, 3  # the joined sections, which are also their symbols' numbers


class _Joined:
    def __init__(self) -> None:
        self.contents = {number: bytearray() for number in (_TEXT, _CONSTANTS, _ZEROS)}
        self.defined: dict[str, tuple[int, int]] = {}  # a section and an offset
        self.functions: list[tuple[str, int, int]] = []  # with an offset and a size
        # By section: where, the kind, a name or a place, and what is added to that.
        self.relocations: dict[int, list[tuple[int, int, str | tuple[int, int], int]]] = {
            _TEXT: [],
            _CONSTANTS: [],
        }

    def _placed(self, section: Section, elf: bytes) -> tuple[int, int]:
        is_zeros = section.type == NOBITS
        assert is_zeros or not section.flags & WRITE, "modules have no initialized data"
        number = _ZEROS if is_zeros else _TEXT if section.flags & EXECUTE else _CONSTANTS
        content = self.contents[number]
        content += bytes(
            -len(content) % (_ALIGNMENT if number == _TEXT else section.alignment or 1)
        )
        start = len(content)
        content += bytes(section.size) if is_zeros else section.content(elf)
        return number, start

    def add(self, elf: bytes) -> None:
        _, sections = section_table(elf)
        places = {i: self._placed(x, elf) for i, x in enumerate(sections) if x.flags & ALLOC}
        symbols = list[str | tuple[int, int]]()
        for name, info, home, value, size in reading.symbols(elf):
            if home not in places:
                symbols.append(name)
                continue
            place = places[home][0], places[home][1] + value
            # Every object that uses a global defines it, and the first one counts.
            symbols.append(self.defined.setdefault(name, place) if info >= GLOBAL else place)
            if info % GLOBAL == _FUNCTION:
                self.functions.append((name, place[1], size))
        for section in (x for x in sections if x.type == RELA and x.info in places):
            number, start = places[section.info]
            for at, kind, symbol, addend in RELOCATION.iter_unpack(section.content(elf)):
                self.relocations[number].append((start + at, kind, symbols[symbol], addend))


def joined(objects: Sequence[bytes], exported: Container[str]) -> bytes:
    """They find one another's functions by name. Only the `exported` ones stay visible."""
    whole, strings = _Joined(), bytearray(1)
    for elf in objects:
        whole.add(elf)

    def named(name: str) -> int:
        strings.extend(name.encode() + b"\0")
        return len(strings) - len(name.encode()) - 1

    symbols = [(0, 0, 0, 0, 0, 0), *[(0, _SECTION_SYMBOL, 0, n, 0, 0) for n in whole.contents]]
    for name, at, size in sorted(whole.functions, key=lambda function: function[0] in exported):
        symbols.append((named(name), _FUNCTION + GLOBAL * (name in exported), 0, _TEXT, at, size))
    first_global = sum(symbol[1] < GLOBAL for symbol in symbols)
    outside: dict[str, int] = {}
    tables = {number: bytearray() for number in whole.relocations}
    for number, relocations in whole.relocations.items():
        for at, kind, to, addend in relocations:
            to = whole.defined.get(to, to) if isinstance(to, str) else to
            if isinstance(to, str) and to not in outside:
                outside[to] = len(symbols)
                symbols.append((named(to), GLOBAL, 0, 0, 0, 0))
            symbol, offset = (outside[to], 0) if isinstance(to, str) else to
            tables[number] += RELOCATION.pack(at, kind, symbol, addend + offset)

    symtab, strtab, size = 7, 8, RELOCATION.size
    table = b"".join(SYMBOL.pack(*symbol) for symbol in symbols)
    parts: list[
        tuple[str, int, int, bytes | bytearray, int, int, int]
    ] = [  # a name, a type, flags, the content, a link, further information, an entry's size
        (".text", _PROGBITS, ALLOC | EXECUTE, whole.contents[_TEXT], 0, 0, 0),
        (".rodata", _PROGBITS, ALLOC, whole.contents[_CONSTANTS], 0, 0, 0),
        (".bss", NOBITS, ALLOC | WRITE, whole.contents[_ZEROS], 0, 0, 0),
        (".rela.text", RELA, _LINKS_INFO, tables[_TEXT], symtab, _TEXT, size),
        (".rela.rodata", RELA, _LINKS_INFO, tables[_CONSTANTS], symtab, _CONSTANTS, size),
        (".note.GNU-stack", _PROGBITS, 0, b"", 0, 0, 0),  # it needs no executable stack
        (".symtab", SYMTAB, 0, table, strtab, first_global, SYMBOL.size),
        (".strtab", _STRTAB, 0, strings, 0, 0, 0),
    ]
    names = [named(part[0]) for part in parts]
    file, rows = bytearray(objects[0][:_HEADER_BYTES]), [bytes(SECTION.size)]
    for name_at, (_, kind, flags, content, link, info, each) in zip(names, parts, strict=True):
        alignment = _ALIGNMENT if flags & ALLOC else 8 if each else 1
        file += bytes(-len(file) % alignment)
        place = len(file), len(content)
        rows.append(SECTION.pack(name_at, kind, flags, 0, *place, link, info, alignment, each))
        file += b"" if kind == NOBITS else content
    file += bytes(-len(file) % 8)
    struct.pack_into("<Q", file, 40, len(file))
    struct.pack_into("<HH", file, 60, len(rows), strtab)
    return bytes(file + b"".join(rows))
