"""The process that holds one engine. It imports little, so its memory is the engine's."""

import importlib
import resource
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from benchmarks.engines import ENGINES


class Worker:
    """Each public method is a request that `EngineProcess` can send."""

    def load(
        self, engine: str, path: str, threads: int, options: dict[str, Any] | None = None
    ) -> float:
        """Return the seconds from a model file to something that runs."""
        module = importlib.import_module(engine)
        start = time.perf_counter()
        self._run = ENGINES[engine].load(module, path, threads, **options or {})
        return time.perf_counter() - start

    def feed(self, feeds: dict[str, NDArray[Any]]) -> None:
        self._feeds = feeds

    def outputs(self) -> list[NDArray[Any]]:
        return self._run(self._feeds)

    def time(self, seconds: float) -> list[float]:
        """Run for about `seconds`, at least once, and return the duration of each call."""
        run, feeds, clock = self._run, self._feeds, time.perf_counter
        samples: list[float] = []
        deadline = clock() + seconds
        while not samples or clock() < deadline:
            start = clock()
            run(feeds)
            samples.append(clock() - start)
        return samples

    def peak_bytes(self) -> int:
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, ru_maxrss would start from the parent's size.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def serve(connection: Connection, worker: Worker) -> None:
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, getattr(worker, method)(*arguments)))
        except Exception as error:  # an engine's refusal is a result to report
            connection.send((False, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Worker())
