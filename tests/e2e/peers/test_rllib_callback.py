"""Real RLlib runs, compared row by row with the log that their environments kept."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import log_softmax
from scipy.stats import norm

import rollbeam as rb
from tests.support.peers import open_peer

pytestmark = pytest.mark.peers

LOCAL = ["cut", "cut_lists", "complete", "filtered", "recurrent", "rescaled", "clipped", "nested"]
LOCAL += ["nested_lists", "crashing_env", "restored"]
REMOTE = ["remote", "asynchronous", "tuned", "unstopped"]
FIELDS = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rllib")


@pytest.fixture(scope="module")
def local(peer_command, folder):
    with open_peer(peer_command) as peer:
        return peer("rllib_callback.py", folder, *LOCAL, "evaluation_runner", "local_evaluation", timeout=240)


@pytest.fixture(scope="module")
def remote(peer_command, folder):
    with open_peer(peer_command) as peer:
        faults = ["restarted", "failing_store", "failing_tail", "refusals"]
        return peer("rllib_callback.py", folder, *faults, *REMOTE, timeout=420)


def played(run, keep=lambda row: True):
    rows = [json.loads(line) for file in (run / "log").iterdir() for line in file.read_text().splitlines()]
    return {(row["episode"], row["t"]): {name: row[name] for name in FIELDS} for row in rows if keep(row)}


def untupled(value):
    if not isinstance(value, dict):
        return value
    members = {key: untupled(member) for key, member in value.items()}
    return list(members.values()) if "0" in members else members


def recorded(dataset):
    """The rows that a plain Parquet reader sees, keyed like `played`."""
    rows = pq.read_table(dataset / "data").to_pylist()
    names = [json.loads(row["infos"])["episode"] for row in rows]
    steps = {
        (name, row["t"]): {field: untupled(row[field]) for field in FIELDS}
        for name, row in zip(names, rows, strict=True)
    }
    assert len(steps) == len(rows), "a step was repeated"
    pairs = {(name, row["eps_id"]) for name, row in zip(names, rows, strict=True)}
    assert len(pairs) == len(set(names)) == len({row["eps_id"] for row in rows})
    return steps


def column(run, name, dataset="data"):
    return np.array(pq.read_table(run / dataset / "data")[name].to_pylist())


@pytest.mark.parametrize("name", LOCAL)
def test_a_local_runner_records_exactly_what_was_played(local, folder, name):
    expected = played(folder / name)
    assert len(expected) >= 240
    assert recorded(folder / name / "data") == expected


@pytest.mark.parametrize("name", REMOTE)
def test_remote_runners_record_exactly_what_was_played(remote, folder, name):
    expected = played(folder / name)
    assert len(expected) >= 30
    assert recorded(folder / name / "data") == expected


def test_cut_episodes_read_back_whole(local, folder):
    log = played(folder / "cut")
    ends = {key: row for key, row in log.items() if row["terminateds"] or row["truncateds"]}
    assert any(row["terminateds"] for row in ends.values()) and any(
        row["truncateds"] for row in ends.values()
    )
    batches = rb.open_dataset(folder / "cut" / "data").episodes()
    lengths = [length for batch in batches for length in batch.lengths[batch.whole]]
    assert sorted(lengths) == sorted(t + 1 for _, t in ends)


def test_the_users_callback_runs_too_and_dropped_episodes_are_kept(local, folder):
    assert local["cut"]["counted"] == len(played(folder / "cut"))
    assert 0 < local["complete"]["counted"] < len(recorded(folder / "complete" / "data"))


def test_small_samples_share_a_commit(remote, folder):
    assert len(list((folder / "remote" / "data" / "_commits").glob("0*.json"))) <= 4  # Of about 16 samples.


@pytest.mark.parametrize("name", ["cut", "cut_lists", "complete", "recurrent"])
def test_discrete_model_outputs_belong_to_their_rows(local, folder, name):
    actions, logits = column(folder / name, "actions"), column(folder / name, "action_dist_inputs")
    expected = log_softmax(logits, axis=1)[np.arange(len(actions)), actions]
    np.testing.assert_allclose(column(folder / name, "action_logp"), expected, atol=1e-6)
    assert len(set(column(folder / name, "weights_seq_no"))) == 2
    assert "raw_actions" not in pq.read_table(folder / name / "data" / "data").column_names


def test_recurrent_state_is_a_column(local, folder):
    for batch in rb.open_dataset(folder / "recurrent" / "data").episodes():
        state = batch.column("state_out")["actor"]
        assert state["h"].shape == state["c"].shape == (batch.num_steps, 1, 4)
        assert len(np.unique(state["h"], axis=0)) == batch.num_steps


@pytest.mark.parametrize(("name", "scale"), [("rescaled", 2), ("clipped", 1)])
def test_raw_actions_are_the_sample_that_action_logp_describes(local, folder, name, scale):
    raw, inputs = column(folder / name, "raw_actions"), column(folder / name, "action_dist_inputs")
    assert (np.abs(scale * raw) > 2).any()
    np.testing.assert_allclose(column(folder / name, "actions"), np.clip(scale * raw, -2, 2), atol=1e-6)
    expected = norm.logpdf(raw[:, 0], inputs[:, 0], np.exp(inputs[:, 1]))
    np.testing.assert_allclose(column(folder / name, "action_logp"), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["nested", "nested_lists"])
def test_nested_raw_actions(local, folder, name):
    for batch in rb.open_dataset(folder / name / "data").episodes():
        raw, actions = batch.column("raw_actions"), batch.actions
        np.testing.assert_allclose(actions["move"], np.clip(3.5 + 1.5 * raw["move"], 2, 5), atol=1e-5)
        np.testing.assert_allclose(actions["use"][1], np.clip(1.5 * raw["use"][1] - 1.5, -3, 0), atol=1e-5)
        np.testing.assert_array_equal(actions["use"][0], raw["use"][0])


@pytest.mark.parametrize("name", ["evaluation_runner", "local_evaluation"])
def test_evaluation_is_kept_apart(local, folder, name):
    for dataset, role in [("data", "training"), ("eval", "evaluation")]:
        expected = played(folder / name, lambda row, role=role: row["role"] == role)
        assert expected
        assert recorded(folder / name / dataset) == expected


def test_deterministic_continuous_actions_have_no_density(local, folder):
    assert "action_logp" not in pq.read_table(folder / "evaluation_runner" / "eval" / "data").column_names


def standard_normal():
    return lambda obs: {"gaussian": np.zeros((len(obs), 2), np.float32)}


@pytest.mark.parametrize(
    ("name", "policy"),
    [("cut", "random"), ("rescaled", "tests.e2e.peers.test_rllib_callback:standard_normal,bounds=rescale")],
)
def test_evaluate_weighs_the_recorded_rows(local, folder, name, policy):
    """Ordinary importance sampling, worked out here from the plain rows."""
    rows = pq.read_table(folder / name / "data" / "data").to_pandas()
    rows["ended"] = rows.terminateds | rows.truncateds
    target = 0.5 if policy == "random" else norm.pdf(np.concatenate(rows.raw_actions.tolist()))
    rows["weight"] = target / np.exp(rows.action_logp)
    episodes = rows.groupby("eps_id").agg({"weight": "prod", "rewards": "sum", "ended": "any"})
    expected = (episodes.weight * episodes.rewards)[episodes.ended].mean()
    assert abs(expected) > 1e-3
    options = ["--policy", policy, "--gamma", "1", "--estimators", "is", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "rollbeam", "evaluate", folder / name / "data", *options],
        cwd=Path(__file__).resolve().parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["policies"][0]["estimates"]["is"]["value"] == pytest.approx(expected)


def test_a_killed_runner_leaves_no_repeat_or_gap_and_its_successor_records(remote, folder):
    run, killed = folder / "restarted", remote["restarted"]["killed"]
    steps, later = recorded(run / "data"), played(run, lambda row: row["pid"] != killed)
    assert later
    assert steps.keys() - later.keys(), "the killed runner had committed rows"
    everything = played(run)
    assert all(everything[key] == row for key, row in steps.items())
    assert later.keys() <= steps.keys()
    assert all(t == 0 or (episode, t - 1) in steps for episode, t in steps)


def test_a_failed_write_in_a_remote_runner_reaches_the_caller(remote, folder):
    for name, call in [("failing_store", "train"), ("failing_store", "stop"), ("failing_tail", "stop")]:
        assert "RLlib env runner 1" in remote[name][call]
        assert str(folder / name / "data") in remote[name][call]


def test_refusals_come_from_build_algo(remote, folder):
    assert "UsageError: rllib_recorder needs RLlib's new API stack" in remote["refusals"]["old"]
    assert "UsageError: rllib_recorder records single-agent runs" in remote["refusals"]["multi"]
    assert str(folder / "refusals" / "data") in remote["refusals"]["destination"]
    assert not played(folder / "refusals")
