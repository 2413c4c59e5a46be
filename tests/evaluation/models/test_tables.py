import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes import gather
from rollbeam.episodes.batch import Ending, concat
from rollbeam.errors import DataError, StorageError, UsageError
from rollbeam.evaluation.models import counts, reservoir, tabular
from rollbeam.evaluation.models.fitting import fit_models
from rollbeam.evaluation.models.steps import episode_keys, folds_of
from rollbeam.evaluation.models.target_actions import KeyedRandom
from tests.evaluation.models.logs import (
    direct,
    drift_logs,
    exact_q,
    from_grids,
    options,
    play,
    random_mdp,
    scattered,
    table,
    values_of,
)
from tests.evaluation.tabular import Mdp
from tests.support.cli import PROJECT


def loop(ending, steps=2, episodes=40, new_obs=True):
    """One state. Action 0 pays 1 and action 1 pays 3, and they take turns."""
    actions = (np.arange(episodes)[:, None] // 2 + np.arange(steps)) % 2
    zeros = np.zeros_like(actions)
    return from_grids(
        zeros == 0, ending, zeros if new_obs else None, obs=zeros, actions=actions, rewards=1.0 + 2 * actions
    )


@pytest.mark.parametrize(
    ("ending", "truncation", "value", "last_next"),
    [
        (Ending.TRUNCATED, "end", 2.5 + 1.25, 0),
        (Ending.TRUNCATED, "bootstrap", 5, 5),
        (Ending.TERMINATED, "bootstrap", 2.5 + 1.25, 0),
        (Ending.BOTH, "bootstrap", 2.5 + 1.25, 0),
        (Ending.UNKNOWN, "bootstrap", 2.5 + 1.25, 0),
        (Ending.OPEN, "end", 5, 5),
    ],
)
def test_each_ending_by_hand(tmp_path, ending, truncation, value, last_next):
    logs, policy = loop(ending), table(tmp_path, [[0.25, 0.75]])
    models = fit_models([logs], [policy], options(0.5, truncation))
    q, v, v_next = values_of(pickle.loads(pickle.dumps(models)), policy, logs)
    assert v[::2] == pytest.approx(value)
    assert v_next[1::2] == pytest.approx(last_next)
    assert q == pytest.approx(logs.rewards + 0.5 * v_next)
    assert models.value_reports[0].items() >= {"kind": "tabular", "converged": True, "unseen": 0}.items()


def test_the_next_row_stands_in_for_new_obs(tmp_path):
    logs, policy = loop(Ending.TRUNCATED, new_obs=False), table(tmp_path, [[0.25, 0.75]])
    found = values_of(fit_models([logs], [policy], options(0.5, "bootstrap")), policy, logs)
    assert found.v == pytest.approx(5)
    assert found.v_next[::2] == pytest.approx(5)
    assert np.isnan(found.v_next[1::2]).all()


def test_truncations_at_different_steps(tmp_path):
    short, long = loop(Ending.TRUNCATED, 1), loop(Ending.TRUNCATED, 300)
    logs = concat([short, replace(long, id_column=pa.array([f"long{n}" for n in range(40)]))])
    value, _ = direct(logs, table(tmp_path, [[0.25, 0.75]]), gamma=0.5)
    assert value == pytest.approx((2.5 + 5) / 2)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("truncation", ["end", "bootstrap"])
def test_action_values_match_dynamic_programming(tmp_path, seed, truncation):
    mdp = random_mdp(seed, terminal=seed % 2 == 0)
    logs, policy = play(mdp, 24_000, declared=seed < 2), table(tmp_path, mdp["target"])
    found = values_of(fit_models([logs], [policy], options(0.8, truncation)), policy, logs)
    q = exact_q(mdp, 0.8, mdp["horizon"] if truncation == "end" else 200)
    assert np.abs(found.q - q[logs.t, logs.obs, logs.actions]).mean() < 0.1
    assert np.abs(found.v - (q * mdp["target"]).sum(axis=2)[logs.t, logs.obs]).mean() < 0.1


@pytest.mark.parametrize(
    ("case", "truncation", "truth"),
    [
        ("fixed_horizon", "end", "true_value"),
        ("fixed_horizon", "bootstrap", "true_value"),
        ("variable_length", "end", "true_value"),
        ("variable_length", "bootstrap", "true_value_no_time_limit"),
    ],
)
def test_reference_tasks(samples, tmp_path, case, truncation, truth):
    mdp, expected = (
        json.loads((samples / "evaluation" / case / f"{n}.json").read_text()) for n in ("mdp", "expected")
    )
    policy = table(tmp_path, mdp["target"])
    value, report = direct(play(mdp, 20_000), policy, gamma=mdp["gamma"], truncation=truncation)
    assert value == pytest.approx(expected[truth]["value"], rel=0.02)
    assert report["converged"]


def test_v_is_the_mean_of_q_even_without_data(tmp_path):
    mdp = random_mdp(5, states=30, actions=3)
    logs, policy = play(mdp, 14), table(tmp_path, mdp["target"])
    models, others = fit_models([logs], [policy], options()), play(mdp, 50, seed=1)
    each = [others.with_column("actions", pa.array(np.full(others.num_steps, a))) for a in range(3)]
    q = np.stack([values_of(models, policy, one).q for one in each], axis=1)
    assert values_of(models, policy, others).v == pytest.approx((q * mdp["target"][others.obs]).sum(axis=1))


def test_unseen_is_the_mass_on_actions_without_data(tmp_path):
    _, report = direct(loop(Ending.TRUNCATED), table(tmp_path, [[0.5, 0.2, 0.3]]))
    assert report["unseen"] == pytest.approx(0.3)


@pytest.mark.parametrize("new_obs", [False, True])
def test_order_and_cutting_change_nothing(tmp_path, monkeypatch, new_obs):
    mdp = random_mdp(1, horizon=40, terminal=False)
    logs, policy = play(mdp, 30, new_obs=new_obs), table(tmp_path, mdp["target"])
    whole = fit_models([logs], [policy], options(behaviour=True))
    monkeypatch.setattr(gather, "BATCH_BYTES", 600)  # So that gathered episodes are cut again.
    monkeypatch.setattr(counts, "_MERGE_ROWS", 500)
    cut = fit_models(iter(scattered(logs, 0, 120)), [policy], options(behaviour=True))
    assert np.array(values_of(cut, policy, logs)) == pytest.approx(np.array(values_of(whole, policy, logs)))
    assert cut.behaviour_logp(logs) == pytest.approx(whole.behaviour_logp(logs))
    assert values_of(cut, policy, logs.slice_rows(7, 55)).q == pytest.approx(
        values_of(whole, policy, logs).q[7:55]
    )


def test_an_episode_never_reaches_the_model_that_scores_it(tmp_path):
    mdp = random_mdp(2)
    logs, policy = play(mdp, 200), table(tmp_path, mdp["target"])
    own = np.repeat(folds_of(episode_keys(logs.id_column, 0)), logs.lengths) == 0
    changed = logs.with_column("rewards", pa.array(logs.rewards + 9 * own))
    changed = changed.with_column("actions", pa.array(np.where(own, 0, logs.actions)))
    fits = [fit_models([data], [policy], options(behaviour=True)) for data in (logs, changed)]
    for before, after in (
        [values_of(m, policy, logs).q for m in fits],
        [m.behaviour_logp(logs) for m in fits],
    ):
        assert before[own] == pytest.approx(after[own])
        assert np.abs(before - after)[~own].min() > 0.1


def test_problems_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(tabular, "_MOST_SWEEPS", 1000)
    policy = table(tmp_path, [[0.25, 0.75]])
    logs = loop(Ending.TRUNCATED)
    own = np.repeat(folds_of(episode_keys(logs.id_column, 0)), logs.lengths)
    cases = {
        "Log more episodes": direct(loop(Ending.TRUNCATED, episodes=1), policy),
        "disagree": direct(logs.with_column("rewards", pa.array(logs.rewards * (1 + own))), policy),
        "lower gamma": direct(logs, policy, gamma=1.0, truncation="bootstrap"),
    }
    for words, (_, report) in cases.items():
        assert not report["converged"]
        assert words in report["problem"]


def test_counted_behaviour_matches_the_logging_table():
    mdp = random_mdp(3, actions=3)
    logs = play(mdp, 8000, declared=False)
    models = fit_models([logs], [], options(values=None, behaviour=True))
    found = models.behaviour_logp(logs)
    assert np.abs(found - np.log(mdp["behaviour"][logs.obs, logs.actions])).mean() < 0.03
    assert models.behaviour_report == {"kind": "tabular", "nll": pytest.approx(-found.mean())}


def test_refusals(tmp_path, monkeypatch):
    policy, logs = table(tmp_path, [[0.25, 0.75]]), loop(Ending.TRUNCATED)
    broken = logs.with_column("rewards", pa.array(logs.rewards, mask=np.arange(80) == 5))
    with pytest.raises(DataError, match="episode e2, step 1: rewards is missing"):
        direct(broken, policy)
    with pytest.raises(DataError, match="no steps"):
        fit_models([], [policy], options())
    with pytest.raises(DataError, match="earlier episodes have"):
        fit_models([logs, drift_logs(5)], [policy], options())
    with pytest.raises(UsageError, match="discrete actions"):
        direct(drift_logs(5), PolicySpec.parse(lambda: lambda obs: {"actions": obs}), values="tabular")
    recurrent = PolicySpec.parse(lambda: lambda obs, prev_action: {"logits": np.zeros((len(obs), 2))})
    with pytest.raises(UsageError, match="is recurrent"):
        direct(logs, recurrent, values="tabular")
    monkeypatch.setattr(counts, "_MOST_TRANSITIONS", 3)
    with pytest.raises(UsageError, match="too many for a table"):
        direct(logs, policy)


def test_tables_need_no_torch(tmp_path):
    script = f"""
import pathlib, sys
sys.modules["torch"] = None
from tests.evaluation.models.logs import *
logs, policy = play(random_mdp(0), 50), table(pathlib.Path({str(tmp_path)!r}), np.eye(2)[[0, 1, 0, 1]])
print(direct(logs, policy, behaviour=True)[1]["kind"])
direct(logs, policy, values="neural")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=PROJECT, capture_output=True, text=True)
    assert done.stdout == "tabular\n"
    assert "Install the 'learn' extra" in done.stderr


@pytest.mark.parametrize("width", [1, 400])
def test_a_spool_keeps_the_lowest_keys_in_order(monkeypatch, width):
    monkeypatch.setattr(reservoir, "CHUNK_BYTES", 700 * width)
    records = np.zeros(3000, [("key", np.uint64, (width,))])
    keys = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64)
    records["key"] = keys[:, None]
    kept = reservoir.Reservoir(records.dtype, 200)
    for rows in np.array_split(np.arange(3000), 50):
        wanted = rows[kept.wants(keys[rows])]
        kept.add(keys[wanted], records[wanted])
    chunks = list(kept.chunks())
    kept.close()
    assert len(chunks) == 3
    assert np.concatenate(chunks)["key"][:, -1].tolist() == sorted(keys.tolist())[:200]


def test_a_spool_that_cannot_be_written_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(reservoir.tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(StorageError, match="TMPDIR"):
        reservoir.Reservoir(np.dtype([("x", float)]), 1)


@pytest.mark.parametrize("draw", [0, 1])
@pytest.mark.parametrize(
    "sample",
    [
        lambda rng, size: rng.random(size),
        lambda rng, size: rng.uniform(-1, 1, size),
        lambda rng, size: rng.standard_normal(size),
        lambda rng, size: rng.standard_exponential(size),
        lambda rng, size: rng.logistic(size=size),
        lambda rng, size: rng.integers(-1, 1, size, np.int64, endpoint=True),
    ],
)
def test_keyed_draws_are_distributed_as_numpys(sample, draw):
    keys, size = np.arange(20_000, dtype=np.uint64), (20_000, 2)
    ours, theirs = sample(KeyedRandom(keys, draw), size), sample(np.random.default_rng(0), size)
    points = [0.1, 0.3, 0.5, 0.7, 0.9]
    assert np.quantile(ours, points) == pytest.approx(np.quantile(theirs, points), abs=0.07)
    assert abs(np.corrcoef(ours.T)[0, 1]) < 0.03
    assert np.array_equal(sample(KeyedRandom(keys[5:9], draw), (4, 2)), ours[5:9])


def walks(rng, episodes, states=60):
    """Each step stays, moves to any state, or ends and pays 1. So every policy is worth 1."""
    transition = np.full((states, 8, states + 1), 0.2 / states) + 0.6 * np.eye(states, states + 1)[:, None]
    transition[:, :, -1] = 0.2
    reward, uniform = np.broadcast_to(np.eye(states + 1)[-1], transition.shape), np.full((states, 8), 1 / 8)
    return Mdp(np.full(states, 1 / states), transition, reward, 200).play(rng, episodes, uniform, uniform)


def test_pairs_seen_only_to_loop_lose_no_mass(tmp_path):
    value, report = direct(
        walks(np.random.default_rng(0), 400), table(tmp_path, [np.eye(8)[0].tolist()] * 61), gamma=1.0
    )
    assert value == pytest.approx(1) and report["converged"]


def test_a_loop_that_is_well_known_is_reported(tmp_path):
    """Action 0 stays, and action 1 ends the episode with a reward."""
    transition = np.array([[[1.0, 0], [0, 1]]])
    logs = Mdp(np.ones(1), transition, transition * [0, 1], 100).play(
        np.random.default_rng(0), 200, *[np.full((1, 2), 0.5)] * 2
    )
    value, report = direct(logs, table(tmp_path, [[1, 0]] * 2), gamma=1.0)
    assert value == 0 and "100% of this policy's episodes loop and never end" in report["problem"]
