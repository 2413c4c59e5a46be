"""`WriteTransitions` on unbounded input."""

import collections
import random
import types

import apache_beam as beam
import numpy as np
import pyarrow.parquet as pq
import pytest
from apache_beam.runners.direct import direct_runner
from apache_beam.runners.direct.clock import TestClock as Clock

import rollbeam as rb
from rollbeam.errors import StorageError
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.dataset.verification import verify
from rollbeam.io.storage.location import Location
from rollbeam.transforms.streaming import write as write_stream
from tests.support import datasets
from tests.support.cli import data_files
from tests.transforms.streaming.running import run, stored_steps


def write(folder, script, before=None, **options):
    def build(episodes):
        episodes = episodes if before is None else episodes | before
        return episodes | rb.ToTransitions() | rb.WriteTransitions(folder / "rows", **options)

    return [summary for summary, _ in run(script, build)]


def steps_of(batches):
    return sorted((one.ids[0], t) for batch in batches for one in batch for t in one.t.tolist())


def rows_by_file(folder):
    return [pq.read_metadata(file).num_rows for file in data_files(folder / "rows")]


def test_files_rotate_by_rows_and_by_the_clock_and_late_rows_land(tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(direct_runner, "TestClock", lambda: clock)
    monkeypatch.setattr(write_stream, "time", types.SimpleNamespace(time=lambda: float(clock.time())))
    lengths = [[2], [3], [4, 4, 4], [23], [1]]
    a, b, c, d, e = batches = [datasets.episodes(each, f"e{n}-") for n, each in enumerate(lengths)]

    def wait(seconds):
        return lambda stream: stream.advance_processing_time(seconds)

    script = [[a], wait(40), 10_000, (5, [b]), wait(30), [c], wait(50), [d], wait(61), wait(500), [e]]
    windows = beam.WindowInto(beam.window.FixedWindows(1))
    compress = {"infos": "gzip", "rewards": "snappy"}  # No row has brought infos yet.
    summaries = write(tmp_path, script, windows, max_rows_per_file=10, max_file_seconds=60, compress=compress)
    assert pq.read_metadata(data_files(tmp_path / "rows")[0]).row_group(0).column(4).compression == "SNAPPY"
    assert rows_by_file(tmp_path) == [summary["steps"] for summary in summaries] == [5, 8, 10, 10, 7, 1]
    assert stored_steps(tmp_path) == steps_of(batches)
    assert sum(summary["episodes"] for summary in summaries) == 7


def test_small_batches_fill_files_close_to_their_size(tmp_path):
    rng = np.random.default_rng(0)
    batches = [
        datasets.episodes([20], f"e{n}-", obs=rng.integers(4, size=(20, 256)).astype(float), new_obs=None)
        for n in range(60)
    ]
    write(tmp_path, [batches], max_file_size=70_000)
    sizes = [file.stat().st_size for file in data_files(tmp_path / "rows")]
    assert len(sizes) > 4 and max(sizes) <= 70_000 and min(sizes[2:-1]) > 42_000, sizes
    assert stored_steps(tmp_path) == steps_of(batches)


def check_faults(folder, monkeypatch, seed):
    """Storage calls fail before or after they take effect, and the runner retries the bundle."""
    rng, faults = random.Random(seed), collections.Counter()
    # The runner gives a bundle four attempts, and a bundle may meet the faults of a whole step.
    due = {
        "upload": rng.sample(range(4), 2),
        "create": rng.sample(range(3), 2),
        "move_to": [rng.randrange(4)],
    }
    calls = collections.Counter()

    def fail_sometimes(name):
        real = getattr(Location, name)

        def call(self, *arguments):
            if self.name.endswith(".probe"):
                return real(self, *arguments)
            calls[name] += 1
            if calls[name] - 1 not in due[name]:
                return real(self, *arguments)
            if (seed + faults[name]) % 2:
                real(self, *arguments)
            faults[name] += 1
            raise StorageError("the reply was lost")

        monkeypatch.setattr(Location, name, call)

    for name in due:
        fail_sometimes(name)
    batches = [datasets.episodes(rng.choices(range(3, 9), k=3), f"e{n}-") for n in range(4)]
    summaries = write(folder, [batches[:3], 1, batches[3:]], max_rows_per_file=10, shards=rng.randint(1, 3))
    assert faults.total() == 5
    assert stored_steps(folder) == steps_of(batches)
    assert sum(summary["steps"] for summary in summaries) == len(steps_of(batches))
    assert not verify(Location.of(folder / "rows")).problems


def test_failed_and_retried_bundles_land_once(tmp_path, monkeypatch):
    check_faults(tmp_path, monkeypatch, 0)


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(1, 21))
def test_many_more_faults(tmp_path, monkeypatch, seed):
    check_faults(tmp_path, monkeypatch, seed)


def test_receipts_land_once_however_retries_group_them(tmp_path):
    batches = [datasets.episodes([2], f"e{n}-") for n in range(4)]
    a, b, c, d = (datasets.stage(tmp_path / "rows", [batch]) for batch in batches)
    for group in ([a], [a, b], [c, b, c], [d, a], [a, b, c, d]):
        outcome = Committer(open_destination(Location.of(tmp_path / "rows")), {}).commit_all(group)
        assert outcome.totals.steps == 2 * len(set(map(id, group)))
    assert stored_steps(tmp_path) == steps_of(batches)


def test_a_commit_does_not_go_through_the_files_before_it(tmp_path):
    class Unreadable(list):
        def __iter__(self):
            raise AssertionError("every file was looked at")

    datasets.write(tmp_path / "rows", [datasets.episodes([1])])
    log = open_destination(Location.of(tmp_path / "rows"))
    log.state.files = Unreadable(log.state.files)
    Committer(log, {}).commit_all([datasets.stage(tmp_path / "rows", [datasets.episodes([1], "f")])])
    assert stored_steps(tmp_path) == [("e0", 0), ("f0", 0)]


@pytest.mark.parametrize("options", [{"shards": 0}, {"max_file_seconds": float("nan")}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(rb.RollbeamError, match=next(iter(options))):
        rb.WriteTransitions("rows", **options)
