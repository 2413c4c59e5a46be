import errno
import hashlib
import itertools
import json
import os
import pickle
import threading
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes.gather import Gatherer
from rollbeam.episodes.spaces import Discrete
from rollbeam.errors import DataError, UsageError
from rollbeam.io.dataset.data_file import DataFile
from rollbeam.io.dataset.data_file_writer import DataFileWriter
from rollbeam.io.dataset.options import WriteOptions, parse_size
from rollbeam.io.dataset.writer import StagingWriter
from tests.support.cli import data_files, stored_rows
from tests.support.datasets import commit, episodes, location, stage, write


def rows_per_file(folder):
    return [pq.read_metadata(path).num_rows for path in data_files(folder)]


def noise(lengths, width, **changes):
    values = np.random.default_rng(0).integers(0, 255, (sum(lengths) + 1, width), np.uint8)
    return episodes(lengths, obs=values[:-1], new_obs=values[1:], **changes)


def test_rotates_at_episode_boundaries_and_cuts_only_what_cannot_fit(tmp_path):
    write(tmp_path, [episodes([4, 4, 4, 25, 2, 10])], max_rows_per_file=10)
    assert rows_per_file(tmp_path) == [8, 4, 10, 10, 7, 10]


def test_an_episode_larger_than_a_batch_still_starts_a_new_file(tmp_path):
    write(tmp_path, noise([300, 300], 30_000).split(), max_rows_per_file=580)
    assert rows_per_file(tmp_path) == [300, 300]


@pytest.mark.parametrize(
    ("size", "lengths", "width"), [(30_000, [20] * 200, 16), (5_000_000, [90] * 4, 30_000)]
)
def test_files_fill_up_to_the_size_cap(tmp_path, size, lengths, width):
    write(tmp_path, noise(lengths, width).split(), max_file_size=size)
    sizes = [path.stat().st_size for path in data_files(tmp_path)]
    assert len(sizes) > 3 and size * 0.7 < max(sizes) <= size
    assert sum(sizes) > 0.4 * size * len(sizes)
    assert sum(rows_per_file(tmp_path)) == sum(lengths)


def test_a_cap_below_one_row_gives_one_row_files(tmp_path):
    write(tmp_path, [episodes([2, 1])], max_file_size=1)
    assert rows_per_file(tmp_path) == [1, 1, 1]


def test_compression_is_per_column(tmp_path):
    write(tmp_path, [episodes([9])], compress={"obs": "gzip:9", "rewards": "none", "t": "snappy"})
    group = pq.read_metadata(data_files(tmp_path)[0]).row_group(0)
    chunks = {group.column(i).path_in_schema.split(".")[0]: group.column(i) for i in range(group.num_columns)}
    codecs = {name: chunks[name].compression for name in ("obs", "rewards", "t", "new_obs")}
    assert codecs == {"obs": "GZIP", "rewards": "UNCOMPRESSED", "t": "SNAPPY", "new_obs": "ZSTD"}
    assert "BYTE_STREAM_SPLIT" not in chunks["obs"].encodings  # Spark 4.1 cannot read it.


def test_a_flipped_byte_is_caught_by_the_page_checksum(tmp_path):
    batch = noise([50], 5000)
    write(tmp_path, [batch], compress={"*": "none"})
    (path,) = data_files(tmp_path)
    content = bytearray(path.read_bytes())
    content[content.index(batch.obs[20].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match=path.name):
        list(rb.open_dataset(tmp_path).episodes())


def test_the_footer_alone_describes_the_file(tmp_path):
    write(tmp_path, [episodes([2], spaces={"actions": Discrete("int64", (), 2)})])
    footer = json.loads(pq.read_metadata(data_files(tmp_path)[0]).metadata[b"rollbeam"])
    assert (footer["format_version"], footer["layout"]) == (2, "full")
    assert footer["spaces"] == {
        "obs": {"kind": "tensor", "dtype": "float32", "shape": [2]},
        "actions": {"kind": "discrete", "dtype": "int64", "shape": [], "n": 2, "start": 0},
    }


def test_an_append_without_a_column_writes_it_as_null(tmp_path):
    write(tmp_path, [episodes([2], "a", extras={"state_out": np.ones((2, 3))})])
    assert write(tmp_path, [episodes([1], "b")]).warnings == []
    assert pq.read_table(data_files(tmp_path)[1])["state_out"].to_pylist() == [None]


def test_an_append_with_a_new_column_warns_and_old_rows_read_as_null(tmp_path):
    write(tmp_path, [episodes([2], "a")])
    (warning,) = write(tmp_path, [episodes([1], "b", extras={"vf_preds": np.array([0.5])})]).warnings
    assert "vf_preds" in warning and "union-by-name" in warning
    (batch,) = rb.open_dataset(tmp_path).transitions()
    assert batch["vf_preds"].tolist() == [None, None, 0.5]


@pytest.mark.parametrize(
    "changes",
    [
        {"width": 3},
        {"actions": np.zeros(1, np.float32)},
        {"spaces": {"actions": Discrete("int64", (), 3)}},
        {"extras": {"value": np.array([0.1])}},
        {"extras": {"value": pa.array(["text"])}},
        {"extras": {"value": np.zeros((1, 2), np.float32)}},
    ],
)
def test_an_append_with_another_type_is_refused(tmp_path, changes):
    first = episodes(
        [2], "a", extras={"value": np.zeros(2, np.float32)}, spaces={"actions": Discrete("int64", (), 2)}
    )
    write(tmp_path, [first])
    with pytest.raises(DataError, match="type never changes"):
        write(tmp_path, [episodes([1], "b", **changes)])
    assert len(stored_rows(tmp_path)) == 2


def test_numbers_take_the_columns_type_when_nothing_is_lost(tmp_path):
    write(tmp_path, [episodes([1], "a", extras={"value": np.zeros(1, np.float32)})])
    write(tmp_path, [episodes([1], "b", extras={"value": np.array([3])})])
    assert stored_rows(tmp_path)["value"] == pa.chunked_array([[0, 3]], pa.float32())


def test_appending_the_same_ids_warns(tmp_path):
    write(tmp_path, [episodes([2, 3])])
    assert "e0 was already" in write(tmp_path, [episodes([2, 3])]).warnings[0]


def test_sizes():
    assert [parse_size(text) for text in (7, "2kb", "1.5 MB", "1GiB", "3M")] == [
        7,
        2000,
        1_500_000,
        2**30,
        3_000_000,
    ]
    for bad in ("", "0", "-1", "big", "1e3"):
        with pytest.raises(UsageError):
            parse_size(bad)


@pytest.mark.parametrize("held_bytes", [0, 300, 1 << 20])
def test_gathering_survives_spilling_and_pickling(held_bytes):
    batch, rng = episodes([9, 4, 12, 1, 7]), np.random.default_rng(held_bytes)
    gatherer, found = Gatherer(cut=False, held_bytes=held_bytes), []
    for count, row in enumerate(rng.permutation(batch.num_steps)):
        found += [episode for ready in gatherer.add(batch.slice_rows(row, row + 1)) for episode in ready]
        if count % 10 == 9:
            gatherer = pickle.loads(pickle.dumps(gatherer))
    assert not len(gatherer)
    found.sort(key=lambda episode: episode.ids)
    assert [rb.to_transitions(episode) for episode in found] == [
        rb.to_transitions(episode) for episode in batch
    ]


def test_a_step_given_twice_lands_once(tmp_path):
    batch = episodes([5])
    assert rb.write([batch.slice_rows(0, 3), batch.slice_rows(2, 5)], tmp_path)["repeats_dropped"] == 1
    assert [episode.t.tolist() for episode in rb.open_dataset(tmp_path).episodes()] == [[0, 1, 2, 3, 4]]


def test_a_file_that_is_checksummed_as_it_grows_has_the_checksum_of_the_whole(tmp_path):
    receipt = stage(tmp_path, noise([40] * 10, 30_000).split())
    commit(tmp_path, receipt)
    (file,), (path,) = receipt.files, data_files(tmp_path)
    assert file.row_groups > 2
    assert (file.bytes, file.sha256) == (path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())


def test_a_sync_that_fails_in_the_background_fails_the_write(tmp_path, monkeypatch):
    real = os.fsync

    def failing_off_the_main_thread(descriptor):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", failing_off_the_main_thread)
    with pytest.raises(rb.RollbeamError, match=r"cannot write .*Input/output error"):
        write(tmp_path, noise([40] * 10, 30_000).split())
    assert not data_files(tmp_path)


def test_ids_are_plain_strings_to_other_readers_even_if_one_comes_twice_in_a_group(tmp_path):
    apart = episodes([2, 1, 2], ids=["a", "b", "a"], first_t=[0, 0, 5], endings=[0, 1, 0])
    encoder, path = DataFileWriter(apart, WriteOptions()), tmp_path / "rows.parquet"
    with encoder.open(path) as writer:
        encoder.write(writer, apart)
    assert pq.read_table(path)["eps_id"].combine_chunks() == pa.array(["a", "a", "b", "a", "a"])
    with open(path, "rb") as file:
        assert rb.to_transitions(DataFile(file, path).read(0)) == rb.to_transitions(apart)


def staged(folder, batches, overlap, **limits):
    writer = StagingWriter(location(folder), WriteOptions.create(**limits), None, overlap=overlap)
    for batch in batches:
        writer.write(batch)
    return writer.finish()


@pytest.mark.parametrize("limits", [{}, {"max_file_size": "9MB"}, {"max_rows_per_file": 150}])
def test_encoding_on_a_thread_gives_the_same_files(tmp_path, limits):
    batches = list(noise([40] * 10 + [300, 7], 30_000).split())
    plain, overlapped = (staged(tmp_path, batches, overlap, **limits).files for overlap in (False, True))
    assert sum(file.row_groups for file in plain) > 3
    assert [replace(file, staged="") for file in overlapped] == [replace(file, staged="") for file in plain]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_write_that_fails_on_the_encoding_thread_fails_the_file(tmp_path, monkeypatch, failing):
    real, groups = DataFileWriter.write, itertools.count()

    def full_disk(*arguments):
        if threading.current_thread() is not threading.main_thread() and next(groups) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(DataFileWriter, "write", full_disk)
    with pytest.raises(rb.RollbeamError, match=r"cannot write .*No space left"):
        staged(tmp_path, noise([120] * 3, 30_000).split(), True)
    assert not list(tmp_path.rglob("*.staged"))
