"""What both Markov estimators do with logs of any shape, and a quick slice of their benchmark."""

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that

import rollbeam as rb
from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.episodes.nests import leaves
from rollbeam.errors import UsageError
from rollbeam.report.pages.evaluation import evaluation_page
from tests.evaluation.cases import close_to, cut_up, evaluate
from tests.evaluation.long_scenarios import (
    CANDIDATES,
    DISCOUNTED,
    INVENTORY,
    LONG_TRAPS,
    binned_stock,
    hoarding,
    line,
    stocking,
)
from tests.evaluation.scenarios import outcome
from tests.evaluation.tabular import save_policy
from tests.evaluation.test_report import printed


def runs(scenario, count, **options):
    quick = {"rounds": 1} if "task" in getattr(scenario, "keywords", ()) else {}
    return [outcome(scenario(np.random.default_rng([3, n]), **quick), **options) for n in range(count)]


@pytest.mark.parametrize(
    "scenario", [*(INVENTORY | DISCOUNTED).values(), line], ids=[*INVENTORY, *DISCOUNTED, "line"]
)
def test_long_episodes_get_an_answer_that_holds_the_truth(scenario):
    found = runs(scenario, 4)
    assert sum(run.value is True for run in found) >= 3 and sum(run.gain is True for run in found) >= 3


@pytest.mark.parametrize("name", LONG_TRAPS)
def test_a_broken_assumption_gets_no_usable_answer(name):
    assert [(run.value, run.gain) for run in runs(LONG_TRAPS[name], 2)] == [(None, None)] * 2


@pytest.mark.parametrize(
    ("scenario", "cause", "step"),
    [
        (binned_stock, "hides some state", "Add to the observation what it lacks"),
        (hoarding, "where the logs have little or no data", "use a logging policy closer"),
    ],
)
def test_no_answer_says_which_guard_failed_and_names_one_step(scenario, cause, step):
    result = scenario(np.random.default_rng(0)).result()
    text = result["policies"][0]["verdict"]["text"]
    assert text.startswith("The data cannot answer.") and cause in text and step in text.split(". ")[-1]
    assert text.count("Log more") + text.count("Add to") == 1
    assert cause in printed(result) and cause in evaluation_page(result)


def test_a_column_on_continuous_states_is_told_to_give_the_policy():
    case = line(np.random.default_rng(0), count=30, rounds=1)
    chances = case.policies[0](case.episodes.obs)["probs"][np.arange(15_000), case.episodes.actions]
    episodes = case.episodes.replace(p=chances)
    assert "Give the policy itself" in evaluate(episodes, "prob:p")["policies"][0]["verdict"]["text"]
    named = evaluate(episodes, "prob:p", estimators="mis,lstd")
    assert [each["verdict"]["status"] for each in named["policies"][0]["estimates"].values()] == [
        "unusable"
    ] * 2
    assert "A table needs" in printed(named) and "A table needs" in evaluation_page(named)
    with pytest.raises(UsageError, match="only the time-limited return"):
        evaluate(episodes, "random", estimators="mis", truncation="bootstrap")


def test_the_command_and_the_transform_agree_on_shuffled_pieces(tmp_path, cli):
    rng = np.random.default_rng(0)
    case = stocking(rng, 100, 300, target := CANDIDATES["more stock"])
    rb.write(case.episodes, tmp_path / "data", max_rows_per_file=7000)
    policy = save_policy(tmp_path / "p.json", target)
    (expected,) = cli("evaluate", tmp_path / "data", "--policy", policy, "--workers", 2, "--json").json[
        "ranking"
    ]
    assert (expected["estimator"], expected["status"]) == ("mis", "usable")

    def check(results):
        assert [each["ranking"] for each in results] == close_to([[expected]])

    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        assert_that(pipeline | beam.Create(cut_up(rng, case.episodes, 20)) | rb.Evaluate(policy), check)


def uniform(obs):
    return {"probs": np.full((len(next(leaves(obs))), 2), 0.5)}


def still(obs):
    return {"actions": np.zeros((len(next(leaves(obs))), 2))}


@pytest.mark.parametrize("seed", range(60))
def test_the_logging_policy_is_never_given_a_usable_wrong_gain_on_an_odd_log(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, rng.choice([2, 4, 60]), rng.choice([1, 3, 40]))
    rows, is_continuous = lengths.sum(), seed % 3 == 0
    numbers = rng.normal(size=(rows, 2)) * rng.choice([0, 1e-30, 1, 1e20])
    obs = [
        rng.integers(0, 3, rows),
        np.arange(rows),
        numbers,
        np.where(rng.random((rows, 2)) < 0.1, np.nan, numbers),
        {"on": rng.random(rows) < 0.5, "at": numbers[:, [0, 0]]},
        rng.choice(["a", "b"], rows).astype(object),
    ][rng.integers(6)]
    episodes = build_episodes(
        ids=list(map(str, range(len(lengths)))),
        lengths=lengths,
        endings=rng.choice(
            [Ending.TERMINATED, Ending.TRUNCATED, Ending.UNKNOWN][: rng.integers(1, 4)], len(lengths)
        ),
        obs=obs,
        actions=rng.normal(size=(rows, 2)) * rng.integers(2) if is_continuous else rng.integers(0, 2, rows),
        rewards=rng.normal(size=rows) * rng.choice([0, 1e-60, 1, 1e70]),
        new_obs=None,
    )
    result = evaluate(
        episodes, still if is_continuous else uniform, estimators="mis,lstd", gamma=rng.choice([0, 0.5, 1])
    )
    for entry in result["policies"][0]["estimates"].values():
        gain = entry["gain"]
        assert gain["verdict"]["status"] != "usable" or abs(gain["value"]) <= gain["high"] - gain["low"]
    assert printed(result)
