"""The commands and transforms on a real Dask cluster, against the same jobs run locally."""

import io
import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.evaluation.cases import close_to
from tests.pipelines.executors import jobs
from tests.pipelines.executors.cluster import PUBLISHED, STAGED, Cluster
from tests.support.cli import data_files, stored_rows

RECORD = ["--episodes", jobs.LAKE["episodes"], "--seed", jobs.LAKE["seed"]]
WHERE = ["--where", "length > 4 AND hash < 0.9"]
COUNTS = ("episodes", "steps", "terminated", "truncated", "reward_sum", "already_done", "warnings")
SOURCE_FILES = 6


class Lake:
    """A local recording, and its rows cut into source files in mid-episode, both here and in the bucket."""

    def __init__(self, cli, store, folder):
        self.url, self.files, self.folder = store.url, store.filesystem(), folder
        self.recorded = cli("record", jobs.LAKE["env"], folder / "recorded", *RECORD, "--json").json
        rows = pa.concat_tables(map(pq.read_table, data_files(folder / "recorded")))
        late = [index for index, t in enumerate(rows["t"].to_pylist()) if t == 3]
        cuts = [0, *(late[len(late) * n // SOURCE_FILES] for n in range(1, SOURCE_FILES)), len(rows)]
        (folder / "logs").mkdir()
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            pq.write_table(rows[start:stop], folder / "logs" / f"{number + 1}.parquet")
        self.files.put(str(folder / "logs"), f"{self.url}/logs", recursive=True)
        (folder / "policy.json").write_text(json.dumps({"probs": [[0.2, 0.3, 0.3, 0.2]] * 16}))
        self.files.put(str(folder / "policy.json"), f"{self.url}/policy.json")
        cli("record", jobs.LAKE["env"], folder / "late", "--episodes", 20, "--seed", 1)

    def add_late_file(self):
        """It sorts first, so a plan that saw it would number every other file differently."""
        self.files.put(str(data_files(self.folder / "late")[0]), f"{self.url}/logs/0.parquet")

    def remove_late_file(self):
        self.files.rm_file(f"{self.url}/logs/0.parquet")

    def rows(self, name):
        """As pyarrow alone reads them."""
        contents = self.files.cat(self.files.find(f"{self.url}/{name}/data")).values()
        rows = pa.concat_tables(pq.read_table(io.BytesIO(content)) for content in contents)
        return rows.replace_schema_metadata(None).sort_by([("eps_id", "ascending"), ("t", "ascending")])

    def lines(self, name):
        return sorted(self.files.cat_file(f"{self.url}/{name}").splitlines())


@pytest.fixture
def store(stores):
    return stores("s3")


@pytest.fixture
def lake(cli, store, tmp_path):
    return Lake(cli, store, tmp_path)


@pytest.fixture
def cluster(store, tmp_path):
    with Cluster(store, tmp_path) as running:
        yield running
    assert running.outside_addresses == []


def counts(summary):
    return {key: summary[key] for key in COUNTS}


def estimates(result):
    found = result["policies"][0]["estimates"]
    return {(name, key): found[name][key] for name in found for key in ("value", "low", "high")}


def test_the_commands_match_local_runs_though_workers_are_killed(cli, lake, cluster, tmp_path):
    def on_dask(*arguments, **expected):
        cluster.expect(**expected)
        result = cluster.rollbeam(*arguments).json
        assert len(cluster.sharers) >= 2 and not cluster.kills_left
        return result

    # One worker dies with a partition half staged, and another once the commit has landed.
    kills = [(STAGED, 3), (PUBLISHED, 2)]
    record = ["record", jobs.LAKE["env"], f"{lake.url}/recorded", *RECORD, "--max-rows-per-file", 400]
    assert counts(on_dask(*record, shared=STAGED, kills=kills)) == counts(lake.recorded)
    assert lake.rows("recorded") == stored_rows(tmp_path / "recorded")

    local = cli("convert", tmp_path / "logs", tmp_path / "converted", *WHERE, "--json").json
    assert 0 < local["episodes"] < lake.recorded["episodes"]
    convert = ["convert", f"{lake.url}/logs", f"{lake.url}/converted", *WHERE, "--max-rows-per-file", 300]
    assert counts(on_dask(*convert, shared=STAGED, kills=kills, on_kill=lake.add_late_file)) == counts(local)
    assert lake.rows("converted") == stored_rows(tmp_path / "converted")
    lake.remove_late_file()
    cluster.expect(kills=[(STAGED, 1)])
    assert cluster.rollbeam("compact", f"{lake.url}/converted").json["files"] == 1 and not cluster.kills_left
    assert lake.rows("converted") == stored_rows(tmp_path / "converted")

    job = ["--gamma", 0.9]
    here = ["evaluate", tmp_path / "logs", "--policy", tmp_path / "policy.json", *job, "--json"]
    there = ["evaluate", f"{lake.url}/logs", "--policy", f"{lake.url}/policy.json", *job]
    there += ["--output", f"{lake.url}/result.json"]
    # Only a worker that tallies loads the policy, so each read after that is for a tally.
    policy = r".*/policy.json"
    reading = r"GET .*/logs/\d.parquet"
    late = {"on_kill": lake.add_late_file}
    result = on_dask(*there, after=policy, shared=policy, kills=[(reading, 4)], **late)
    assert estimates(result) == pytest.approx(estimates(cli(*here).json), rel=1e-9)
    lake.remove_late_file()

    fitted = [*WHERE, "--estimators", "all"]
    local = cli(*here, *fitted).json
    result = on_dask(*there, *fitted, shared=reading, kills=[(policy, 1), (policy, 2)], **late)
    assert len(estimates(local)) == 9 * 3
    assert estimates(result) == close_to(estimates(local))
    assert (result["steps"], result["data"]["fingerprint"]) == (local["steps"], local["data"]["fingerprint"])
    assert json.loads(lake.files.cat_file(f"{lake.url}/result.json")) == result


@pytest.mark.faults
@pytest.mark.parametrize("job", ["record", "convert", "export", "pipeline"])
def test_a_kill_at_any_request_changes_nothing(cli, lake, cluster, tmp_path, job):
    cli("convert", tmp_path / "logs", tmp_path / "convert", *WHERE)
    cli("convert", tmp_path / "logs", tmp_path / "export.jsonl", "--to", "jsonl")

    def run(name):
        target = f"{lake.url}/{name}"
        if job == "export":
            summary = cluster.rollbeam("convert", f"{lake.url}/logs", f"{target}.jsonl", "--to", "jsonl").json
            lines = sorted((tmp_path / "export.jsonl").read_bytes().splitlines())
            assert lake.lines(f"{name}.jsonl") == lines
            assert not lake.files.find(f"{lake.url}/.{name}.jsonl.staging")
            return summary["steps"], summary["episodes"]
        if job == "pipeline":
            (summary,) = cluster.call(jobs.run, cluster.options, jobs.record, target)
        elif job == "record":
            summary = cluster.rollbeam("record", jobs.LAKE["env"], target, *RECORD).json
        else:
            summary = cluster.rollbeam("convert", f"{lake.url}/logs", target, *WHERE).json
        assert lake.rows(name) == stored_rows(tmp_path / ("convert" if job == "convert" else "recorded"))
        return summary["steps"], summary["episodes"], summary["files"]

    undisturbed = run("undisturbed")
    cluster.expect()  # A worker's first job makes extra requests, so the second is the one to count.
    assert run("counted") == undisturbed
    requests = cluster.requests
    for count in [*random.Random(0).sample(range(1, requests - 1), 4), requests - 1]:
        cluster.expect(kills=[(".", count)], on_kill=lake.add_late_file)
        assert run(f"killed{count}") == undisturbed
        assert not cluster.kills_left
        lake.remove_late_file()


@pytest.mark.faults
def test_an_exports_shards_are_shared_out_and_outlive_a_worker(cli, lake, cluster, tmp_path):
    shard, rows = r"PUT .*\.tfrecord-", lake.recorded["steps"] // 6
    cluster.expect(shared=shard, kills=[(shard, 3)])
    cluster.rollbeam(
        "convert", f"{lake.url}/logs", f"{lake.url}/command", "--to", "rlds", "--max-rows-per-file", rows
    )
    assert len(cluster.sharers) >= 2 and not cluster.kills_left
    cluster.expect(shared=shard)
    cluster.call(
        jobs.run, cluster.options, jobs.export, f"{lake.url}/logs", f"{lake.url}/transform", "rlds", rows
    )
    assert len(cluster.sharers) == 2
    for name in ("command", "transform"):
        lake.files.get(f"{lake.url}/{name}", str(tmp_path / name), recursive=True)
        cli("convert", tmp_path / name, tmp_path / f"{name}-back")
        assert stored_rows(tmp_path / f"{name}-back") == stored_rows(tmp_path / "recorded")


@pytest.mark.faults
def test_the_transforms_in_a_linear_pipeline(cli, lake, cluster, tmp_path):
    def run(*job):
        (result,) = cluster.call(jobs.run, cluster.options, *job)
        return result

    cluster.expect(shared=STAGED, kills=[(PUBLISHED, 1)])
    assert run(jobs.record, f"{lake.url}/own")["steps"] == lake.recorded["steps"]
    assert len(cluster.sharers) >= 2 and not cluster.kills_left
    assert lake.rows("own") == stored_rows(tmp_path / "recorded")

    cli("convert", tmp_path / "logs", tmp_path / "export.jsonl", "--to", "jsonl")
    cluster.expect(shared=STAGED)
    run(jobs.export, f"{lake.url}/logs", f"{lake.url}/export.jsonl")
    assert len(cluster.sharers) == 2
    assert lake.lines("export.jsonl") == sorted((tmp_path / "export.jsonl").read_bytes().splitlines())

    local = cli("evaluate", tmp_path / "logs", "--policy", tmp_path / "policy.json", "--gamma", 0.9, "--json")
    result = run(jobs.evaluate, f"{lake.url}/logs", f"{lake.url}/policy.json")
    assert estimates(result) == pytest.approx(estimates(local.json))


@pytest.mark.faults
def test_beam_still_gets_the_graphs_wrong_that_we_refuse(cluster):
    def run(build):
        return cluster.call(jobs.run, cluster.options, build)

    assert run(jobs.branches) == ["1"]  # The other branch should have raised.
    assert run(jobs.tags) == ["1"]  # Nothing was tagged.
    assert run(jobs.windows) == [("key", 2)]  # Each window has one.
    assert run(jobs.shared_side_input) == [[1, 1]]  # There is one element.
