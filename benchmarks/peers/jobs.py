"""The parts that time a job inside a process: who runs, and on how many steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.peers.harness import Contender, Harness
from benchmarks.peers.meter import Sample
from benchmarks.peers.tasks import TITLES

# Steps of CartPole, HalfCheetah and Pong. Slow contenders take a prefix of the same episodes.
_STEPS = {
    "all": (2_000_000, 400_000, 20_000),
    "rllib": (40_000, 25_000, 4_000),
    "beam": (100_000, 50_000, 8_000),
    "minari/hdf5": (20_000, 200_000, 8_000),
    "minari/arrow": (4_000, 50_000, 8_000),  # Its cost grows with the square of the number of episodes.
    "record": (6_000_000, 72_000, 6_000),
    "live": (200_000, 50_000, 5_000),
    "live, minari": (5_000, 15_000, 2_000),
    "packed": (400_000, 200_000, 15_000),
    "bytes": (20_000, 20_000, 4_000),
    "quick": (2_000, 3_000, 1_500),
}
_MINARI_STORAGES = ("hdf5", "arrow")  # Its third, Parquet, is the second with encoding added.
_SIDES = {"ours": "rollbeam", "scope_rl": "scope-rl"}


def _steps(harness: Harness, size: str, task: str) -> int:
    return _STEPS["quick" if harness.quick else size][list(TITLES).index(task)]


def _rllib_form(task: str) -> str:
    """Compressing observations slows vectors down, and speeds images up."""
    return "packed" if task == "pong" else "rows"


def _contender(
    harness: Harness,
    module: str,
    job: str,
    task: str,
    size: str,
    inputs: Callable[[int], dict[str, Any]] = lambda _: {},
    **arguments: str,
) -> Contender:
    """`inputs` gives more arguments from the number of steps. It makes files, so it waits for the run."""
    steps = _steps(harness, size, task)

    def run() -> dict[str, Sample]:
        return harness.job(module, job, task=task, steps=steps, **inputs(steps), **arguments)

    return Contender(_SIDES.get(module, module), run)


def _files(harness: Harness, module: str, task: str, **form: str) -> Callable[[int], dict[str, Any]]:
    return lambda steps: {"folders": harness.files(module, task, (1, steps), **form)}


def write(harness: Harness, task: str) -> None:
    contender, ours = partial(_contender, harness), _files(harness, "ours", task)
    contenders = [
        contender("ours", "write", task, "all"),
        contender("floor", "write", task, "all", lambda steps: {"like": ours(steps)["folders"][1]}),
        contender("rllib", "write", task, "rllib", form=_rllib_form(task)),
        *(contender("minari", "write", task, f"minari/{name}", storage=name) for name in _MINARI_STORAGES),
        contender("beam", "write", task, "beam"),
    ]
    harness.compare("write", task, contenders)


def record(harness: Harness, task: str) -> None:
    contenders = [_contender(harness, module, "record", task, "record") for module in ("ours", "floor")]
    harness.compare("record", task, contenders)


def live(harness: Harness, task: str) -> None:
    contender = partial(_contender, harness)
    contenders = [
        *(contender(module, "live", task, "live") for module in ("ours", "floor")),
        *(contender("minari", "live", task, "live, minari", storage=name) for name in _MINARI_STORAGES),
    ]
    harness.compare("live", task, contenders)


def read(harness: Harness, task: str) -> None:
    contender, files, form = partial(_contender, harness), partial(_files, harness), _rllib_form(task)
    contenders = [
        *(contender(module, "read", task, "all", files("ours", task)) for module in ("ours", "floor")),
        contender("rllib", "read", task, "packed", files("rllib", task, form=form), form=form),
        *(
            contender(
                "minari", "read", task, f"minari/{name}", files("minari", task, storage=name), storage=name
            )
            for name in _MINARI_STORAGES
        ),
    ]
    harness.compare("read", task, contenders)


def packed(harness: Harness, task: str) -> None:
    files = _files(harness, "rllib", task, form="packed")
    contenders = [
        _contender(harness, "ours", "packed", task, "packed", files),
        _contender(harness, "rllib", "packed", task, "rllib", files),
    ]
    harness.compare("packed", task, contenders)


def weigh(harness: Harness, task: str) -> None:
    contenders = [
        _contender(harness, module, "weigh", task, "bytes") for module in ("ours", "rllib", "minari")
    ]
    harness.compare("bytes", task, contenders, repeats=1)


def estimators(harness: Harness, case: str) -> None:
    episodes = 200 if harness.quick else 10_000
    contenders = [
        Contender(side, partial(harness.job, module, "estimators", episodes=episodes))
        for module, side in _SIDES.items()
    ]
    harness.compare("estimators", case, contenders)
