"""Exporting RLDS. The records are looked at with protobuf's parser; TFDS reads them in the peer tests."""

import io
import json
import re
import struct

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError
from rollbeam.io.formats.rlds.features import Example
from tests.io.export import cases
from tests.io.export.test_publishing import run_transform
from tests.support.awkward import assert_same_rows, awkward_episodes
from tests.support.datasets import episodes, write
from tests.support.rlds_files import checksum
from tests.support.sources import read_source


def records(folder, split="train"):
    found = []
    for path in sorted(folder.glob(f"*/1.0.0/*-{split}.tfrecord-*")):
        file = io.BytesIO(path.read_bytes())
        while header := file.read(12):
            data = file.read(struct.unpack("<Q", header[:8])[0])
            assert header[8:] + file.read(4) == checksum(header[:8]) + checksum(data)
            found.append(Example(data))
    return found


def flags(record, name):
    return record.numbers(f"steps/{name}", "int64").tolist()


def times(record):
    """The `t` that each step's observation shows."""
    return record.numbers("steps/observation", "float32")[1::2].tolist()


def rewards(record):
    return np.frombuffer(b"".join(record.cells("steps/reward"))).tolist()


@pytest.fixture
def export(cli, tmp_path):
    """`export(batch, *options)` gives the records and the warnings, once the rows have come back the same."""

    def run(batch, *options, same=True):
        out = tmp_path / f"out-{len(list(tmp_path.iterdir()))}"
        write(f"{out}-source", [batch])
        summary = cli("convert", f"{out}-source", out, "--to", "rlds", "--json", *options).json
        assert (summary["episodes"], summary["steps"]) == (len(batch), batch.num_steps)
        read = read_source(out)
        assert not read.notes.warnings
        if same:
            assert_same_rows(read.episodes, [batch])
        return records(out), summary["warnings"]

    return run


def without_finals(lengths, **changes):
    lacking = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    return episodes(lengths, missing={"new_obs": lacking}, **changes)


@pytest.mark.parametrize("seed", range(16))
def test_a_round_trip_is_exact(tmp_path, monkeypatch, seed):
    batch, rng = awkward_episodes(seed), np.random.default_rng(seed)
    if seed % 4 == 0:  # Episodes then come to the writer, and from the reader, in pieces.
        monkeypatch.setattr("rollbeam.episodes.gather.BATCH_BYTES", 1)
        monkeypatch.setattr("rollbeam.io.formats.rlds.steps.BATCH_BYTES", 1)
    rb.write(batch, tmp_path / "source", max_rows_per_file=int(rng.choice([3, 50])) if seed % 4 else 3)
    options = {
        "missing_final": str(rng.choice(["auto", "omit", "zeros"])),
        "max_record_size": str(rng.choice(["1", "2KB", "2GB"])),
    }
    rb.convert(tmp_path / "source", tmp_path / "out", to="rlds", max_rows_per_file=20, format_options=options)
    rb.convert(tmp_path / "out", tmp_path / "back")
    assert_same_rows(rb.open_dataset(tmp_path / "back").episodes(), [batch])


def test_the_steps_are_rlds_own(export):
    (ended, cut), warnings = export(episodes([3, 1], endings=[Ending.TERMINATED, Ending.TRUNCATED]))
    assert not warnings
    assert (times(ended), flags(ended, "action"), rewards(ended)) == (
        [0, 1, 2, 3],
        [0, 1, 0, 0],
        [0, 1, 2, 0],
    )
    assert flags(ended, "is_first") == [1, 0, 0, 0]
    assert flags(ended, "is_last") == flags(ended, "is_terminal") == [0, 0, 0, 1]
    assert (flags(cut, "is_last"), flags(cut, "is_terminal")) == ([0, 1], [0, 0])
    assert [each.numbers("steps/discount", "float32").tolist() for each in (ended, cut)] == [
        [1, 1, 0, 0],
        [1, 0],
    ]
    assert list(cut.cells("episode_metadata/episode_id")) == [b"e1"]


def test_images_are_png(export):
    played = cases.play(env := cases.large_image(), 1)
    (record,), _ = export(cases.as_batch(played, env))
    frames = [Image.open(io.BytesIO(cell), formats=["PNG"]) for cell in record.cells("steps/observation")]
    np.testing.assert_array_equal(frames, played[0]["observations"])


def test_a_robots_demonstrations_gain_no_step_and_no_reward(export):
    batch = without_finals([3, 1], rewards=None, ending=Ending.UNKNOWN)
    (long, short), warnings = export(batch)
    assert (times(long), flags(long, "is_last"), flags(short, "is_last")) == ([0, 1, 2], [0, 0, 1], [1])
    assert "steps/reward" not in long and "steps/discount" not in long and not any(flags(long, "is_terminal"))
    assert len(warnings) == 3 and "--format-option missing_final=zeros" in warnings[0]
    assert "--done-means" in warnings[1]
    (long, _), warnings = export(batch, "--format-option", "missing_final=zeros")
    assert times(long) == [0, 1, 2, 0]
    (long, _), warnings = export(batch, "--done-means", "terminated", same=False)
    assert len(warnings) == 2
    assert flags(long, "is_terminal") == [0, 0, 1] and "unknown reason" not in " ".join(warnings)


def test_a_terminal_reward_is_not_put_on_the_step_that_readers_drop(export):
    (record,), (warning,) = export(without_finals([3]))
    assert (rewards(record), flags(record, "is_terminal")) == ([0, 1, 2, 0], [0, 0, 0, 1])
    assert "--format-option missing_final=omit" in warning
    (record,), _ = export(without_finals([3]), "--format-option", "missing_final=omit")
    assert rewards(record) == [0, 1, 2]


def test_each_thing_is_said_once_for_all_shards(export):
    batch = episodes([2] * 4, ending=Ending.BOTH, missing={"rewards": np.arange(8) == 1})
    found, (both, gaps) = export(batch, "--max-rows-per-file", 2)
    assert "both terminated and truncated (4)" in both and "lack rewards" in gaps
    assert np.isnan(rewards(found[0])[1]) and flags(found[0], "is_known/reward") == [1, 0, 0]
    assert flags(found[0], "is_terminal") == [0, 0, 1]


def test_an_episode_too_large_for_a_record_goes_on_in_the_next(export):
    found, (warning,) = export(episodes([100]), "--format-option", "max_record_size=500")
    pairs = [pair for each in found for pair in zip(times(each), times(each)[1:], strict=False)]
    assert pairs == [(t, t + 1) for t in range(100)] and len(found) == 4 and "max_record_size (3)" in warning
    assert [flags(each, "is_terminal")[-1] for each in found] == [0, 0, 0, 1]


def test_a_new_obs_that_is_not_the_next_obs_ends_a_record(export):
    new_obs = np.array([[0, 1], [0, 9], [0, 3]], np.float32)
    found, (warning,) = export(episodes([3], new_obs=new_obs))
    assert [times(each) for each in found] == [[0, 1, 9], [2, 3]] and "not the next obs (1)" in warning


def test_splits_stay_apart(tmp_path):
    batch = episodes([2, 1, 2], extras={"split": pa.array(["train", "train", "val", "train", "train"])})
    rb.write(batch, tmp_path / "My Robot-v2", to="rlds", max_rows_per_file=3)
    folder = tmp_path / "My Robot-v2" / "my_robot_v2" / "1.0.0"
    splits = json.loads((folder / "dataset_info.json").read_text())["splits"]
    assert {each["name"]: each["shardLengths"] for each in splits} == {"train": ["1", "1"], "val": ["1", "0"]}
    assert_same_rows(
        read_source(folder / "my_robot_v2-val.tfrecord-00000-of-00002").episodes, [batch.slice(1, 2)]
    )
    assert_same_rows(read_source(folder).episodes, [batch])


@pytest.mark.parametrize(
    ("changes", "words", "way_out"),
    [
        ({"missing": {"actions": np.array([False, True])}}, "unknown actions.*jsonl", ["--to", "jsonl"]),
        ({"extras": {"x": pa.array([[1, None], []])}}, "steps/x.*--drop", ["--to", "rlds", "--drop", "x"]),
    ],
)
def test_what_would_have_to_be_invented_is_refused(cli, tmp_path, changes, words, way_out):
    write(tmp_path / "source", [episodes([2], **changes)])
    result = cli("convert", tmp_path / "source", tmp_path / "out", "--to", "rlds")
    assert result.status == 1 and re.search(words, result.err) and not (tmp_path / "out").exists()
    assert cli("convert", tmp_path / "source", tmp_path / "out", *way_out).status == 0


def test_record_and_the_transform_export_it(cli, tmp_path):
    arguments = ["record", "CartPole-v1", "--episodes", 5, "--seed", 0]
    cli(*arguments, tmp_path / "dataset")
    result = cli(*arguments, tmp_path / "out", "--to", "rlds", "--max-rows-per-file", 40)
    assert f"tfds.builder_from_directory('{tmp_path}/out/out/1.0.0')" in result.out
    recorded = list(rb.open_dataset(tmp_path / "dataset").episodes())
    assert_same_rows(read_source(tmp_path / "out").episodes, recorded)
    run_transform("FnApiRunner", recorded, tmp_path, format="rlds", max_rows_per_file=40)
    assert_same_rows(read_source(tmp_path / "out-v0").episodes, recorded)


def test_ids_are_kept_so_a_second_export_adds_nothing(tmp_path):
    for rows in (2, 9):
        rb.write(episodes([2, 2]), tmp_path / f"by{rows}", to="rlds", max_rows_per_file=rows)
        rb.convert(tmp_path / f"by{rows}", tmp_path / "back")
    assert_same_rows(rb.open_dataset(tmp_path / "back").episodes(), [episodes([2, 2])])
    rb.write(episodes([3], width=2, rewards=np.ones(3)), tmp_path / "other", to="rlds")
    with pytest.raises(DataError, match="e0"):
        rb.convert(tmp_path / "other", tmp_path / "back")
    assert rb.convert(tmp_path / "other", tmp_path / "back", id_scope="file")["steps"] == 3


def test_no_row_is_lost_without_the_metadata_file(tmp_path):
    batch = without_finals([3, 1], ending=Ending.UNKNOWN)
    rb.write(batch, tmp_path / "out", to="rlds")
    (tmp_path / "out/out/1.0.0/metadata.json").unlink()
    found = [each.replace(discount=None, split=None) for each in read_source(tmp_path / "out").episodes]
    assert_same_rows(found, [batch])


def test_damaged_metadata_or_records_give_an_error_or_rows(tmp_path):
    rb.write(awkward_episodes(1), tmp_path / "out", to="rlds")
    (shard,), rng, errors = tmp_path.glob("out/out/1.0.0/*.tfrecord*"), np.random.default_rng(0), 0
    for path in [shard, shard.with_name("metadata.json")] * 40:
        sound = path.read_bytes()
        damaged, length = bytearray(sound), int.from_bytes(sound[:8], "little")
        if path == shard:
            damaged[12 + length - rng.integers(1, min(length, 3000))] = rng.integers(256)
            damaged[12 + length : 16 + length] = checksum(bytes(damaged[12 : 12 + length]))
        else:
            damaged[rng.integers(len(sound))] = rng.choice(list(b"Aa19/"))
        path.write_bytes(damaged)
        try:
            for each in read_source(tmp_path / "out").episodes:
                each.steps.validate(full=True)
        except DataError as error:
            errors += 1
            assert str(tmp_path) in str(error)
        path.write_bytes(sound)
    assert errors > 20
