"""A commit's files move many at a time, with the guarantees of one at a time."""

import json
import subprocess
import sys
import threading
import time

import pytest

import rollbeam as rb
from rollbeam.errors import StorageError
from rollbeam.io.concurrency import map_at_once
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.publishing import publish
from rollbeam.io.storage import retry
from rollbeam.io.storage.location import Location
from tests.support.cli import environment
from tests.support.datasets import episodes, write

ON_S3 = pytest.mark.parametrize("store", ["s3"], indirect=True)
AT_EXIT_AND_AFTER_A_FORK = """
import atexit, json, os, sys
from rollbeam.io.dataset.publishing import publish
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.storage.location import Location

def finish(name):
    publish(CommitLog(Location.of(f"{sys.argv[1]}/{name}", json.loads(sys.argv[2]))))

finish("parent")
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
atexit.register(finish, "exit")
finish("child")
"""


def unpublished(root, count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollbeam.io.dataset.transaction.publish", lambda log: None)
        write(root, [episodes([1] * count)], max_rows_per_file=1)


def counts(root):
    return len((root / "data").files()), len((root / "_staging").files())


def test_the_moves_are_under_way_together(cloud_store):
    count = 12 if cloud_store.kind == "s3" else 3  # botocore keeps to 10 connections by default.
    unpublished(cloud_store.location(), count)
    together = threading.Barrier(count, timeout=20)

    def hold_deletes(method, _):
        if method == "DELETE":
            together.wait()

    cloud_store.proxy.fault = hold_deletes
    publish(CommitLog(cloud_store.location()))
    assert not together.broken and counts(cloud_store.location()) == (count, 0)


@ON_S3
def test_a_refused_move_is_raised_and_left_for_the_next_writer(store):
    root = store.location()
    unpublished(root, 4)
    store.proxy.fault = lambda method, path: 403 if method == "PUT" and "-00002-" in path else None
    with pytest.raises(StorageError, match=r"part-000001-00002-.*HTTP 403"):
        publish(CommitLog(root))
    store.proxy.fault = None
    assert (
        counts(root)[1]
        and len(list(rb.open_dataset(store.url, storage_options=store.options).episodes())) == 4
    )
    publish(CommitLog(root))
    assert counts(root) == (4, 0)


@ON_S3
def test_a_copy_refused_because_its_source_has_gone_counts_as_missing(store):
    source = store.location("staged")
    source.write_bytes(b"rows")

    def overtaken(method, path):
        if method == "PUT":
            Location.of(source.url, store.direct_options).delete()
            return 400
        return None

    store.proxy.fault = overtaken
    with pytest.raises(FileNotFoundError):
        source.move_to(store.location("published"))


@ON_S3
def test_at_exit_and_after_a_fork(store):
    roots = [store.location(name) for name in ("parent", "child", "exit")]
    for root in roots:
        unpublished(root, 3)
    command = [sys.executable, "-c", AT_EXIT_AND_AFTER_A_FORK, store.url, json.dumps(store.options)]
    subprocess.run(command, check=True, env=environment(), timeout=120)
    assert [counts(root) for root in roots] == [(3, 0)] * 3


def test_a_failure_starts_no_more_calls_and_waits_for_those_under_way():
    together, ended = threading.Barrier(3, timeout=20), []

    def call(number):
        together.wait()
        time.sleep(0.05 * (number != 2))
        ended.append(number)
        raise StorageError(str(number))

    with pytest.raises(StorageError, match="0"):
        map_at_once(call, range(100), 3)
    assert sorted(ended) == [0, 1, 2]


def test_results_keep_their_order_and_retries_count_for_the_caller(quick_retries):
    together, failed, before = threading.Barrier(4, timeout=20), set(), retry.retries_so_far()

    def once_failing(number):
        if number not in failed:
            failed.add(number)
            together.wait()
            raise ConnectionError
        return -number

    results = map_at_once(lambda n: retry.retrying(lambda: once_failing(n), lambda _: True), range(8), 4)
    assert results == [0, -1, -2, -3, -4, -5, -6, -7] and retry.retries_so_far() == before + 8


def test_the_caller_does_it_all_when_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert map_at_once(abs, [-1, -2, -3]) == [1, 2, 3]
