"""The benchmark harness, on a tiny model in a zoo of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from benchmarks import report
from benchmarks.chart import FASTER, SLOWER, draw
from benchmarks.cli import main
from benchmarks.cliffs.case import Case
from benchmarks.compiling import OUR_TREE
from benchmarks.measure import Result, Row
from benchmarks.process import EngineError, EngineProcess
from benchmarks.workloads import Workload, ZooModel
from benchmarks.zoo.core import Entry, get

TINY = """
<ir_version: 8, opset_import: ["": 17]>
tiny (float[batch, 4] x, float[2, batch, 4] state) => (float[2, batch, 4] y) { y = Add(x, state) }
"""
QUICK_PEER = ["--quick", "--threads", "1", "--engines", "onnxruntime"]


def build_tiny(path):
    onnx.save(onnx.parser.parse_model(TINY), path)
    rng = np.random.default_rng(0)
    return [
        {"x": rng.random((n, 4), np.float32), "state": rng.random((2, n, 4), np.float32)}
        for n in (1, 2)
    ]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """`tiny`, and two copies: one with a wrong reference in set 1, one that cannot be loaded."""
    root = tmp_path_factory.mktemp("zoo")
    tiny = get(Entry("tiny", "a test", "none", build_tiny), root)
    wrong = shutil.copytree(tiny, root / "wrong")
    zeros = onnx.numpy_helper.from_array(np.zeros((2, 2, 4), np.float32), "y")
    onnx.save_tensor(zeros, wrong / "test_data_set_1/output_0.pb")
    (shutil.copytree(tiny, root / "broken") / "model.onnx").write_bytes(b"not a model")
    return root


def row(name, **latencies):
    results = {
        engine: Result(None, 0, ms, 1, 30, 20, 10) if ms else Result(failure="refused")
        for engine, ms in latencies.items()
    }
    return Row(name, "set 0", 1, results)


ROWS = [
    row("win", onnxite=1, onnxruntime=9, openvino=8),
    row("loss", onnxite=4, onnxruntime=2, openvino=None),
    row("failure", onnxite=None, onnxruntime=2, openvino=2),
]


def test_a_wrong_or_refused_result_has_no_latency(zoo, tmp_path, capsys):
    file = tmp_path / "figures.json"
    options = ["--dir", str(zoo), "--sets", "0", "1", "--json", str(file), *QUICK_PEER]
    main(["wrong", "broken", *options])
    rows = json.loads(file.read_text())["rows"]
    right, wrong, refused, _ = (row["results"]["onnxruntime"] for row in rows)
    assert right["failure"] is None and right["latency_ms"] > 0 and right["compile_s"] > 0
    assert abs(right["above_baseline_mb"]) < right["resident_mb"] / 4
    assert right["peak_mb"] > right["resident_mb"] / 2
    assert wrong["failure"].startswith("wrong") and wrong["latency_ms"] is None
    assert "protobuf" in refused["failure"].lower() and refused["latency_ms"] is None
    assert "ONNX Runtime, wrong set 1, 1 thread: wrong" in capsys.readouterr().out


def test_check_passes_onnxite_on_a_right_model_and_names_a_wrong_set(zoo, capsys):
    assert main(["check", "tiny", "wrong", "--dir", str(zoo)]) == 1
    printed = capsys.readouterr().out
    assert printed.count(": ok") == 3
    assert "set 1: WRONG" in printed
    assert printed.endswith("failed: wrong\n")


def test_a_waiting_engine_is_stopped_and_a_crash_is_reported(zoo):
    with EngineProcess() as process:
        process.call("load", "onnxruntime", str(zoo / "tiny/model.onnx"), 2)
        deadline = time.monotonic() + 10
        while psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGKILL)
        with pytest.raises(EngineError, match="crashed: Killed"):
            process.resident_bytes(0.01)


def test_batching_repeats_each_tensor_along_its_own_batch_axis(zoo):
    workload = ZooModel(zoo / "tiny").batched(8)
    x, state = workload.feeds["x"], workload.feeds["state"]
    assert (x.shape, state.shape) == ((8, 4), (2, 8, 4))
    assert workload.error([x + state]) == 0


@pytest.mark.parametrize("by_rms", [False, True])
@pytest.mark.parametrize(
    "outputs",
    [[np.float32([3, np.nan])], [np.float64([3, 4])], [np.float32([[3, 4]])], []],
    ids=["nan", "dtype", "shape", "count"],
)
def test_a_malformed_answer_is_infinitely_wrong(outputs, by_rms):
    assert Workload("", {}, {"y": np.float32([3, 4])}, 1, by_rms).error(outputs) == np.inf


@pytest.mark.parametrize(("by_rms", "error"), [(False, 1 / 4), (True, 1 / 5)])
def test_error_is_relative_to_the_reference(by_rms, error):
    workload = Workload("", {}, {"y": np.float32([3, 4])}, 1, by_rms)
    assert workload.error([np.float32([2, 4])]) == pytest.approx(error)


def test_one_huge_value_hides_no_error():
    workload = Workload("", {}, {"y": np.float32([3, 4, -1e30])}, 1)
    assert workload.error([np.float32([2, 4, -1e30])]) == pytest.approx(1 / 4)


def test_a_worker_and_the_zoo_import_no_engine():
    script = """import sys, benchmarks.worker, benchmarks.zoo.core
assert not sys.modules.keys() & benchmarks.engines.ENGINES"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_speedup_is_over_the_faster_peer_and_the_mean_admits_missing_rows():
    assert [row.speedup for row in ROWS] == [8, 0.5, None]
    table = report.as_markdown(ROWS)
    assert "geometric mean 2.00x, lowest 0.50x, over 2 of 3 rows" in table
    assert "- Onnxite, failure set 0, 1 thread: refused" in table


def test_the_chart_shows_wins_losses_and_failures(tmp_path):
    draw(ROWS, tmp_path / "speed.svg")
    svg = (tmp_path / "speed.svg").read_text()
    assert all(text in svg for text in (FASTER, SLOWER, "8.00x", "0.50x", "no result"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "make zoo"),
        (["tiny", "--sets", "7"], "tiny has no set 7"),
        (["tiny", "--threads", "0"], "not a positive integer"),
        (["tiny", "--json", "no/such/folder.json"], "existing folder"),
        (["tiny", "--chart", "speed.txt"], ".svg or .png"),
    ],
)
def test_bad_arguments_are_explained(zoo, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--dir", str(zoo)])
    assert message in capsys.readouterr().err


def test_the_cliff_finder_times_a_case_three_ways(capsys):
    assert main(["cliffs", "cast-half", "--threads", "2"]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "cast-half" in line)
    assert all(float(cell) > 0 for cell in row.split("|")[2:5])


def test_a_case_leaves_symbolic_only_the_dimensions_that_it_names():
    case = Case("it", "y = Gather(t, i)", {"t": "const f32[9]", "i": "i64[n=40, 2] < 9"})
    for symbolic, first in (True, "n"), (False, 40):
        model, feeds = case.build(symbolic=symbolic)
        (declared,) = model.graph.input
        assert [d.dim_param or d.dim_value for d in declared.type.tensor_type.shape.dim] == [
            first,
            2,
        ]
        assert set(feeds["i"].flat) == set(range(9))


def test_compiles_take_turns_with_another_tree(zoo, capsys):
    assert main(["compile", "tiny", "--dir", str(zoo), "--against", str(OUR_TREE)]) == 0
    titles, _, figures, *means = capsys.readouterr().out.splitlines()
    cells = dict(zip(titles.split(" | "), figures.strip(" |").split(" | "), strict=True))
    assert float(cells["Cold speedup"]) == pytest.approx(
        float(cells["Theirs, s"]) / float(cells["Cold, s"]), rel=0.1
    )
    assert float(cells["Peak MB"]) > 20
    assert sum("geometric mean" in line for line in means) == 2


def test_a_compile_that_fails_is_reported(zoo, capsys):
    assert main(["compile", "broken", "--dir", str(zoo), "--figures", "cold"]) == 1
    assert "not an ONNX model" in capsys.readouterr().out


def test_the_large_model_is_checked_against_numpy(capsys):
    assert main(["large", "--gigabytes", "0.001", "--width", "64"]) == 0
    assert "Peak PSS" in capsys.readouterr().out
