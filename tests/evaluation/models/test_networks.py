import pickle

import numpy as np
import pyarrow as pa
import pytest

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.batch import Ending
from rollbeam.episodes.spaces import DictOf, Discrete
from rollbeam.errors import DataError
from rollbeam.evaluation.models import cloning, records, reservoir
from rollbeam.evaluation.models.fitting import fit_models
from rollbeam.evaluation.models.steps import episode_keys, folds_of
from tests.evaluation.models.logs import (
    box,
    direct,
    drift_logs,
    drift_value,
    exact_q,
    from_grids,
    linear_policy,
    options,
    play,
    random_mdp,
    scattered,
    table,
    values_of,
)


@pytest.mark.parametrize(("truncation", "steps"), [("end", 5), ("bootstrap", 200)])
def test_continuous_values_match_the_closed_form(truncation, steps):
    logs, targets, shares = drift_logs(), [(-0.5, 0.0), (-0.1, 0.5)], []
    policies = [linear_policy(*target) for target in targets]
    models = fit_models(
        [logs],
        policies,
        options(0.8, truncation, updates=200 if truncation == "bootstrap" else 80),
        shares.append,
    )
    models = pickle.loads(pickle.dumps(models))
    for position, target in enumerate(targets):
        found = values_of(models, policies[position], logs, position).v[logs.t == 0].mean()
        assert found == pytest.approx(drift_value(logs, *target, 0.8, steps), rel=0.08)
        assert models.value_reports[position]["problem"] is None
    assert shares == sorted(shares)
    assert shares[-1] == 1


def test_discrete_values_match_dynamic_programming(tmp_path):
    mdp = random_mdp(0, actions=3) | {"flag_at_horizon": "terminateds"}
    logs, policy = play(mdp, 6000, declared=False, new_obs=False), table(tmp_path, mdp["target"])
    models = fit_models([logs], [policy], options(values="neural", updates=160))
    found, q = values_of(models, policy, logs), exact_q(mdp, 0.9, mdp["horizon"])
    assert np.abs(found.q - q[logs.t, logs.obs, logs.actions]).mean() < 0.2
    logs = logs.slice(0, 50)
    each = [logs.with_column("actions", pa.array(np.full(logs.num_steps, a))) for a in range(3)]
    mean = (np.stack([values_of(models, policy, one).q for one in each], 1) * mdp["target"][logs.obs]).sum(1)
    assert found.v[: logs.num_steps] == pytest.approx(mean, abs=1e-4)


def remembering():
    def repeat_the_cue(obs, state):
        cue = np.where(obs < 2, obs, state[:, 0])
        return {"probs": np.eye(2)[cue.astype(int)], "state_out": cue[:, None].astype(np.float32)}

    repeat_the_cue.initial_state = np.zeros(1, np.float32)
    return repeat_the_cue


def test_a_recurrent_policy_is_valued_with_its_memory():
    """A cue, then two blank steps. Action 1 pays 1, so the cue is worth 3 or nothing."""
    rng = np.random.default_rng(0)
    obs, actions = np.full((400, 3), 2), rng.integers(2, size=(400, 3))
    obs[:, 0] = rng.integers(2, size=400)
    logs = from_grids(obs >= 0, Ending.TERMINATED, obs=obs, actions=actions, rewards=1.0 * actions)
    policy, headless = PolicySpec.parse(remembering), logs.slice_rows(1, logs.num_steps)
    models = fit_models(scattered(headless, 0), [policy], options(1.0, updates=100))
    assert values_of(models, policy, logs).v[::3] == pytest.approx(3 * obs[:, 0], abs=0.15)


def test_nested_actions_and_images():
    """One step, which pays the brightness, the force and the gear."""
    rng = np.random.default_rng(0)
    light = rng.integers(2, size=(300, 1))
    images = np.broadcast_to(255 * light[..., None, None], (300, 1, 8, 8)).astype(np.uint8)
    actions = {
        "force": rng.uniform(-1, 1, (300, 1, 1)).astype(np.float32),
        "gear": rng.integers(3, size=(300, 1)),
    }
    logs = from_grids(
        light >= 0,
        Ending.TERMINATED,
        obs={"camera": images},
        actions=actions,
        rewards=2.0 * light + actions["force"][..., 0] + actions["gear"],
        spaces={"actions": DictOf((("force", box(1)), ("gear", Discrete("int64", (), 3))))},
    )
    policy = PolicySpec.parse("random")
    found = values_of(fit_models([logs], [policy], options(updates=80)), policy, logs)
    assert np.abs(found.q - logs.rewards).mean() < 0.15
    assert np.abs(found.v - (2 * light[:, 0] + 1)).mean() < 0.15


def test_imported_samples_are_valued_as_the_environment_received_them():
    raw = np.random.default_rng(0).normal(size=(600, 1, 1)).astype(np.float32)
    columns = {"obs": np.zeros_like(raw), "actions": raw, "rewards": 3.0 * np.tanh(raw[..., 0], dtype=float)}
    logs = from_grids(
        np.ones((600, 1), bool),
        Ending.TERMINATED,
        spaces={"actions": box(3)},
        actions_as_logged=True,
        **columns,
    )
    policy = PolicySpec.parse((lambda: lambda obs: {"actions": obs + 1}, "logged=squash"))
    assert direct(logs, policy, updates=60)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("gamma", "updates"), [(0.999, 40), (0.99, 20), (0.9, 1)])
def test_a_fit_that_stops_early_is_caught(gamma, updates):
    logs = drift_logs(100, rewards=np.ones((100, 5)))
    value, report = direct(logs, linear_policy(-0.5, 0), gamma=gamma, truncation="bootstrap", updates=updates)
    assert value < 0.7 / (1 - gamma)
    assert not report["converged"]
    assert f"more than {updates} updates" in report["problem"]


def test_values_beyond_the_rewards_are_caught():
    """The reward is the action, and the policy's is far above any that was logged."""
    far = PolicySpec.parse(lambda: lambda obs: {"actions": obs + 50})
    logs = drift_logs(100, rewards=drift_logs(100).actions.reshape(100, 5))
    value, report = direct(logs, far, gamma=0.0, updates=40)
    assert not logs.rewards.min() <= value <= logs.rewards.max()
    assert "diverged" in report["problem"]


def test_one_episode_is_too_few():
    _, report = direct(drift_logs(1), linear_policy(0, 1), updates=5)
    assert "Log more episodes" in report["problem"]
    with pytest.raises(DataError, match="too few episodes"):
        fit_models([drift_logs(1)], [], options(values=None, behaviour=True))


def test_a_bad_observation_is_placed():
    obs = np.zeros((20, 5, 1), np.float32)
    obs[3, 2] = np.nan
    with pytest.raises(DataError, match="episode e3, step 2: a network needs a finite observation"):
        direct(drift_logs(20, obs=obs), linear_policy(0, 1))


def test_order_and_the_other_fold_change_nothing(monkeypatch):
    monkeypatch.setattr(records, "_MOST_ROWS", 200)  # So that most rows are left out of the sample.
    monkeypatch.setattr(reservoir, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(cloning, "_MOST_UPDATES", 25)
    logs, policy = drift_logs(300), linear_policy(-0.3, 0.4)
    own = np.repeat(folds_of(episode_keys(logs.id_column, 0)), logs.lengths) == 0
    shifted = drift_logs(
        300,
        rewards=(logs.rewards + 5 * own).reshape(300, 5),
        actions=(logs.actions + own[:, None]).reshape(300, 5, 1),
    )

    def scores(batches, rows=logs):
        models = fit_models(batches, [policy], options(updates=12, behaviour=True))
        return np.array([*values_of(models, policy, rows)[:2], models.behaviour_logp(rows)])

    whole, changed = scores([logs]), scores([shifted])
    assert scores(scattered(logs, 1), logs.slice_rows(3, 1204)) == pytest.approx(whole[:, 3:1204], abs=1e-5)
    assert np.array_equal(whole[:, own], changed[:, own])
    assert (np.abs(whole - changed)[:, ~own].mean(axis=1) > 0.1).all()


def test_a_cloned_density_is_over_the_raw_actions(monkeypatch):
    monkeypatch.setattr(cloning, "_MOST_UPDATES", 200)
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(800, 5, 1)).astype(np.float32)
    raw = rng.normal(obs, 0.3).astype(np.float32)
    logs = drift_logs(800, obs=obs, actions=2 * np.tanh(raw), extras={"raw_actions": raw})
    models = pickle.loads(pickle.dumps(fit_models([logs], [], options(values=None, behaviour=True))))
    true = (-0.5 * ((raw - obs) / 0.3) ** 2 - np.log(0.3 * np.sqrt(2 * np.pi))).ravel()
    found = models.behaviour_logp(logs)
    assert np.abs(found - true).mean() < 0.06
    assert models.behaviour_report == {"kind": "neural", "nll": pytest.approx(-found.mean(), abs=1e-4)}


def test_cloning_stops_before_it_learns_noise():
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(100, 5, 30)), rng.integers(2, size=(100, 5))
    logs = from_grids(actions >= 0, Ending.TERMINATED, obs=obs, actions=actions, rewards=0.0 * actions)
    found = fit_models([logs], [], options(values=None, behaviour=True)).behaviour_logp(logs)
    assert np.abs(np.exp(found) - 0.5).mean() < 0.08
