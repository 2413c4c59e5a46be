"""The three environments, and their episodes from a plain Gymnasium loop that owes nothing to Rollbeam.

The factories also serve the command line: `rollbeam record benchmarks.peers.tasks:pong DATASET --steps 5000`.
`python -m benchmarks.peers.tasks` makes the episodes ahead of time.
"""

import itertools
import random
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import gymnasium as gym
import numpy as np

CACHE = Path(__file__).resolve().parents[2] / "build" / "benchmarks" / "episodes"
SEED = 0
Rows = dict[str, np.ndarray]


def cartpole() -> gym.Env:
    return gym.make("CartPole-v1")


def halfcheetah() -> gym.Env:
    return gym.make("HalfCheetah-v5")


def pong() -> gym.Env:
    """Four stacked 84 x 84 grey frames, as Atari agents usually see them."""
    import ale_py

    gym.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    frames = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(frames, 4)


FACTORIES = {"cartpole": cartpole, "halfcheetah": halfcheetah, "pong": pong}
# As the command line takes them. Only an id gives CartPole's own vector implementation.
ENVS = {"cartpole": "CartPole-v1", "halfcheetah": "HalfCheetah-v5", "pong": f"{__name__}:pong"}
TITLES = {"cartpole": "CartPole", "halfcheetah": "HalfCheetah", "pong": "Pong"}
CACHED_STEPS = {"cartpole": 2_000_000, "halfcheetah": 400_000, "pong": 30_000}


def spaces(task: str) -> tuple[gym.Space, gym.Space]:
    """The observation and action spaces without the simulators, which the peers' environments lack."""
    if task == "halfcheetah":
        return gym.spaces.Box(-np.inf, np.inf, (17,), np.float64), gym.spaces.Box(-1, 1, (6,), np.float32)
    if task == "pong":
        return gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)
    env = cartpole()
    return env.observation_space, env.action_space


@dataclass(frozen=True)
class Source:
    """Whole episodes end to end. An episode of T steps has T + 1 observations."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def episodes(self, start: int, stop: int) -> "Source":
        first, last = self.offsets[start], self.offsets[stop]
        return Source(
            self.observations[first + start : last + stop],
            self.actions[first:last],
            self.rewards[first:last],
            self.lengths[start:stop],
            self.terminated[start:stop],
            self.truncated[start:stop],
        )

    def __iter__(self) -> Iterator["Source"]:
        return (self.episodes(index, index + 1) for index in range(len(self)))

    def prefix(self, steps: int) -> "Source":
        """The fewest leading episodes that hold this many steps, or all."""
        return self.episodes(0, min(int(np.searchsorted(self.offsets, steps)), len(self)))

    def batches(self, steps: int) -> list["Source"]:
        """Runs of whole episodes, each of about this many steps."""
        starts = np.searchsorted(self.offsets, np.arange(0, self.steps, steps))
        edges = np.unique([*starts, len(self)])
        return [self.episodes(start, stop) for start, stop in itertools.pairwise(edges)]

    def ids(self) -> list[str]:
        """As long and as random as RLlib's own, and the same for any prefix."""
        digits = random.Random(SEED)
        return [f"{digits.getrandbits(128):032x}" for _ in range(len(self))]

    def rows(self, position: np.ndarray | None = None) -> Rows:
        """The steps at these positions, or all. `episode` counts from 0."""
        position = np.arange(self.steps) if position is None else position
        episode = np.searchsorted(self.offsets, position, side="right") - 1
        t = position - self.offsets[episode]
        last = t == self.lengths[episode] - 1
        return {
            "episode": episode,
            "t": t,
            "obs": self.observations[position + episode],
            "actions": self.actions[position],
            "rewards": self.rewards[position],
            "new_obs": self.observations[position + episode + 1],
            "terminateds": last & self.terminated[episode],
            "truncateds": last & self.truncated[episode],
        }


def play(env: gym.Env, steps: int, seed: int = SEED) -> Source:
    """Whole episodes of random actions, until there are this many steps."""
    env.action_space.seed(seed)
    observations, actions, rewards, endings = [], [], [], []
    while len(rewards) < steps:
        observation, _ = env.reset(seed=None if endings else seed)
        observations.append(np.array(observation))
        began, terminated, truncated = len(rewards), False, False
        while not (terminated or truncated):
            actions.append(env.action_space.sample())
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(np.array(observation))
            rewards.append(reward)
        endings.append((len(rewards) - began, terminated, truncated))
    columns = map(np.array, zip(*endings, strict=True))
    return Source(np.array(observations), np.array(actions), np.array(rewards, np.float64), *columns)


def load(task: str, steps: int | None = None) -> Source:
    """The task's episodes, or a prefix of them, mapped from the cache. The first call plays them."""
    folder = CACHE / f"{task}-{CACHED_STEPS[task]}-{SEED}"
    if not folder.exists():
        _make(task, folder)
    arrays = (np.asarray(np.load(folder / f"{field.name}.npy", mmap_mode="r")) for field in fields(Source))
    return Source(*arrays).prefix(steps or CACHED_STEPS[task])


def _make(task: str, folder: Path) -> None:
    with FACTORIES[task]() as env:
        if (env.observation_space, env.action_space) != spaces(task):
            raise SystemExit(f"{task} has other spaces than `spaces` in {__file__} gives. Update them.")
        source = play(env, CACHED_STEPS[task])
    CACHE.mkdir(parents=True, exist_ok=True)
    unfinished = Path(tempfile.mkdtemp(dir=CACHE))
    try:
        for field in fields(Source):
            np.save(unfinished / f"{field.name}.npy", getattr(source, field.name))
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


if __name__ == "__main__":
    for name, title in TITLES.items():
        made = load(name)
        print(f"{title}: {len(made):,} episodes, {made.steps:,} steps")
