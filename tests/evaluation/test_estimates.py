import math
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbeam.episodes.ids import hash_ids
from rollbeam.estimators.accumulator import sample_counts
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from tests.evaluation.cases import (
    MODEL,
    WEIGHTS_ALONE,
    as_lists,
    close_to,
    cut_up,
    evaluate,
    logged,
    naive_estimates,
    naive_magic,
    numbers,
    random_episodes,
    stay_or_leave,
    stay_or_leave_value,
    values,
)


@pytest.mark.parametrize(("gamma", "ordinary", "per_decision"), [(1, 1.536, 1.488), (0.5, 0.704, 0.752)])
def test_one_episode_by_hand(gamma, ordinary, per_decision):
    # The weights are 0.4, 0.16 and 0.256.
    found = values(evaluate(logged([3], [1, 2, 3], [0.2, 0.2, 0.8]), gamma=gamma))
    own = 1 + 2 * gamma + 3 * gamma**2
    assert found == pytest.approx({"is": ordinary, "pdis": per_decision, "wis": own, "wpdis": own})


def test_a_finished_episode_stays_in_the_denominator():
    # The weights are 0.4, 0.16, 0.256 and 1.6, 0.64; the returns 5.23 and 8.5.
    result = evaluate(logged([3, 2], [1, 2, 3, 4, 5], [0.2, 0.2, 0.8, 0.8, 0.2]), gamma=0.9)
    weighted = 0.256 * 5.23 + 0.64 * 8.5
    by_step = (0.4 + 6.4) / 2 + 0.9 * (0.32 + 3.2) / 0.8 + 0.81 * 0.768 / (0.256 + 0.64)
    expected = {"is": weighted / 2, "pdis": 5.29504, "wis": weighted / 0.896, "wpdis": by_step}
    assert values(result) == pytest.approx(expected)
    assert result["behaviour"]["value"] == pytest.approx(6.865)
    policy = result["policies"][0]
    assert policy["ess"] == pytest.approx(0.896**2 / (0.256**2 + 0.64**2))
    assert policy["mean_weight"] == close_to({"value": 0.448, "standard_error": {"value": 0.192}})
    assert policy["largest_weight_share"] == pytest.approx(0.64 / 0.896)


def test_a_solved_mdp():
    result = evaluate(stay_or_leave(np.random.default_rng(0), 20_000, 0.8), gamma=0.9, **MODEL)
    truth, found = stay_or_leave_value(0.8), values(result)
    assert found.pop("dm") == pytest.approx(0.8 * truth)
    assert found == pytest.approx(dict.fromkeys(found, truth), rel=0.02)
    assert result["behaviour"]["value"] == pytest.approx(stay_or_leave_value(0.7), rel=0.01)
    assert result["warnings"] == result["policies"][0]["warnings"] == []


def test_the_logging_policy_gets_the_logged_return_and_its_interval():
    rng = np.random.default_rng(1)
    episodes = random_episodes(rng, rng.integers(1, 30, 200))
    result = evaluate(episodes, ["column:target", "column:action_logp"])
    returns = np.add.reduceat(episodes.rewards, episodes.offsets[:-1])
    behaviour = result["behaviour"]
    assert behaviour["value"] == pytest.approx(returns.mean())
    assert behaviour["high"] - behaviour["low"] == pytest.approx(3.92 * returns.std() / 200**0.5, rel=0.15)
    for entry in result["policies"][1]["estimates"].values():
        assert numbers(entry) == pytest.approx(numbers(behaviour), rel=1e-12)
        assert numbers(entry["gain"]) == [0, 0, 0]
    assert result["policies"][1]["ess"] == 200


@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=30),
    gamma=st.sampled_from([0, 0.5, 0.99, 1]),
    zero_share=st.sampled_from([0, 0.05, 0.5]),
    workers=st.integers(1, 4),
)
def test_any_cutting_and_merging_gives_the_naive_answer(seed, lengths, gamma, zero_share, workers):
    rng = np.random.default_rng(seed)
    episodes = random_episodes(rng, lengths, zero_share)
    evaluator = Evaluator(EvaluationOptions.create("column:target", gamma=gamma, **MODEL))
    tallies = [evaluator.start() for _ in range(workers)]
    for batch in cut_up(rng, episodes, rng.integers(12)):
        tally = evaluator.add(tallies[rng.integers(workers)], batch)
        if rng.random() < 0.5:
            evaluator.flush(tally)
    while len(tallies) > 1:
        pair = [pickle.loads(pickle.dumps(tallies.pop(rng.integers(len(tallies))))) for _ in range(2)]
        tallies.append(evaluator.merge(pair))
    result = evaluator.result(tallies[0])
    found = values(result) | {"behaviour": result["behaviour"]["value"]}
    magic = naive_magic(as_lists(episodes), gamma, sample_counts(hash_ids(episodes.id_column)))
    assert found == close_to(naive_estimates(as_lists(episodes), gamma) | {"magic": magic})
    assert result == close_to(evaluate(episodes, gamma=gamma, **MODEL))


def test_intervals_are_those_of_resampled_copies_of_the_data():
    rng = np.random.default_rng(2)
    episodes = random_episodes(rng, rng.integers(1, 6, 16))
    lists = as_lists(episodes)
    replicates = [
        naive_estimates([lists[i] for i in np.repeat(np.arange(16), counts)], 0.9)
        for counts in sample_counts(hash_ids(episodes.id_column, 7)).astype(int).T[1:]
    ]
    result = evaluate(episodes, gamma=0.9, seed=7, estimators="is,pdis,wis,wpdis,dm,dr,wdr", **MODEL)
    for key, entry in (result["policies"][0]["estimates"] | {"behaviour": result["behaviour"]}).items():
        bounds = np.quantile([replicate[key] for replicate in replicates], [0.025, 0.975], method="weibull")
        assert [entry["low"], entry["high"]] == pytest.approx(bounds, rel=1e-9)
        if key != "behaviour":
            gains = [replicate[key] - replicate["behaviour"] for replicate in replicates]
            bounds = np.quantile(gains, [0.025, 0.975], method="weibull")
            assert numbers(entry["gain"])[1:] == pytest.approx(bounds, rel=1e-9)
    assert evaluate(episodes, gamma=0.9, seed=8)["behaviour"]["low"] != result["behaviour"]["low"]


def test_each_policy_has_its_own_model_columns():
    episodes = logged([1], 0, 0.5, a=np.array([1.0]), b=np.array([2.0]))
    columns = {"second": "b", "first": "a"}
    policies = {"first": "column:target", "second": "column:target"}
    result = evaluate(episodes, policies, q_column=columns, v_column=columns, estimators="DM")
    assert [(p["name"], p["estimates"]["dm"]["value"]) for p in result["policies"]] == [
        ("first", 1),
        ("second", 2),
    ]


def test_extreme_weights_leave_other_episodes_exact():
    episodes = logged([1, 1, 1], [0, 5, 3], 1.0, 1.0)
    episodes = episodes.with_column("target", pa.array([2000.0, -3.4e38, math.log(0.5)]))
    found = values(evaluate(episodes))
    assert (found["is"], found["pdis"]) == pytest.approx((0.5, 0.5))


def test_a_very_long_episode_has_stepwise_intervals_in_little_memory():
    episodes = logged([100_000] + [2] * 2000, 1, 0.5)
    tracemalloc.start()
    result = evaluate(episodes, **WEIGHTS_ALONE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # One array of replicates by step would be 320 MB.
    estimates = result["policies"][0]["estimates"]
    assert values(result) == pytest.approx(dict.fromkeys(estimates, 104_000 / 2001))
    assert numbers(estimates["wis"]) == pytest.approx(numbers(result["behaviour"]))
    assert numbers(estimates["wpdis"]) == pytest.approx(numbers(result["behaviour"]))


@pytest.mark.parametrize("key", ["is", "pdis", "wis", "wpdis", "dm", "dr", "wdr", "magic"])
def test_an_estimator_gives_the_same_alone_as_beside_the_others(key):
    rng = np.random.default_rng(0)
    episodes = random_episodes(rng, rng.integers(1, 9, 60))
    alone, beside = (
        evaluate(episodes, estimators=chosen, **MODEL)["policies"][0]["estimates"][key]
        for chosen in (key, "all")
    )
    assert alone["low"] is not None
    assert [*numbers(alone), *numbers(alone["gain"])] == pytest.approx(
        [*numbers(beside), *numbers(beside["gain"])]
    )
