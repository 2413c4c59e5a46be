"""Steps that come again, files that are corrected, and data files that are lost."""

import gzip
import json
import os

import h5py
import numpy as np
import pyarrow.json
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from tests.support.cli import data_files, stored_rows


def test_a_corrected_file_waits_for_replace_and_then_takes_the_place_of_its_rows_in_one_commit(logs, keys):
    path = logs.write("1.csv", range(12), keys)
    logs.write("2.csv", range(12, 16), keys)
    logs.convert()
    rb.compact(logs.data)
    path.write_text(logs.text(range(8), keys, csv=True).replace("5.25", "-5"))
    logs.write("3.csv", range(16, 20), keys)
    for _ in range(2):
        result = logs.convert()
        assert result.status == 1 and "1.csv" in result.err and "--replace" in result.err
    logs.check(range(20))
    before = rb.history(logs.data)["version"]
    summary = logs.convert("--replace").json
    assert (summary["steps"], summary["replaced_steps"]) == (8, 12) and rb.history(logs.data)[
        "version"
    ] == before + 1
    assert logs.check([*range(8), *range(12, 20)])["rewards"][5].as_py() == -5
    assert logs.convert().json["already_done"]
    logs.write("1.csv", range(12), keys)
    assert logs.convert().status == 1 and logs.convert("--replace").json["replaced_steps"] == 8
    assert logs.check(range(20))["rewards"][5].as_py() == 5.25


@pytest.mark.parametrize("keys", [["episode", "step"], ["episode", "timestamp"]])
def test_replacing_a_file_leaves_the_steps_that_other_files_gave(logs, keys):
    logs.write("a.jsonl", [0, 2, 4, 5, 6], keys)
    logs.write("b.jsonl", [1, 3, 6, 7], keys)
    assert logs.convert().json["repeats_dropped"] == 1
    logs.write("a.jsonl", [0, 2, 4, 5], keys, reward=9)
    assert logs.convert("--replace").status == 0
    assert logs.check(range(8))["rewards"].to_pylist() == [9, 1.25, 9, 3.25, 9, 9, 6.25, 7.25]


@pytest.mark.parametrize("beam_args", [[], ["--", "--runner=BundleBasedDirectRunner"]])
@pytest.mark.parametrize("runs", [1, 2])
def test_a_conflict_names_its_line_and_holds_up_no_other_file(logs, runs, beam_args):
    logs.write("1.jsonl", range(4))
    assert runs == 1 or logs.convert().status == 0
    (logs.folder / "2.jsonl").write_text(logs.text([4, 5, 1]) + logs.text([2], reward=0))
    logs.write("3.jsonl", range(8, 12))
    result = logs.convert(*beam_args)
    assert result.status == 1 and "2.jsonl, line 4: episode e0 repeats step 2 with other values" in result.err
    logs.check([0, 1, 2, 3, 8, 9, 10, 11])
    summary = logs.convert("--on-error", "skip").json
    assert (summary["steps"], summary["repeats_dropped"], summary["skipped"]) == (2, 1, 1)
    assert logs.check([0, 1, 2, 3, 4, 5, 8, 9, 10, 11])["rewards"][2].as_py() == 2.25


def test_a_correction_under_another_name_overwrites_its_steps(logs):
    logs.write("a.csv", range(8))
    logs.convert()
    logs.write("fixed.csv", [2, 3], reward=0)
    assert logs.convert().status == 1 and logs.convert("--replace").json["replaced_steps"] == 2
    assert logs.check(range(8))["rewards"].to_pylist()[1:5] == [1.25, 0, 0, 4.25]


def test_python_raises_with_the_summary_of_the_rest(logs):
    logs.write("a.csv", range(4))
    rb.convert(logs.folder, logs.data)
    logs.write("b.csv", [0], reward=0), logs.write("c.csv", range(4, 8))
    with pytest.raises(rb.RollbeamError, match="replace=True") as caught:
        rb.convert(logs.folder, logs.data)
    assert (caught.value.summary["steps"], caught.value.summary["unread"]) == (
        4,
        [str(logs.folder / "b.csv")],
    )


def test_deleted_episodes_stay_deleted_when_their_file_is_replaced(logs, keys):
    path = logs.write("a.csv", range(12), keys)
    logs.convert()
    rb.delete(logs.data, "first(obs) = 4", yes=True)
    path.write_text(path.read_text().replace("9.25", "9.75"))
    assert logs.convert("--replace").status == 0
    logs.check([0, 1, 2, 3, 8, 9, 10, 11])


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_replace_rebuilds_a_damaged_data_file_only_if_its_source_is_there(logs, keys, damage):
    for stop in (6, 10, 16):
        path = logs.write("a.csv", range(stop), keys)
        logs.convert()
    damage(data_files(logs.data)[1])
    moved = path.rename(logs.folder.parent / "a.csv")
    assert logs.convert("--replace").status == 1 and logs.cli("verify", logs.data).status == 1
    moved.rename(path)
    assert logs.convert("--replace").status == 0
    logs.check(range(16))


def test_a_parquet_table_that_is_saved_again_with_more_rows_gives_only_those(logs, keys, tmp_path):
    for stop, added in ((6, 6), (400, 394)):
        (tmp_path / "rows.jsonl").write_text(logs.text(range(stop), keys))
        pq.write_table(pyarrow.json.read_json(tmp_path / "rows.jsonl"), logs.folder / "a.parquet")
        assert logs.convert().json["steps"] == added
    logs.check(range(400))


def test_a_grown_hdf5_file_gives_only_its_new_steps_and_a_changed_one_needs_replace(logs):
    def save(stop, reward=0.0):
        with h5py.File(logs.folder / "buffer.hdf5", "w") as file:
            n = np.arange(stop)
            file.update(
                observations=n, actions=n % 2, rewards=n + reward, terminals=n % 4 == 3, timeouts=n < 0
            )

    for stop, added in ((6, 6), (400, 394)):
        save(stop)
        assert logs.convert().json["steps"] == added
    save(800, reward=0.5)
    assert logs.convert().status == 1 and logs.convert("--replace").json["replaced_steps"] == 400
    assert logs.check(range(800))["rewards"][0].as_py() == 0.5


@pytest.mark.parametrize("moves", [False, True])
def test_a_grown_minari_dataset_gives_only_its_new_episodes(logs, tmp_path, moves):
    rb.record("CartPole-v1", tmp_path / "full", episodes=6, seed=0, to="minari")
    (full,) = (tmp_path / "full").rglob("main_data.hdf5")
    for count, added in ((2, 2), (6, 4)):
        if moves:
            logs.folder = logs.folder.rename(tmp_path / f"logs-{count}")
        with h5py.File(full) as source, h5py.File(logs.folder / "main_data.hdf5", "a") as file:
            for name in {f"episode_{n}" for n in range(count)} - set(file):
                source.copy(name, file)
        metadata = json.loads((full.parent / "metadata.json").read_text()) | {"total_episodes": count}
        (logs.folder / "metadata.json").write_text(json.dumps(metadata))
        assert logs.convert().json["episodes"] == added
    rb.convert(tmp_path / "full", tmp_path / "once")
    ours, whole = (stored_rows(each).drop_columns("eps_id") for each in (logs.data, tmp_path / "once"))
    assert ours == whole


@pytest.mark.parametrize("keys", [["episode", "step"], ["episode", "timestamp"]])
def test_a_correction_of_every_line_is_known_by_its_first_step(logs, keys):
    logs.write("a.jsonl", range(8), keys, user="wrong")
    logs.convert()
    logs.write("a.jsonl", range(8), keys, user="right")
    assert logs.convert().status == 1 and logs.convert("--replace").json["replaced_steps"] == 8
    assert set(logs.check(range(8))["user"].to_pylist()) == {"right"}
    logs.write("a.jsonl", range(8, 12), keys, user="next")  # Its name is used again.
    assert logs.convert("--replace").json["replaced_steps"] == 0
    logs.check(range(12))


@pytest.mark.parametrize(
    ("name", "is_correction"),
    [
        ("2026/06/28/events.jsonl.gz", True),
        ("events-20260628.jsonl.gz", True),
        ("2026/06/28/events.jsonl.1.gz", False),
        ("latest.jsonl.gz", False),
    ],
)
def test_other_rows_under_an_archives_name_are_a_correction(logs, name, is_correction):
    (path := logs.folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(logs.text(range(8)).encode()))
    logs.convert()
    path.write_bytes(gzip.compress(logs.text(range(8, 20)).encode()))
    assert logs.convert().status == is_correction and logs.convert("--replace").status == 0
    logs.check(range(8 * is_correction, 20))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_another_mapping_is_refused_unless_it_replaces_or_reads_alike(logs, tmp_path, name):
    (tmp_path / "rows.jsonl").write_text(text := logs.text(range(8), pay=7.0))
    (logs.folder / name).write_text(text)
    if name.endswith("parquet"):
        pq.write_table(pyarrow.json.read_json(tmp_path / "rows.jsonl"), logs.folder / name)
    logs.convert()
    refused = logs.convert("--map=rewards=pay")
    assert (
        refused.status == 2 and f"{name} is already converted into {logs.data} without --map" in refused.err
    )
    assert logs.convert("--map=rewards=pay", "--replace").json["replaced_steps"] == 8
    assert logs.convert("--map=rewards=pay", "--replace").json["already_done"]
    logs.write("b.jsonl", range(8, 12), pay_usd=7.0)
    assert "with --map rewards=pay. Keep to that" in logs.convert().err
    assert logs.convert("--map=rewards=pay*").json["steps"] == 4
    assert logs.check(range(12))["rewards"].to_pylist() == [7] * 12


def test_what_was_skipped_is_named_until_it_is_mended(logs):
    logs.write("a.csv", range(8))
    logs.convert()
    logs.write("fixed.csv", [2, 3], reward=0)
    (cut := logs.folder / "z.jsonl.gz").write_bytes((whole := gzip.compress(logs.text([8]).encode()))[:-9])
    os.utime(cut, (0, 0))
    assert "--on-error skip" in logs.convert().err and logs.convert("--on-error=skip").json["skipped"] == 3
    later = logs.convert().json
    assert not later["already_done"] and "fixed.csv" in (said := later["warnings"][0]) and cut.name in said
    cut.write_bytes(whole)
    assert logs.convert("--replace").json["replaced_steps"] == 2
    assert logs.check(range(9))["rewards"].to_pylist()[1:5] == [1.25, 0, 0, 4.25]
    assert logs.convert().json["already_done"]
