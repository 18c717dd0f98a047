"""Map a relocatable ELF object into this process.

LLVM's own linker would do, but importing it takes longer than loading most models.
"""

from __future__ import annotations

import ctypes
import mmap
import struct

from onnxite.errors import UnsupportedError
from onnxite.platforms.linux.elf import SYMBOL, SYMTAB, section_table
from onnxite.platforms.linux.libc import libc, libm
from onnxite.platforms.linux.memory import make_executable

_X86_64 = 62
_RELA, _NOBITS = 4, 8
_WRITE, _ALLOC = 1, 2
_CACHE_LINE = 64  # where sections start, or a loop's speed would vary with the number of stubs
_STUB_BYTES, _STUB_TARGET = 16, 8
# Jump through the address in the stub's second word, which also serves as the GOT entry.
_X86_STUB = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"
_ARM_STUB = struct.pack("<II", 0x58000050, 0xD61F0200)


def _external(name: str) -> int:
    for library in (libc(), libm()):
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    raise UnsupportedError(f"the compiled code needs {name}, which this system's libc lacks")


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class _Image:
    def __init__(self, elf: bytes) -> None:
        self._is_x86 = struct.unpack_from("<H", elf, 18)[0] == _X86_64
        _, sections = section_table(elf)
        symtab = next(section for section in sections if section.type == SYMTAB)
        symbols = list(SYMBOL.iter_unpack(symtab.content(elf)))
        strings = sections[symtab.link].content(elf)

        # Stubs, code and constants come first; writable data starts on a page of its own.
        places: dict[int, int] = {}
        end = code_end = _STUB_BYTES * len(symbols)
        for writable in (0, _WRITE):
            code_end = end = _round_up(end, mmap.PAGESIZE) if writable else end
            for i, section in enumerate(sections):
                if section.flags & _ALLOC and section.flags & _WRITE == writable:
                    places[i] = _round_up(end, max(section.alignment, _CACHE_LINE))
                    end = places[i] + section.size
        self._memory = mmap.mmap(-1, end, flags=mmap.MAP_PRIVATE)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for i, place in places.items():
            if sections[i].type != _NOBITS:
                self._memory[place : place + sections[i].size] = sections[i].content(elf)

        self.addresses: dict[str, int] = {}
        offsets = []
        for i, (name_at, _, _, home, value, _) in enumerate(symbols):
            name = strings[name_at : strings.index(0, name_at)].decode()
            offsets.append(places[home] + value if home in places else _STUB_BYTES * i)
            address = _external(name) if name and not home else self._base + offsets[i]
            self.addresses[name] = address
            stub = (_X86_STUB if self._is_x86 else _ARM_STUB) + struct.pack("<Q", address)
            self._memory[_STUB_BYTES * i : _STUB_BYTES * (i + 1)] = stub

        relocate = self._relocate_x86 if self._is_x86 else self._relocate_arm
        for section in sections:
            if section.type == _RELA and section.info in places:
                for at, kind, symbol, addend in struct.iter_unpack("<QIIq", section.content(elf)):
                    entry = _STUB_BYTES * symbol + _STUB_TARGET
                    relocate(
                        kind, places[section.info] + at, offsets[symbol] + addend, entry + addend
                    )

        make_executable(self._base, code_end)

    def _relocate_x86(self, kind: int, at: int, to: int, got_entry: int) -> None:
        if kind in (2, 4):  # PC32, PLT32
            struct.pack_into("<i", self._memory, at, to - at)
        elif kind in (9, 41, 42):  # GOTPCREL and its relaxable forms
            struct.pack_into("<i", self._memory, at, got_entry - at)
        else:
            raise UnsupportedError(f"the compiled code has an unknown relocation, {kind}")

    def _relocate_arm(self, kind: int, at: int, to: int, got_entry: int) -> None:
        low_bits_scale = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}
        if kind in (311, 312):  # ADR_GOT_PAGE, LD64_GOT_LO12_NC
            to = got_entry
        if kind in (275, 311):  # ADR_PREL_PG_HI21
            pages = (to >> 12) - (at >> 12)
            bits = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        elif kind in low_bits_scale:  # ADD_ABS_LO12_NC, LDST*_ABS_LO12_NC
            bits = (to & 0xFFF) >> low_bits_scale[kind] << 10
        elif kind in (282, 283):  # JUMP26, CALL26
            bits = (to - at) >> 2 & 0x3FFFFFF
        elif kind == 261:  # PREL32
            bits = (to - at) & 0xFFFFFFFF
        else:
            raise UnsupportedError(f"the compiled code has an unknown relocation, {kind}")
        struct.pack_into(
            "<I", self._memory, at, struct.unpack_from("<I", self._memory, at)[0] | bits
        )


def load(elf: bytes) -> _Image:
    return _Image(elf)
