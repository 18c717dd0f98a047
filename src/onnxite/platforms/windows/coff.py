"""Windows' own formats: the objects that its linkers take, and the libraries that they make."""

from __future__ import annotations

import re
import struct

from onnxite.errors import UnsupportedError
from onnxite.platforms.elf import reading as elf

_AMD64 = 0x8664
_HEADER = struct.Struct("<HHIIIHH")
_SECTION = struct.Struct("<8sIIIIIIHHI")
_RELOCATION = struct.Struct("<IIH")
_SYMBOL = struct.Struct("<IIIhHBB")  # 0, its name's place, its value, section, type and class
_EXTERNAL, _STATIC = 2, 3
_REL32, _PC32, _PLT32 = 4, 2, 4
_ALIGN_64, _MANY_RELOCATIONS = 0x700000, 0x1000000
_MOST_COUNTED = 0xFFFF
_KINDS = {  # by ELF's flags
    elf.ALLOC | elf.EXECUTE: (b".text", 0x60000020),
    elf.ALLOC: (b".rdata", 0x40000040),
    elf.ALLOC | elf.WRITE: (b".bss", 0xC0000080),
}


def _relocated(code: bytes, index: int, content: bytearray) -> list[bytes]:
    """A section's relocations. Their addends go into its content, and count from a field's end."""
    tables = (x for x in elf.section_table(code)[1] if x.type == elf.RELA and x.info == index)
    records = []
    for table in tables:
        for at, kind, symbol, addend in elf.RELOCATION.iter_unpack(table.content(code)):
            if kind not in (_PC32, _PLT32):
                raise UnsupportedError(f"the compiled code has an unknown relocation, {kind}")
            struct.pack_into("<i", content, at, addend + 4)
            records.append(_RELOCATION.pack(at, symbol, _REL32))
    return records


def _symbols(code: bytes, numbers: dict[int, int]) -> tuple[int, bytes]:
    """How many there are, and their table with its names. Each keeps its position."""
    symbols, table, names = elf.symbols(code), bytearray(), bytearray(4)
    for symbol in symbols:
        is_global = symbol.info >= elf.GLOBAL
        section = numbers.get(symbol.section, 0 if is_global else -1)
        kind = _EXTERNAL if is_global else _STATIC
        table += _SYMBOL.pack(0, len(names), symbol.value, section, 0, kind, 0)
        names += f"{symbol.name or '$'}\0".encode()
    struct.pack_into("<I", names, 0, len(names))
    return len(symbols), bytes(table + names)


def from_elf(code: bytes) -> bytes:
    sections = {i: x for i, x in enumerate(elf.section_table(code)[1]) if x.flags & elf.ALLOC}
    start, rows, body = _HEADER.size + _SECTION.size * len(sections), [], bytearray()
    for index, section in sections.items():
        name, flags = _KINDS[section.flags & (elf.ALLOC | elf.WRITE | elf.EXECUTE)]
        content = bytearray(b"" if section.type == elf.NOBITS else section.content(code))
        records = _relocated(code, index, content)
        if len(records) >= _MOST_COUNTED:
            flags |= _MANY_RELOCATIONS
            records.insert(0, _RELOCATION.pack(len(records) + 1, 0, 0))
        at = start + len(body)
        places = at if content else 0, at + len(content) if records else 0, 0
        count = min(len(records), _MOST_COUNTED)
        rows.append(_SECTION.pack(name, 0, 0, section.size, *places, count, 0, flags | _ALIGN_64))
        body += content + b"".join(records)
    count, table = _symbols(code, {index: n for n, index in enumerate(sections, 1)})
    header = _HEADER.pack(_AMD64, len(rows), 0, start + len(body), count, 0, 0)
    return b"".join([header, *rows, body, table])


def _dll_exports(dll: bytes) -> set[str]:
    header = struct.unpack_from("<I", dll, 0x3C)[0] + 4
    _, count, _, _, _, optional_size, _ = _HEADER.unpack_from(dll, header)
    optional = header + _HEADER.size
    table = dll[optional + optional_size :][: count * _SECTION.size]

    def place(address: int) -> int:
        sections = _SECTION.iter_unpack(table)
        return int(next(address - x[2] + x[4] for x in sections if 0 <= address - x[2] < x[3]))

    exports = place(struct.unpack_from("<I", dll, optional + 112)[0])
    total, _, names = struct.unpack_from("<III", dll, exports + 24)
    starts = map(place, struct.unpack_from(f"<{total}I", dll, place(names)))
    return {dll[at : dll.index(0, at)].decode() for at in starts}


def exported_functions(library: bytes) -> set[str]:
    """Of a DLL or of its import library."""
    if library.startswith(b"!<arch>\n"):
        return {name.decode() for name in re.findall(rb"__imp_(\w+)", library)}
    try:
        return _dll_exports(library)
    except (struct.error, StopIteration, ValueError):
        return set()
