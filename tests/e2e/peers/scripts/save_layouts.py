"""Usage: save_layouts.py NAME PATH. Has a library save or load the episodes in PATH.json, in its own way."""

import json
import runpy
import sys
import types
from pathlib import Path

import numpy as np

LIBRARIES = Path(__file__).resolve().parents[4] / ".tools" / "layouts"


def d3rlpy(path, episodes):
    from d3rlpy.dataset import Episode, dump

    saved = [
        Episode(
            observations=[np.array(each["obs"][:-1]), np.array(each["obs"][:-1])[:, :1]],
            actions=np.array(each["actions"])[:, None],
            rewards=np.array(each["rewards"])[:, None],
            terminated=number % 2 == 0,
        )
        for number, each in enumerate(episodes)
    ]
    with open(path, "w+b") as file:
        dump(saved, file)


def sb3(path, episodes):
    from gymnasium import spaces
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(999, spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(4), "cpu")
    for number, each in enumerate(episodes):
        for t, (action, reward) in enumerate(zip(each["actions"], each["rewards"], strict=True)):
            done = t + 1 == len(each["actions"])
            infos = [{"TimeLimit.truncated": done and number % 2 == 1}]
            buffer.add(*map(np.array, (each["obs"][t], each["obs"][t + 1], action, reward, done)), infos)
    names = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
    np.savez(path, **{name: getattr(buffer, name)[: buffer.pos] for name in names})


def hugging_face(path, episodes):
    import datasets

    columns = {name: [each[name] for each in episodes] for name in ("obs", "actions", "rewards")}
    columns["terminated"] = [number % 2 == 0 for number in range(len(episodes))]
    datasets.DatasetDict(train=datasets.Dataset.from_dict(columns)).save_to_disk(
        path, num_shards={"train": 2}
    )
    datasets.load_from_disk(path).map(dict)  # It leaves a cache file among the shards.


class Replayed:
    """Plays the episodes as an environment of Dreamer's does, and gives their actions as a policy."""

    def __init__(self, episodes):
        self.episodes, self.number, self.t = episodes, -1, 0
        self.act_space = {"action": types.SimpleNamespace(shape=(1,), dtype=np.float32)}

    def __len__(self):
        return 1

    def reset(self):
        self.number, self.t = self.number + 1, 0
        return self.seen()

    def step(self, action):
        self.t += 1
        return self.seen()

    def seen(self):
        each = self.episodes[self.number]
        is_last = self.t == len(each["actions"])
        flags = {"is_first": not self.t, "is_last": is_last, "is_terminal": is_last and self.number % 2 == 0}
        return {"vector": np.array(each["obs"][self.t]), "reward": [0.0, *each["rewards"]][self.t], **flags}

    def act(self, obs, state):
        return {"action": np.array([[[*self.episodes[self.number]["actions"], 9][self.t]]], float)}, state


def dreamer_2(path, episodes):
    sys.modules["tensorflow"] = types.ModuleType("tensorflow")  # Only its batches need it.
    common, env = LIBRARIES / "dreamerv2" / "common", Replayed(episodes)
    driver = runpy.run_path(str(common / "driver.py"))["Driver"]([env])
    replay = runpy.run_path(str(common / "replay.py"))["Replay"](Path(path))
    driver.on_step(replay.add_step)
    driver.on_reset(replay.add_step)
    driver(env.act, episodes=len(episodes))


def dreamer_3(path, episodes):
    sys.path.append(str(LIBRARIES / "dreamerv3"))
    import embodied

    class Batched(Replayed):
        def step(self, action):
            is_over = self.number < 0 or self.seen()["is_last"]
            return {
                key: np.array([cell])
                for key, cell in (self.reset() if is_over else super().step(action)).items()
            }

    env, replay = Batched(episodes), embodied.replay.Uniform(2, directory=path, chunks=7)
    driver = embodied.Driver(env)
    driver.on_step(replay.add)
    driver(env.act, episodes=len(episodes) - 2)
    replay.save(wait=True)
    driver(env.act, episodes=2)
    replay.save(wait=True)


def ogbench(path, episodes):
    sys.modules["ogbench"] = package = types.ModuleType("ogbench")  # Without registering its environments.
    package.__path__ = [str(LIBRARIES / "ogbench")]
    from ogbench.utils import load_dataset

    return {name: values.tolist() for name, values in load_dataset(path).items()}


def robomimic(path, episodes):
    from robomimic.utils import dataset, obs_utils

    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": ["pos"]}})
    steps = dataset.SequenceDataset(path, ("pos",), ("actions", "rewards"), hdf5_cache_mode=None)
    rows = [steps[row] for row in range(len(steps))]
    return {
        "steps": [
            [
                each[0].tolist()
                for each in (row["obs"]["pos"], row["actions"], row["rewards"], row["next_obs"]["pos"])
            ]
            for row in rows
        ]
    }


def opencv(path, episodes):
    """As ALOHA's recorder encodes frames, and as its loader decodes them."""
    import cv2

    frames = (
        np.zeros((3, 32, 32, 3), np.uint8)
        + np.array([[200, 90, 10], [0, 50, 250], [9, 9, 99]], np.uint8)[:, None, None]
    )
    cells = [cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for frame in frames]
    padded = np.array([np.pad(cell, (0, 2000 - len(cell))) for cell in cells])
    return {"cells": padded.tolist(), "frames": [cv2.imdecode(cell, 1).tolist() for cell in padded]}


def xlsxwriter(path, episodes):
    from xlsxwriter import Workbook

    with Workbook(path) as book:
        sheet, row = book.add_worksheet(), 1
        sheet.write_row(0, 0, ["Episode", "Obs 0", "Obs 1", "Action", "Reward", "Done"])
        for number, each in enumerate(episodes):
            for t, (action, reward) in enumerate(zip(each["actions"], each["rewards"], strict=True)):
                sheet.write_row(row, 0, [number, *each["obs"][t], action])
                sheet.write_formula(row, 4, f"={reward}+0", None, reward)
                sheet.write_boolean(row, 5, t + 1 == len(each["actions"]))
                row += 1


def vowpal_wabbit(path, episodes):
    """The position, cost and probability of each decision's action, as Vowpal Wabbit parses them."""
    import vowpalwabbit

    workspace, labels = vowpalwabbit.Workspace("--cb_explore_adf --dsjson --quiet"), []
    for line in Path(path).read_text().splitlines():
        _, *actions = workspace.parse(line)
        for position, example in enumerate(actions):
            labels += [[position, cost.cost, cost.probability] for cost in example.get_label().costs]
    return {"labels": labels}


if __name__ == "__main__":
    name, path = sys.argv[1:]
    sys.path.append(str(LIBRARIES))
    print(
        json.dumps(
            {"name": name} | (globals()[name](path, json.loads(Path(f"{path}.json").read_text())) or {})
        )
    )
