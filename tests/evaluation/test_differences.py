"""The intervals and verdicts of gains and leads, and what rare rewards and time do to them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy import stats

from tests.evaluation import scenarios
from tests.evaluation.cases import evaluate, numbers
from tests.evaluation.scenarios import bandit, rows_of


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def status(entry):
    return entry["verdict"]["status"]


def test_a_side_without_rewards_gets_the_poisson_limit(rng):
    """Both policies act alike in 20,000 rows, of which 200 pay. In 100 more they differ, and none pays."""
    actions, segment = np.r_[np.zeros(20_098, np.int64), 1, 1], np.arange(20_100) >= 20_000
    logger = np.where(segment, np.where(actions, 0.02, 0.98), 1.0)
    episodes = rows_of(
        rng, 1 * segment, actions, logger, np.arange(20_100) < 200, p=np.where(segment, 1 - logger, 1)
    )
    (entry,) = evaluate(episodes, "prob:p")["ranking"]
    assert (status(entry), status(entry["gain"])) == ("usable", "rough")
    assert "in effect 0 on one side" in entry["gain"]["verdict"]["reason"]
    assert entry["gain"]["high"] == pytest.approx(stats.gamma.ppf(0.975, 1) * 48 / 20_100, rel=0.1)
    assert entry["gain"]["episodes_needed"] > 100 * 20_100


def test_a_lead_rests_on_where_the_two_candidates_differ(rng):
    first = np.array([[0.1, 0.89, 0.01], [0.1, 0.89, 0.01]])
    second = np.array([[0.1, 0.89, 0.01], [0.1, 0.01, 0.89]])
    case = bandit(rng, 20_000, (0.49, 0.49, 0.02), first, (0.02, 0.05, 0.05), (0.99, 0.01))
    ranking = replace(case, policies=[first, second]).result()["ranking"]
    assert [status(entry["gain"]) for entry in ranking] == ["usable"] * 2
    assert "too few rewards" in ranking[0]["lead"]["verdict"]["reason"]


def test_a_gain_is_usable_beside_a_value_that_one_unchanged_episode_makes_rough(rng):
    case = bandit(rng, 5000, (0.5, 0.5), [(0.5, 0.5), (0.1, 0.9)], (0.2, 0.6), (0.5, 0.5))
    rewards = case.episodes.rewards.copy()
    rewards[case.episodes.obs.argmin()] = 40
    case.episodes = case.episodes.with_column("rewards", pa.array(rewards))
    (entry,) = case.result()["ranking"]
    assert (status(entry), status(entry["gain"])) == ("rough", "usable")
    assert 0 < entry["gain"]["low"] < 0.08 < entry["gain"]["high"]


def test_rounding_in_the_log_probabilities_is_no_gain(rng):
    case = bandit(rng, 2000, (0.3, 0.7), (0.3 - 1e-8, 0.7 + 1e-8), (0.1, 0.9))
    gain = case.result()["ranking"][0]["gain"]
    assert gain["value"] > 0 and gain["low"] <= 0


def test_the_data_that_is_said_to_be_needed_decides(rng):
    small = bandit(rng, 4000, (0.5, 0.5), (0.1, 0.9), (0.3, 0.32)).result()["ranking"][0]["gain"]
    assert small["low"] < 0 < small["high"]
    lift, needed = small["value"] / 0.4, small["episodes_needed"]
    # The gain's terms have a standard deviation of 0.8 sqrt(0.31 x 0.69), and 2.8 errors give a power of 80%.
    assert needed == pytest.approx((2.8 * 0.8 * np.sqrt(0.31 * 0.69) / (0.4 * lift)) ** 2, rel=0.2)


def test_the_ranking_is_as_much_wider_as_its_independent_comparisons_need(rng):
    case = scenarios.best_of_20(rng)
    result = case.result()
    # Between Sidak's limits for the 20 gains alone and for all 230 values, gains and leads.
    least, most = (stats.norm.isf((1 - 0.95 ** (1 / count)) / 2) / 1.96 for count in (20, 230))
    assert least < result["ranking_widening"] < 1.03 * most
    best = result["ranking"][0]
    own = result["policies"][int(best["name"])]["estimates"][best["estimator"]]
    for wide, narrow in ((best, own), (best["gain"], own["gain"])):
        assert wide["high"] - wide["low"] == pytest.approx(
            result["ranking_widening"] * (narrow["high"] - narrow["low"])
        )
    alone = replace(case, policies=case.policies[:1]).result()
    assert numbers(alone["ranking"][0]) == numbers(alone["policies"][0]["estimates"]["wpdis"])


def test_a_stated_range_allows_for_a_loss_that_the_log_lacks(rng):
    case = bandit(rng, 5000, (0.6, 0.3, 0.1), (0.2, 0.3, 0.5), (0.3, 0.3, 0.4))
    plain, ranged = case.result(), case.result(return_range=(-200, 1))
    assert plain["policies"][0]["rarest_outcome"] == pytest.approx(3 / plain["policies"][0]["ess"])
    assert plain["ranking"][0]["gain"]["low"] > 0 > ranged["ranking"][0]["gain"]["low"]
    # 3.69 losses could have been missed on the last action, where each counts five times.
    assert ranged["ranking"][0]["low"] == pytest.approx(0.35 - 3.69 * 5 * 200.35 / 5000, abs=0.03)


def test_the_recommended_estimate_stays_within_a_stated_range(rng):
    actions = (np.arange(1000) < 520).astype(np.int64)
    episodes = rows_of(rng, 0 * actions, actions, np.full(1000, 0.5), actions, p=0.98 * actions + 0.01)
    assert evaluate(episodes, "prob:p", estimators="is")["ranking"][0]["value"] == pytest.approx(1.0296)
    (entry,) = evaluate(episodes, "prob:p", estimators="is", return_range="0,1")["ranking"]
    assert (entry["value"], entry["high"], entry["gain"]["value"]) == (1, 1, pytest.approx(0.48))


def test_the_gain_is_given_for_each_period(rng):
    result = scenarios.drift(rng).result()
    periods, truths = (
        result["policies"][0]["periods"],
        0.4 * (np.maximum(0.33 - 0.008 * np.arange(28), 0.162) - 0.2),
    )
    assert periods["drift"] and "drifts" in result["ranking"][0]["gain"]["verdict"]["reason"]
    assert [each["start"][:10] for each in periods["gains"]] == [
        f"2024-01-{day:02}" for day in (1, 8, 15, 22)
    ]
    assert sum(each["episodes"] for each in periods["gains"]) == 14_000
    for each, truth in zip(periods["gains"], truths.reshape(4, 7).mean(axis=1), strict=True):
        assert each["value"] == pytest.approx(truth, abs=0.015)
        assert each["high"] - each["low"] == pytest.approx(3.92 * 0.8 * 0.41 / np.sqrt(3500), rel=0.1)


def test_a_season_that_moves_all_actions_alike_leaves_the_gain_usable(rng):
    means = np.linspace(0.1, 0.3, 28)[:, None] + [0, 0.05]
    (entry,) = scenarios.daily(rng, means, means[-1]).result()["ranking"]
    assert "The return drifts" in entry["verdict"]["reason"]
    assert status(entry["gain"]) == "usable" and entry["gain"]["low"] > 0


@pytest.mark.parametrize(
    ("name", "unit"), [("timestamp", "datetime64[s]"), ("date", "datetime64[D]"), ("day", None)]
)
def test_time_is_read_from_dates_and_from_numbers_of_days(rng, name, unit):
    case = scenarios.drift(rng)
    times = case.episodes.column("timestamp")
    column = (
        times.astype("datetime64[s]").astype(unit) if unit else (times - scenarios.NEW_YEAR) // scenarios.DAY
    )
    untimed = replace(case.episodes, steps=case.episodes.steps.drop_columns("timestamp"))
    assert replace(case, episodes=untimed).result()["policies"][0]["periods"] is None
    assert replace(case, episodes=untimed.with_column(name, pa.array(column))).result()["policies"][0][
        "periods"
    ]["drift"]


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M:%S", "%s", "%d/%m/%Y"])
def test_times_in_text_are_read_or_count_against_the_verdict(rng, form):
    case = scenarios.drift(rng)
    times = case.episodes.column("timestamp")
    text = times.astype(str) if form == "%s" else pc.strftime(pa.array(times, pa.timestamp("s")), form)
    untimed = replace(case.episodes, steps=case.episodes.steps.drop_columns("timestamp"))
    column = pa.array(["unknown", *np.array(text)[1:].tolist()])
    gain = replace(case, episodes=untimed.with_column("logged_at", column)).result()["ranking"][0]["gain"]
    assert ("cannot be read" if form.startswith("%d") else "drifts") in gain["verdict"]["reason"]


def test_weights_alone_make_no_estimate_usable_when_every_return_is_the_same(rng):
    result = bandit(rng, 5000, (0.5, 0.5), (0.2, 0.8), 0.1, pay=lambda _, means: means).result()
    for entry in result["policies"][0]["estimates"].values():
        assert "the same result" in entry["verdict"]["reason"] and status(entry["gain"]) == "rough"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unit", [1e79, 1e-100])
def test_the_unit_of_the_rewards_changes_no_verdict(rng, unit):
    case = scenarios.small_segment(rng)
    (plain,) = case.result()["ranking"]
    case.episodes = case.episodes.with_column("rewards", pa.array(unit * case.episodes.rewards))
    (scaled,) = case.result()["ranking"]
    assert (scaled["verdict"], scaled["gain"]["verdict"]) == (plain["verdict"], plain["gain"]["verdict"])
    assert np.divide(numbers(scaled["gain"]), unit) == pytest.approx(numbers(plain["gain"]))
