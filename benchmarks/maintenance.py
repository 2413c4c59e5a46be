"""What a dataset's size and age cost: appending to it, compacting it, and evaluating it afterwards.

Each figure is the median of three or five runs of a whole command. A missed limit fails the run.
"""

import concurrent.futures
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.evaluation.release import finish, start
from tests.support.cli import PROJECT

HOURS = 8760
missed = []


def elsewhere(function, *arguments):
    """A command's peak memory counts its parent's, so the data is made in another process."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def measured(commands, before=lambda run: None, runs=5):
    """By name, the median seconds and megabytes of each command. They take turns."""
    found = {name: [] for name in commands}
    for run in range(runs):
        before(run)
        for name, arguments in commands.items():
            started = time.monotonic()
            result, usage = finish(start(PROJECT, "-m", "rollbeam", *arguments, "--json"))
            found[name].append((time.monotonic() - started, usage.ru_maxrss / 1024, result["steps"]))
    medians = {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in found.items()}
    for name, (seconds, megabytes, steps) in medians.items():
        print(f"{name}: {steps:,} steps, {seconds:.2f} s, {megabytes:.0f} MB", flush=True)
    return medians


def at_most(limit, what, ratio):
    print(f"  {what}: {ratio:.2f} times, of at most {limit:.2f}", flush=True)
    missed.extend([what] * (ratio > limit))


def write_table(path, episodes, ended):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    zeros = np.zeros(episodes)
    columns = {"obs": zeros + 0.5, "action": zeros.astype(int), "reward": zeros, "terminated": zeros < ended}
    pq.write_table(pa.table({"episode": pa.array(np.arange(episodes)).cast(pa.string()), **columns}), path)


def append(folder):
    """The new row begins an episode or, in the dataset of open ones, continues one."""
    sizes = {
        "10 episodes": (10, True),
        "5 million episodes": (5_000_000, True),
        "300,000 open": (300_000, False),
    }
    for name, (episodes, ended) in sizes.items():
        elsewhere(write_table, table := folder / f"{name}.parquet", episodes, ended)
        finish(start(PROJECT, "-m", "rollbeam", "convert", table, folder / name, "--json"))

    def log_a_row(run):
        for name, (_, ended) in sizes.items():
            eps_id = f"new-{run}" if ended else 1000 * run
            (folder / f"logs of {name}").mkdir(exist_ok=True)
            row = f"episode,obs,action,reward,terminated\n{eps_id},0.5,0,0,true\n"
            (folder / f"logs of {name}/{run}.csv").write_text(row)
        time.sleep(1.5)  # Or `convert` would wait to see whether the file grows.

    commands = {f"append to {name}": ["convert", folder / f"logs of {name}", folder / name] for name in sizes}
    (seconds, megabytes, _), *others = measured(commands, log_a_row).values()
    for name, other in zip(list(sizes)[1:], others, strict=True):
        at_most(2, f"time for {name}", other[0] / seconds)
        at_most(1.3, f"memory for {name}", other[1] / megabytes)


def commit_in_parts(source, destination, commits):
    """The source's rows in equal commits, cut in mid-episode."""
    import rollbeam as rb
    from rollbeam.io.dataset.destination import open_destination
    from rollbeam.io.dataset.options import WriteOptions
    from rollbeam.io.dataset.scan import Scan
    from rollbeam.io.dataset.transaction import Committer
    from rollbeam.io.dataset.writer import StagingWriter
    from rollbeam.io.storage.location import Location

    held, root = open_destination(Location.of(source)), Location.of(destination)
    committer, steps = Committer(open_destination(root), {"command": "convert"}), held.state.totals.steps
    batches, batch, used = iter(Scan.of(held.root, held.state.files)), None, 0
    for number in range(commits):
        writer = StagingWriter(root, WriteOptions.create(), None)
        room = steps * (number + 1) // commits - steps * number // commits
        while room:
            if batch is None or used == batch.num_steps:
                batch, used = next(batches), 0
            rows = min(room, batch.num_steps - used)
            writer.write(batch.slice_rows(used, used + rows))
            used, room = used + rows, room - rows
        committer.commit([writer.finish()])
    print(f"{rb.history(destination)['version']:,} commits", flush=True)


def recorded_in_parts(folder, steps, commits):
    once, parts = folder / f"{steps} at once", folder / f"{steps} in parts"
    finish(
        start(
            PROJECT, "-m", "rollbeam", "record", "CartPole-v1", once, "--steps", steps, "--seed", 0, "--json"
        )
    )
    elsewhere(commit_in_parts, once, parts, commits)
    return once, parts


def compacted(folder, parts):
    """A compacted copy, and the peak memory of making it."""
    copy, converted = folder / "compacted", folder / "converted"

    def afresh(_):
        for each in (copy, converted):
            shutil.rmtree(each, ignore_errors=True)
        shutil.copytree(parts, copy)

    ours, theirs = measured(
        {"compact": ["compact", copy], "convert": ["convert", parts, converted]}, afresh, 3
    ).values()
    at_most(1 / 0.7, f"time of compact for {parts.name}", ours[0] / theirs[0])
    return copy, ours[1]


def year(folder):
    once, parts = recorded_in_parts(folder, 250 * HOURS, HOURS)
    measured({"evaluate hourly": ["evaluate", parts, "--policy", "random"]}, runs=3)
    copy, _ = compacted(folder, parts)
    datasets = {"at once": once, "compacted": copy}
    found = measured(
        {f"evaluate {name}": ["evaluate", each, "--policy", "random"] for name, each in datasets.items()}
    )
    at_most(
        1.3,
        "time of evaluating a compacted year",
        found["evaluate compacted"][0] / found["evaluate at once"][0],
    )


def memory(folder):
    """Both datasets fill more than one file, since the buffers grow until the first is full."""
    small, large = (
        compacted(folder, recorded_in_parts(folder, steps, 200)[1])[1] for steps in (12_000_000, 48_000_000)
    )
    at_most(1.3, "memory of compact for four times the rows", large / small)


if __name__ == "__main__":
    for part in (append, year, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
    sys.exit(f"Over the limit: {'; '.join(missed)}." if missed else None)
