"""Verify an engine on every data set of a model, from one compile."""

from benchmarks.process import EngineError, EngineProcess
from benchmarks.workloads import ZooModel


def check(model: ZooModel, engine: str, threads: int) -> bool:
    """Print each data set's error, and return whether all are right."""
    with EngineProcess() as process:
        try:
            seconds = process.call("load", engine, str(model.path), threads)
        except EngineError as error:
            print(f"{model.name}: FAILED to compile: {error}", flush=True)
            return False
        print(f"{model.name}: compiled in {seconds:.1f} s", flush=True)
        verdicts = [_check_set(process, model, index) for index in model.sets]
    return all(verdicts)


def _check_set(process: EngineProcess, model: ZooModel, index: int) -> bool:
    workload = model.workload(index)
    try:
        process.call("feed", workload.feeds)
        outputs = process.call("outputs")
    except EngineError as failure:
        print(f"  {workload.label}: FAILED: {failure}", flush=True)
        return False
    error = workload.error(outputs)
    right = error <= workload.tolerance
    print(
        f"  {workload.label}: {'ok' if right else 'WRONG'}, "
        f"{'RMS' if workload.by_rms else 'worst'} error {error:.1e}, "
        f"tolerance {workload.tolerance:.1e}",
        flush=True,
    )
    for (name, want), got in zip(workload.expected.items(), outputs, strict=False):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            print(f"    {name} is {got.dtype}{[*got.shape]}, not {want.dtype}{[*want.shape]}")
    return right
