"""Times a contender in its own process, which the harness starts with the arguments of `main`."""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from benchmarks.peers import usage

Input = TypeVar("Input")
Sample = dict[str, float]
# A shared machine only ever slows a job down, so a short one is repeated for this long and its best run kept.
MIN_SECONDS = 3.0


class Meter:
    """With `rounds`, it takes the mean of that many runs, and calls `give_way` between them."""

    def __init__(
        self,
        folder: Path,
        min_seconds: float = 0.0,
        rounds: int = 0,
        give_way: Callable[[], None] = lambda: None,
    ) -> None:
        self.folder, self._min_seconds = folder, min_seconds
        self._rounds, self._give_way = rounds, give_way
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
        if self._rounds:
            means, output = self._means(job, inputs if pipeline else [whole])
            fixed, sample = means[0] if pipeline else None, means[-1]
        else:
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
        """The best run's figures, and the last run's output."""
        runs = [_timed(job, given, output := self.new_path())]
        while sum(run["seconds"] for run in runs) < seconds:
            shutil.rmtree(output.parent)
            runs.append(_timed(job, given, output := self.new_path()))
        return _summary(runs, min), output

    def _means(self, job: Callable[[Input, Path], int], inputs: Sequence[Input]) -> tuple[list[Sample], Path]:
        """Each input's mean figures, and the last run's output."""
        runs, output = [[] for _ in inputs], self.new_path()
        for _ in range(self._rounds):
            shutil.rmtree(output.parent)  # Else the other contender's syncs could have to write it.
            self._give_way()
            for own, given in zip(runs, inputs, strict=True):
                own.append(_timed(job, given, output := self.new_path()))
        return [_summary(own, statistics.fmean) for own in runs], output

    def new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), "output")

    def weigh(self, name: str, output: Path, rows: int) -> None:
        self.samples[name] = {"rows": rows, "bytes_per_row": size_of(output) / rows}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _summary(runs: Sequence[Sample], statistic: Callable[[list[float]], float]) -> Sample:
    """The runs' times, with the first run's memory."""
    return runs[0] | {key: statistic([run[key] for run in runs]) for key in ("seconds", "cpu")}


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


@contextlib.contextmanager
def _alone(lock: Path) -> Iterator[Callable[[], None]]:
    """Keeps other contenders waiting, and gives a function that lets one of them go first."""

    def give_way() -> None:
        fcntl.flock(file, fcntl.LOCK_UN)
        time.sleep(0.05)  # The lock has no queue.
        fcntl.flock(file, fcntl.LOCK_EX)

    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield give_way


def main(side: str, job: str, folder: str, cases: str, min_seconds: str, rounds: str) -> None:
    """`cases` is JSON: the job's arguments for each case."""
    with _alone(Path(folder).parent / "lock") as give_way:
        _run(Meter(Path(folder), float(min_seconds), int(rounds), give_way), side, job, cases)


def _run(meter: Meter, side: str, job: str, cases: str) -> None:
    found = {}
    with meter.starting():
        module = importlib.import_module(f"benchmarks.peers.sides.{side}")
    for case, arguments in json.loads(cases).items():
        meter.samples = found[case] = {}
        getattr(module, job)(meter, **arguments)
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
