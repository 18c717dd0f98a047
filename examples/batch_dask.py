"""Score a data set on a dask.distributed cluster.

    python examples/batch_dask.py model.onnx rows.npy scores.npy [--scheduler ADDRESS]

The model has one input, whose first dimension is the batch; its first output is saved. It is
compiled once, here, and sent to each worker once. The workers need Onnxite, and never compile.
Without --scheduler the cluster is processes on this machine.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import onnxite


class HeldModel(WorkerPlugin):
    """Every worker unpickles this as it joins, so one that starts late or restarts has it too."""

    name = "onnxite-model"

    def __init__(self, model):
        self.model = model


def score_batch(rows):
    model = get_worker().plugins[HeldModel.name].model
    return model.run({model.inputs[0].name: rows})[model.outputs[0].name]


def score(client, model, rows, batch):
    client.register_plugin(HeldModel(model))
    batches = [rows[start : start + batch] for start in range(0, max(len(rows), 1), batch)]
    return np.concatenate(client.gather(client.map(score_batch, batches, pure=False)))


def local_cluster(workers):
    """It listens on this machine alone, and serves no dashboard."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("rows", type=Path, help="a .npy file with a row for each example")
    parser.add_argument("scores", type=Path, help="the .npy file to write")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    parser.add_argument("--target", default="host", help="the oldest CPU among the workers")
    parser.add_argument("--workers", type=int, default=2, help="processes in a local cluster")
    parser.add_argument("--batch", type=int, default=64, help="rows in a task")
    args = parser.parse_args()

    # One thread to a call: dask already runs a task on each core.
    model = onnxite.compile(args.model, target=args.target, threads=1)
    rows = np.load(args.rows, mmap_mode="r")
    with ExitStack() as stack:
        cluster = args.scheduler or stack.enter_context(local_cluster(args.workers))
        scores = score(stack.enter_context(Client(cluster)), model, np.asarray(rows), args.batch)
    np.save(args.scores, scores)
    print(f"scored {len(scores):,} rows")


if __name__ == "__main__":
    main()
