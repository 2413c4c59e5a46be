"""Small batches and datasets, made without an environment."""

import numpy as np

from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.dataset.writer import StagingWriter
from rollbeam.io.storage.location import Location


def episodes(lengths, prefix="e", ending=Ending.TERMINATED, width=2, **changes):
    """Episode `i` observes `[i, t, ...]` at step `t`, and its reward is `t`."""
    t = np.concatenate([np.arange(length) for length in lengths])
    obs = np.zeros((len(t), width), np.float32)
    obs[:, 0], obs[:, 1] = np.repeat(np.arange(len(lengths)), lengths), t
    new_obs = obs.copy()
    new_obs[:, 1] += 1
    arguments = {
        "ids": [f"{prefix}{number}" for number in range(len(lengths))],
        "lengths": lengths,
        "endings": [ending] * len(lengths),
        "obs": obs,
        "actions": t % 2,
        "rewards": t.astype(float),
        "new_obs": new_obs,
    }
    return build_episodes(**arguments | changes)


def location(path):
    return path if isinstance(path, Location) else Location.of(path)


def stage(path, batches, work=(), **options):
    root = location(path)
    writer = StagingWriter(root, WriteOptions.create(**options), open_destination(root).state.schema)
    for batch in batches:
        writer.write(batch)
    writer.receipt.work += work
    return writer.finish()


def commit(path, *receipts):
    return Committer(open_destination(location(path)), {"command": "test"}).commit(receipts)


def write(path, batches, **options):
    return commit(path, stage(path, batches, **options))
