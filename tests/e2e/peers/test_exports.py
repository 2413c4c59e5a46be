"""Each export, read by the project that its format belongs to."""

import json
import pickle

import gymnasium as gym
import numpy as np
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from tests.io.export.cases import ENVS, as_batch, assert_same, play, rows_of, write_in_pieces
from tests.support import envs, media
from tests.support.cli import stored_rows
from tests.support.datasets import write

pytestmark = pytest.mark.peers

PENDULUM = [
    "Pendulum-v1",
    "--episodes",
    20,
    "--seed",
    0,
    "--policy",
    "tests.e2e.peers.test_exports:swinger",
    "--json",
]


def torque(obs):
    # No damping, so that the pendulum keeps swinging and the torques stay large.
    return 1.5 * np.tanh(2 * obs[:, 1:2])


def swinger():
    return lambda obs: {"mean": torque(obs), "log_std": np.full((len(obs), 1), -2.5)}


@pytest.fixture
def rllib(peer, tmp_path):
    def run(jobs):
        peer("rllib_exports.py", tmp_path / "found.pickle", json.dumps(jobs))
        return pickle.loads((tmp_path / "found.pickle").read_bytes())

    return run


def test_minari_loads_equal_arrays(cli, peer, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root := tmp_path / "minari"))
    made = {f"ours/{name}-v0": make() for name, make in ENVS.items()}
    made |= {"long-v0": envs.countdown([40_000]), "film-v0": envs.image(64, 1500)}
    truth = {name: play(env, 2) for name, env in made.items()}
    for name, env in made.items():
        batch = as_batch(truth[name], env)
        dataset = write_in_pieces(tmp_path / name, batch, batch.num_steps // 7 + 1)
        assert cli("convert", dataset, root / name, "--to", "minari", "--json").json["warnings"] == []
    recorded = cli("record", *PENDULUM, root / "recorded-v0", "--to", "minari").json

    answer = peer("minari_load.py", root, tmp_path / "found.pickle", *made, "recorded-v0")

    found = pickle.loads((tmp_path / "found.pickle").read_bytes())
    assert sorted(answer["listed"]) == sorted(found)
    for name, env in made.items():
        assert_same(found[name], truth[name])
        assert answer[name]["steps"] == sum(len(each["rewards"]) for each in truth[name])
        if "nested" not in name:  # Gymnasium's versions print a Dict's keys in different orders.
            assert answer[name]["spaces"] == [repr(env.observation_space), repr(env.action_space)]
    assert answer["recorded-v0"]["env"] == "Pendulum-v1"
    assert sum(each["rewards"].sum() for each in found["recorded-v0"]) == pytest.approx(
        recorded["reward_sum"]
    )


def test_minari_decodes_an_exports_jpegs_to_the_same_pixels(peer, tmp_path):
    files = [[media.encoded(image) for image in media.scenes(5)], [media.encoded(media.scenes(1)[0])] * 3]
    rb.convert(media.rlds_images(tmp_path / "source", files), tmp_path / "minari/jpeg-v0", to="minari")
    assert files[0][0] in (tmp_path / "minari/jpeg-v0/data/main_data.hdf5").read_bytes()
    peer("minari_load.py", tmp_path / "minari", tmp_path / "found.pickle", "jpeg-v0")
    for episode, own in zip(
        pickle.loads((tmp_path / "found.pickle").read_bytes())["jpeg-v0"], files, strict=True
    ):
        np.testing.assert_array_equal(episode["observations"]["top"], media.decoded(own), strict=True)


def test_d3rlpy_fits_from_the_d4rl_file(cli, d3rlpy_peer, tmp_path):
    assert cli("record", *PENDULUM, tmp_path / "dataset").status == 0
    assert cli("convert", tmp_path / "dataset", tmp_path / "pendulum.hdf5", "--to", "d4rl").status == 0
    answer = d3rlpy_peer("d3rlpy_fit.py", tmp_path / "pendulum.hdf5")
    print(answer["error"], answer["size"])
    returns = stored_rows(tmp_path / "dataset").group_by("eps_id").aggregate([("rewards", "sum")])
    assert sorted(answer["returns"]) == pytest.approx(sorted(returns["rewards_sum"].to_pylist()))
    assert answer["error"] < 0.15 < 0.7 < answer["size"]


def test_marwil_gets_true_returns(cli, rllib, tmp_path):
    env = gym.make("CartPole-v1")
    truth = play(env, 7)
    batch = as_batch(truth, env, endings=[Ending.TERMINATED] * 6 + [Ending.OPEN])
    dataset = write_in_pieces(tmp_path / "dataset", batch)
    summary = cli("convert", dataset, tmp_path / "out", "--to", "rllib-episodes", "--json").json
    assert (summary["episodes"], summary["left_out"]) == (6, 1)

    found = rllib({"marwil": ["value_targets", summary["rllib"]]})["marwil"]

    # Every step pays 1, so a step's return follows from the number of steps left.
    returns = {
        obs.tobytes(): (1 - 0.9 ** (len(each["rewards"]) - t)) / (1 - 0.9)
        for each in truth[:6]
        for t, obs in enumerate(each["observations"][:-1])
    }
    real = found["loss_mask"].astype(bool)
    expected = np.array([returns[obs.tobytes()] for obs in found["obs"][real]])
    print(len(expected), expected.max(), found["single_steps"].max())
    np.testing.assert_allclose(found["value_targets"][real], expected, rtol=1e-5)
    assert len(expected) == len(returns) == summary["steps"]
    assert found["single_steps"].max() < 2, "RLlib's own buffer keeps returns now: correct docs/exporting.md"
    assert np.isfinite(found["loss"])


def test_rllib_clones_a_continuous_policy(cli, rllib, tmp_path):
    # RLlib's batches are consecutive rows, so many short episodes make each one cover the angles.
    short = [*PENDULUM, "--episodes", 400, "--env-kwargs", '{"max_episode_steps": 10}']
    jobs = {
        to: ["clone_pendulum", cli("record", *short, tmp_path / to, "--to", to).json["rllib"]]
        for to in ("rllib-rows", "rllib-episodes")
    }
    for name, (obs, actions) in rllib(jobs).items():
        error, size = np.abs(actions - torque(obs)).mean(), np.abs(torque(obs)).mean()
        print(name, error, size)
        assert error < 0.2 < 0.9 < size  # Unscaled actions would come out twice too large.


def test_rllib_decodes_packed_cells_images_and_nests(cli, rllib, tmp_path):
    variants = {name: (name, [], {}) for name in ENVS}
    variants["packed"] = ("image", ["--pack", "obs", "--pack", "actions"], {})
    variants["sparse"] = ("image", [], {"new_obs": None, "rewards": None})
    jobs, truth = {}, {}
    for name, (kind, options, changes) in variants.items():
        truth[name] = play(env := ENVS[kind](), 3)
        write(tmp_path / name, [as_batch(truth[name], env, **changes)])
        result = cli(
            "convert", tmp_path / name, tmp_path / f"{name}-rows", "--to", "rllib-rows", "--json", *options
        )
        jobs[name] = ["decode_rows", result.json["rllib"]]

    for name, steps in rllib(jobs).items():
        expected = [
            (number, each, t) for number, each in enumerate(truth[name]) for t in range(len(each["rewards"]))
        ]
        for (eps_id, obs, new_obs, action, reward), (number, each, t) in zip(steps, expected, strict=True):
            assert eps_id == f"e{number}"
            assert_same(obs, rows_of(each["observations"], t))
            if name == "nested":
                push = action.pop("push")
                np.testing.assert_allclose(1.25 + 0.75 * push, each["actions"]["push"][t], rtol=1e-6)
                action["push"] = each["actions"]["push"][t]
            assert_same(action, rows_of(each["actions"], t))
            if name == "sparse":
                assert np.isnan(reward) and not new_obs.any()
            else:
                assert_same((new_obs, reward), (rows_of(each["observations"], t + 1), each["rewards"][t]))
