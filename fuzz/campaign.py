"""Running many seeds, and telling what was reached and what was found."""

from __future__ import annotations

import itertools
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from fuzz import workers
from fuzz.trial import Failure, warm_up

JUDGING = "judging"  # a death at this stage is the judge's own, if a new process dies of it too
_EXPLAINED_OF_A_KIND = 5


class Outcome(NamedTuple):
    failure: Failure | None
    reached: dict[str, set[str]]


class Finding(NamedTuple):
    failure: Failure
    text: str = ""
    is_ours: bool = True


class Subject(Protocol):
    patience: float

    def attempt(self, seed: int, announce: workers.Announce) -> Outcome: ...

    def explain(self, seed: int, failure: Failure, folder: Path | None) -> Finding: ...


@dataclass
class Report:
    tried: int = 0
    seconds: float = 0
    reached: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    findings: dict[int, Finding] = field(default_factory=dict)

    @property
    def faults(self) -> dict[int, Finding]:
        return {seed: found for seed, found in self.findings.items() if found.is_ours}

    def __str__(self) -> str:
        lines = [
            f"{len(counts)} {title}: "
            + ", ".join(f"{name} {n}" for name, n in counts.most_common())
            for title, counts in self.reached.items()
        ]
        seeds = defaultdict(list)
        for seed, found in self.findings.items():
            seeds[found.failure.kind + " (not ours)" * (not found.is_ours)].append(str(seed))
        lines += [
            f"{kind}: {len(some)}, seeds {' '.join(some[:12])}" for kind, some in seeds.items()
        ]
        lines.append(f"{self.tried} tried in {self.seconds:.0f} s; {len(self.faults)} fault(s)")
        return "\n".join(lines)


def run(
    subject: Subject,
    seeds: Iterable[int],
    *,
    jobs: int = 1,
    seconds: float = float("inf"),
    most_faults: int | None = None,
    folder: Path | None = None,
    log: Callable[[str], None] = lambda _: None,
) -> Report:
    warm_up()
    report, start = Report(), time.monotonic()

    def goes_on(_: int) -> bool:
        is_enough = most_faults is not None and len(report.faults) >= most_faults
        return time.monotonic() - start < seconds and not is_enough

    def explained(seed: int, failure: Failure) -> Finding:
        alike = sum(found.failure.kind == failure.kind for found in report.findings.values())
        if alike >= _EXPLAINED_OF_A_KIND and failure.kind != "mismatch":
            return Finding(failure)
        place = folder and folder / str(seed)
        if place is not None:
            shutil.rmtree(place, ignore_errors=True)
        found = workers.isolated(
            lambda _: subject.explain(seed, failure, place), 4 * subject.patience
        )
        return Finding(failure) if isinstance(found, workers.Death) else found

    tasks = itertools.takewhile(goes_on, seeds)
    for seed, outcome in workers.each(subject.attempt, tasks, jobs, subject.patience):
        if isinstance(outcome, workers.Death) and outcome.stage == JUDGING:
            again = workers.isolated(partial(subject.attempt, seed), subject.patience)
            is_judges = isinstance(again, workers.Death) and again.stage == JUDGING
            kind = "of the judge" if is_judges else "from memory that an earlier seed corrupted"
            report.findings[seed] = Finding(Failure(f"{outcome.how} {kind}"), is_ours=not is_judges)
            continue
        report.tried += 1
        if isinstance(outcome, workers.Death):
            outcome = Outcome(Failure(outcome.how, outcome.stage), {})
        for title, names in outcome.reached.items():
            report.reached[title].update(names)
        if outcome.failure is not None:
            found = report.findings[seed] = explained(seed, outcome.failure)
            log(f"seed {seed}: {found.failure.kind}: {found.failure.detail}\n{found.text}\n")
    report.seconds = time.monotonic() - start
    return report
