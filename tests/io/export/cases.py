"""Episodes played by a plain Gymnasium loop, and readers of exports that use none of our code."""

import base64
import copy
import json
import pickle
from pathlib import Path

import gymnasium as gym
import h5py
import lz4.frame
import msgpack
import msgpack_numpy
import numpy as np
import pyarrow.parquet as pq

from rollbeam.episodes.batch import build_episodes
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.nests import map_nest
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.export.build import ExportBuilder
from tests.support import envs
from tests.support.datasets import write

FORMATS = ("rllib-rows", "rllib-episodes", "minari", "d4rl", "jsonl")


def large_image():
    """Large enough for Minari to call it an image."""
    return envs.image(32)


ENVS = {"nested": envs.nested, "image": large_image, "cartpole": lambda: gym.make("CartPole-v1")}


def stack(values, space):
    if isinstance(space, gym.spaces.Dict):
        return {key: stack([value[key] for value in values], space[key]) for key in space}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(stack([value[i] for value in values], member) for i, member in enumerate(space))
    return np.array(values, object if isinstance(space, gym.spaces.Text) else space.dtype)


def rows_of(nest, rows):
    return map_nest(lambda leaf: leaf[rows], nest)


def play(env, count):
    """Episodes under Minari's names, each with one more observation than it has actions."""
    env.action_space.seed(0)
    played = []
    for seed in range(count):
        observations, steps = [copy.deepcopy(env.reset(seed=seed)[0])], []
        while not steps or not any(steps[-1][2:]):
            action = env.action_space.sample()
            obs, *outcome, _ = env.step(copy.deepcopy(action))
            observations.append(copy.deepcopy(obs))
            steps.append((action, *outcome))
        actions, rewards, terminations, truncations = zip(*steps, strict=True)
        played.append(
            {
                "observations": stack(observations, env.observation_space),
                "actions": stack(actions, env.action_space),
                "rewards": np.array(rewards, float),
                "terminations": np.array(terminations),
                "truncations": np.array(truncations),
            }
        )
    return played


def joined(nests):
    return map_nest(lambda *parts: np.concatenate(parts), *nests)


def as_batch(played, env, **changes):
    arguments = {
        "ids": [f"e{number}" for number in range(len(played))],
        "lengths": [len(each["rewards"]) for each in played],
        "endings": [each["terminations"][-1] + 2 * each["truncations"][-1] for each in played],
        "obs": joined(rows_of(each["observations"], slice(-1)) for each in played),
        "new_obs": joined(rows_of(each["observations"], slice(1, None)) for each in played),
        "actions": joined(each["actions"] for each in played),
        "rewards": joined(each["rewards"] for each in played),
        "spaces": {"obs": from_gymnasium(env.observation_space), "actions": from_gymnasium(env.action_space)},
    }
    return build_episodes(**arguments | changes)


def write_in_pieces(path, batch, rows=7):
    """A commit for every few rows, so that episodes lie across files."""
    for start in range(0, batch.num_steps, rows):
        write(path, [batch.slice_rows(start, min(start + rows, batch.num_steps))])
    return path


def assert_same(found, expected, *, dtypes=True):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key], dtypes=dtypes)
    elif isinstance(expected, tuple | list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, dtypes=dtypes)
    elif np.asarray(expected).dtype.kind in "OU":
        assert np.asarray(found).tolist() == np.asarray(expected).tolist()
    else:
        np.testing.assert_array_equal(found, expected, strict=dtypes)
        assert np.shape(found) == np.shape(expected)


def data_files(folder):
    return sorted(Path(folder, "data").iterdir())


def read_group(node):
    if isinstance(node, h5py.Dataset):
        return node.asstr()[:] if node.dtype == object else node[:]
    if "_index_0" in node:
        return tuple(read_group(node[f"_index_{i}"]) for i in range(len(node)))
    return {key: read_group(member) for key, member in node.items()}


def read_d4rl(path):
    with h5py.File(path if path.is_file() else path / "data" / "dataset.hdf5") as file:
        return read_group(file)


def read_minari(folder):
    with h5py.File(folder / "data" / "main_data.hdf5") as file:
        return [read_group(file[f"episode_{number}"]) for number in range(len(file))]


def read_jsonl(path):
    files = [path] if path.is_file() else data_files(path)
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def read_rllib_episodes(folder):
    cells = pq.read_table(folder)["item"].to_pylist()
    return [msgpack.unpackb(cell, object_hook=msgpack_numpy.decode) for cell in cells]


def unpacked(cell):
    return pickle.loads(lz4.frame.decompress(base64.b64decode(cell)))


def rewards_in(path, to):
    """Every step's reward, in the export's order."""
    if to == "minari":
        return [reward for episode in read_minari(path) for reward in episode["rewards"]]
    if to == "rllib-episodes":
        return [reward for state in read_rllib_episodes(path) for reward in state["rewards"]["data"]]
    if to == "jsonl":
        return [row["rewards"] for row in read_jsonl(path)]
    return read_d4rl(path)["rewards"].tolist() if to == "d4rl" else pq.read_table(path)["rewards"].to_pylist()


def build(source, options):
    """The export of a dataset, staged but not published."""
    builder = ExportBuilder.of(options)
    return builder.combine(map(builder.write, builder.plan(source, CommitLog(source).state)), lambda *_: {})
