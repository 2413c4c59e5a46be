"""Starts contenders in turn, each in a process of its own, and keeps their figures."""

import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers.checks import MismatchError
from benchmarks.peers.meter import MIN_SECONDS, Sample
from benchmarks.peers.results import Results
from tests.support.peers import REPOSITORY, isolated_environment, loopback_only, run_as_group

PEER_FILES = REPOSITORY / "build" / "benchmarks" / "peer-files"
_ENVIRONMENTS = {"rllib": REPOSITORY / ".venv-peers", "scope_rl": REPOSITORY / ".venv-d3rlpy"}
_MINARI = REPOSITORY / ".tools" / "minari"
_TIMEOUT_SECONDS = 900
_EXTRA_FLOOR_REPEATS = 2  # Rollbeam is close to the floor, so noise matters most there.
Found = dict[str, dict[str, Sample]]


class ContenderError(Exception):
    """A contender's process failed, or its output did not pass the check."""


@dataclass(frozen=True)
class Contender:
    """`run` gives samples by case and name. A name is `side`, or that and a variant after a slash.

    Neighbours that `alternate` on the same cases start together, and so meet the same swings in speed.
    """

    side: str
    cases: tuple[str, ...]
    run: Callable[[], Found]
    alternate: bool = False

    @property
    def places(self) -> list[tuple[str, str]]:
        return [(case, self.side) for case in self.cases]


@dataclass
class Harness:
    results: Results
    scratch: Path
    quick: bool
    repeats: int
    only: Sequence[str]
    failures: list[str] = field(default_factory=list)

    def compare(self, part: str, contenders: Sequence[Contender], repeats: int = 0) -> None:
        """Replaces the stored figures of the sides that run. Where a side fails, it is left with none."""
        chosen = [each for each in contenders if not self.only or each.side in self.only]
        failed, samples = set(), {place: {} for each in chosen for place in each.places}
        turns = [chosen] * (repeats or self.repeats)
        if self.repeats > 1 and not repeats and any(each.side == "floor" for each in chosen):
            turns += [[each for each in chosen if each.side in ("rollbeam", "floor")]] * _EXTRA_FLOOR_REPEATS
        for turn in turns:
            for _, group in itertools.groupby(turn, lambda each: each.cases if each.alternate else each):
                ready = [each for each in group if failed.isdisjoint(each.places)]
                for contender, found in zip(ready, self._together(part, ready), strict=True):
                    failed.update(() if found else contender.places)
                    for case, named in found.items():
                        for name, sample in named.items():
                            samples[case, contender.side].setdefault(name, []).append(sample)
        for (case, side), named in samples.items():
            self.results.replace(part, case, side, {} if (case, side) in failed else named)

    def _together(self, part: str, contenders: Sequence[Contender]) -> list[Found]:
        """The first runs in this thread, so that an interrupt ends it."""
        with ThreadPoolExecutor() as threads:
            others = threads.map(partial(self._attempt, part), contenders[1:])
            return [*(self._attempt(part, first) for first in contenders[:1]), *others]

    def _attempt(self, part: str, contender: Contender) -> Found:
        started, place = time.monotonic(), f"{part}, {contender.side}, {' '.join(contender.cases)}"
        try:
            found = contender.run()
        except (ContenderError, MismatchError) as error:
            self.failures.append(place)
            print(f"{place} failed: {error}", file=sys.stderr, flush=True)
            return {}
        print(f"{place}: {time.monotonic() - started:.1f} s with its checks", file=sys.stderr, flush=True)
        return found

    def job(self, side: str, job: str, cases: dict[str, dict[str, Any]], rounds: int = 0) -> Found:
        """Runs a function of a module in `sides`, cut off from the network."""
        python = _ENVIRONMENTS[side] / "bin" / "python" if side in _ENVIRONMENTS else Path(sys.executable)
        if not (needed := _MINARI if side == "minari" else python).exists():
            raise ContenderError(f"there is no {needed}. `make bench` installs it.")
        paths = os.pathsep.join(map(str, [REPOSITORY, *[_MINARI] * (side == "minari")]))
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            meter = [python, "-m", "benchmarks.peers.meter", side, job, folder, json.dumps(cases)]
            meter += map(str, (0, min(rounds, 1)) if self.quick else (MIN_SECONDS, rounds))
            return _answer([*loopback_only(), *meter], PYTHONPATH=paths)

    def files(self, side: str, task: str, sizes: Sequence[int], **form: str) -> list[str]:
        """Datasets of that side's own writing. A peer's are kept for later runs, and ours never are."""
        parent = self.scratch if side == "ours" else PEER_FILES
        folders = [parent / "-".join([side, task, *form.values(), str(steps)]) for steps in sizes]
        if missing := {path: steps for path, steps in zip(folders, sizes, strict=True) if not path.exists()}:
            unfinished = {str(self.scratch / f"{path.name}.new"): steps for path, steps in missing.items()}
            self.job(side, "make_files", {task: {"task": task, "folders": unfinished, **form}})
            parent.mkdir(exist_ok=True)
            for made, path in zip(unfinished, missing, strict=True):
                shutil.move(made, path)
        return list(map(str, folders))


def time_command(*command: object) -> tuple[Sample, str]:
    """A whole command's figures and what it printed. It chooses its own threads, as it would for a user."""
    sample = _answer(
        [sys.executable, "-m", "benchmarks.peers.usage", *map(str, command)], OMP_NUM_THREADS=None
    )
    return sample, sample.pop("output")


def _answer(command: Sequence[object], **changes: str | None) -> dict[str, Any]:
    # Not in the scratch folder: Ray's socket paths must stay under about 100 characters.
    with tempfile.TemporaryDirectory(prefix="peer", ignore_cleanup_errors=True) as home:
        environment = isolated_environment(Path(home)) | {"PYTHONDONTWRITEBYTECODE": None} | changes
        kept = {name: value for name, value in environment.items() if value is not None}
        status, output, errors = run_as_group(command, kept, Path(home), _TIMEOUT_SECONDS)
    answers = [line for line in output.splitlines() if line.startswith('{"')]
    if status != 0 or not answers:
        outcome = f"ran past {_TIMEOUT_SECONDS} s" if status is None else f"ended with status {status}"
        raise ContenderError(f"it {outcome}:\n{errors[-3000:]}")
    return json.loads(answers[-1])
