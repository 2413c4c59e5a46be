import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from rollbeam.acting.env_loop import Decision, PolicyFailure
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.episodes.batch import concat
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, UsageError
from tests.support.policies import act, constant, load, logs

BOX = spaces.Box(-1, 3, (1,), np.float32)
ROWS = 40_000


def policy_of(route, mean=0.4, std=0.7, more=""):
    spec = f"random{more}" if route == "random" else constant(f"bounds={route}{more}", mean=[mean], std=[std])
    return load(spec, BOX)


def recorded(route, rows=ROWS, **options):
    policy = policy_of(route, 0.2, 2.0)
    return logs(policy, act(policy, slots=rows), lengths=[20] * (rows // 20), **options)


def true_cdf(route, action):
    """The chance that the environment gets at most `action` from policy_of(route)."""
    unit = (action - 1) / 2
    if route == "random":
        return (unit + 1) / 2
    return stats.norm(0.4, 0.7).cdf({"clip": action, "rescale": unit, "squash": np.arctanh(unit)}[route])


@pytest.mark.parametrize("behaviour", ["clip", "rescale", "squash", "random"])
@pytest.mark.parametrize("target", ["clip", "rescale", "squash", "random"])
def test_weighted_logs_give_the_targets_actions_or_an_error(behaviour, target):
    episodes = recorded(behaviour)
    if target in ("clip", "rescale") and behaviour in ("squash", "random"):
        with pytest.raises(DataError, match=r"episode e0, step 0: .*exactly on a bound"):
            score_actions(policy_of(target), episodes)
        return
    weights = np.exp(score_actions(policy_of(target), episodes) - episodes.column("action_logp"))
    for action in (-0.9999, 0.0, 1.0, 2.0, 2.9999):
        terms = weights * (episodes.actions[:, 0] <= action)
        assert terms.mean() == pytest.approx(true_cdf(target, action), abs=4 * stats.sem(terms) + 1e-6)
    assert weights.mean() == pytest.approx(1, abs=0.03)


def test_a_narrow_clipped_target_is_scored_on_uniform_logs():
    episodes = recorded("random", 100)
    expected = stats.norm(1, 0.2).logpdf(episodes.actions[:, 0])
    np.testing.assert_allclose(score_actions(policy_of("clip", 1, 0.2), episodes), expected)


def test_episodes_of_different_policies_are_scored_each_in_its_own_variable():
    parts, target = [recorded(route, 100) for route in ("squash", "random", "clip")], policy_of("squash")
    expected = np.concatenate([score_actions(target, part) for part in parts])
    np.testing.assert_array_equal(score_actions(target, concat(parts)), expected)


def test_a_saturated_tanh_is_scored_from_the_raw_sample():
    policy = policy_of("squash", 30.0)
    decision = act(policy, slots=5)
    raw, episodes = decision.outputs["raw_actions"][:, 0].astype(float), logs(policy, decision)
    assert (decision.actions == 3).all()
    np.testing.assert_allclose(score_actions(policy, episodes), stats.norm(30, 0.7).logpdf(raw))


def test_imported_actions_are_the_raw_sample():
    samples, target = np.float32([[-4], [0.5], [2]]), policy_of("rescale")
    episodes = logs(target, Decision(samples, {"action_logp": -np.ones(3)}), actions_as_logged=True)
    np.testing.assert_allclose(score_actions(target, episodes), stats.norm(0.4, 0.7).logpdf(samples[:, 0]))
    for route in ("random", "squash"):
        with pytest.raises(DataError, match="logged=rescale"):
            score_actions(policy_of(route), episodes)
    stated = policy_of("random", more=",logged=rescale")
    np.testing.assert_allclose(score_actions(stated, episodes), [-np.inf, np.log(0.5), -np.inf])
    with pytest.raises(DataError, match="exactly on a bound"):
        score_actions(target, recorded("random", 20, actions_as_logged=True))


def test_unknown_bounds_and_unknown_transforms_are_refused():
    bare = load(constant(gaussian=[0.0, 0.0]), Tensor("float32", (1,)))
    episodes = logs(bare, act(bare, slots=2))
    with pytest.raises(DataError, match='spaces="ENV"'):
        score_actions(bare, episodes)
    imported = dataclasses.replace(episodes, spec=dataclasses.replace(episodes.spec, actions_as_logged=True))
    np.testing.assert_allclose(score_actions(bare, imported), stats.norm.logpdf(episodes.actions[:, 0]))
    odd = Decision(np.float32([[0.1]]), {"action_logp": np.zeros(1), "raw_actions": np.float32([[0.9]])})
    with pytest.raises(DataError, match="not its raw_actions"):
        score_actions(policy_of("clip"), logs(policy_of("clip"), odd))


def test_policies_that_pick_their_own_actions():
    two, decision = spaces.Discrete(2), Decision(np.arange(40) % 2, {"action_logp": np.zeros(40)})
    always = load(constant(actions=[1]), two)
    assert score_actions(always, logs(always, decision)).tolist() == [-np.inf, 0] * 20
    for spec in (
        constant(actions=[1], action_logp=[-1.0]),
        lambda: lambda obs, rng: {"actions": rng.integers(2, size=len(obs))},
    ):
        with pytest.raises(UsageError, match="samples its own actions"):
            score_actions(load(spec, two), logs(always, decision))
    with pytest.raises(UsageError, match="deterministic over continuous"):
        score_actions(load(constant(actions=[1.0]), BOX), recorded("random", 20))


def test_calls_are_bounded_and_failures_name_the_episode_and_step():
    sizes, obs = [], np.zeros((10_000, 3), np.float32)
    policy = load(lambda: lambda obs: sizes.append(len(obs)) or {"logits": obs}, Tensor("int64", ()))
    actions = np.zeros(10_000, np.int64)
    obs[9002, 0] = np.nan
    with pytest.raises(PolicyFailure, match=r"episode e9, step 2: .*NaN"):
        score_actions(policy, logs(policy, Decision(actions, {}), obs, lengths=[1000] * 10))
    assert sizes == [4096, 4096, 1808]
    actions[1] = 3
    with pytest.raises(DataError, match=r"episode e0, step 1: .*Discrete\(3\)"):
        score_actions(policy, logs(policy, Decision(actions, {}), obs, lengths=[1000] * 10))
