"""Files that other libraries save themselves, or that their own loaders read too."""

import json

import h5py
import numpy as np
import pytest

from rollbeam.episodes.batch import Ending
from tests.support.array_files import write_hdf5
from tests.support.layouts import played, stored, transitions
from tests.support.peers import open_peer, peer_python
from tests.support.sources import read_source

pytestmark = pytest.mark.peers
EPISODES = played(0, 12)
ENDINGS = [Ending.TERMINATED, Ending.TRUNCATED] * 6


def ask(name, path, environment=".venv-peers"):
    path.with_name(f"{path.name}.json").write_text(json.dumps(EPISODES))
    with open_peer(peer_python(environment)) as run:
        return run("save_layouts.py", name, path)


def test_d3rlpy(tmp_path):
    ask("d3rlpy", tmp_path / "a.h5", ".venv-d3rlpy")
    read = read_source(tmp_path / "a.h5")
    assert [each.endings[0] for each in read.episodes] == ENDINGS
    for found, each in zip(read.episodes, EPISODES, strict=True):
        assert found.obs[0].tolist() == each["obs"][:-1] and found.obs[1].shape == (len(each["actions"]), 1)
        assert (found.actions.tolist(), found.rewards.tolist()) == (each["actions"], each["rewards"])


@pytest.mark.parametrize(
    ("name", "file", "environment"),
    [("sb3", "a.npz", ".venv-peers"), ("hugging_face", "saved", ".venv-lerobot")],
)
def test_buffers_and_saved_datasets(tmp_path, name, file, environment):
    ask(name, tmp_path / file, environment)
    read = read_source(tmp_path / file)
    assert stored(read) == transitions(EPISODES) and [each.endings[0] for each in read.episodes] == ENDINGS


@pytest.mark.parametrize("name", ["dreamer_2", "dreamer_3"])
def test_dreamer(tmp_path, name):
    ask(name, tmp_path / "replay")
    read = read_source(tmp_path / "replay")
    expected = [[(obs, [action], *rest) for obs, action, *rest in each] for each in transitions(EPISODES)]
    assert sorted(zip(stored(read), (each.endings[0] for each in read.episodes), strict=True)) == list(
        zip(expected, ENDINGS, strict=True)
    )


def test_ogbench(tmp_path):
    np.savez_compressed(
        path := tmp_path / "maze.npz",
        observations=np.concatenate([each["obs"] for each in EPISODES]),
        actions=np.concatenate([[*each["actions"], 7] for each in EPISODES])[:, None] / 4,
        terminals=np.concatenate([np.arange(len(each["obs"])) == len(each["actions"]) for each in EPISODES]),
    )
    theirs, ours = ask("ogbench", path), read_source(path).rows.to_pydict()
    assert [ours[name] for name in ("obs", "actions", "new_obs", "truncateds")] == [
        theirs[name] for name in ("observations", "actions", "next_observations", "terminals")
    ]


def test_robomimic(tmp_path):
    demos = {
        f"demo_{number}": {
            "obs": {"pos": np.array(each["obs"][:-1])},
            "next_obs": {"pos": np.array(each["obs"][1:])},
            "states": np.zeros((len(each["actions"]), 5)),
            "actions": np.array(each["actions"], float)[:, None],
            "rewards": np.array(each["rewards"]),
            "dones": np.arange(len(each["actions"])) > 1,
        }
        for number, each in enumerate(EPISODES)
    }
    with h5py.File(write_hdf5(tmp_path / "a.hdf5", {"data": demos}), "a") as file:
        file["mask/train"] = np.array(list(demos), "S")
        for demo in file["data"].values():
            demo.attrs["num_samples"] = len(demo["actions"])
    ours = [
        [obs["pos"], action, reward, new["pos"]]
        for each in stored(read_source(tmp_path / "a.hdf5"))
        for obs, action, reward, new in each
    ]
    assert ours == ask("robomimic", tmp_path / "a.hdf5")["steps"]


def test_aloha_frames_have_the_colours_that_opencv_gives_back(tmp_path):
    answer = ask("opencv", path := tmp_path / "episode_0.hdf5", ".venv-lerobot")
    images = {"top": np.array(answer["cells"], np.uint8)}
    write_hdf5(
        path, {"action": np.ones((3, 2)), "observations": {"images": images}, "compress_len": np.ones((1, 3))}
    )
    [episode] = read_source(path).episodes
    np.testing.assert_array_equal(episode.obs["images"]["top"], answer["frames"])


def test_a_workbook_with_formulas(tmp_path):
    ask("xlsxwriter", tmp_path / "a.xlsx")
    assert sorted(stored(read_source(tmp_path / "a.xlsx"))) == transitions(EPISODES, finals=False)


def test_vowpal_wabbit(tmp_path):
    lines = [
        {
            "_label_cost": -float(n),
            "_label_probability": 0.25 * (1 + n % 2),
            "_label_Action": n % 3 + 1,
            "_labelIndex": n % 3,
            "EventId": f"e{n}",
            "a": [(n + k) % 3 + 1 for k in range(3)],
            "c": {"User": {"hour": n}, "_multi": [{"Item": {"k": k}} for k in "abc"]},
            "p": [0.25 * (1 + n % 2), 0.25, 0.5 - 0.25 * (n % 2)],
        }
        for n in range(6)
    ]
    (path := tmp_path / "log.json").write_text("".join(json.dumps(line) + "\n" for line in lines))
    ours = [
        [row["actions"], -row["rewards"], np.exp(row["action_logp"])]
        for row in read_source(path).rows.to_pylist()
    ]
    np.testing.assert_allclose(ours, ask("vowpal_wabbit", path)["labels"])
