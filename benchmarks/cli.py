"""The command line: `python -m benchmarks [check] [MODEL ...]`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import cliffs, language, portable, precisions, report
from benchmarks.check import check
from benchmarks.cliffs.catalog import CASES
from benchmarks.cliffs.finder import find_cliffs
from benchmarks.engines import ENGINES, OURS, hold_to_avx2
from benchmarks.language import catalog, speed
from benchmarks.measure import Effort, measure
from benchmarks.process import EngineError
from benchmarks.startup import startup
from benchmarks.workloads import HEADLINE_SETS, Workload, ZooModel
from benchmarks.zoo.catalog import ENTRIES
from benchmarks.zoo.core import DEFAULT_DIR, INFO_FILE

FULL = Effort(rounds=5, seconds=0.25)
THOROUGH = Effort(rounds=8, seconds=0.2)
QUICK = Effort(rounds=2, seconds=0.1)
BRIEF = Effort(rounds=4, seconds=0.03)


def main(argv: Sequence[str]) -> int:
    if argv and argv[0] in _COMMANDS:
        return _COMMANDS[argv[0]](argv[1:])
    return _benchmark(argv)


def _check(argv: Sequence[str]) -> int:
    parser = _parser("python -m benchmarks check", "Verify every data set from one compile.")
    parser.add_argument("--threads", type=_positive, default=2, help="default: %(default)s")
    parser.add_argument("--engine", choices=ENGINES, default=OURS, help="default: %(default)s")
    args = parser.parse_intermixed_args(argv)
    models = _models(parser, args)
    failed = [model.name for model in models if not check(model, args.engine, args.threads)]
    print(f"failed: {', '.join(failed)}" if failed else "all right")
    return 1 if failed else 0


def _startup(argv: Sequence[str]) -> int:
    parser = _parser("python -m benchmarks startup", "From a new process to the first result.")
    parser.add_argument("--threads", type=_positive, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=_positive, default=7, help="default: %(default)s")
    args = parser.parse_intermixed_args(argv)
    return 0 if startup(_models(parser, args), args.threads, args.rounds) else 1


def _export(argv: Sequence[str]) -> int:
    from benchmarks.exported import check_export, detector, from_zoo  # imports the compiler

    parser = _parser("python -m benchmarks export", "Run each model's export from a C program.")
    parser.add_argument("--threads", type=_positive, default=2, help="default: %(default)s")
    parser.add_argument("--valgrind", action="store_true", help="also check its use of memory")
    parser.add_argument("--aarch64", action="store_true", help="also run it there, or under qemu")
    parser.epilog = "The MODEL `detector` is examples/detect.py."
    args = parser.parse_intermixed_args(argv)
    subjects = [detector()] if "detector" in args.models else []
    args.models = [name for name in args.models if name != "detector"]
    subjects += map(from_zoo, _models(parser, args) if args.models or not subjects else [])
    more = {"valgrind": args.valgrind, "aarch64": args.aarch64}
    verdicts = [check_export(subject, args.threads, **more) for subject in subjects]
    return 0 if all(verdicts) else 1


def _web(argv: Sequence[str]) -> int:
    from benchmarks import web  # imports the compiler

    parser = _parser("python -m benchmarks web", web.__doc__)
    add = parser.add_argument
    add("--threads", type=_positive, default=2, help="default: %(default)s")
    add("--seconds", type=float, default=2, help="of each round; default: %(default)s")
    add("--peer", type=Path, metavar="DIR", help="where `npm install onnxruntime-web` was run")
    args = parser.parse_intermixed_args(argv)
    if args.peer and not (args.peer / "node_modules" / "onnxruntime-web").is_dir():
        parser.error(f"run `npm install onnxruntime-web` in {args.peer} first")
    models = _models(parser, args)
    verdicts = [web.report(model, args.threads, args.seconds, args.peer) for model in models]
    return 0 if all(verdicts) else 1


def _portable(argv: Sequence[str]) -> int:
    parser = _parser("python -m benchmarks portable", portable.__doc__)
    add = parser.add_argument
    add("--threads", type=_positive, default=2, help="default: %(default)s")
    add("--windows", type=Path, metavar="PYTHON", help="the launcher that .ci/wine.sh makes")
    args = parser.parse_intermixed_args(argv)
    verdicts = [portable.report(x, args.threads, args.windows) for x in _models(parser, args)]
    return 0 if all(verdicts) else 1


def _scaling(argv: Sequence[str]) -> int:
    from benchmarks import scaling  # imports the compiler

    parser = argparse.ArgumentParser("python -m benchmarks scaling", description=scaling.__doc__)
    add = parser.add_argument
    add("--graphs", choices=scaling.GRAPHS, nargs="+", default=list(scaling.GRAPHS))
    add("--nodes", type=_positive, nargs=2, default=[5000, 50000], help="default: 5000 50000")
    args = parser.parse_args(argv)
    scaling.report(args.graphs, *args.nodes)
    return 0


def _compile(argv: Sequence[str]) -> int:
    from benchmarks import compiling  # imports Onnxite

    parser = _parser("python -m benchmarks compile", compiling.__doc__)
    add, figures = parser.add_argument, compiling.FIGURES
    add("--against", type=_source_tree, metavar="DIR", help="another version's `src`")
    add("--figures", choices=figures, nargs="+", default=figures, help="default: all")
    add("--rounds", type=_positive, default=1, help="default: %(default)s")
    args = parser.parse_intermixed_args(argv)
    models = _models(parser, args)
    return 0 if compiling.report(models, args.figures, args.against, args.rounds) else 1


def _large(argv: Sequence[str]) -> int:
    from benchmarks import large  # imports Onnxite

    parser = argparse.ArgumentParser("python -m benchmarks large", description=large.__doc__)
    add = parser.add_argument
    add("--gigabytes", type=float, default=4, help="of weights; default: %(default)s")
    add("--width", type=_positive, default=2048, help="of its layers; default: %(default)s")
    args = parser.parse_args(argv)
    try:
        return 0 if large.check(args.gigabytes, args.width) else 1
    except EngineError as error:
        parser.exit(1, f"it failed: {error}\n")


def _soak(argv: Sequence[str]) -> int:
    from benchmarks.soak import soak  # imports the compiler

    parser = _parser(
        "python -m benchmarks soak", "Right answers in flat memory, as in a server.", "minilm"
    )
    add = parser.add_argument
    add("--minutes", type=float, default=10, help="of calls from many threads; default: 10")
    add("--callers", type=_positive, default=8, help="default: %(default)s")
    add("--cycles", type=_positive, default=1000, help="loads, and then runs; default: %(default)s")
    args = parser.parse_intermixed_args(argv)
    models = _models(parser, args)
    return 0 if soak(models, 60 * args.minutes, args.callers, args.cycles) else 1


def _cliffs(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks cliffs", description=cliffs.__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="NAME", help="only the cases whose names hold one of these")
    add("--threads", type=_positive, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    args = parser.parse_intermixed_args(argv)
    cases = [case for case in CASES if any(part in case.name for part in args.parts or [""])]
    if not cases:
        parser.error(f"no case is named so; the names are {', '.join(c.name for c in CASES)}")
    verdicts = [find_cliffs(cases, threads, BRIEF) for threads in args.threads]
    return 0 if all(verdicts) else 1


def _units(argv: Sequence[str]) -> int:
    from benchmarks import units  # imports the compiler

    parser = _parser("python -m benchmarks units", units.__doc__)
    parser.add_argument("--threads", type=_positive, default=32, help="default: %(default)s")
    args = parser.parse_intermixed_args(argv)
    print(f"| Model | ms on one core | In kernels of {args.threads} units or more |\n|---|--:|--:|")
    for model in _models(parser, args):
        seconds, share = units.shared_time(model, args.threads)
        print(f"| {model.name} | {1000 * seconds:.3g} | {share:.0%} |", flush=True)
    return 0


def _precision(argv: Sequence[str]) -> int:
    parser = _parser("python -m benchmarks precision", precisions.__doc__)
    add = parser.add_argument
    add("--way", choices=precisions.WAYS, required=True)
    add("--threads", type=_positive, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    add("--set", type=int, default=0, metavar="K", help="the one to time; default: %(default)s")
    args = parser.parse_intermixed_args(argv)
    way = precisions.WAYS[args.way]
    args.models = args.models or list(way.models)
    precisions.report(way, _models(parser, args), args.threads, args.set, THOROUGH)
    return 0


def _perplexity(argv: Sequence[str]) -> int:
    from benchmarks import perplexity  # needs gguf and safetensors

    parser = _parser("python -m benchmarks perplexity", perplexity.__doc__, "smollm2-135m")
    add = parser.add_argument
    add("--text", type=Path, required=True, metavar="FILE")
    add("--precisions", nargs="*", default=["f32", "int8", "int4"], metavar="NAME")
    add("--windows", type=_positive, default=20, help="default: %(default)s")
    add("--llama", type=Path, metavar="DIR", help="where llama.cpp's programs are")
    args = parser.parse_intermixed_args(argv)
    for model in _models(parser, args):
        perplexity.report(model, args.text, args.precisions, args.windows, args.llama)
    return 0


def _language(argv: Sequence[str]) -> int:
    parser = _parser("python -m benchmarks language", language.__doc__, *catalog.TIMED)
    parser.set_defaults(dir=language.DEFAULT_DIR)
    add = parser.add_argument
    add("--threads", type=_positive, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    lengths = {"default": [64, 512, 4096], "metavar": "N", "help": "default: %(default)s"}
    add("--contexts", type=_positive, nargs="+", **lengths)
    add("--figures", choices=speed.FIGURES, nargs="+", default=speed.FIGURES, help="default: all")
    add("--engines", choices=speed.ENGINES, nargs="+", default=speed.ENGINES, help="default: all")
    args = parser.parse_intermixed_args(argv)
    if unknown := set(args.models) - set(catalog.TIMED):
        parser.error(f"{', '.join(sorted(unknown))}: the models are {', '.join(catalog.TIMED)}")
    homes = [Path(args.dir).expanduser().absolute() / name for name in args.models]
    _require_built(parser, [home / catalog.INT4 for home in homes])
    plan = speed.Plan(args.figures, args.contexts, list(dict.fromkeys(args.engines)))
    try:
        speed.report(homes, args.threads, plan)
    except EngineError as error:
        parser.exit(1, f"an engine failed: {error}\n")
    return 0


def _language_check(argv: Sequence[str]) -> int:
    from benchmarks.language import check as greedy  # imports ONNX Runtime

    parser = argparse.ArgumentParser("python -m benchmarks language-check", None, greedy.__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="default: each float32 model in --dir")
    add("--dir", default=language.DEFAULT_DIR, help="default: %(default)s")
    add("--threads", type=_positive, default=2, help="default: %(default)s")
    args = parser.parse_intermixed_args(argv)
    files = args.files or [
        Path(args.dir).expanduser() / name / form / "model.onnx"
        for name, entry in catalog.ENTRIES.items()
        for form in entry.forms
        if form != catalog.INT4
    ]
    _require_built(parser, files)
    verdicts = [greedy.check(file, args.threads) for file in files]
    return 0 if all(verdicts) else 1


def _require_built(parser: argparse.ArgumentParser, paths: Sequence[Path]) -> None:
    if missing := [str(path) for path in paths if not path.exists()]:
        parser.error(f"missing: {', '.join(missing)}. `make language-zoo` builds the models")


def _benchmark(argv: Sequence[str]) -> int:
    parser = _parser("python -m benchmarks", "Latency, compile time and memory beside the peers.")
    parser.epilog = f"Each with its own --help: {', '.join(_COMMANDS)}."
    add = parser.add_argument
    add("--threads", type=_positive, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    add("--engines", choices=ENGINES, nargs="+", default=list(ENGINES), help="default: all")
    add("--sets", type=int, nargs="+", metavar="K", help="default: 0, and a decoder's decode step")
    add("--batch", type=_positive, metavar="N", help="set 0 repeated to a batch of N")
    add("--avx2", action="store_true", help="hold to AVX2, without ONNX Runtime, which cannot be")
    add("--quick", action="store_true", help="fewer and shorter rounds")
    add("--json", type=_output_file, metavar="FILE", help="also write every figure")
    add("--chart", type=_chart_file, metavar="FILE", help="also draw the speedups: .svg or .png")
    args = parser.parse_intermixed_args(argv)

    engines = [
        engine for engine in (hold_to_avx2() if args.avx2 else ENGINES) if engine in args.engines
    ]
    rows = []
    for model in _models(parser, args):
        workloads = _workloads(model, args.sets, args.batch)
        if not workloads:
            continue
        for threads in dict.fromkeys(args.threads):
            print(f"{model.name}, {report.threads_title(threads)}", file=sys.stderr)
            rows += measure(model, workloads, engines, threads, QUICK if args.quick else FULL)
    if not rows:
        parser.error("nothing to measure")

    print(report.as_markdown(rows))
    if args.json:
        args.json.write_text(report.as_json(rows))
    if args.chart:
        from benchmarks.chart import draw  # matplotlib is slow to import

        draw(rows, args.chart)
    return 1 if OURS in engines and any(row.results[OURS].failure for row in rows) else 0


def _parser(program: str, description: str, *models: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description)
    default = f"default: {' '.join(models) or 'the whole zoo'}"
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(models), help=default)
    parser.add_argument("--dir", default=DEFAULT_DIR, help="the zoo; default: %(default)s")
    return parser


def _models(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[ZooModel]:
    root = Path(args.dir).expanduser()
    names = args.models or [entry.name for entry in ENTRIES]
    if not args.models and args.dir != DEFAULT_DIR:
        names = sorted(info.parent.name for info in root.glob(f"*/{INFO_FILE}")) or names
    if missing := [name for name in names if not (root / name / INFO_FILE).is_file()]:
        parser.error(
            f"not in {root}: {', '.join(missing)}. "
            "`make zoo` builds the models that `python -m benchmarks.zoo list` names"
        )
    return [ZooModel(root / name) for name in names]


def _workloads(model: ZooModel, sets: Sequence[int] | None, batch: int | None) -> list[Workload]:
    if sets is None:
        sets = () if batch else HEADLINE_SETS.get(model.name, (0,))
    found = {f"set {k}": model.workload(k) if k in model.sets else None for k in sets}
    if batch:
        found["known batch axis"] = model.batched(batch)
    for what, workload in found.items():
        if workload is None:
            print(f"{model.name} has no {what}: skipped", file=sys.stderr)
    return [workload for workload in found.values() if workload]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _output_file(text: str) -> Path:
    """Checked before the measurements, which a bad path would otherwise waste."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return path


def _source_tree(text: str) -> Path:
    path = Path(text).expanduser().resolve()
    if not (path / "onnxite" / "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} does not hold the package onnxite")
    return path


def _chart_file(text: str) -> Path:
    if not text.endswith((".svg", ".png")):
        raise argparse.ArgumentTypeError(f"{text} does not end in .svg or .png")
    return _output_file(text)


_COMMANDS = {
    "check": _check,
    "startup": _startup,
    "export": _export,
    "web": _web,
    "portable": _portable,
    "scaling": _scaling,
    "compile": _compile,
    "large": _large,
    "soak": _soak,
    "cliffs": _cliffs,
    "units": _units,
    "precision": _precision,
    "perplexity": _perplexity,
    "language": _language,
    "language-check": _language_check,
}
