"""Commands and transforms on every store give the rows that they give on local disk."""

import io
import json
import os

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from tests.support.cli import stored_rows
from tests.support.rllib_files import write_rows

LAKE = ["FrozenLake-v1", "--env-kwargs", '{"desc": ["SG", "HH"], "is_slippery": false}']
RECORD = ["--episodes", 400, "--seed", 0, "--max-rows-per-file", 400, "--json"]
TABLE = json.dumps({"probs": [[0.1, 0.2, 0.6, 0.1]] * 4}).encode()


def plain_rows(store, name):
    filesystem = store.filesystem()
    paths = filesystem.find(f"{store.url}/{name}/data")
    tables = [pq.read_table(io.BytesIO(filesystem.cat_file(path))) for path in paths]
    rows = pa.concat_tables(table.replace_schema_metadata(None) for table in tables)
    return rows.sort_by([("eps_id", "ascending"), ("t", "ascending")])


def test_record_inspect_evaluate_and_convert(cli, store, tmp_path):
    dataset, policy = f"{store.url}/lake", f"{store.url}/policies/target.json"
    store.filesystem().pipe_file(policy, TABLE)
    cli("record", *LAKE, tmp_path / "lake", *RECORD)
    expected = stored_rows(tmp_path / "lake")

    assert cli("record", *LAKE, dataset, *RECORD, *store.arguments).json["files"] > 1
    assert cli("record", *LAKE, dataset, *RECORD, *store.arguments).json["already_done"]
    assert plain_rows(store, "lake") == expected and store.location("lake/_staging").files() == []
    assert cli("inspect", dataset, "--json", *store.arguments).json["steps"] == len(expected)
    episodes = rb.open_dataset(dataset, storage_options=store.options).episodes()
    assert sum(episode.rewards.sum() for episode in episodes) == sum(expected["rewards"].to_pylist())

    result = cli("evaluate", dataset, "--policy", policy, "--gamma", 0.9, "--json", *store.arguments).json
    estimate = result["policies"][0]["estimates"]["wis"]
    # From the start, the target reaches the goal with probability 0.6 and stays put with 0.2.
    assert estimate["low"] < 0.6 / (1 - 0.9 * 0.2) < estimate["high"] < estimate["low"] + 0.2

    assert cli("convert", dataset, f"{store.url}/copy", *store.arguments).status == 0
    assert plain_rows(store, "copy") == expected


def test_workers_play_a_policy_from_the_store(cli, store, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLBEAM_STORAGE_OPTIONS", json.dumps(store.options))
    store.filesystem().pipe_file(f"{store.url}/table.json", TABLE)
    (tmp_path / "table.json").write_bytes(TABLE)
    job = ["--episodes", 2100, "--seed", 1, "--json", "--policy"]
    cli("record", *LAKE, tmp_path / "lake", *job, tmp_path / "table.json")
    summary = cli("record", *LAKE, f"{store.url}/lake", *job, f"{store.url}/table.json", "--workers", 2).json
    assert summary["episodes"] == 2100 and plain_rows(store, "lake") == stored_rows(tmp_path / "lake")


def test_rllib_rows_are_converted_as_they_arrive(cli, store, tmp_path):
    job = ["convert", f"{store.url}/logs", f"{store.url}/out", "--json", *store.arguments]
    for counter in (1, 2):
        obs = np.arange(8, dtype=np.float32).reshape(4, 2)
        columns = {
            "eps_id": [f"episode{counter}"] * 3,
            "obs": obs[:3],
            "new_obs": obs[1:],
            "actions": [0, 1, 0],
            "rewards": [counter, 0.5, 0.25],
            "terminateds": [False, False, True],
            "truncateds": [False] * 3,
        }
        for path in write_rows(tmp_path, 1, counter, columns):
            store.filesystem().pipe_file(f"{store.url}/logs/{path.relative_to(tmp_path)}", path.read_bytes())
        assert cli(*job).json["steps"] == 3
    assert cli(*job).json["already_done"]
    assert plain_rows(store, "out")["rewards"].to_pylist() == [1, 0.5, 0.25, 2, 0.5, 0.25]


def test_transforms(store, tmp_path):
    options = {"storage_options": store.options}
    store.filesystem().pipe_file(f"{store.url}/table.json", json.dumps({"probs": [[0.25] * 4] * 16}).encode())
    with beam.Pipeline(runner="FnApiRunner", argv=[]) as p:
        played = p | rb.Rollout(
            "FrozenLake-v1", policy=f"{store.url}/table.json", episodes=30, seed=0, **options
        )
        rows = played | rb.ToTransitions()
        rows | "Here" >> rb.WriteTransitions(tmp_path / "local")
        rows | "There" >> rb.WriteTransitions(f"{store.url}/first", **options)
    with beam.Pipeline(runner="FnApiRunner", argv=[]) as p:
        read = p | rb.ReadEpisodes(f"{store.url}/first", **options)
        read | rb.ToTransitions() | rb.WriteTransitions(f"{store.url}/second", **options)
        result = read | rb.Evaluate({"same": f"{store.url}/table.json"}, **options)
        result | beam.Map(lambda found: (tmp_path / "result").write_text(str(found["policies"][0]["ess"])))
    assert plain_rows(store, "first") == plain_rows(store, "second") == stored_rows(tmp_path / "local")
    assert float((tmp_path / "result").read_text()) == pytest.approx(30)


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_schedule_outlasts_an_emptied_folder_and_tells_an_outage_from_bad_usage(cli, store, quick_retries):
    job = ["convert", f"{store.url}/logs", f"{store.url}/out", "--json", *store.arguments]
    store.location("logs/1.csv").write_bytes(b"obs,action,reward\n1,0,1\n")
    assert cli(*job).json["steps"] == 1
    store.location("logs/1.csv").delete()
    assert cli(*job).json["steps"] == 0
    for failing in ("HEAD", "PUT"):
        store.proxy.fault = lambda method, _, failing=failing: 503 if method == failing else None
        result = cli(*job)
        assert result.status == 1 and result.err.startswith(f"Error: {store.url}/out: cannot ")


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_absent_credentials_name_the_variables(cli, store, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    # Clients are kept by their options, so no other test may have these.
    options = json.dumps({"endpoint_url": store.options["endpoint_url"], "anon": False})
    assert "Set AWS_ACCESS_KEY_ID" in cli("verify", store.url, "--storage-options", options).err


def test_a_missing_bucket_is_not_an_empty_dataset(cli, cloud_store):
    url = f"{cloud_store.base}-missing/data"
    for command in (["record", "CartPole-v1", url, "--episodes", 10**9], ["inspect", url]):
        result = cli(*command, *cloud_store.arguments)
        assert result.status and result.err.count("\n") == 1
        assert url in result.err and "the bucket does not exist" in result.err
