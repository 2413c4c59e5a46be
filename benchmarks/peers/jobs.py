"""The parts that time a job inside a process: who runs, and on how many steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.peers import tables
from benchmarks.peers.harness import Contender, Found, Harness
from benchmarks.peers.tasks import TITLES, load

# Steps of CartPole, HalfCheetah and Pong. Slow contenders take a prefix of the same episodes.
_STEPS = {
    "all": (2_000_000, 400_000, 15_000),
    "rllib": (80_000, 40_000, 4_000),
    "beam": (50_000, 30_000, 4_000),
    "minari/hdf5": (10_000, 200_000, 8_000),
    "minari/arrow": (2_000, 50_000, 8_000),  # Its cost grows with the square of the number of episodes.
    "record": (8_000_000, 64_000, 8_000),
    "live": (400_000, 70_000, 6_000),
    "live, minari": (2_000, 6_000, 1_500),
    "packed": (400_000, 200_000, 15_000),
    "packed, rllib": (20_000, 20_000, 4_000),
    "read, rllib": (200_000, 100_000, 4_000),
    "bytes": (8_000, 20_000, 4_000),
    "quick": (2_000, 3_000, 1_500),
}
_TABLE_STEPS = {"parquet": 2_000_000, "csv": 2_000_000, "backfill": 250_000}
_SIDES = {"ours": "rollbeam", "scope_rl": "scope-rl"}


def _steps(harness: Harness, size: str, task: str) -> int:
    return _STEPS["quick" if harness.quick else size][list(TITLES).index(task)]


@dataclass(frozen=True)
class _Entry:
    """A module of `sides`, a key of `_STEPS`, and for Minari its storage. See `Meter` for `rounds`."""

    module: str
    size: str
    storage: str | None = None
    rounds: int = 0
    alternate: bool = False

    def form(self, task: str) -> dict[str, str]:
        if self.module != "rllib":
            return {"storage": self.storage} if self.storage else {}
        # Compressing observations slows vectors down, and speeds images up.
        return {"form": "packed" if task == "pong" else "rows"}


Arguments = Callable[[_Entry, str, int], dict[str, Any]]


def _contenders(
    harness: Harness, job: str, tasks: Sequence[str], entries: Sequence[_Entry], more: Arguments
) -> list[Contender]:
    """`more` gives arguments besides the task and its steps. It may write files, so it waits for the run."""

    def run(entry: _Entry, cases: tuple[str, ...]) -> Found:
        sizes = {task: _steps(harness, entry.size, task) for task in cases}
        arguments = {
            task: {"task": task, "steps": steps, **more(entry, task, steps)} for task, steps in sizes.items()
        }
        return harness.job(entry.module, job, arguments, entry.rounds)

    turns = [(entry, (task,)) for task in tasks for entry in entries if entry.module != "rllib"]
    # Ray takes so long to start that one process serves all the tasks.
    turns += [(entry, tuple(tasks)) for entry in entries if entry.module == "rllib"]
    return [
        Contender(_SIDES.get(entry.module, entry.module), cases, partial(run, entry, cases), entry.alternate)
        for entry, cases in turns
    ]


def _form(entry: _Entry, task: str, _: int) -> dict[str, Any]:
    return entry.form(task)


def _raw_files(harness: Harness, task: str, steps: int) -> list[str]:
    """Our datasets as bare pyarrow can write and read them."""
    return harness.files("ours", task, (1, steps), **({"images": "raw"} if task == "pong" else {}))


def write(harness: Harness, tasks: Sequence[str]) -> None:
    def more(entry: _Entry, task: str, steps: int) -> dict[str, Any]:
        if entry.module == "floor":
            return {"like": _raw_files(harness, task, steps)[1]}
        return entry.form(task)

    # Best runs would not repeat: the floor's job is so much shorter that it more often fits in a fast spell.
    entries = [
        _Entry("ours", "all", rounds=8, alternate=True),
        _Entry("floor", "all", rounds=8, alternate=True),
        _Entry("minari", "minari/hdf5", "hdf5", rounds=3),
        _Entry("beam", "beam", rounds=3),
        _Entry("rllib", "rllib", rounds=3),
    ]
    harness.compare("write", _contenders(harness, "write", tasks, entries, more))


def record(harness: Harness, tasks: Sequence[str]) -> None:
    entries = [_Entry("ours", "record"), _Entry("floor", "record")]
    harness.compare("record", _contenders(harness, "record", tasks, entries, _form))


def live(harness: Harness, tasks: Sequence[str]) -> None:
    entries = [_Entry("ours", "live"), _Entry("floor", "live"), _Entry("minari", "live, minari", "hdf5")]
    harness.compare("live", _contenders(harness, "live", tasks, entries, _form))


def read(harness: Harness, tasks: Sequence[str]) -> None:
    def more(entry: _Entry, task: str, steps: int) -> dict[str, Any]:
        if entry.module == "floor":
            return {"folders": _raw_files(harness, task, steps)}
        form = entry.form(task)
        return {"folders": harness.files(entry.module, task, (1, steps), **form), **form}

    minari = [_Entry("minari", f"minari/{storage}", storage) for storage in ("hdf5", "arrow")]
    entries = [_Entry("ours", "all"), _Entry("floor", "all"), *minari, _Entry("rllib", "read, rllib")]
    harness.compare("read", _contenders(harness, "read", tasks, entries, more))


def packed(harness: Harness, tasks: Sequence[str]) -> None:
    def more(_: _Entry, task: str, steps: int) -> dict[str, Any]:
        return {"folders": harness.files("rllib", task, (1, steps), form="packed")}

    entries = [_Entry("ours", "packed"), _Entry("rllib", "packed, rllib")]
    harness.compare("packed", _contenders(harness, "packed", tasks, entries, more))


def convert(harness: Harness, cases: Sequence[str]) -> None:
    def run(module: str, case: str) -> Found:
        sizes = 1, _STEPS["quick"][0] if harness.quick else _TABLE_STEPS[case]
        folders = [harness.scratch / f"{case}-{steps}" for steps in sizes]
        for folder, steps in zip(folders, sizes, strict=True):
            if not folder.exists():
                tables.save(case, load(tables.TASK, steps), folder)
        arguments = {"task": tables.TASK, "steps": sizes[1], "folders": list(map(str, folders))}
        if module == "floor" and case == "parquet":
            like = _raw_files(harness, tables.TASK, sizes[1])[1]
            return harness.job(module, "copy_parquet", {case: arguments | {"like": like}})
        return harness.job(module, "copy_csv" if module == "floor" else "convert", {case: arguments})

    for case in cases:
        contenders = [
            Contender(_SIDES.get(module, module), (case,), partial(run, module, case))
            for module in ("ours", "floor")
        ]
        # A backfill lasts long enough to need no extra turns.
        harness.compare("convert", contenders, harness.repeats if case == "backfill" else 0)


def weigh(harness: Harness, tasks: Sequence[str]) -> None:
    entries = [_Entry(module, "bytes") for module in ("ours", "minari", "rllib")]
    harness.compare("bytes", _contenders(harness, "weigh", tasks, entries, lambda *_: {}), repeats=1)


def estimators(harness: Harness, cases: Sequence[str]) -> None:
    arguments = {case: {"episodes": 200 if harness.quick else 10_000} for case in cases}
    contenders = [
        Contender(side, tuple(cases), partial(harness.job, module, "estimators", arguments))
        for module, side in _SIDES.items()
    ]
    harness.compare("estimators", contenders)
