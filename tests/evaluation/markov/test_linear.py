"""The linear estimator, on tasks whose true returns were played."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import block_diag

import rollbeam as rb
from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.errors import UsageError
from rollbeam.evaluation.markov import linear
from tests.evaluation.cartpole import play, right_probability
from tests.evaluation.cases import close_to, cut_up, evaluate
from tests.evaluation.long_scenarios import line, spring


def test_a_deterministic_policy_needs_no_option_and_no_propensities(tmp_path):
    rng = np.random.default_rng(0)
    case = spring(rng, rounds=2)
    policy = case.result()["policies"][0]
    ((key, entry),) = policy["estimates"].items()
    assert (key, policy["verdict"]["status"], policy["ess"]) == ("lstd", "usable", None)
    assert case.logged / 2 < entry["low"] < case.values[0] < entry["high"] < 0
    bare = replace(case.episodes, steps=case.episodes.steps.drop_columns("action_logp"))
    assert evaluate(cut_up(rng, bare, 9), case.policies)["policies"][0]["estimates"] == close_to({key: entry})
    rb.write(bare, tmp_path)
    assert rb.evaluate(tmp_path, case.policies, workers=2)["policies"][0]["estimates"] == close_to(
        {key: entry}
    )
    with pytest.raises(UsageError, match="deterministic over continuous actions"):
        case.result(estimators="wpdis")


def test_many_policies_are_told_how_to_get_the_answer_that_a_few_get():
    case = line(np.random.default_rng(0), count=40, rounds=1)
    alone = case.result()["policies"][0]["estimates"]["lstd"]
    case.policies *= 3
    assert case.result()["policies"][2]["verdict"]["text"].endswith('add estimators="lstd".')
    assert case.result(estimators="lstd")["policies"][2]["estimates"]["lstd"]["value"] == pytest.approx(
        alone["value"]
    )


@pytest.mark.parametrize(("shown", "is_hidden"), [([0, 1, 2, 3], False), ([0, 2], True)])
def test_cartpole_without_its_speeds_hides_state(shown, is_hidden):
    lengths, obs, actions = play(np.random.default_rng(0), 1000, 0.0)
    episodes = build_episodes(
        ids=list(map(str, range(1000))),
        lengths=lengths,
        endings=np.full(1000, Ending.TERMINATED),
        obs=obs[:, shown],
        actions=actions,
        rewards=np.ones(len(obs)),
        new_obs=None,
    )

    def leaning(obs):
        right = right_probability(np.pad(obs[:, [0, 0, shown.index(2)]], ((0, 0), (0, 1))), 2.0)
        return {"probs": np.stack([1 - right, right], axis=1)}

    entry = evaluate(episodes, leaning, estimators="lstd")["policies"][0]["estimates"]["lstd"]
    assert entry["checks"]["hidden_state"] == is_hidden


def test_too_many_numbers_to_check_the_fit_give_no_interval():
    rng = np.random.default_rng(0)
    case = line(rng, count=40, steps=200, rounds=1)
    case.episodes = case.episodes.replace(obs=np.hstack([case.episodes.obs, rng.normal(size=(8000, 9))]))
    entry = case.result(estimators="lstd")["policies"][0]["estimates"]["lstd"]
    assert entry["value"] == pytest.approx(case.values[0], rel=0.2)
    assert (entry["verdict"]["status"], entry["low"]) == ("rough", None)


def test_a_function_that_picks_undeclared_actions_is_valued_as_its_table_is():
    case = line(np.random.default_rng(0), count=40, steps=200, rounds=1)
    picks = lambda obs: np.digitize(-obs[:, 0], [-0.3, 0.3])  # noqa: E731
    case.policies = [lambda obs: {"actions": picks(obs)}, lambda obs: {"probs": np.eye(3)[picks(obs)]}]
    chosen, listed = (each["estimates"]["lstd"] for each in case.result(estimators="lstd")["policies"])
    assert chosen["low"] is not None and chosen["value"] == pytest.approx(listed["value"])


def test_a_growing_mode_is_damped_and_the_others_are_kept():
    basis = np.random.default_rng(0).normal(size=(5, 5))
    turn = 1.02 * np.array([[0.6, 0.8], [-0.8, 0.6]])
    moves = basis @ block_diag(1.0, 0.9, -0.5, turn) @ np.linalg.inv(basis)
    assert linear._grows(moves) and not linear._grows(damped := linear._stabilised(moves))
    assert sorted(np.abs(np.linalg.eigvals(damped))) == pytest.approx([0.5, 0.9, 1 / 1.02, 1 / 1.02, 1])


def test_a_task_without_noise_gets_a_value_but_no_interval(tmp_path):
    rb.record("Pendulum-v1", tmp_path, episodes=100, seed=0)
    result = rb.evaluate(tmp_path, "random", gamma=0.99, estimators="lstd")
    entry = result["policies"][0]["estimates"]["lstd"]
    assert entry["value"] == pytest.approx(result["behaviour"]["value"], rel=0.1)
    assert (entry["verdict"]["status"], entry["low"]) == ("rough", None)
    assert "from its form" in entry["verdict"]["reason"]
