"""Long episodes: later steps are taken a stretch at a time, and a discount lets them be bounded."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.ids import hash_ids
from rollbeam.estimators.accumulator import accumulate, sample_counts
from rollbeam.estimators.diagnostics import weights_by_step
from rollbeam.estimators.registry import ESTIMATORS, needs_of
from rollbeam.estimators.weighting import Target
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from tests.evaluation.cases import MODEL, WITH_MODEL, close_to, cut_up, evaluate, logged, values
from tests.evaluation.long_scenarios import DISCOUNTED

LENGTHS, GAMMA = [100_345, 7, 101_001], 0.99999


def test_the_estimates_weight_a_late_reward_by_its_whole_stretch(monkeypatch):
    rng, rows = np.random.default_rng(0), sum(LENGTHS)
    rewards, q, v, after = rng.normal(1, 1, (4, rows))
    target = 0.5 * np.exp(rng.normal(0, 0.003, rows))
    episodes = logged(LENGTHS, rewards, target, endings=[Ending.TRUNCATED] * 3, q=q, v=v, after=after)
    t = np.arange(101_100)
    weights, paid, residuals = np.zeros((3, 3, len(t)))
    for n, one in enumerate(episodes):
        steps, (q, v) = one.num_steps, (one.column(name) for name in "qv")
        ends = np.where(t < 100_000, t, t // 100 * 100 + 99)
        weights[n] = np.cumprod(2 * np.exp(one.column("target")))[np.minimum(ends, steps - 1)]
        paid[n, :steps] = one.rewards
        paid[n, steps - 1] += GAMMA * one.column("after")[-1]
        residuals[n, :steps] = paid[n, :steps] - q + GAMMA * np.append(v[1:], 0)
    dm, discounts = episodes.column("v")[episodes.offsets[:-1]].mean(), GAMMA**t
    expected = {"is": weights[:, -1] @ paid @ discounts / 3, "dm": dm}
    expected["wis"] = expected["is"] / weights[:, -1].mean()
    for plain, weighted, start, terms in (("pdis", "wpdis", 0, paid), ("dr", "wdr", dm, residuals)):
        expected[plain] = start + (weights * terms).mean(axis=0) @ discounts
        expected[weighted] = start + np.average(terms, axis=0, weights=weights) @ discounts
    options = {"gamma": GAMMA, "truncation": "bootstrap", "next_v_column": "after", "estimators": [*expected]}
    result = evaluate(episodes, **options, **MODEL)
    assert values(result) == pytest.approx(expected, rel=1e-9)
    assert (
        result["logged"]["length"]["max"] == result["policies"][0]["ess_by_step"]["steps"][-1] + 1 == 101_001
    )
    assert result["logged"]["return"]["mean"] == pytest.approx(rewards.sum() / 3)
    monkeypatch.setattr("rollbeam.episodes.gather.BATCH_BYTES", 10_000)
    cuts = [episodes.slice_rows(start, min(start + 1033, rows)) for start in range(0, rows, 1033)]
    assert evaluate(cuts[::-1], **options, **MODEL) == close_to(result)
    assert evaluate(cut_up(rng, episodes, 9), **options, **MODEL) == close_to(result)


def test_memory_does_not_follow_the_length():
    piece = logged([100_000], 1.0, 0.5, endings=[Ending.OPEN])
    evaluator = Evaluator(EvaluationOptions.create("column:target"))
    tally, before = evaluator.start(), pa.total_allocated_bytes()
    tracemalloc.start()
    for number in range(100):
        ending = np.uint8([Ending.TERMINATED if number == 99 else Ending.OPEN])
        evaluator.add(tally, replace(piece, first_t=np.array([number * 100_000]), endings=ending))
        assert pa.total_allocated_bytes() - before < 100e6
    result = evaluator.result(tally)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert set(values(result).values()) == {10_000_000}
    assert peak < 150e6  # Its rewards and ratios alone are 160 MB.


def test_replicates_by_span_are_those_of_every_step():
    rng, (count, steps) = np.random.default_rng(0), (40, 6000)
    rewards = rng.normal(1, 1, (count, steps)) + rng.normal(0, 0.05, (count, 1))
    ratios = np.exp(rng.normal(0, 0.004, (count, steps)))
    episodes = logged(
        [steps] * count, rewards.ravel(), 0.5 * ratios.ravel(), q=0 * rewards.ravel(), v=0 * rewards.ravel()
    )
    weights, counts = np.cumprod(ratios, axis=1).T, sample_counts(hash_ids(episodes.id_column))
    exact = 0.9999 ** np.arange(steps) @ ((weights * rewards.T) @ counts / (weights @ counts))
    (sums,), _ = accumulate(
        hash_ids(episodes.id_column),
        episodes.lengths,
        episodes.rewards,
        [Target(np.log(ratios.ravel()))],
        0.9999,
        needs_of(["wpdis"]),
    )
    samples = ESTIMATORS["wpdis"].samples(sums, 0.9999)
    found = np.exp(samples.scale) * samples.values
    assert found[0] == pytest.approx(exact[0], rel=1e-12)
    assert np.abs(found - exact).max() < 0.05 * exact.std()
    estimates = evaluate(episodes, gamma=0.9999, **WITH_MODEL)["policies"][0]["estimates"]
    assert all(estimates[key]["low"] < exact[0] < estimates[key]["high"] for key in ("wpdis", "wdr", "magic"))


@pytest.mark.parametrize("gamma", [0.9, 0.95])
def test_steps_that_the_discount_leaves_little_of_are_bounded(gamma):
    case = DISCOUNTED[f"Inventory, gamma {gamma}"](np.random.default_rng(0))
    policy = case.result(estimators="wpdis")["policies"][0]
    entry = policy["estimates"]["wpdis"]
    assert policy["ess"] < 20 and entry["verdict"]["status"] == "usable"
    assert 0.85 * case.values[0] < entry["low"] < case.values[0] < entry["high"] < 1.15 * case.values[0]


@pytest.mark.parametrize(("late", "is_minor"), [(1.0, True), (1e4, False)])
def test_a_step_counts_by_its_rewards_as_well_as_its_discount(late, is_minor):
    """From step 60 on, the candidate never takes the logged action."""
    rng, t = np.random.default_rng(0), np.tile(np.arange(80), 300)
    rewards = rng.uniform(0.5, 1.5, len(t)) * np.where(t < 60, 1, late)
    episodes = logged([80] * 300, rewards, np.where(t < 60, 0.5, 0.0))
    (sums,), _ = accumulate(
        None, episodes.lengths, rewards, [Target(np.where(t < 60, 0.0, -np.inf))], 0.9, needs_of(["wpdis"])
    )
    judged = weights_by_step(sums)
    assert (judged.stats[-1].ess > 299) == is_minor
    if is_minor:
        assert judged.rest.up >= (0.9**t * rewards)[t >= 60].reshape(300, -1).sum(axis=1).max()
