"""Read an ELF file's sections and symbols, and rename those of a relocatable object."""

from __future__ import annotations

import struct
from typing import NamedTuple

SYMTAB, RELA, NOBITS, _DYNSYM = 2, 4, 8, 11
WRITE, ALLOC, EXECUTE = 1, 2, 4
GLOBAL = 0x10  # the least `info` of a symbol that is not local
RELOCATION = struct.Struct("<QIIq")
SYMBOL = struct.Struct("<IBBHQQ")
SECTION = struct.Struct("<IIQQQQIIQQ")
_GLOBAL_FUNCTION, _WEAK_FUNCTION = 0x12, 0x22
_VISIBLE, _HIDDEN = 0, 2


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def content(self, elf: bytes) -> bytes:
        return elf[self.offset : self.offset + self.size]


class Symbol(NamedTuple):
    name: str
    info: int
    section: int
    value: int
    size: int


def section_table(elf: bytes) -> tuple[int, list[Section]]:
    """Where the table is, and what it holds."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    rows = SECTION.iter_unpack(elf[table : table + count * SECTION.size])
    return table, [Section(*row) for row in rows]


def symbols(elf: bytes, kind: int = SYMTAB) -> list[Symbol]:
    _, sections = section_table(elf)
    table = next(section for section in sections if section.type == kind)
    strings = sections[table.link].content(elf)
    return [
        Symbol(strings[at : strings.index(0, at)].decode(), info, *place)
        for at, info, _, *place in SYMBOL.iter_unpack(table.content(elf))
    ]


def exported_functions(elf: bytes) -> set[str]:
    try:
        defined = (x for x in symbols(elf, _DYNSYM) if x.section)
        functions = {x.name for x in defined if x.info in (_GLOBAL_FUNCTION, _WEAK_FUNCTION)}
        return functions - {"_init", "_fini"}
    except (struct.error, StopIteration, IndexError, ValueError):
        return set()


def renamed(elf: bytes, old: str, new: str, *, shared: bool) -> bytes:
    table, sections = section_table(elf)
    symtab = next(section for section in sections if section.type == SYMTAB)
    strtab = sections[symtab.link]
    strings = strtab.content(elf)
    grown = strings + new.encode() + b"\0"
    result = bytearray(elf + grown)
    moved = strtab._replace(offset=len(elf), size=len(grown))
    SECTION.pack_into(result, table + SECTION.size * symtab.link, *moved)
    kind = (_WEAK_FUNCTION, _VISIBLE) if shared else (_GLOBAL_FUNCTION, _HIDDEN)
    for i, (name_at, _, _, *place) in enumerate(SYMBOL.iter_unpack(symtab.content(elf))):
        if strings.startswith(old.encode() + b"\0", name_at):
            SYMBOL.pack_into(result, symtab.offset + SYMBOL.size * i, len(strings), *kind, *place)
    return bytes(result)
