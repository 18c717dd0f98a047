"""Look for crashes, false refusals and wrong answers in Onnxite.

examples:
  python -m fuzz --count 20000 --jobs 2       random graphs, on fresh seeds
  python -m fuzz --seed 1234 --count 1        one of them again
  python -m fuzz models --seconds 60          damaged ONNX files
  python -m fuzz --plant early_reuse --stop 1 a fault that it must find
"""

from __future__ import annotations

import argparse
import secrets
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from fuzz import campaign
from fuzz.files import Artifacts, Models
from fuzz.graphs import Graphs
from fuzz.inputs import Inputs
from fuzz.nodes import Nodes
from fuzz.planted import PLANTS
from fuzz.precisions import Precisions
from fuzz.rules import RULES
from fuzz.trial import targets

_SUBJECTS = {
    "graphs": lambda options: Graphs(tuple(options.rules), options.target),
    "inputs": lambda options: Inputs(tuple(options.rules)),
    "precisions": lambda options: Precisions(tuple(options.rules), options.target),
    "nodes": lambda _: Nodes(),
    "models": lambda _: Models(),
    "artifacts": lambda _: Artifacts(),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m fuzz", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("subject", nargs="?", choices=list(_SUBJECTS), default="graphs")
    add("--seed", type=int, default=secrets.randbelow(10**9), help="the first; by default fresh")
    add("--count", type=int, default=1000, help="how many seeds")
    add("--seconds", type=float, default=float("inf"), help="start no seed after this long")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--stop", type=int, metavar="N", help="stop after this many faults")
    add("--out", type=Path, default=Path("build/fuzz"), help="where failing models go")
    add("--rules", nargs="+", choices=sorted(RULES), default=(), help="grow graphs by these alone")
    add("--target", choices=list(targets()), help="by default, each seed picks one")
    add("--plant", choices=list(PLANTS), help="break the compiler on purpose")
    return parser


def main() -> None:
    options = _parser().parse_args()
    subject = _SUBJECTS[options.subject](options)
    print(f"{options.subject}, from seed {options.seed}", flush=True)
    with PLANTS[options.plant]() if options.plant else nullcontext():
        report = campaign.run(
            subject,
            range(options.seed, options.seed + options.count),
            jobs=options.jobs,
            seconds=options.seconds,
            most_faults=options.stop,
            folder=options.out / options.subject,
            log=partial(print, flush=True),
        )
    print(report)
    sys.exit(bool(report.faults))


main()
