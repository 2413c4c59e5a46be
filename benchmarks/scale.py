"""The unit costs behind docs/scale.md: CPU and bytes per row, requests per file, and the single-worker steps.

Each cost per row or file is the slope between a small and a large run, which leaves out start-up.
"""

import collections
import contextlib
import io
import json
import pickle
import sys
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.acting.rollout import RolloutOptions, plan_rollout
from rollbeam.cli.main import run
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import DATA, STAGING, CommitLog
from rollbeam.io.dataset.metadata import LogState, new_commit
from rollbeam.io.dataset.publishing import publish
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.sources.contract import Notes, ReadOptions
from rollbeam.io.sources.planning import SourceReader
from rollbeam.io.storage.location import Location
from tests.support.cli import data_files
from tests.support.servers import running_store

STEPS = 10**10
# The environment, and the steps of the small and the large run.
TASKS = {
    "CartPole-v1": (500_000, 4_000_000),
    "ALE/Pong-v5": (500, 4_000),
}
ROUND_TRIP_SECONDS = 0.05
EPISODES_A_FILE = 10


@contextlib.contextmanager
def cpu_seconds(found):
    started = time.process_time()
    yield
    found.append(time.process_time() - started)


def rollbeam(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = run([*map(str, arguments), "--json"])
    if status:
        raise SystemExit(err.getvalue())
    return json.loads(out.getvalue())


def as_plain_table(dataset, folder):
    """The same rows with none of our metadata, as another logger would have left them."""
    folder.mkdir()
    for path in data_files(dataset):
        pq.write_table(pq.read_table(path).replace_schema_metadata(None), folder / path.name)
    return folder


def per_row(folder):
    for env, sizes in TASKS.items():
        seconds, recorded = collections.defaultdict(list), []
        for steps in (sizes[0] // 10, *sizes):  # The first run pays for the imports.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                dataset = Path(scratch, "recorded")
                with cpu_seconds(seconds["record"]):
                    recorded.append(rollbeam("record", env, dataset, "--steps", steps, "--seed", 0))
                with cpu_seconds(seconds["convert a dataset"]):
                    rollbeam("convert", dataset, Path(scratch, "copy"))
                with cpu_seconds(seconds["evaluate"]):
                    rollbeam("evaluate", dataset, "--policy", "random", "--gamma", 0.99)
                if pa.types.is_list(pq.read_schema(data_files(dataset)[0]).field("obs").type):  # No images.
                    table = as_plain_table(dataset, Path(scratch, "table"))
                    with cpu_seconds(seconds["convert a table"]):
                        rollbeam("convert", table, Path(scratch, "converted"))
        _, small, large = recorded
        plan = plan_rollout(RolloutOptions(env=env, policy=PolicySpec.parse("random"), steps=STEPS, seed=0))
        print(
            f"{env}: {large['bytes'] / large['steps']:,.1f} bytes a row; {STEPS:,} steps are "
            f"{plan.item_count:,} work items of {len(pickle.dumps((plan, 0))):,} bytes"
        )
        for job, (_, few, many) in seconds.items():
            print(f"  {job}: {1e6 * (many - few) / (large['steps'] - small['steps']):,.2f} CPU us a row")


def per_file(_):
    with running_store("s3") as store:
        requests, files = collections.defaultdict(list), []
        for episodes in (10, 30):
            source, copy = f"{store.url}/{episodes}", f"{store.url}/{episodes}-copy"
            one_each = ["--max-rows-per-file", 200]  # A Pendulum episode has 200 steps.
            for job in (
                ["record", "Pendulum-v1", source, "--episodes", episodes, "--seed", 0, *one_each],
                ["convert", source, copy, *one_each],
                ["evaluate", source, "--policy", "random"],
            ):
                store.proxy.reset()
                rollbeam(*job, *store.arguments)
                requests[job[0]].append(collections.Counter(each.method for each in store.proxy.requests))
            files.append(len(store.location(f"{episodes}/data").files()))
        for job, (few, many) in requests.items():
            added = {method: count / (files[1] - files[0]) for method, count in (many - few).items()}
            print(f"{job}: {sum(added.values()):.1f} requests a file {added}")


def _small_dataset(folder):
    rollbeam("record", "CartPole-v1", folder, "--episodes", EPISODES_A_FILE, "--seed", 0)
    return CommitLog(Location.of(folder)).state


def _like(record, count):
    return [
        replace(record, staged=uuid.uuid4().hex, name=f"{index}.parquet", sha256=uuid.uuid4().hex * 2)
        for index in range(count)
    ]


def single_worker(folder, counts=(1_000, 10_000, 100_000)):
    """Commits of copies of one small file. They are real files, since a commit publishes and indexes each."""
    real = _small_dataset(folder / "one")
    content = data_files(folder / "one")[0].read_bytes()
    for count in counts:
        root, seconds = Location.of(folder / str(count)), []
        receipt = Receipt(_like(real.files[0], count), schema=real.schema)
        (staging := folder / str(count) / STAGING).mkdir(parents=True)
        for file in receipt.files:
            (staging / file.staged).write_bytes(content)
        with cpu_seconds(seconds):
            Committer(CommitLog(root), {}).commit([receipt])
        with cpu_seconds(seconds):
            log = CommitLog(root)
        reader = SourceReader((root,), ReadOptions())
        with cpu_seconds(seconds):
            found = reader.discover(LogState(), Notes())
            work = reader.plan(list(map(reader.survey, found)), LogState(), Notes())
        if len(EpisodeIndex(log).pieces(None)) != count * EPISODES_A_FILE:
            raise SystemExit(f"{root}: not every episode is in the index.")
        print(
            f"{count:,} files: commit {seconds[0]:.2f} CPU s and {log.path(1).size():,} bytes, open the "
            f"log {seconds[1]:.2f} CPU s, list and plan {seconds[2]:.2f} CPU s, "
            f"{len(work):,} work items of {len(pickle.dumps(work[0])):,} bytes"
        )


def publishing(folder):
    real = _small_dataset(folder / "one")
    with running_store("s3") as store:
        # The emulator serves one request at a time, so only a long delay shows what waiting alone costs.
        for count, delay in ((80, 0), (80, ROUND_TRIP_SECONDS), (320, ROUND_TRIP_SECONDS), (320, 1)):
            root, files = store.location(f"{count}-{delay}"), _like(real.files[0], count)
            store.proxy.reset()
            for file in files:
                (root / STAGING / file.staged).write_bytes(b"rows")
            log = CommitLog(root)
            log.append(new_commit("benchmark", files=files))
            store.proxy.reset()
            store.proxy.fault = lambda *_, delay=delay: time.sleep(delay)
            started, seconds = time.monotonic(), []
            with cpu_seconds(seconds):
                publish(log)
            elapsed, requests = time.monotonic() - started, len(store.proxy.requests)
            store.proxy.reset()
            if len((root / DATA).files()) != count or (root / STAGING).files():
                raise SystemExit(f"{root}: not every file was published.")
            print(
                f"publish {count} files, with {delay} s added to each request: "
                f"{elapsed:.1f} s, {requests} requests, {seconds[0]:.2f} CPU s with the proxy's"
            )


if __name__ == "__main__":
    for part in (per_row, per_file, single_worker, publishing):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
