"""How a table's rows become episodes, in one run and in many."""

import gzip
import json
import pickle
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.transitions import to_transitions
from rollbeam.errors import DataError
from rollbeam.io.dataset.metadata import LogState
from rollbeam.io.formats import text as streams
from rollbeam.io.formats.tables import planning, survey
from rollbeam.io.sources.contract import Notes, ReadOptions
from rollbeam.io.sources.discovery import source_roots
from rollbeam.io.sources.planning import SourceReader
from rollbeam.io.steps import sorting
from rollbeam.io.storage.location import Location
from tests.support.cli import stored_rows
from tests.support.sources import read_source


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 400)
    monkeypatch.setattr(survey, "TASK_BYTES", 500)
    monkeypatch.setattr(planning, "SHARE_BYTES", 2000)
    monkeypatch.setattr(sorting, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(sorting, "BATCH_BYTES", 700)


def steps(seed=0, episodes=8):
    """Each `obs` is its episode and step."""
    return [
        {
            "episode": f"e{number}",
            "step": t,
            "obs": [number + 0.5, t],
            "next_obs": [number + 0.5, t + 1],
            "action": t % 2,
            "reward": t / 4,
            "done": t == length - 1,
        }
        for number, length in enumerate(np.random.default_rng(seed).integers(1, 20, episodes).tolist())
        for t in range(length)
    ]


def write(path, rows, without=()):
    rows = [{name: value for name, value in row.items() if name not in without} for row in rows]
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        return pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
    lines = [",".join(f'"{cell}"' for cell in cells) for cells in [rows[0], *(row.values() for row in rows)]]
    text = "\n".join(map(json.dumps, rows) if path.suffix == ".jsonl" else lines).encode()
    return path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def check(read, rows, has_final_obs=True):
    episodes = sorted(read.episodes, key=lambda episode: episode.obs[0, 0])
    assert [episode.num_steps for episode in episodes] == [row["step"] + 1 for row in rows if row["done"]]
    assert all(episode.whole.all() for episode in episodes)
    found = [
        (row["t"], row["obs"], row["new_obs"]) for e in episodes for row in to_transitions(e).to_pylist()
    ]
    assert found == [
        (row["step"], row["obs"], row["next_obs"] if has_final_obs or not row["done"] else None)
        for row in rows
    ]


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "jsonl", "parquet"])
@pytest.mark.parametrize("order", ["ordered", "shuffled", "interleaved"])
def test_episodes_run_across_blocks_tasks_and_files(tmp_path, monkeypatch, small_pieces, suffix, order):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "_scratch"))
    (tmp_path / "_scratch").mkdir()
    rows = steps(len(suffix))
    saved = sorted(rows, key=lambda row: row["step"]) if order == "interleaved" else list(rows)
    if order == "shuffled":
        np.random.default_rng(0).shuffle(saved)
    without = ["next_obs", *["step"] * (order == "interleaved")]
    for number, start in enumerate(range(0, len(rows), 30), 9):
        write(tmp_path / f"{number}.{suffix}", saved[start : start + 30], without)
    read = read_source(tmp_path)
    check(read, rows, has_final_obs=False)
    assert read.tasks > 1
    assert not read.notes.warnings
    assert not list((tmp_path / "_scratch").iterdir())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("without", [[], ["step"], ["done"], ["step", "done"]])
def test_one_file_without_ids_is_split_between_tasks(tmp_path, small_pieces, suffix, without):
    write(tmp_path / f"a.{suffix}", rows := steps(1), ["episode", *without])
    read = read_source(tmp_path)
    check(read, rows)
    assert read.tasks > 2


def test_row_groups_of_one_episode_each(tmp_path, small_pieces):
    rows = [{"episode": n // 7, "step": n % 7, "obs": [0.5] * 9, "action": n} for n in range(28)]
    write(tmp_path / "a.parquet", rows)
    read = read_source(tmp_path)
    assert (read.tasks > 2, read.rows.sort_by("actions")["t"].to_pylist()) == (True, [*range(7)] * 4)


def test_sorting_on_disk_keeps_every_bit(tmp_path, small_pieces):
    odd = {"half": np.float16([0.1, -0.0] * 20), "nested": [{"A": [0.5, 2], "a": 1}, None] * 20}
    odd |= {
        "day": np.arange(40).astype("M8[D]"),
        "raw": [b"\xff\0", None] * 20,
        "big": np.full(40, 2**64 - 1),
    }
    table = pa.table({"episode": [0] * 40, "step": range(40), "action": range(40), **odd})
    pq.write_table(table.take(np.arange(40)[::-1]), tmp_path / "a.parquet")
    assert repr(read_source(tmp_path).rows.select(list(odd)).to_pylist()) == repr(
        table.select(list(odd)).to_pylist()
    )


def test_a_survey_holds_nothing_for_each_row(tmp_path):
    (tmp_path / "a.csv").write_text("episode,action,reward\n" + "".join(f"{n},0,1\n" for n in range(50_000)))
    reader = SourceReader(source_roots(tmp_path, None), ReadOptions())
    surveyed = [reader.survey(found) for found in reader.discover(LogState(), Notes())]
    assert len(pickle.dumps((surveyed, reader.plan(surveyed, LogState(), Notes())))) < 10_000


@pytest.mark.parametrize(
    ("column", "numbers", "t", "warning"),
    [
        ("step", [1, 2, 3, 1, 2], [0, 1, 2, 0, 1], "counts from 1"),
        ("step", [0, 1, 3, 0, 1], [0, 1, 3, 0, 1], "t shows the gaps"),
        ("step", [0, 1, 2, 1, 2], [0, 1, 2, 1, 2], "t shows the gaps"),
        ("step", [5, 6, 7, 8, 9], [0, 1, 2, 0, 1], "counts on from episode to episode"),
        ("sequence_number", [3, 10, 11, 0, 50], [0, 1, 2, 0, 1], "Sequence numbers jump"),
    ],
)
def test_step_numbers_never_shift_silently(tmp_path, column, numbers, t, warning):
    write(tmp_path / "a.csv", [{"episode": i // 3, column: n, "action": i} for i, n in enumerate(numbers)])
    read = read_source(tmp_path)
    assert read.rows.sort_by("actions")["t"].to_pylist() == t
    assert any(warning in message for message in read.notes.warnings)


@pytest.mark.parametrize(
    ("flags", "options", "ending"),
    [
        ({}, {}, Ending.OPEN),
        ({}, {"done_means": "truncated"}, Ending.TRUNCATED),
        ({"done": 0}, {"done_means": "truncated"}, Ending.OPEN),
        ({"done": 1}, {}, Ending.UNKNOWN),
        ({"terminal": 1}, {}, Ending.UNKNOWN),
        ({"terminals": 1, "timeouts": 0}, {}, Ending.TERMINATED),
        ({"done": 1, "timeouts": 1}, {}, Ending.TRUNCATED),
        ({"done": "yes", "truncated": "no"}, {}, Ending.TERMINATED),
        ({"terminated": 1.0, "truncated": True}, {}, Ending.BOTH),
        ({"terminated": "", "truncated": ""}, {}, Ending.OPEN),
    ],
)
def test_endings(tmp_path, flags, options, ending):
    write(tmp_path / "a.csv", [{"episode": 1, "action": 0, **flags}])
    read = read_source(tmp_path, **options)
    assert read.episodes[0].endings.tolist() == [ending]
    assert any("--done-means" in message for message in read.notes.warnings) == (not flags and not options)


@pytest.mark.parametrize(("without", "fault"), [([], "repeats step 0"), (["step"], "goes on after its end")])
def test_files_that_number_their_own_episodes(tmp_path, without, fault):
    write(tmp_path / "1.csv", steps(1), without)
    write(tmp_path / "2.csv", [step | {"action": 7} for step in steps(2)], without)
    with pytest.raises(DataError, match=rf"2\.csv, line 2: episode e0 {fault}.*--id-scope file"):
        read_source(tmp_path)
    read = read_source(tmp_path, id_scope="file")
    assert [episode.whole[0] for episode in read.episodes] == [True] * 16


@pytest.mark.parametrize("numbering", ["none", "from 0", "from 1", "running"])
def test_hourly_runs_give_the_rows_of_one(tmp_path, cli, numbering):
    rows = [row | {"load": 0.5, "note": "a"} for row in steps(3, 5)]
    for index, row in enumerate(rows):
        row["step"] = index if numbering == "running" else row["step"] + (numbering == "from 1")
    hours = [rows[:22], rows[22:24], rows[24:]]
    for row in hours[1]:
        row |= {"load": 2, "note": "", "reward": 1}
    for hour, some in enumerate(hours):
        write(tmp_path / "logs" / f"{hour}.csv", some, ["step"] * (numbering == "none"))
        assert cli("convert", tmp_path / "logs", tmp_path / "hourly").status == 0
    hourly = stored_rows(tmp_path / "hourly")
    assert hourly == read_source(tmp_path / "logs").rows.sort_by(
        [("eps_id", "ascending"), ("t", "ascending")]
    )
    assert hourly["t"].to_pylist() == [row["obs"][1] for row in rows]


def test_later_runs(tmp_path, cli, monkeypatch):
    logs, out = tmp_path / "logs", tmp_path / "out"
    write(logs / "items.csv", [{"item_id": 1, "price": 2}])
    assert "--map actions=" in cli("convert", logs, out).err
    write(logs / "1.csv", [{"episode": "a", "step": 0, "obs": [0, 0], "action": 0, "load": 1}])
    assert "Passed over" in cli("convert", logs, out).err
    write(logs / "2.csv", [{"episode": "a", "step": 1, "obs": [0.5, 0], "action": 0, "load": 1.5}])
    assert "They are in 'load_float64'" in cli("convert", logs, out).err
    with monkeypatch.context() as patch:
        opened, real = [], Location.open
        patch.setattr(Location, "open", lambda self, **how: opened.append(self.name) or real(self, **how))
        assert cli("convert", logs, out, "--json").json["already_done"]
        assert [name for name in opened if not name.endswith(".index")] == []
    write(logs / "3.csv", [{"episode": "a", "step": 1, "obs": [0, 0], "action": 0}])
    assert "3.csv, line 2: episode a repeats step 1" in cli("convert", logs, out).err
    assert stored_rows(out)["obs"].to_pylist() == [[0, 0], [0.5, 0]]
