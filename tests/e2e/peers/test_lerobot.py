"""LeRobot's own loader, trainer and editing tools on our exports, and our reader on what LeRobot writes."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import concat
from rollbeam.errors import DataError
from rollbeam.io.formats.lerobot.depth import DepthScale
from tests.io.formats.test_lerobot_export import (
    assert_described_alike,
    assert_same_episodes,
    frames_of,
    language_dataset,
    simple,
)
from tests.support.lerobot_exports import awkward_episodes, info_of, table_in
from tests.support.lerobot_files import painted, painted_numbers
from tests.support.sources import read_source

pytestmark = pytest.mark.peers

LENGTHS = [6, 1, 9, 4, 5]


@pytest.fixture
def lerobot(lerobot_peer, tmp_path):
    def run(*jobs):
        lerobot_peer("lerobot_use.py", tmp_path / "found.pickle", json.dumps(jobs, default=str))
        return pickle.loads((tmp_path / "found.pickle").read_bytes())

    return run


def stacked(frames, key):
    return np.stack([frame[key] for frame in frames])


def pixels(frames, key):
    """As they were before LeRobot scaled them and put the channels first."""
    return np.rint(np.moveaxis(stacked(frames, key), 1, -1) * 255).astype(np.uint8)


def robot_episodes(seed=0):
    rng, rows = np.random.default_rng(seed), sum(LENGTHS)
    return simple(
        LENGTHS,
        ids=[f"{seed}-{number}" for number in range(5)],
        obs={
            "state": rng.normal(3, 2, (rows + 5, 4)).astype(np.float32),
            "top": np.stack([painted(number) for number in range(rows + 5)]),
            "wrist": rng.integers(0, 256, (rows + 5, 33, 33, 3), np.uint8),
        },
        actions=rng.normal(size=(rows, 2)).astype(np.float32),
        rewards=rng.integers(0, 9, rows) / 4,
        terminated=[True, False, True, False, True],
        truncated=[False, True, False, True, True],
        outputs={
            "task": np.repeat(["push", "pull", "push", "lift", "pull"], LENGTHS),
            "action_logp": -np.ones(rows),
        },
    )


@pytest.mark.parametrize("codec", [None, "h264", "av1"])
def test_lerobot_loads_trains_on_merges_and_edits_an_export(lerobot, tmp_path, codec):
    first, _ = batches = robot_episodes(0), robot_episodes(1)
    out, other, merged, fewer = (tmp_path / name for name in ("out", "other", "merged", "fewer"))
    options = {"format_options": {"robot_type": "arm", "video_codec": codec}, "max_rows_per_file": 10}
    for batch, folder in zip(batches, (out, other), strict=True):
        rb.write(batch, dataset := folder.with_suffix(".rows"))
        rb.convert(dataset, folder, to="lerobot", fps=12, workers=2, **options)
    assert len(list(out.glob("data/*/*"))) == 3

    loaded, streamed, step, *_ = lerobot(
        ["load", out],
        ["stream", out],
        ["train", out],
        ["merge", [out, other], merged],
        ["delete", merged, [2, 5], fewer],
    )

    assert (loaded["fps"], loaded["robot_type"]) == (12, "arm")
    for frames in (loaded["frames"], sorted(streamed, key=lambda frame: frame["index"])):
        np.testing.assert_array_equal(stacked(frames, "observation.state"), first.obs["state"], strict=True)
        np.testing.assert_array_equal(stacked(frames, "action"), first.actions, strict=True)
        np.testing.assert_array_equal(stacked(frames, "next.reward"), first.rewards)
        np.testing.assert_array_equal(pixels(frames, "observation.images.wrist"), first.obs["wrist"])
        top = pixels(frames, "observation.images.top")
        assert painted_numbers(top) == painted_numbers(first.obs["top"])
        assert codec or np.array_equal(top, first.obs["top"])
        assert [frame["task"] for frame in frames] == first.column("task").tolist()
        assert stacked(frames, "episode_index").tolist() == np.repeat(range(5), LENGTHS).tolist()
    assert np.isfinite(step["loss"]) and step["change"] > 0
    assert step["outputs"] == ["action"] and len(step["inputs"]) == 3
    np.testing.assert_allclose([step["states"].mean(0), step["states"].std(0)], [[0] * 4, [1] * 4], atol=1e-5)

    # LeRobot keeps the ids when it merges, and drops them when it deletes.
    both, exact = concat(batches), {"obs.top": None} if codec else {}
    assert_same_episodes(
        [each.replace(**exact) for each in read_source(merged).episodes], both.replace(**exact)
    )
    left, kept = concat(read_source(fewer).episodes), both.take(np.array([0, 1, 3, 4, 6, 7, 8, 9]))
    assert painted_numbers(left.new_obs["top"]) == painted_numbers(kept.new_obs["top"])
    assert_same_episodes([replace(left, id_column=kept.id_column).replace(**exact)], kept.replace(**exact))
    mean = json.loads((fewer / "meta/stats.json").read_text())["observation.state"]["mean"]
    np.testing.assert_allclose(mean, kept.obs["state"].mean(0), 1e-5)


def test_lerobot_loads_and_edits_awkward_exports(lerobot, tmp_path):
    batches, loads, deletions = {}, {}, {}
    for seed in range(60):
        batches[seed], out = awkward_episodes(seed), tmp_path / str(seed)
        rb.write(batches[seed], out, to="lerobot", fps=10, max_rows_per_file=12)
        features = [(each["dtype"], len(each["shape"])) for each in info_of(out)["features"].values()]
        # LeRobot fails on these in its own datasets too.
        if not any(dtype == "uint64" for dtype, _ in features):
            loads[seed] = ["load", out]
            if len(batches[seed]) > 1 and all(axes == 1 or dtype == "image" for dtype, axes in features):
                deletions[seed] = ["delete", out, [0], tmp_path / f"{seed}-fewer"]
    assert len(loads) > 30 and len(deletions) > 5
    for seed, loaded in zip(loads, lerobot(*loads.values(), *deletions.values()), strict=False):
        np.testing.assert_array_equal(stacked(loaded["frames"], "frame_index"), batches[seed].t)
    for seed in deletions:
        left = concat(read_source(tmp_path / f"{seed}-fewer").episodes)
        kept = batches[seed].slice(1, len(batches[seed]))
        assert_same_episodes([replace(left, id_column=kept.id_column)], kept)


def test_lerobot_loads_language_annotations(lerobot, tmp_path):
    rb.convert(language_dataset(tmp_path / "source"), tmp_path / "out", to="lerobot")
    (loaded,) = lerobot(["load", tmp_path / "out"])
    (event,), none = (frame["language_events"] for frame in loaded["frames"])
    assert (event["content"], event["tool_calls"], none) == ("up", [{"a": 1}], [])


def test_we_read_what_lerobots_loader_gives(lerobot, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    _, loaded, depths = lerobot(["write", source, True], ["load", source], ["depths"])
    read, frames = read_source(source), loaded["frames"]
    batch = concat(read.episodes)
    assert (batch.lengths.tolist(), read.notes.warnings) == ([9, 8, 10], [])
    for key in ("images.wrist", "images.top"):
        np.testing.assert_array_equal(batch.obs[key], pixels(frames, f"observation.{key}"), strict=True)
    for key in ("state", "grid"):
        np.testing.assert_array_equal(batch.obs[key], stacked(frames, f"observation.{key}"), strict=True)
    for key in ("near", "far", "metres", "far_metres"):
        ours, millimetres = (
            batch.obs[f"images.{key}"][..., 0],
            stacked(frames, f"observation.images.{key}")[:, 0],
        )
        assert ours.dtype == ("float32" if "metres" in key else "uint16") and abs(millimetres.min() - 300) < 1
        if "metres" in key:  # The loader rounds a video's depths to whole millimetres.
            np.testing.assert_allclose(ours * 1000, millimetres, atol=0.501 if "far" in key else 0.001)
        else:
            np.testing.assert_array_equal(ours, millimetres)
    np.testing.assert_array_equal(batch.actions, stacked(frames, "action"), strict=True)
    assert batch.column("task").tolist() == [frame["task"] for frame in frames]
    np.testing.assert_array_equal(DepthScale.of({"info": {"is_depth_map": True}}).depths(), depths)

    rb.convert(source, out, to="lerobot", max_rows_per_file=20)
    rb.convert(source, flat := tmp_path / "flat", to="lerobot", drop=["obs.grid"])  # Or it cannot merge.
    again, *_, edited = lerobot(
        ["load", out],
        ["merge", [flat, flat], tmp_path / "merged"],
        ["load", tmp_path / "merged"],
    )
    theirs, ours = (info_of(each)["features"] for each in (source, out))
    assert {key: each.get("info") for key, each in ours.items() if each["dtype"] == "video"} == {
        key: each.get("info") for key, each in theirs.items() if each["dtype"] == "video"
    }
    for key in ("top", "far"):
        found = stacked(edited["frames"], f"observation.images.{key}")
        np.testing.assert_array_equal(found[27:], stacked(frames, f"observation.images.{key}"))
    for key in frames[0]:
        tolerance = {"atol": 0.501} if key.endswith("far_metres") else {"rtol": 0}
        if key == "task":
            assert [frame[key] for frame in again["frames"]] == [frame[key] for frame in frames]
        else:
            np.testing.assert_allclose(stacked(again["frames"], key), stacked(frames, key), **tolerance)


def test_what_lerobot_pruned_is_refused_beside_its_original(lerobot, tmp_path):
    source, fewer = tmp_path / "source", tmp_path / "fewer"
    lerobot(["write", source, True], ["delete", source, [0], fewer])
    assert rb.convert(source, tmp_path / "rows")["steps"] == 27
    with pytest.raises(DataError, match=r"fewer.*same observations and actions as episodes of .*source"):
        rb.convert(fewer, tmp_path / "rows")


def test_a_round_trip_is_lerobots_own_dataset_again_and_merges_with_it(lerobot, tmp_path):
    source, out, merged = tmp_path / "source", tmp_path / "out", tmp_path / "merged"
    lerobot(["write", source, False])
    rb.convert(source, tmp_path / "rows")
    rb.convert(tmp_path / "rows", out, to="lerobot", max_rows_per_file=10)
    assert_described_alike(out, source)
    assert frames_of(out) == frames_of(source)
    ours, theirs = (table_in(each / "meta/episodes").to_pydict() for each in (out, source))
    for name in (name for name in theirs if name.startswith("stats/") and "/q" not in name):
        np.testing.assert_allclose(ours[name], theirs[name], 1e-5, 1e-6, err_msg=name, strict=False)
        assert np.shape(ours[name]) == np.shape(theirs[name])
    _, loaded = lerobot(["merge", [source, out], merged], ["load", merged])
    states = stacked(loaded["frames"], "observation.state")
    np.testing.assert_array_equal(states[:27], states[27:], strict=True)
    assert len(read_source(merged).episodes) == 6
