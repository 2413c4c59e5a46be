"""Data that format version 1 stored opens whole in this release. Never write `v1/` again to pass these."""

import hashlib
import json
import shutil
from pathlib import Path

import apache_beam as beam
import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes.gym_spaces import to_gymnasium
from tests.release import contents
from tests.release.write import checksums, play
from tests.support.cli import data_files, stored_rows

V1 = Path(__file__).parent / "v1"
DATASETS = ("full", "compact", "converted", "counted", "recorded")


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1")


def assert_row(found, row, expected):
    """Row `row` of a nest has the expected dtype, shape and bytes."""
    if isinstance(expected, dict | tuple):
        assert type(found) is type(expected) and len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_row(found[key], row, expected[key])
    elif isinstance(expected, str):
        assert found[row] == expected
    else:
        ours, theirs = np.asarray(found[row]), np.asarray(expected)
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


def assert_steps(episode, number, length):
    assert episode.t.tolist() == list(range(length))
    for t in range(length):
        assert_row(episode.obs, t, contents.observation(number, t))
        assert_row(episode.new_obs, t, contents.observation(number, t + 1))
        assert_row(episode.actions, t, contents.action(number, t))


def test_the_samples_are_as_released_and_reading_leaves_them_so(v1, cli):
    for name in DATASETS:
        assert cli("verify", v1 / name, "--json").json["problems"] == []
        assert cli("inspect", v1 / name, "--json").json["steps"] == len(stored_rows(v1 / name))
    assert checksums(v1) == (V1 / "SHA256SUMS").read_text()


@pytest.mark.parametrize("layout", ["full", "compact"])
def test_every_kind_of_space_reads_back_bit_for_bit(layout):
    assert (stored_rows(V1 / layout)["new_obs"].null_count > 0) == (layout == "compact")
    episodes = sorted(rb.open_dataset(V1 / layout).episodes(), key=lambda episode: episode.ids)
    ends = [(episode.terminated[0], episode.truncated[0], episode.whole[0]) for episode in episodes]
    assert ends == [(True, False, True), (False, True, True), (False, False, False)]
    for number, (episode, length) in enumerate(zip(episodes, contents.LENGTHS, strict=True)):
        assert to_gymnasium(episode.spec.observation) == contents.OBSERVATIONS
        assert to_gymnasium(episode.spec.action) == contents.ACTIONS
        assert_steps(episode, number, length)
        for t in range(length):
            expected = {"rewards": number + t / 2, "site": "north", **contents.outputs(number, t)}
            assert_row({name: episode.column(name) for name in expected}, t, expected)
            np.testing.assert_equal(rb.decode_info(episode.column("infos")[t]), contents.info(number, t))


@pytest.mark.parametrize("layout", ["full", "compact"])
def test_a_stored_dataset_takes_new_rows(v1, cli, layout):
    with rb.RecordEpisodes(contents.EverySpace(), v1 / layout) as env:
        play(env)
    checked = cli("verify", v1 / layout, "--json").json
    assert (checked["episodes"], checked["steps"]) == (6, 2 * sum(contents.LENGTHS))


def logged_rows(hours):
    steps = [step for hour in range(hours) for step in contents.logged_steps(hour)]
    for step in steps:
        flag = None if step.pop("done") else False  # The log does not say why an episode ended.
        step.update({"vf_preds": None} | step, terminateds=flag, truncateds=flag)
    return steps


def read_rows(path, **options):
    rows = rb.open_dataset(path, **options).to_arrow().read_all()
    return rows.sort_by([("eps_id", "ascending"), ("t", "ascending")]).to_pylist()


@pytest.mark.parametrize("caches", ["kept", "deleted"])
def test_a_long_log_joins_episodes_across_commits(v1, caches):
    for name in ("checkpoint.json.gz", "ids.cache") if caches == "deleted" else ():
        (v1 / "converted" / "_commits" / name).unlink()
    expected = logged_rows(contents.HOURS)
    assert read_rows(v1 / "converted") == expected
    assert read_rows(v1 / "converted", where="return = 15") == [
        row for row in expected if row["rewards"] == 5
    ]


def test_a_split_by_hash_holds_the_same_episodes():
    held_out = {row["eps_id"] for row in read_rows(V1 / "converted", where="hash < 0.3")}
    assert sorted(held_out) == ["e00", "e01", "e04", "e06", "e10", "e17", "e20", "e21"]


def test_converting_goes_on_where_the_stored_log_ends(v1, cli, tmp_path):
    for hour in range(contents.HOURS + 1):
        contents.write_log(tmp_path / "logs", hour)
    assert cli("convert", tmp_path / "logs", v1 / "converted", "--json").json["steps"] == 3
    assert read_rows(v1 / "converted") == logged_rows(contents.HOURS + 1)


def test_the_stored_log_knows_where_counted_rows_stopped(v1, cli, tmp_path):
    for number in (15, 30):
        (tmp_path / f"{number}.csv").write_text(contents.counted_log(number))
    late = cli("convert", tmp_path / "15.csv", v1 / "counted")
    assert late.status == 1 and "is converted up to 20" in late.err
    assert cli("convert", tmp_path / "30.csv", v1 / "counted").status == 0
    assert [(row["t"], row["obs"]) for row in read_rows(v1 / "counted")] == [(0, 10), (1, 20), (2, 30)]


def test_a_stored_recording_replays_and_is_not_recorded_again(v1, cli):
    env, *amount = contents.RECORDING
    again = cli("record", env, v1 / "recorded", *amount, "--json").json
    assert (again["steps"], again["already_done"]) == (0, True)
    cart = gym.make(env).unwrapped
    episodes = list(rb.open_dataset(v1 / "recorded").episodes())
    assert len(episodes) == 3
    for episode in episodes:
        for obs, action, new_obs in zip(episode.obs, episode.actions, episode.new_obs, strict=True):
            cart.reset()
            cart.state = obs.astype(float)
            np.testing.assert_allclose(cart.step(action)[0], new_obs, atol=1e-5)


def test_rows_left_in_a_spool_are_published(tmp_path):
    dataset = tmp_path.resolve() / "dataset"
    key = hashlib.sha256(bytes(dataset)).hexdigest()[:16]
    shutil.copytree(V1 / "spool", tmp_path / "spool" / f"{key}-earlier")
    rb.RecordEpisodes(contents.EverySpace(), dataset, spool=tmp_path / "spool").close()
    (episode,) = rb.open_dataset(dataset).episodes()
    assert_steps(episode, 0, 2)


def test_a_stored_event_is_assembled(tmp_path):
    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        events = pipeline | beam.Create([(V1 / "event.msgpack").read_bytes()])
        episodes = events | rb.AssembleEpisodes(dead_letters=tmp_path / "dead")
        episodes | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "dataset")
    (episode,) = rb.open_dataset(tmp_path / "dataset").episodes()
    assert_steps(episode, 0, 1)


def test_a_newer_commit_is_refused(v1):
    path = max((v1 / "full" / "_commits").glob("0*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(rb.RollbeamError, match=rf"{path.name}: has format version 2, .* Upgrade Rollbeam"):
        rb.open_dataset(v1 / "full")


def test_a_newer_file_on_its_own_is_refused(cli, tmp_path):
    rows = pq.read_table(data_files(V1 / "recorded")[0])
    footer = json.loads(rows.schema.metadata[b"rollbeam"]) | {"format_version": 2}
    pq.write_table(rows.replace_schema_metadata({"rollbeam": json.dumps(footer)}), tmp_path / "newer.parquet")
    refused = cli("convert", tmp_path / "newer.parquet", tmp_path / "dataset")
    assert refused.status == 1 and "has format version 2" in refused.err and "Upgrade Rollbeam" in refused.err
