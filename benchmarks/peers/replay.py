"""Replays a recording's actions as docs/recording.md describes, and compares every row."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.peers.checks import VALUES, MismatchError, check_values
from benchmarks.peers.parquet_rows import stored_rows
from benchmarks.peers.tasks import FACTORIES, Rows

# An id's item, slot and count, packed into one number that sorts in that order.
_ITEM, _SLOT = 1 << 40, 1 << 20


def check_replay(dataset: Path, task: str) -> int:
    """Returns the number of rows."""
    origin = json.loads(min((dataset / "_commits").glob("0*.json")).read_text())["origin"]
    groups = list(stored_rows(dataset, task, _number))
    rows = {name: np.concatenate([group.pop(name) for group in groups]) for name in list(groups[0])}
    order = np.lexsort((rows["t"], rows["episode"]))
    unit = rows["episode"][order] // (_ITEM if origin["own_vector"] else _SLOT)
    for chosen in np.split(order, np.flatnonzero(np.diff(unit)) + 1):
        found = {name: column[chosen] for name, column in rows.items()}
        item, slot = divmod(int(found["episode"][0]) // _SLOT, _ITEM // _SLOT)
        seed = origin["first_seed"] + item * origin["slots"]
        _check_whole(found)
        if origin["own_vector"]:
            env = gym.make_vec(origin["env"], origin["slots"], "vector_entry_point")
            replayed = _replay_vector(env, seed, found)
        else:
            env = FACTORIES[task]()
            replayed = _replay_plain(env, seed + slot, found["actions"])
        env.close()
        check_values(found, found | replayed)
    return len(order)


def _number(ids: pa.Array) -> np.ndarray:
    parts = pc.split_pattern(ids, "-")
    item, slot, count = (pc.list_element(parts, index).cast(pa.int64()).to_numpy() for index in (1, 2, 3))
    return item * _ITEM + slot * _SLOT + count


def _check_whole(rows: Rows) -> None:
    ended = rows["terminateds"] | rows["truncateds"]
    following = np.where(ended, 0, rows["t"] + 1)
    if rows["t"][0] or not ended[-1] or (rows["t"][1:] != following[:-1]).any():
        raise MismatchError("an episode has a missing or repeated step, or no end.")
    if ((np.diff(rows["episode"]) != 0) != ended[:-1]).any():
        raise MismatchError("an id changes elsewhere than at an episode's end.")


def _replay_plain(env: gym.Env, seed: int, actions: np.ndarray) -> Rows:
    steps = []
    obs, _ = env.reset(seed=seed)
    for action in actions:
        new_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, reward, new_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else new_obs
    return dict(zip(VALUES, map(np.array, zip(*steps, strict=True)), strict=True))


def _replay_vector(env: gym.vector.VectorEnv, seed: int, rows: Rows) -> Rows:
    """For next-step autoreset and an idle action of 0, as CartPole has."""
    slot, count = divmod(rows["episode"] % _ITEM, _SLOT)
    # Each earlier episode of the slot took one more step, to reset.
    tick = np.arange(len(slot)) - np.searchsorted(slot, slot) + count
    actions = np.zeros((tick.max() + 1, env.num_envs), np.int64)
    actions[tick, slot] = rows["actions"]
    first = np.array(env.reset(seed=seed)[0])
    outcomes = [[np.array(value) for value in env.step(step)[:4]] for step in actions]
    new_obs, rewards, terminateds, truncateds = map(np.array, zip(*outcomes, strict=True))
    obs = np.concatenate([first[None], new_obs])
    return {
        name: values[tick, slot]
        for name, values in zip(
            VALUES, (obs, actions, rewards, new_obs, terminateds, truncateds), strict=True
        )
    }
