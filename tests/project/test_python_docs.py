"""The manual's Python runs, and lists exactly the public names."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import onnxite
from support import compiled
from support.texts import parsed

DOCS = Path(__file__).parents[2] / "docs"


def rows(page):
    """For each row of a table, the names quoted in each of its cells."""
    lines = [line for line in (DOCS / page).read_text().splitlines() if line.startswith("| `")]
    return [[re.findall("`(.+?)`", cell) for cell in line.split("|")[1:]] for line in lines]


@pytest.mark.parametrize(
    "page",
    [
        "getting-started.md",
        "python.md",
        "custom-operators.md",
        "onnxruntime.md",
        "adding-an-operator.md",
    ],
)
def test_a_pages_code_runs(page, tmp_path):
    model = parsed("g (float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }")
    onnx.save(model, tmp_path / "model.onnx")
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / page).read_text())
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, check=True)


def listed(name):
    return sorted(next(row[1] for row in rows("python.md") if row[0] == [name]))


@pytest.mark.parametrize("module", ["onnxite", "onnxite.ops", "onnxite.ops.scalar"])
def test_a_modules_public_names_are_those_listed(module):
    assert sorted(functools.reduce(getattr, module.split(".")[1:], onnxite).__all__) == listed(
        module
    )


def test_a_models_public_members_are_those_listed():
    model = compiled(lambda x: x, x="f32[1]")
    assert [name for name in dir(model) if name[0] != "_"] == listed("onnxite.Model")


def test_the_ort_faces_public_names_are_those_listed():
    names = [name for row in rows("onnxruntime.md") for name in row[0]]
    assert sorted(onnxite.ort.__all__) == sorted(
        names[names.index("InferenceSession") : names.index("install") + 1]
    )
