"""An independent record of what environments did, and the dataset's rows in the same form."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollbeam as rb
from rollbeam.episodes.nests import map_nest
from tests.support.frames import read_raw


def plain(value):
    if isinstance(value, dict):
        return {key: plain(value[key]) for key in sorted(value)}
    if isinstance(value, tuple):
        return [plain(member) for member in value]
    return np.asarray(value).tolist()


class Witness(gym.Wrapper):
    """Sits right on a plain environment, so it sees each real reset and step and nothing else."""

    def __init__(self, env, episodes):
        super().__init__(env)
        self.episodes = episodes

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        self.seen, self.steps = plain(obs), []
        self.episodes.append(self.steps)
        return obs, info

    def step(self, action):
        chosen = plain(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps.append([self.seen, chosen, float(reward), plain(obs), bool(terminated), bool(truncated)])
        self.seen = plain(obs)
        return obs, reward, terminated, truncated, info


def as_set(episodes):
    return sorted((steps for steps in episodes if steps), key=repr)


def recorded(path):
    episodes = []
    for episode in rb.open_dataset(path).episodes():
        assert episode.t.tolist() == list(range(episode.num_steps))
        columns = episode.obs, episode.actions, episode.rewards, episode.new_obs
        steps = [
            [*(plain(map_nest(lambda leaf, t=t: leaf[t], column)) for column in columns), False, False]
            for t in range(episode.num_steps)
        ]
        steps[-1][-2:] = bool(episode.terminated[0]), bool(episode.truncated[0])
        episodes.append(steps)
    return as_set(episodes)


def rows(path):
    """Every row that a plain Parquet reader finds."""
    files = sorted(Path(path).glob("data/*.parquet"))
    found = [row for file in files for row in read_raw(file).to_pylist()]
    assert len({(row["eps_id"], row["t"]) for row in found}) == len(found)
    return found


def counted(path):
    """The rewards of `Counter`'s steps, each of which is unique."""
    return sorted(int(row["rewards"]) for row in rows(path))


class Counter(gym.Env):
    """Pays `start`, `start + 1`... over all its episodes, and observes how many steps it has taken."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, start=0, length=7):
        self.count, self.length = start, length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.array([self.count], float), {}

    def step(self, action):
        self.count += 1
        self.t += 1
        return np.array([self.count], float), float(self.count - 1), self.t == self.length, False, {}


def play(env, steps, *, reset=True):
    if reset:
        env.reset()
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
