"""Small tasks whose values are known, logged without any of Rollbeam's acting code."""

import json

import numpy as np

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.episodes.spaces import Discrete, make_box
from rollbeam.evaluation.models.fitting import FitOptions, fit_models


def options(gamma=0.9, truncation="end", values="auto", updates=None, behaviour=False):
    return FitOptions(gamma, truncation, 0, values, updates, behaviour)


def table(folder, probs):
    path = folder / f"table{len(list(folder.iterdir()))}.json"
    path.write_text(json.dumps({"probs": np.asarray(probs).tolist()}))
    return PolicySpec.parse(path)


def values_of(models, policy, logs, position=0):
    return models.values(position, policy.load(logs.spec.observation, logs.spec.action), logs)


def direct(logs, policy, **chosen):
    """The mean value of the first observations, and the model's report."""
    models = fit_models([logs], [policy], options(**chosen))
    json.dumps(models.value_reports, allow_nan=False)
    return values_of(models, policy, logs).v[logs.t == 0].mean(), models.value_reports[0]


def from_grids(alive, endings, new_obs=None, **columns):
    """Episodes from arrays of [episodes, steps, ...]. Dicts are nests, and other keywords are passed on."""

    def rows(grid):
        return {key: rows(part) for key, part in grid.items()} if isinstance(grid, dict) else grid[alive]

    return build_episodes(
        ids=[f"e{number}" for number in range(len(alive))],
        lengths=alive.sum(axis=1),
        endings=np.broadcast_to(endings, len(alive)),
        new_obs=None if new_obs is None else rows(new_obs),
        spaces=columns.pop("spaces", None),
        actions_as_logged=columns.pop("actions_as_logged", False),
        extras=rows(columns.pop("extras", {})),
        **rows(columns),
    )


def random_mdp(seed, states=4, actions=2, horizon=6, terminal=True):
    rng, width = np.random.default_rng(seed), states + terminal
    return {
        "horizon": horizon,
        "initial": rng.dirichlet(np.full(states, 3)),
        "transition": rng.dirichlet(np.full(width, 2), (states, actions)),
        "reward": rng.integers(-1, 5, (states, actions, width)).astype(float),
        "behaviour": rng.dirichlet(np.full(actions, 6), states),
        "target": rng.dirichlet(np.full(actions, 0.7), states),
        "flag_at_horizon": "truncateds",
    }


def play(mdp, episodes, seed=0, declared=True, new_obs=True):
    rng, states = np.random.default_rng(seed), len(mdp["initial"])

    def draw(probs):
        return (probs.cumsum(axis=1) > rng.random((episodes, 1))).argmax(axis=1)

    state, running, steps = draw(np.tile(mdp["initial"], (episodes, 1))), np.ones(episodes, bool), []
    for _ in range(mdp["horizon"]):
        action = draw(np.asarray(mdp["behaviour"])[state])
        after = draw(np.asarray(mdp["transition"])[state, action])
        steps.append((running, state, action, np.asarray(mdp["reward"])[state, action, after], after))
        running, state = running & (after < states), np.minimum(after, states - 1)
    alive, obs, actions, rewards, after = (np.stack(column, axis=1) for column in zip(*steps, strict=True))
    limit = Ending.TRUNCATED if mdp["flag_at_horizon"] == "truncateds" else Ending.TERMINATED
    spaces = {"obs": Discrete("int64", (), states), "actions": Discrete("int64", (), len(mdp["target"][0]))}
    return from_grids(
        alive,
        np.where(running, 0, Ending.TERMINATED) | np.where(alive[:, -1], limit, 0),
        np.minimum(after, states - 1) if new_obs else None,
        obs=obs,
        actions=actions,
        rewards=rewards,
        spaces=spaces if declared else None,
    )


def exact_q(mdp, gamma, steps):
    """[t, state, action] when `steps` steps are played."""
    moves, target = np.asarray(mdp["transition"]), np.asarray(mdp["target"])
    rewards, v, found = (moves * mdp["reward"]).sum(axis=2), np.zeros(len(target)), []
    for _ in range(steps):
        found.append(rewards + gamma * moves[:, :, : len(v)] @ v)
        v = (target * found[-1]).sum(axis=1)
    return np.array(found[::-1])


def drift_logs(episodes=600, steps=5, seed=0, **more):
    """x' = x / 2 + a, paying -x^2 - a^2 / 2, from x ~ N(0, 1). The logs act with a ~ N(-x / 4, 0.6)."""
    rng = np.random.default_rng(seed)
    x, a = np.zeros((episodes, steps + 1, 1), np.float32), np.zeros((episodes, steps, 1), np.float32)
    x[:, 0] = rng.normal(size=(episodes, 1))
    for t in range(steps):
        a[:, t] = rng.normal(-x[:, t] / 4, 0.6)
        x[:, t + 1] = x[:, t] / 2 + a[:, t]
    rewards = -(x[:, :-1] ** 2 + a**2 / 2)[..., 0].astype(float)
    columns = {"obs": x[:, :-1], "actions": a, "rewards": rewards} | more
    return from_grids(np.ones((episodes, steps), bool), Ending.TRUNCATED, x[:, 1:], **columns)


def drift_value(logs, gain, std, gamma, steps):
    """Of a ~ N(gain x, std), by the recursion of the second moment."""
    square, value = float(np.square(logs.obs[logs.t == 0]).mean()), 0.0
    for t in range(steps):
        value -= gamma**t * (square + (gain**2 * square + std**2) / 2)
        square = (0.5 + gain) ** 2 * square + std**2
    return value


def linear_policy(gain, std):
    def gaussian(obs):
        return {"mean": gain * obs, "std": np.full(1, std)} if std else {"actions": gain * obs}

    return PolicySpec.parse(lambda: gaussian)


def box(bound):
    return make_box("float32", (1,), -bound, bound)


def scattered(logs, seed, cuts=25):
    """The same rows, cut anywhere and in another order."""
    rng = np.random.default_rng(seed)
    edges = np.unique([0, logs.num_steps, *rng.integers(1, logs.num_steps, cuts)]).tolist()
    return [logs.slice_rows(edges[part], edges[part + 1]) for part in rng.permutation(len(edges) - 1)]
