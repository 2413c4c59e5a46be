"""The result's other numbers, against hand-worked values and SciPy."""

import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError
from rollbeam.estimators.logspace import Moments
from rollbeam.estimators.registry import blend
from tests.evaluation.cases import MODEL, close_to, cut_up, evaluate, logged, numbers, random_episodes, values
from tests.evaluation.tabular import model_win

OPEN, DONE = Ending.OPEN, Ending.TERMINATED


def test_clipping_caps_the_running_product():
    # The weights 2, 4, 1 and 0.5 become 2, 3, 1 and 0.5.
    episodes = logged([3, 1], [1, 2, 3, 4], [0.8, 0.8, 0.1, 0.2], 0.4)
    result = evaluate(episodes, clip_weights=3)
    by_step = (2 + 2) / 2.5 + 6 / 3.5 + 3 / 1.5
    assert values(result) == pytest.approx({"is": 4, "pdis": 6.5, "wis": 8 / 1.5, "wpdis": by_step})
    assert result["policies"][0]["clipped_episodes"] == 1
    assert evaluate(episodes, clip_weights=4)["policies"][0]["clipped_episodes"] == 0


def test_closed_form_intervals():
    rng = np.random.default_rng(0)
    rewards, target = rng.uniform(1, 2, 50), rng.uniform(0, 1, 50)
    result = evaluate(logged([1] * 50, rewards, target), clip_weights=2, return_range=(1, 2))
    estimates = result["policies"][0]["estimates"]
    cases = [
        (result["behaviour"], rewards, 1),
        *((estimates[k], 2 * target * rewards, 4) for k in ("is", "pdis")),
    ]
    for entry, terms, width in cases:
        assert list(entry["student_t"].values()) == pytest.approx(
            stats.ttest_1samp(terms, 0).confidence_interval()
        )
        half = math.sqrt(2 * terms.var(ddof=1) * math.log(80) / 50) + 7 * width * math.log(80) / (3 * 49)
        assert entry["bernstein"] == pytest.approx({"low": terms.mean() - half, "high": terms.mean() + half})
    assert not {"student_t", "bernstein"} & (estimates["wis"].keys() | estimates["wpdis"].keys())


def test_a_bernstein_interval_needs_a_range_that_holds():
    mixed = logged([2] * 20, [9, -8] * 20, 0.5)
    estimates = evaluate(mixed, clip_weights=2, return_range="0,1")["policies"][0]["estimates"]
    assert "bernstein" in estimates["is"] and "bernstein" not in estimates["pdis"]
    assert "bernstein" not in evaluate(mixed, return_range="0,1")["policies"][0]["estimates"]["is"]
    with pytest.raises(DataError, match="episode e0: its discounted return is 5, outside"):
        evaluate(mixed, gamma=0.5, return_range="0,1")


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(1, 19), st.sampled_from([0.0, 900.0, -900.0]))
def test_merged_moments_are_those_of_all_the_values(seed, cut, shift):
    logs, factors, log_weights = np.random.default_rng(seed).normal(size=(3, 20))
    first, second = (
        Moments.of(logs[p] + shift, factors[p], log_weights[p]) for p in (slice(cut), slice(cut, 20))
    )
    merged, plain, weights = first.merged(second).on_scale(shift), np.exp(logs) * factors, np.exp(log_weights)
    expected = [np.average((plain - 0.3) ** power, weights=weights) for power in (2, 3)]
    assert merged.about(0.3) == pytest.approx(expected)
    assert merged.fourth == pytest.approx(np.average((plain - merged.mean) ** 4, weights=weights))
    assert merged.log_weight == pytest.approx(math.log(weights.sum()))


def test_magic_minimises_the_estimated_error_as_a_general_solver_does():
    rng = np.random.default_rng(0)
    returns = np.cumsum(
        rng.normal(0, [[0.05], [0.1], [0.2], [0.4]], (4, 401)) + np.c_[[3, 0.9, 0.2, 0.1]], axis=0
    )
    low, high = np.quantile(returns[-1, 1:], [0.05, 0.95])
    bias = np.minimum(returns[:, 0] - min(low, returns[-1, 0]), 0) + np.maximum(returns[:, 0] - high, 0)
    errors = np.cov(returns[:, 1:]) + np.outer(bias, bias)
    total = optimize.LinearConstraint(np.ones(4), 1, 1)
    best = optimize.minimize(
        lambda x: x @ errors @ x, np.full(4, 0.25), bounds=[(0, 1)] * 4, constraints=total, tol=1e-12
    )
    assert bias[0] < 0 and 0.05 < best.x.max() < 0.99
    assert blend(returns).shares == pytest.approx(best.x, abs=2e-3)


@pytest.mark.parametrize("error", [0.0, 5.0])
def test_magic_follows_a_right_model_and_leaves_a_wrong_one(error):
    mdp, logger, target = model_win(), np.full((3, 2), 0.5), np.tile([0.4, 0.6], (3, 1))
    q, truth = mdp.solve(target)
    result = evaluate(mdp.play(np.random.default_rng(0), 2000, logger, target, q + error), **MODEL)
    estimates, found = result["policies"][0]["estimates"], values(result)
    assert found["dm"] == pytest.approx(truth + error)
    assert found["magic"] == pytest.approx(found["wdr" if error else "dm"], abs=0.02)
    assert estimates["magic"]["model_after"] == pytest.approx(20 if error else 0, abs=0.5)
    assert (
        estimates["magic"]["low"]
        <= estimates["wdr"]["low"]
        < estimates["wdr"]["high"]
        <= estimates["magic"]["high"]
    )


def test_the_ranking_has_paired_leads():
    rng = np.random.default_rng(0)
    won = rng.random(2000) < 0.5
    columns = {name: np.log(np.where(won, p, 1 - p)) for name, p in (("best", 0.61), ("worst", 0.3))}
    episodes = logged([1] * 2000, won + rng.normal(size=2000), np.where(won, 0.6, 0.4), **columns)
    episodes = episodes.with_column("never", pa.array(np.full(2000, -np.inf)))
    result = evaluate(episodes, [f"column:{name}" for name in ("worst", "never", "target", "best")])
    best, second, last = result["ranking"]
    assert (best["name"], second["name"], last["name"], last["lead"]) == ("best", "target", "worst", None)
    assert best["low"] < second["value"]  # Their own intervals cannot tell them apart.
    assert 0.008 < best["lead"]["low"] < 0.01 < best["lead"]["high"] < 0.012
    assert best["gain"]["low"] < 0.11 < best["gain"]["high"] and last["gain"]["high"] < 0


def test_the_logged_figures_and_the_weighted_returns():
    versions = np.array([7, 8, 8, 3, 7, 7])
    episodes = logged([3, 1, 2], [1, 2, 3, -4, 5, 0], [0.25, 0.5, 0.5, 1, 0.5, 0.75], weights_seq_no=versions)
    result = evaluate(episodes, gamma=0.5)
    third, seventh = result["logged"]["by_weights_seq_no"]
    assert result["logged"]["return"] == close_to({"mean": 7 / 3, "min": -4, "max": 6})
    assert result["logged"]["length"] == {"mean": 2, "min": 1, "max": 3}
    assert (third["first"], third["episodes"], third["return"]["max"]) == (3, 1, -4)
    assert (seventh["last"], seventh["steps"], seventh["return"]) == (7, 5, {"mean": 5.5, "min": 5, "max": 6})
    policy = result["policies"][0]  # The weights are 0.5, 2 and 1.5, and the returns 2.75, -4 and 5.
    found = {key: entry["value"] for key, entry in policy["weighted_return"].items()}
    assert found == pytest.approx({"mean": (1.375 - 8 + 7.5) / 3, "min": -8, "max": 7.5})
    assert policy["weight_histogram"]["bins"] == close_to(
        [
            {"low": 10**-0.375, "high": 10**-0.125, "episodes": 1},
            {"low": 10**0.125, "high": 10**0.375, "episodes": 2},
        ]
    )
    assert policy["nll"]["value"] == pytest.approx(-math.log(0.25 * 0.5**3 * 0.75) / 6)


def test_many_versions_are_grouped_alike_in_any_order():
    rng = np.random.default_rng(0)
    episodes = random_episodes(rng, [1] * 500).with_column("weights_seq_no", pa.array(np.arange(500) * 3))
    result = evaluate(episodes)
    groups = result["logged"]["by_weights_seq_no"]
    assert len(groups) == 24
    for group in groups:
        rewards = episodes.rewards[group["first"] // 3 : group["last"] // 3 + 1]
        assert (group["episodes"], group["return"]["mean"]) == (len(rewards), pytest.approx(rewards.mean()))
    assert evaluate(cut_up(rng, episodes, 20)) == close_to(result)


def test_the_likelihood_needs_no_rewards_no_action_logp_and_no_ends():
    episodes = logged([2, 1], None, [0.5, 0.25, 1.0], endings=[OPEN, OPEN], never=np.array([0, -np.inf, 0]))
    episodes = episodes.with_column("action_logp", pa.nulls(3, pa.float64()))
    first, second = evaluate(episodes, ["column:target", "column:never"], estimators="none")["policies"]
    assert first["nll"] == close_to({"value": math.log(2), "steps": 3, "impossible_steps": 0})
    assert second["nll"] == {"value": None, "steps": 3, "impossible_steps": 1}
    assert first["verdict"] is first["ess"] is None


def test_dm_needs_no_action_logp_and_the_others_offer_cloning():
    episodes = logged([1], 1, 0.5, q=np.ones(1), v=np.full(1, 4.0)).with_column("action_logp", pa.nulls(1))
    assert values(evaluate(episodes, estimators="dm", **MODEL)) == {"dm": 4}
    with pytest.raises(DataError, match=r"action_logp is missing.* fit_behaviour=True"):
        evaluate(episodes, **MODEL)


def test_bootstrapping_needs_the_reason_for_an_end_and_the_value_after_it():
    def run(ending, value):
        episodes = logged([2], 1, 0.5, endings=[ending], after=pa.array([None, value], pa.float64()))
        return evaluate(episodes, gamma=0.5, truncation="bootstrap", next_v_column="after")

    assert numbers(run(Ending.TRUNCATED, 8.0)["policies"][0]["estimates"]["is"])[0] == 1.5 + 0.25 * 8
    assert values(run(Ending.BOTH, None))["is"] == 1.5
    with pytest.raises(DataError, match=r"step 1: after is nan.*truncation=.end."):
        run(Ending.TRUNCATED, None)
    with pytest.raises(DataError, match="`done_means`"):
        run(Ending.UNKNOWN, 8.0)
