import runpy
import sys
from pathlib import Path

import psutil
import pytest

from onnxite import ops
from support import assert_matches, compiled, random

distributed = pytest.importorskip("distributed")

EXAMPLE = Path(__file__).parents[2] / "examples" / "batch_dask.py"


def test_a_local_cluster_scores_and_its_workers_never_compile():
    example = runpy.run_path(str(EXAMPLE))
    weights, rows = random(8, 3), random(103, 8)
    model = compiled(lambda x: ops.matmul(x, ops.constant(weights)), x="f32[n, 8]")

    with example["local_cluster"](2) as cluster, distributed.Client(cluster) as client:
        assert_matches(example["score"](client, model, rows, 10), rows @ weights)
        assert list(client.run(lambda: "llvmlite" in sys.modules).values()) == [False, False]
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [socket for process in family for socket in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
