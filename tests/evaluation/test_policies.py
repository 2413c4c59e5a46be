"""Policies that are run, against their log-probabilities worked out beforehand."""

import pickle

import numpy as np
import pytest

from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.episodes.spaces import Discrete, make_box
from rollbeam.errors import DataError, UsageError
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from tests.evaluation.cases import WEIGHTS_ALONE, anonymous, close_to, cut_up, evaluate, logged, stay_or_leave


def summing_policy():
    """Prefers action 1 by the sum of the episode's observations so far."""

    def act(obs, state):
        total = state + obs
        return {"logits": np.concatenate([0 * total, total], axis=1), "state_out": total}

    act.initial_state = np.zeros(1)
    return act


def test_a_recurrent_policy_sees_whole_episodes_that_workers_saw_in_pieces():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 12, 20)
    rows = lengths.sum()
    obs, actions = rng.normal(0, 0.2, (rows, 1)), rng.integers(0, 2, rows)
    totals = np.concatenate([np.cumsum(part) for part in np.split(obs, np.cumsum(lengths)[:-1])])
    episodes = build_episodes(
        ids=[str(number) for number in range(20)],
        lengths=lengths,
        endings=[Ending.TERMINATED] * 19 + [Ending.OPEN],
        obs=obs,
        actions=actions,
        rewards=rng.random(rows),
        new_obs=None,
        extras={
            "action_logp": np.log(np.full(rows, 0.5)),
            "known": actions * totals - np.logaddexp(0, totals),
        },
        spaces={"obs": make_box("float64", (1,), -9, 9), "actions": Discrete("int64", (), 2)},
    )
    options = EvaluationOptions.create({"recurrent": summing_policy, "uniform": "random"}, **WEIGHTS_ALONE)
    tallies = []
    for batch in cut_up(rng, episodes, 15):
        worker = Evaluator(options)
        tallies.append(pickle.loads(pickle.dumps(worker.add(worker.start(), batch))))
    driver = Evaluator(options)
    expected = evaluate(
        episodes, {"recurrent": "column:known", "uniform": "column:action_logp"}, **WEIGHTS_ALONE
    )
    found = anonymous(driver.result(driver.merge(tallies)))
    assert found["policies"][0]["nll"]["steps"] == rows - lengths[-1]
    ratios = 2 * np.exp(episodes.column("known"))
    for result, counted in ((found, rows - lengths[-1]), (expected, rows)):
        assert result["policies"][0]["support"].pop("mean_ratio") == pytest.approx(ratios[:counted].mean())
    for policy in found["policies"] + expected["policies"]:
        del policy["nll"], policy["verdict"]["text"]
    assert found == close_to(expected)


def test_a_policy_loads_once_for_all_batches_and_is_not_pickled():
    loads = []

    def factory():
        loads.append(1)
        return lambda obs: {"logits": np.zeros((len(obs), 2))}

    evaluate(list(stay_or_leave(np.random.default_rng(0), 5, 0.5)), factory)
    assert len(loads) == 2  # Once is for its fingerprint.
    evaluator = Evaluator(EvaluationOptions.create(summing_policy))
    before = pickle.dumps(evaluator)
    evaluator.check(stay_or_leave(np.random.default_rng(0), 5, 0.5).spec)
    assert pickle.dumps(evaluator) == before


def test_check_refuses_a_policy_that_does_not_fit(tmp_path):
    (tmp_path / "three.json").write_text('{"probs": [[0.2, 0.3, 0.5]]}')
    evaluator = Evaluator(EvaluationOptions.create(tmp_path / "three.json"))
    with pytest.raises(UsageError, match=r"three\.json"):
        evaluator.check(stay_or_leave(np.random.default_rng(0), 5, 0.5).spec)


def test_episodes_of_another_environment_are_refused():
    other = logged([1], 1, 0.5, obs=np.zeros((1, 3)))
    with pytest.raises(DataError, match=r"episode e0: obs holds float64\[3\], but earlier .* Discrete\(1\)"):
        evaluate([stay_or_leave(np.random.default_rng(0), 5, 0.5), other], "random")
