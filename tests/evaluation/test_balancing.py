"""Logs from several logging policies."""

import numpy as np
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import concat
from rollbeam.errors import DataError, UsageError
from tests.evaluation.cases import WEIGHTS_ALONE, close_to, cut_up, evaluate, values
from tests.evaluation.tabular import bandit, model_win, save_policy

NEAR, FAR, FIXED, TARGET = (np.tile([first, 1 - first], (3, 1)) for first in (0.5, 0.85, 1.0, 0.45))


def saved(folder, *policies):
    return [save_policy(folder / f"{number}.json", policy) for number, policy in enumerate(policies)]


def test_an_episodes_weight_is_over_the_mixture_of_all_policies(tmp_path):
    rng, loggers, counts = np.random.default_rng(0), (NEAR, FAR), (30, 70)
    episodes = concat(
        [model_win().play(rng, count, logger, TARGET) for count, logger in zip(counts, loggers, strict=True)]
    )
    target, *logged = (
        np.cumprod(each[episodes.obs, episodes.actions].reshape(100, 20), axis=1)
        for each in (TARGET, *loggers)
    )
    weights, rewards = target / np.average(logged, axis=0, weights=counts), episodes.rewards.reshape(100, 20)
    result = evaluate(episodes, logging_policies=saved(tmp_path, *loggers), **WEIGHTS_ALONE)
    assert values(result)["pdis"] == pytest.approx((weights * rewards).sum() / 100, rel=1e-5)
    assert values(result)["wis"] == pytest.approx(
        np.average(rewards.sum(axis=1), weights=weights[:, -1]), rel=1e-5
    )
    assert evaluate(
        cut_up(rng, episodes, 40), logging_policies=saved(tmp_path, *loggers), **WEIGHTS_ALONE
    ) == close_to(result)


@pytest.mark.parametrize("other", [FAR, FIXED], ids=["far", "deterministic"])
def test_adding_a_log_loses_no_answer_and_without_the_policies_says_so(tmp_path, other):
    rng, truth = np.random.default_rng(1), model_win().solve(TARGET)[1]
    first, second = (model_win().play(rng, 1000, each, TARGET) for each in (NEAR, other))
    alone = evaluate(first, **WEIGHTS_ALONE)["ranking"][0]
    unbalanced = evaluate([first, second], **WEIGHTS_ALONE)["policies"][0]["verdict"]
    assert alone["status"] == "usable" != unbalanced["status"] and "logging_policies" in unbalanced["text"]
    (both,) = evaluate([first, second], logging_policies=saved(tmp_path, NEAR, other), **WEIGHTS_ALONE)[
        "ranking"
    ]
    assert both["status"] == "usable" and both["low"] < truth < both["high"]
    assert both["high"] - both["low"] < 1.15 * (alone["high"] - alone["low"])


def test_two_policies_cover_together_what_neither_does(tmp_path):
    rng, mdp, target = np.random.default_rng(0), bandit([0.2, 0.4, 0.8]), np.array([[0.3, 0.1, 0.6]])
    loggers = np.array([[[0.5, 0.5, 0]], [[0, 0.2, 0.8]]])
    logs = [mdp.play(rng, 2000, each, target) for each in loggers]
    assert evaluate(logs)["ranking"] == []
    (entry,) = evaluate(logs, logging_policies=saved(tmp_path, *loggers))["ranking"]
    assert entry["status"] == "usable" and entry["low"] < 0.58 < entry["high"]


def test_an_episode_that_no_given_policy_made_is_refused(tmp_path):
    episodes = model_win().play(np.random.default_rng(0), 20, FAR, TARGET)
    with pytest.raises(DataError, match=r"episode .*, step 0: none of the logging policies"):
        evaluate(episodes, logging_policies=saved(tmp_path, NEAR))
    with pytest.raises(UsageError, match="cannot be a column"):
        evaluate(episodes, logging_policies="column:target")


def pushing_left(obs):
    return {"probs": np.tile([0.9, 0.1], (len(obs), 1))}


def test_two_recordings_in_one_dataset_through_the_command(tmp_path, cli):
    far = f"{__name__}:pushing_left"
    for seed, policy in enumerate(("random", far)):
        rb.record("CartPole-v1", tmp_path, policy=policy, episodes=400, seed=seed)
    command = "evaluate", tmp_path, "--policy", "random", "--estimators", "wpdis", "--json"
    assert "--logging-policy" in " ".join(cli(*command).json["policies"][0]["warnings"])
    (entry,) = cli(*command, "--logging-policy", "random", "--logging-policy", far).json["ranking"]
    assert entry["status"] == "usable" and entry["low"] < 22.2 < entry["high"]
