"""Rename a symbol of an ELF object, so that several models can be linked into one program."""

from __future__ import annotations

from onnxite.runtime.loader import SECTION, SYMBOL, SYMTAB, section_table

_GLOBAL_FUNCTION, _WEAK_FUNCTION = 0x12, 0x22
_VISIBLE, _HIDDEN = 0, 2


def renamed(elf: bytes, old: str, new: str, *, shared: bool) -> bytes:
    """A `shared` function may be in many libraries, which all use the first; another is hidden."""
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
