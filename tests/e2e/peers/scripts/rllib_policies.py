"""Usage: rllib_policies.py FOLDER. Saves RLlib checkpoints, and compares Rollbeam's use with RLlib's own."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import ray
import torch
import tree
from gymnasium import spaces
from policy_checks import BOX, THREE, VECTOR, Noise, commands, comparison, recorded, refusal, shake
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from tests.support.rollouts import plan, play

# Keys out of sorted order, which is the order that RLlib joins them in.
ROOMS = spaces.Dict([("room", spaces.Discrete(4)), ("at", VECTOR), ("keys", spaces.MultiDiscrete([2, 3]))])
TOOLS = spaces.Dict([("use", THREE), ("move", BOX)])
MODULE = "learner_group/learner/rl_module/default_policy"


def connected(*kinds):
    return PPOConfig().env_runners(env_to_module_connector=lambda *_: [kind() for kind in kinds])


CASES = {
    "ppo": (PPOConfig(), VECTOR, THREE),
    "ppo_normalized": (PPOConfig(), VECTOR, BOX),
    "ppo_clipped": (PPOConfig().environment(normalize_actions=False, clip_actions=True), VECTOR, BOX),
    "ppo_lstm": (PPOConfig().rl_module(model_config={"use_lstm": True, "max_seq_len": 5}), VECTOR, THREE),
    "ppo_connectors": (connected(FlattenObservations, MeanStdFilter), ROOMS, TOOLS),
    "appo_multi_discrete": (APPOConfig(), VECTOR, spaces.MultiDiscrete([2, 4])),
    "impala": (IMPALAConfig(), VECTOR, THREE),
    "bc": (BCConfig(), VECTOR, BOX),
    "dqn": (DQNConfig(), VECTOR, THREE),
    "sac": (SACConfig(), VECTOR, BOX),
}


def save(folder, config, observations=None, actions=None, scale=0.4):
    """Save a checkpoint, and give an env runner that has its weights and connectors."""
    if observations is None:
        config.environment("CartPole-v1")
    else:
        ray.tune.register_env(folder.name, lambda _: Noise(observations, actions))
        config.environment(folder.name, observation_space=observations, action_space=actions)
    config.env_runners(num_env_runners=0).learners(num_learners=0).debugging(seed=len(folder.name))
    if isinstance(config, BCConfig):
        logs = folder.with_name("bc-logs")
        ray.data.from_items([{"obs": [1.0] * 3}]).write_parquet(str(logs))
        config.offline_data(input_=[str(logs)], dataset_num_iters_per_learner=1)
    algorithm = config.build_algo()
    module = algorithm.learner_group._learner.module["default_policy"]
    shake(module, scale)
    runner = algorithm.env_runner if config.is_online else SingleAgentEnvRunner(config=algorithm.config)
    runner.module.set_state(module.get_state())
    runner.sample(num_timesteps=40)  # Gives a filter its statistics.
    algorithm.save_to_path(folder)
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    return runner, module


@torch.no_grad()
def expected(runner, learner_module, episodes):
    """Take each recorded step through RLlib's own connectors, module and distribution."""
    module, steps, memory = runner.module, [], {}
    samples = episodes.column("raw_actions" if "raw_actions" in episodes.columns else "actions")
    squashes = isinstance(runner.config, SACConfig)
    for row, t in enumerate(episodes.t):
        obs, raw = (
            tree.map_structure(lambda x, row=row: np.array(x[row]), n) for n in (episodes.obs, samples)
        )
        if t == 0:
            episode = SingleAgentEpisode(observations=[obs])
        else:
            episode.add_env_step(obs, raw, 1.0, extra_model_outputs=memory)
        context = {"rl_module": module, "episodes": [episode], "explore": True, "shared_data": {}}
        batch = runner._env_to_module(batch={}, **context)
        if isinstance(runner.config, DQNConfig):
            greedy = int(module.forward_inference(batch)["actions"][0])
            steps.append({"action_logp": np.log(0.1 + 0.7 * (raw == greedy))})
            continue
        step = {"vf_preds": learner_module.compute_values(batch)} if hasattr(learner_module, "vf") else {}
        output = module.forward_exploration(batch)
        axes = (None, None) if module.is_stateful() else (None,)
        sample = tree.map_structure(lambda x, axes=axes: x[axes], convert_to_torch_tensor(raw))
        output["actions"] = sample.tanh() if squashes else sample
        distribution = module.get_exploration_action_dist_cls().from_logits(output["action_dist_inputs"])
        step["action_logp"] = distribution.logp(output["actions"])
        if squashes:  # RLlib's density is over tanh(raw), and Rollbeam's is over raw.
            step["action_logp"] += (1 - sample.tanh() ** 2).log().sum()
        sent = runner._module_to_env(batch=output, **context)
        memory = {"state_out": sent["state_out"][0]} if module.is_stateful() else {}
        received = tree.flatten(sent.get("actions_for_env", sent["actions"]))
        step["actions"] = np.concatenate([np.ravel(leaf) for leaf in received])
        steps.append(step)
    return {name: np.concatenate([np.ravel(step[name]) for step in steps]) for name in steps[0]}


def check(spec, saved, observations, actions):
    episodes, ours = recorded(spec, observations, actions)
    theirs = expected(*saved, episodes)
    sent = theirs.pop("actions", None)
    pairs = comparison(episodes, ours, **theirs)
    if sent is not None:
        pairs["actions"] = [np.column_stack(tree.flatten(episodes.actions)).ravel().tolist(), sent.tolist()]
    return pairs


def main(folder):
    saved = {
        name: save(folder / name, *case, scale=0.1 if name == "sac" else 0.4) for name, case in CASES.items()
    }
    save(
        folder / "history",
        connected(lambda: PrevActionsPrevRewards(n_prev_rewards=1), FlattenObservations),
        VECTOR,
        THREE,
    )
    cartpoles = [save(folder / name, PPOConfig(), scale=1.0)[1] for name in ("logged", "candidate")]
    old = PPOConfig().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    old.environment("CartPole-v1").env_runners(num_env_runners=0).build_algo().save(str(folder / "old"))
    shutil.copytree(folder / "ppo_normalized" / MODULE, folder / "alone")
    ray.shutdown()

    events = []
    sys.addaudithook(lambda event, _: events.append(event) if event.startswith("socket.") else None)
    cases = {
        name: check(f"{folder / name}{',epsilon=0.3' * (name == 'dqn')}", saved[name], *case[1:])
        for name, case in CASES.items()
    }
    cases["module_inside"] = check(folder / "ppo_connectors" / MODULE, saved["ppo_connectors"], ROOMS, TOOLS)
    cases["module_alone"] = check(f"{folder}/alone,bounds=rescale", saved["ppo_normalized"], VECTOR, BOX)
    play(plan("CartPole-v1", folder / "logged", episodes=1))
    refusals = {
        "connector": refusal(folder / "history", VECTOR, THREE),
        "old": refusal(folder / "old", VECTOR, THREE),
        "alone": refusal(folder / "alone", VECTOR, BOX),
        "actions": refusal(folder / "ppo", VECTOR, spaces.Discrete(4)),
    }
    quiet = {"ray_started": ray.is_initialized(), "socket_calls": list(events)}

    def logp(which, obs, actions):
        module = cartpoles[which]
        inputs = module.forward_exploration({"obs": obs})["action_dist_inputs"]
        return module.get_exploration_action_dist_cls().from_logits(inputs).logp(actions)

    ran = commands(folder / "data", folder / "logged", folder / "candidate", logp)
    print(json.dumps({"cases": cases, "refusals": refusals, "quiet": quiet, "commands": ran}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
