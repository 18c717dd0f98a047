"""A C program that runs an exported model on real inputs, for the export check and for tests."""

import platform
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxite.export import export
from onnxite.export.interface import Interface, Member
from onnxite.export.toolchain import Toolchain
from onnxite.runtime.program import Program
from onnxite.target import TARGETS, host

VALGRIND = ("valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes")
VALGRIND += ("--show-leak-kinds=all", "--errors-for-leak-kinds=all")

# Arguments: threads, runs. A tensor on stdin or stdout is its dimensions and then its data, and the
# output ends with the nanoseconds of the fastest run.
_SOURCE = Template("""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"

static size_t bytes(const int64_t *shape, int rank, size_t size) {
    while (rank--) size *= shape[rank];
    return size;
}

static void *get(int64_t *shape, int rank, size_t item) {
    if (rank && fread(shape, 8, rank, stdin) != (size_t)rank) exit(2);
    size_t size = bytes(shape, rank, item);
    void *data = malloc(size);
    if (fread(data, 1, size, stdin) != size) exit(2);
    return data;
}

static void put(const void *data, const int64_t *shape, int rank, size_t item) {
    if (rank) fwrite(shape, 8, rank, stdout);
    fwrite(data, 1, bytes(shape, rank, item), stdout);
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(int argc, char **argv) {
    model_model *model = argc == 3 ? model_create("model.weights", atoi(argv[1])) : NULL;
    model_inputs in = {0};
    model_outputs out = {0};
    $read
    int failed = !model;
    int64_t best = INT64_MAX;
    for (int run = 0; !failed && run < atoi(argv[2]); run++) {
        int64_t start = now();
        model_free_outputs(&out);
        failed = model_run(model, &in, &out);
        int64_t took = now() - start;
        if (took < best) best = took;
    }
    model_free(model);
    if (failed) {
        fputs(model_last_error(), stderr);
    } else {
        $write
        fwrite(&best, 8, 1, stdout);
    }
    model_free_outputs(&out);
    $free
    return failed ? 1 : 0;
}
""")


class DriverError(Exception):
    """The program failed; this is what it said."""


class Result(NamedTuple):
    outputs: list[NDArray[Any]]
    seconds: float


def baseline_target() -> str:
    """This machine's best target that valgrind can run: it has no AVX-512."""
    names = ("x86-64-v3", "x86-64-v2", "aarch64")
    return next(name for name in names if TARGETS[name].features <= host().features)


def emulator(arch: str) -> tuple[str, ...] | None:
    """What goes before a command to run it for `arch`; None if this machine cannot."""
    if arch == platform.machine():
        return ()
    libc = Path(f"/usr/{arch}-linux-gnu")
    if shutil.which(f"qemu-{arch}") and (libc / "lib/libc.so.6").exists():
        return f"qemu-{arch}", "-L", str(libc)
    return None


def _described(struct: str, x: Member) -> str:
    shape = f"{struct}.{x.name}.shape" if x.rank else "NULL"
    return f"{shape}, {x.rank}, sizeof({x.element})"


class Driver:
    """Exports a program into `folder`, and links against the shared library."""

    def __init__(self, program: Program, folder: Path) -> None:
        self.folder, self._interface = folder, Interface.of(program.plan, "model")
        export(program, folder, "model")
        inputs, outputs = self._interface.inputs, self._interface.outputs
        source = _SOURCE.substitute(
            read="".join(f"in.{x.name}.data = get({_described('in', x)});" for x in inputs),
            write="".join(f"put(out.{x.name}.data, {_described('out', x)});" for x in outputs),
            free="".join(f"free((void *)in.{x.name}.data);" for x in inputs),
        )
        (folder / "driver.c").write_text(source)
        linking = "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"
        Toolchain.find(program.arch).cc(folder, "-O1", "driver.c", "-o", "driver", *linking)

    def run(
        self, feeds: Mapping[str, Any], under: Sequence[str] = (), threads: int = 2, runs: int = 1
    ) -> Result:
        arrays = [np.asarray(feeds[x.info.name], x.info.dtype) for x in self._interface.inputs]
        done = subprocess.run(
            [*under, "./driver", str(threads), str(runs)],
            input=b"".join(np.array(x.shape, np.int64).tobytes() + x.tobytes() for x in arrays),
            cwd=self.folder,
            capture_output=True,
            check=False,
        )
        if done.returncode:
            raise DriverError(done.stderr.decode() or f"exit status {done.returncode}")
        outputs, at = [], 0
        for x in self._interface.outputs:
            shape = np.frombuffer(done.stdout, np.int64, x.rank, at)
            data = np.frombuffer(done.stdout, x.info.dtype, shape.prod(), at + shape.nbytes)
            outputs.append(data.reshape(shape))
            at += shape.nbytes + data.nbytes
        return Result(outputs, int.from_bytes(done.stdout[at:], "little") / 1e9)
