"""The command line, called as a user would."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

import onnxite
import onnxite.ort
from onnxite import custom, ops
from onnxite.cli import main
from onnxite.profiling import peaks
from onnxite.tools import feeds
from onnxite.tools.compare import difference
from support import assert_matches, make_model, random

X, W = random(5, 32), random(32, 24)
Y = np.tanh(np.maximum(X @ W, 0) + 1).sum(1)
ODD_NAME = "</template><script>document.title='owned'</script>"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that holds model.onnx, and x.npy to feed it."""
    monkeypatch.chdir(tmp_path)
    nodes = [
        make_node("MatMul", ["x", "w"], ["product"], name=ODD_NAME),
        make_node("Relu", ["product"], ["positive"]),
        make_node("Add", ["positive", "one"], ["shifted"]),
        make_node("Tanh", ["shifted"], ["squashed"]),
        make_node("ReduceSum", ["squashed", "axes"], ["y"], keepdims=0),
    ]
    model = make_model(nodes, {"x": X}, ["y"], {"w": W, "one": np.float32(1), "axes": [1]})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    onnx.save(model, "model.onnx")
    np.save("x.npy", X)

    def call(command, code=0):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if out[:1] == "{" else None)

    return call


def store_answers(folder, y):
    (data := folder / "test_data_set_0").mkdir()
    onnx.save_tensor(numpy_helper.from_array(X), data / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(y), data / "output_0.pb")


def test_the_module_runs_as_a_command():
    said = subprocess.check_output([sys.executable, "-m", "onnxite", "--version"], text=True)
    assert said == f"onnxite {onnxite.__version__}\n"


@pytest.mark.parametrize("name", ["run", "inspect", "verify", "bench", "profile"])
def test_help_has_examples(cli, name):
    assert f"  onnxite {name} model" in cli(f"{name} --help").out


@pytest.mark.parametrize("given", ["x=x.npy", "x.npy", "x.npz", "x=x.npz", "x.pb", "swapped.npy"])
def test_run_reads_each_kind_of_input(cli, given):
    np.savez_compressed("x.npz", x=X)
    np.save("swapped.npy", np.asfortranarray(X.astype(">f4")))
    onnx.save_tensor(numpy_helper.from_array(X, "x"), "x.pb")
    assert "y: float32[5]" in cli(f"run model.onnx -i {given} -o out.npz").out
    assert_matches(np.load("out.npz")["y"], Y)


def test_run_saves_an_intermediate_tensor(cli):
    cli("run model.onnx -i x.npy --tensor product -o out.pb")
    assert_matches(numpy_helper.to_array(onnx.load_tensor("out.pb")), X @ W)


def test_made_up_inputs_follow_the_seed_and_the_dimensions(cli):
    first, again, other = (cli(f"run . --dim n=3 --json --seed {s}") for s in (1, 1, 2))
    assert first.json == again.json != other.json
    assert first.json["outputs"]["y"]["shape"] == [3] and "x[3, 32]" in first.err


def test_made_up_inputs_suit_a_language_model():
    def model(input_ids, attention_mask, position_ids, past_key):
        return ops.gather(ops.constant(random(7, 4)), input_ids)

    rows = "i64[batch, sequence]"
    types = {"input_ids": rows, "attention_mask": "i64[batch, total]", "position_ids": rows}
    graph = onnxite.trace(model, **types, past_key="f32[batch, 3, past, 8]")
    made, _ = feeds.complete(onnxite.compile(graph), {})
    assert made["input_ids"].max() < 7 and made["past_key"].shape == (1, 3, 0, 8)
    assert made["attention_mask"].tolist() == [[1] * 64]
    assert made["position_ids"].tolist() == [list(range(64))]


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("run missing.onnx", 3, "missing.onnx"),
        ("run x.npy", 3, "x.npy"),
        ("run hf:owner", 2, "hf:OWNER/REPO"),
        ("run model.onnx -t 1 --threads 2", 2, "--threads is given twice"),
        ("compile model.onnx -o a -o b", 2, "--output is given twice"),
        ("run model.onnx --dim n=1 --dim n=2", 2, "--dim gives 'n' twice"),
        ("run model.onnx -i z=x.npy", 2, "'z' is none of the inputs"),
        ("run model.onnx -i x=model.onnx", 2, "no tensor file"),
        ("run model.onnx -i cut.npy", 2, "damaged"),
        ("run model.onnx -i pickled.npy", 2, "pickled.npy"),
        ("run model.onnx -i narrow.npy", 2, "f32[n, 32]"),
        ("run model.onnx -i x.npy -i x.npy", 2, "twice"),
        ("run model.onnx --dim m=3", 2, "['n']"),
        ("run model.onnx --shape x=5x32", 2, "INPUT=1,3,h,w"),
        ("run model.onnx -o out.txt", 2, ".npz"),
        ("run model.onnx -o nowhere/out.npz", 2, "cannot write"),
        ("run model.onnx -t 0", 2, "--threads"),
        ("run unknown.onnx", 4, "Frobnicate"),
        ("inspect model.onnx --stage asm --target z80", 2, "aarch64"),
    ],
)
def test_a_mistake_gets_its_cause_and_its_exit_code(cli, tmp_path, command, code, cause):
    np.save("narrow.npy", X[:, :3])
    np.save("pickled.npy", np.array([{}]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:200])
    unknown = make_node("Frobnicate", ["x"], ["y"], domain="own")
    onnx.save(make_model([unknown], {"x": X}, ["y"]), "unknown.onnx")
    before = set(os.listdir())
    assert cause in cli(command, code).err
    assert set(os.listdir()) == before


def test_a_hub_model_comes_with_its_external_data(cli, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    for folder in ("hub", "fetched"):
        (tmp_path / folder / "onnx").mkdir(parents=True)
    onnx.save(onnx.load("model.onnx"), "hub/onnx/m.onnx", save_as_external_data=True, location="d")
    download = lambda repo, file, revision: shutil.copy(
        {"a/b": "hub"}[repo] + f"/{file}", f"fetched/{file}"
    )
    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert cli("verify hf:a/b/onnx/m.onnx --against reference --json").json["matches"]
    assert "cannot fetch" in cli("run hf:a/b/absent.onnx", 3).err


def test_inspect_gives_formulas(cli):
    found = cli("inspect model.onnx --json").json
    assert found["outputs"] == [{"name": "y", "type": "f32[n]"}]
    assert found["operators"]["Tanh"] == 1 and found["weight_bytes"] >= W.nbytes
    assert eval(found["flops"], {"n": 1000}) >= 2 * 1000 * W.size
    assert eval(found["peak_memory_bytes"], {"n": 1000}) >= 4 * 1000
    assert re.search(r"work +[\d.]+ kFLOP", cli("inspect model.onnx --shape x=5,32").out)


@pytest.mark.parametrize(("stage", "sign"), [("loops", "def onnxite_entry"), ("llvm", "define")])
def test_inspect_prints_a_stage(cli, stage, sign):
    assert sign in cli(f"inspect model.onnx --stage {stage}").out


def test_an_artifact_serves_as_a_model(cli, tmp_path):
    onnxite.compile("model.onnx").save("model.oxt")
    cli("run model.oxt -i x.npy -o y.npy")
    assert_matches(np.load("y.npy"), Y)
    assert "x: f32[n, 32]" in cli("inspect model.oxt").out
    assert cli("bench model.oxt --seconds 0 --json").json["engines"]["onnxite"]["runs"] > 0
    assert "test_data_set" in cli("verify model.oxt", 2).err
    store_answers(tmp_path, Y)
    assert "ok" in cli("verify model.oxt").out


def test_bench_checks_the_answer_that_it_times(cli):
    found = cli("bench model.onnx --against onnxruntime --seconds 0 --json").json
    assert found["matches"] and set(found["engines"]) == {"onnxite", "onnxruntime"}


def test_our_own_face_is_never_the_peer(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", onnxite.ort)
    for command in ("bench", "verify"):
        assert "own face" in cli(f"{command} model.onnx --against onnxruntime", 4).err
    assert "against reference" in cli("verify model.onnx").out


def test_verify_tells_a_wrong_stored_answer_from_a_wrong_node(cli, tmp_path):
    store_answers(tmp_path, Y + np.eye(5, dtype=Y.dtype)[3])
    said = cli("verify .", 1).out
    assert "1 of 5 elements differ; at [3]" in said and "no node differs" in said


@pytest.mark.parametrize("judge", ["onnxruntime", "reference"])
def test_verify_finds_a_planted_operator(cli, monkeypatch, judge):
    monkeypatch.setitem(custom.CUSTOM, ("", "Tanh"), None)  # so that it is removed afterwards
    onnxite.custom_op("", "Tanh")(lambda x: x)
    found = cli(f"verify model.onnx --against {judge} --report bug --json", 1).json
    assert found["divergence"] == {"nodes": ["Tanh 'squashed'"], "folder": "bug"}
    onnx.checker.check_model("bug/model.onnx", full_check=True)
    assert "in bug-2" in cli("verify bug --report bug", 1).out
    del custom.CUSTOM["", "Tanh"]
    cli("verify bug")
    custom.CUSTOM["", "Tanh"] = None


@pytest.mark.parametrize(
    ("got", "want", "matches"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.nan, 1.0], [0.0, 1.0], False),
        ([-np.inf, 1.0], [np.inf, 1.0], False),
        ([np.inf, 2.0], [np.inf, 1.0], False),
        ([2**62 + 1], [2**62], False),
        ([[1.0]], [1.0], False),
        ([1], [1.0], False),
    ],
)
def test_what_counts_as_a_match(got, want, matches):
    assert difference(np.array(got), np.array(want)).matches == matches


def test_profile_counts_the_work_and_writes_a_trace(cli, tmp_path):
    found = cli("profile model.onnx -i x.npy --seconds 0 --trace trace.json --json").json
    nodes = {node.split()[0] for kernel in found["kernels"] for node in kernel["nodes"]}
    assert nodes == {"MatMul", "Relu", "Add", "Tanh", "ReduceSum"}
    assert sum(kernel["flops"] for kernel in found["kernels"]) >= 2 * len(X) * W.size
    assert found["peak_gflops"] > 0 and found["peak_gbytes"] > 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == len(found["kernels"]) and all(event["dur"] > 0 for event in events)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_works_in_a_browser(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(peaks, "measure", lambda _: peaks.Peaks(100, ((1, 20),)))
    cli("profile model.onnx -i x.npy --seconds 0 --html report.html")
    page = (tmp_path / "report.html").read_text()
    assert not re.search(r"https?:|src=|href=", page)
    clicks = """<script>
      const order = () => [...table.tBodies].map(kernel => Number(kernel.id.slice(1)));
      const sorted = [0, 1].map(() => (table.querySelector("button").click(), order()));
      document.querySelector("circle[data-kernel='0']").onclick();
      const shown = document.getElementById("k0").innerText;
      document.body.textContent = JSON.stringify({sorted, shown, title: document.title});
    </script>"""
    (tmp_path / "driven.html").write_text(page + clicks)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/browser"]
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "driven.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom, re.S)[1]))
    falling, rising = seen["sorted"]
    assert len(rising) > 1 and rising == sorted(rising) == falling[::-1]
    assert ODD_NAME in seen["shown"] and seen["title"] == "Profile of model.onnx"
    assert re.search(r"def kernel_\w+_task", seen["shown"]) and "tiles of" in seen["shown"]


def test_a_file_is_known_by_its_content(cli):
    cli("compile model.onnx -o saved.bin")
    assert cli("run saved.bin -i x.npy --json").json["outputs"]["y"]["shape"] == [5]
    onnx.save(onnx.load("model.onnx"), "model.json")
    assert cli("inspect model.json --json").json["operators"]["MatMul"] == 1
