"""Kernels are compiled by worker processes, and cached one by one."""

import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import onnx
import psutil
import pytest

import onnxite
from onnxite.driver import cache, piecework, workers
from onnxite.driver.pieces import Pieces, request
from onnxite.target import host
from support import assert_matches, random, run_onnxruntime
from support.layers import perceptron, pictures, residual_network, weights
from support.systems import posix_only

EMPTY_FUNCTION = request("text", "define i64 @f() { ret i64 0 }", host(), "least")


@pytest.fixture
def hired(monkeypatch):
    """Every compile has two workers, and leaves all of its pieces to them."""
    monkeypatch.setenv("ONNXITE_COMPILE_WORKERS", "2")
    start = Pieces.__init__

    def hiring(self, *args):
        start(self, *args)
        self.hire(), self.hire()

    def waiting(self):
        with self._changed:
            self._changed.wait_for(lambda: self._failure or not self._requests, 60)
        return turn(self)

    turn = Pieces._own_turn
    monkeypatch.setattr(Pieces, "__init__", hiring)
    monkeypatch.setattr(Pieces, "_own_turn", waiting)
    monkeypatch.setattr(piecework, "compiled", None)


@pytest.fixture
def compiled_pieces(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXITE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("onnxite.driver.IMPORTED", 2**63)
    seen, compiled = [], piecework.compiled
    monkeypatch.setattr(piecework, "compiled", lambda text: seen.append(text) or compiled(text))
    return seen


def test_workers_give_the_same_bits_and_leave_nothing_behind(request):
    alone = onnxite.compile(residual_network(), cache=False)
    before = threading.active_count(), psutil.Process().children()
    request.getfixturevalue("hired")
    together = onnxite.compile(residual_network(), cache=False)
    assert together._program.code == alone._program.code
    assert together._program.plan.kernels == alone._program.plan.kernels
    assert_matches(
        together(pictures(2)), run_onnxruntime(residual_network(), {"x": pictures(2)})[0]
    )
    assert (threading.active_count(), psutil.Process().children()) == before


def test_a_worker_that_dies_is_a_clear_error(hired, monkeypatch):
    send = workers.Worker.send
    monkeypatch.setattr(workers.Worker, "send", lambda self, x: self.kill() and send(self, x))
    with pytest.raises(onnxite.OnnxiteError, match=r"compiling \w+ died with status (-9|1),"):
        onnxite.compile(perceptron(8, 8), cache=False)


@pytest.mark.parametrize("start", ["raise SystemExit(1)", "print('a greeting')"])
def test_a_worker_that_cannot_start_is_done_without(start, monkeypatch):
    monkeypatch.setenv("ONNXITE_COMPILE_WORKERS", "1")
    monkeypatch.setattr(workers, "_START", start)
    with Pieces() as pieces:
        pieces.hire()
        pieces._workers[0][1].join()
        pieces.add("f", lambda: EMPTY_FUNCTION)
        assert pieces.finish(piecework.compiled)["f"].code.startswith(b"\x7fELF")


def _in_a_daemon(results):
    os.environ["ONNXITE_COMPILE_WORKERS"] = "1"
    with Pieces() as pieces:
        pieces.hire()
        pieces.add("f", lambda: EMPTY_FUNCTION)
        with pieces._changed:
            results.put(pieces._changed.wait_for(lambda: "f" in pieces._done, 60))


@posix_only
def test_a_daemonic_process_may_have_workers():
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=_in_a_daemon, args=(results,), daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0 and results.get()


def test_a_script_with_no_guard_runs_once(tmp_path):
    onnx.save(perceptron(8, 24, 40), tmp_path / "model.onnx")
    script = "print('ran'); import onnxite; onnxite.compile('model.onnx', cache=False)"
    (tmp_path / "script.py").write_text(script)
    environment = os.environ | {"ONNXITE_COMPILE_WORKERS": "1"}
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        check=True,
    )
    assert (done.stdout.split(), done.stderr) == ([b"ran"], b"")


def test_other_weights_compile_nothing_and_other_outputs_little(compiled_pieces):
    onnxite.compile(perceptron(24, 40, 56, 8))
    first = len(compiled_pieces)
    tuned = perceptron(24, 40, 56, 8, w1=weights(40, 56, depth=40, seed=9))
    x = random(5, 24)
    assert_matches(onnxite.compile(tuned)(x), run_onnxruntime(tuned, {"x": x})[0])
    assert len(compiled_pieces) == first > 3
    onnxite.compile(tuned, outputs=["h1", "h2"])
    assert len(compiled_pieces) == first + 1  # the entry


def test_a_damaged_piece_is_compiled_again(compiled_pieces, tmp_path):
    want = onnxite.compile(perceptron(24, 40))(np.ones((1, 24), np.float32))
    for path in (tmp_path / "cache").rglob("*.oxt"):
        path.unlink()
    damaged = [*(tmp_path / "cache").rglob("*.piece")]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    compiled_pieces.clear()
    assert_matches(onnxite.compile(perceptron(24, 40))(np.ones((1, 24), np.float32)), want)
    assert len(damaged) >= len(compiled_pieces) >= 3


def test_kernels_that_differ_in_the_names_of_sizes_are_one_but_report_their_own():
    graph = onnxite.trace(lambda a, b: (-a, -b), a="f32[rows, 40]", b="f32[others, 40]")
    first, second = onnxite.compile(graph)._program.plan.kernels
    assert first.function == second.function
    assert "rows" in first.schedule and "others" in second.schedule


def test_a_compiler_that_was_upgraded_under_a_process_gives_it_no_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr("onnxite.driver.IMPORTED", 0)
    worker = workers.Worker()
    assert not worker.is_ready()
    worker.kill()
    worker.close()
    assert cache.Shelf(tmp_path).kernels() is None


def test_a_failure_beside_a_worker_is_an_error_and_no_hang(hired, monkeypatch):
    monkeypatch.setattr(workers.Worker, "receive", lambda _: bytes(2**62))
    with pytest.raises(onnxite.OnnxiteError, match="lack of memory"):
        onnxite.compile(perceptron(8, 8), cache=False)
