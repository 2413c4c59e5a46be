"""What `Location` promises on every store, checked with the store's own fsspec client."""

import contextlib
import io
import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollbeam.errors import StorageError, UsageError
from rollbeam.io.storage.location import Location

AWKWARD = ["a b", "a*", "a[0-9]", "a#1", "a?b=c", "a%41", "aA", "a+b", "é{0}", "a?versionId=1"]


def together(count, call):
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return call(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def names(root):
    return [entry.location.url.removeprefix(f"{root}/") for entry in root.files()]


@pytest.mark.parametrize("content", [b"", b"\r\nends in a return\r", bytes(range(256))], ids=len)
def test_bytes_come_back_as_written(store, content, tmp_path):
    (tmp_path / "finished").write_bytes(content)
    store.location("written").write_bytes(b"to be replaced")
    store.location("written").write_bytes(content)
    store.location("in/folder").upload(str(tmp_path / "finished"))
    assert store.location("created").create(content)
    assert not (tmp_path / "finished").exists()
    for file in map(store.location, ("written", "in/folder", "created")):
        assert store.filesystem().cat_file(file.url) == file.read_bytes() == content
        assert file.size() == len(content) and file.exists()
        with file.open() as opened:
            assert opened.read() == content


def test_what_is_absent(store):
    store.location("folder/file").write_bytes(b"1")
    for absent in map(store.location, ("fold", "folder/fil", "folder/file/below")):
        assert (absent.size(), absent.exists(), absent.children(), absent.files()) == (None, False, [], [])
        absent.delete()
        for read in (absent.read_bytes, absent.open):
            with pytest.raises(FileNotFoundError):
                read()
    assert store.location("folder").exists() and store.location("folder").size() is None
    store.location("folder/file").delete()
    assert store.location().files() == []


def test_listings(store):
    for name in ("data/b", "data/a/deep", "data/c", "data/d", "data2/other", "data.txt"):
        store.filesystem().pipe_file(f"{store.url}/{name}", name.encode())
    data = store.location("data")
    assert names(data) == ["a/deep", "b", "c", "d"]
    assert data.children() == ["a", "b", "c", "d"]
    assert store.location().children() == ["data", "data.txt", "data2"]
    before = data.files()[1]
    assert (before.size, before.location.read_bytes()) == (6, b"data/b")
    assert before.modified == pytest.approx(time.time(), abs=120)
    assert (data / "b").files() == [before] and (data / "b").children() == []
    before.location.write_bytes(b"DATA/B")
    assert data.files()[1].version != before.version


def test_names_are_literal(store):
    for name in AWKWARD:
        assert store.location(f"{name}/staged {name}").create(name.encode())
        store.location(f"{name}/staged {name}").move_to(store.location(f"{name}/{name}"))
    assert store.location().children() == sorted(AWKWARD)
    for name in AWKWARD:
        (entry,) = store.location(name).files()
        with entry.location.open() as opened:
            assert (entry.location.name, opened.read()) == (name, name.encode())
    store.location("a*/a*").delete()
    assert len(store.location().files()) == len(AWKWARD) - 1


def test_seeks_and_reads_match_a_file_in_memory(store):
    generator = random.Random(0)
    content = generator.randbytes(700_000)
    store.location("file").write_bytes(content)
    with store.location("file").open() as ours, io.BytesIO(content) as truth:
        for _ in range(40):
            whence = generator.choice([io.SEEK_SET, io.SEEK_CUR, io.SEEK_END])
            offset = generator.randrange(len(content) + 10) - (0, truth.tell(), len(content))[whence]
            assert ours.seek(offset, whence) == truth.seek(offset, whence)
            count = generator.choice([0, 1, 100, 9000, 200_000, -1])
            assert (ours.read(count), ours.readline(), ours.tell()) == (
                truth.read(count),
                truth.readline(),
                truth.tell(),
            )


def test_one_of_many_racing_creators_wins(store):
    for round in range(5):
        file = store.location(f"{round}.json")
        won = together(8, lambda number, file=file: file.create(str(number).encode() * 1000))
        assert won.count(True) == 1
        assert store.filesystem().cat_file(file.url) == str(won.index(True)).encode() * 1000


def test_a_large_commit_is_created_once_too(cloud_store, monkeypatch):
    monkeypatch.setattr("rollbeam.io.storage.gcs.RESUMABLE_BYTES", 2**18)
    monkeypatch.setattr("rollbeam.io.storage.azure.BLOCK_BYTES", 2**18)
    file = cloud_store.location("large")
    won = together(3, lambda number: file.create(bytes([number]) * 700_000))
    assert won.count(True) == 1 and not file.create(b"x" * 700_000)
    assert cloud_store.filesystem().cat_file(file.url) == bytes([won.index(True)]) * 700_000


def test_racing_movers_leave_one_whole_file(store, quick_retries):
    def move(source, target):
        with contextlib.suppress(FileNotFoundError):
            source.move_to(target)
        return target.size()

    for round in range(5):
        source, target = store.location(f"staged/{round}"), store.location(f"data/{round}")
        source.write_bytes(b"rows" * 5000)
        assert together(4, lambda _, pair=(source, target): move(*pair)) == [20_000] * 4
        assert store.filesystem().cat_file(target.url) == b"rows" * 5000 and not source.exists()
    with pytest.raises(FileNotFoundError):
        source.move_to(target)


def test_a_move_replaces_its_target_and_never_loses_the_file(store):
    source, target = store.location("source"), store.location("target")
    for content in (b"first", b"other"):
        source.write_bytes(content)
        source.move_to(target)
        target.move_to(target)
        assert target.read_bytes() == content
    with pytest.raises(UsageError, match="same bucket"):
        target.move_to(Location.of("s3://another/target", {"endpoint_url": "http://127.0.0.1:1"}))


def test_reading_follows_a_file_that_is_published_meanwhile(store):
    staged, published = store.location("staged"), store.location("published")
    staged.write_bytes(b"rows")
    with staged.open(moves_to=[published]) as opened:
        staged.move_to(published)
        assert opened.read() == b"rows"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_location_works_in_a_child_process(store, method):
    store.location("parent").write_bytes(b"before")
    child = multiprocessing.get_context(method).Process(
        target=store.location("child").write_bytes, args=(b"from the child",), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0 and store.location("child").read_bytes() == b"from the child"


def test_a_missing_bucket_is_an_error_and_is_not_made(cloud_store, tmp_path):
    bucket = Location.of(cloud_store.base + "-missing", cloud_store.options)
    file = bucket / "folder/file"
    (tmp_path / "finished").write_bytes(b"rows")
    calls = [file.read_bytes, file.open, file.size, file.exists, file.children, file.files, file.delete]
    calls += [lambda: file.write_bytes(b"1"), lambda: file.create(b"1"), lambda: file.move_to(bucket / "to")]
    for call in [*calls, lambda: file.upload(str(tmp_path / "finished")), bucket.exists, bucket.size]:
        with pytest.raises(StorageError, match=f"^{bucket}.*the bucket does not exist"):
            call()
    assert (tmp_path / "finished").exists()
