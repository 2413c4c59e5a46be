"""Choosing between policies from a CSV with its own column names, against values worked out by hand."""

import csv
import datetime
import json

import numpy as np
import pytest

from rollbeam.episodes.batch import concat
from rollbeam.errors import DataError, RollbeamError, UsageError
from rollbeam.evaluation.options import EvaluationOptions
from tests.evaluation.cases import anonymous, close_to, evaluate, logged, stay_or_leave
from tests.support.sources import read_source

OFFERS = ["email", "call", "wait"]
# By whether the user is young, then by offer.
PAYS = np.array([[0.5, 0.1, 0.2], [0.1, 0.7, 0.2]])
LOGGER = np.array([[0.3, 0.3, 0.4], [0.4, 0.3, 0.3]])
TAILORED = np.array([[0.6, 0.2, 0.2], [0.2, 0.6, 0.2]])
FIXED = [0.25, 0.25, 0.5]
MAPPING = {"actions": "offer", "rewards": "bought", "action_prob": "p_offer", "obs": "age,device"}


def tailored(obs):
    return {"probs": TAILORED[(obs["age"] < 40).astype(int)]}


def write_log(path, sessions, steps):
    """Newest first. Half of the users are young at any step, whatever happened before."""
    rng, rows = np.random.default_rng(0), sessions * steps
    ages = rng.integers(20, 60, rows)
    young = (ages < 40).astype(int)
    offers = (rng.random((rows, 1)) > LOGGER[young].cumsum(axis=1)).sum(axis=1)
    columns = {
        "session": np.arange(rows) % sessions,
        "ts": [datetime.datetime(2026, 1, 1) + datetime.timedelta(seconds=row) for row in range(rows)],
        "age": ages,
        "device": rng.choice(["ios", "web"], rows),
        "offer": np.array(OFFERS)[offers],
        "p_offer": LOGGER[young, offers],
        "bought": (rng.random(rows) < PAYS[young, offers]).astype(int),
        "p_tailored": TAILORED[young, offers],
        "p_fixed": np.array(FIXED)[offers],
    }
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *reversed(list(zip(*columns.values(), strict=True)))])
    return path


@pytest.mark.parametrize(("steps", "worth"), [(1, 1.0), (3, 1.75)])
def test_the_command_picks_the_better_policy(cli, tmp_path, steps, worth):
    options = [f"--map={ours}={theirs}" for ours, theirs in MAPPING.items()]
    if steps > 1:
        options += ["--map=eps_id=session", "--map=sequence_number=ts", "--done-means=terminated"]
    policies = ["--policy=prob:p_fixed", "--policy=prob:p_tailored", "--gamma=0.5"]
    result = cli("evaluate", write_log(tmp_path / "log.csv", 2000, steps), *policies, *options, "--json").json
    first, second = result["ranking"]
    assert (first["name"], first["status"], second["status"]) == ("p_tailored", "usable", "usable")
    assert first["low"] < worth * (0.36 + 0.48) / 2 < first["high"]
    assert second["low"] < worth * (0.25 + 0.30) / 2 < second["high"]
    assert first["lead"]["low"] > 0
    assert steps == 1 or not result["warnings"]


def test_a_function_and_a_table_over_named_actions_equal_their_columns(tmp_path):
    batches = concat(read_source(write_log(tmp_path / "log.csv", 300, 1), mapping=MAPPING).episodes)
    (tmp_path / "fixed.json").write_text(json.dumps({"probs": FIXED}))
    run = evaluate(batches, {"a": tailored, "b": tmp_path / "fixed.json"}, action_names=OFFERS)
    assert anonymous(run) == close_to(evaluate(batches, {"a": "prob:p_tailored", "b": "prob:p_fixed"}))
    uniform = evaluate(batches, "random", action_names="email, call, wait")["policies"][0]
    assert uniform["nll"]["value"] == pytest.approx(np.log(3))
    with pytest.raises(DataError, match=r"step 0: the action 'wait' is not in `action_names`"):
        evaluate(batches, "random", action_names=OFFERS[:2])


def test_a_model_is_fitted_over_named_actions(tmp_path):
    mapping = MAPPING | {"obs": "none"}
    batches = concat(read_source(write_log(tmp_path / "log.csv", 3000, 1), mapping=mapping).episodes)
    (tmp_path / "call.json").write_text('{"probs": [0, 1, 0]}')
    result = evaluate(batches, tmp_path / "call.json", action_names=OFFERS, estimators="dm")
    assert result["policies"][0]["estimates"]["dm"]["value"] == pytest.approx(0.4, abs=0.04)


def test_text_that_a_policy_or_a_network_cannot_take_is_named_with_the_remedy(tmp_path):
    batches = concat(read_source(write_log(tmp_path / "log.csv", 100, 1), mapping=MAPPING).episodes)
    with pytest.raises(RollbeamError, match="list them in the policy's order with action_names="):
        evaluate(batches, {"a": tailored})
    with pytest.raises(UsageError, match=r"obs\.device holds text.* leave it out of mapping=..obs"):
        evaluate(batches, {"a": tailored}, action_names=OFFERS, estimators="dm", fqe="neural")
    numeric = concat(read_source(tmp_path / "log.csv", mapping=MAPPING | {"obs": "age"}).episodes)
    with pytest.raises(UsageError, match=r"actions holds text.* action_names="):
        evaluate(numeric, "prob:p_fixed", fit_behaviour=True)


def test_names_are_refused_if_repeated_or_beside_a_declared_space():
    with pytest.raises(UsageError, match="List each action once"):
        EvaluationOptions.create("random", action_names="a,b,a")
    with pytest.raises(UsageError, match="no declared space"):
        evaluate(stay_or_leave(np.random.default_rng(0), 5, 0.5), "random", action_names="1,0")


def test_probabilities_and_logarithms_are_not_mistaken_for_each_other():
    episodes = logged([1] * 50, 1, 0.5, p=np.full(50, 0.5))
    assert "write prob:" in evaluate(episodes, "column:p")["policies"][0]["warnings"][-1]
    with pytest.raises(DataError, match=r"e0, step 0: target is -0.69\d*, not a probability.*column:target"):
        evaluate(episodes, "prob:target")
    densities = evaluate(logged([1] * 50, 1, 2.0, 2.0))
    assert not any("prob:" in warning for warning in densities["policies"][0]["warnings"])


@pytest.mark.parametrize("times", [("2026-01-02", "2026-01-03", "2026-01-01"), (2.5, 3, 1)])
def test_rows_that_go_back_in_time_within_an_episode_get_a_warning(tmp_path, times):
    def warnings(ids):
        rows = "".join(f"{eps_id},{time},0,1\n" for eps_id, time in zip(ids, times, strict=True))
        (tmp_path / "log.csv").write_text(f"episode,time,action,reward\n{rows}")
        return " ".join(read_source(tmp_path / "log.csv").notes.warnings)

    assert "Steps follow column 'time'" in warnings("aba")
    assert "back in time" not in warnings("aab")
