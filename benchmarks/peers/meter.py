"""Times a contender in its own process: `python -m benchmarks.peers.meter SIDE JOB FOLDER CASES SECONDS`."""

import contextlib
import gc
import importlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from benchmarks.peers import usage

Input = TypeVar("Input")
Sample = dict[str, float]
# A shared machine only ever slows a job down, so a short one is repeated for this long and its best run kept.
MIN_SECONDS = 3.0


class Meter:
    def __init__(self, folder: Path, min_seconds: float = 0.0) -> None:
        self.folder, self._min_seconds = folder, min_seconds
        self.samples: dict[str, Sample] = {}
        self._startup, self._warm = 0.0, False

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Counts as start-up, until the first job is timed. Loading the input counts nowhere."""
        started = time.perf_counter()
        yield
        if not self._warm:
            self._startup += time.perf_counter() - started

    def measure(
        self,
        name: str,
        job: Callable[[Input, Path], int],
        inputs: tuple[Input, Input],
        check: Callable[[Path], object] | None,
        *,
        pipeline: bool = False,
    ) -> None:
        """Warms up on the first input, times the second, and keeps the figures if `check` passes.

        `job` takes an input and a new path for any output, and returns its number of rows. For a
        `pipeline`, more runs on the first input show the fixed cost, which moves to start-up. `check`
        is None only for a bare environment, which has no output.
        """
        smallest, whole = inputs
        with self.starting():
            job(smallest, self.new_path())
        self._warm = True
        fixed = self._fastest(job, smallest, self._min_seconds / 6)[0] if pipeline else None
        sample, output = self._fastest(job, whole, self._min_seconds)
        if check:
            check(output)
        sample |= {"startup": self._startup, "fixed": 0.0}
        if output.exists():
            sample["bytes_per_row"] = size_of(output) / sample["rows"]
        # The difference of two similar figures would be mostly noise.
        if fixed and all(fixed[key] < sample[key] / 2 for key in ("seconds", "cpu", "rows")):
            sample |= {key: sample[key] - fixed[key] for key in ("seconds", "cpu", "rows")}
            sample["fixed"] = fixed["seconds"]
        self.samples[name] = sample

    def _fastest(
        self, job: Callable[[Input, Path], int], given: Input, seconds: float
    ) -> tuple[Sample, Path]:
        """The best run's figures, with the first run's memory, and the last run's output."""
        runs = [_timed(job, given, output := self.new_path())]
        while sum(run["seconds"] for run in runs) < seconds:
            shutil.rmtree(output.parent)
            runs.append(_timed(job, given, output := self.new_path()))
        return runs[0] | {key: min(run[key] for run in runs) for key in ("seconds", "cpu")}, output

    def new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), "output")

    def weigh(self, name: str, output: Path, rows: int) -> None:
        self.samples[name] = {"rows": rows, "bytes_per_row": size_of(output) / rows}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _timed(job: Callable[[Input, Path], int], given: Input, output: Path) -> Sample:
    gc.collect()
    before = usage.descendants()
    for pid in (os.getpid(), *before):
        usage.reset_peak(pid)
    held = sum(map(usage.peak_bytes, (os.getpid(), *before)))
    cpu = time.process_time() + usage.waited_cpu_seconds()
    started = time.perf_counter()
    rows = job(given, output)
    seconds, own = time.perf_counter() - started, time.process_time()
    after = usage.descendants()
    others = sum(spent - before.get(pid, 0) for pid, spent in after.items())
    return {
        "rows": int(rows),
        "seconds": seconds,
        "cpu": own + usage.waited_cpu_seconds() + others - cpu,
        "held": held,
        "peak": sum(map(usage.peak_bytes, (os.getpid(), *after))),
    }


def main(side: str, job: str, folder: str, cases: str, min_seconds: str) -> None:
    """`cases` is JSON: the job's arguments for each case."""
    meter, found = Meter(Path(folder), float(min_seconds)), {}
    with meter.starting():
        module = importlib.import_module(f"benchmarks.peers.sides.{side}")
    for case, arguments in json.loads(cases).items():
        meter.samples = found[case] = {}
        getattr(module, job)(meter, **arguments)
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
