import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError
from rollbeam.io.sources.contract import CutShort
from tests.support.lerobot_files import (
    CAMERA,
    frames,
    painted_numbers,
    v2_data,
    v2_video,
    v3_video,
    write_v2,
    write_v3,
    write_video,
)
from tests.support.rlds_files import png
from tests.support.sources import read_source

LENGTHS = (7, 1, 30, 13, 5)


def episodes(lengths=LENGTHS):
    return [frames(number, length) for number, length in enumerate(lengths)]


def assert_lined_up(read, numbers=range(5), lengths=LENGTHS):
    assert len(read.episodes) == len(numbers)
    for number, each in zip(numbers, read.episodes, strict=True):
        shown = [100 * number + t for t in range(lengths[number])]
        assert each.actions.tolist() == painted_numbers(each.obs["images.top"]) == shown
        assert painted_numbers(each.new_obs["images.top"][:-1]) == shown[1:]
        assert each.known("new_obs").tolist() == [True] * (len(shown) - 1) + [False]


@pytest.fixture
def small_tasks(monkeypatch):
    """About nine video frames to a task, and two to a batch."""
    monkeypatch.setattr("rollbeam.io.formats.lerobot.reader._TASK_DECODED_BYTES", 170_000)
    monkeypatch.setattr("rollbeam.io.formats.lerobot.reader.BATCH_BYTES", 80_000)


@pytest.mark.parametrize("name", ["g1-policy", "groot-picknplace", "made-cartpole-v3"])
def test_samples_convert_to_their_expected_numbers(cli, samples, tmp_path, name):
    source = samples / "lerobot" / name
    expected = json.loads((source / "expected.json").read_text())
    summary = cli("convert", source, tmp_path, "--no-videos", "--json").json
    for key in ("episodes", "steps", "terminated", "truncated", "reward_sum"):
        assert summary[key] == expected[key]
    read = read_source(source, videos=False)
    rows = read.rows
    assert [each.num_steps for each in read.episodes] == expected["episode_lengths"]
    assert len(rows) - rows["new_obs"].null_count == expected["steps_with_a_following_frame"]
    assert rows["terminateds"].null_count == (expected["episodes"] if expected["terminated"] is None else 0)
    assert rows["task"].null_count == 0
    assert ["absent" in each for each in read.notes.warnings] == [True] * (name == "g1-policy")


def test_a_sample_without_its_videos_names_one(samples):
    with pytest.raises(DataError, match=r"cam_high/episode_000000\.mp4 is missing.*--no-videos"):
        read_source(samples / "lerobot/g1-policy")


def test_cartpole_has_the_rows_of_the_minari_sample(samples):
    read = read_source(samples / "lerobot/made-cartpole-v3")
    assert (read.format, len(read.episodes)) == ("lerobot", 12)
    with h5py.File(next((samples / "minari/cartpole-hdf5-v0").rglob("main_data.hdf5"))) as file:
        for number, ours in enumerate(read.episodes):
            theirs = file[f"episode_{number}"]
            np.testing.assert_array_equal(ours.obs["state"], theirs["observations"][:-1], strict=True)
            np.testing.assert_array_equal(ours.new_obs["state"][:-1], theirs["observations"][1:-1])
            np.testing.assert_array_equal(ours.actions, theirs["actions"][:], strict=True)
            np.testing.assert_array_equal(ours.rewards, theirs["rewards"][:])
            assert ours.terminated[0] == theirs["terminations"][-1]
            assert ours.truncated[0] == theirs["truncations"][-1]
    assert ours.obs["image"].shape[1:] == (16, 16, 3) and set(ours.column("task")) == {"balance the pole"}


def test_v2_videos_line_up(tmp_path, small_tasks):
    read = read_source(write_v2(tmp_path, episodes(), "libx264"))
    assert_lined_up(read)
    assert read.tasks > len(LENGTHS) and not read.notes.warnings


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1", "mpeg4"])
def test_v3_shared_videos_line_up(tmp_path, request, codec):
    tables = episodes()
    source = write_v3(tmp_path, [tables[:2], tables[2:]], codec, per_video=4, row_group_size=11)
    whole = read_source(source)
    assert_lined_up(whole)
    request.getfixturevalue("small_tasks")
    split = read_source(source)
    assert split.rows == whole.rows and split.tasks > whole.tasks


def test_a_source_in_a_bucket_reads_the_same(stores, tmp_path):
    root = stores("s3").location("toy")
    for path in write_v3(tmp_path, [episodes()], "libx264").rglob("*.*"):
        if path.is_file():
            (root / str(path.relative_to(tmp_path))).write_bytes(path.read_bytes())
    assert_lined_up(read_source(root.url, root.options))


def test_a_fragmented_video_that_starts_late_lines_up(tmp_path):
    source = write_v3(tmp_path, [episodes()], "libx264")
    shown = pa.concat_tables(episodes())["action"].to_pylist()
    write_video(v3_video(source, 0), shown, options={"movflags": "frag_keyframe+empty_moov"})
    assert_lined_up(read_source(source))


def test_timestamps_choose_among_more_frames_than_rows(tmp_path):
    source = write_v2(tmp_path, episodes([4]), "libx264")
    write_video(v2_video(source, 0), [0, 99, 1, 99, 2, 99, 3, 99], rate=20)
    assert_lined_up(read_source(source), [0], [4])
    for times in ([0, 0.1, 0.1, 0.2], [0, 0.1, 0.2, 0.9]):
        pq.write_table(frames(0, 4, timestamp=times), v2_data(source, 0))
        with pytest.raises(DataError, match="none of its own for step"):
            read_source(source)


def test_drifting_timestamps_do_not_shift_frames(tmp_path):
    source = write_v2(tmp_path, [frames(0, 9, timestamp=np.linspace(0, 0.9, 9))], "libx264")
    assert_lined_up(read_source(source), [0], [9])


def test_too_few_frames_is_an_error(tmp_path):
    source = write_v2(tmp_path / "v2", episodes(), "libx264")
    write_video(v2_video(source, 2), range(200, 229))
    with pytest.raises(DataError, match=r"episode 2: .*000002\.mp4 has 29 frames, too few for 30 rows"):
        read_source(source)
    assert_lined_up(read_source(source, on_error="skip"), [0, 1, 3, 4])


def test_a_short_clip_does_not_borrow_the_next_episodes_frame(tmp_path):
    source = write_v3(tmp_path, [episodes([7, 1, 29, 13, 5])], "libx264")
    pq.write_table(pa.concat_tables(episodes()), source / "data/chunk-000/file-000.parquet")
    read = read_source(source, on_error="skip")
    assert_lined_up(read, [0, 1, 3, 4])
    assert ["29 frames from 0.800 s to 3.700 s" in each for each in read.notes.skipped] == [True]


def test_a_missing_video_costs_its_episodes_or_is_done_without(tmp_path):
    source = write_v3(tmp_path, [episodes()], "libx264", per_video=2)
    v3_video(source, 1).unlink()
    with pytest.raises(DataError, match=r"episode 2: .*file-001\.mp4 is missing.*--no-videos"):
        read_source(source)
    skipping = read_source(source, on_error="skip")
    assert_lined_up(skipping, [0, 1, 4])
    assert len(skipping.notes.skipped) == 2
    without = read_source(source, videos=False)
    assert without.episodes[0].spec.observation == Tensor("float32", (2,))
    assert len(without.rows) == sum(LENGTHS)


def test_only_videos_and_none_read(tmp_path):
    source = write_v2(
        tmp_path, [frames(0, 3, observation__state=None)], "libx264", {"observation.state": None}
    )
    assert painted_numbers(read_source(source).episodes[0].obs) == [0, 1, 2]
    read = read_source(source, videos=False)
    assert (read.episodes[0].obs, len(read.rows)) == ({}, 3) and "empty dict" in read.notes.warnings[0]


@pytest.mark.parametrize("text", ["#EXTM3U\n#EXTINF:1,\n{}\n", "ffconcat version 1.0\nfile {}\n"])
def test_a_playlist_is_not_followed(tmp_path, text):
    source = write_v2(tmp_path / "in", episodes([3]), "libx264")
    shutil.move(v2_video(source, 0), tmp_path / "outside.mp4")
    v2_video(source, 0).write_text(text.format(tmp_path / "outside.mp4"))
    with pytest.raises(DataError, match="not an MP4 file"):
        read_source(source)


@pytest.mark.parametrize("name", ["*.mp4", "data/*/*.parquet", "meta/episodes/*/*.parquet"])
def test_truncated_files_are_cut_short(tmp_path, name):
    (path,) = write_v3(tmp_path, [episodes()], "libx264").rglob(name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(CutShort, match=path.name):
        read_source(tmp_path)


def test_frames_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("rollbeam.io.formats.lerobot.video.MAX_PIXELS", 1000)
    with pytest.raises(DataError, match="over the limit of 1,000 pixels"):
        read_source(write_v2(tmp_path, episodes([2]), "libx264"))


@pytest.mark.parametrize("key", ["data_path", "video_path"])
@pytest.mark.parametrize(
    "template", ["../{episode_index}", "/{episode_index}", "{episode_index.real}", "{0}"]
)
def test_templates_neither_run_nor_lead_outside(tmp_path, key, template):
    features = {CAMERA: {"dtype": "video", "shape": [2, 2, 3]}}
    with pytest.raises(DataError, match=r"info\.json: the path template"):
        read_source(write_v2(tmp_path, episodes([2]), features=features, **{key: template}))


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ({}, Ending.UNKNOWN),
        ({"done": True}, Ending.UNKNOWN),
        ({"done": True, "truncated": False}, Ending.TERMINATED),
        ({"done": True, "truncated": True}, Ending.TRUNCATED),
        ({"done": False, "truncated": False}, Ending.UNKNOWN),
        ({"terminated": True, "truncated": True}, Ending.BOTH),
    ],
)
def test_endings(tmp_path, flags, ending):
    table = frames(0, 2, **{f"next.{name}": [False, value] for name, value in flags.items()})
    (only,) = read_source(write_v2(tmp_path, [table])).episodes
    assert (only.endings.tolist(), only.num_steps, only.known("rewards").any()) == ([ending], 2, False)


@pytest.mark.parametrize("task_bytes", [1, 10**6])
def test_the_evaluation_scripts_extra_frame_is_the_final_observation(tmp_path, monkeypatch, task_bytes):
    monkeypatch.setattr("rollbeam.io.formats.lerobot.reader._TASK_DECODED_BYTES", task_bytes)
    copied = {"action": [5, 6, 6], "next.reward": [1.0, 2.0, 2.0], "next.done": [False, True, True]}
    read = read_source(
        write_v3(tmp_path, [[frames(0, 3, frame_index=[0, 1, 1], **copied), frames(1, 3, **copied)]])
    )
    padded, lingering = read.episodes
    assert (padded.rewards.tolist(), padded.new_obs.tolist()) == ([1, 2], [[0, 1], [0, 2]])
    assert padded.endings.tolist() == [Ending.UNKNOWN]
    assert lingering.column("next.done").tolist() == [False, True, True]
    assert "final observations" in read.notes.warnings[0] and "before the last" in read.notes.warnings[1]


def test_features_are_read_as_stored(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)
    table = frames(
        1,
        2,
        observation__state=[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]],
        observation__grid=[[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        observation__image=[{"bytes": png(each), "path": "x.png"} for each in pixels],
        action=[[1], [0]],
        next__reward=[None, 2.5],
        frame_index=None,
        t=["a", None],
        events=[[{"say": "hi"}], []],
        force=[None, [1.0, 2.0]],
    )
    features = {
        "observation.grid": {"dtype": "int64", "shape": [2, 2]},
        "observation.image": {"dtype": "image", "shape": [3, 5, 6]},
    }
    read = read_source(write_v2(tmp_path, [table], features=features))
    (only,) = read.episodes
    np.testing.assert_array_equal(only.obs["image"], pixels, strict=True)
    assert only.obs["grid"][1].tolist() == [[5, 6], [7, 8]] and only.obs["state"].shape == (2, 3)
    assert only.actions.tolist() == [1, 0]
    assert read.rows.select(["rewards", "source_t", "events", "force", "task"]).to_pydict() == {
        "rewards": [None, 2.5],
        "source_t": ["a", None],
        "events": ['[{"say":"hi"}]', "[]"],
        "force": [None, [1, 2]],
        "task": ["pull", "pull"],
    }
    assert ["observation.state has shape [3]" in each for each in read.notes.warnings] == [True]


def test_other_names_for_observations_and_actions(tmp_path):
    table = frames(0, 2, observation__state=None, action=None, state=[1.0, 2.0], actions=[3, 4], grip=[5, 6])
    source = write_v2(tmp_path, [table])
    (usual,) = read_source(source).episodes
    assert (usual.obs.tolist(), usual.actions.tolist()) == ([1, 2], [3, 4])
    (mapped,) = read_source(source, mapping={"actions": "actions,gr*"}).episodes
    assert {key: each.tolist() for key, each in mapped.actions.items()} == {"actions": [3, 4], "grip": [5, 6]}
    with pytest.raises(DataError, match="--map obs=nothing matches no feature"):
        read_source(source, mapping={"obs": "nothing"})


GOOD_IMAGE = {"bytes": png(np.zeros((2, 2, 3), np.uint8)), "path": ""}
BAD_ROWS = {
    "row 3: observation.state has a list of 1": {"observation.state": [[1.0, 2.0], [3.0]]},
    "row 3: action lacks a value": {"action": [1, None]},
    "goes backwards at row 3": {"frame_index": [1, 0]},
    "row 3: .*not a JPEG, PNG or TIFF": {"observation.image": [GOOD_IMAGE, {"bytes": b"?", "path": ""}]},
    "row 3: .*path is not followed": {"observation.image": [GOOD_IMAGE, {"bytes": None, "path": "../x.png"}]},
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_episode_is_named_and_costs_only_itself(tmp_path, cause):
    good = {"observation.state": [[1.0, 2.0]] * 2, "observation.image": [GOOD_IMAGE] * 2}
    tables = [frames(0, 2, **good), frames(1, 2, **good | BAD_ROWS[cause]), frames(2, 2, **good)]
    source = write_v3(
        tmp_path, [tables], features={"observation.image": {"dtype": "image", "shape": [2, 2, 3]}}
    )
    with pytest.raises(DataError, match=rf"file-000\.parquet, episode 1.*{cause}"):
        read_source(source)
    read = read_source(source, on_error="skip")
    assert (read.rows["actions"].to_pylist(), len(read.notes.skipped)) == ([0, 1, 200, 201], 1)


def test_an_episode_in_two_places_is_refused(tmp_path):
    with pytest.raises(DataError, match="episode 0: its rows are not together"):
        read_source(write_v3(tmp_path, [[frames(0, 2), frames(1, 2), frames(0, 2)]]))


def test_identical_episodes_are_all_kept_and_ids_follow_the_content(tmp_path):
    source = write_v2(tmp_path / "a", [frames(0, 3)] * 2, "libx264")
    ids = [each.ids[0] for each in read_source(source).episodes]
    assert len(set(ids)) == 2
    shutil.copytree(source, tmp_path / "b")
    assert [each.ids[0] for each in read_source(tmp_path).episodes] == ids
    write_video(v2_video(tmp_path / "b", 1), [7, 8, 9])
    assert len(read_source(tmp_path).episodes) == 3


@pytest.mark.parametrize("version", [2, 3])
def test_a_dataset_that_gained_episodes_converts_only_those(cli, tmp_path, version):
    def convert(count):
        tables = episodes([20, 4, 6][:count])
        if version == 2:
            write_v2(tmp_path / "in", tables, "mpeg4")
        else:  # The one video grows.
            write_v3(tmp_path / "in", [[table] for table in tables], "mpeg4")
        return cli("convert", tmp_path / "in", tmp_path / "out", "--json").json

    assert convert(2)["steps"] == 24
    summary = convert(3)
    assert (summary["steps"], summary["changed_sources"]) == (6, 0)
