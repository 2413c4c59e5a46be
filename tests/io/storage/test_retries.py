"""Failures that pass, and failures that last."""

import collections
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollbeam as rb
from rollbeam.errors import StorageError, UsageError
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.storage import retry
from rollbeam.io.storage.location import Location
from tests.support.datasets import episodes, write
from tests.support.servers import free_ports, options_for

pytestmark = pytest.mark.usefixtures("quick_retries")


def failing(fault, times):
    """Each distinct request fails `times` times, and then gets through."""
    seen = collections.Counter()

    def choose(*request):
        seen[request] += 1
        return fault if seen[request] % (times + 1) else None

    return choose


@pytest.mark.parametrize("fault", [500, 502, 503, 429, 499, "lost_reply", "cut_reply"])
def test_every_operation_outlasts_a_passing_fault(cloud_store, tmp_path, fault):
    root = cloud_store.location()
    (root / "warm").write_bytes(b"")
    (tmp_path / "finished").write_bytes(b"uploaded")
    cloud_store.proxy.fault, before = failing(fault, 2), retry.retries_so_far()
    (root / "a").write_bytes(b"written")
    (root / "b").create(b"created")
    (root / "c").upload(str(tmp_path / "finished"))
    assert (root / "b").read_bytes() == b"created" and (root / "c").size() == 8
    with (root / "c").open() as opened:
        assert opened.read() == b"uploaded"
    (root / "warm").delete()
    assert root.children() == [entry.location.name for entry in root.files()] == ["a", "b", "c"]
    assert retry.retries_so_far() > before


@pytest.mark.parametrize("fault", [503, "lost_reply"])
def test_a_move_survives_a_fault_at_each_of_its_requests(cloud_store, fault):
    proxy = cloud_store.proxy
    for failed in range(1, 5):
        source, target = cloud_store.location(f"staged{failed}"), cloud_store.location(f"data{failed}")
        source.write_bytes(b"rows")
        proxy.reset()
        proxy.fault = lambda *_, failed=failed: fault if len(proxy.requests) == failed else None
        source.move_to(target)
        proxy.reset()
        assert (source.size(), target.read_bytes()) == (None, b"rows")


def test_a_failed_copy_keeps_the_source(cloud_store):
    source = cloud_store.location("staged")
    source.write_bytes(b"rows")
    cloud_store.proxy.fault = lambda method, _: 500 if method in ("PUT", "POST") else None
    with pytest.raises(StorageError, match="published: cannot write"):
        source.move_to(cloud_store.location("published"))
    assert [entry.location for entry in cloud_store.location().files()] == [source]


def test_silence_is_retried(cloud_store, monkeypatch):
    monkeypatch.setattr(retry, "TIMEOUT_SECONDS", 0.4)
    cloud_store.proxy.fault, before = failing("timeout", 1), retry.retries_so_far()
    cloud_store.location("file").write_bytes(b"rows")
    assert cloud_store.location("file").read_bytes() == b"rows"
    assert retry.retries_so_far() >= before + 2


@pytest.mark.parametrize(("status", "attempts"), [(503, retry.MOST_ATTEMPTS), (403, 1), (400, 1)])
def test_a_lasting_fault_names_the_url_and_no_client_adds_attempts(cloud_store, status, attempts):
    file, proxy = cloud_store.location("file"), cloud_store.proxy
    assert not file.exists()
    for call in (file.read_bytes, file.files, lambda: file.create(b"1")):
        proxy.reset()
        proxy.fault, before = lambda *_: status, retry.retries_so_far()
        with pytest.raises(StorageError, match=rf"^{file}: cannot \w+ \(HTTP {status}[^\n]+$"):
            call()
        assert len(proxy.requests) == attempts == retry.retries_so_far() - before + 1


def test_retries_end_at_the_time_limit_and_are_counted_by_thread(monkeypatch):
    clock = [0.0]

    def slow():
        clock[0] += 50
        raise TimeoutError

    def count():
        with pytest.raises(TimeoutError):
            retry.retrying(slow, lambda _: True)
        return retry.retries_so_far()

    before = retry.retries_so_far()
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": lambda: clock[0], "sleep": float}))
    with ThreadPoolExecutor(1) as pool:
        # Failures at 50, 100 and 150 s are within 120 s of the first; that at 200 s is not.
        assert pool.submit(count).result() == 3
    assert retry.retries_so_far() == before


def test_a_failed_read_is_not_called_damage(cloud_store):
    write(cloud_store.location(), [episodes([5])])
    dataset = rb.open_dataset(cloud_store.url, storage_options=cloud_store.options)
    is_content = re.compile("alt=media" if cloud_store.kind == "gcs" else r"\.parquet$").search
    cloud_store.proxy.fault = lambda method, path: 503 if method == "GET" and is_content(path) else None
    with pytest.raises(StorageError, match=r"\.parquet: cannot read \(HTTP 503"):
        list(dataset.episodes())


def test_a_file_removed_while_open_is_a_storage_error(cloud_store):
    file = cloud_store.location("file")
    file.write_bytes(b"rows")
    with file.open() as opened, pytest.raises(StorageError, match="removed or replaced"):
        file.delete()
        opened.read()


def test_reads_fetch_little_more_than_is_asked(cloud_store):
    file, proxy = cloud_store.location("file"), cloud_store.proxy
    file.write_bytes(os.urandom(3_000_000))
    with file.open() as opened:
        proxy.reset()
        for start in (2_000_000, 0):
            opened.seek(start)
            opened.read(300_001)
        assert len(proxy.requests) == 2 and proxy.bytes_sent < 650_000
        proxy.reset()
        while opened.read(1000):
            pass
        assert len(proxy.requests) <= 7


def test_a_destination_that_cannot_be_written_is_found_first(cloud_store):
    cloud_store.proxy.fault = lambda method, _: 403 if method in ("PUT", "POST") else None
    with pytest.raises(UsageError, match=rf"^{cloud_store.url}: cannot write \(HTTP 403.*credentials"):
        open_destination(cloud_store.location())


def test_an_endpoint_that_never_answers_gets_few_attempts(cloud_store):
    options = options_for(cloud_store.kind, f"http://127.0.0.1:{free_ports(1)[0]}")
    before = retry.retries_so_far()
    with pytest.raises(UsageError, match=f"^{cloud_store.url}.*Check the endpoint"):
        open_destination(Location.of(cloud_store.url, options))
    assert retry.retries_so_far() - before == retry.MOST_ATTEMPTS_TO_REACH - 1
