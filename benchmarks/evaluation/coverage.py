"""How often 95% intervals hold the truth, among those that the verdict calls usable and among the rest."""

import collections
import functools
import sys
import tempfile
from pathlib import Path

import numpy as np

from rollbeam.estimators.registry import ESTIMATORS
from tests.evaluation.cartpole import mean_return, play, random_logs
from tests.evaluation.cases import MODEL, evaluate
from tests.evaluation.tabular import bandit, model_win, random_problem, save_policy

KEYS = [key for key, estimator in ESTIMATORS.items() if estimator.weights]
COLUMNS = ["recommended", "its gain", *KEYS]


def varied(rng):
    return *random_problem(rng), int(10 ** rng.uniform(2, 3.5))


def win(first, count, _rng):
    return model_win(), np.full((3, 2), 0.5), np.tile([first, 1 - first], (3, 1)), count


def clicks(count, _rng):
    return bandit([0.004, 0.008, 0.016]), np.array([[0.5, 0.3, 0.2]]), np.array([[0.2, 0.3, 0.5]]), count


# The name, the problem, its datasets as a multiple of the amount asked for, and whether Q is fitted.
SETTINGS = [
    ("Random MDPs, a noisy model", varied, 4, False),
    ("Random MDPs, fitted Q", varied, 2, True),
    ("ModelWin, a near policy", functools.partial(win, 0.42, 400), 1, False),
    ("ModelWin, a far policy", functools.partial(win, 0.33, 1500), 1, False),
    ("Rare clicks", functools.partial(clicks, 5000), 1, False),
]
# Episodes and gamma for random CartPole logs. Each dataset serves all strengths of leaning.
CARTPOLE = [(300, 1.0), (1000, 1.0), (4000, 1.0), (1000, 0.99), (1000, 0.9)]
STRENGTHS = [0.25, 0.5, 1.0, 1.5]
CARTPOLE_MULTIPLE = 0.6
TRUTH_ROUNDS, TRUTH_EPISODES = 200, 10_000


def outcomes(policy, truth, logged_truth):
    """For each estimator, the recommended one and its gain: whether it is usable, and whether it covers."""
    estimates, best = policy["estimates"], policy["verdict"]
    cases = [(key, estimates[key], estimates[key]["verdict"], truth) for key in KEYS if key in estimates]
    if best["estimator"]:
        entry = estimates[best["estimator"]]
        cases += [
            ("recommended", entry, best, truth),
            ("its gain", entry["gain"], entry["gain"]["verdict"], truth - logged_truth),
        ]
    for key, entry, verdict, wanted in cases:
        covers = entry["low"] is not None and entry["low"] - 1e-9 <= wanted <= entry["high"] + 1e-9
        yield key, verdict["status"] == "usable", covers


def solved_case(seed, setting, number):
    """A policy's result, its true return and the logger's. Each dataset has its own random stream."""
    rng, (_, problem, _, fitted) = np.random.default_rng([seed, 0, setting, number]), SETTINGS[setting]
    mdp, logger, target, count = problem(rng)
    q, truth = mdp.solve(target)
    episodes = mdp.play(rng, count, logger, target, q * rng.normal(1, 0.2, q.shape[1:]))
    if fitted:
        with tempfile.TemporaryDirectory() as folder:
            table = save_policy(Path(folder) / "p.json", target)
            result = evaluate(episodes, table, gamma=mdp.gamma, estimators="all")
    else:
        result = evaluate(episodes, gamma=mdp.gamma, **MODEL)
    return result["policies"][0], truth, mdp.solve(logger)[1]


@functools.cache
def played_lengths(seed, strength):
    rng = np.random.default_rng([seed, 1, round(100 * strength)])
    return np.concatenate([play(rng, TRUTH_EPISODES, strength)[0] for _ in range(TRUTH_ROUNDS)])


@functools.cache
def played_return(seed, strength, gamma):
    return mean_return(played_lengths(seed, strength), gamma)


def cartpole_cases(seed, setting, number):
    """One for each strength."""
    rng, (count, gamma) = np.random.default_rng([seed, 2, setting, number]), CARTPOLE[setting]
    policies = evaluate(*random_logs(rng, count, STRENGTHS), gamma=gamma)["policies"]
    return [
        (policy, played_return(seed, strength, gamma), played_return(seed, 0.0, gamma))
        for policy, strength in zip(policies, STRENGTHS, strict=True)
    ]


def share(hits):
    return f"{np.mean(hits):.1%} of {len(hits)}" if hits else "none"


def print_row(name, cases):
    usable, others = collections.defaultdict(list), []
    for policy, *truths in cases:
        for key, is_usable, covers in outcomes(policy, *truths):
            if is_usable or key in KEYS:
                (usable[key] if is_usable else others).append(covers)
    cells = map(share, [*(usable[column] for column in COLUMNS), others])
    print(name, len(cases), *cells, sep=" | ", flush=True)


def main(amount=200, seed=20261230):
    print("Setting", "Datasets", *COLUMNS, "Not usable", sep=" | ")
    for setting, (name, _, multiple, _) in enumerate(SETTINGS):
        print_row(name, [solved_case(seed, setting, number) for number in range(multiple * amount)])
    pooled = []
    for setting, (count, gamma) in enumerate(CARTPOLE):
        datasets = [cartpole_cases(seed, setting, n) for n in range(round(CARTPOLE_MULTIPLE * amount))]
        for strength, cases in zip(STRENGTHS, zip(*datasets, strict=True), strict=True):
            name = f"CartPole, {count} episodes, gamma {gamma:g}, lean {strength:g}"
            print_row(f"{name} (return {cases[0][1]:.3g})", cases)
            pooled += cases
    print_row("CartPole, all of these", pooled)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
