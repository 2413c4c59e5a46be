"""The time and peak memory of `rollbeam evaluate` on up to 10 million steps, and on one long episode."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.evaluation.release import finish, start
from tests.support.cli import PROJECT

LONGEST, MOST_MEGABYTES = 10_000_000, 1000
POLICY = "examples.cartpole_policies:logging_policy"


def measured(*arguments):
    """The result, the cost in words, and the peak in megabytes."""
    started = time.monotonic()
    result, usage = finish(start(PROJECT, "-m", "rollbeam", *arguments, "--json"))
    seconds, cpu, peak = time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10
    return result, f"{seconds:.0f} s, {cpu:.0f} CPU s, {peak} MB", peak


def write_long_episode(path):
    """A row group at a time, since a process's peak counts its parent's size at the fork."""
    rng, writer = np.random.default_rng(0), None
    for t in np.split(np.arange(LONGEST), 100):
        columns = {
            "episode": 0 * t,
            "t": t,
            "terminated": t == LONGEST - 1,
            "propensity": np.full(len(t), 0.5),
        }
        columns |= {name: rng.integers(0, 2, len(t)) for name in ("obs", "action")}
        table = pa.table(columns | {"reward": rng.random(len(t))})
        writer = writer or pq.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def one_long_episode():
    with tempfile.TemporaryDirectory() as folder:
        table, dataset, policy = (Path(folder, name) for name in ("steps.parquet", "data", "policy.json"))
        write_long_episode(table)
        policy.write_text('{"probs": [0.49, 0.51]}')
        measured("convert", table, dataset)
        for kind, source in (("a table", table), ("a dataset", dataset)):
            result, cost, peak = measured("evaluate", source, "--policy", policy)
            print(f"One episode of {result['steps']:,} steps, from {kind}", cost, sep=" | ", flush=True)
            if peak >= MOST_MEGABYTES:
                raise SystemExit(f"That is over {MOST_MEGABYTES} MB.")


def main(sizes):
    with tempfile.TemporaryDirectory() as folder:
        recorded = 0
        for steps in sizes:
            measured(
                "record",
                "CartPole-v1",
                folder,
                "--steps",
                steps - recorded,
                "--seed",
                steps,
                "--layout",
                "compact",
            )
            recorded = steps
            for options in ([], ["--estimators", "all"]):
                result, cost, _ = measured("evaluate", folder, "--policy", POLICY, "--gamma", 0.99, *options)
                print(
                    f"{result['steps']:,} steps, {result['episodes']:,} episodes",
                    *options,
                    cost,
                    sep=" | ",
                    flush=True,
                )


if __name__ == "__main__":
    one_long_episode()
    main([int(float(size)) for size in sys.argv[1:]] or [10**6, 10**7])
