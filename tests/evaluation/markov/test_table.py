"""Marginalised importance sampling, beside its formulas and on logs that break its assumptions."""

import pickle

import numpy as np
import pytest

from rollbeam.episodes.batch import Ending
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from tests.evaluation.cases import close_to, cut_up, evaluate
from tests.evaluation.long_scenarios import CANDIDATES, LOGGER, episodes_of, order_up_to, stocking
from tests.evaluation.scenarios import Case
from tests.evaluation.tabular import Mdp, model_fail, model_win, random_problem, save_policy


def counted_value(episodes, target, horizon, gamma, counts):
    """The value in the task that the logs show, with each episode counted so many times."""
    states, weights = len(target), np.repeat(counts, episodes.lengths)
    obs, actions, inner = episodes.obs, episodes.actions, episodes.t < horizon - 1
    visits, paid, moves = *np.zeros((2, *target.shape)), np.zeros((*target.shape, states + 1))
    np.add.at(visits, (obs, actions), weights)
    np.add.at(paid, (obs, actions), weights * episodes.rewards)
    np.add.at(moves, (obs[inner], actions[inner], episodes.new_obs[inner]), weights[inner])
    start = np.bincount(obs[episodes.t == 0], counts, states) / counts.sum()
    return Mdp(
        start, moves / moves.sum(axis=2, keepdims=True), (paid / visits)[..., None], horizon, gamma
    ).solve(target)[1]


@pytest.mark.parametrize(("gamma", "ending"), [(1.0, 0.0), (0.9, 0.0), (1.0, 0.02)])
def test_the_value_is_the_counted_tasks_and_the_interval_is_its_jackknifes(gamma, ending):
    rng, count = np.random.default_rng(0), 150
    moves = np.concatenate([rng.dirichlet(np.ones(4), (4, 2)), ending * rng.random((4, 2, 1))], axis=2)
    mdp = Mdp(np.full(4, 0.25), moves / moves.sum(axis=2, keepdims=True), rng.random((4, 2, 5)), 60, gamma)
    target = rng.dirichlet(np.full(2, 0.5), 4)
    episodes = mdp.play(rng, count, np.full((4, 2), 0.5), target)
    entry = evaluate(episodes, gamma=gamma, estimators="mis")["policies"][0]["estimates"]["mis"]
    assert entry["value"] == pytest.approx(
        counted_value(episodes, target, 60, gamma, np.ones(count)), rel=1e-9
    )
    error = np.std(
        [counted_value(episodes, target, 60, gamma, 1 - left) for left in np.eye(count)]
    ) * np.sqrt(count - 1)
    assert 0.9 < (entry["high"] - entry["low"]) / (2 * 1.96 * error) < 1.35
    assert entry["verdict"]["status"] == "usable"


def test_a_policy_and_its_column_agree(tmp_path):
    mdp, logger, target = random_problem(np.random.default_rng(4))
    mdp.horizon = 30
    episodes = mdp.play(np.random.default_rng(0), 300, logger, target)
    column, table = (
        evaluate(episodes, each)["policies"][0]["estimates"]["mis"]
        for each in ("column:target", save_policy(tmp_path / "p.json", target))
    )
    assert [column[key] for key in ("value", "low", "high")] == pytest.approx(
        [table[key] for key in ("value", "low", "high")], rel=1e-5
    )


def test_a_time_limit_that_is_logged_as_a_termination_is_still_one():
    case = stocking(np.random.default_rng(0), 200, 200, CANDIDATES["more stock"])
    truncated = case.result()["ranking"][0]
    case.episodes.endings[:] = Ending.TERMINATED
    assert case.result()["ranking"][0] == close_to(truncated)


def test_a_sample_is_the_same_however_the_log_was_cut_and_merged(monkeypatch, tmp_path):
    monkeypatch.setattr("rollbeam.evaluation.markov.sample._MOST_STEPS", 12_000)
    rng = np.random.default_rng(0)
    case = stocking(rng, 400, 100, target := order_up_to(6))
    options = EvaluationOptions.create(policy := save_policy(tmp_path / "p.json", target))
    whole, tallies = evaluate(case.episodes, policy), []
    for batch in cut_up(rng, case.episodes, 30):
        worker = Evaluator(options)
        tallies.append(pickle.loads(pickle.dumps(worker.add(worker.start(), batch))))
    merged = Evaluator(options).merge(tallies)
    assert Evaluator(options).result(merged) == close_to(whole)
    entry = whole["policies"][0]["estimates"]["mis"]
    assert entry["checks"]["episodes"] == 12_000 // 115 and entry["low"] < case.values[0] < entry["high"]
    assert len(pickle.dumps(merged.sample)) < 12_000 * 30


def two_actions(rewards_of):
    """One state. The logging policy is uniform, and the candidate takes action 1 nine times in ten."""
    rng = np.random.default_rng(0)
    actions = rng.integers(0, 2, (300, 100))
    rewards = rewards_of(actions) + rng.normal(0, 1, actions.shape)
    episodes = episodes_of(rng, 0 * actions, actions, np.log(np.full(actions.shape, 0.5)), rewards)
    return Case(episodes, [[[0.1, 0.9]]], [], 0).result()["policies"][0]


@pytest.mark.parametrize(
    "rewards_of",
    [
        pytest.param(lambda a: 0.2 * (a == np.roll(a, 1, axis=0)), id="a cost of switching"),
        pytest.param(lambda a: 0.2 * np.roll(a, 37, axis=0), id="a late effect"),
        pytest.param(lambda a: 0.02 * np.cumsum(a - 0.5, axis=0), id="a lasting effect"),
        pytest.param(lambda a: 0.2 * a * np.linspace(0, 1, len(a))[:, None], id="a trend"),
        pytest.param(lambda a: 0.2 * np.linspace(-1, 1, a.shape[1]) + 0 * a, id="episodes that differ"),
    ],
)
def test_hidden_state_is_found_and_leaves_no_interval(rewards_of):
    entry = two_actions(rewards_of)["estimates"]["mis"]
    assert entry["checks"]["hidden_state"] and "hides some state" in entry["verdict"]["reason"]
    assert entry["low"] is entry["gain"]["low"] is None


def test_the_same_log_without_it_is_usable():
    policy = two_actions(lambda a: 0.2 * a)
    entry = policy["estimates"][policy["verdict"]["estimator"]]
    assert entry["low"] < 300 * 0.9 * 0.2 < entry["high"] and policy["verdict"]["text"].startswith("Use MIS")
    assert policy["warnings"] == []


def test_the_recommendation_follows_the_evidence():
    """Thomas and Brunskill's two tasks: no model of the observations is right on the first."""
    rng, verdicts = np.random.default_rng(0), []
    for mdp, first in ((model_fail(), 0.7), (model_win(), 0.37)):
        episodes = mdp.play(rng, 2000, np.full((3, 2), 0.5), np.tile([first, 1 - first], (3, 1)))
        policy = evaluate(episodes)["policies"][0]
        verdicts.append(
            [
                policy["verdict"]["estimator"],
                *(policy["estimates"][key]["verdict"]["status"] for key in ("wpdis", "mis")),
            ]
        )
    assert verdicts == [["wpdis", "usable", "unusable"], ["mis", "usable", "usable"]]


def test_a_lead_between_a_weighted_and_a_markov_estimate_holds_the_truth():
    rng = np.random.default_rng(0)
    case, other = (
        stocking(rng, 1000, 100, each)
        for each in (0.99 * LOGGER + 0.01 * order_up_to(8), order_up_to(8, 0.1))
    )
    case.policies += other.policies
    first, second = case.result()["ranking"]
    assert (first["estimator"], second["estimator"], first["lead"]["verdict"]["status"]) == (
        "wpdis",
        "mis",
        "usable",
    )
    assert 0 < first["lead"]["low"] < case.values[0] - other.values[0] < first["lead"]["high"]


def test_a_sample_that_a_few_huge_episodes_do_not_fit_in_is_not_trusted(monkeypatch):
    monkeypatch.setattr("rollbeam.evaluation.markov.sample._MOST_STEPS", 20_000)
    rng = np.random.default_rng(2)
    case, huge = (stocking(rng, *size, order_up_to(6)) for size in ((400, 20), (1, 21_000)))
    case.episodes = [case.episodes, huge.episodes]
    for each in case.episodes:
        each.endings[:] = Ending.TERMINATED
    entry = case.result()["policies"][0]["estimates"]["mis"]
    assert "unlike the whole log" in entry["verdict"]["reason"] and entry["low"] is None
