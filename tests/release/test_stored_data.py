"""What each format version stored opens whole in this release. Never write a released one's folder again."""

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
from rollbeam.io.dataset.data_file import KNOWN_FEATURES
from tests.release import contents
from tests.release.write import checksums, play
from tests.support.cli import data_files, stored_rows
from tests.support.lerobot_files import painted_numbers
from tests.support.servers import Store
from tests.support.upkeep import everything_in


@pytest.fixture(params=["v1", "v2"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / request.param)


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


def test_the_samples_are_as_released_and_reading_leaves_them_so(stored, cli):
    for name in (path.parent.name for path in stored.glob("*/_commits")):
        assert cli("verify", stored / name, "--json").json["problems"] == []
        assert cli("inspect", stored / name, "--json").json["steps"] == len(stored_rows(stored / name))
    assert checksums(stored) == (stored / "SHA256SUMS").read_text()


@pytest.mark.parametrize("layout", ["full", "compact"])
def test_every_kind_of_space_reads_back_bit_for_bit(stored, layout):
    assert (stored_rows(stored / layout)["new_obs"].null_count > 0) == (layout == "compact")
    episodes = sorted(rb.open_dataset(stored / layout).episodes(), key=lambda episode: episode.ids)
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
def test_a_stored_dataset_takes_new_rows(stored, cli, layout):
    with rb.RecordEpisodes(contents.EverySpace(), stored / layout) as env:
        play(env)
    checked = cli("verify", stored / layout, "--json").json
    assert (checked["episodes"], checked["steps"]) == (6, 2 * sum(contents.LENGTHS))


@pytest.mark.parametrize("stored", ["v2"], indirect=True)
@pytest.mark.parametrize("name", ["stacks", "lz4", "raw"])
def test_stacks_of_frames_read_back_in_each_encoding(stored, name):
    for number, length in enumerate(contents.STACKED_LENGTHS):
        episode = rb.open_dataset(stored / name).episode(str(number))
        assert episode.num_steps == length
        for t in range(length):
            assert_row(episode.obs, t, contents.stacks(number, t))
            assert_row(episode.new_obs, t, contents.stacks(number, t + 1))


@pytest.mark.parametrize("stored", ["v2"], indirect=True)
@pytest.mark.parametrize("name", ["video", "png", "jpeg"])
def test_frames_that_were_kept_in_their_own_bytes_decode(stored, name):
    (episode,) = rb.open_dataset(stored / name).episodes()
    assert episode.media
    assert painted_numbers(episode.obs["images.top"]) == list(range(contents.FILMED))
    assert painted_numbers(episode.new_obs["images.top"][:-1]) == list(range(1, contents.FILMED))


def test_the_samples_use_every_feature_of_the_format():
    commits = [json.loads(path.read_text()) for path in Path(__file__).parent.glob("v*/*/_commits/0*.json")]
    assert {name for commit in commits for name in commit.get("features", ())} == KNOWN_FEATURES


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
def test_a_long_log_joins_episodes_across_commits(stored, caches):
    for pattern in ("_commits/[ci]*", "_index/*") if caches == "deleted" else ():
        for path in (stored / "converted").glob(pattern):
            path.unlink()
    expected = logged_rows(contents.HOURS)
    assert read_rows(stored / "converted") == expected
    assert read_rows(stored / "converted", where="return = 15") == [
        row for row in expected if row["rewards"] == 5
    ]


def test_a_split_by_hash_holds_the_same_episodes(stored):
    held_out = {row["eps_id"] for row in read_rows(stored / "converted", where="hash < 0.3")}
    assert sorted(held_out) == ["e00", "e01", "e04", "e06", "e10", "e17", "e20", "e21"]


def test_converting_goes_on_where_the_stored_log_ends(stored, cli, tmp_path):
    for hour in range(contents.HOURS + 1):
        contents.write_log(tmp_path / "logs", hour)
    assert cli("convert", tmp_path / "logs", stored / "converted", "--json").json["steps"] == 3
    assert read_rows(stored / "converted") == logged_rows(contents.HOURS + 1)


@pytest.mark.parametrize("first", ["nothing", "compact", "write", "restore"])
def test_the_stored_log_knows_where_counted_rows_stopped(stored, cli, tmp_path, first):
    if first == "compact":
        assert rb.compact(stored / "counted", compress={"*": "gzip"})["files"]
    elif first != "nothing":
        rb.write(
            rb.Episodes.from_arrays(obs=np.arange(2), actions=[0], rewards=[0], terminated=True, ids="b"),
            stored / "counted",
        )
        assert first == "write" or rb.restore(stored / "counted", 1, yes=True)["changed"]
    for number in (15, 30):
        (tmp_path / f"{number}.csv").write_text(contents.counted_log(number))
    for number in (30, 15):
        assert cli("convert", tmp_path / f"{number}.csv", stored / "counted").status == 0
    rows = read_rows(stored / "counted", where="eps_id = 'a'")
    assert [(row["t"], row["obs"]) for row in rows] == [(0, 10), (1, 15), (2, 20), (3, 30)]


def test_a_stored_dataset_is_compacted_restored_and_deleted_from(stored, cli, tmp_path):
    data, expected = stored / "converted", logged_rows(contents.HOURS)
    assert rb.compact(data)["files"] == 1 and read_rows(data) == stored_rows(data).to_pylist() == expected
    assert read_rows(data, version=21) == logged_rows(21)
    rb.restore(data, 21, yes=True), rb.delete(data, "eps_id IN ('e03', 'e20')", yes=True)
    rb.clean(data, keep_versions=0)
    contents_left = everything_in(Store("local", "", str(data), {}, {})).values()
    assert not any(b"'e03'" in each or b'"e03"' in each for each in contents_left)
    contents.write_log(tmp_path / "logs", 21)
    assert rb.convert(tmp_path / "logs", data)["steps"] == 2 and rb.verify(data)["ok"]
    assert read_rows(data) == [row for row in expected if row["eps_id"] not in ("e03", "e20")]


@pytest.mark.parametrize("stored", ["v2"], indirect=True)
def test_a_dataset_with_a_past_keeps_its_versions_and_its_deletions(stored, tmp_path):
    data, expected = stored / "maintained", logged_rows(contents.HOURS)
    assert [each["command"] for each in rb.history(data)["versions"]] == ["compact", "delete"]
    assert read_rows(data, version=contents.HOURS + 1) == expected
    contents.write_log(tmp_path / "logs", contents.HOURS)
    assert rb.convert(tmp_path / "logs", data)["steps"] == 2
    assert read_rows(data) == [row for row in logged_rows(contents.HOURS + 1) if row["eps_id"] != "e21"]


@pytest.mark.parametrize("stored", ["v2"], indirect=True)
def test_replaced_rows_stay_in_their_version(stored):
    data = stored / "replaced"
    assert [[row["obs"] for row in read_rows(data, version=each)] for each in (1, 2)] == [
        [10, 20, 30],
        [10, 25],
    ]


@pytest.mark.parametrize("stored", ["v2"], indirect=True)
def test_the_stored_index_finds_an_episode_without_the_other_files(stored):
    files = data_files(stored / "converted")
    for path in files[:3] + files[5:]:
        path.write_bytes(b"")
    assert rb.open_dataset(stored / "converted").episode("e03").obs.tolist() == [3, 3.25, 3.5]


def test_a_stored_recording_replays_and_is_not_recorded_again(stored, cli):
    env, *amount = contents.RECORDING
    again = cli("record", env, stored / "recorded", *amount, "--json").json
    assert (again["steps"], again["already_done"]) == (0, True)
    cart = gym.make(env).unwrapped
    episodes = list(rb.open_dataset(stored / "recorded").episodes())
    assert len(episodes) == 3
    for episode in episodes:
        for obs, action, new_obs in zip(episode.obs, episode.actions, episode.new_obs, strict=True):
            cart.reset()
            cart.state = obs.astype(float)
            np.testing.assert_allclose(cart.step(action)[0], new_obs, atol=1e-5)


def test_rows_left_in_a_spool_are_published(stored, tmp_path):
    dataset = tmp_path.resolve() / "dataset"
    key = hashlib.sha256(bytes(dataset)).hexdigest()[:16]
    shutil.copytree(stored / "spool", tmp_path / "spool" / f"{key}-earlier")
    rb.RecordEpisodes(contents.EverySpace(), dataset, spool=tmp_path / "spool").close()
    (episode,) = rb.open_dataset(dataset).episodes()
    assert_steps(episode, 0, 2)


def test_a_stored_event_is_assembled(stored, tmp_path):
    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        events = pipeline | beam.Create([(stored / "event.msgpack").read_bytes()])
        episodes = events | rb.AssembleEpisodes(dead_letters=tmp_path / "dead")
        episodes | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "dataset")
    (episode,) = rb.open_dataset(tmp_path / "dataset").episodes()
    assert_steps(episode, 0, 1)


def test_a_newer_commit_is_refused(stored):
    path = max((stored / "full" / "_commits").glob("0*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(rb.RollbeamError, match=rf"{path.name}: has format version 3, .* Upgrade Rollbeam"):
        rb.open_dataset(stored / "full")


def test_a_newer_file_on_its_own_is_refused(stored, cli, tmp_path):
    rows = pq.read_table(data_files(stored / "recorded")[0])
    footer = json.loads(rows.schema.metadata[b"rollbeam"]) | {"format_version": 3}
    pq.write_table(rows.replace_schema_metadata({"rollbeam": json.dumps(footer)}), tmp_path / "newer.parquet")
    refused = cli("convert", tmp_path / "newer.parquet", tmp_path / "dataset")
    assert refused.status == 1 and "has format version 3" in refused.err and "Upgrade Rollbeam" in refused.err
