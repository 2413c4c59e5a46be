"""Small environments with awkward habits. Each factory works as `tests.support.envs:NAME`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class Nested(gym.Env):
    """Every kind of space, with observations that depend on each part of the action."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            position=spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
            parts=spaces.Tuple(
                (spaces.Discrete(5, start=-2), spaces.Dict(flags=spaces.MultiBinary(3), word=spaces.Text(8)))
            ),
            counts=spaces.MultiDiscrete([4, 6], start=[1, -1]),
        )
        self.action_space = spaces.Dict(
            push=spaces.Box(0.5, 2.0, (3,), np.float32),
            choices=spaces.Tuple((spaces.Discrete(3, start=4), spaces.MultiBinary(3))),
            dials=spaces.MultiDiscrete([2, 3], start=[1, 0]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=(2, 3))
        return self.observe(0, np.zeros(3, np.int8), [1, 0]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        choice, flags = action["choices"]
        self.position += action["push"] * self.np_random.normal()
        obs = self.observe(int(choice) - 5, flags, action["dials"])
        return obs, float(self.position.sum()), bool(self.np_random.random() < 0.15), False, {}

    def observe(self, choice, flags, dials):
        word = "".join(self.np_random.choice(list("abc"), self.np_random.integers(1, 8)))
        parts = (choice, {"flags": flags, "word": word})
        return {"position": self.position, "parts": parts, "counts": np.array(dials)}


class Image(gym.Env):
    """Draws into one frame that it returns each time, and scribbles on the action that it was given."""

    def __init__(self, size=24, length=None):
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.frame, self.length = np.zeros((size, size, 3), np.uint8), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame[:] = self.np_random.integers(256, size=self.frame.shape[1:])
        self.left = self.length or int(self.np_random.integers(1, 12))
        return self.frame, {}

    def step(self, action):
        row, column = ((action + 1) / 2 * (len(self.frame) - 1)).astype(int)
        self.frame[row, column:] = self.np_random.integers(256)
        reward = float(action[0])
        action[:] = 0
        self.left -= 1
        return self.frame, reward, self.left == 0, False, {"left": self.left}


class Countdown(gym.Env):
    """Observes `[t, length]` and pays `t + 1`. Each episode's length is drawn from `lengths`."""

    def __init__(self, lengths=(1, 2, 5, 9), api_token=None):
        self.observation_space = spaces.Box(0, 2**20, (2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.lengths[self.np_random.integers(len(self.lengths))]
        return self.observe(), {"from_reset": True}

    def step(self, action):
        self.t += 1
        info = {"t": self.t, "odd": {"half": self.t / 2}} if self.t % 2 else {"t": self.t}
        return self.observe(), float(self.t), self.t == self.length, False, info

    def observe(self):
        return np.array([self.t, self.length], np.float32)


class Failing(Countdown):
    """Goes wrong at step `at` of its episode number `episode`: it raises, or returns `change(result)`."""

    def __init__(self, at=3, episode=0, change=None):
        super().__init__(lengths=(at + 3,))
        self.at, self.resets_left, self.change = at, episode + 1, change

    def reset(self, *, seed=None, options=None):
        self.resets_left -= 1
        return super().reset(seed=seed)

    def step(self, action):
        result = super().step(action)
        if self.resets_left or self.t != self.at + 1:
            return result
        if self.change is None:
            raise RuntimeError("the simulator lost its licence")
        return self.change(result)


def nested():
    return gym.wrappers.TimeLimit(Nested(), 8)


def image(size=24, length=None):
    return Image(size, length)


def camera(length=None):
    """Observations large enough that a recording copies each only once."""
    env = Image(40, length)
    space = spaces.Dict(
        {"pixels": env.observation_space, "more": spaces.Tuple([spaces.Text(3), spaces.Discrete(256)])}
    )

    def observe(frame):
        return {"pixels": frame, "more": (str(frame[-1, -1, 0]), int(frame[0, 0, 0]))}

    return gym.wrappers.TransformObservation(env, observe, space)


def countdown(lengths=(1, 2, 5, 9), limit=None, api_token=None):
    env = Countdown(lengths)
    return env if limit is None else gym.wrappers.TimeLimit(env, limit)


def failing(at=3, episode=0, change=None):
    return Failing(at, episode, change)


def graph():
    env = Countdown()
    env.observation_space = spaces.Dict(map=spaces.Graph(spaces.Discrete(2), None))
    return env


def vector(of="countdown", mode="NextStep", count=3, **kwargs):
    """`count` of the environment named `of`, returning one observation buffer that it overwrites."""
    makers = [lambda: globals()[of](**kwargs)] * count
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode(mode))
