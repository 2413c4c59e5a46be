"""Record an expert at Catch with a blinking ball, and clone it from windows of two frames.

Usage: python examples/train_images.py FOLDER
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from catch import SIDE, Catch
from torch import nn
from torch.utils.data import DataLoader

import rollbeam as rb


class Blinking(Catch):
    """The ball shows in every second frame only, so one frame is not enough to act on."""

    observation_space = gym.spaces.Box(0, 255, (4 * SIDE, 4 * SIDE, 1), np.uint8)

    def frame(self):
        frame = super().frame()
        frame[:-1] *= np.uint8(self.row % 2 == 0)
        return frame.repeat(4, axis=0).repeat(4, axis=1)


def record(folder):
    env = rb.RecordEpisodes(Blinking(), folder)
    for seed in range(300):
        env.reset(seed=seed)
        for _ in range(SIDE - 1):
            env.step(np.sign(env.unwrapped.column - env.unwrapped.paddle))
    env.close()


def train(dataset):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 4, 4), nn.Flatten(), nn.Linear(4 * SIDE**2, 128), nn.ReLU(), nn.Linear(128, 3)
    )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    # At an episode's first step, its frame also stands for the one before.
    steps = dataset.steps(columns=["obs", "actions"], window=2, before=1)
    for _ in range(12):
        for batch in DataLoader(steps, batch_size=64, shuffle=True):
            loss = nn.functional.cross_entropy(model(batch["obs"][..., 0] / 255), batch["actions"][:, -1] + 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return lambda frames: model(torch.from_numpy(np.stack(frames))[None, ..., 0] / 255).argmax().item() - 1


def play(policy, seed):
    env = Blinking()
    frames = [env.reset(seed=seed)[0]] * 2
    for _ in range(SIDE - 1):
        frame, reward, *_ = env.step(policy(frames))
        frames = [frames[1], frame]
    return reward > 0


def main(folder):
    torch.manual_seed(0)
    record(folder)
    policy = train(rb.open_dataset(folder))
    print("Share caught:", np.mean([play(policy, seed) for seed in range(1000, 1100)]))


if __name__ == "__main__":
    main(sys.argv[1])
