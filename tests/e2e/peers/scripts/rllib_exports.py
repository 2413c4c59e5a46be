"""Usage: rllib_exports.py OUTPUT JOBS. Runs RLlib on exports with the settings that they printed.

JOBS is JSON: by name, a function of this file and the `rllib` part of an export's summary. What each
function returns is pickled to OUTPUT.
"""

import json
import pickle
import sys

import gymnasium as gym
import numpy as np
import ray
import torch
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.connectors.module_to_env import NormalizeAndClipActions
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.offline.offline_prelearner import OfflinePreLearner

from tests.e2e.docs.not_run import peer_example


def configured(config, name, settings, updates=1):
    env = gym.make(name)
    return (
        config.environment(observation_space=env.observation_space, action_space=env.action_space)
        .environment(**settings["environment"])
        .offline_data(**settings["offline_data"], dataset_num_iters_per_learner=updates)
        .offline_data(map_batches_kwargs={"concurrency": 1})
        .training(train_batch_size_per_learner=256, lr=0.001)
        .debugging(seed=0)
    )


def pre_learner(config):
    spaces = config.observation_space, config.action_space
    spec = config.get_multi_rl_module_spec(spaces={"default_policy": spaces})
    return OfflinePreLearner(
        config=config.copy(copy_frozen=False).rl_module(rl_module_spec=spec), spaces=spaces
    )


def all_rows(config):
    return OfflineData(config).data.take_batch(1_000_000)


def decode_rows(settings):
    """Each row as RLlib hands it to its connectors. The module is not used, so its spaces do not matter."""
    config = configured(BCConfig(), "CartPole-v1", settings)
    steps = pre_learner(config)._map_to_episodes(all_rows(config))["episodes"]
    return [(step.id_, *step.get_observations(), step.get_actions(0), step.get_rewards(0)) for step in steps]


def value_targets(settings):
    """The targets that MARWIL's learner receives while it trains, and those with RLlib's own buffer."""
    config = configured(MARWILConfig(), "CartPole-v1", settings).training(gamma=0.9)
    single_steps = pre_learner(config)(all_rows(config))["default_policy/value_targets"]
    exec(peer_example("marwil_buffer"), {"__name__": "__main__", "config": config})
    algorithm = config.build_algo()
    loss = algorithm.train()["learners"]["default_policy"]["total_loss"]
    batch = algorithm.offline_data.data.take_batch(1_000_000)
    algorithm.stop()
    columns = {name: batch[f"default_policy/{name}"] for name in ("obs", "value_targets", "loss_mask")}
    return columns | {"loss": float(loss), "single_steps": np.asarray(single_steps)}


def clone_pendulum(settings):
    """The actions that the environment would receive from the trained module, on fresh observations."""
    config = configured(BCConfig(), "Pendulum-v1", settings, updates=600)
    algorithm = config.build_algo()
    algorithm.train()
    module = algorithm.learner_group._learner.module["default_policy"]
    env = gym.make("Pendulum-v1")
    obs = np.array([env.reset(seed=10_000 + seed)[0] for seed in range(200)])
    means = module.forward_inference({"obs": torch.from_numpy(obs)})["action_dist_inputs"][:, :1].numpy()
    algorithm.stop()
    connector = NormalizeAndClipActions(
        env.observation_space,
        env.action_space,
        normalize_actions=config.normalize_actions,
        clip_actions=config.clip_actions,
    )
    connector.recompute_output_action_space(env.observation_space, env.action_space)
    batch = connector(rl_module=module, batch={"actions": list(means)}, episodes=[SingleAgentEpisode()])
    return obs, np.array(batch["actions_for_env"])


def main(output, jobs):
    # RLlib reserves logical CPUs for its readers, and waits for ever if there are too few.
    ray.init(
        address="local",
        num_cpus=4,
        object_store_memory=200 << 20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    found = {name: globals()[function](settings) for name, (function, settings) in json.loads(jobs).items()}
    ray.shutdown()
    with open(output, "wb") as file:
        pickle.dump(found, file)
    print(json.dumps({"done": list(found)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
