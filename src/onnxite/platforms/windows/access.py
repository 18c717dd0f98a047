"""Who may write in a folder, by its owner and its access list."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from onnxite.platforms.windows.api import BOOL, DWORD, POINTER, TEXT, failure, function

_SE_FILE_OBJECT, _OWNER_AND_DACL = 1, 0x5
_OWN_TOKEN, _TOKEN_USER = -4, 1
_DENYING_ACES, _ALLOWING_ACE = (1, 6, 10, 12), 0
_INHERIT_ONLY = 0x08
_ACE = struct.Struct("<BBHI")  # its type, flags, size and rights; its SID follows
_EVERYTHING = 0xFFFFFFFF

# FILE_DELETE_CHILD, WRITE_DAC, WRITE_OWNER and GENERIC_ALL.
_REPLACING = 0x40 | 0x40000 | 0x80000 | 0x10000000
# And FILE_ADD_FILE, FILE_ADD_SUBDIRECTORY, DELETE and GENERIC_WRITE.
_WRITING = _REPLACING | 0x2 | 0x4 | 0x10000 | 0x40000000
_TRUSTED = {
    "S-1-3-0",  # whoever creates a file
    "S-1-3-4",  # its owner
    "S-1-5-18",  # the system
    "S-1-5-32-544",  # administrators
    "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464",  # TrustedInstaller
}


def _sid(address: int) -> str:
    revision, count = ctypes.string_at(address, 2)
    content = ctypes.string_at(address, 8 + 4 * count)
    parts = revision, int.from_bytes(content[2:8]), *struct.unpack(f"<{count}I", content[8:])
    return "-".join(map(str, ("S", *parts)))


@cache
def _user() -> str:
    ask = function("advapi32", "GetTokenInformation", BOOL, POINTER, DWORD, POINTER, DWORD, POINTER)
    user = (POINTER * 16)()  # TOKEN_USER, with room for the SID that it points to
    if not ask(_OWN_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), ctypes.byref(DWORD())):
        raise failure("the process's token")
    return _sid(user[0] or 0)


def _grants(folder: Path, *, inherited: bool) -> Iterator[tuple[str, int]]:
    """Who has which rights; with `inherited`, over the files in it too."""
    ask = function("advapi32", "GetNamedSecurityInfoW", DWORD, TEXT, DWORD, DWORD, *[POINTER] * 5)
    owner, entries, whole = POINTER(), POINTER(), POINTER()
    places = ctypes.byref(owner), None, ctypes.byref(entries), None, ctypes.byref(whole)
    if code := ask(str(folder), _SE_FILE_OBJECT, _OWNER_AND_DACL, *places):
        raise failure(folder, code)
    try:
        if not (owner.value and entries.value):  # as on FAT, where all is open to everyone
            yield "", _EVERYTHING
            return
        yield _sid(owner.value), _EVERYTHING
        at = entries.value + 8
        for _ in range(ctypes.c_uint16.from_address(entries.value + 4).value):
            kind, flags, size, rights = _ACE.unpack(ctypes.string_at(at, _ACE.size))
            if kind not in _DENYING_ACES and (inherited or not flags & _INHERIT_ONLY):
                yield _sid(at + _ACE.size) if kind == _ALLOWING_ACE else "", rights
            at += size
    finally:
        function("kernel32", "LocalFree", POINTER, POINTER)(whole)


@contextmanager
def descriptor(text: str) -> Iterator[int]:
    """The address of a security descriptor, from its text in SDDL."""
    name = "ConvertStringSecurityDescriptorToSecurityDescriptorW"
    parse = function("advapi32", name, BOOL, TEXT, DWORD, POINTER, POINTER)
    if not parse(text, 1, ctypes.byref(parsed := POINTER()), None):
        raise failure(text)
    try:
        yield parsed.value or 0
    finally:
        function("kernel32", "LocalFree", POINTER, POINTER)(parsed)


def make_private(folder: Path) -> None:
    """Applications add themselves to what the folders of a profile inherit."""
    with descriptor("D:P" + "".join(f"(A;OICI;FA;;;{x})" for x in ("SY", "BA", _user()))) as access:
        attributes = (ctypes.c_uint64 * 3)(24, access)  # SECURITY_ATTRIBUTES: its own size first
        if not function("kernel32", "CreateDirectoryW", BOOL, TEXT, POINTER)(
            str(folder), attributes
        ):
            raise failure(folder)


def is_private(folder: Path) -> bool:
    outer = (who for who, may in _grants(folder.parent, inherited=False) if may & _REPLACING)
    inner = (who for who, may in _grants(folder, inherited=True) if may & _WRITING)
    return {*outer, *inner} <= {*_TRUSTED, _user()}
