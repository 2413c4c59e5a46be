"""Tables in the cloud, and those that Rollbeam exported."""

import gzip

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, concat
from rollbeam.episodes.transitions import to_transitions
from rollbeam.io.formats import text as streams
from rollbeam.io.formats.tables import survey
from tests.support import datasets
from tests.support.sources import read_source


def test_tables_in_a_bucket(stores, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 100)
    monkeypatch.setattr(survey, "TASK_BYTES", 100)
    store = stores("s3")
    for number, pack in enumerate(
        [bytes, gzip.compress, lambda text: pa.compress(text, "zstd", asbytes=True)]
    ):
        rows = "".join(f"{n // 7},{n},0\n" for n in range(40 * number, 40 * number + 40))
        name = f"{number}.csv{['', '.gz', '.zst'][number]}"
        store.location(name).write_bytes(pack(f"episode,state,action\n{rows}".encode()))
    read = read_source(store.url, store.options)
    assert read.tasks > 1
    assert read.rows.sort_by("obs")["t"].to_pylist() == [n % 7 for n in range(120)]


def test_our_export_reads_back(tmp_path, cli):
    rng = np.random.default_rng(0)
    obs = {
        "image": rng.integers(0, 256, (6, 20, 20), np.uint8),
        "speed": rng.normal(size=(6, 2)).astype("f4"),
    }
    obs["speed"][0] = np.nan, -np.inf
    batch = datasets.episodes(
        [2, 3, 1],
        endings=[Ending.TRUNCATED, Ending.UNKNOWN, Ending.OPEN],
        obs=obs,
        new_obs={key: values[::-1] for key, values in obs.items()},
        actions=(np.arange(6), rng.normal(size=(6, 2))),
        extras={"infos": pa.array(['{"a":1}'] * 6), "action_logp": -rng.random(6)},
    )
    datasets.write(tmp_path / "data", [batch])
    assert cli("convert", tmp_path / "data", tmp_path / "lines", "--to", "jsonl").status == 0
    read = read_source(tmp_path / "lines", spaces=batch.spec)
    found = to_transitions(concat(sorted(read.episodes, key=lambda episode: episode.ids)))
    wanted = to_transitions(batch)
    assert repr(found.select(wanted.schema.names).to_pylist()) == repr(wanted.to_pylist())
