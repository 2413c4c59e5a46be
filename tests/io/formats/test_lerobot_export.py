import io
import json
import random

import apache_beam as beam
import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollbeam as rb
from rollbeam.episodes.batch import concat
from rollbeam.episodes.columns import decode
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.nests import leaves
from rollbeam.errors import DataError, UsageError
from tests.io.export.cases import write_in_pieces
from tests.io.formats.test_lerobot_flaws import change_info, relist
from tests.support.array_files import encoded
from tests.support.lerobot_exports import awkward_episodes, info_of, table_in, tasks_of
from tests.support.lerobot_files import CAMERA, frames, painted, painted_numbers, write_v2, write_v3
from tests.support.sources import read_source

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
NUMBERS = {"dtype": "int64", "shape": [1], "names": None}


def assert_same_episodes(found, expected):
    """Bit for bit, in any order of the episodes."""
    found = concat(found)
    found = found.take(np.array([found.ids.index(each) for each in expected.ids]))
    assert (found.columns, found.spec.spaces) == (expected.columns, expected.spec.spaces)
    assert found.spec.actions_as_logged == expected.spec.actions_as_logged
    for name in ("lengths", "first_t", "endings"):
        assert getattr(found, name).tolist() == getattr(expected, name).tolist()
    for name in expected.columns:
        ours, theirs, space = found.steps[name], expected.steps[name], expected.spec.space(name)
        assert (ours.type, ours.is_null().to_pylist()) == (theirs.type, theirs.is_null().to_pylist()), name
        if space is None and not pa.types.is_floating(ours.type):
            assert ours.equals(theirs), name
            continue
        sides = (leaves(decode(side.drop_null(), space)) for side in (ours, theirs))
        for left, right in zip(*sides, strict=True):
            assert (
                left.tolist() == right.tolist() if left.dtype == object else left.tobytes() == right.tobytes()
            )


def simple(lengths=(3, 1, 4), **changes):
    rng, rows = np.random.default_rng(0), sum(lengths)
    arguments = {
        "obs": rng.normal(size=(rows + len(lengths), 2)).astype(np.float32),
        "actions": np.arange(rows),
        "rewards": rng.normal(size=rows),
        "terminated": True,
        "ids": [f"e{number}" for number in range(len(lengths))],
    }
    return rb.Episodes.from_arrays(lengths=lengths, **arguments | changes)


@pytest.fixture
def small_batches(monkeypatch):
    """Batches of a row or two, on the way out and on the way back."""
    monkeypatch.setattr("rollbeam.io.export.build.gathered", _in_rows_of_two)
    monkeypatch.setattr("rollbeam.io.formats.lerobot.reader._TASK_DECODED_BYTES", 1000)


def _in_rows_of_two(batches, cut):
    for batch in gathered(batches, cut=cut):
        yield from (batch.slice_rows(at, min(at + 2, batch.num_steps)) for at in range(0, batch.num_steps, 2))


@pytest.mark.parametrize("seed", range(20))
def test_awkward_episodes_come_back_exactly(tmp_path, request, seed):
    if seed % 2:
        request.getfixturevalue("small_batches")
    batch = awkward_episodes(seed)
    rb.write(batch, tmp_path / "out", to="lerobot", fps=7.5, max_rows_per_file=12)
    read = read_source(tmp_path / "out")
    assert_same_episodes(read.episodes, batch)
    assert not read.notes.warnings


def test_the_files_hold_the_rows_under_lerobots_names(tmp_path, small_batches):
    rng, lengths = np.random.default_rng(0), [5, 1, 7, 2, 3]
    pixels, state = rng.integers(0, 256, (23, 6, 8, 3), np.uint8), rng.normal(size=(23, 2))
    tasks = np.array(["pull"] * 3 + ["push"] * 8 + ["lift"] * 7)
    batch = simple(
        lengths,
        obs={"state": state, "wrist": pixels},
        terminated=[True, False, True, False, True],
        truncated=[False, True, False, True, True],
        outputs={"task": tasks, "action_logp": -np.arange(18.0)},
    )
    dataset = write_in_pieces(tmp_path / "in", batch, 4)
    summary = rb.convert(dataset, out := tmp_path / "out", to="lerobot", fps=20, max_rows_per_file=7)
    assert (summary["fps"], summary["steps"], summary["warnings"]) == (20, 18, [])
    rows, listed, info = table_in(out / "data").to_pydict(), table_in(out / "meta/episodes"), info_of(out)
    assert len(list(out.glob("data/*/*"))) > 2
    assert [info[key] for key in ("fps", "total_episodes", "total_frames", "total_tasks")] == [20, 5, 18, 3]
    assert list(info["features"]) == list(rows) and rows["index"] == list(range(18))
    assert [key for key in rows if key.startswith(("observation", "action"))] == [
        "observation.state",
        "observation.images.wrist",
        "action",
    ]
    assert listed["episode_index"].to_pylist() == list(range(5))
    assert sorted(listed["eps_id"].to_pylist()) == batch.ids
    for episode in listed.to_pylist():
        number = int(episode["eps_id"][1:])
        own = {
            key: each[episode["dataset_from_index"] : episode["dataset_to_index"]]
            for key, each in rows.items()
        }
        steps = np.arange(*batch.offsets[number : number + 2])
        assert own["action"] == steps.tolist() and episode["length"] == len(steps)
        assert own["observation.state"] == state[steps + number].tolist()
        shown = [
            np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in own["observation.images.wrist"]
        ]
        np.testing.assert_array_equal(shown, pixels[steps + number])
        *early, final = own["final.observation.state"]
        assert not any(early) and json.loads(final) == state[steps[-1] + number + 1].tolist()
        assert own["next.reward"] == batch.rewards[steps].tolist()
        ends = {"done": True, "terminated": batch.terminated[number], "truncated": batch.truncated[number]}
        for name, flag in ends.items():
            assert own[f"next.{name}"] == [False] * (len(steps) - 1) + [flag]
        assert own["frame_index"] == list(range(len(steps)))
        assert own["timestamp"] == pytest.approx(np.arange(len(steps)) / 20)
        assert [tasks_of(out)[each] for each in own["task_index"]] == tasks[steps].tolist()
        assert sorted(episode["tasks"]) == sorted(set(tasks[steps]))
        file = pq.read_table(out / f"data/chunk-000/file-{episode['data/file_index']:03d}.parquet")
        assert file["episode_index"].to_pylist().count(episode["episode_index"]) == len(steps)


def assert_statistics(found, values, rank_tolerance):
    """`values` is [count, elements]. With no tolerance, quantiles are numpy's."""
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(np.ravel(found[name]), getattr(np, name)(values, axis=0), 1e-9, 1e-12)
    for name, share in QUANTILES.items():
        low, high = np.quantile(
            values, np.clip([share - rank_tolerance, share + rank_tolerance], 0, 1), axis=0
        )
        assert (low - 1e-9 <= np.ravel(found[name])).all() and (np.ravel(found[name]) <= high + 1e-9).all()


def test_statistics_are_numpys(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(1, 60, 60).tolist(), 5000, 1, 700]
    rows = sum(lengths)
    drift = np.arange(rows)[:, None] / 1000
    obs = {
        "state": np.column_stack([rng.lognormal(0, 3, rows), 1e6 + rng.normal(size=rows)]) + drift,
        "grid": rng.integers(-9, 9, (rows, 2, 3)),
        "image": (rng.beta(2, 5, (rows, 4, 4, 3)) * [255, 99, 9]).astype(np.uint8),
    }
    dataset = write_in_pieces(tmp_path / "in", simple(lengths, obs=obs), 900)
    monkeypatch.setattr(
        "rollbeam.io.export.build.gathered",
        lambda batches, cut: (part for each in gathered(batches, cut=cut) for part in each.split(99_999)),
    )
    rb.convert(dataset, out := tmp_path / "out", to="lerobot", fps=10, max_rows_per_file=500)
    whole = json.loads((out / "meta/stats.json").read_text())
    data, listed = table_in(out / "data"), table_in(out / "meta/episodes").to_pylist()
    order = data["action"].to_numpy()
    values = {f"observation.{key}": each[order] for key, each in obs.items()}
    values["observation.image"] = values["observation.image"] / 255
    values |= {key: data[key].to_numpy()[:, None].astype(float) for key in whole.keys() - values.keys()}
    assert list(whole) == [key for key, each in info_of(out)["features"].items() if each["dtype"] != "string"]
    assert np.shape(whole["observation.image"]["q50"]) == (3, 1, 1)
    for key, each in values.items():
        assert whole[key]["count"] == [rows]
        assert_statistics(whole[key], each.reshape(-1, each.shape[-1]), 0.005)
        for episode in listed[::6] + [row for row in listed if row["length"] > 99]:
            own = each[episode["dataset_from_index"] : episode["dataset_to_index"]]
            found = {name: episode[f"stats/{key}/{name}"] for name in whole[key]}
            assert found["count"] == [len(own)]
            assert_statistics(found, own.reshape(-1, own.shape[-1]), 0 if len(own) < 99 else 0.005)


def robot_dataset(folder, fps=25, joints=("elbow", "wrist")):
    """With all that LeRobot's own writer declares, timestamps that drift, and a task that no frame has."""
    rng, tables, index = np.random.default_rng(fps), [], 0
    for number, length in enumerate((4, 2, 5, 3)):
        cells = {
            "observation.images.top": rng.integers(0, 256, (length, 5, 6, 3), np.uint8),
            "observation.images.depth": rng.random((length, 5, 6), np.float32),
        }
        changes = {
            key: [
                {"bytes": encoded(each, "TIFF" if "depth" in key else "PNG"), "path": None} for each in values
            ]
            for key, values in cells.items()
        } | {
            "next.reward": rng.random(length, np.float32),
            "next.done": np.arange(length) == length - 1,
            "timestamp": (np.arange(length) / fps + rng.random(length) / 99).astype(np.float32),
            "task_index": np.full(length, 2 * (number % 2)),
            "index": index + np.arange(length),
            "note": ["seen"] * length,
        }
        tables.append(frames(number, length, **changes))
        index += length
    features = {
        "observation.images.top": {
            "dtype": "image",
            "shape": [3, 5, 6],
            "names": ["channel", "height", "width"],
        },
        "observation.state": {
            "dtype": "float32",
            "shape": [2],
            "names": {"motors": list(joints)},
            "fps": fps,
        },
        "observation.images.depth": {
            "dtype": "image",
            "shape": [5, 6, 1],
            "names": ["height", "width", "channels"],
            "info": {"is_depth_map": True, "depth_unit": "m"},
        },
        "action": NUMBERS | {"names": ["grip"]},
        "note": NUMBERS | {"dtype": "string"},
        "next.done": NUMBERS | {"dtype": "bool"},
        **dict.fromkeys(("next.reward", "timestamp"), NUMBERS | {"dtype": "float32"}),
        **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), NUMBERS),
    }
    tables = [table.select(list(features)) for table in tables]
    write_v3(folder, [tables[:3], tables[3:]])
    change_info(folder, lambda info: info.update(features=features, fps=fps, robot_type="so101"))
    tasks = {"task_index": [0, 1, 2], "task": ["push", "valid", "pull"]}
    pq.write_table(pa.table(tasks), folder / "meta/tasks.parquet")
    return folder


def frames_of(folder):
    """The data files' rows, with images as their pixels."""

    def plain(cell):
        return np.asarray(Image.open(io.BytesIO(cell["bytes"]))).tolist() if isinstance(cell, dict) else cell

    return [{key: plain(cell) for key, cell in row.items()} for row in table_in(folder / "data").to_pylist()]


def assert_described_alike(export, source):
    ours, theirs = info_of(export), info_of(source)
    assert list(ours["features"].items()) == list(theirs["features"].items())
    assert (ours["fps"], ours["robot_type"]) == (theirs["fps"], theirs["robot_type"])


@pytest.mark.parametrize("way", ["direct", "dataset", "compact", "copy", "twice"])
def test_a_lerobot_dataset_comes_back_exactly(tmp_path, way):
    at = source = robot_dataset(tmp_path / "source")
    if way != "direct":
        rb.convert(source, at := tmp_path / "dataset", max_rows_per_file=6)
    if way == "compact":
        assert rb.compact(at)["files_removed"] > 1
    if way in ("copy", "twice"):
        rb.convert(at, at := tmp_path / "between", to="lerobot" if way == "twice" else "transitions")
    rb.convert(at, out := tmp_path / "out", to="lerobot", max_rows_per_file=6)
    assert_described_alike(out, source)
    assert (frames_of(out), tasks_of(out)) == (frames_of(source), tasks_of(source))
    assert_same_episodes(read_source(out).episodes, concat(read_source(source).episodes))


@pytest.mark.parametrize("way", ["delete", "where"])
def test_chosen_episodes_keep_their_description_and_are_numbered_again(tmp_path, way):
    rb.convert(source := robot_dataset(tmp_path / "source"), dataset := tmp_path / "dataset")
    if way == "delete":
        rb.delete(dataset, where="task = 'push'", yes=True)
    rb.convert(
        dataset, out := tmp_path / "out", to="lerobot", where="task = 'pull'" if way == "where" else None
    )
    assert_described_alike(out, source)
    assert tasks_of(out) == {0: "valid", 1: "pull"}
    kept = [row for row in frames_of(source) if row["task_index"] == 2]
    assert frames_of(out) == [
        row | {"index": index, "episode_index": row["episode_index"] // 2, "task_index": 1}
        for index, row in enumerate(kept)
    ]


@pytest.mark.parametrize("name", ["g1-policy", "groot-picknplace", "made-cartpole-v3"])
def test_samples_come_back_with_their_rows_and_names(samples, tmp_path, name):
    source, out = samples / "lerobot" / name, tmp_path / "out"
    rb.convert(source, out, to="lerobot", videos=False)
    before, after = frames_of(source), frames_of(out)
    assert [{key: row[key] for key in before[0]} for row in after] == before
    for key in before[0]:
        assert info_of(out)["features"][key]["names"] == info_of(source)["features"][key].get("names")
    if name == "groot-picknplace":
        assert tasks_of(out)[after[0]["annotation.human.validity"]] == "valid"


def language_dataset(folder):
    texts = [(name, pa.string()) for name in ("content", "style", "camera")]
    event = pa.struct([pa.field("role", pa.string(), False), *texts, ("tool_calls", pa.list_(pa.string()))])
    events = pa.array([[{"role": "user", "content": "up", "tool_calls": ['{"a": 1}']}], []], pa.list_(event))
    stored = pa.struct([*list(event)[:-1], ("tool_calls", pa.list_(pa.json_()))])
    table = frames(0, 2, language_events=events.cast(pa.list_(stored)))
    return write_v3(folder, [[table]], features={"language_events": NUMBERS | {"dtype": "language"}})


def test_language_annotations_come_back_as_they_were(tmp_path):
    rb.convert(source := language_dataset(tmp_path / "source"), tmp_path / "rows")
    rb.convert(tmp_path / "rows", out := tmp_path / "out", to="lerobot")
    assert table_in(out / "data")["language_events"] == table_in(source / "data")["language_events"]
    assert info_of(out)["features"]["language_events"] == info_of(source)["features"]["language_events"]


def test_names_that_no_longer_fit_are_not_kept(tmp_path):
    def halve(batch):
        return batch.replace(
            **{"obs.state": lambda state: state[:, :1], "obs.images.depth": lambda each: each[:, :2]}
        )

    rb.convert(robot_dataset(tmp_path / "source"), tmp_path / "out", to="lerobot", transform=halve)
    features = info_of(tmp_path / "out")["features"]
    assert features["observation.state"] == {"dtype": "float32", "shape": [1], "names": None}
    depth = features["observation.images.depth"]
    assert (depth["dtype"], depth["shape"], depth["info"]["depth_unit"]) == ("image", [2, 6, 1], "m")


def test_sources_that_disagree_share_a_dataset_but_no_rate_or_names(tmp_path):
    for fps, joints in ((25, "ab"), (30, "cd"), (25, "ab")):
        rb.convert(robot_dataset(tmp_path / str(fps), fps, joints), tmp_path / "both")
    with pytest.raises(UsageError, match=r"rows have several.*`fps`"):
        rb.convert(tmp_path / "both", tmp_path / "out", to="lerobot")
    (warning,) = rb.convert(tmp_path / "both", tmp_path / "out", to="lerobot", fps=10)["warnings"]
    features = info_of(tmp_path / "out")["features"]
    assert "observation.state differently" in warning and features["observation.state"]["names"] is None
    assert features["action"]["names"] == ["grip"]


def test_another_rate_or_known_endings_keep_what_was_logged_too(tmp_path):
    source, out = robot_dataset(tmp_path / "source"), tmp_path / "out"
    summary = rb.convert(source, out, to="lerobot", fps=5, done_means="truncated")
    assert ["source has 25 frames" in each for each in summary["warnings"]].count(True) == 1
    rows = table_in(out / "data").to_pydict()
    assert rows["timestamp"] == pytest.approx(np.divide(rows["frame_index"], 5))
    assert rows["next.truncated"] == rows["next.done"] and not any(rows["next.terminated"])
    assert_same_episodes(
        read_source(out).episodes, concat(read_source(source, done_means="truncated").episodes)
    )


def test_a_rate_that_is_unknown_is_asked_for(cli, tmp_path):
    cli("record", "CartPole-v1", tmp_path / "dataset", "--episodes", 2)
    refused = cli("convert", tmp_path / "dataset", tmp_path / "out", "--to", "lerobot")
    assert refused.status == 2 and "--fps" in refused.err and not (tmp_path / "out").exists()
    cli("convert", tmp_path / "dataset", tmp_path / "out", "--to", "lerobot", "--fps", 29.97)
    assert info_of(tmp_path / "out")["fps"] == 29.97
    for fps in (0, float("nan"), "fast", True):
        with pytest.raises(UsageError, match="fps"):
            rb.write(simple(), tmp_path / "bad", to="lerobot", fps=fps)
    with pytest.raises(UsageError, match="`fps` applies to lerobot, not to jsonl"):
        rb.write(simple(), tmp_path / "bad", to="jsonl", fps=3)


@pytest.mark.parametrize(("fps", "written"), [(None, 50), (4, 4)])
def test_a_recording_comes_back_and_has_the_environments_rate(tmp_path, fps, written):
    rb.record(
        "CartPole-v1", tmp_path / "a", episodes=3, seed=0, to="lerobot", fps=fps, tags={"task": "stand"}
    )
    rb.record("CartPole-v1", tmp_path / "b", episodes=3, seed=0, tags={"task": "stand"})
    assert (info_of(tmp_path / "a")["fps"], tasks_of(tmp_path / "a")) == (written, {0: "stand"})
    rb.convert(tmp_path / "a", tmp_path / "c")
    assert_same_episodes(read_source(tmp_path / "c").episodes, concat(read_source(tmp_path / "b").episodes))


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_video_is_written_only_when_asked_for_and_lines_up(tmp_path, small_batches, codec):
    shown = np.stack([painted(number) for number in range(15)])
    batch = simple([5, 1, 6], obs={"top": shown, "odd": shown[:, :63]})
    options = {"video_codec": codec}
    summary = rb.write(batch, tmp_path, to="lerobot", fps=29.97, max_rows_per_file=6, format_options=options)
    assert ["exact images" in each and "images.odd" in each for each in summary["warnings"]] == [True]
    films = sorted(tmp_path.glob(f"videos/{CAMERA}/*/*.mp4"))
    for film, numbers in zip(films, ([0, 1, 2, 3, 4, 6], [8, 9, 10, 11, 12, 13]), strict=True):
        with av.open(str(film)) as container:
            decoded = list(container.decode(video=0))
        assert painted_numbers([each.to_ndarray(format="rgb24") for each in decoded]) == numbers
        assert [each.time for each in decoded] == pytest.approx(np.arange(6) / 29.97, abs=1e-5)
    back = concat(read_source(tmp_path).episodes)
    for column in ("obs", "new_obs"):
        assert painted_numbers(back.column(column)["top"]) == painted_numbers(batch.column(column)["top"])
        np.testing.assert_array_equal(back.column(column)["odd"], batch.column(column)["odd"])
    assert list(read_source(tmp_path, videos=False).episodes[0].new_obs) == ["odd"]


@pytest.mark.parametrize(("images", "dtype"), [("auto", "video"), ("raw", "image")])
def test_decoded_video_is_exported_with_exact_pixels(tmp_path, images, dtype):
    source = write_v2(
        tmp_path / "in", [frames(0, 3, observation__state=None)], "mpeg4", {"observation.state": None}
    )
    rb.convert(source, tmp_path / "out", to="lerobot", images=images)
    assert info_of(tmp_path / "out")["features"][CAMERA]["dtype"] == dtype
    assert_same_episodes(read_source(tmp_path / "out").episodes, concat(read_source(source).episodes))


def test_exports_with_the_same_ids_are_not_mixed_up(tmp_path):
    for name, rewards in (("a", np.zeros(8)), ("b", np.ones(8))):
        rb.write(simple(rewards=rewards), tmp_path / name, to="lerobot", fps=1)
    rb.write(simple(rewards=np.zeros(8)), dataset := tmp_path / "dataset")
    assert rb.convert(tmp_path / "a", dataset)["repeats_dropped"] == 8
    with pytest.raises(rb.RollbeamError, match="id_scope"):
        rb.convert(tmp_path / "b", dataset)
    assert rb.convert(tmp_path / "b", dataset, id_scope="file")["steps"] == 8
    relist(tmp_path / "a", eps_id=["e0", "e0", None])  # As after LeRobot has merged datasets.
    assert rb.convert(tmp_path / "a", tmp_path / "merged")["episodes"] == 3


def test_what_lerobot_cannot_hold_is_refused_with_a_way_out(tmp_path):
    unknown = simple(actions=np.ma.masked_equal(np.arange(8), 5))
    with pytest.raises(DataError, match=r"episode e2: it has unknown actions.*jsonl"):
        rb.write(unknown, tmp_path / "a", to="lerobot", fps=1)
    assert rb.write(unknown, tmp_path / "a", to="jsonl")["steps"] == 8
    empty = simple().replace(actions=lambda each: {})
    with pytest.raises(UsageError, match=r"needs actions.*jsonl"):
        rb.write(empty, tmp_path / "empty", to="lerobot", fps=1)
    assert rb.write(empty, tmp_path / "empty", to="jsonl")["steps"] == 8
    rb.write(simple(actions=np.ones(8, np.longdouble)), tmp_path / "long")
    with pytest.raises(UsageError, match="Cast it to float64 with `transform`"):
        rb.convert(tmp_path / "long", tmp_path / "b", to="lerobot", fps=1)
    narrow = {"transform": lambda batch: batch.replace(actions=lambda each: each.astype(float))}
    assert rb.convert(tmp_path / "long", tmp_path / "b", to="lerobot", fps=1, **narrow)["steps"] == 8
    summary = rb.write(simple(terminated=[True, False, True]), tmp_path / "c", to="lerobot", fps=1)
    assert (summary["left_out"], len(summary["warnings"]), info_of(tmp_path / "c")["total_frames"]) == (
        1,
        1,
        7,
    )


def test_a_new_obs_of_its_own_is_never_dropped_unasked(tmp_path):
    new_obs = np.ma.masked_equal([[1.0], [7.0], [-1.0]], -1)
    batch = simple([3], obs=np.arange(3.0)[:, None], new_obs=new_obs)
    rb.write(batch, tmp_path / "a", to="lerobot", fps=1)
    assert_same_episodes(read_source(tmp_path / "a").episodes, batch)
    edited = concat(read_source(write_v2(tmp_path / "in", [frames(0, 3)])).episodes).replace(
        new_obs=np.negative
    )
    with pytest.raises(DataError, match="final_observations"):
        rb.write(edited, tmp_path / "c", to="lerobot")
    rb.write(edited, tmp_path / "c", to="lerobot", format_options={"final_observations": "true"})
    assert_same_episodes(read_source(tmp_path / "c").episodes, edited)
    rb.write(simple(), tmp_path / "b", to="lerobot", fps=1, format_options={"final_observations": False})
    assert not [key for key in info_of(tmp_path / "b")["features"] if key.startswith("final")]


def test_a_damaged_final_observation_is_named_and_costs_its_episode(tmp_path):
    rb.write(simple(), tmp_path, to="lerobot", fps=1)
    (path,) = tmp_path.glob("data/*/*")
    rows = pq.read_table(path).to_pydict()
    rows["final.observation.state"][3] = "[1.0]"
    pq.write_table(pa.table(rows, pq.read_schema(path)), path)
    with pytest.raises(DataError, match=r"episode 1, row 3: final\.observation\.state holds no value"):
        read_source(tmp_path)
    assert [each.ids[0] for each in read_source(tmp_path, on_error="skip").episodes] == ["e0", "e2"]


def test_a_damaged_annotation_gives_a_clear_error_or_the_rows(tmp_path):
    rb.write(batch := awkward_episodes(3), tmp_path, to="lerobot", fps=1)
    good, refused = (tmp_path / "meta/info.json").read_text(), 0
    for seed in range(60):
        chance, info = random.Random(seed), json.loads(good)
        parent, key = next(each for each in info["features"].values() if "rollbeam" in each), "rollbeam"
        while isinstance(parent[key], dict | list) and parent[key] and chance.random() < 0.9:
            parent = parent[key]
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        parent[key] = chance.choice([None, -1, 2**62, "", "index", [], {}, [7], "float32"])
        (tmp_path / "meta/info.json").write_text(json.dumps(info))
        try:
            assert len(read_source(tmp_path).rows) == batch.num_steps
        except DataError:
            refused += 1
    assert 10 < refused < 60


def test_a_pipeline_exports_to_a_bucket_and_leaves_nothing_else(stores):
    root, batch = stores("s3").location("export"), simple()
    writing = rb.WriteEpisodes(
        root.url, format="lerobot", fps=3, max_rows_per_file=4, storage_options=root.options
    )
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = pipeline | beam.Create([batch.slice_rows(5, 8), batch.slice_rows(0, 5)]) | writing
    assert root.children() == ["_export.json", "data", "meta"] and len(root.files()) == 7
    assert_same_episodes(read_source(root.url, root.options).episodes, batch)
