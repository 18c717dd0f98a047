"""What schedules know of a CPU: its lanes, registers and caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from onnxite import platforms
from onnxite.dtypes import DType
from onnxite.errors import InputError
from onnxite.platforms.web import WEB
from onnxite.target.features import FEATURES, host_features

__all__ = [
    "ALL_TARGETS",
    "LEVELS",
    "TARGETS",
    "WASM32",
    "Target",
    "host",
    "host_features",
    "resolve",
    "resolve_all",
]

KIB = 1024


@dataclass(frozen=True)
class Target:
    """A kind of CPU, on a platform. `features` are LLVM's names for all that the code may use."""

    name: str
    arch: str
    cpu: str
    features: frozenset[str]
    vector_bytes: int
    vector_registers: int
    address_registers: int  # free for row pointers in an inner loop
    l2_bytes: int = 512 * KIB
    cache_line: int = 64
    platform: str = platforms.DEFAULT

    def lanes(self, dtype: DType) -> int:
        """Elements in a vector. Narrow types count as 32 bits, the width they are computed at."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def is_basic(self) -> bool:
        """Whether it is the first of its family. The others only add instructions for products."""
        return self.name in (self.cpu, self.arch)

    @property
    def has_fma(self) -> bool:
        return self.arch == "aarch64" or "fma" in self.features

    @property
    def is_wasm(self) -> bool:
        return self.arch == "wasm32"

    @property
    def has_relaxed_fma(self) -> bool:
        """Whether there is a multiply-add that may round once or twice. Nothing relies on which."""
        return _RELAXED in self.features

    @property
    def unsigned_offsets(self) -> range:
        """Offsets, in bytes, that an access holds only if LLVM is told that they cannot wrap.

        No data has an address as low as these, so taking one off an address leaves it positive.
        """
        return range(1, 1 << 15) if self.is_wasm else range(0)

    @property
    def relaxed(self) -> Target:
        """Of WebAssembly: for engines with relaxed SIMD. Its weights are packed the same."""
        return replace(self, name=f"{self.name}-relaxed", features=self.features | {_RELAXED})

    @property
    def strict(self) -> Target:
        """Without relaxed SIMD, which only routines use."""
        return replace(self, features=self.features - {_RELAXED}) if self.has_relaxed_fma else self


_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_WASM = frozenset(
    {"simd128", "atomics", "bulk-memory", "mutable-globals", "nontrapping-fptoint", "sign-ext"}
)
_RELAXED = "relaxed-simd"


def _family(base: Target, **steps: set[str]) -> list[Target]:
    """The best first. Each step has the features of those before it."""
    family = [base]
    for name, more in steps.items():
        family.insert(
            0, replace(base, name=f"{base.name}-{name}", features=family[0].features | more)
        )
    return family


TARGETS = {
    target.name: target
    for target in (
        *_family(
            Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 32, 8, l2_bytes=1024 * KIB),
            vnni={"avx512vnni"},
            bf16={"avx512bf16"},
            amx={"amx-int8", "amx-bf16"},
        ),
        *_family(Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16, 8), vnni={"avxvnni"}),
        Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16, 8, l2_bytes=256 * KIB),
        *_family(
            Target("aarch64", "aarch64", "generic", frozenset({"neon"}), 16, 32, 12),
            dotprod={"dotprod"},
            i8mm={"i8mm"},
            bf16={"bf16"},
        ),
    )
}

# Names that stand for several targets.
LEVELS = {"x86-64": ("x86-64-v2", "x86-64-v3", "x86-64-v4")}

# The engine allots the real registers, and V8 loads all of a step's operands before it uses any.
# These counts give tiles of 4x8, the largest that then stay in the registers of x86-64.
WASM32 = Target("wasm32", "wasm32", "mvp", _WASM, 16, 12, 4, platform=WEB.name)
ALL_TARGETS = {**TARGETS, WASM32.name: WASM32}  # `TARGETS` are those of real CPUs

_OPTIONAL = frozenset(FEATURES).difference(*(x.features for x in TARGETS.values() if x.is_basic))


@cache
def host() -> Target:
    """The CPU that this process runs on."""
    here = platforms.current()
    for target in TARGETS.values():
        if target.arch == here.cpu.arch() in here.arches and target.features <= host_features():
            return replace(
                target,
                name="host",
                features=target.features | (_OPTIONAL & host_features()),
                l2_bytes=here.cpu.cache_bytes(2) or target.l2_bytes,
                platform=here.name,
            )
    raise platforms.unsupported_machine()


def _split(name: str) -> tuple[str, str]:
    """The prefix that names a platform, if there is one, and the rest."""
    system, dash, cpu = name.partition("-")
    return (system + dash, cpu) if dash and system in platforms.PLATFORMS else ("", name)


def resolve(target: str | Target) -> Target:
    """The target with this name. Unless that names a platform, it is this one if it can be."""
    if isinstance(target, Target):
        return target
    if target == "host":
        return host()
    system, cpu = _split(target)
    if cpu not in (TARGETS if system else ALL_TARGETS):
        names = ", ".join(["host", *LEVELS, *ALL_TARGETS])
        raise InputError(
            f"unknown target {target!r}; choose from {names}. "
            f"A CPU's name may follow {' or '.join(f'{x}-' for x in platforms.PLATFORMS)}"
        )
    found = ALL_TARGETS[cpu]
    platform = platforms.named(system[:-1]) if system else platforms.nearest()
    if system and found.arch not in platform.arches:
        raise InputError(f"there is no code for {platform.title} on {found.arch}")
    return replace(found, platform=platform.name) if found.arch in platform.arches else found


def _levels(name: str) -> list[str]:
    system, cpu = _split(name)
    return [system + level for level in LEVELS.get(cpu, [cpu])]


def resolve_all(targets: str | Target | Sequence[str | Target]) -> tuple[Target, ...]:
    """The targets that the user named, each once, the best first. Commas may separate names."""
    given = targets if isinstance(targets, (list, tuple)) else [targets]
    found: list[Target] = []
    for item in given:
        if isinstance(item, Target):
            found.append(item)
        elif isinstance(item, str):
            names = map(str.strip, item.split(","))
            found += (resolve(level) for name in names for level in _levels(name))
        else:
            raise InputError(f"target must be a name or a list of names, got {targets!r}")
    if not found:
        raise InputError("the list of targets is empty")
    if len({(x.arch, x.platform) for x in found}) > 1:
        raise InputError(
            "targets that are compiled together must have one architecture and operating system, "
            f"unlike {', '.join(x.name for x in found)}"
        )
    distinct = dict.fromkeys(found)
    return tuple(sorted(distinct, key=lambda x: (-x.vector_bytes, -len(x.features), x.name)))
