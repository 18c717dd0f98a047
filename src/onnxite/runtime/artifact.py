"""A program as one file, which docs/artifact-format.md describes."""

from __future__ import annotations

import dataclasses
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from onnxite import platforms
from onnxite.errors import InputError, ModelError, UnsupportedError
from onnxite.platforms.interface import FilePath, temporary_beside
from onnxite.runtime.encoding import decode, encode, saved_fields
from onnxite.runtime.fleet import for_this_cpu
from onnxite.runtime.program import HUGE_PAGE, Program, allocate_weights, weights_alignment
from onnxite.runtime.watch import Watch
from onnxite.target import host_features

FORMAT = 2
MAGIC = b"\x89OXT\r\n\x1a\n"
# The magic, the format, and the checksum of all up to the padding.
_OPENING = struct.Struct("<8sII")
_LAYOUT = struct.Struct("<5Q")
_TEXT_START = _OPENING.size + _LAYOUT.size


class _Layout(NamedTuple):
    text_size: int
    data_size: int
    weights_start: int
    weights_size: int
    weights_checksum: int


def has_magic(path: FilePath) -> bool:
    """Whether the file starts as an artifact does."""
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def is_artifact(path: FilePath) -> bool:
    """By its name or its first bytes. Whatever opens it will report a file that cannot be read."""
    with suppress(OSError, ValueError):
        return os.fspath(path).endswith(".oxt") or (os.path.isfile(path) and has_magic(path))
    return False


def check_weights(program: Program) -> int:
    """Their checksum. Weights that are damaged must not be passed on under a new one."""
    if program.watch:
        program.watch.check()
    checksum = zlib.crc32(program.weights.data)
    if program.weights_file is not None and checksum != program.weights_file[1]:
        raise ModelError(f"{program.weights_file[0]} is damaged: its weights fail the checksum")
    return checksum


def front(program: Program, weights_checksum: int) -> bytes:
    """All that comes before the weights."""
    names = (name for name in saved_fields(program) if name != "weights")
    text, data = encode({name: getattr(program, name) for name in names})
    weights = program.weights
    padding = -(_TEXT_START + len(text) + len(data)) % weights_alignment(weights.size)
    start = _TEXT_START + len(text) + len(data) + padding
    layout = _LAYOUT.pack(len(text), len(data), start, weights.size, weights_checksum)
    head = layout + text + data
    return _OPENING.pack(MAGIC, FORMAT, zlib.crc32(head)) + head + bytes(padding)


def _pieces(program: Program) -> list[Any]:
    return [front(program, check_weights(program)), program.weights.data]


def _parse(content: Any, label: str, verify_weights: bool) -> Program:
    """The weights are a view of `content`."""
    if not MAGIC.startswith(content[: len(MAGIC)]):
        raise ModelError(f"{label} is not an Onnxite artifact; an ONNX model goes to `compile`")
    if len(content) < _TEXT_START:
        raise ModelError(f"{label} is truncated: it has only {len(content)} bytes")
    _, version, checksum = _OPENING.unpack_from(content)
    if version > FORMAT:
        raise UnsupportedError(
            f"{label} is in format {version}, and this Onnxite reads up to {FORMAT}: "
            "upgrade it, or compile the model again"
        )
    layout = _Layout(*_LAYOUT.unpack_from(content, _OPENING.size))
    data_start = _TEXT_START + layout.text_size
    data_end, size = data_start + layout.data_size, layout.weights_start + layout.weights_size
    is_sound = version > 0 and zlib.crc32(content[_OPENING.size : data_end]) == checksum
    if len(content) < size and (is_sound or len(content) < data_end <= layout.weights_start):
        raise ModelError(f"{label} is truncated: it has {len(content):,} of {size:,} bytes")
    if not is_sound:
        raise ModelError(f"{label} is damaged: its header or code fails the checksum")
    weights = np.frombuffer(content, np.uint8, layout.weights_size, layout.weights_start)
    try:
        found = decode(content[_TEXT_START:data_start], content[data_start:data_end])
        names = found.keys() & saved_fields(Program)
        parts = {name: found[name] for name in names}
        program = Program(**parts, weights=weights, weights_file=(label, layout.weights_checksum))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{label} has a header that cannot be understood: {error!r}") from error
    if verify_weights:
        check_weights(program)
    return program


def check_cpu(program: Program, label: str) -> None:
    here = platforms.find()
    machine = here.cpu.arch() if here and here.name == program.platform else platforms.system_name()
    if program.arch != machine:
        wanted = platforms.PLATFORMS.get(program.platform)
        raise UnsupportedError(
            f"{label} was compiled for {wanted.title if wanted else program.platform} "
            f"on {program.arch}, and this is {machine}"
        )
    if missing := sorted(set(for_this_cpu(program).features) - host_features()):
        raise UnsupportedError(
            f"{label} needs {', '.join(missing)}, which this CPU lacks: "
            "compile the model here, or for an older target"
        )


@contextmanager
def replacing(path: FilePath, *, durable: bool) -> Iterator[BinaryIO]:
    """Readers see the old file or the whole new one; if `durable`, after a power cut too."""
    final = os.path.realpath(path)
    if os.path.exists(final) and not os.path.isfile(final):
        raise InputError(f"cannot write {os.fspath(path)!r}: it is not a regular file")
    temporary = temporary_beside(final)
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(temporary, stat.S_IMODE(os.stat(final).st_mode))
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        platforms.nearest().files.replace(temporary, final)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            os.chmod(temporary, stat.S_IWRITE)  # or Windows keeps it
        with suppress(OSError):
            os.unlink(temporary)


def write_atomically(path: FilePath, pieces: Iterable[Any], *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.writelines(pieces)


def write(program: Program, path: FilePath, *, durable: bool = True) -> None:
    write_atomically(path, _pieces(program), durable=durable)


def mapped(path: FilePath) -> mmap.mmap | bytes:
    with open(path, "rb", opener=lambda *_: platforms.nearest().files.open_to_keep(path)) as file:
        is_empty = os.fstat(file.fileno()).st_size == 0
        return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read(path: FilePath, verify_weights: bool = False, *, any_cpu: bool = False) -> Program:
    """The weights stay in the file, mapped. With `any_cpu` the program may not be fit to run."""
    label = repr(os.fspath(path))
    try:
        content = mapped(path)
    except OSError as error:
        raise ModelError(f"cannot read {label}: {error.strerror}") from error
    if isinstance(content, mmap.mmap) and len(content) > HUGE_PAGE and (here := platforms.find()):
        here.memory.prefer_huge_pages(content)
    program = _parse(content, label, verify_weights)
    if not any_cpu:
        check_cpu(program, label)
    return program


def _with_own_weights(program: Program) -> Program:
    weights = allocate_weights(program.weights.size)
    weights[:] = program.weights
    return dataclasses.replace(program, weights=weights)


def read_guarded(path: FilePath, verify_weights: bool, *, any_cpu: bool = False) -> Program:
    """For a file that may be written over. A small model would feel the cost of watching it."""
    program = read(path, verify_weights, any_cpu=any_cpu)
    if program.weights.size < HUGE_PAGE:
        return _with_own_weights(program)
    if platforms.nearest().files.KEEPS_WRITERS_OUT:
        return program
    assert program.weights_file is not None
    watch = Watch(os.fspath(path), program.weights, program.weights_file[1])
    return dataclasses.replace(program, watch=watch)


def dumps(program: Program) -> bytes:
    return b"".join(_pieces(program))


def loads(content: bytes) -> Program:
    program = _parse(content, "the saved model", verify_weights=True)
    check_cpu(program, "the saved model")
    return dataclasses.replace(_with_own_weights(program), weights_file=None)
