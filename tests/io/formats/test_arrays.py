"""The layouts in which people save arrays, in each container."""

import json
import pickle
import shutil

import h5py
import numcodecs
import numpy as np
import pytest
import zarr

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError
from rollbeam.io.formats import isolation
from rollbeam.io.formats.tables import survey
from tests.support.array_files import encoded, read_damaged, write_hdf5
from tests.support.layouts import played, stored, transitions, warned
from tests.support.sources import read_source

EPISODES = played(0, 6, shortest=2)
LENGTHS = np.array([len(each["actions"]) for each in EPISODES])
LASTS = np.isin(np.arange(LENGTHS.sum()), LENGTHS.cumsum() - 1)
WITH_FINALS, WITHOUT = transitions(EPISODES), transitions(EPISODES, finals=False)
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def paths(tree, prefix=""):
    for name, value in tree.items():
        yield from (
            paths(value, f"{prefix}{name}/")
            if isinstance(value, dict)
            else [(prefix + name, np.asarray(value))]
        )


def save(path, tree):
    if path.suffix == ".npz":
        np.savez(path, **dict(paths(tree)))
    elif path.suffix == ".h5":
        write_hdf5(path, dict(paths(tree)))
    else:
        folder = path.with_suffix("") if path.suffix == ".zip" else path
        root = zarr.open_group(folder, mode="w", zarr_format=3 if "v3" in path.name else 2)
        for name, values in paths(tree):
            shards = {"shards": (8, *values.shape[1:])} if "v3" in path.name else {}
            root.create_array(name, data=values, chunks=(4, *values.shape[1:]), **shards)
        if path.suffix == ".zip":
            shutil.make_archive(folder, "zip", folder)
            shutil.rmtree(folder)
    return path


def joined(key, rows=slice(None)):
    return np.concatenate([np.array(each[key])[rows] for each in EPISODES])


STEPS = {"obs": joined("obs", slice(-1)), "action": joined("actions"), "reward": joined("rewards")}
NUMBERS, FOLLOWING = np.repeat(np.arange(6), LENGTHS), joined("obs", slice(1, None))
SHUFFLED = np.random.default_rng(0).permutation(len(NUMBERS))
LAYOUTS = {
    "flags": (STEPS | {"done": LASTS}, WITHOUT),
    "spinning up": (
        {
            f"{a}_buf": b
            for a, b in zip(
                ("obs", "act", "rew", "obs2", "done"), (*STEPS.values(), FOLLOWING, LASTS * 1.0), strict=True
            )
        },
        WITH_FINALS,
    ),
    "td3": (STEPS | {"next_state": FOLLOWING, "not_done": 1.0 - LASTS[:, None]}, WITH_FINALS),
    "no flags": (STEPS | {"next_obs": FOLLOWING}, WITH_FINALS),
    "finals": (STEPS | {"obs": joined("obs"), "dones": LASTS}, WITH_FINALS),
    "ends": ({"data": STEPS, "meta": {"episode_ends": LENGTHS.cumsum()}}, WITHOUT),
    "last rows": (STEPS | {"episode_ends": LENGTHS.cumsum() - 1}, WITHOUT),
    "first rows": (STEPS | {"episode_starts": LENGTHS.cumsum() - LENGTHS}, WITHOUT),
    "lengths": (STEPS | {"obs": joined("obs"), "episode_lengths": LENGTHS}, WITH_FINALS),
    "ids": (STEPS | {"episode": NUMBERS}, WITHOUT),
    "shuffled": (
        {
            key: each[SHUFFLED]
            for key, each in (
                STEPS
                | {"episode": NUMBERS, "step": np.concatenate(list(map(np.arange, LENGTHS))), "done": LASTS}
            ).items()
        },
        WITHOUT,
    ),
    "groups": ({"data": {f"demo_{2 * n}": each for n, each in enumerate(EPISODES)}}, WITH_FINALS),
    "one environment": (
        {
            "observations": STEPS["obs"][:, None],
            "actions": STEPS["action"][:, None, None],
            "rewards": STEPS["reward"][:, None],
            "dones": LASTS[:, None],
        },
        WITHOUT,
    ),
}
CONTAINERS = ["a.npz", "a.h5", "a.zarr", "v3.zarr", "a.zarr.zip"]


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (layout, name)
        for layout in LAYOUTS
        for name in CONTAINERS[: 5 if layout in ("ends", "finals", "groups") else 2]
    ],
)
def test_layouts(tmp_path, monkeypatch, layout, name):
    monkeypatch.setattr(survey, "TASK_BYTES", 400)
    tree, expected = LAYOUTS[layout]
    read = read_source(save(tmp_path / name, tree))
    assert stored(read) == expected
    assert {each.endings[0] for each in read.episodes} == {Ending.UNKNOWN}
    assert [each.first_t[0] for each in read.episodes] == [0] * 6


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".zarr"])
def test_a_file_for_each_episode(tmp_path, suffix):
    for n, each in enumerate(EPISODES):
        save(tmp_path / f"{2 * n}{suffix}", each | {"obs": each["obs"][: None if n else -1]})
    save(tmp_path / f"weights{suffix}", {"kernel": np.ones((5, 2))})
    read = read_source(tmp_path)
    assert stored(read) == WITHOUT[:1] + WITH_FINALS[1:] and warned(read, "Passed over")


@pytest.mark.parametrize("name", CONTAINERS[:3])
def test_a_mapping_takes_paths(tmp_path, name):
    tree = {
        "log": {
            "seen": {"pos": STEPS["obs"], "other": NUMBERS},
            "cmd": STEPS["action"],
            "reward": STEPS["reward"],
            "done": LASTS,
        }
    }
    with pytest.raises(DataError, match="--map actions="):
        read_source(save(tmp_path / name, tree))
    for mapping in ({"actions": "log/cmd", "obs": "/log/seen/pos"}, {"actions": "cmd", "obs": "seen.pos"}):
        read = read_source(tmp_path / name, mapping=mapping)
        assert stored(read) == WITHOUT and read.rows["seen.other"].to_pylist() == NUMBERS.tolist()


def test_keys_with_a_prefix_form_a_dict(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (len(NUMBERS) + 6, 20, 20, 3), np.uint8)
    tree = {"obs_rgb": frames, "obs_state": joined("obs"), "action": STEPS["action"], "done": LASTS}
    episodes = read_source(save(tmp_path / "a.npz", tree)).episodes
    seen = np.concatenate(
        [part for each in episodes for part in (each.obs["obs_rgb"][:1], each.new_obs["obs_rgb"])]
    )
    np.testing.assert_array_equal(seen, frames, strict=True)
    assert episodes[1].new_obs["obs_state"].tolist() == EPISODES[1]["obs"][1:]


@pytest.mark.parametrize("as_files", [False, True])
def test_a_boundary_beats_a_success_flag(tmp_path, as_files):
    demos = {
        f"demo_{n}": each | {"dones": np.arange(len(each["actions"])) >= (1 if n else 9)}
        for n, each in enumerate(EPISODES)
    }
    for name, tree in demos.items() if as_files else [("all", {"data": demos})]:
        save(tmp_path / f"{name}.h5", tree)
    read = read_source(tmp_path, done_means="terminated")
    assert stored(read) == WITH_FINALS and warned(read, "success flag")
    assert [each.endings[0] for each in read.episodes] == [Ending.TRUNCATED] + [Ending.TERMINATED] * 5
    assert read.episodes[3].steps["source_dones"].to_pylist() == demos["demo_3"]["dones"].tolist()


def test_several_buffers_are_cut_at_their_flags(tmp_path):
    tree = LAYOUTS["flags"][0]
    read = read_source(save(tmp_path / "a.h5", {"train": tree, "valid": tree}))
    assert stored(read) == WITHOUT * 2


def padded(each, first_action=False):
    rows = np.arange(len(each["obs"]))
    return {
        "image": each["obs"],
        "action": [0, *each["actions"]] if first_action else [*each["actions"], 0],
        "reward": [0.0, *each["rewards"]],
        "is_first": rows == 0,
        "is_last": rows == rows[-1],
        "is_terminal": (rows == rows[-1]) & (len(rows) % 2 == 0),
    }


@pytest.mark.parametrize("style", ["dreamer 2", "dreamer 3", "rlds", "exorl"])
@pytest.mark.parametrize("flat", [False, True])
def test_rows_that_are_padded_to_the_final_observation(tmp_path, style, flat):
    trees = [padded(each, style in ("dreamer 2", "exorl")) for each in EPISODES]
    for tree in trees:
        if style == "rlds":
            tree["reward"] = np.roll(tree["reward"], -1)
        if style == "exorl":
            tree |= {"discount": 1.0 - tree.pop("is_terminal"), "observation": tree.pop("image")}
            del tree["is_last"], tree["is_first"]
    if flat and style != "exorl":
        trees = [{key: np.concatenate([tree[key] for tree in trees]) for key in trees[0]}]
    for n, tree in enumerate(trees):
        save(tmp_path / f"20270131T0{n}-abc-9.npz", tree)
    read = read_source(tmp_path)
    assert stored(read) == WITH_FINALS
    assert [each.endings[0] for each in read.episodes] == [1 if length % 2 else 2 for length in LENGTHS]
    assert len(read_source(tmp_path, format_options={"extra_row": "none"}).rows) == LENGTHS.sum() + 6


def test_dreamer_3_chunks_are_joined_as_they_fill(tmp_path):
    trees = [padded(each) | {"stepid": np.zeros((len(each["obs"]), 2), np.uint8)} for each in EPISODES]
    whole = {key: np.concatenate([tree[key] for tree in trees]) for key in trees[0]}
    (tmp_path / "replay").mkdir()
    for written in (3, 9, len(whole["reward"])):
        for number, start in enumerate(range(0, written, 5)):
            rows = min(5, written - start)
            chunk = {
                key: np.resize(each[start : start + rows], (5, *each.shape[1:]))
                for key, each in whole.items()
            }
            successor = f"c{number + 1}" if rows == 5 else "0000"
            path = tmp_path / "replay" / f"20270131T000000F{number:06}-c{number}-{successor}-{rows}.npz"
            path.exists() or save(path, chunk)
        rb.convert(tmp_path / "replay", tmp_path / "out")
    assert stored(read_source(tmp_path / "replay")) == stored(read_source(tmp_path / "out")) == WITH_FINALS


def test_ogbench_flags_its_final_observations(tmp_path):
    trees = [padded(each) for each in EPISODES]
    tree = {
        "observations": joined("obs"),
        "actions": np.concatenate([[*each["actions"], 7] for each in EPISODES]),
        "terminals": np.concatenate([each["is_last"] for each in trees]),
    }
    read = read_source(save(tmp_path / "antmaze.npz", tree))
    assert stored(read) == [
        [(obs, action, None, new) for obs, action, _, new in each] for each in WITH_FINALS
    ]
    assert {each.endings[0] for each in read.episodes} == {Ending.TRUNCATED}


def test_two_axes_over_steps(tmp_path):
    episodes = played(1, 4, shortest=3, longest=3)
    tree = {key: np.array([each[key] for each in episodes]) for key in episodes[0]}
    assert stored(read_source(save(tmp_path / "a.npz", tree))) == transitions(episodes)
    tree |= {"obs": tree["obs"][:, :-1], "dones": np.tile([False, False, True], (4, 1))}
    by_time = {key: np.concatenate([each[:2], each[2:]], axis=1).swapaxes(0, 1) for key, each in tree.items()}
    with pytest.raises(DataError, match=r"rows=episodes.*rows=steps"):
        read_source(save(tmp_path / "a.npz", by_time))
    read = read_source(tmp_path / "a.npz", format_options={"rows": "steps"})
    assert sorted(stored(read)) == transitions(episodes, finals=False)


@pytest.mark.parametrize("cells", ["padded", "vlen"])
def test_aloha_with_compressed_frames_and_a_camera_that_is_absent(tmp_path, cells):
    frames = np.random.default_rng(0).integers(0, 256, (2, 3, 8, 8, 3), np.uint8)
    for n in range(2):
        pngs = [np.frombuffer(encoded(frame[..., ::-1].copy()), np.uint8) for frame in frames[n]]
        tree = {
            "action": np.ones((3, 2)),
            "observations": {"qpos": np.ones((3, 2))},
            "compress_len": np.ones((3, 3)),
        }
        with h5py.File(write_hdf5(tmp_path / f"episode_{n}.hdf5", tree), "a") as file:
            for camera in ["top", "wrist"][: 2 - n]:
                if cells == "padded":
                    file[f"observations/images/{camera}"] = [
                        np.pad(each, (0, 999 - len(each))) for each in pngs
                    ]
                else:
                    array = file.create_dataset(f"observations/images/{camera}", (3,), h5py.vlen_dtype("u1"))
                    for row, each in enumerate(pngs):
                        array[row] = each
    first, second = read_source(tmp_path).episodes
    np.testing.assert_array_equal([each.obs["images"]["top"] for each in (first, second)], frames)
    np.testing.assert_array_equal(first.obs["images"]["wrist"], frames[0])
    assert second.obs["images"]["wrist"].mask.all() and first.rewards.mask.all()


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_container_that_grows_gives_only_its_new_steps(tmp_path, name):
    for stop in (LENGTHS[:2].sum(), LENGTHS[:4].sum() + 1, None):
        save(tmp_path / name, {key: each[:stop] for key, each in LAYOUTS["flags"][0].items()})
        rb.convert(tmp_path / name, tmp_path / "out")
    assert [[step[:3] for step in each] for each in stored(read_source(tmp_path / "out"))] == [
        [step[:3] for step in each] for each in WITHOUT
    ]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("key", ["compressor", "filters"])
def test_zarr_never_unpickles(tmp_path, key):
    store = save(tmp_path / "a.zarr", LAYOUTS["flags"][0])
    codec, described = numcodecs.Pickle().get_config(), store / "action" / ".zarray"
    changes = {"compressor": None, key: codec if key == "compressor" else [codec]}
    described.write_text(json.dumps(json.loads(described.read_text()) | changes))
    (store / "action" / "0").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(DataError, match="'pickle', which is never run"):
        read_source(store)
    assert not (tmp_path / "ran").exists()


def test_zarr_chunks_that_are_not_there(tmp_path):
    store = save(tmp_path / "a.zarr", LAYOUTS["flags"][0])
    (store / "obs" / "1.0").unlink()
    assert warned(read_source(store), "obs lacks 1 of its")
    zarr.open_group(store).create_array("more", shape=(10**12,), chunks=(1000,), dtype="u1")
    with pytest.raises(DataError, match="more declares 1,000,000,000 chunks"):
        read_source(store)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("a.h5", ""),
        ("a.npz", ""),
        ("a.zarr.zip", ""),
        ("a.zarr", "data/obs/.zarray"),
        ("v3.zarr", "data/obs/c/0/0"),
    ],
)
def test_mutations(tmp_path, monkeypatch, name, part):
    monkeypatch.setattr(isolation, "STALL_SECONDS", 1.0)
    path = save(tmp_path / name, LAYOUTS["ends" if "zarr" in name else "groups"][0])
    outcomes = read_damaged(path, path / part, 20)
    assert outcomes["refused"] and sum(outcomes.values()) == 20


@pytest.mark.parametrize(
    "name", ["a.h5", "a.npz", "a.parquet", "a.csv", "a.xlsx", "a.json", "a.arrow", "a.zarr.zip"]
)
def test_a_git_lfs_pointer_is_called_that(tmp_path, name):
    (tmp_path / name).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    )
    (tmp_path / "README.md").write_text("About the data.")
    with pytest.raises(DataError, match=f"{name}.*git lfs pull"):
        read_source(tmp_path)
