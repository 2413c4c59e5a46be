"""Train d3rlpy's discrete CQL on a mixture.

Usage: python examples/mixture.py FOLDER && python examples/train_d3rlpy.py FOLDER/mixture
"""

import sys

import d3rlpy
import gymnasium as gym
import numpy as np

import rollbeam as rb


def to_d3rlpy(episode):
    obs, actions, rewards = episode.obs, episode.actions[:, None], episode.rewards[:, None]
    terminated = bool(episode.terminated[0])
    if not terminated:
        # After a timeout d3rlpy takes the last row only as a next observation, so add a row to be that.
        obs = np.concatenate([obs, episode.new_obs[-1:]])
        actions, rewards = (np.pad(values, [(0, 1), (0, 0)]) for values in (actions, rewards))
    return d3rlpy.dataset.Episode(obs, actions, rewards.astype(np.float32), terminated)


def replay_buffer(path):
    episodes = [to_d3rlpy(episode) for episode in rb.open_dataset(path).episodes()]
    return d3rlpy.dataset.create_infinite_replay_buffer(episodes)


def main(path):
    env = gym.make("CartPole-v1")
    d3rlpy.seed(0)
    d3rlpy.envs.seed_env(env, 0)
    learner = d3rlpy.algos.DiscreteCQLConfig(learning_rate=0.001, batch_size=128).create()
    no_files = d3rlpy.logging.NoopAdapterFactory()
    learner.fit(replay_buffer(path), 1000, 1000, logger_adapter=no_files, show_progress=False)
    print("Mean return:", d3rlpy.metrics.evaluate_qlearning_with_environment(learner, env, n_trials=10))


if __name__ == "__main__":
    main(sys.argv[1])
