"""A DLL, made on any system. It runs on Windows, or under the Wine of `make test-windows`."""

import os
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest
from onnx import helper

import onnxite
from onnxite.api import recipe_of
from onnxite.export import export
from onnxite.export.toolchain import Toolchain
from onnxite.platforms.windows import coff
from support import make_model, random, run_reference
from support.systems import ON_WINDOWS

pytestmark = pytest.mark.skipif(not find_spec("ziglang"), reason="needs the `link` extra")
X, W = random(300, 64), random(64, 48)
MODEL = make_model(
    [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Atan", ["p"], ["y"])],
    {"x": X},
    ["y"],
    {"w": W},
)
CALLER = """
#include <stdio.h>
#include "net.h"
static float x[300 * 64];
int main(void) {
    if (net_create("none", 0)) return 1;
    puts(net_last_error());
    net_model *model = net_create("modèle 模/net.weights", 2);
    if (!model || !fread(x, sizeof x, 1, fopen("x", "rb"))) return 2;
    net_inputs in = {.x = {x, {300, 64}}};
    net_outputs out;
    if (net_run(model, &in, &out)) return 3;
    fwrite(out.y.data, 4, 300 * 48, fopen("y", "wb"));
    net_free_outputs(&out);
    net_free(model);
}
"""


@pytest.fixture(scope="module")
def program():
    return recipe_of(MODEL, target="windows-x86-64-v2,windows-x86-64-v3").build()


def test_it_exports_only_its_interface_and_replaces_only_its_own_files(program, tmp_path):
    names = [path.name for path in export(program, tmp_path, "net")]
    assert names == ["net.weights", "net.dll", "net.lib", "net.h", "example.c"]
    for library in ("net.dll", "net.lib"):
        functions = coff.exported_functions((tmp_path / library).read_bytes())
        own = {name.removeprefix("net_") for name in functions if "runtime" not in name}
        assert own == {"create", "run", "free_outputs", "free", "last_error"}
    export(program, tmp_path, "net")
    (tmp_path / "net.lib").write_bytes(b"!<arch>\n__imp_theirs")
    with pytest.raises(onnxite.InputError, match=r"net\.lib.*not as Onnxite wrote it"):
        export(program, tmp_path, "net")


def test_what_windows_lacks_is_refused(program, tmp_path):
    with pytest.raises(onnxite.InputError, match="no musl on Windows"):
        export(program, tmp_path, "net", musl=True)
    with pytest.raises(onnxite.InputError, match="no code for Windows on aarch64"):
        onnxite.compile(MODEL, target="windows-aarch64")


@pytest.mark.skipif(not (ON_WINDOWS or "WINEPREFIX" in os.environ), reason="needs Windows or Wine")
def test_a_program_runs_it(program, tmp_path):
    export(program, tmp_path, "net")
    export(program, tmp_path / "modèle 模", "net")
    (tmp_path / "caller.c").write_text(CALLER, "utf-8")
    X.tofile(tmp_path / "x")
    Toolchain.find("x86_64", "windows").cc(tmp_path, "caller.c", "net.lib", "-o", "caller.exe")
    command = [*["wine"] * (not ON_WINDOWS), tmp_path / "caller.exe"]
    said = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert said.startswith("cannot read 'none': ")
    y = np.fromfile(tmp_path / "y", np.float32).reshape(300, 48)
    np.testing.assert_allclose(y, run_reference(MODEL, {"x": X})[0], atol=1e-5)
