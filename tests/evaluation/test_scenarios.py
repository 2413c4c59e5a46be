"""A quick slice of `make bench-evaluate`'s traps and controls, and the sample logs of each kind."""

import json

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that

import rollbeam as rb
from tests.evaluation.cases import close_to, cut_up
from tests.evaluation.scenarios import (
    CONTROLS,
    GAINS,
    TRAPS,
    ignored_mask,
    outcomes,
    subscribers,
    with_columns,
)

RUNS, SEED = 10, 5
# In these, the other rules already leave many runs rough.
OFTEN_ROUGH = (
    "The right temperature",
    "A candidate that outlasts the logger",
    "A Gaussian 1.6 times as wide",
)
SAMPLES = {
    "cut-off-episodes": "seem to be cut off",
    "filter-on-outcome": "'return > 0' chose episodes by how they turned out",
    "forced-segment": "never or hardly ever show",
    "ignored-mask": "action mask",
    "ignored-session-column": "'session_id' repeats",
    "overridden-actions": "do not fit the logged actions",
    "repeat-users": None,
    "unjudged-gain": "too few rewards",
    "unlogged-action": "About 5% of this policy's actions",
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_seldom_gives_a_usable_wrong_interval(name):
    runs = outcomes(name, RUNS, SEED)
    assert sum(run.value is False for run in runs) <= 2
    assert sum(run.gain is False for run in runs) <= 2


@pytest.mark.parametrize("name", CONTROLS)
def test_a_control_is_usable_and_right(name):
    runs = outcomes(name, RUNS, SEED)
    least = 2 if name in OFTEN_ROUGH else 8
    assert sum(run.value is True for run in runs) >= least
    assert sum(run.gain is True for run in runs) >= least


@pytest.mark.parametrize("name", GAINS)
def test_a_clear_gain_is_called(name):
    assert sum(run.call == run.right_sign for run in outcomes(name, RUNS, SEED)) >= 8


def without_reasons(ranking):
    return json.loads(json.dumps(ranking), object_hook=lambda found: found | {"reason": None})


@pytest.mark.parametrize(("name", "reason"), SAMPLES.items())
def test_a_sample_that_misled_is_right_or_says_why_not(samples, cli, name, reason):
    folder = samples / "decisions" / name
    expected, log, policy = (
        json.loads((folder / "expected.json").read_text()),
        folder / "steps.csv.gz",
        folder / "candidate.json",
    )
    result = cli("evaluate", log, "--policy", policy, *expected["options"], "--json").json
    (entry,) = result["ranking"]
    for found, truth in ((entry, expected["true_value"]), (entry["gain"], expected["true_gain"])):
        assert found["verdict"]["status"] != "usable" or found["low"] <= truth <= found["high"]
    assert (
        reason in entry["gain"]["verdict"]["reason"]
        if reason
        else result["cluster"] == {"column": "user_id", "clusters": 300}
    )

    reading = {
        key[2:].replace("-", "_"): value for key, value in np.reshape(expected["options"], (-1, 2)).tolist()
    }
    # The function's reasons name keywords, as the transform's do.
    called = rb.evaluate(log, policy, **reading)["ranking"]
    assert without_reasons(called) == without_reasons(result["ranking"])

    def check(results):
        assert [each["ranking"] for each in results] == close_to([called])

    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        episodes = pipeline | rb.ReadEpisodes(log, **reading) | beam.Reshuffle()
        assert_that(episodes | rb.Evaluate(policy), check)


@pytest.mark.parametrize("scenario", [ignored_mask, subscribers])
def test_any_cutting_gives_the_same_checks(monkeypatch, scenario):
    rng = np.random.default_rng(0)
    case = subscribers(rng, jitter=1.0) if scenario is subscribers else with_columns(scenario, rng)
    case.policies = [*case.policies, np.array(case.policies[0])[:, ::-1]]
    monkeypatch.setattr("rollbeam.evaluation.audit._SAMPLED_STEPS", 500)
    whole = case.result()
    monkeypatch.setattr("rollbeam.evaluation.evaluator._BUFFERED_STEPS", 400)
    case.episodes = cut_up(rng, case.episodes, 40)
    assert whole["policies"][0]["periods"] and case.result() == close_to(whole)
