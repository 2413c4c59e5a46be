"""Damaged and oversized tables."""

import bz2
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbeam.errors import DataError
from rollbeam.io.formats import text as streams
from rollbeam.io.sources.contract import CutShort
from rollbeam.io.steps import cells
from tests.support.sources import read_source

RECORDS = [
    {"episode": t // 4, "obs": [[t, 0.5]], "action": t % 2, "reward": 1.5, "done": t % 4 == 3, "x": {"a": t}}
    | {"time": "2024-03-01 12:00:00"}
    for t in range(8)
]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
CSV = b"episode,obs,action,reward,done,x,time\n" + b"".join(
    '{},"{}",{},{},{},"{{""a"": 1}}",{}\n'.format(*[v for k, v in record.items() if k != "x"]).encode()
    for record in RECORDS
)


def parquet():
    pq.write_table(pa.Table.from_pylist(RECORDS), sink := io.BytesIO(), compression="none")
    return sink.getvalue()


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    return read_source(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("a.csv", b"[[1, 0.5]]", b"[[1]]", r"line 3, column 'obs': '\[\[1\]\]' is not float64\[1, 2\]"),
        ("a.csv", b"[[1, 0.5]]", b"", "line 3, column 'obs': an empty cell"),
        ("a.csv", b'",1,1.5', b'",one,1.5', "line 3, column 'action': 'one' is not int64"),
        ("a.csv", b'",1,1.5', b'",1,high', "line 3, column 'reward': 'high' is not a number"),
        ("a.csv", b'",1,1.5,False', b'",1,1.5,2', "line 3, column 'done': '2' is not an end flag"),
        ("a.csv", b'",1,1.5', b'",1', "line 3: the row has 6 cells, but the header has 7"),
        ("a.jsonl", b"[[1, 0.5]]", b"[[1, 0.5]", "line 2: the line is not a JSON object"),
        ("a.jsonl", b"[[1, 0.5]]", b'"\xff"', "line 2: the text is not UTF-8"),
        ("a.jsonl", b"[[1, 0.5]]", b"[" * 99_999 + b"]" * 99_999, "line 2, column 'obs'"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_record_fails_or_leaves_a_gap(tmp_path, name, old, new, message):
    content = (CSV if name == "a.csv" else JSONL).replace(old, new, 1)
    with pytest.raises(DataError, match=f"{name}, {message}"):
        read(tmp_path, name, content)
    found = read(tmp_path, name, content, on_error="skip")
    assert len(found.notes.skipped) == 1
    steps = sorted((row["obs"][0], row["t"]) for row in found.rows.to_pylist())
    assert steps == [(t, t % 4) for t in range(8) if t != 1]


CUT = {
    "a.csv": CSV[:-45],
    "quote.csv": CSV[:-24],
    "a.jsonl": JSONL[:-9],
    "a.csv.gz": gzip.compress(CSV)[:-9],
    "a.csv.bz2": bz2.compress(CSV)[:-9],
    "a.csv.zst": pa.compress(CSV, "zstd", asbytes=True)[:-9],
    "a.parquet": parquet()[:-9],
}


@pytest.mark.parametrize("name", CUT)
def test_a_file_that_is_cut_short(tmp_path, name):
    with pytest.raises(CutShort, match=name):
        read(tmp_path, name, CUT[name])


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "FREE_BYTES", 1 << 16)
    with pytest.raises(DataError, match="decompresses to over the limit"):
        read(tmp_path, "a.csv.gz", gzip.compress(CSV + b"\n" * (8 << 20)))
    with pytest.raises(DataError, match="line 10: the record is longer than the limit"):
        read(tmp_path, "a.csv", CSV + b'"' + b"x" * streams.MAX_RECORD_BYTES)
    with pytest.raises(DataError, match="nested deeper than the limit"):
        read(tmp_path, "a.jsonl", b'{"action": 0, "obs": ' + b'{"a":' * 999 + b"1" + b"}" * 1000)
    with pytest.raises(DataError, match="different keys"):
        read(tmp_path, "a.jsonl", JSONL + b"".join(b'{"k%d": 0}\n' % n for n in range(5000)))


def test_duckdb_loads_nothing_and_opens_nothing(tmp_path):
    import duckdb

    (tmp_path / "a.csv").write_bytes(CSV)
    with cells.connect() as database:
        settings = database.sql("SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'")
        assert settings.fetchall() == [("false",)] * 2
        with pytest.raises(duckdb.PermissionException):
            database.execute("FROM read_csv(?)", [str(tmp_path / "a.csv")])


def mutated(content, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content))
        marks = rng.choice(
            [b'"', b"\n", b"\r", b",", b"[", b"]", b"{", b"}", b"\0", b"-", b"e999", b"(", b";", b"null"]
        )
        new = rng.choice([marks, marks, rng.randbytes(1), b"", content[rng.randrange(len(content)) :][:20]])
        content = content[:at] + new + content[at + rng.choice([0, 1, len(new), 7]) :]
    return content


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.csv.gz", "a.parquet"])
def test_mutations_give_an_error_or_sound_rows(tmp_path, name, runs=40):
    content = {
        "a.csv": CSV,
        "a.jsonl": JSONL,
        "a.csv.gz": gzip.compress(CSV, mtime=0),
        "a.parquet": parquet(),
    }[name]
    for seed in range(runs):
        try:
            found = read(
                tmp_path,
                name,
                mutated(content, random.Random(seed)),
                format="table",
                on_error=["fail", "skip"][seed % 2],
            )
        except DataError as error:
            assert name in str(error), seed
            continue
        for episode in found.episodes:
            episode.steps.validate(full=True)
            assert (
                episode.known("obs").all() and episode.known("actions").all() and episode.first_t[0] >= 0
            ), seed
