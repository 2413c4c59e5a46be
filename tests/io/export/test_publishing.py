"""The commands and the transform: refusals, stores, failures, retries and races."""

import contextlib
import json
import os
import sys

import apache_beam as beam
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import StorageError, UsageError
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.export.publish import ExportTarget
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.storage.location import Location
from tests.io.export import cases
from tests.support.cli import stored_rows
from tests.support.datasets import episodes, location, write

COUNTDOWN = ["tests.support.envs:countdown", "--episodes", 12, "--seed", 0, "--json"]


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("source")
    write(path, [episodes([3, 2])])
    return path


@pytest.fixture
def no_play(monkeypatch):
    monkeypatch.setattr(
        "rollbeam.acting.rollout.RolloutWorker.play", lambda *_: pytest.fail("it began to play")
    )


@pytest.mark.parametrize(
    ("to", "runner"), [*((to, "direct") for to in cases.FORMATS), ("minari", "BundleBasedDirectRunner")]
)
def test_record_exports_the_rows_that_it_would_record(cli, tmp_path, to, runner):
    recorded = cli("record", *COUNTDOWN, tmp_path / "dataset").json
    summary = cli("record", *COUNTDOWN, tmp_path / "out-v0", "--to", to, "--", "--runner", runner).json
    expected = stored_rows(tmp_path / "dataset")["rewards"].to_pylist()
    assert sorted(cases.rewards_in(tmp_path / "out-v0", to)) == sorted(expected)
    for key in ("episodes", "steps", "terminated", "truncated", "reward_sum", "seed"):
        assert summary[key] == recorded[key]
    assert sorted(os.listdir(tmp_path / "out-v0")) == ["_export.json", "data"]
    assert json.loads((tmp_path / "out-v0" / "_export.json").read_text()).items() > summary.items()


def test_the_text_gives_rllibs_settings(cli, tmp_path):
    result = cli("record", "Pendulum-v1", tmp_path / "rows", "--episodes", 1, "--to", "rllib-rows")
    assert f"config.offline_data(input_=['{tmp_path}/rows'], input_compress_columns=[])" in result.out
    assert "config.environment(normalize_actions=True)" in result.out


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("out", ["--to", "csv"], "no export format 'csv'"),
        ("out", ["--to", "jsonl", "--layout", "compact"], "--layout applies to transitions"),
        ("out", ["--to", "rllib-rows", "--compress", "obs=lz4"], "--compress applies to transitions"),
        ("out", ["--to", "minari", "--max-rows-per-file", 5], "one file"),
        ("out", ["--to", "minari", "--max-file-size", "1MB"], "one file"),
        ("out.jsonl", ["--to", "jsonl", "--max-rows-per-file", 5], "Name a folder"),
        ("out", ["--pack", "obs"], "--pack applies to rllib-rows"),
        ("out", ["--to", "rllib-rows", "--pack", "rewards"], "never unpacks"),
        ("out", ["--to", "d4rl"], "one array of numbers"),
        ("taken", ["--to", "minari"], "already exists"),
        ("taken/file.jsonl", ["--to", "jsonl"], "already exists"),
        ("taken/file.jsonl", ["--to", "minari"], "already exists"),
        ("taken/file.jsonl/below", ["--to", "minari"], "below: cannot write there"),
    ],
)
def test_refusals_come_before_any_work(cli, tmp_path, no_play, name, options, words):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "file.jsonl").write_text("mine")
    result = cli("record", "tests.support.envs:nested", tmp_path / name, "--episodes", 1, *options)
    assert result.status == 2 and words in result.err
    assert tree(tmp_path) == ["taken", "taken/file.jsonl"]
    assert (tmp_path / "taken" / "file.jsonl").read_text() == "mine"


def test_a_missing_extra_is_named_first(cli, tmp_path, no_play, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    result = cli("record", *COUNTDOWN, tmp_path / "out", "--to", "d4rl")
    assert result.status == 2 and "'formats' extra" in result.err


def test_convert_stops_at_the_first_batch_that_cannot_be_held(cli, tmp_path, monkeypatch):
    write(tmp_path / "source", [episodes([2], ending=Ending.UNKNOWN)])
    monkeypatch.setattr(
        "rollbeam.io.dataset.writer.StagingWriter.write", lambda *_: pytest.fail("it went on")
    )
    result = cli("convert", tmp_path / "source" / "data", tmp_path / "out", "--to", "minari")
    assert result.status == 1 and "--done-means" in result.err and not (tmp_path / "out").exists()


def test_a_dataset_is_exported_without_a_copy(export, dataset, monkeypatch):
    monkeypatch.setattr(
        "rollbeam.io.dataset.writer.StagingWriter.write", lambda *_: pytest.fail("it was copied")
    )
    assert export(dataset, "jsonl")[0].json["steps"] == 5


def test_the_list_of_skipped_files_is_published(export, dataset):
    (dataset / "data" / "z.parquet").write_bytes(b"PAR1 not really PAR1")
    result, path = export(dataset / "data", "jsonl", "--on-error", "skip")
    (listed,) = (path / "_skipped").iterdir()
    assert "z.parquet" in listed.read_text() and str(listed) in result.err
    assert (result.json["skipped"], result.json["steps"], result.json["files"]) == (1, 5, 1)


@pytest.mark.parametrize(
    ("to", "name", "files"),
    [
        (
            "minari",
            "out-v0",
            ["out-v0/_export.json", "out-v0/data/main_data.hdf5", "out-v0/data/metadata.json"],
        ),
        ("jsonl", "out.jsonl", ["out.jsonl"]),
    ],
)
def test_every_store(cli, store, dataset, tmp_path, to, name, files):
    arguments = ["convert", dataset / "data", f"{store.url}/exports/{name}", "--to", to, *store.arguments]
    assert cli(*arguments).status == 0
    assert cli(*arguments).status == 2
    folder = store.location("exports")
    assert [entry.location.url.removeprefix(f"{folder}/") for entry in folder.files()] == files
    for file in files:
        (tmp_path / "copy" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / file).write_bytes(store.filesystem().cat_file(f"{folder}/{file}"))
    assert cases.rewards_in(tmp_path / "copy" / name, to) == [0, 1, 2, 0, 1]


def failing_once(monkeypatch, method, at, *, after=False):
    """Call number `at` of a Location's method fails, before or after it has had its effect."""
    real, calls = getattr(Location, method), []

    def call(self, *arguments):
        calls.append(self)
        if len(calls) != at:
            return real(self, *arguments)
        if after:
            with contextlib.suppress(FileNotFoundError):  # A local folder's files have all moved at once.
                real(self, *arguments)
        raise StorageError(f"{self}: the disk went away.")

    monkeypatch.setattr(Location, method, call)
    return calls


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(("method", "at"), [("upload", 2), ("write_bytes", 1), ("create", 3), ("move_to", 1)])
def test_a_failed_run_shows_all_or_nothing_and_can_be_repeated(
    cli, dataset, tmp_path, monkeypatch, method, at, after
):
    arguments = ["convert", dataset, tmp_path, "--to", "rllib-rows", "--max-rows-per-file", 2, "--json"]
    failing_once(monkeypatch, method, at, after=after)
    assert cli(*arguments).status == 1
    assert len(list(tmp_path.glob("data/*"))) in (0, 3) and not (tmp_path / "_export.json").exists()
    assert cli(*arguments).json["steps"] == 5
    assert cases.rewards_in(tmp_path, "rllib-rows") == [0, 1, 2, 0, 1]
    assert sorted(os.listdir(tmp_path)) == ["_export.json", "data"]


def test_an_interrupted_export_is_not_passed_off_as_another(cli, dataset, tmp_path, monkeypatch):
    failing_once(monkeypatch, "move_to", 1)
    assert cli("convert", dataset, tmp_path, "--to", "jsonl").status == 1
    result = cli("convert", dataset, tmp_path, "--to", "minari")
    assert result.status == 2 and "another run" in result.err
    assert cases.rewards_in(tmp_path, "jsonl") == [0, 1, 2, 0, 1]


def test_a_recording_outlives_a_failed_export(cli, tmp_path, monkeypatch):
    arguments = ["record", *COUNTDOWN, tmp_path / "out", "--to", "rllib-rows"]
    result = cli(*arguments, "--pack", "misspelt")
    assert result.status == 2 and "is kept as a dataset" in result.err
    monkeypatch.setattr(
        "rollbeam.acting.rollout.RolloutWorker.play", lambda *_: pytest.fail("it played again")
    )
    assert cli(*arguments).json["episodes"] == 12
    assert sorted(os.listdir(tmp_path / "out")) == ["_export.json", "data"]


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
@pytest.mark.parametrize("winner_is", ["claiming", "published", "gone"])
def test_one_of_two_runs_wins_and_publishing_can_be_retried(tmp_path, monkeypatch, name, winner_is):
    options = ExportOptions("jsonl", location(tmp_path / "exports" / name), WriteOptions())
    snapshot = ExportTarget(options)

    def built(length):
        write(source := location(tmp_path / f"source-{length}"), [episodes([length])])
        return cases.build(source, options)

    winner, loser = built(2), built(3)
    if winner_is == "claiming":
        failing_once(monkeypatch, "create", 1, after=True)
        with pytest.raises(StorageError):
            snapshot.publish(winner)
    else:
        snapshot.publish(winner)
    if winner_is == "gone":
        snapshot.clear()
    with pytest.raises(UsageError, match="another run"):
        snapshot.publish(loser)
    snapshot.clear()
    snapshot.publish(winner)
    assert cases.rewards_in(tmp_path / "exports" / name, "jsonl") == [0, 1]
    assert os.listdir(tmp_path / "exports") == [name]


def _keep(summary, path):
    with open(path, "a") as file:
        file.write(json.dumps(summary))


def run_transform(runner, batches, folder, **arguments):
    with beam.Pipeline(runner=runner) as pipeline:
        written = pipeline | beam.Create(batches) | rb.WriteEpisodes(folder / "out-v0", **arguments)
        written | beam.Map(_keep, str(folder / "summary.json"))
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize("runner", ["FnApiRunner", "BundleBasedDirectRunner"])
def test_the_transform_joins_pieces_and_never_writes_twice(tmp_path, runner):
    batch = episodes([5, 4, 3])
    pieces = [batch.slice_rows(7, 11), batch.slice_rows(0, 3), batch.slice_rows(3, 7)]
    summary = run_transform(runner, pieces, tmp_path, format="minari", tags={"run": "a"})
    assert (summary["episodes"], summary["steps"], summary["left_out"]) == (2, 9, 1)
    found = cases.read_minari(tmp_path / "out-v0")
    assert sorted(each["rewards"].tolist() for each in found) == [[0, 1, 2, 3], [0, 1, 2, 3, 4]]
    assert set(found[0]["infos"]["run"]) == {"a"}
    before = tree(tmp_path)
    with pytest.raises(Exception, match="already exists"):
        run_transform(runner, pieces, tmp_path, format="minari")
    assert tree(tmp_path) == before and "out-v0/_staging" not in before


@pytest.mark.parametrize(("method", "at"), [("upload", 3), ("move_to", 2), ("delete", 3)])
def test_the_transform_survives_the_runners_retries(tmp_path, monkeypatch, method, at):
    calls = failing_once(monkeypatch, method, at, after=True)
    summary = run_transform(
        "BundleBasedDirectRunner", [episodes([3, 2])], tmp_path, format="jsonl", max_rows_per_file=2
    )
    assert len(calls) >= at and summary["steps"] == 5
    assert cases.rewards_in(tmp_path / "out-v0", "jsonl") == [0, 1, 2, 0, 1]
    assert sorted(os.listdir(tmp_path / "out-v0")) == ["_export.json", "data"]


def test_convert_exports_with_several_workers(export, dataset):
    result, path = export(dataset / "data", "d4rl", "--workers", 2)
    assert result.json["steps"] == 5 and cases.rewards_in(path, "d4rl") == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("source", [".", "data"])
def test_convert_exports_as_one_graph(export, dataset, source):
    result, path = export(dataset / source, "jsonl", "--", "--runner", "BundleBasedDirectRunner")
    assert result.json["steps"] == 5 and cases.rewards_in(path, "jsonl") == [0, 1, 2, 0, 1]
    assert sorted(os.listdir(path)) == ["_export.json", "data"]
