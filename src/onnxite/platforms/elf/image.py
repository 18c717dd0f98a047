"""Map a relocatable ELF object into this process.

LLVM's own linker would do, but importing it takes longer than loading most models.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Sequence

from onnxite.errors import UnsupportedError
from onnxite.platforms.elf import reading
from onnxite.platforms.elf.reading import ALLOC, NOBITS, RELA, RELOCATION, WRITE
from onnxite.platforms.interface import CodePages

_X86_64 = 62
_CACHE_LINE = 64  # where sections start, or a loop's speed would vary with the number of stubs
_STUB_BYTES, _STUB_TARGET = 16, 8
# Jump through the address in the stub's second word, which also serves as the GOT entry.
_X86_STUB = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"
_ARM_STUB = struct.pack("<II", 0x58000050, 0xD61F0200)


def _external(name: str, libraries: Sequence[ctypes.CDLL]) -> int:
    for library in libraries:
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    raise UnsupportedError(f"the compiled code needs {name}, which this system's libc lacks")


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class ElfImage:
    def __init__(self, elf: bytes, memory: CodePages, libraries: Sequence[ctypes.CDLL]) -> None:
        self._is_x86 = struct.unpack_from("<H", elf, 18)[0] == _X86_64
        (_, sections), symbols = reading.section_table(elf), reading.symbols(elf)

        # Stubs, code and constants come first; writable data starts on a page of its own.
        places: dict[int, int] = {}
        end = code_end = _STUB_BYTES * len(symbols)
        for writable in (0, WRITE):
            code_end = end = _round_up(end, mmap.PAGESIZE) if writable else end
            for i, section in enumerate(sections):
                if section.flags & ALLOC and section.flags & WRITE == writable:
                    places[i] = _round_up(end, max(section.alignment, _CACHE_LINE))
                    end = places[i] + section.size
        pages = memory.code_pages(end)
        self._memory, self._base = memoryview(pages).cast("B"), ctypes.addressof(pages)
        for i, place in places.items():
            if sections[i].type != NOBITS:
                self._memory[place : place + sections[i].size] = sections[i].content(elf)

        self.addresses: dict[str, int] = {}
        offsets = []
        for i, (name, _, home, value, _) in enumerate(symbols):
            offsets.append(places[home] + value if home in places else _STUB_BYTES * i)
            address = _external(name, libraries) if name and not home else self._base + offsets[i]
            self.addresses[name] = address
            stub = (_X86_STUB if self._is_x86 else _ARM_STUB) + struct.pack("<Q", address)
            self._memory[_STUB_BYTES * i : _STUB_BYTES * (i + 1)] = stub

        relocate = self._relocate_x86 if self._is_x86 else self._relocate_arm
        for section in sections:
            if section.type == RELA and section.info in places:
                for at, kind, symbol, addend in RELOCATION.iter_unpack(section.content(elf)):
                    entry = _STUB_BYTES * symbol + _STUB_TARGET
                    relocate(
                        kind, places[section.info] + at, offsets[symbol] + addend, entry + addend
                    )

        memory.make_executable(self._base, code_end)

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
