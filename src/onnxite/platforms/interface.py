"""What a platform provides. Each part is a module of the same name in the platform's folder."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from mmap import mmap
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from onnxite.loops import Builder
    from onnxite.loops.externs import Prototype
    from onnxite.symbolic import Expr

FilePath: TypeAlias = "str | os.PathLike[str]"

TEMPORARY_SUFFIX = ".partial"


def temporary_beside(path: FilePath) -> str:
    """The cache knows an abandoned file by a name of this form."""
    return os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}{TEMPORARY_SUFFIX}")


class Image(Protocol):
    """Loaded code. It is unmapped when the last reference to it goes."""

    addresses: dict[str, int]  # of its functions, by name


class Loader(Protocol):
    def load(self, code: bytes, /) -> Image:
        """Map an object, and bind it to the C library and to Python."""


class Processor(Protocol):
    """How to ask about the processor. `target/features.py` knows what the answers mean."""

    def arch(self) -> str:
        """As a target spells it."""

    def cpuid(self, leaf: int, subleaf: int) -> list[int]:
        """On x86-64: EAX, EBX, ECX and EDX after that instruction."""

    def xcr0(self) -> int:
        """On x86-64: which registers the system keeps across a switch of threads."""

    def hwcap(self) -> int:
        """On AArch64: a bit for each feature."""

    def cache_bytes(self, level: int) -> int | None:
        """The size of a core's data cache."""


class CodePages(Hashable, Protocol):
    def code_pages(self, size: int) -> ctypes.Array[ctypes.c_char]:
        """Zeros, from the start of a page. They last as long as the array."""

    def make_executable(self, address: int, size: int) -> None: ...


class Memory(CodePages, Protocol):
    def private_pages(self, size: int) -> mmap:
        """Zeros, in which a forked child's writes are its own."""

    def prefer_huge_pages(self, mapping: mmap) -> None: ...

    def populate(self, address: int, size: int) -> None:
        """Have these pages made now, if the system can. Other threads may write meanwhile."""

    def return_free_memory(self) -> None:
        """Give the system what the C library keeps for reuse."""


class Resources(Protocol):
    """How much of the machine this process may use."""

    def default_threads(self) -> int: ...

    def default_memory(self) -> int: ...


class Threads(Protocol):
    """The state of the calling thread."""

    def default_float_mode(self) -> AbstractContextManager[None]: ...

    def stack_bytes(self) -> int | None: ...


class Files(Protocol):
    """What artifacts and the cache rely on."""

    KEEPS_WRITERS_OUT: bool  # whether a file from `open_to_keep` cannot be written over in place

    def open_to_keep(self, path: FilePath, /) -> int:
        """A descriptor to read and map, which does not hinder `replace` or `remove`."""

    def replace(self, new: FilePath, old: FilePath, /) -> None: ...

    def remove(self, path: FilePath, /) -> None: ...

    def changed_ns(self, found: os.stat_result) -> int:
        """When the file last changed, by a time that cannot be set back if there is one."""

    def cache_home(self) -> Path:
        """Where the user's programs keep their caches."""

    def make_private(self, folder: Path) -> None:
        """Make a new folder, which inherits nobody's access."""

    def is_private(self, folder: Path) -> bool:
        """Whether only this user can write in the folder, or put another in its place."""

    def boot_id(self) -> bytes | None:
        """The same until the machine next starts."""

    def make_writes_show(self, path: str) -> bool:
        """See to it that the next write changes `changed_ns`, and say whether it will."""


class SystemCalls(NamedTuple):
    """Functions in the loop IR, which the native runtime calls by these names.

    A mutex and a condition each have 8 words, which start as zeros.
    """

    externs: Mapping[str, Prototype]  # what they call in turn, beyond standard C
    # (handle, function, argument): 1 if it started, with a large stack and deaf to signals
    start_thread: Callable[[Builder, Expr, Expr, Expr], None]
    join_thread: Callable[[Builder, Expr], None]  # (thread)
    widen_affinity: Callable[[Builder, Expr], None]  # (thread): let it run where this one may
    yield_core: Callable[[Builder], None]
    call_after_fork: Callable[[Builder, Expr], None]  # (function), in each child
    lock: Callable[[Builder, Expr], None]  # (mutex)
    unlock: Callable[[Builder, Expr], None]  # (mutex)
    await_notice: Callable[[Builder, Expr, Expr], None]  # (condition, mutex)
    notify: Callable[[Builder, Expr], None]  # (condition)
    # (size, alignment, whether it stays from run to run): a block, or 0
    allocate: Callable[[Builder, Expr, Expr, Expr], None]
    deallocate: Callable[[Builder, Expr, Expr], None]  # (block, its size or 0)
    clock_ns: Callable[[Builder], None]  # the clock of Python's `time.perf_counter_ns`
    fill_random: Callable[[Builder, Expr, Expr], None]  # (address, size): 1 if it could
    process_id: Callable[[Builder], None]
    request_matrices: Callable[[Builder], None]  # 1 if all threads may now use matrix registers


class Joining(Protocol):
    def joined(self, objects: Sequence[bytes], exported: Container[str], /) -> bytes:
        """One object of several, in which only the `exported` functions stay visible."""


class Tools(Protocol):
    """A C compiler and an archiver, which run in a folder."""

    def cc(self, folder: Path, *arguments: str) -> None: ...

    def ar(self, folder: Path, *arguments: str) -> None: ...


class Linking(Joining, Protocol):
    """How a C library is made. `{name}` is the library's, and `{arch}` its target's."""

    STATIC_LIBRARIES: tuple[str, ...]  # files' names
    SHARED_LIBRARIES: tuple[str, ...]  # with any import library
    SYSTEM_LIBRARIES: tuple[str, ...]  # names that are taken
    ADVICE: str  # for the header
    EXAMPLE_LIBRARIES: str  # what the example is linked with
    CROSS_COMPILER: str
    CROSS_ARCHIVER: str
    ZIG_TARGET: str
    MUSL: tuple[str, str] | None  # a compiler, and Zig's target

    def system_glue(self) -> str:
        """C text that defines what `export/glue.c.in` asks of the system."""

    def exported_functions(self, library: bytes, /) -> set[str]:
        """Of a shared library, but for those that linkers add. Any other file has none."""

    def linkable(self, code: bytes, old: str, new: str, /, *, shared: bool) -> bytes:
        """The object as linkers take it, with a function renamed, so that models can meet.

        A `shared` function may be in many libraries, which all use the first; another is hidden.
        """

    def link(
        self, tools: Tools, folder: Path, name: str, objects: Sequence[str], exported: Iterable[str]
    ) -> None:
        """Make the libraries of `glue.c` and these objects."""


class Guest(NamedTuple):
    """A platform that code is made for, but that Onnxite never runs on. See `Platform`'s fields."""

    name: str
    title: str
    triple: str
    system_calls: Callable[[str], SystemCalls]
    linking: Callable[[], Joining]


class Platform(NamedTuple):
    name: str  # as targets and artifacts hold it
    title: str  # as messages spell it
    triple: str  # LLVM's, with `{arch}`: it decides the object format and the calling convention
    arches: tuple[str, ...]
    is_current: Callable[[], bool]
    # These serve a process that runs on the platform.
    loader: Loader
    cpu: Processor
    memory: Memory
    resources: Resources
    threads: Threads
    files: Files
    # These serve a compile or an export for it, on any system. They import their part when called,
    # since loading a model needs neither.
    system_calls: Callable[[str], SystemCalls]  # for an architecture
    linking: Callable[[], Linking]
