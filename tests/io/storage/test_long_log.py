"""Requests do not grow with the number of commits."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollbeam as rb
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.dataset.log import CHECKPOINT_EVERY, CommitLog
from rollbeam.io.dataset.metadata import LogState, new_commit
from rollbeam.io.dataset.stats import Totals
from tests.support.datasets import episodes, write

MOST_TO_OPEN = CHECKPOINT_EVERY + 3
MOST_TO_APPEND = 2 * MOST_TO_OPEN + 28  # Three of them list and write the episode index.


def build_log(store, commits, checkpoint_at, stored_from=1):
    """Commits of one step each. Those before `stored_from` are left out, so reading one would fail."""
    root, state, objects = store.location("_commits", direct=True), LogState(), {}
    for number in range(1, commits + 1):
        commit = new_commit("test", work=[f"item{number}"], totals=Totals(steps=1))
        state.apply(commit)
        if number >= stored_from:
            objects[f"{number:020d}.json"] = json.dumps(commit.to_json()).encode()
        if number == checkpoint_at:
            objects["checkpoint.json.gz"] = gzip.compress(json.dumps(state.to_json()).encode())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: (root / name).write_bytes(objects[name]), objects))


def counted(store, call):
    store.proxy.reset()
    return call(), len(store.proxy.requests)


def steps(store):
    return rb.open_dataset(store.url, storage_options=store.options).num_steps


def check_bounds(store, commits):
    found, to_open = counted(store, lambda: steps(store))
    _, to_append = counted(store, lambda: write(store.location(), [episodes([3])]))
    print(f"{store.kind}: {to_open} requests to open, {to_append} to open twice and append")
    assert (found, steps(store)) == (commits, commits + 3)
    assert to_open <= MOST_TO_OPEN + 1 and to_append <= MOST_TO_APPEND


def test_ten_thousand_commits_with_the_oldest_checkpoint_that_writers_leave(cloud_store):
    last_checkpoint = 10_000 - CHECKPOINT_EVERY + 1
    build_log(cloud_store, 10_000, last_checkpoint, stored_from=last_checkpoint)
    check_bounds(cloud_store, 10_000)


@pytest.mark.parametrize("checkpoint_at", [None, 5], ids=["absent", "stale"])
def test_a_lost_checkpoint_costs_one_replay(cloud_store, checkpoint_at):
    build_log(cloud_store, 75, checkpoint_at)
    found, requests = counted(cloud_store, lambda: steps(cloud_store))
    assert found == 75 and requests < 75 + 25
    assert {request.method for request in cloud_store.proxy.requests} <= {"GET", "HEAD"}
    replayed = open_destination(cloud_store.location()).state
    log, requests = counted(cloud_store, lambda: CommitLog(cloud_store.location()))
    assert log.state == replayed and len(replayed.work) == 75 and requests <= 4
