"""Measures Rollbeam beside its peers, and prints each target with the measured ratio."""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers import commands, jobs, report, tables, tasks
from benchmarks.peers.harness import Harness
from benchmarks.peers.results import Results
from tests.support.peers import REPOSITORY

RESULTS = REPOSITORY / "build" / "benchmarks" / "peers"
SIDES = ("rollbeam", "floor", "rllib", "minari", "beam", "scope-rl")
# What runs each part, and its cases.
PARTS = {
    "write": (jobs.write, tasks.TITLES),
    "record": (jobs.record, tasks.TITLES),
    "live": (jobs.live, tasks.TITLES),
    "read": (jobs.read, tasks.TITLES),
    "packed": (jobs.packed, tasks.TITLES),
    "convert": (jobs.convert, tables.TITLES),
    "bytes": (jobs.weigh, tasks.TITLES),
    "estimators": (jobs.estimators, ["synthetic"]),
    "workers": (commands.workers, ["record"]),
    "growth": (commands.growth, commands.GROWING),
    "startup": (commands.startup, commands.STARTING),
}


def _names(text: str) -> list[str]:
    return text.split(",")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parts = [*PARTS, "report"]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all by default")
    parser.add_argument("--task", type=_names, default=[], help="only these environments or commands")
    parser.add_argument("--only", type=_names, default=[], help=f"only these sides: {', '.join(SIDES)}")
    parser.add_argument("--repeats", type=int, help="3 by default, and 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, whose figures mean nothing")
    options = parser.parse_args()
    options.parts = options.parts or parts
    cases = {case: None for part in PARTS if part in options.parts for case in PARTS[part][1]}
    for given, known in ((options.parts, parts), (options.only, SIDES), (options.task, cases)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"there is no {unknown[0]!r} here. Choose from {', '.join(known)}.")
    if options.repeats is not None and options.repeats < 1:
        parser.error(f"--repeats is {options.repeats}. Give 1 or more.")
    return options


def main() -> int:
    options = _parse()
    results = Results(RESULTS / "quick" if options.quick else RESULTS)
    results.folder.mkdir(parents=True, exist_ok=True)
    ran = [part for part in PARTS if part in options.parts]
    with tempfile.TemporaryDirectory(dir=RESULTS.parent, prefix="scratch") as scratch:
        repeats = options.repeats or (1 if options.quick else 3)
        harness = Harness(results, Path(scratch), options.quick, repeats, options.only)
        for part in ran:
            run, cases = PARTS[part]
            if chosen := [case for case in cases if not options.task or case in options.task]:
                for task in tasks.TITLES.keys() & chosen:
                    tasks.load(task)  # Made here, since the peers' environments lack the simulators.
                started = time.monotonic()
                run(harness, chosen)
                print(f"{part} took {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    report.show(results, ran or list(PARTS))
    if harness.failures:
        print(f"Failed: {'; '.join(harness.failures)}.", file=sys.stderr)
        return 1
    if "report" in options.parts:
        report.publish(results, results.folder if options.quick else report.DOCS)
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running contender is ended too.
    sys.exit(main())
