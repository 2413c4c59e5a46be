"""`rollbeam evaluate` on the same two-step decisions in each format, against estimates worked by hand."""

import json

import numpy as np
import pytest

from tests.support import array_files, lerobot_files, rlds_files

# From state 0, action a leads to state 1 + a. The second action ends the episode in state 3.
REWARDS = np.array([[0.0, 1.0], [2.0, 4.0], [8.0, 16.0]])
BEHAVIOUR = np.array([[0.5, 0.5], [0.25, 0.75], [0.75, 0.25]])
TARGET = [[0.25, 0.75], [0.5, 0.5], [0.25, 0.75], [0.5, 0.5]]
# With gamma 1/2, the four pairs of actions return 1, 2, 5 and 9, and weigh 1, 1/3, 1/2 and 9/2.
IS = (1 * 1 + 2 / 3 + 5 / 2 + 9 * 9 / 2) / 4
DM = 0.25 * (0.5 * 1 + 0.5 * 2) + 0.75 * (0.25 * 5 + 0.75 * 9)

# Enough copies for both folds of the value model to see every pair.
ACTIONS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 20)
STATES = np.array([[0, 1 + first, 3] for first, _ in ACTIONS])
PAID = REWARDS[STATES[:, :2], ACTIONS]
LOGP = np.log(BEHAVIOUR[STATES[:, :2], ACTIONS])
EPISODES = list(zip(STATES, ACTIONS, PAID, LOGP, strict=True))
LAST = np.tile([False, True], len(ACTIONS))


def minari(folder):
    states, actions = ({"type": "Discrete", "n": count} for count in (4, 2))
    episodes = [
        array_files.episode(2, observations=seen, actions=taken, rewards=paid)
        for seen, taken, paid, _ in EPISODES
    ]
    array_files.write_minari(folder, "hdf5", episodes, states, action_space=json.dumps(actions))


def rlds(folder):
    records = [
        rlds_files.episode(
            3,
            observation=seen,
            action=np.append(taken, 0),
            reward=np.append(paid, 0),
            action_logp=np.append(logp, 0),
        )
        for seen, taken, paid, logp in EPISODES
    ]
    features = rlds_files.declared(
        observation=rlds_files.tensor("int64"), action_logp=rlds_files.tensor("float32", 1)
    )
    rlds_files.write_rlds(folder, [records], features)


def d4rl(folder):
    arrays = {"observations": STATES[:, :2].ravel(), "actions": ACTIONS.ravel(), "rewards": PAID.ravel()}
    flags = {"terminals": LAST, "timeouts": np.zeros_like(LAST)}
    infos = {"action_log_probs": LOGP.reshape(-1, 1)}
    array_files.write_hdf5(folder / "data.hdf5", arrays | flags | {"infos": infos})


def lerobot(folder):
    tables = [
        lerobot_files.frames(
            number, 2, observation__state=seen[:2], action=taken, next__reward=paid, action_logp=logp
        )
        for number, (seen, taken, paid, logp) in enumerate(EPISODES)
    ]
    lerobot_files.write_v3(folder, [tables], features={"observation.state": {"dtype": "int64", "shape": [1]}})


def npz(folder):
    np.savez(
        folder / "expert.npz",
        obs=STATES[:, :2].reshape(-1, 1),
        actions=ACTIONS.reshape(-1, 1),
        rewards=PAID.ravel(),
        episode_starts=~LAST,
        episode_returns=PAID.sum(axis=1),
        action_logp=LOGP.reshape(-1, 1),
    )


@pytest.mark.parametrize("write", [minari, rlds, d4rl, lerobot, npz])
def test_each_format_gives_the_estimates_worked_by_hand(cli, tmp_path, write):
    (source := tmp_path / "source").mkdir()
    write(source)
    (policy := tmp_path / "target.json").write_text(json.dumps({"probs": TARGET}))
    expected = {"dm": DM} if write is minari else {"dm": DM, "is": IS}  # Minari keeps no probabilities.
    options = ("--gamma", 0.5, "--estimators", ",".join(expected), "--seed", 0, "--json")
    estimates = cli("evaluate", source, "--policy", policy, *options).json["policies"][0]["estimates"]
    assert {name: estimates[name]["value"] for name in expected} == pytest.approx(expected, rel=1e-6)
