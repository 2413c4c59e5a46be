"""Record a noisy Pendulum controller, and train TD3+BC (Fujimoto and Gu, 2021) on its 3-step transitions.

Usage: python examples/train_td3_bc.py FOLDER
"""

import copy
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import rollbeam as rb

UPDATES, BATCH_SIZE, MOST_TORQUE = 1500, 256, 2.0


def noisy():
    def act(obs):
        cos, sin, speed = obs.T
        swing = -3 * speed * (speed**2 / 30 + cos - 1)
        torque = np.where(cos > 0.85, -10 * sin - 2 * speed, swing).clip(-MOST_TORQUE, MOST_TORQUE)
        return {"mean": torque[:, None] / 2, "log_std": np.full((len(obs), 1), 0.2)}

    return act


class Network(nn.Module):
    def __init__(self, statistics, inputs):
        super().__init__()
        self.mean, self.std = (torch.tensor(statistics[name]).float() for name in ("mean", "std"))
        self.layers = nn.Sequential(
            nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, obs, *actions):
        return self.layers(torch.cat([(obs - self.mean) / self.std, *actions], dim=-1))


def train(dataset):
    steps = dataset.steps(columns=["obs", "actions", "rewards", "new_obs"], n_step=3, gamma=0.95)
    statistics = dataset.statistics()["obs"]
    networks = nn.ModuleList(Network(statistics, inputs) for inputs in (3, 4, 4))
    (actor, *critics), targets = networks, copy.deepcopy(networks)
    acting, judging = (torch.optim.Adam(each.parameters(), 2e-3) for each in (actor, networks[1:]))
    sampler = RandomSampler(steps, replacement=True, num_samples=UPDATES * BATCH_SIZE)
    for update, batch in enumerate(DataLoader(steps, BATCH_SIZE, sampler=sampler)):
        obs, actions, new_obs = batch["obs"], batch["actions"] / MOST_TORQUE, batch["new_obs"]
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(actions)).clamp(-0.5, 0.5)
            following = (targets[0](new_obs).tanh() + noise).clamp(-1, 1)
            value = torch.min(*(critic(new_obs, following) for critic in targets[1:]))[:, 0]
            target = (batch["rewards"] / 10 + batch["discount"] * value).float()
        judging.zero_grad()
        sum(nn.functional.mse_loss(critic(obs, actions)[:, 0], target) for critic in critics).backward()
        judging.step()
        if update % 2:
            chosen = actor(obs).tanh()
            value = critics[0](obs, chosen)
            acting.zero_grad()
            (
                nn.functional.mse_loss(chosen, actions) - 10 * value.mean() / value.abs().mean().detach()
            ).backward()
            acting.step()
            for kept, fresh in zip(targets.parameters(), networks.parameters(), strict=True):
                kept.data.lerp_(fresh.data, 0.02)
    return lambda obs: MOST_TORQUE * actor(torch.from_numpy(obs)).tanh().detach().numpy()


def play(policy, seed):
    env, total = gym.make("Pendulum-v1"), 0.0
    obs, _ = env.reset(seed=seed)
    for _ in range(env.spec.max_episode_steps):
        obs, reward, *_ = env.step(policy(obs))
        total += reward
    return total


def main(folder):
    torch.manual_seed(0)
    rb.record("Pendulum-v1", folder, policy=noisy, episodes=100, seed=0, workers=1)
    dataset = rb.open_dataset(folder)
    print("Logged return:", np.mean([episode.rewards.sum() for episode in dataset]))
    policy = train(dataset)
    print("Learned return:", np.mean([play(policy, seed) for seed in range(10)]))


if __name__ == "__main__":
    main(sys.argv[1])
