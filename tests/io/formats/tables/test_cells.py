"""Columns, cells and ways of saving a file."""

import base64
import bz2
import datetime
import decimal
import gzip
import json
import math
import pickle

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbeam.errors import DataError, UsageError
from rollbeam.io.formats import text as streams
from rollbeam.io.sources.contract import Notes
from rollbeam.io.steps.assembly import Assembler, Rules
from rollbeam.io.steps.inference import TableContents, decide_layout, tally_rows
from rollbeam.io.steps.names import find_roles
from rollbeam.io.steps.rows import Origin, RawRows, fail, read_keys
from rollbeam.io.steps.sorting import in_order
from rollbeam.io.steps.typed import read_steps
from tests.support.sources import read_source

CLEAN = """episode,step,obs_0,obs_1,action,reward,done,note
007,0,0.5,-1.25,1,1.5,false,café
007,1,0.75,2,0,0,true,
9007199254740993,0,3,4.5,1,-2,true,x
"""
NOON = datetime.datetime(2024, 3, 1, 12, tzinfo=datetime.UTC)


def row(eps_id, t, obs, action, reward, new_obs, flags, note):
    values = {"obs": obs, "actions": action, "rewards": reward, "new_obs": new_obs}
    return {"eps_id": eps_id, "t": t, **values, "terminateds": flags, "truncateds": flags, "note": note}


ROWS = [
    row("007", 0, [0.5, -1.25], 1, 1.5, [0.75, 2], False, "café"),
    row("007", 1, [0.75, 2], 0, 0, None, None, None),
    row("9007199254740993", 0, [3, 4.5], 1, -2, None, None, "x"),
]


@pytest.fixture
def read(tmp_path):
    def call(content, name="steps.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_source(tmp_path / name, **options).rows.sort_by(
            [("eps_id", "ascending"), ("t", "ascending")]
        )

    return call


def each_line(change):
    return "".join(f"{change(number, line)}\n" for number, line in enumerate(CLEAN.splitlines()))


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_line(
        lambda _, line: '"' + line.replace(",", '","').replace(".", ",") + '"'
    ),
    "title": 'Run 4: action, reward and so on\n"Made on\nMonday",,\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,\n  \n"),
    "padded": CLEAN.replace(",", " , "),
    "padded quotes": each_line(lambda _, line: '"' + line.replace(",", '", "') + '"'),
    "letter case": CLEAN.replace("true", "TRUE").replace("false", "False").replace("action", "Action"),
    "index": each_line(lambda number, line: f"{number or ''},{line}"),
    "trailing commas": each_line(lambda number, line: line + "," * bool(number)),
    "joined files": CLEAN.replace("9007", CLEAN.splitlines()[0] + "\n9007"),
    "total": CLEAN + "Total,1,4.25,5.25,2,-0.5,,\n",
    "gzip": gzip.compress(CLEAN[:70].encode()) + gzip.compress(CLEAN[70:].encode()),
    "bzip2": bz2.compress(CLEAN.encode("utf-16")),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("block", [32, 1 << 20])
@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it(read, monkeypatch, way, block):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block)
    assert read(SAVED[way]).to_pylist() == ROWS


def test_what_is_ambiguous_names_the_option(read):
    with pytest.raises(DataError, match=r"line 2: the text is not UTF-8.*--encoding"):
        read(CLEAN.encode("cp1252"))
    assert read(CLEAN.encode("cp1252"), encoding="cp1252").to_pylist() == ROWS
    with pytest.raises(DataError, match="--delimiter"):
        read(CLEAN.replace(",", "~"))
    assert read(CLEAN.replace(",", "~"), delimiter="~").to_pylist() == ROWS
    doubtful = "action\treward\n1\t1,234\n"
    with pytest.raises(DataError, match=r"line 2, column 'reward': '1,234'.*--decimal"):
        read(doubtful)
    assert [read(doubtful, decimal=mark)["rewards"][0].as_py() for mark in ",."] == [1.234, 1234]


MATRIX = np.random.default_rng(0).integers(-99, 99, (3, 30)) / 8


@pytest.mark.parametrize("value", [MATRIX, MATRIX[0], MATRIX[0].astype(np.float32), MATRIX.reshape(3, 2, 15)])
@pytest.mark.parametrize("write", [str, repr, lambda a: json.dumps(a.tolist()), lambda a: repr(tuple(a))])
def test_vectors_as_text(read, tmp_path, value, write):
    read(f'state,action\n"{write(value)}",1\n')
    np.testing.assert_array_equal(read_source(tmp_path / "steps.csv").episodes[0].obs, [value])


def test_numbers_from_a_spreadsheet(read):
    found = read('obs_0,obs_1,action,reward\n,0.5,+1,"1,234.5"\n').to_pylist()[0]
    assert (str(found["obs"]), found["actions"], found["rewards"]) == ("[nan, 0.5]", 1, 1234.5)
    with pytest.raises(DataError, match=r"'\(1.25\)' is not a number"):
        read("action,reward\n0,(1.25)\n")


def test_values_that_numpy_left_out(read):
    with pytest.raises(DataError, match="numpy left values out"):
        read(f'state,action\n"{np.zeros(2000)}",1\n')


@pytest.mark.parametrize(("stem", "mapping"), [("State", {}), ("x_", {"observation": "X_*"})])
def test_numbered_columns_are_in_natural_order(read, stem, mapping):
    numbers = sorted(map(str, range(1, 13)))
    text = f"{','.join(stem + n for n in numbers)},action\n{','.join(numbers)},0\n"
    assert read(text, mapping=mapping)["obs"].to_pylist() == [list(range(1, 13))]


def test_a_mapping_that_is_wrong(read):
    with pytest.raises(DataError, match=r"no column matches --map obs=x\*.*'obs_0'"):
        read(CLEAN, mapping={"obs": "x*"})
    with pytest.raises(UsageError, match="no such column of ours"):
        read(CLEAN, mapping={"speed": "obs_0"})


def test_other_columns_are_kept(read):
    odd = 'x"); DROP TABLE cells; --/~0.$*'
    record = {
        "state": 1,
        "obs": 2,
        "action": "left",
        "user": "123",
        odd: {odd: 2**62 + 1},
        "info": {"a": [1]},
    }
    found = read(json.dumps(record), "a.jsonl", mapping={"obs": "state"}).to_pylist()[0]
    assert (found["obs"], found["source_obs"], found["actions"], found["user"]) == (1, 2, "left", "123")
    assert (found[odd], found["infos"]) == ({odd: 2**62 + 1}, '{"a":[1]}')


def test_probabilities(read):
    assert read("arm,click,Propensity\nred,1,0.25\n")["action_logp"].to_pylist() == [math.log(0.25)]
    for wrong in ("0", "1.5", "-0.2", "nan"):
        with pytest.raises(DataError, match=f"line 2, column 'propensity': '{wrong}' is not a probability"):
            read(f"action,reward,propensity\n0,1,{wrong}\n")


def test_times(read):
    times = ["2024-03-01T12:00:00Z", "2024-03-01 13:00:00.000000001+01:00", "2024-03-01 12:00:00 UTC"]
    text = "action,reward,Time\n" + "".join(f"0,1,{time}\n" for time in [*times, "2024-03-01 12:00", ""])
    assert read(text)["timestamp"].to_pylist() == [NOON] * 4 + [None]
    assert read(text + "0,1,2024-02-30\n")["timestamp"][-1].as_py() == "2024-02-30"


def test_types_come_from_every_block_and_file(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 64)
    lines = [{"episode": "a", "obs": 1, "action": 0, "x": None, "code": 1}] * 9
    lines.append({"episode": "a", "obs": 1, "action": 0.5, "x": 2, "code": 1, "done": True})
    (tmp_path / "1.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "2.csv").write_text("episode,obs,action,x,code\nb,0.5,1,,A7\n")
    rows = read_source(tmp_path).rows.sort_by("eps_id")
    types = [str(rows[name].type) for name in ("obs", "actions", "x", "code")]
    assert types == ["double", "double", "int64", "string"]
    assert rows["terminateds"].to_pylist() == [False] * 9 + [None, False]


def test_packed_cells_in_parquet(tmp_path):
    images = np.arange(20 * 400, dtype=np.uint8).reshape(20, 20, 20)
    cells = [base64.b64encode(lz4.frame.compress(pickle.dumps(image, 5))).decode() for image in images[::-1]]
    table = {"eps_id": ["e"] * 20, "t": range(19, -1, -1), "obs": cells, "actions": [0] * 20}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    (episode,) = read_source(tmp_path).episodes
    np.testing.assert_array_equal(episode.obs, images, strict=True)


def test_our_own_rows_as_json_lines(read):
    obs = {"goal": [[1, 2], [3, 4]], "name": "12", "at": {"x": 0.5}}
    first = {"eps_id": "e", "t": 0, "obs": obs, "actions": [0.5], "rewards": None, "new_obs": obs}
    first |= {"terminateds": False, "truncateds": False, "infos": '{"a": "\\u00e9"}'}
    last = first | {"t": 1, "new_obs": None, "terminateds": None, "truncateds": None}
    found = read(f"{json.dumps(first)}\n{json.dumps(last)}\n", "rows.jsonl").to_pylist()
    flat = obs | {"goal": [1, 2, 3, 4]}
    assert found == [first | {"obs": flat, "new_obs": flat}, last | {"obs": flat}]


def test_arrow_batches_need_no_file():
    record = {
        "episode_id": 5,
        "step": 1,
        "state": {"v": [1.5, 2.5]},
        "action": 1,
        "tags": ["a"],
        "none": None,
    }
    record |= {"reward": decimal.Decimal("0.10"), "event_time": NOON.replace(tzinfo=None)}
    rows = RawRows.of(pa.RecordBatch.from_pylist([record, record | {"step": 0}]), Origin("query"))
    roles, notes = find_roles(rows.batch.schema.names, {}), Notes()
    layout = decide_layout([TableContents("query", roles, tally_rows(rows, roles))], {}, notes)
    steps = read_steps(rows, read_keys(rows, roles), roles, layout, fail)
    assembler = Assembler(layout, Rules("ids", "t", derives_new_obs=True), [rows.origin], fail, notes)
    (episode,) = assembler.episodes(in_order([steps]))
    wanted = {"obs": record["state"], "actions": 1, "rewards": 0.1, "timestamp": NOON, "tags": '["a"]'}
    assert episode.steps.to_pylist() == [wanted | {"new_obs": record["state"]}, wanted | {"new_obs": None}]
    assert (episode.ids, episode.t.tolist()) == (["5"], [0, 1])
