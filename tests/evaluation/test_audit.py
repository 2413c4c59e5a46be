"""Missing support and wrong propensities, on logs whose shares are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from tests.evaluation import scenarios
from tests.evaluation.cases import cut_up, evaluate
from tests.evaluation.scenarios import as_column, bandit, rows_of
from tests.support.sources import read_source


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def missing(case, **options):
    return case.result(**options)["policies"][0]["support"]["missing"]


def rebuilt(rng, case, obs=None, actions=None, **extras):
    old = case.episodes
    obs, actions = old.obs if obs is None else obs, old.actions if actions is None else actions
    return replace(
        case, episodes=rows_of(rng, obs, actions, np.exp(old.column("action_logp")), old.rewards, **extras)
    )


def test_an_action_that_never_occurs_is_counted_whatever_the_states(rng):
    case = scenarios.unlogged_action(rng)
    assert missing(case) == missing(replace(case, policies=["prob:p"])) == pytest.approx(0.05)
    continuous = rebuilt(rng, case, rng.normal(size=(3000, 2)))
    assert missing(replace(continuous, policies=[[0.2, 0.3, 0.45, 0.05]])) == pytest.approx(0.05)
    assert (
        evaluate(continuous.episodes, "random", action_names="0,1,2,3")["policies"][0]["support"]["missing"]
        >= 0.25
    )

    def greedy(obs):
        return {"actions": np.where(obs[:, 0] > 1.5, 3, 0)}

    found = evaluate(continuous.episodes, {"greedy": greedy})["policies"][0]["support"]["missing"]
    assert found == pytest.approx(np.mean(continuous.episodes.obs[:, 0] > 1.5))


def test_an_action_that_one_state_lacks_is_counted(rng):
    case = scenarios.unlogged_in_a_state(rng)
    assert missing(case) == pytest.approx(0.2 * case.episodes.obs.mean())


def test_a_propensity_of_1_leaves_the_rest_missing(rng):
    case = as_column(scenarios.forced_segment, rng)
    assert missing(case) == pytest.approx(0.3 * np.mean(case.episodes.column("action_logp") == 0))


def test_a_density_of_1_does_not(rng):
    actions = rng.random(1000)
    episodes = rows_of(rng, 0 * actions, actions, np.ones(1000), actions, target=np.log(0.5 + actions))
    assert evaluate(episodes)["policies"][0]["support"]["missing"] == 0


def test_a_little_missing_support_widens_the_interval_instead(rng):
    logger, means = [(0.5, 0.5), (1, 0)], [(0.5, 0.5), (0.5, 1.0)]
    case = bandit(rng, 4000, logger, (0.4, 0.6), means, (0.996, 0.004))
    gain = case.result()["ranking"][0]["gain"]
    assert gain["verdict"]["status"] == "usable"
    # Each term is 0.2 times a reward's distance from 0.5. The missing actions may pay 1.
    noise, unknown = 1.96 * 0.1 / np.sqrt(4000), 0.6 * case.episodes.obs.mean()
    assert gain["high"] - gain["value"] == pytest.approx(noise + unknown, rel=0.1)


@pytest.mark.parametrize("place", ["action_mask", "Action Masks", "valid_actions", "spread", "obs"])
def test_a_mask_is_found_wherever_it_is(rng, place):
    case = scenarios.ignored_mask(rng)
    mask, noise = case.episodes.column("action_mask"), rng.normal(size=3000)
    columns = (
        {f"action_mask_{n}": each for n, each in enumerate(mask.T)} if place == "spread" else {place: mask}
    )
    if place == "obs":
        columns = {"obs": {"x": noise, "action_mask": mask}}
    masked = replace(rebuilt(rng, case, **{"obs": noise} | columns), policies=[[0.2, 0.2, 0.6]])
    if place == "obs":  # A policy obeys this one, unless it is told not to.
        assert missing(masked) == 0
        assert evaluate(masked.episodes, "random,mask=none", action_names="0,1,2")["policies"][0]["support"][
            "missing"
        ] == pytest.approx(case.episodes.obs.mean() / 3)
    else:
        assert missing(masked) == pytest.approx(0.6 * case.episodes.obs.mean())


def test_the_remedy_for_a_mask_works(samples):
    folder = samples / "decisions" / "ignored-mask"
    episodes = read_source(folder / "steps.csv.gz", mapping={"obs": "state,action_mask"}).episodes
    (entry,) = evaluate(episodes, folder / "candidate.json")["ranking"]
    assert entry["status"] == "usable" and entry["low"] < 1.2952 < entry["high"]


def test_a_mask_that_bars_the_logged_action_is_not_believed(rng):
    case = bandit(rng, 2000, (0.5, 0.5), (0.3, 0.7), 0.3)
    assert missing(rebuilt(rng, case, action_mask=np.eye(2)[1 - case.episodes.actions])) == 0


def test_overridden_actions_are_named_with_their_place(rng):
    case = scenarios.overridden(rng)
    (warning,) = case.result()["warnings"]
    state, action = int(warning.split("obs is ")[1][0]), int(warning.split("action ")[1][0])
    share = np.mean(case.episodes.actions[case.episodes.obs == state] == action)
    assert state != action and f"comes {2 * share - 1:.0%} more often" in warning
    assert "where obs[1] is from" in as_column(scenarios.overridden, rng).result()["warnings"][0]


def test_text_states_and_actions_are_audited_too(rng):
    case = scenarios.overridden(rng)
    old = case.episodes
    named = rebuilt(
        rng, case, np.array(["eu", "us"])[old.obs], np.array(["a", "b"])[old.actions], p=old.column("p")
    )
    assert "one action comes" in replace(named, policies=["prob:p"]).result()["warnings"][0]


def test_an_override_for_part_of_the_time_is_found(rng):
    actions = (rng.random(20_000) < np.repeat([0.5, 0.6, 0.4, 0.5], 5000)).astype(np.int64)
    columns = {"timestamp": scenarios.NEW_YEAR + np.arange(20_000), "target": np.log(np.full(20_000, 0.5))}
    episodes = rows_of(rng, 0 * actions, actions, np.full(20_000, 0.5), actions, **columns)
    assert "for some values of the time" in evaluate(episodes)["warnings"][0]


def test_small_errors_in_many_states_add_up(rng):
    logger = np.tile([[0.44, 0.56], [0.56, 0.44]], (50, 1))[rng.permutation(100)]
    case = bandit(rng, 20_000, logger, (0.9, 0.1), 0.2, np.full(100, 0.01), written=0.5)
    assert "do not fit the logged actions" in case.result()["warnings"][0]


def test_too_many_states_are_audited_by_their_features_in_any_order(rng, monkeypatch):
    monkeypatch.setattr("rollbeam.evaluation.audit._MOST_CELLS", 300)
    case = as_column(scenarios.overridden, rng)
    (warning,) = case.result()["warnings"]
    assert replace(case, episodes=cut_up(rng, case.episodes, 100)).result()["warnings"] == [warning]


def test_rounded_propensities_are_no_fault_however_large_the_log(rng):
    case = bandit(rng, 200_000, (0.044, 0.956), (0.05, 0.95), 0.3, written=(0.04, 0.96))
    assert case.result()["warnings"] == []


def test_densities_that_are_wrong_in_some_states_are_found(rng):
    obs, actions = rng.normal(size=(2, 20_000))
    logged = stats.norm.pdf(actions) * np.where(obs > 0, 1 / 1.1, 1 / 0.9)
    result = evaluate(rows_of(rng, obs, actions, logged, actions, target=stats.norm.logpdf(actions, 0.2)))
    assert result["policies"][0]["verdict"]["status"] != "usable"


@pytest.mark.parametrize(("mean", "words"), [(0.0, "the same ratio, 0.5: "), (0.3, "such a constant factor")])
def test_rescaled_actions_are_named(rng, mean, words):
    actions = rng.normal(size=4000)
    target = stats.norm.logpdf(2 * actions, 2 * mean, 2)
    episodes = rows_of(
        rng, 0 * actions, actions, stats.norm.pdf(actions), actions, np.full(1000, 4), target=target
    )
    text = evaluate(episodes)["policies"][0]["verdict"]["text"]
    assert text.startswith("The data cannot answer") and words in text and "rescaled" in text
