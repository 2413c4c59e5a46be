import io
import json
import shutil
import struct
import zlib

import h5py
import numpy as np
import pytest
from PIL import Image

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.infos import decode_info
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError
from rollbeam.io.sources.contract import CutShort
from tests.support.rlds_files import (
    checksum,
    declared,
    episode,
    field,
    framed,
    members,
    png,
    sequence,
    tensor,
    varint,
    write_rlds,
)
from tests.support.sources import read_source

SHARD = "toy-train.tfrecord-00000-of-00001"


def read_one(folder, record, features=None):
    read = read_source(write_rlds(folder, [[record]], features))
    (only,) = read.episodes
    return only, " ".join(read.notes.warnings)


@pytest.mark.parametrize("name", ["made-cartpole", "octo-bridge", "tfds-bridge-dummy"])
def test_samples_convert_to_their_expected_numbers(cli, samples, tmp_path, name):
    source = samples / "rlds" / name
    expected = json.loads((source / "expected.json").read_text())
    summary = cli("convert", source, tmp_path, "--json").json
    assert summary["steps"] == expected["transitions"]
    assert summary["reward_sum"] == expected["reward_sum_without_last_steps"]
    for key in ("episodes", "terminated", "truncated"):
        assert summary[key] == expected[key]
    assert [each.num_steps + 1 for each in read_source(source).episodes] == expected["episode_lengths"]


def test_cartpole_has_the_rows_of_the_minari_sample(samples):
    read = read_source(samples / "rlds/made-cartpole")
    assert (read.format, read.notes.warnings, len(read.episodes)) == ("rlds", [], 12)
    with h5py.File(next((samples / "minari/cartpole-hdf5-v0").rglob("main_data.hdf5"))) as file:
        for ours in read.episodes:
            theirs = file[f"episode_{ours.column('episode_id')[0]}"]
            np.testing.assert_array_equal(ours.obs, theirs["observations"][:-1], strict=True)
            np.testing.assert_array_equal(ours.new_obs, theirs["observations"][1:], strict=True)
            np.testing.assert_array_equal(ours.actions, theirs["actions"][:], strict=True)
            np.testing.assert_array_equal(ours.rewards, theirs["rewards"][:])
            assert ours.terminated[0] == theirs["terminations"][-1]
            assert ours.truncated[0] == theirs["truncations"][-1]
    assert sorted(each.column("episode_id")[0] for each in read.episodes) == list(range(12))
    assert (ours.spec.observation, ours.spec.action) == (Tensor("float32", (4,)), Tensor("int64", ()))


def test_bridge_keeps_images_and_metadata_and_reports_what_is_odd(samples):
    source = samples / "rlds/octo-bridge"
    read = read_source(source)
    assert {"language_instruction", "discount", "file_path", "split"} <= set(read.rows.column_names)
    assert set(read.rows["split"].to_pylist()) == {"train"}
    warnings = " ".join(read.notes.warnings)
    assert "absent" in warnings and "bridge_dataset-val.tfrecord-00000-of-00001" in warnings
    assert "non-zero action" in warnings
    stored = next(source.glob("*tfrecord*")).read_bytes()
    first = Image.open(
        io.BytesIO(stored[stored.index(b"\xff\xd8\xff", stored.index(b"observation/image_0")) :])
    )
    np.testing.assert_array_equal(read.episodes[0].obs["image_0"][0], np.asarray(first))


def test_a_source_in_a_bucket_reads_the_same(stores, tmp_path):
    store, folder = stores("s3"), write_rlds(tmp_path, [[episode(3)], [episode(4, 10)]])
    for path in folder.iterdir():
        (store.location("toy") / path.name).write_bytes(path.read_bytes())
    root = store.location("toy")
    assert read_source(root.url, root.options).rows == read_source(folder).rows


@pytest.mark.parametrize(
    ("alignment", "actions", "rewards"),
    [(1, [1, 2], [10, 20]), (2, [1, 2], [10, 20]), (3, [2, 3], [20, 30]), (4, [1, 2], [20, 30])],
)
def test_alignments(tmp_path, alignment, actions, rewards):
    record = episode(
        3, action=np.arange(1, 4), reward=np.arange(1.0, 4) * 10, alignment=np.full(3, alignment)
    )
    only, warnings = read_one(tmp_path, record, declared(alignment=tensor("int32")))
    assert (only.obs[:, 0].tolist(), only.new_obs[:, 0].tolist()) == ([0, 1], [1, 2])
    assert (only.actions.tolist(), only.rewards.tolist()) == (actions, rewards)
    assert "non-zero action" in warnings and "non-zero reward" in warnings
    assert ("unknown alignment" in warnings) == (alignment == 1)


@pytest.mark.parametrize("alignment", [2, 3, 4])
def test_a_log_probability_stays_with_its_action(tmp_path, alignment):
    taken = np.arange(1, 4)
    record = episode(3, action=taken, action_logp=-1.0 * taken, alignment=np.full(3, alignment))
    only, _ = read_one(tmp_path, record, declared(alignment=tensor("int32"), action_logp=tensor("float32")))
    assert only.column("action_logp").tolist() == (-only.actions).tolist()


def test_what_is_not_stored_stays_unknown(tmp_path):
    absent = {"reward": None, "is_terminal": None}
    only, warnings = read_one(tmp_path, episode(3, **absent), declared(**absent))
    assert (only.endings.tolist(), only.known("rewards").any(), warnings) == ([Ending.UNKNOWN], False, "")
    assert read_source(tmp_path, done_means="truncated").rows["truncateds"].to_pylist() == [False, True]


def test_flags_inside_a_record_are_kept_and_reported(tmp_path):
    flags = np.array([0, 0, 1, 1])
    only, warnings = read_one(tmp_path, episode(4, is_terminal=flags, is_last=flags))
    assert only.column("next_is_terminal").tolist() == [False, True, True]
    assert only.terminated[0] and "is_terminal is set before" in warnings and "is_last is set" in warnings


@pytest.mark.parametrize(
    ("finals", "warning"),
    [([[0, 0], [1, 2]], "all zeros"), ([[0.3, 0.7]] * 2, "very same"), ([[3, 3]] * 2, None)],
)
def test_made_up_final_observations_are_reported_and_kept(tmp_path, finals, warning):
    records = [episode(2, observation=np.array([[n + 1.5, 1], final])) for n, final in enumerate(finals)]
    read = read_source(write_rlds(tmp_path, [records]))
    np.testing.assert_allclose(read.rows["new_obs"].to_pylist(), finals)
    assert [warning in each for each in read.notes.warnings] == [True] * bool(warning)


def test_invalid_and_single_step_episodes_are_left_out_with_a_warning(tmp_path):
    records = [episode(n, metadata={"invalid": np.array([n == 3])}) for n in (0, 1, 3, 5)]
    read = read_source(write_rlds(tmp_path, [records], declared({"invalid": tensor("bool")})))
    assert [(each.num_steps, each.ids[0][-2:]) for each in read.episodes] == [(4, "-3")]
    assert ["fewer than two" in read.notes.warnings[0], "invalid" in read.notes.warnings[1]] == [True, True]


def _kinds():
    random = np.random.default_rng(0)
    exact, small = random.random((3, 2, 2)), random.integers(0, 256, (3, 4, 5, 3), np.uint8)
    deep, depth = random.integers(0, 2**16, (3, 4, 5), np.uint16), random.random((3, 4, 5, 1), np.float32)
    many = random.integers(0, 256, (3, 250_000), np.uint8)
    wide = np.array([2**64 - 1, 2**63, 1], np.uint64)
    unpacked = field(2, b"".join(varint(1 << 3 | 5) + struct.pack("<f", x) for x in (1, 2, 3)))
    return {
        "float64 as float32": (tensor("float64", 2, 2), exact, exact.astype(np.float32).astype(float)),
        "bytes": (tensor("float64", 2, 2, encoding="bytes"), [x.tobytes() for x in exact], exact),
        "zlib": (
            tensor("float64", 2, 2, encoding="zlib"),
            [zlib.compress(x.tobytes()) for x in exact],
            exact,
        ),
        "bool": (tensor("bool", 1), np.array([1, 0, 1]), np.array([[True], [False], [True]])),
        "negative": (tensor("int8"), np.array([-128, 0, 127]), np.int8([-128, 0, 127])),
        "uint64": (tensor("uint64"), wide, wide),
        "over a MB of integers": (tensor("uint8", 250_000), many, many),
        "unpacked": (tensor("float32"), unpacked, np.float32([1, 2, 3])),
        "label": ({"classLabel": {"numClasses": "3"}}, np.arange(3), np.arange(3)),
        "png": (tensor("uint8", 4, 5, 3, kind="image"), list(map(png, small)), small),
        "any size": (tensor("uint8", -1, -1, 3, kind="image"), list(map(png, small)), small),
        "16 bits": (tensor("uint16", 4, 5, 1, kind="image"), list(map(png, deep)), deep[..., None]),
        "depth": (tensor("float32", 4, 5, 1, kind="image"), list(map(png, depth.view(np.uint8))), depth),
    }


KINDS = _kinds()


@pytest.mark.parametrize("kind", KINDS)
def test_each_way_of_storing_a_tensor(tmp_path, kind):
    declaration, stored, expected = KINDS[kind]
    record = episode(3, observation=None, **{"observation/arm/value": stored})
    only, _ = read_one(tmp_path, record, declared(observation=members(arm=members(value=declaration))))
    np.testing.assert_array_equal(only.obs["arm"]["value"], expected[:-1], strict=True)
    np.testing.assert_array_equal(only.new_obs["arm"]["value"], expected[1:], strict=True)


def test_other_fields_become_columns(tmp_path):
    features = declared(
        {
            "episode_metadata": members(t=tensor("int32"), goal=sequence(tensor("float32"), 2)),
            "frames": sequence(tensor("int64")),
            "note": tensor("string", optional=True),
        },
        said={"text": {}},
        pair=sequence(tensor("int64"), 2),
        seen=sequence({"text": {}}),
        cloud=tensor("int16", -1, -1, encoding="bytes"),
        reward=tensor("float32", 2),
    )
    steps = {
        "said": ["grüß".encode(), b"\xff", b""],
        "pair/ragged_flat_values": np.arange(6),
        "pair/ragged_row_lengths_0": np.full(3, 2),
        "seen/ragged_flat_values": [b"a", b"b", b"c"],
        "seen/ragged_row_lengths_0": np.array([2, 0, 1]),
        "cloud/value": [np.arange(n, dtype=np.int16).tobytes() for n in (2, 6, 0)],
        "cloud/shape": np.array([1, 2, 2, 3, 0, 0]),
        "reward": np.arange(6.0),
    }
    metadata = {"episode_metadata/t": np.array([7]), "episode_metadata/goal": np.array([1.0, 2.0])}
    only, warnings = read_one(tmp_path, episode(3, metadata=metadata, **steps), features)
    assert only.column("said")[0] == "grüß" and decode_info(only.column("said")[1]) == b"\xff"
    assert only.column("pair").tolist() == only.column("reward").tolist() == [[0, 1], [2, 3]]
    assert list(map(json.loads, only.column("seen"))) == [["a", "b"], []]
    assert decode_info(only.column("cloud")[1]).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (only.column("source_t").tolist(), only.column("goal").tolist()) == ([7, 7], [[1, 2], [1, 2]])
    assert "note" not in only.columns and not only.known("rewards").any()
    assert "frames" in warnings and "not one number" in warnings


def test_the_older_layout_of_features_json(tmp_path):
    def old(kind, content):
        return {"type": f"tensorflow_datasets.core.features.x.{kind}", "content": content}

    steps = {
        "observation": old("Tensor", {"shape": [2], "dtype": "float32"}),
        "action": old("Tensor", {"shape": [], "dtype": "int64", "encoding": "none"}),
    }
    features = old(
        "FeaturesDict", {"steps": old("Dataset", {"feature": old("FeaturesDict", steps), "length": None})}
    )
    only, _ = read_one(tmp_path, episode(3), features)
    assert (only.obs.tolist(), only.actions.tolist()) == ([[0, 1], [1, 1]], [1, 2])


def test_a_shard_is_split_into_tasks_and_a_long_episode_into_pieces(tmp_path, monkeypatch):
    source = write_rlds(tmp_path, [[episode(n, 100 * n, n % 2 == 0) for n in (2, 41, 3, 4, 30)]])
    whole = read_source(source)
    monkeypatch.setattr("rollbeam.io.formats.rlds.reader._TASK_DECODED_BYTES", 100)
    monkeypatch.setattr("rollbeam.io.formats.rlds.steps.BATCH_BYTES", 200)
    monkeypatch.setattr("rollbeam.io.formats.rlds.reader.BATCH_BYTES", 200)
    split = read_source(source)
    assert (whole.tasks, split.rows) == (1, whole.rows) and split.tasks > 1
    assert split.episodes[1].new_obs[:, 0].tolist() == list(range(4101, 4141))


def test_identical_episodes_are_all_kept_and_ids_do_not_follow_the_path(tmp_path):
    shards = [[episode(3)] * 2] * 2
    source = write_rlds(tmp_path / "a", {"train": shards, "val": shards})
    ids = [each.ids[0] for each in read_source(source).episodes]
    assert len(set(ids)) == 8
    shutil.copytree(source, tmp_path / "b")
    assert [each.ids[0] for each in read_source(tmp_path).episodes] == ids
    named = read_source(source / "toy-val.tfrecord-00001-of-00002")
    assert ([each.ids[0] for each in named.episodes], named.notes.warnings) == (ids[6:], [])


def test_a_dataset_that_gained_shards_converts_only_those(cli, tmp_path):
    source, old = tmp_path / "in", [episode(3), episode(4)]
    assert cli("convert", write_rlds(source, [old]), tmp_path / "out", "--json").json["steps"] == 5
    shutil.rmtree(source)  # The old shard's name changes too, as it counts the shards.
    summary = cli("convert", write_rlds(source, [old, [episode(8)]]), tmp_path / "out", "--json").json
    assert (summary["steps"], summary["changed_sources"]) == (7, 0)
    assert cli("convert", source, tmp_path / "out", "--json").json["already_done"]


def test_shards_without_a_listing_are_read(tmp_path):
    source = write_rlds(tmp_path, [[episode(3)]])
    (source / "toy-test.tfrecord-00000").write_bytes(framed(episode(2)))
    read = read_source(source)
    assert read.rows["split"].to_pylist() == ["test", "train", "train"]
    assert "does not list" in read.notes.warnings[0]
    (source / "dataset_info.json").unlink()
    assert read_source(source).rows == read.rows
    (source / "features.json").unlink()
    with pytest.raises(DataError, match=r"no features\.json beside it"):
        read_source(source)


@pytest.mark.parametrize(
    "template", ["../{SPLIT}", "/etc/{SPLIT}", "s3://b/{SPLIT}", "{SPLIT.__class__}", "{SPLIT:>999999999}"]
)
def test_templates_neither_run_nor_lead_outside(tmp_path, template):
    with pytest.raises(DataError, match=r"dataset_info\.json: the path template"):
        read_source(write_rlds(tmp_path, [[episode(3)]], template=template))


def test_a_name_in_the_metadata_cannot_lead_outside(tmp_path):
    write_rlds(tmp_path, [[episode(9)]])
    source = write_rlds(tmp_path / "in", [[episode(3)]])
    info = source / "dataset_info.json"
    info.write_text(info.read_text().replace('"toy"', '"../toy"'))
    assert read_source(source).rows.num_rows == 2


@pytest.mark.parametrize("keep", [5, 30, -2, len(framed(episode(3)))])
def test_a_truncated_shard_is_cut_short(tmp_path, keep):
    shard = write_rlds(tmp_path, [[episode(3)] * 2]) / SHARD
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(CutShort, match=SHARD):
        read_source(tmp_path)


BAD_RECORDS = {
    "checksum": framed(episode(3))[:-1] + b"?",
    "not a tf.train.Example": framed(b"\xff\xff"),
    "steps/action is absent": framed(episode(3, action=None)),
    "steps/action has 2 steps": framed(episode(3, action=np.arange(2))),
    "has 5 values": framed(episode(3, observation=np.zeros(5))),
    "outside bool": framed(episode(3, is_last=np.array([0, 0, 2]))),
}


@pytest.mark.parametrize("cause", BAD_RECORDS)
def test_a_bad_record_is_named_and_costs_only_itself(tmp_path, cause):
    shard = write_rlds(tmp_path, [[b""] * 3]) / SHARD
    shard.write_bytes(framed(episode(2)) + BAD_RECORDS[cause] + framed(episode(4)))
    with pytest.raises(DataError, match=f"{SHARD}, record 1: .*{cause}"):
        read_source(tmp_path)
    read = read_source(tmp_path, on_error="skip")
    assert [(each.ids[0][-2:], each.num_steps) for each in read.episodes] == [("-0", 1), ("-2", 3)]
    assert len(read.notes.skipped) == 1


def test_limits(tmp_path):
    deep = tensor("float32")
    for _ in range(70):
        deep = members(inner=deep)
    bomb = episode(2, observation=[zlib.compress(bytes(1 << 22))] * 2)
    for cause, observation in {
        "nested deeper": deep,
        "over the limit": tensor("uint8", 10**6, 10**6),
        "more than the limit of 8 bytes": tensor("float32", 2, encoding="zlib"),
    }.items():
        with pytest.raises(DataError, match=cause):
            read_source(write_rlds(tmp_path, [[bomb]], declared(observation=observation)))
    length = struct.pack("<Q", 1 << 40)
    (tmp_path / SHARD).write_bytes(length + checksum(length))
    with pytest.raises(DataError, match=r"record 0: the record is .* over the limit"):
        read_source(tmp_path)
