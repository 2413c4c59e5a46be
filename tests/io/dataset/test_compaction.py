import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.errors import DataError
from rollbeam.io.dataset import compaction
from tests.support.cli import data_files, stored_rows
from tests.support.datasets import episodes
from tests.support.upkeep import episode, our_steps, write_log

HOURS = 12
ON_A_GRAPH = ["--runner=BundleBasedDirectRunner"]


def hourly(tmp_path, hours=range(HOURS)):
    """Each hour begins an episode of six steps, and logs two steps of each that is running."""
    for hour in hours:
        running = range(max(0, hour - 2), hour + 1)
        steps = [row for n in running for row in episode(f"e{n:02d}", 6, "ann")[2 * (hour - n) :][:2]]
        write_log(tmp_path / f"logs/{hour:02d}.csv", steps)
        rb.convert(tmp_path / "logs", tmp_path / "data")
    return tmp_path / "data"


def encodings(file, column):
    group = pq.read_metadata(file).row_group(0)
    (chunk,) = (group.column(n) for n in range(group.num_columns) if group.column(n).path_in_schema == column)
    return chunk.compression, "BYTE_STREAM_SPLIT" in chunk.encodings


@pytest.mark.parametrize("how", [{}, {"workers": 2}, {"beam_args": ON_A_GRAPH}], ids=str)
def test_pieces_are_joined_and_filled_also_across_groups(tmp_path, monkeypatch, how):
    monkeypatch.setattr(compaction, "LEAST_GROUP_BYTES", 1)
    before = our_steps(data := hourly(tmp_path))
    assert stored_rows(data)["new_obs"].null_count == 33
    done = rb.compact(data, max_file_size=12_000, **how)
    assert (done["files_removed"], done["steps"], done["version"]) == (HOURS, len(before), HOURS + 1)
    assert our_steps(data) == before and 2 < done["files"] == len(data_files(data)) < HOURS
    files = [set(pq.read_table(file)["eps_id"].to_pylist()) for file in data_files(data)]
    assert sum(map(len, files)) == HOURS
    rows = stored_rows(data).to_pandas()
    lasts = rows.t == rows.groupby("eps_id").t.transform("max")
    assert rows.new_obs.isna().tolist() == lasts.tolist() and (rows.new_obs == rows.obs + 1)[~lasts].all()


def test_the_next_run_goes_on_and_a_second_compaction_has_nothing_to_do(tmp_path):
    data = hourly(tmp_path)
    assert rb.compact(data)["files"] == 1
    assert rb.compact(data)["files"] == 0 and rb.convert(tmp_path / "logs", data)["already_done"]
    hourly(tmp_path, range(HOURS, HOURS + 2))
    found = rb.inspect(data)
    assert (found["episodes"], found["open"], rb.verify(data)["problems"]) == (HOURS + 2, 2, [])


def test_full_files_stay_unless_another_encoding_is_asked_for(tmp_path):
    rb.write(episodes([10] * 10), tmp_path, max_rows_per_file=50, compress={"*": "snappy"})
    full = data_files(tmp_path)
    for prefix in "ab":
        rb.write(episodes([3], prefix=prefix), tmp_path, compress={"*": "snappy"})
    rows = stored_rows(tmp_path)
    assert rb.compact(tmp_path, max_rows_per_file=50)["files_removed"] == 2
    assert data_files(tmp_path)[:2] == full
    assert {encodings(file, "rewards") for file in data_files(tmp_path)} == {("SNAPPY", False)}
    asked = {"max_rows_per_file": 50, "layout": "compact", "compress": {"rewards": "gzip"}}
    assert rb.compact(tmp_path, **asked)["files_removed"] == 3 and rb.compact(tmp_path, **asked)["files"] == 0
    assert {encodings(file, "rewards") for file in data_files(tmp_path)} == {("GZIP", True)}
    ours = rb.open_dataset(tmp_path).to_arrow().read_all()
    assert ours.sort_by("eps_id").to_pylist() == rows.to_pylist()


def test_where_chooses_files_and_loses_no_row(tmp_path):
    for number in range(4):
        rb.write(episodes([2, 5], prefix=f"{number}-"), tmp_path, tags={"site": "ns"[number % 2]})
    rows = stored_rows(tmp_path)
    assert rb.compact(tmp_path, where="site = 'n' AND length = 5")["files_removed"] == 2
    assert stored_rows(tmp_path) == rows and len(data_files(tmp_path)) == 3


def test_an_episode_too_long_for_a_file_is_filled_once(tmp_path):
    for part in range(3):
        write_log(tmp_path / f"logs/{part}.csv", episode("long", 30, "ann")[10 * part :][:10])
        rb.convert(tmp_path / "logs", tmp_path / "data")
    assert [rb.compact(tmp_path / "data", max_rows_per_file=10)["files"] for _ in range(2)] == [3, 0]
    assert stored_rows(tmp_path / "data")["new_obs"].null_count == 1


def test_new_names_sort_before_those_that_they_replace(tmp_path):
    names = []
    for prefix in "abc":
        rb.write(episodes([2], prefix=prefix), tmp_path), rb.compact(tmp_path)
        names += [file.name for file in data_files(tmp_path)]
    assert names == sorted(set(names), reverse=True) and len(names) == 3


def test_a_dataset_that_is_converted_on_a_schedule_may_be_compacted_in_between(tmp_path):
    data, copy = hourly(tmp_path, range(4)), tmp_path / "copy"
    rb.convert(data, copy)
    rb.compact(hourly(tmp_path, range(4, 6)))
    assert rb.convert(data, copy)["steps"] == 12 and our_steps(copy) == our_steps(data)
    assert rb.verify(copy)["ok"] and rb.inspect(copy)["open"] == 2


def test_but_another_episode_under_a_known_id_is_not_dropped(tmp_path):
    rb.write(episodes([2], prefix="a"), data := tmp_path / "data")
    rb.convert(data, copy := tmp_path / "copy")
    rb.write(episodes([2]), copy), rb.write(episodes([2], rewards=np.ones(2)), data), rb.compact(data)
    with pytest.raises(DataError, match="episode e0 repeats step 0 with other values"):
        rb.convert(data, copy)
