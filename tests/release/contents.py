"""What the stored datasets hold, as formulas. Each value follows from its episode and step alone."""

import hashlib

import gymnasium as gym
import numpy as np
from gymnasium import spaces

OBSERVATIONS = spaces.Dict(
    {
        "scalar": spaces.Box(-np.inf, np.inf, (), np.float64),
        "vector": spaces.Box(np.float32([-9, -8, -7]), np.inf),
        "half": spaces.Box(0, 99, (2, 2), np.float16),
        "image": spaces.Box(0, 255, (10, 10, 3), np.uint8),
        "choice": spaces.Discrete(50, start=-5),
        "dials": spaces.MultiDiscrete([[3, 4], [5, 6]]),
        "switches": spaces.MultiBinary(3),
        "word": spaces.Text(8, charset="é0123456789"),
        "pair": spaces.Tuple([spaces.Discrete(2), spaces.Dict({"on": spaces.Box(0, 1, (2,), bool)})]),
    }
)
ACTIONS = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,), np.float32)])
LENGTHS = (3, 1, 4)


def observation(episode, t):
    n = 10 * episode + t
    return {
        "scalar": np.array([n / 3, -0.0, np.inf][min(t, 2)]),
        "vector": np.float32([n, n / 7, -t]),
        "half": np.float16([[n, 0.5], [t, 1]]),
        "image": ((np.arange(300) + n) % 256).astype(np.uint8).reshape(10, 10, 3),
        "choice": np.int64(n - 5),
        "dials": n % np.array([[3, 4], [5, 6]]),
        "switches": np.int8([n % 2, t % 2, 1]),
        "word": f"é{n}",
        "pair": (np.int64(t % 2), {"on": np.array([t > 0, episode > 0])}),
    }


def action(episode, t):
    return np.int64((episode + t) % 3), np.float32([t / 8, -episode / 4])


def outputs(episode, t):
    return {"action_logp": -0.25 * (t + 1), "state_out": {"h": np.float32([episode, t])}}


def info(episode, t):
    return {"at": (episode, t), "sensor": np.float32([t, np.nan]), "raw": b"\x00"}


class EverySpace(gym.Env):
    """Episode 0 terminates, episode 1 is truncated, and episode 2 does not end."""

    observation_space, action_space = OBSERVATIONS, ACTIONS
    episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return observation(self.episode, 0), {}

    def step(self, _):
        episode, t = self.episode, self.t
        self.t += 1
        last = self.t == LENGTHS[episode]
        ends = last and episode == 0, last and episode == 1
        return observation(episode, t + 1), episode + t / 2, *ends, info(episode, t)


STACKED_LENGTHS = (70, 2)
FILMED = 15


def stacks(episode, t):
    """Four frames of a dot on a still scene, stacked on either axis, and a noisy camera."""
    scene = (np.arange(64 * 64) ** 2 % 251).astype(np.uint8)
    seen = [np.where(np.arange(64 * 64) == 7 * max(n, 0) + episode, 255, scene) for n in range(t - 3, t + 1)]
    frames = np.array(seen).reshape(4, 64, 64)
    noise = np.frombuffer(hashlib.shake_128(bytes([episode, t])).digest(300), np.uint8).reshape(10, 10, 3)
    return {"camera": noise, "first": frames, "last": frames[::-1].transpose(1, 2, 0)}


HOURS = 22  # One commit each, which is enough for a checkpoint.


def logged_steps(hour):
    """Each hour's file ends one episode and begins the next. A column appears in the last hours."""
    later = {"vf_preds": hour / 2} if hour >= 20 else {}
    steps = [(hour - 1, 2, 1)] * (hour > 0) + [(hour, 0, 0), (hour, 1, 0)]
    return [
        {"eps_id": f"e{episode:02}", "t": t, "obs": episode + t / 4, "new_obs": episode + (t + 1) / 4}
        | {"actions": t % 2, "rewards": float(episode), "done": done, **later}
        for episode, t, done in steps
    ]


def write_log(folder, hour):
    steps = logged_steps(hour)
    lines = [steps[0].keys(), *(step.values() for step in steps)]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{hour:02}.csv"
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def counted_log(*numbers):
    """Steps of one open episode that only a sequence number puts in order."""
    rows = (f"a,{number},{number},0,1,{number + 10},0\n" for number in numbers)
    return "".join(["eps_id,sequence_number,obs,actions,rewards,new_obs,terminateds\n", *rows])


RECORDING = ("CartPole-v1", "--episodes", "3", "--seed", "7")
