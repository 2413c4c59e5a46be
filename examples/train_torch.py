"""Clone the expert's part of a mixture, through a PyTorch DataLoader with four workers.

Usage: python examples/mixture.py FOLDER && python examples/train_torch.py FOLDER/mixture
"""

import sys

import gymnasium as gym
import torch
from torch.utils.data import DataLoader

import rollbeam as rb


def play(policy, seed):
    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=seed)
    total, terminated, truncated = 0, False, False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(policy(torch.from_numpy(obs)).argmax().item())
        total += reward
    return total


def main(path):
    dataset = rb.open_dataset(path, where="skill = 'expert' AND hash < 0.8")
    torch.manual_seed(0)
    policy = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)

    loader = DataLoader(dataset.steps(columns=["obs", "actions"]), 128, shuffle=True, num_workers=4)
    for epoch in range(3):
        rows = 0
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(policy(batch["obs"]), batch["actions"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rows += len(batch["obs"])
        print(f"Epoch {epoch}: {rows} rows, last loss {loss.item():.3f}")

    print("Mean return:", sum(play(policy, seed) for seed in range(10)) / 10)


if __name__ == "__main__":
    main(sys.argv[1])
