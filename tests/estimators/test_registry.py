import numpy as np
import pytest

from rollbeam.estimators.accumulator import Needs
from rollbeam.estimators.diagnostics import skewness_of_mean
from rollbeam.estimators.intervals import total_ratio
from rollbeam.estimators.registry import ESTIMATORS, Estimator
from rollbeam.estimators.weighting import Scaled
from rollbeam.report.pages.evaluation import evaluation_page
from tests.evaluation.cases import cut_up, evaluate, logged


def first_ratio_only(block):
    return Scaled(block.log_weights[0] + block.returns.logs, block.returns.factors)


def test_a_new_record_with_a_sum_of_its_own_is_computed_judged_and_recommended(monkeypatch):
    estimator = Estimator(
        key="first",
        samples=lambda sums, _: total_ratio(sums, first_ratio_only),
        needs=Needs((first_ratio_only,)),
        weights="last",
        skewness=(lambda sums: skewness_of_mean(first_ratio_only, sums),),
        rank=(0, 0),
        mean_of=first_ratio_only,
    )
    monkeypatch.setitem(ESTIMATORS, "first", estimator)
    rng = np.random.default_rng(0)
    rewards, target = rng.random((1000, 2)), rng.uniform(0.3, 0.7, (1000, 2))
    result = evaluate(cut_up(rng, logged([2] * 1000, rewards.ravel(), target.ravel()), 5))
    (entry,) = result["ranking"]
    assert (entry["estimator"], entry["status"]) == ("first", "usable")
    assert entry["value"] == pytest.approx(np.mean(2 * target[:, 0] * rewards.sum(axis=1)))
    assert "student_t" in result["policies"][0]["estimates"]["first"] and "FIRST" in evaluation_page(result)
