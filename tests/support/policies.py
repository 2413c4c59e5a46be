"""Small policies and logs for tests."""

import numpy as np
from gymnasium import spaces

from rollbeam.acting.env_loop import Actor
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.episodes.gym_spaces import from_gymnasium

VECTOR = spaces.Box(-np.inf, np.inf, (3,), np.float32)


def ours(space):
    return from_gymnasium(space) if isinstance(space, spaces.Space) else space


def load(spec, actions, observations=VECTOR):
    return PolicySpec.parse(spec).load(ours(observations), ours(actions))


def actor_of(policy, slots, *, seed=0, deterministic=False):
    return Actor(policy, slots, np.random.default_rng(seed), deterministic)


def act(policy, obs=None, *, slots=None, active=None, **options):
    """One decision, on zeros if no observations are given."""
    obs = np.zeros((slots, 3), np.float32) if obs is None else obs
    return actor_of(policy, slots or len(obs), **options).act(obs, active)


def constant(options="", **outputs):
    """The spec of a policy that gives these outputs in every row."""

    def policy(obs):
        return {name: np.tile(value, (len(obs), 1)) for name, value in outputs.items()}

    return (lambda: policy), options


def logs(policy, decision, obs=None, *, lengths=None, rewards=None, **options):
    """A decision's rows as episodes, of one step each unless `lengths` says otherwise."""
    rows = len(decision.outputs["action_logp"]) if obs is None else len(obs)
    lengths = [1] * rows if lengths is None else lengths
    return build_episodes(
        ids=[f"e{number}" for number in range(len(lengths))],
        lengths=lengths,
        endings=[Ending.TERMINATED] * len(lengths),
        obs=np.zeros((rows, 3), np.float32) if obs is None else obs,
        actions=decision.actions,
        rewards=np.zeros(rows) if rewards is None else rewards,
        new_obs=None,
        extras=decision.outputs,
        spaces={"obs": policy.observation_space, "actions": policy.action_space},
        **options,
    )


def even(observation_space, action_space):
    return lambda obs: {"logits": np.zeros((len(obs), action_space.n)), "vf_preds": np.ones(len(obs))}


def scaled(scale=1.0, extra=None):
    return lambda obs: {"logits": scale * obs}


class Summing:
    """Its logits are its state, which adds up the observations, rewards, actions and its own outputs."""

    initial_state = np.array([0.5, 0.0, -0.5])

    def __call__(self, obs, state, prev_action, prev_reward, prev_outputs):
        state += obs
        state[:, 0] += prev_reward
        state[:, 1] += prev_action
        state[:, 2] += prev_outputs.get("steps", 0)
        return {"logits": state, "state_out": state, "steps": prev_outputs.get("steps", 0 * prev_reward) + 1}
