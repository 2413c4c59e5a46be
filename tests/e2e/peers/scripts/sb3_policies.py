"""Usage: sb3_policies.py FOLDER. Saves Stable-Baselines3 models, and compares Rollbeam's use with its own."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from policy_checks import BOX, THREE, VECTOR, Noise, commands, comparison, recorded, refusal, shake
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rollbeam as rb
from rollbeam.episodes.batch import concat

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict(view=IMAGE, at=VECTOR, room=spaces.Discrete(4), action_mask=spaces.MultiBinary(3))
SMALL = {"buffer_size": 10}
CASES = {
    "ppo": (PPO, VECTOR, THREE, {}),
    "ppo_box": (PPO, VECTOR, BOX, {}),
    "ppo_multi_binary": (PPO, spaces.Discrete(5), spaces.MultiBinary(3), {}),
    "ppo_image": (PPO, IMAGE, THREE, {}),
    "ppo_dict": (PPO, MIXED, THREE, {}),
    "ppo_sde": (PPO, VECTOR, BOX, {"use_sde": True}),
    "ppo_sde_squashed": (
        PPO,
        VECTOR,
        BOX,
        {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -3}},
    ),
    "ppo_normalized": (PPO, VECTOR, THREE, {}),
    "ppo_dict_normalized": (PPO, MIXED, THREE, {}),
    "a2c_multi_discrete": (A2C, spaces.MultiDiscrete([3, 2]), spaces.MultiDiscrete([2, 4]), {}),
    "dqn": (DQN, VECTOR, THREE, SMALL),
    "sac": (SAC, VECTOR, BOX, SMALL),
    "sac_sde": (SAC, VECTOR, BOX, SMALL | {"use_sde": True, "policy_kwargs": {"log_std_init": -4}}),
    "td3": (TD3, VECTOR, BOX, SMALL),
    "ddpg": (DDPG, VECTOR, BOX, SMALL),
}


def check(folder, name, algorithm, observations, actions, options):
    env, spec = DummyVecEnv([lambda: Noise(observations, actions)]), f"{folder / name}.zip"
    if name.endswith("normalized"):
        env = VecNormalize(env, norm_obs_keys=["at"] if observations is MIXED else None, clip_obs=1.2)
        for _ in range(30):
            env.reset()
        env.save(folder / f"{name}.pkl")
        spec += f",vecnormalize={folder / name}.pkl"
    network = {id(IMAGE): "CnnPolicy", id(MIXED): "MultiInputPolicy"}.get(id(observations), "MlpPolicy")
    model = algorithm(network, env, seed=0, **options)
    shake(model.policy, 0.7 if algorithm in (PPO, A2C) and actions is not BOX else 0.15)
    model.save(folder / name)
    episodes, ours = recorded(spec + (",epsilon=0.3" if algorithm is DQN else ""), observations, actions)
    obs = env.normalize_obs(episodes.obs) if isinstance(env, VecNormalize) else episodes.obs
    return comparison(episodes, ours, **expected(model, obs, episodes))


@torch.no_grad()
def expected(model, obs, episodes):
    policy, greedy = model.policy, model.predict(obs, deterministic=True)[0]
    tensors = policy.obs_to_tensor(obs)[0]
    if isinstance(model, TD3):
        return {"actions": greedy}
    if isinstance(model, DQN):
        logp = np.log(0.1 + 0.7 * (episodes.actions == greedy))
        return {"action_logp": logp, "q_values": policy.q_net(tensors)}
    if model.action_space is not BOX:
        values, logp, _ = policy.evaluate_actions(tensors, torch.tensor(episodes.actions).float())
        return {"action_logp": logp, "vf_preds": values}
    raw = torch.tensor(np.array(episodes.column("raw_actions")))
    if not policy.squash_output:
        values, logp, _ = policy.evaluate_actions(tensors, raw)
        return {"action_logp": logp, "vf_preds": values, "actions": np.clip(raw.numpy(), BOX.low, BOX.high)}
    if isinstance(model, SAC):
        policy.actor.action_log_prob(tensors)
        # As when it samples: inverting tanh in float32 would lose precision near the bounds.
        before_tanh = () if model.use_sde else (raw,)
        logp = policy.actor.action_dist.log_prob(raw.tanh(), *before_tanh)
    else:
        logp = policy.evaluate_actions(tensors, raw.tanh())[1]
    # The library's density is over tanh(raw), with 1e-6 added to the slope. Rollbeam's is over raw.
    logp += (1 - raw.tanh() ** 2 + 1e-6).log().sum(dim=1)
    return {"action_logp": logp, "actions": policy.unscale_action(raw.tanh().numpy())}


def through_commands(folder):
    models = [PPO("MlpPolicy", "CartPole-v1", seed=seed) for seed in (1, 2)]
    for number, model in enumerate(models):
        shake(model.policy, 1.0)
        model.save(folder / f"cartpole{number}")

    def logp(which, obs, actions):
        return models[which].policy.evaluate_actions(obs, actions)[1]

    return commands(folder / "data", folder / "cartpole0.zip", folder / "cartpole1.zip", logp)


def as_objects(folder):
    """A live model with its statistics, and a live environment, sent to two workers."""
    env = VecNormalize(DummyVecEnv([lambda: Noise(VECTOR, THREE)]))
    for _ in range(30):
        env.reset()
    model = PPO("MlpPolicy", env, seed=0)
    shake(model.policy, 0.7)
    rb.record(Noise(VECTOR, THREE), folder / "objects", policy=model, episodes=300, seed=0, workers=2)
    episodes = concat(list(rb.open_dataset(folder / "objects").episodes()))
    theirs = expected(model, env.normalize_obs(episodes.obs), episodes)["action_logp"]
    return [episodes.column("action_logp").tolist(), theirs.tolist()]


def main(folder):
    cases = {name: check(folder, name, *case) for name, case in CASES.items()}
    refusals = {
        "observations": refusal(folder / "ppo.zip", spaces.Box(0, 1, (4,)), THREE),
        "bounds": refusal(folder / "sac.zip", VECTOR, spaces.Box(-1, 1, (2,))),
        "statistics": refusal(
            f"{folder}/ppo.zip,vecnormalize={folder}/ppo_dict_normalized.pkl", VECTOR, THREE
        ),
    }
    ran = {"commands": through_commands(folder), "objects": as_objects(folder)}
    print(json.dumps({"cases": cases, "refusals": refusals} | ran))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
