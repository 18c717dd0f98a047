"""List, fetch and build the zoo's models."""

import argparse
import sys
import traceback
from pathlib import Path

from benchmarks.zoo.catalog import ENTRIES
from benchmarks.zoo.core import DEFAULT_DIR, ZooError, get, is_built


def main() -> int:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--dir", default=DEFAULT_DIR, help="default: %(default)s")
    parser = argparse.ArgumentParser(
        "python -m benchmarks.zoo", description="ONNX models with reference data."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", parents=[common], help="show the models")
    getter = commands.add_parser("get", parents=[common], help="fetch or build models")
    getter.add_argument("names", nargs="*", metavar="NAME")
    getter.add_argument("--all", action="store_true", help="every model")
    args = parser.parse_args()
    root = Path(args.dir).expanduser()

    if args.command == "list":
        print(f"{'NAME':22}{'BUILT':7}{'ALSO NEEDS':32}ORIGIN")
        for entry in ENTRIES:
            built = "yes" if is_built(entry, root) else "no"
            needs = ", ".join(entry.needs) or "-"
            print(f"{entry.name:22}{built:7}{needs:32}{entry.origin}")
        return 0

    known = {entry.name: entry for entry in ENTRIES}
    if args.all == bool(args.names):
        getter.error("give either model names or --all")
    if unknown := [name for name in args.names if name not in known]:
        getter.error(f"unknown: {', '.join(unknown)} (known: {', '.join(known)})")
    failed = []
    for name in args.names or known:
        try:
            print(f"{name}: {get(known[name], root)}", flush=True)
        except ZooError as error:
            print(f"{name}: {error}", file=sys.stderr)
            failed.append(name)
        except Exception:  # one broken download or export must not stop the rest
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
