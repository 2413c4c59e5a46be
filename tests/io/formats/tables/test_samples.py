"""Tables that other people wrote."""

import json

import numpy as np
import pyarrow.compute as pc
import pytest

from tests.support.cli import stored_rows
from tests.support.sources import read_source

TABLES = [
    "cartpole-no-reward-csv",
    "cartpole-numpy-repr-csv",
    "open-bandit-bts-men",
    "reagent-cartpole-jsonl",
]


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", [*(f"tables/{name}" for name in TABLES), "rllib-json/cartpole-v1-rows"])
def test_samples_need_no_option(samples, name):
    read, wanted = read_source(samples / name), expected(samples / name)
    lengths = [episode.num_steps for episode in read.episodes]
    assert (len(lengths), sum(lengths)) == (wanted["episodes"], wanted["steps"])
    assert sorted(lengths) == sorted(wanted.get("episode_lengths", lengths))
    rewards = [pc.sum(episode.steps["rewards"]).as_py() for episode in read.episodes]
    assert (None if set(rewards) == {None} else sum(rewards)) == wanted["reward_sum"]
    assert not any(e.terminated[0] or e.truncated[0] or e.first_t[0] for e in read.episodes)


def test_shuffled_rows_follow_on_from_each_other(samples):
    read = read_source(samples / "tables/reagent-cartpole-jsonl")
    for episode in read.episodes:
        assert episode.steps["new_obs"][:-1] == episode.steps["obs"][1:]
    assert set(np.exp(read.rows["action_logp"]).round(9)) == {0.05, 0.95}


def test_a_list_gives_the_order_of_a_vector(samples):
    state = "state_x_position,state_x_velocity,state_angle_position,state_angle_velocity"
    mapping = {"obs": state, "actions": "action_command", "t": "iteration"}
    for episode in read_source(samples / "tables/cartpole-no-reward-csv", mapping=mapping).episodes:
        # CartPole moves by Euler steps of 0.02 s.
        obs, new_obs = episode.obs[:-1], episode.new_obs[:-1].data
        np.testing.assert_allclose(new_obs[:, ::2], obs[:, ::2] + 0.02 * obs[:, 1::2], atol=1e-12)
        assert episode.known("new_obs").tolist() == [True] * (episode.num_steps - 1) + [False]


def test_a_bandit_log_is_evaluated_as_it_is(samples, cli, tmp_path):
    folder, policy = samples / "tables/open-bandit-bts-men", tmp_path / "uniform.json"
    policy.write_text(json.dumps({"probs": [[1 / 34] * 34]}))
    result = cli("evaluate", folder, "--policy", policy, "--json").json
    estimates, wanted = result["policies"][0]["estimates"], expected(folder)
    assert estimates["is"]["value"] == pytest.approx(wanted["ips_value_of_uniform_policy"], rel=1e-9)
    assert estimates["wis"]["value"] == pytest.approx(wanted["snips_value_of_uniform_policy"], rel=1e-9)


def test_converting_a_folder_with_other_files_in_it(samples, cli, tmp_path):
    folder = samples / "evaluation/variable_length"
    result = cli("convert", folder, tmp_path / "out", "--json")
    assert any("Passed over" in warning and "mdp.json" in warning for warning in result.json["warnings"])
    rows, wanted = stored_rows(tmp_path / "out"), expected(folder)
    assert (len(rows), len(rows["eps_id"].unique())) == (wanted["rows"], wanted["episodes"])
