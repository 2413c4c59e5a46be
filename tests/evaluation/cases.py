"""Logged episodes with known answers, and the estimators written out step by step."""

import json
import math

import numpy as np
import pytest

from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.episodes.spaces import Discrete
from rollbeam.evaluation.evaluator import evaluate_episodes
from rollbeam.evaluation.options import EvaluationOptions

MODEL = {"q_column": "q", "v_column": "v"}
WEIGHTS_ALONE = {"estimators": "is,pdis,wis,wpdis"}
WITH_MODEL = MODEL | {"estimators": "is,pdis,wis,wpdis,dm,dr,wdr,magic"}


def logged(
    lengths, rewards, target, behaviour=0.5, *, endings=None, first_t=None, ids=None, obs=None, **more
):
    """Episodes from per-row probabilities. The target's logarithms go in the column `target`."""
    rows = int(np.sum(lengths))
    with np.errstate(divide="ignore"):
        logs = {"target": np.log(np.full(rows, target)), "action_logp": np.log(np.full(rows, behaviour))}
    return build_episodes(
        ids=ids or [f"e{number}" for number in range(len(lengths))],
        lengths=lengths,
        endings=endings or [Ending.TERMINATED] * len(lengths),
        first_t=first_t,
        obs=np.zeros(rows, np.int64) if obs is None else obs,
        actions=np.zeros(rows, np.int64),
        rewards=None if rewards is None else np.full(rows, rewards, float),
        new_obs=None,
        extras=logs | more,
    )


def random_episodes(rng, lengths, zero_share=0.0):
    rows = int(np.sum(lengths))
    target = rng.uniform(0.3, 0.7, rows) * (rng.random(rows) >= zero_share)
    model = {"q": rng.normal(size=rows), "v": rng.normal(size=rows)}
    return logged(lengths, rng.integers(-2, 4, rows), target, rng.uniform(0.3, 0.7, rows), **model)


def cut_up(rng, episodes, cuts):
    """The same rows as shuffled batches that start and stop anywhere."""
    bounds = np.unique([0, episodes.num_steps, *rng.integers(0, episodes.num_steps, cuts)])
    return [episodes.slice_rows(bounds[i], bounds[i + 1]) for i in rng.permutation(len(bounds) - 1)]


def evaluate(batches, policies="column:target", **options):
    batches = batches if isinstance(batches, list) else [batches]
    result = evaluate_episodes(batches, EvaluationOptions.create(policies, **options))
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    return result


def values(result):
    return {key: entry["value"] for key, entry in result["policies"][0]["estimates"].items()}


def numbers(entry):
    return [entry[key] for key in ("value", "low", "high")]


def anonymous(result):
    """Without what tells a policy from the column of its log-probabilities."""
    return result | {"policies": [policy | {"hash": None} for policy in result["policies"]]}


def close_to(document):
    """Nested JSON that equals another when only rounding sets their floats apart."""
    if isinstance(document, dict):
        return {key: close_to(part) for key, part in document.items()}
    if isinstance(document, list):
        return [close_to(part) for part in document]
    return pytest.approx(document, rel=1e-9, abs=1e-11) if isinstance(document, float) else document


def naive_estimates(episodes, gamma):
    """From a list of episodes, each a list of (ratio, reward, q, v). None where a denominator is 0."""
    n, horizon = len(episodes), max(map(len, episodes))
    padded = [steps + [(1.0, 0.0, 0.0, 0.0)] * (horizon + 1 - len(steps)) for steps in episodes]
    weights = [np.cumprod([step[0] for step in steps]).tolist() for steps in padded]
    returns = [sum(gamma**t * step[1] for t, step in enumerate(steps)) for steps in episodes]
    weighted = sum(w[-1] * g for w, g in zip(weights, returns, strict=True))
    total = sum(w[-1] for w in weights)
    dm = sum(steps[0][3] for steps in episodes) / n
    found = {"is": weighted / n if total else math.nan, "wis": weighted / total if total else math.nan}
    found |= {"pdis": 0.0, "wpdis": 0.0, "dm": dm, "dr": dm, "wdr": dm, "behaviour": sum(returns) / n}
    for t in range(horizon if gamma else 1):
        z = sum(w[t] for w in weights) or math.nan
        for steps, w in zip(padded, weights, strict=True):
            _, reward, q, _ = steps[t]
            residual = reward + gamma * steps[t + 1][3] - q
            for key, term in [
                ("pdis", reward / n),
                ("wpdis", reward / z),
                ("dr", residual / n),
                ("wdr", residual / z),
            ]:
                found[key] += gamma**t * w[t] * term
    if not any(w[0] for w in weights):
        found["pdis"] = math.nan
    return {key: None if math.isnan(value) else value for key, value in found.items()}


def as_lists(episodes):
    def steps(one):
        ratios = np.exp(one.column("target") - one.column("action_logp"))
        return list(zip(ratios, one.rewards, one.column("q"), one.column("v"), strict=True))

    return [steps(one) for one in episodes]


def stay_or_leave(rng, count, stay, horizon=10):
    """One state. Action 1 pays 1 and stays; action 0 pays 3 and ends the episode.

    The logging policy stays with probability 0.7 and the target with `stay`. Q and V are 80% of the truth.
    """
    stays = np.minimum(rng.geometric(0.3, count) - 1, horizon)
    lengths = np.minimum(stays + 1, horizon)
    t = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    stayed = t < np.repeat(stays, lengths)
    worth = np.array([stay_or_leave_value(stay, horizon - step) for step in range(horizon + 1)])
    return build_episodes(
        ids=[f"{start}-{number}" for start in [rng.integers(1 << 60)] for number in range(count)],
        lengths=lengths,
        endings=np.where(stays == horizon, Ending.TRUNCATED, Ending.TERMINATED),
        obs=np.zeros(len(t), np.int64),
        actions=stayed.astype(np.int64),
        rewards=np.where(stayed, 1.0, 3.0),
        new_obs=None,
        extras={
            "action_logp": np.log(np.where(stayed, 0.7, 0.3)),
            "target": np.log(np.where(stayed, stay, 1 - stay)),
            "q": 0.8 * np.where(stayed, 1 + 0.9 * worth[t + 1], 3.0),
            "v": 0.8 * worth[t],
        },
        spaces={"obs": Discrete("int64", (), 1), "actions": Discrete("int64", (), 2)},
    )


def stay_or_leave_value(stay, horizon=10):
    """At gamma 0.9. Step t is reached with probability stay^t and pays stay + 3 (1 - stay) on average."""
    return (3 - 2 * stay) * (1 - (0.9 * stay) ** horizon) / (1 - 0.9 * stay)


def naive_magic(episodes, gamma, counts):
    """From the lists that `naive_estimates` takes, and how often each episode is in each resample."""
    horizon = max(map(len, episodes))
    ratios, rewards, q, v = np.array(
        [steps + [(1.0, 0.0, 0.0, 0.0)] * (horizon + 1 - len(steps)) for steps in episodes], np.longdouble
    ).T
    weights, residuals = np.cumprod(ratios[:-1], axis=0), rewards[:-1] + gamma * v[1:] - q[:-1]
    if not gamma:
        weights, residuals = weights[:1], residuals[:1]
    totals = weights @ counts
    # A resample without the episodes that hold all the weight counts as empty.
    totals[totals <= 1e-200 * weights.max(axis=1, keepdims=True)] = np.nan
    with np.errstate(invalid="ignore"):
        terms = gamma ** np.arange(len(weights))[:, None] * ((weights * residuals) @ counts) / totals
        returns = np.cumsum([v[0] @ counts / counts.sum(axis=0), *terms], axis=0).astype(float)
    returns = returns[sorted({0, *np.geomspace(1, len(weights), 23).round().astype(int)})]
    own, replicates = returns[:, 0], returns[:, 1:][:, ~np.isnan(returns[-1, 1:])]
    if np.isnan(own[-1]):
        return None
    low, high = np.quantile(replicates[-1], [0.05, 0.95])
    bias = np.minimum(own - min(low, own[-1]), 0) + np.maximum(own - max(high, own[-1]), 0)
    errors = np.cov(replicates) + np.outer(bias, bias)
    errors += 1e-4 * np.diag(np.maximum(errors.diagonal(), max(1e-9 * np.abs(own).max(), 1e-150) ** 2))
    return float(least_on_simplex(errors) @ own)


def least_on_simplex(matrix):
    """The shares that minimise x' M x, by Murty's pivoting on the conditions for an optimum."""
    sizes, used = np.sqrt(matrix.diagonal()), np.ones(len(matrix), bool)
    matrix, wanted = matrix / np.outer(sizes, sizes), sizes.min() / sizes
    while True:
        x = np.zeros(len(matrix))
        x[used] = np.linalg.solve(matrix[used][:, used], wanted[used])
        if not (wrong := np.where(used, x < 0, matrix @ x < wanted - 1e-13)).any():
            return x / sizes / (x / sizes).sum()
        used[wrong.argmax()] ^= True
