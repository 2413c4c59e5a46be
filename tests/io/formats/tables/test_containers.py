"""JSON documents, whole episodes in a row, workbooks, Arrow files and Vowpal Wabbit's logs."""

import datetime
import gzip
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError
from rollbeam.io.formats import text
from rollbeam.io.formats.tables import documents, survey, workbooks
from rollbeam.io.sources.contract import CutShort
from tests.support.array_files import encoded, read_damaged
from tests.support.layouts import played, stored, transitions, warned
from tests.support.sources import read_source

EPISODES = played(0, 5)


def steps(episode, done=True):
    length = len(episode["actions"])
    return [
        {"obs": obs, "action": action, "reward": reward} | ({"done": t == length - 1} if done else {})
        for t, (obs, action, reward, _) in enumerate(transitions([episode])[0])
    ]


def lists(episode):
    return {"observations": episode["obs"][:-1], "actions": episode["actions"], "rewards": episode["rewards"]}


FLAT = [step for each in EPISODES for step in steps(each)]
DOCUMENTS = {
    "steps": FLAT,
    "steps under a key": {"version": 1, "transitions": FLAT},
    "steps under steps": {"version": 1, "steps": FLAT},
    "columns": {key: [step[key] for step in FLAT] for key in FLAT[0]},
    "lists of steps": [steps(each, done=False) for each in EPISODES],
    "episodes": {
        "data": {"episodes": [{"reward": 9, "steps": steps(each, done=False)} for each in EPISODES]}
    },
    "named episodes": [{"episode_id": n, "trajectory": steps(each)} for n, each in enumerate(EPISODES)],
    "episodes by key": {f"run {n}": steps(each, done=False) for n, each in enumerate(EPISODES)},
    "episodes of lists": [lists(each) for each in EPISODES],
    "lists by key": {str(n): lists(each) for n, each in enumerate(EPISODES)},
}


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_json_documents(tmp_path, name, indent):
    (tmp_path / "data.json").write_text(json.dumps(DOCUMENTS[name], indent=indent))
    (tmp_path / "config.json").write_text(json.dumps({"observations": "x, y", "actions": "left"}, indent=2))
    read = read_source(tmp_path)
    assert stored(read) == transitions(EPISODES, finals=False)
    assert {each.endings[0] for each in read.episodes} == {Ending.UNKNOWN}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_document_as_people_save_it(tmp_path, encoding):
    content = ("[\r\n" + ",\r\n".join(map(json.dumps, FLAT)) + "\r\n]\r\n\r\n").replace(
        '"action"', '"Action"'
    )
    (tmp_path / "DATA.JSON.gz").write_bytes(gzip.compress(content.encode(encoding)))
    assert stored(read_source(tmp_path)) == transitions(EPISODES, finals=False)


def test_a_document_that_is_written_again_with_more_episodes(tmp_path):
    for count in (2, 5):
        (tmp_path / "data.json").write_text(json.dumps({"episodes": DOCUMENTS["episodes of lists"][:count]}))
        rb.convert(tmp_path / "data.json", tmp_path / "out")
    assert stored(read_source(tmp_path / "out")) == transitions(EPISODES, finals=False)


def test_a_document_that_is_cut_too_large_or_too_deep_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "data.json").write_text(json.dumps(FLAT, indent=1)[:-30])
    with pytest.raises(CutShort, match=r"data\.json"):
        read_source(path)
    for depth in (100, 100_000):
        path.write_text("[" * depth + json.dumps(FLAT) + "]" * depth)
        with pytest.raises(DataError, match=r"data\.json"):
            read_source(path)
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 100)
    with pytest.raises(DataError, match=r"over the limit.*JSON Lines"):
        read_source(path)


def write_rows(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=2)
    else:
        table = pa.Table.from_pylist(records)
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(path, table.schema) as file:
            file.write_table(table, 2)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow", "a.feather"])
@pytest.mark.parametrize("shape", ["lists", "finals", "objects", "dict"])
@pytest.mark.parametrize("named", [False, True])
def test_a_whole_episode_in_each_row(tmp_path, monkeypatch, name, shape, named):
    monkeypatch.setattr(text, "BLOCK_BYTES", 600)
    monkeypatch.setattr(survey, "TASK_BYTES", 600)
    episodes = played(1, 20)
    records = [
        {
            "lists": lists(each),
            "finals": lists(each) | {"observations": each["obs"]},
            "objects": {"steps": steps(each, done=False)},
            "dict": lists(each) | {"observations": {"pos": each["obs"]}},
        }[shape]
        | {"terminated": n % 2 == 0, "task": f"task {n}"}
        | ({"episode_id": f"e{n:02}"} if named else {})
        for n, each in enumerate(episodes)
    ]
    read = read_source(
        write_rows(tmp_path / name, records), mapping={"obs": "observations/pos"} if shape == "dict" else {}
    )
    if shape != "dict":
        assert stored(read) == transitions(episodes, finals=shape == "finals")
    assert [[step[:3] for step in each] for each in stored(read)] == [
        [step[:3] for step in each] for each in transitions(episodes)
    ]
    assert [each.endings[0] for each in read.episodes] == [Ending.TERMINATED, Ending.TRUNCATED] * 10
    assert [set(each.steps["task"].to_pylist()) for each in read.episodes] == [
        {f"task {n}"} for n in range(20)
    ]


@pytest.mark.parametrize("named", [False, True])
def test_a_growing_log_of_episodes(tmp_path, named):
    episodes = played(2, 9)
    records = [lists(each) | ({"episode": n} if named else {}) for n, each in enumerate(episodes)]
    for count in range(1, 10):
        summary = rb.convert(write_rows(tmp_path / "log.jsonl", records[:count]), tmp_path / "out")
        assert summary["steps"] == len(episodes[count - 1]["actions"])
    assert stored(read_source(tmp_path / "out")) == transitions(episodes, finals=False)


def test_lists_that_disagree_cost_their_episode_only(tmp_path):
    records = [lists(each) for each in played(3, 3, shortest=3)]
    records[1]["rewards"] = records[1]["rewards"][1:]
    with pytest.raises(DataError, match=r"line 2: 'rewards' has . values for . actions"):
        read_source(write_rows(tmp_path / "log.jsonl", records))
    read = read_source(tmp_path / "log.jsonl", on_error="skip")
    assert stored(read) == transitions(played(3, 3, shortest=3)[::2], finals=False)
    assert [each.first_t[0] for each in read.episodes] == [0, 0] and len(read.notes.skipped) == 1


def test_lists_that_may_be_anything_are_not_guessed_in_silence(tmp_path):
    square = {"obs": [[0, 1], [2, 3]], "action": [1, 0]}
    read = read_source(write_rows(tmp_path / "log.jsonl", [square] * 3))
    assert len(read.rows) == 3 and warned(read, "rows=episodes")
    write_rows(tmp_path / "log.jsonl", [square | {"reward": [1, 1], "done": [False, False]}] * 3)
    with pytest.raises(DataError, match=r"rows=episodes.*env_id"):
        read_source(tmp_path / "log.jsonl")
    assert len(read_source(tmp_path / "log.jsonl", format_options={"rows": "episodes"}).rows) == 6


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_mapping_reaches_into_objects(tmp_path, name):
    records = [
        {"x": {"y": {"act": n, "pay": 2.0 * n}, "note": "n"}, "ctx": {"a": n, "b": 1}} for n in range(3)
    ]
    mapping = {"actions": "x.y.act", "rewards": "X/y/pay", "obs": "ctx.*"}
    rows = read_source(write_rows(tmp_path / name, records), mapping=mapping).rows.to_pydict()
    assert (rows["actions"], rows["rewards"], rows["obs"][2], rows["x.note"]) == (
        [0, 1, 2],
        [0, 2, 4],
        [2, 1],
        ["n"] * 3,
    )


def test_a_folder_that_hugging_face_saved(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (len(FLAT), 4, 5, 3), np.uint8)
    records = [
        step | {"camera": {"bytes": encoded(frame), "path": None}}
        for step, frame in zip(FLAT, frames, strict=True)
    ]
    write_rows(tmp_path / "data-00000-of-00001.arrow", records)
    write_rows(tmp_path / "cache-0123456789abcdef.arrow", records[:2])
    for name in ("state.json", "dataset_info.json"):
        (tmp_path / name).write_text("{\n}")
    read = read_source(tmp_path)
    assert stored(read) == transitions(EPISODES, finals=False)
    np.testing.assert_array_equal(np.concatenate([each.column("camera") for each in read.episodes]), frames)


def test_an_arrow_stream_that_stops_between_batches_is_cut_short(tmp_path):
    path = write_rows(tmp_path / "a.arrow", FLAT)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(CutShort):
        read_source(path)


def workbook(path, sheets):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the run"])
    for name, records in sheets.items():
        sheet = book.create_sheet(name)
        for row in (["A title"], [], [key.title() for key in records[0]]):
            sheet.append(row)
        for record in records:
            sheet.append([json.dumps(cell) if isinstance(cell, list) else cell for cell in record.values()])
        sheet.cell(len(records) + 9, 9).number_format = "0.00"
    book.save(path)
    return path


def test_a_workbook(tmp_path):
    when = datetime.datetime(2027, 1, 31, 13, 5, 7)
    records = [step | {"time": when, "note": 'a, "b"\nc', "third": 1 / 3} for step in FLAT]
    read = read_source(workbook(tmp_path / "steps.xlsx", {"steps": records}))
    assert stored(read) == transitions(EPISODES, finals=False)
    row = read.rows.to_pylist()[-1]
    assert (row["timestamp"].replace(tzinfo=None), row["Note"], row["Third"]) == (when, 'a, "b"\nc', 1 / 3)
    records[2]["reward"] = "#DIV/0!"
    with pytest.raises(DataError, match="column 'Reward': '#DIV/0!'"):
        read_source(workbook(tmp_path / "steps.xlsx", {"steps": records}))


def test_a_workbook_and_its_csv_count_once(tmp_path):
    workbook(tmp_path / "steps.xlsx", {"steps": FLAT})
    pd.DataFrame(FLAT).to_csv(tmp_path / "steps.csv")
    read = read_source(tmp_path)
    assert stored(read) == transitions(EPISODES, finals=False) and warned(read, "steps.xlsx")


def test_several_sheets(tmp_path):
    sheets = {f"run {n}": steps(each, done=False) for n, each in enumerate(EPISODES)}
    path = workbook(tmp_path / "steps.xlsx", sheets)
    assert warned(read_source(path), "--map episode_counter=sheet")
    assert stored(read_source(path, mapping={"episode_counter": "sheet"})) == transitions(
        EPISODES, finals=False
    )
    with pytest.raises(DataError, match="sheet=NAME"):
        read_source(workbook(path, sheets | {"all": FLAT}))
    assert len(read_source(path, format_options={"sheet": "all"}).episodes) == 5


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 100_000)
    with zipfile.ZipFile(workbook(tmp_path / "a.xlsx", {"s": FLAT}), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", " " * 100_000)
    with pytest.raises(DataError, match="over the limit"):
        read_source(tmp_path)


def test_vowpal_wabbit_decisions_are_evaluated_right(tmp_path):
    chance, lines = np.random.default_rng(0), []
    for n in range(200):
        action = int(chance.choice(3, p=[0.5, 0.25, 0.25]))
        label = {
            "_label_cost": -float(action),
            "_label_probability": [0.5, 0.25, 0.25][action],
            "_label_Action": action + 1,
        }
        context = {"User": {"hour": n % 24}, "_multi": [{"k": k} for k in range(3 + n % 2)]}
        lines.append(
            label | {"EventId": f"e{n}", "a": [action + 1, 2, 3], "c": context, "p": [0.5, 0.25, 0.25]}
        )
    (tmp_path / "log.json").write_text("".join(json.dumps(each) + "\n" for each in [*lines, lines[0]]))
    (policy := tmp_path / "_last.json").write_text(json.dumps({"probs": [0, 0, 1]}))
    [found] = rb.evaluate(tmp_path / "log.json", {"last": str(policy)}, estimators="is")["policies"]
    expected = sum(2 / 0.25 for each in lines if each["_label_Action"] == 3) / 200
    assert found["estimates"]["is"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.arrow", "a.feather", "a.xlsx"])
def test_mutations(tmp_path, name):
    path = tmp_path / name
    if name == "a.json":
        path.write_text(json.dumps(DOCUMENTS["named episodes"], indent=0))
    elif name == "a.xlsx":
        workbook(path, {"steps": FLAT})
    else:
        write_rows(path, [lists(each) for each in EPISODES])
    outcomes = read_damaged(path, path, 40)
    assert outcomes["refused"] and sum(outcomes.values()) == 40
