"""Data that cannot support a number gets a warning, a reason or an error."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError, UsageError
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from tests.evaluation.cases import MODEL, WEIGHTS_ALONE, evaluate, logged, values

OPEN, DONE = Ending.OPEN, Ending.TERMINATED


def test_no_weight_left_is_undefined_and_never_zero():
    policy = evaluate(logged([2] * 20, 1, [0.5, 0] * 20))["policies"][0]
    for key in ("is", "wis", "wpdis"):
        assert policy["estimates"][key]["value"] is None
        assert "weight 0 from step 1" in policy["estimates"][key]["reason"]
    assert (policy["ess"], policy["largest_weight_share"]) == (0, None)
    assert "never takes" in policy["warnings"][0]
    assert set(values(evaluate(logged([2] * 20, 1, 0.0), **WEIGHTS_ALONE)).values()) == {None}


def test_resamples_without_weight_are_counted():
    policy = evaluate(logged([1] * 50, 1, [1.0] + [0] * 49))["policies"][0]
    entry = policy["estimates"]["wis"]
    assert (entry["value"], entry["low"], entry["high"]) == (1, None, None)
    assert entry["empty_replicates"] == pytest.approx(400 / np.e, abs=35)
    assert "only 1.0 of 50 episodes" in policy["warnings"][0]


@pytest.mark.parametrize(("target", "mean"), [(0.001, "0.002"), (0.45, "0.9"), (1.0, "2")])
def test_a_mean_weight_away_from_one_is_flagged_although_ess_is_perfect(target, mean):
    policy = evaluate(logged([1] * 200, 1, target))["policies"][0]
    (warning,) = policy["warnings"]
    assert policy["ess"] == 200
    assert f"mean weight is {mean} " in warning


def test_placeholder_log_probabilities_and_few_episodes_are_flagged():
    result = evaluate(logged([2] * 9, 1, 1.0, 1.0))
    placeholder, few = result["warnings"]
    assert "action_logp is 0 on every step" in placeholder
    assert "too few episodes" in few
    assert result["behaviour"]["low"] is result["policies"][0]["estimates"]["is"]["low"] is None


def test_unfinished_episodes_are_left_out_and_counted():
    episodes = logged(
        [1] * 8,
        [2, 4, 9, 9, 9, 9, 9, 9],
        0.5,
        ids=["whole", "unknown", "open", "open", "gap", "gap", "headless", "middle"],
        first_t=[0, 0, 1, 0, 0, 2, 1, 3],
        endings=[DONE, Ending.UNKNOWN, OPEN, OPEN, OPEN, DONE, DONE, OPEN],
    )
    result = evaluate(episodes)
    assert (result["episodes"], result["steps"], values(result)["is"]) == (2, 2, 3)
    assert result["left_out"] == {"open": 1, "broken": 3}
    assert "favour short ones" in result["warnings"][0]
    with pytest.raises(DataError, match=r"no episode is whole: found 1 open .* 3 broken .* mark its last"):
        evaluate(episodes.slice(2, 8))
    with pytest.raises(DataError, match="no episodes"):
        evaluate([])


def test_reading_or_merging_a_tally_leaves_it_usable():
    episodes = logged([2, 2], [1, 2, 3, 4], 0.5)
    evaluator = Evaluator(EvaluationOptions.create("column:target"))
    tally = evaluator.add(evaluator.start(), episodes.slice_rows(0, 3))
    before = evaluator.result(tally)
    assert evaluator.result(evaluator.merge([evaluator.start(), tally])) == before == evaluator.result(tally)
    assert values(evaluator.result(evaluator.add(tally, episodes.slice_rows(3, 4))))["is"] == 5


def test_a_tally_holds_no_images():
    images = np.zeros((40, 84, 84), np.uint8)
    evaluator = Evaluator(EvaluationOptions.create("column:target"))
    tally = evaluator.add(evaluator.start(), logged([20, 20], 1, 0.5, endings=[DONE, OPEN], obs=images))
    assert len(pickle.dumps(tally)) < images[0].nbytes


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("rewards", None, "missing"),
        ("rewards", np.nan, "nan"),
        ("rewards", 1e300, "1e.300, beyond the limit"),
        ("action_logp", None, "missing"),
        ("action_logp", np.nan, "nan"),
        ("action_logp", -np.inf, "-inf"),
        ("target", None, "missing"),
        ("target", np.nan, "nan"),
        ("target", np.inf, "inf"),
        ("q", np.inf, "inf"),
        ("v", None, "missing"),
    ],
)
def test_a_bad_cell_is_named(column, cell, cause):
    episodes = logged([2, 2], 1, 0.5, first_t=[0, 5], q=np.zeros(4), v=np.zeros(4))
    with pytest.raises(DataError, match=f"episode e1, step 6: {column} is {cause}"):
        evaluate(episodes.with_column(column, pa.array([-1.0, -1.0, -1.0, cell])), **MODEL)


def test_a_bad_column_is_named():
    with pytest.raises(DataError, match="episode e0, step 0: rewards is missing"):
        evaluate(logged([2], None, 0.5))
    with pytest.raises(DataError, match="there is no column 'other'"):
        evaluate(logged([2], 1, 0.5), "column:other")
    with pytest.raises(DataError, match="tag holds string, not one number"):
        evaluate(logged([2], 1, 0.5, tag=pa.array(["a", "b"])), "column:tag")


@pytest.mark.parametrize(
    ("policies", "options", "message"),
    [
        ([], {}, "no policy"),
        ("column:", {}, "names no column"),
        (["random", "random"], {}, "given twice"),
        ({"": "random"}, {}, "cannot name"),
        ("random", {"gamma": 1.5}, "from 0 to 1"),
        ("random", {"gamma": np.nan}, "from 0 to 1"),
        ("random", {"seed": 0.5}, "whole number"),
        ("random", {"estimators": "is,best"}, "no estimator 'best'"),
        ("random", {"estimators": []}, "empty"),
        ("column:a", {"estimators": ["dr"]}, "none can be fitted for a policy that is only a column"),
        ("random", {"truncation": "ignore"}, "end or bootstrap"),
        ("random", {"truncation": "bootstrap", **MODEL}, "`next_v_column` if and only if"),
        ("random", {"next_v_column": "n", **MODEL}, "`next_v_column` if and only if"),
        ("random", {"clip_weights": 0.5}, "from 1 to"),
        ("random", {"return_range": "5,1"}, "least and the greatest"),
        ("random", {"return_range": "5"}, "least and the greatest"),
        ("random", {"fqe": "neural", **MODEL}, "no use here"),
        ("random", {"fqe": "deep"}, "auto, tabular or neural"),
        ("random", {"fit_behaviour": True, "estimators": "dm"}, "no chosen estimator has weights"),
        ("random", {"q_column": "q"}, "go together"),
        (["random", "column:a"], MODEL, "one policy's values"),
        ({"a": "random"}, {"q_column": {"b": "q"}, "v_column": "v"}, "one for each"),
    ],
)
def test_bad_options(policies, options, message):
    with pytest.raises(UsageError, match=message):
        EvaluationOptions.create(policies, **options)


def test_options_read_nothing_and_keep_namesakes_apart():
    options = EvaluationOptions.create(["a/final.onnx", "b/final.onnx", "column:logp"])
    assert [candidate.name for candidate in options.candidates] == ["a/final.onnx", "b/final.onnx", "logp"]
    assert {"action_logp", "raw_actions", "logp"} < set(pickle.loads(pickle.dumps(options)).columns)
