"""Usage: rllib_bc.py DATASET. Runs the docs' BC example on it, and prints returns before and after."""

import json
import sys

import gymnasium as gym
import numpy as np
import ray
import torch

from tests.e2e.docs.not_run import peer_example

EPISODES = 20


def mean_return(choose):
    env = gym.make("CartPole-v1")
    total = 0.0
    for seed in range(EPISODES):
        observation, _ = env.reset(seed=10_000 + seed)
        ended = False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(choose(observation))
            total += reward
            ended = terminated or truncated
    return total / EPISODES


def sampler(module):
    # Sampled rather than greedy: the greedy policy of an untrained network sometimes balances by luck.
    def choose(observation):
        logits = module.forward_inference({"obs": torch.from_numpy(observation[None])})["action_dist_inputs"]
        return int(torch.distributions.Categorical(logits=logits[0]).sample())

    return choose


def main(dataset):
    # RLlib reserves logical CPUs for its readers, and waits for ever if there are too few.
    ray.init(
        address="local",
        num_cpus=4,
        object_store_memory=200 << 20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    *building, training = peer_example("bc").replace("/data/cartpole", dataset).splitlines()
    names = {}
    exec("\n".join(building), names)
    algorithm = names["algo"]
    module = algorithm.learner_group._learner.module["default_policy"]
    random = np.random.default_rng(0)
    answer = {
        "rows": algorithm.offline_data.data.count(),
        "random": mean_return(lambda _: int(random.integers(2))),
        "untrained": mean_return(sampler(module)),
    }
    exec(training, names)
    answer["trained"] = mean_return(sampler(module))
    algorithm.stop()
    ray.shutdown()
    print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
