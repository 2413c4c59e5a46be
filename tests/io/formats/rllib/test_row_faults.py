"""Row files that are damaged, incomplete, or not quite the recorder's."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbeam.episodes.infos import decode_info
from rollbeam.errors import DataError
from rollbeam.io.formats.rllib import rows as row_columns
from rollbeam.io.formats.rllib.rows import RllibRows
from rollbeam.io.sources.contract import ReadOptions
from rollbeam.io.sources.discovery import list_source
from rollbeam.io.storage.location import Location
from tests.io.formats.rllib.test_rows import RECORDED, joined, rows
from tests.support.rllib_files import chunk_state, mutated, pack, pickled_column, write_chunks, write_rows
from tests.support.sources import read_source

PLAIN = {"eps_id": [1, 1], "obs": [[0.5], [1.5]], "actions": [0, 1]}


@pytest.mark.parametrize(
    ("columns", "is_ours"),
    [
        ({"rewards": [1.0, 1.0], "dones": [False, True]}, True),
        ({"t": [1, 0]}, False),
        ({"Step": [1, 0]}, False),
        ({"reward": [1.0, 1.0]}, False),
        ({"next_obs": [[1.5], [2.5]]}, False),
        ({"done": [False, True]}, False),
        ({"obs": ["[0.5]", "[1.5]"]}, False),
        ({"rewards": [[1.0], [1.0, 2.0]]}, False),
        ({"obs": [[[0.5]], [[1.5]]], "actions": [[0], [1]]}, False),
        ({"t": [0, 1], "obs": [pack(np.float32([0]))] * 2}, True),
    ],
)
def test_tables_in_other_shapes_are_not_claimed(tmp_path, columns, is_ours):
    pq.write_table(pa.table(PLAIN | columns), tmp_path / "a.parquet")
    assert RllibRows(ReadOptions()).recognises(list_source(Location.of(tmp_path))) == is_ours


def test_packed_rows_that_have_t_keep_it(tmp_path):
    write_rows(tmp_path, 0, 1, joined(rows("a", 0, 2), rows("a", 5, 7, True)) | {"t": [0, 1, 5, 6]})
    assert read_source(tmp_path).rows["t"].to_pylist() == [0, 1, 5, 6]


@pytest.mark.parametrize("row", [0, 3, 7])
@pytest.mark.parametrize("fault", ["cut", "null", "shape", "id", "new_obs"])
def test_a_bad_cell_costs_only_its_row(tmp_path, fault, row):
    columns = rows("a", 0, 8, True)
    if fault == "shape":
        columns["obs"][row] = columns["new_obs"][row] = pack(np.float32([1, 2, 3]))
    else:
        name = {"id": "eps_id", "new_obs": "new_obs"}.get(fault, "obs")
        columns[name][row] = None if fault in ("null", "id") else columns[name][row][:40]
    (path,) = write_rows(tmp_path, 0, 1, columns)
    with pytest.raises(DataError, match=f"{path}, row {row}: "):
        read_source(tmp_path)
    read = read_source(tmp_path, on_error="skip")
    kept = [t for t in range(8) if t != row]
    assert read.rows["t"].to_pylist() == read.rows["rewards"].to_pylist() == kept
    assert [f"{path}, row {row}: " in problem for problem in read.notes.skipped] == [True]


def test_an_unreadable_file_costs_only_itself(tmp_path):
    _, path, _ = write_rows(tmp_path, 0, 1, rows("a", 0, 9, True), files=3)
    content = bytearray(path.read_bytes())
    start = pq.read_metadata(path).row_group(0).column(1).dictionary_page_offset
    content[start : start + 8] = b"\xff" * 8
    path.write_bytes(content)
    read = read_source(tmp_path, on_error="skip")
    assert read.rows["t"].to_pylist() == read.rows["rewards"].to_pylist() == [0, 1, 2, 6, 7, 8]
    assert [str(path) in problem for problem in read.notes.skipped] == [True]


def test_a_workers_later_files_wait_for_one_that_is_being_written(cli, tmp_path):
    _, busy, _ = write_rows(tmp_path / "in", 0, 1, rows("a", 0, 6), files=3)
    write_rows(tmp_path / "in", 0, 2, rows("a", 6, 8, True))
    write_rows(tmp_path / "in", 1, 1, rows("b", 0, 1, True))
    with busy.open("ab"):
        summary = cli("convert", tmp_path / "in", tmp_path / "out", "--json").json
    assert (summary["steps"], summary["waiting_sources"]) == (3, 3)
    summary = cli("convert", tmp_path / "in", tmp_path / "out", "--json").json
    assert (summary["steps"], summary["breaks"]) == (6, 0)


def test_a_missing_block_is_reported(tmp_path):
    paths = write_rows(tmp_path, 0, 1, rows("a", 0, 4, True), files=4)
    paths[1].unlink()
    (warning,) = read_source(tmp_path).notes.warnings
    assert "skip 1 file(s)" in warning and str(paths[2]) in warning
    assert not read_source(paths[2]).notes.warnings


def test_rows_that_the_recorder_lost_are_reported(samples):
    read = read_source(samples / "rllib-recorded" / "bug_lost_rows")
    (warning,) = read.notes.warnings
    assert read.rows.num_rows == 100 and "a lost beginning cannot be seen" in warning


@pytest.mark.parametrize("name", RECORDED)
def test_clean_recordings_get_no_warning(samples, name):
    assert read_source(samples / "rllib-recorded" / name).notes.warnings == []


def test_a_second_recording_in_the_same_folders_is_no_loss(tmp_path):
    write_rows(tmp_path, 0, 1, rows("a", 0, 2), prefix="1" * 22)
    write_rows(tmp_path, 0, 1, rows("b", 0, 2), prefix="2" * 22)
    write_rows(tmp_path, 0, 2, rows("b", 2, 4), prefix="3" * 22)
    assert not read_source(tmp_path).notes.warnings


@pytest.mark.parametrize("last", [pack(np.float32([9, 9])), None])
def test_nulls_in_optional_columns_stay_unknown(tmp_path, last):
    columns = rows("a", 0, 3) | {"rewards": [1.0, None, 2.0], "terminateds": [None, None, True]}
    columns["new_obs"][1:] = [None, last]
    write_rows(tmp_path, 0, 1, columns)
    table = read_source(tmp_path).rows
    assert table["new_obs"].to_pylist() == [[1, 0], None, last and [9, 9]]
    assert table["rewards"].to_pylist() == [1, None, 2]
    assert table["terminateds"].to_pylist() == [False, False, True]


def test_only_ids_observations_and_actions_are_needed(tmp_path):
    write_rows(tmp_path, 0, 1, PLAIN)
    table = read_source(tmp_path).rows
    assert (
        table["t"].to_pylist() == [0, 1] and table["new_obs"].null_count == table["rewards"].null_count == 2
    )


INFOS = [{"x": 1}, {"y": "z"}]


@pytest.mark.parametrize(
    "column", [INFOS, pickled_column("infos", INFOS), list(map(pack, INFOS)), ['{"x": 1}', '{"y": "z"}']]
)
def test_infos_become_json(tmp_path, column):
    write_rows(tmp_path, 0, 1, PLAIN | {"infos": column})
    assert list(map(decode_info, read_source(tmp_path).rows["infos"].to_pylist())) == INFOS


def test_an_observation_is_decoded_once(tmp_path, monkeypatch):
    cells, decode = [], row_columns.decode_column

    def counting(field, column):
        cells.append(len(column) * ("obs" in field.name))
        return decode(field, column)

    monkeypatch.setattr(row_columns, "decode_column", counting)
    write_rows(tmp_path, 0, 1, joined(rows("a", 0, 10, True), rows("b", 0, 10)))
    assert read_source(tmp_path).rows["new_obs"].to_pylist() == [[t + 1, 0] for t in range(10)] * 2
    assert sum(cells) == 22


def test_mutated_files_give_rows_or_a_clear_error(tmp_path):
    generator, outcomes = random.Random(0), set()
    (path,) = write_rows(tmp_path, 0, 1, rows("a", 0, 4, True) | {"infos": INFOS * 2})
    content = path.read_bytes()
    for _ in range(200):
        path.write_bytes(mutated(content, generator))
        try:
            outcomes.add(bool(read_source(tmp_path, format="rllib-rows").episodes))
        except DataError as error:
            assert path.name in str(error)
            outcomes.add("error")
    assert {True, "error"} <= outcomes


@pytest.mark.parametrize(("row_folder", "episode_folder"), [("a", "b"), ("b", "a")])
def test_rows_beside_episodes_are_given_as_two_sources(cli, tmp_path, row_folder, episode_folder):
    write_rows(tmp_path / "in" / row_folder, 0, 1, rows("r", 0, 3, True))
    write_chunks(tmp_path / "in" / episode_folder, 1, [chunk_state("e", 0, 4, ends=True)])
    with pytest.raises(DataError, match="name each folder as a source of its own"):
        read_source(tmp_path / "in")
    sources = tmp_path / "in" / "a", tmp_path / "in" / "b"
    assert cli("convert", *sources, tmp_path / "out", "--json").json["steps"] == 7


def test_old_json_beside_rows_is_not_passed_over_in_silence(tmp_path):
    write_rows(tmp_path, 0, 1, rows("r", 0, 3, True))
    (tmp_path / "output-2024-01-31_05-00-00_worker-1_0.json").write_text('{"type": "SampleBatch"}\n')
    with pytest.raises(DataError, match=r"worker-1_0\.json: it is RLlib's JSON"):
        read_source(tmp_path)
    assert len(read_source(tmp_path, format="rllib-rows").rows) == 3
