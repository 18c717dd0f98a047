"""The process that holds one engine's language model."""

import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.language.engines import ENGINES, Prompts
from benchmarks.worker import Worker, serve


class LanguageWorker(Worker):
    def open(self, engine: str, way: str, home: Path, threads: int) -> None:
        self._engine = ENGINES[engine].load(home, threads, **ENGINES[engine].ways[way])

    def read(self, prompts: Prompts, count: int) -> float:
        """The seconds to the first of `count` tokens."""
        self._steps = None  # its memory goes first
        self._steps = self._engine.steps(prompts, count)
        return self.decode(1)[0]

    def decode(self, count: int) -> list[float]:
        """The duration of each further step."""
        samples = []
        for _ in range(count):
            start = time.perf_counter()
            next(self._steps)
            samples.append(time.perf_counter() - start)
        return samples


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), LanguageWorker())
