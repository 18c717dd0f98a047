"""Read a relocatable ELF object's sections, and rename its symbols."""

from __future__ import annotations

import struct
from typing import NamedTuple

SYMTAB = 2
SYMBOL = struct.Struct("<IBBHQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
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


def section_table(elf: bytes) -> tuple[int, list[Section]]:
    """Where the table is, and what it holds."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    rows = _SECTION.iter_unpack(elf[table : table + count * _SECTION.size])
    return table, [Section(*row) for row in rows]


def renamed(elf: bytes, old: str, new: str, *, shared: bool) -> bytes:
    table, sections = section_table(elf)
    symtab = next(section for section in sections if section.type == SYMTAB)
    strtab = sections[symtab.link]
    strings = strtab.content(elf)
    grown = strings + new.encode() + b"\0"
    result = bytearray(elf + grown)
    moved = strtab._replace(offset=len(elf), size=len(grown))
    _SECTION.pack_into(result, table + _SECTION.size * symtab.link, *moved)
    kind = (_WEAK_FUNCTION, _VISIBLE) if shared else (_GLOBAL_FUNCTION, _HIDDEN)
    for i, (name_at, _, _, *place) in enumerate(SYMBOL.iter_unpack(symtab.content(elf))):
        if strings.startswith(old.encode() + b"\0", name_at):
            SYMBOL.pack_into(result, symtab.offset + SYMBOL.size * i, len(strings), *kind, *place)
    return bytes(result)
