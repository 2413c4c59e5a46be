"""Each way in which a number can mislead must cost it the verdict `usable`."""

import collections
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from rollbeam.episodes.batch import Ending, concat
from rollbeam.episodes.columns import encode
from rollbeam.episodes.spaces import Tensor
from rollbeam.evaluation.verdicts import UNSEEN_WEIGHTS
from tests.evaluation.cartpole import mean_return, play, random_logs
from tests.evaluation.cases import WEIGHTS_ALONE, WITH_MODEL, cut_up, evaluate, logged, stay_or_leave
from tests.evaluation.tabular import bandit, model_win, random_problem, save_policy

HALF = np.full((3, 2), 0.5)


def verdict(episodes, *policies, **options):
    found = evaluate(episodes, *policies, **options)["policies"][0]["verdict"]
    return f"{found['status']} {found['estimator']}: {found['text']}"


def win(count, first=0.45, logger=HALF, q=None):
    return model_win().play(np.random.default_rng(0), count, logger, np.tile([first, 1 - first], (3, 1)), q)


def test_good_data_gets_the_best_estimator_and_dm_is_never_usable():
    episodes = stay_or_leave(np.random.default_rng(0), 2000, 0.75)
    assert verdict(episodes, gamma=0.9).startswith("usable wpdis")
    policy = evaluate(episodes, gamma=0.9, **WITH_MODEL)["policies"][0]
    assert policy["verdict"]["estimator"] == "wdr"
    assert [key for key, entry in policy["estimates"].items() if entry["verdict"]["status"] != "usable"] == [
        "dm"
    ]


def test_fewer_effective_episodes_give_rough_and_then_no_answer(tmp_path):
    assert verdict(win(60), **WEIGHTS_ALONE).startswith("rough wpdis")
    assert verdict(win(300, first=0.1), **WEIGHTS_ALONE).startswith(
        "unusable None: The data cannot answer. The effective"
    )
    assert 'add estimators="all"' in verdict(
        win(300), save_policy(tmp_path / "p.json", np.tile([0.1, 0.9], (3, 1))), **WEIGHTS_ALONE
    )
    assert verdict(win(300, first=0.1, q=np.zeros((20, 3, 2))), **WITH_MODEL).startswith("rough dm")


def test_the_worst_step_counts_although_the_last_weights_are_even():
    episodes = logged([2] * 200, 1, [0.5, 0.001] + [0.001, 0.5] * 199, [0.001, 0.5] + [0.001, 0.5] * 199)
    policy = evaluate(episodes)["policies"][0]
    assert policy["ess"] == pytest.approx(200)
    assert "only 2.0 of 200 episodes at the worst step" in policy["estimates"]["wpdis"]["verdict"]["reason"]


def test_a_model_whose_values_are_impossible_gives_no_answer():
    result = evaluate(win(300, first=0.1, q=np.full((20, 3, 2), 1e30)), **WITH_MODEL)
    assert "cannot add up to this value" in result["policies"][0]["verdict"]["text"]
    assert result["ranking"] == []


def test_weights_that_are_discounted_away_do_not_count_against_stepwise_estimators():
    estimates = evaluate(win(2000, first=0.1), gamma=0.01, **WEIGHTS_ALONE)["policies"][0]["estimates"]
    assert [entry["verdict"]["status"] for entry in estimates.values()] == ["unusable", "usable"] * 2


@pytest.mark.parametrize(
    ("pays", "text"), [(0.0, "gave the same result"), (0.002, "rare rewards"), (0.1, "Use ")]
)
def test_rare_rewards(pays, text):
    episodes = bandit([pays] * 2).play(np.random.default_rng(0), 3000, HALF[:1], np.array([[0.4, 0.6]]))
    assert text in verdict(episodes)


@pytest.mark.parametrize(("mass", "status"), [(0.04, "rough"), (0.3, "unusable")])
def test_missing_support_shows_in_the_ratios(mass, status):
    logger, target = np.array([[0.5, 0.5, 0]]), np.array([[0.45 - mass, 0.55, mass]])
    episodes = bandit([0.3, 0.5, 1]).play(np.random.default_rng(0), 20_000, logger, target)
    assert evaluate(episodes)["policies"][0]["support"]["missing"] == pytest.approx(mass, abs=0.01)
    assert verdict(episodes).startswith(status)
    assert "the logs never or hardly ever show" in verdict(episodes)


def test_a_logged_mask_shows_missing_support_that_the_ratios_cannot(tmp_path):
    logger, target = np.array([[0.45, 0.45, 0.1]]), np.array([[0.1, 0.86, 0.04]])
    open_to_all = bandit([0.3, 0.5, 1]).play(np.random.default_rng(0), 500, logger, target)
    masked = bandit([0.3, 0.5, 1]).play(np.random.default_rng(1), 500, np.array([[0.5, 0.5, 0]]), target)
    episodes = concat([open_to_all, masked])
    table, space = save_policy(tmp_path / "p.json", target), Tensor("float32", (3,))
    assert evaluate(episodes, table)["policies"][0]["support"]["missing"] == 0
    logits = encode(
        np.repeat(np.float32([[0, 0, -1.5], [0, 0, -np.inf]]), 500, axis=0), space, 1000, "logits"
    )
    episodes = episodes.with_column("action_dist_inputs", logits, space)
    assert evaluate(episodes, table)["policies"][0]["support"]["missing"] == pytest.approx(0.02)
    assert verdict(episodes, table).startswith("rough")


def test_clipping_and_flawed_data_make_good_estimates_rough():
    rng, episodes = np.random.default_rng(0), win(1000)
    assert verdict(episodes).startswith("usable")
    assert "Weights were clipped" in verdict(episodes, clip_weights=1.5, **WEIGHTS_ALONE)
    assert verdict(episodes, clip_weights=100).startswith("usable")
    for count, status in ((2, "usable"), (30, "rough")):
        cut = replace(episodes, endings=np.where(np.arange(1000) < count, Ending.OPEN, episodes.endings))
        assert verdict(cut).startswith(status)
    copied = concat([episodes, episodes.slice(0, 400)])
    assert evaluate(copied)["repeated_ids"] == 400
    assert "have the id of another" in verdict(copied)
    obs = episodes.obs.copy()
    obs[5::40] = 3
    jumping = episodes.with_column("obs", pa.array(obs))
    assert evaluate([jumping.slice_rows(5, 20_000), jumping.slice_rows(0, 5)])["breaks"] == 500
    assert "obs differs from the new_obs" in verdict(cut_up(rng, jumping, 9))


def test_repeats_are_estimated_among_more_episodes_than_are_remembered():
    ids = [str(number % 70_000) for number in range(80_000)]
    result = evaluate(logged([1] * 80_000, 1, 0.5, ids=ids), estimators="none")
    assert result["repeated_ids"] == pytest.approx(10_000, rel=0.01)


def test_usable_intervals_cover_the_truth_of_random_problems():
    """The full study is `make bench-evaluate`. This one notices only a gross loss."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(80):
        mdp, logger, target = random_problem(rng)
        policy = evaluate(mdp.play(rng, 400, logger, target), gamma=mdp.gamma)["policies"][0]
        if policy["verdict"]["status"] == "usable":
            entry = policy["estimates"][policy["verdict"]["estimator"]]
            covered.append(entry["low"] <= mdp.solve(target)[1] <= entry["high"])
    assert len(covered) > 20
    assert np.mean(covered) > 0.85


def test_logs_that_lack_the_long_episodes_seldom_give_a_usable_wrong_interval():
    rng = np.random.default_rng(0)
    truth = mean_return(play(rng, 20_000, 1.0)[0], gamma=1)
    wrong = collections.Counter()
    for _ in range(60):
        (policy,) = evaluate(*random_logs(rng, 300, [1.0]), gamma=1)["policies"]
        for entry in policy["estimates"].values():
            if not entry["low"] <= truth <= entry["high"]:
                wrong[entry["verdict"]["status"], entry["verdict"]["reason"]] += 1
    assert wrong["rough", UNSEEN_WEIGHTS] >= 3
    assert sum(count for (status, _), count in wrong.items() if status == "usable") <= 1
