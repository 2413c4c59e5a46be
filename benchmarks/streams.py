"""What a stream costs: each commit as the log grows, and each event. Times are CPU time.

Run it as `python benchmarks/streams.py [COMMITS]`.
"""

import statistics
import sys
import tempfile
import time

import msgpack
import msgpack_numpy
import numpy as np

import rollbeam as rb
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.dataset.log import CHECKPOINT_EVERY, CommitLog
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.dataset.writer import StagingWriter
from rollbeam.io.steps.events.reader import EventReader
from rollbeam.io.storage.location import Location


def commits(root: Location, count: int) -> None:
    log, times = open_destination(root), []
    for number in range(1, count + 1):
        writer = StagingWriter(root, WriteOptions(), log.state.schema)
        steps = {"obs": np.zeros((3, 4)), "actions": np.zeros(2, int), "rewards": np.ones(2)}
        writer.write(rb.Episodes.from_arrays(**steps, terminated=True))
        receipt, started = writer.finish(), time.process_time()
        Committer(log, {}).commit_all([receipt])
        times.append((time.process_time() - started) * 1000)
        if number in (100, 1000, 3000, 10_000, count):
            started = time.process_time()
            CommitLog(root)
            opening = (time.process_time() - started) * 1000
            print(
                f"commit {number}: median {statistics.median(times[-100:]):.2f} ms, one that renews the "
                f"checkpoint {max(times[-CHECKPOINT_EVERY:]):.0f} ms, opening the log {opening:.0f} ms"
            )


def events(folder: Location, name: str, obs: np.ndarray, count: int) -> None:
    step = {"obs": obs, "actions": 1, "rewards": 1.0, "new_obs": obs, "action_logp": -0.5}
    encoded, reader = [rb.encode_step("e", t, **step) for t in range(count)], EventReader(folder / name)
    reader.read(encoded[:1])
    started = time.process_time()
    for checked in reader.read(encoded):
        assert checked.digest
    reader.columns.batch(reader.read(encoded))
    ours, started = time.process_time() - started, time.process_time()
    for event in encoded:
        msgpack.unpackb(event, object_hook=msgpack_numpy.decode)
    theirs = time.process_time() - started
    print(
        f"{name}: {ours / count * 1e6:.0f} us an event; msgpack-numpy's decoding {theirs / count * 1e6:.0f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        commits(Location.of(scratch) / "rows", int(sys.argv[1]) if len(sys.argv) > 1 else 3000)
        events(Location.of(scratch), "vector", np.zeros(4, np.float32), 10_000)
        events(Location.of(scratch), "image", np.zeros((84, 84, 4), np.uint8), 1000)
