import numpy as np
import pytest
from gymnasium import spaces
from scipy import special

from rollbeam.acting.env_loop import Decision
from rollbeam.acting.policies.base import StateBuffer
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.errors import DataError
from tests.support.policies import Summing, actor_of, load, logs, ours

THREE = spaces.Discrete(3)


def by_hand(obs, actions, rewards):
    """Summing's states over one episode."""
    before = np.column_stack([np.r_[0, rewards[:-1]], np.r_[0, actions[:-1]], np.arange(len(obs))])
    return Summing.initial_state + np.cumsum(obs + before, axis=0)


def test_memory_never_leaks_between_episodes_or_slots():
    rng, actor = np.random.default_rng(0), actor_of(load(Summing, THREE), 4)
    obs, rewards = rng.normal(size=(40, 4, 3)).astype(np.float32), rng.normal(size=(40, 4))
    done, steps = rng.random((40, 4)) < 0.25, []
    for t in range(40):
        steps.append(actor.act(obs[t]))
        actor.observe(rewards[t], done[t] & (t % 2 == 0))
        actor.reset(done[t] & (t % 2 == 1))
    actions, states = np.array([s.actions for s in steps]), np.array([s.outputs["state_out"] for s in steps])
    for slot in range(4):
        for rows in np.split(np.arange(40), np.flatnonzero(done[:-1, slot]) + 1):
            expected = by_hand(obs[rows, slot], actions[rows, slot], rewards[rows, slot])
            np.testing.assert_allclose(states[rows, slot], expected)


def test_scoring_replays_each_episode_from_the_initial_state(monkeypatch):
    monkeypatch.setattr("rollbeam.acting.policies.scoring._CALL_ROWS", 3)
    rng, lengths, policy = np.random.default_rng(0), [2, 7, 1, 7, 4], load(Summing, THREE)
    obs, actions, rewards = (
        rng.normal(size=(21, 3)).astype("f"),
        rng.integers(3, size=21),
        rng.normal(size=21),
    )
    decision = Decision(actions, {"state_out": np.ones((21, 3))})
    episodes = logs(policy, decision, obs, lengths=lengths, rewards=rewards)
    pieces = np.split(np.arange(21), np.cumsum(lengths)[:-1])
    logits = np.concatenate([by_hand(obs[rows], actions[rows], rewards[rows]) for rows in pieces])
    expected = special.log_softmax(logits, axis=1)[np.arange(21), actions]
    np.testing.assert_allclose(score_actions(policy, episodes), expected, atol=1e-12)
    with pytest.raises(DataError, match=r"episode e1, step 1: .*from step 0"):
        score_actions(policy, episodes.slice_rows(3, 21))


def test_a_saved_buffer_is_restored_exactly():
    space = ours(spaces.Dict(say=spaces.Text(3), move=THREE))
    initial = {"h": np.ones(2, np.float32), "c": (np.array(7),)}
    saved, restored = StateBuffer(2, space, initial), StateBuffer(2, space, initial)
    actions = {"say": np.array(["a", "bc"], object), "move": np.array([1, 2])}
    saved.remember(actions, {"h": np.float32([[2, 3], [4, 5]]), "c": (np.array([8, 9]),)}, {"v": np.ones(2)})
    saved.observe(np.array([0.5, 1.5]), np.array([False, False]))
    restored.restore(saved.to_bytes())
    restored.clear(np.array([True, False]))
    np.testing.assert_equal(restored.state, {"h": [[1, 1], [4, 5]], "c": ([7, 9],)})
    np.testing.assert_equal(restored.prev_action, {"say": ["", "bc"], "move": [0, 2]})
    np.testing.assert_equal((restored.prev_reward, restored.prev_outputs), ([0, 1.5], {"v": [0, 1]}))
    for other, data in [
        (StateBuffer(3, space, initial), saved.to_bytes()),
        (StateBuffer(2, space, np.ones(2)), saved.to_bytes()),
        (restored, saved.to_bytes()[:-3]),
    ]:
        with pytest.raises(DataError, match="does not fit"):
            other.restore(data)
