"""Choosing between policies from a CSV with its own column names, against values worked out by hand."""

import csv
import datetime
import json

import numpy as np
import pandas as pd
import pytest

import rollbeam as rb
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


@pytest.fixture
def decisions(tmp_path):
    """`rule` calls the young and emails the others, and `with_gift` gives the 5% youngest something new."""
    frame = pd.read_csv(write_log(tmp_path / "decisions.csv", 3000, 1))
    frame["rule"] = np.where(frame.age < 40, "call", "email")
    frame["with_gift"] = frame.rule.where(frame.age > 21, "gift")
    frame["agrees"] = frame.rule == frame.offer
    frame.to_csv(tmp_path / "decisions.csv", index=False)
    return tmp_path / "decisions.csv", frame


def by_rule(obs):
    return {"actions": np.where(obs["age"] < 40, "call", "email")}


def sorted_frame(obs):
    return {"probs": pd.get_dummies(pd.Categorical(by_rule(obs)["actions"], sorted(OFFERS)), dtype=float)}


@pytest.mark.parametrize("names", [None, OFFERS])
def test_every_way_to_give_a_fixed_rule_gives_its_inverse_propensity_value(decisions, names):
    path, frame = decisions
    policies = ["choice:rule", "prob:agrees", by_rule, *[sorted_frame] * bool(names)]
    result = rb.evaluate(path, policies, mapping=MAPPING, action_names=names)
    by_hand = (frame.agrees * frame.bought / frame.p_offer).mean()
    found = [each["estimates"]["is"]["value"] for each in result["policies"]]
    assert found == pytest.approx([by_hand] * len(policies))


def test_names_that_are_not_the_actions_are_refused(decisions):
    for policy, message in (
        (
            lambda obs: {"probs": sorted_frame(obs)["probs"].add_prefix("p_")},
            "are for p_call, p_email, p_wait",
        ),
        (lambda obs: {"actions": np.full(len(obs["age"]), "Call")}, "chose 'Call', which is not in"),
        (lambda obs: {"actions": obs["Age"]}, r"Its obs was a dict of \['age', 'device'\]"),
    ):
        with pytest.raises(RollbeamError, match=message):
            rb.evaluate(decisions[0], policy, mapping=MAPPING, action_names=OFFERS)
    with pytest.raises(UsageError, match=r"the source is a DataFrame\. Save it"):
        rb.evaluate(decisions[1], "choice:rule")


@pytest.mark.parametrize("names", [None, OFFERS])
def test_a_chosen_action_that_was_never_logged_is_found_without_any_obs(decisions, names):
    path, frame = decisions
    result = rb.evaluate(path, "choice:with_gift", mapping=MAPPING | {"obs": "none"}, action_names=names)
    assert result["policies"][0]["support"]["missing"] == pytest.approx((frame.age <= 21).mean())
    assert result["policies"][0]["verdict"]["status"] != "usable"


def test_a_function_is_not_trusted_on_a_table_without_obs(decisions):
    def young(obs):
        return {"actions": np.where(obs < 40, "call", "email")}

    blind, seeing = (
        rb.evaluate(decisions[0], [young, "choice:rule"], mapping=MAPPING | {"obs": obs})["policies"]
        for obs in ("none", "age")
    )
    assert [each["verdict"]["status"] for each in blind + seeing] == ["rough", "usable", "usable", "usable"]
    assert "obs is 0 on every step" in blind[0]["verdict"]["text"]
    assert not any("several policies" in text for each in blind for text in each["warnings"])


def test_a_segment_is_selected_by_an_element_of_obs(decisions, tmp_path):
    (path, frame), mapping = decisions, MAPPING | {"obs": "p_fixed,age"}
    rb.convert(path, tmp_path / "data", mapping=mapping)
    direct = rb.evaluate(path, "choice:rule", mapping=mapping, where="obs.age < 30")
    stored = rb.open_dataset(tmp_path / "data", where="obs.age < 30")
    assert direct["episodes"] == len(stored) == (frame.age < 30).sum()


def test_a_log_that_is_newest_first_is_refused_until_its_time_is_named(tmp_path):
    path = write_log(tmp_path / "log.csv", 20, 3)
    path.write_text(path.read_text().replace(",ts,", ",Sent,", 1))

    def first_ages(**mapping):
        batch = concat(read_source(path, mapping=MAPPING | {"eps_id": "session"} | mapping).episodes)
        return dict(zip(batch.ids, batch.obs["age"][batch.offsets[:-1]].tolist(), strict=True))

    with pytest.raises(
        DataError, match=r"log\.csv: column 'Sent' goes back in time .* add --map timestamp=Sent"
    ):
        first_ages()
    by_session = pd.read_csv(path, dtype={"session": str}).groupby("session").age
    assert first_ages(timestamp="Sent") == by_session.last().to_dict()
    assert first_ages(timestamp="none") == by_session.first().to_dict()
