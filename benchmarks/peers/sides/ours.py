"""Rollbeam with its defaults. Each job imports what it needs, so that its start-up is its own."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import rollbeam as rb
from benchmarks.peers import workloads
from benchmarks.peers.checks import VALUES, MismatchError, check_close, check_equal, check_rows
from benchmarks.peers.meter import Meter
from benchmarks.peers.parquet_rows import check_stored, stored_rows
from benchmarks.peers.replay import check_replay
from benchmarks.peers.tasks import ENVS, FACTORIES, SEED, Rows, Source, load, spaces
from benchmarks.peers.workloads import BATCH_ROWS, EPISODE_STEPS, GAMMA, count_passes, loop, sources

BATCH_BYTES = 8 << 20


def _batches(task: str, source: Source) -> list["rb.Episodes"]:
    """An episode that is larger than a batch comes in pieces, as it does from a rollout."""
    rows, ids = BATCH_BYTES // (2 * source.observations[0].nbytes + 64), iter(source.ids())
    observation_space, action_space = spaces(task)
    batches = []
    for part in source.batches(rows):
        batch = rb.Episodes.from_arrays(
            obs=part.observations,
            actions=part.actions,
            rewards=part.rewards,
            terminated=part.terminated,
            truncated=part.truncated,
            lengths=part.lengths,
            ids=[next(ids) for _ in range(len(part))],
            observation_space=observation_space,
            action_space=action_space,
        )
        if part.steps < 2 * rows:
            batches.append(batch)
        else:
            starts = range(0, part.steps, rows)
            batches += [batch.slice_rows(start, min(start + rows, part.steps)) for start in starts]
    return batches


def _write(batches: list["rb.Episodes"], output: Path, **options: Any) -> int:
    from benchmarks.peers.feeding import fed

    with fed([[batch] for batch in batches]) as episodes:
        episodes | rb.ToTransitions() | rb.WriteTransitions(str(output), **options)
    return sum(batch.num_steps for batch in batches)


def _command(*arguments: object) -> int:
    from rollbeam.cli.main import run

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        check_equal("the exit status", run([*map(str, arguments), "--json"]), 0)
    return json.loads(printed.getvalue())["steps"]


def make_files(_: Meter, task: str, folders: dict[str, int], images: str = "auto") -> None:
    for folder, steps in folders.items():
        _write(_batches(task, load(task, steps)), Path(folder), images=images)


def write(meter: Meter, task: str, steps: int) -> None:
    small, large = sources(task, steps)
    inputs = _batches(task, small), _batches(task, large)
    meter.measure("rollbeam", _write, inputs, lambda output: check_stored(output, task, large), pipeline=True)


def weigh(meter: Meter, task: str, steps: int) -> None:
    source = load(task, steps)
    for layout in ("full", "compact"):
        _write(_batches(task, source), output := meter.new_path(), layout=layout)
        check_stored(output, task, source)
        meter.weigh(f"rollbeam/{layout}", output, source.steps)


def record(meter: Meter, task: str, steps: int) -> None:
    reported = []

    def job(amount: int, output: Path) -> int:
        reported.append(_command("record", ENVS[task], output, "--steps", amount, "--seed", SEED))
        return reported[-1]

    def check(output: Path) -> None:
        check_equal("rows that replay", check_replay(output, task), reported[-1])
        if reported[-1] < steps:
            raise MismatchError(f"{reported[-1]:,} steps were recorded of {steps:,}.")

    meter.measure("rollbeam", job, (1, steps), check, pipeline=True)


def live(meter: Meter, task: str, steps: int) -> None:
    source = load(task, steps)
    with meter.starting():
        envs = FACTORIES[task](), FACTORIES[task]()

    def job(given: tuple[Any, int], output: Path) -> int:
        with rb.RecordEpisodes(given[0], str(output)) as env:
            return loop(env, given[1])

    def number(ids: pa.Array) -> np.ndarray:
        return np.array([int(name.rpartition("-")[2]) for name in ids.to_pylist()])

    inputs = (envs[0], 1), (envs[1], len(source))
    meter.measure(
        "rollbeam", job, inputs, lambda output: check_rows(stored_rows(output, task, number), source)
    )


def read(meter: Meter, task: str, steps: int, folders: list[str]) -> None:
    def batches(folder: str) -> Iterator[Rows]:
        return rb.open_dataset(folder).transitions(batch_size=BATCH_ROWS, columns=VALUES)

    meter.measure(
        "rollbeam",
        lambda folder, _: count_passes(lambda: batches(folder)),
        tuple(folders),
        lambda _: check_rows(batches(folders[1]), load(task, steps)),
    )


def convert(meter: Meter, task: str, steps: int, folders: list[str]) -> None:
    meter.measure(
        "rollbeam",
        lambda folder, output: _command("convert", folder, output),
        tuple(folders),
        lambda output: check_stored(output, task, load(task, steps)),
        pipeline=True,
    )


packed = convert


def logged_decisions(steps: Rows) -> list["rb.Episodes"]:
    batches, size = [], 500 * EPISODE_STEPS
    for start in range(0, len(steps["actions"]), size):
        part = {name: column[start : start + size] for name, column in steps.items()}
        rows = len(part["actions"])
        taken, obs = (np.arange(rows), part["actions"]), np.zeros(rows, np.int64)
        batches.append(
            rb.Episodes.from_arrays(
                obs=obs,
                new_obs=obs,
                actions=part["actions"],
                rewards=part["rewards"],
                terminated=True,
                lengths=np.full(rows // EPISODE_STEPS, EPISODE_STEPS),
                outputs={
                    "action_logp": np.log(part["logged"]),
                    "target_logp": np.log(part["target"][taken]),
                    "q": part["q"][taken],
                    "v": (part["target"] * part["q"]).sum(axis=1),
                },
            )
        )
    return batches


def estimators(meter: Meter, episodes: int) -> None:
    with meter.starting():
        from rollbeam.estimators.accumulator import accumulate
        from rollbeam.estimators.registry import ESTIMATORS, needs_of
        from rollbeam.estimators.weighting import Target
        from rollbeam.evaluation.evaluator import evaluate_episodes
        from rollbeam.evaluation.options import EvaluationOptions

    inputs = workloads.decisions(20), workloads.decisions(episodes)
    expected, found = workloads.textbook_estimates(inputs[1]), {}

    def points(steps: Rows, _: Path) -> int:
        """From the very arrays that SCOPE-RL is given."""
        rows, target, q = len(steps["actions"]), steps["target"], steps["q"]
        taken = np.arange(rows) * q.shape[1] + steps["actions"]
        policy = Target(
            np.log(target.take(taken) / steps["logged"]), q.take(taken), np.einsum("ij,ij->i", target, q)
        )
        lengths = np.full(rows // EPISODE_STEPS, EPISODE_STEPS)
        (sums,), _ = accumulate(None, lengths, steps["rewards"], [policy], GAMMA, needs_of(expected))
        for name in expected:
            samples = ESTIMATORS[name].samples(sums, GAMMA)
            found[name] = np.exp(samples.scale) * samples.values[0]
        return rows

    def with_intervals(batches: list[rb.Episodes], _: Path) -> int:
        options = EvaluationOptions.create(
            "column:target_logp", gamma=GAMMA, estimators=[*expected], q_column="q", v_column="v"
        )
        result = evaluate_episodes(batches, options)
        found.update({name: each["value"] for name, each in result["policies"][0]["estimates"].items()})
        return result["steps"]

    def check(_: Path) -> None:
        check_close(found, expected, workloads.ESTIMATE_TOLERANCE)
        found.clear()

    meter.measure("rollbeam", points, inputs, check)
    meter.measure("rollbeam/with intervals", with_intervals, tuple(map(logged_decisions, inputs)), check)
