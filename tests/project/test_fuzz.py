"""A quick seeded run of the fuzzer, and the faults that it must be able to find."""

import os
import signal
import time

import numpy as np
import pytest
from onnx.helper import make_node

import onnxite
from fuzz import campaign, fences, workers
from fuzz.files import Artifacts, Models
from fuzz.graphs import Graphs
from fuzz.planted import PLANTS
from fuzz.precisions import Precisions
from fuzz.program import Draft
from fuzz.trial import mismatch
from support import make_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

# Only to find each sooner: `python -m fuzz --plant NAME --stop 1` needs no such help.
NEAR = {
    "unmasked_tail": ("activation",),
    "loose_proof": ("pad",),
    "early_reuse": ("statistic", "join_earlier"),
    "forgotten_padding": ("conv",),
    "maximum_from_zero": ("pool",),
}


def test_random_graphs_are_right():
    report = campaign.run(Graphs(), range(20))
    assert not report.faults
    assert len(report.reached["operators"]) > 40 and "tiles" in report.reached["schedules"]


@pytest.mark.parametrize(
    ("rules", "seeds", "reaches"),
    [
        (("activation", "statistic", "matmul"), [1008, 1017, 1018], {"float16", "bfloat16"}),
        ((), [1014, 1034, 1054], {"outliers", "winograd F"}),
        (("overhanging_pool",), range(8), {"AveragePool", "MaxPool"}),
    ],
    ids=["narrow floats", "outliers", "large windows"],
)
def test_graphs_of_each_special_kind_are_right(rules, seeds, reaches):
    report = campaign.run(Graphs(rules, shrinking=0), seeds)
    assert not report.faults
    assert reaches <= {name for names in report.reached.values() for name in names}


def test_narrowed_graphs_are_close():
    report = campaign.run(Precisions(shrinking=0), range(6))
    assert not report.faults
    assert {"bf16", "int4", "int8+calibration"} <= report.reached["precisions"].keys()


def test_an_outlier_excuses_only_the_elements_that_depend_on_it():
    g = Draft(0)
    g.is_poisoned, g.has_outliers = False, True
    x = g.fresh([1, 1, 200], np.float32)
    y = g.op("Conv", x, g.constant([[[0.3, 0.7, -0.4]]], np.float32))
    sees = np.convolve(np.abs(x.arrays[0][0, 0]) > 1e3, np.ones(3), "valid") > 0
    assert np.array_equal(y.noise[0].swayed[0, 0], sees)
    assert not mismatch((y.arrays[0] + 0.01 * sees).astype(np.float32), y, 0)
    assert mismatch((y.arrays[0] + 0.01 * ~sees).astype(np.float32), y, 0)


def test_a_narrow_result_is_judged_as_if_it_rounded_once():
    g = Draft(0)
    g.is_poisoned = g.has_outliers = False
    x, a = (g.fresh([500], np.float16) for _ in range(2))
    y = g.op("Add", g.op("Mul", x, a), x)
    x, a = x.stored(0), a.stored(0)
    assert not mismatch((x.astype(np.float64) * a + x).astype(np.float16), y, 0)
    assert mismatch(x * a + x, y, 0)


@pytest.mark.parametrize(("subject", "count"), [(Models(), 75), (Artifacts(), 200)])
def test_damaged_files_are_refused_or_work(subject, count):
    report = campaign.run(subject, range(count))
    assert not report.faults
    assert report.tried == count > report.reached["outcomes"]["ran"]


@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_miscompilation_is_found(name):
    with PLANTS[name]():
        report = campaign.run(Graphs(NEAR[name], shrinking=0), range(200), most_faults=1)
    ((seed, found),) = report.faults.items()
    assert found.failure.kind.startswith(("mismatch", "out of bounds", "crash"))
    assert not campaign.run(Graphs(NEAR[name]), [seed]).faults


def test_a_failure_shrinks_to_its_node(tmp_path):
    with PLANTS["unmasked_tail"]():
        report = campaign.run(Graphs(("activation",)), range(50), most_faults=1, folder=tmp_path)
    ((seed, found),) = report.faults.items()
    assert found.text.count(" = ") == 1 and (tmp_path / str(seed) / "model.onnx").exists()


def test_a_fence_shows_a_stray_store_of_a_few_bytes():
    x = np.ones(17, np.float32)
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": x}, ["y"])

    def overrun(_):
        watch = fences.install()
        onnxite.compile(model, cache=False)(x)
        return watch.overrun()

    assert workers.isolated(overrun, 60) == []
    with PLANTS["unmasked_tail"]():
        assert workers.isolated(overrun, 60) == [x.nbytes]


def test_workers_outlive_a_crash_and_a_hang():
    def task(name, announce):
        announce("begun")
        if name == "crash":
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60 * (name == "hang"))
        return name

    assert workers.isolated(lambda announce: task("hang", announce), 0.2).how == "hang"
    results = dict(workers.each(task, ["crash", "fine"], 1, 60))
    assert results == {"crash": ("crash (SIGTERM)", "begun"), "fine": "fine"}
