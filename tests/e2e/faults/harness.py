"""One schedule: a job, a store, some faults, then a clean rerun, with a plain reader watching throughout."""

import concurrent.futures
import contextlib
import io
import json
import multiprocessing
import threading
import types
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.io.dataset.cleaning import clean
from rollbeam.io.dataset.verification import verify
from rollbeam.io.storage.location import Location
from tests.e2e.faults import faulty_run
from tests.support.rllib_files import pack, write_rows

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "tests.e2e.faults.faulty_run",
        "rollbeam.pipelines.executors.dask",
        "apache_beam.runners.direct.executor",
        "apache_beam.runners.direct.transform_evaluator",
        "rollbeam.pipelines.record",
        "rollbeam.pipelines.convert",
        "adlfs",
        "gcsfs",
        "s3fs",
    ]
)
ORDER = [("eps_id", "ascending"), ("t", "ascending")]


class Command(NamedTuple):
    """`arguments` come before the dataset, and `options` are keywords. It must give the `expected` rows."""

    name: str
    arguments: list
    options: dict
    expected: pa.Table | None = None

    def line(self, store, plan):
        flags = [
            f"--{name.replace('_', '-')}"
            + f"={json.dumps(value) if isinstance(value, dict) else value}" * (value is not True)
            for name, value in (self.options | {"storage_options": store.options or {}}).items()
        ]
        return [self.name, *self.arguments, store.url, *flags, *["--", *faulty_run.ON_A_GRAPH] * plan.graph]


def record_command(seed):
    options = {"env_kwargs": {"limit": 600}, "episodes": 9, "seed": seed, "max_rows_per_file": 12}
    return Command("record", ["tests.support.envs:countdown"], options)


def convert_job(folder):
    """Two RLlib workers whose episodes cross every file boundary. The truth is made here, not by Rollbeam."""
    truth = {"eps_id": [], "t": [], "obs": [], "terminateds": []}
    for worker, lengths in enumerate([(7, 9, 2), (12, 5)]):
        steps = [
            (f"{worker}-{n}", t, t == length - 1) for n, length in enumerate(lengths) for t in range(length)
        ]
        steps = steps[:-1]
        for counter, start in enumerate(range(0, len(steps), 9)):
            ids, numbers, ends = zip(*steps[start : start + 9], strict=True)
            columns = {
                "eps_id": list(ids),
                "obs": [pack(np.float32([t, worker])) for t in numbers],
                "actions": [0] * len(ids),
                "rewards": [1.0] * len(ids),
                "new_obs": [pack(np.float32([t + 1, worker])) for t in numbers],
                "terminateds": list(ends),
            }
            write_rows(folder, worker, counter, columns)
        for eps_id, t, end in steps:
            for name, value in zip(truth, (eps_id, t, [t, worker], end), strict=True):
                truth[name].append(value)
    return Command("convert", [str(folder)], {"max_rows_per_file": 6}, pa.table(truth).sort_by(ORDER))


class Result(NamedTuple):
    """`status` is None for a process that was killed."""

    status: int | None
    errors: str = ""
    moments: int = 0
    retries: int = 0


class Run:
    """A command in its own process."""

    def __init__(self, command, store, plan):
        place = types.SimpleNamespace(url=store.url, options=store.options)
        self.started = PROCESSES.Event()
        self._results, theirs = PROCESSES.Pipe(duplex=False)
        self.process = PROCESSES.Process(
            target=faulty_run.main, args=(command, place, plan, self.started, theirs)
        )
        self.process.start()
        theirs.close()

    def result(self):
        self.process.join(180)
        if self.process.exitcode is None:
            self.process.kill()
            raise AssertionError("the command hung")
        if self.process.exitcode == -9:
            return Result(None)
        assert self.process.exitcode == 0, "the command ended in a traceback"
        return Result(*self._results.recv())


def start(job, store, **plan):
    return Run(job, store, faulty_run.Plan(**plan))


def failed_clearly(result):
    assert result.status == 0 or (result.errors.startswith("Error: ") and result.errors.count("\n") == 1), (
        result
    )
    return result.status != 0


@contextlib.contextmanager
def watching(store, look):
    """Calls `look` again and again while the block runs, and once after it."""
    stop = threading.Event()

    def watch():
        while not stop.wait(0.1 if store.proxy else 0.005):
            look()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            stop.set()
        watcher.result()
    look()


class PlainReader:
    """Reads `data/` again and again with pyarrow alone, as a training job might while we write."""

    def __init__(self, store):
        self._filesystem, self._folder = store.filesystem(), f"{store.url}/data"
        self._seen, self._steps = {}, set()

    def look(self):
        found = self._filesystem.find(self._folder + "/", detail=True)
        sizes = {path: info["size"] for path, info in found.items() if path.endswith(".parquet")}
        for path, (size, _) in self._seen.items():
            assert sizes.get(path) == size, f"{path} changed or vanished"
        for path in sorted(sizes.keys() - self._seen.keys()):
            table = pq.read_table(io.BytesIO(self._filesystem.cat_file(path)), use_threads=False)
            steps = list(zip(table["eps_id"].to_pylist(), table["t"].to_pylist(), strict=True))
            assert steps and len(set(steps) - self._steps) == len(steps), f"{path} is empty or repeats a row"
            self._steps.update(steps)
            self._seen[path] = sizes[path], table.replace_schema_metadata(None)

    def rows(self):
        self.look()
        return pa.concat_tables(table for _, table in self._seen.values()).sort_by(ORDER)


def play(store, jobs, faults, graph=False):
    """Inflict `faults`, run each job again in peace, and check every promise. Returns their result."""
    reader = PlainReader(store)
    with watching(store, reader.look):
        try:
            outcome = faults()
        finally:
            if store.proxy:
                store.proxy.fault = None
    with watching(store, reader.look):
        for job in jobs:
            result = Run(job, store, faulty_run.Plan(graph=graph)).result()
            assert result.status == 0, result.errors
    expected = pa.concat_tables(job.expected for job in jobs).sort_by(ORDER)
    assert reader.rows().select(expected.schema.names).to_pylist() == expected.to_pylist()

    root = Location.of(store.url, store.direct_options)
    clean(root, older_than=-60, keep_versions=3600)
    verdict = verify(root)
    left = [*verdict.problems, *verdict.warnings, *(root / "_staging").files()]
    assert not left, left
    totals = verdict.state.totals
    assert (totals.steps, totals.episodes) == (len(expected), len(expected["eps_id"].unique()))
    return outcome
