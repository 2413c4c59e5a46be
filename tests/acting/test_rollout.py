import json
import pickle
import tracemalloc
import warnings

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbeam.acting.rollout import RolloutWorker
from rollbeam.episodes.batch import concat
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.infos import decode_info
from rollbeam.errors import DataError, RollbeamError
from tests.support import envs
from tests.support.replay import assert_replays, table_of
from tests.support.rollouts import ENVS, MODES, plan, play

COUNTDOWNS = [(f"{ENVS}:countdown", {}), *[(f"{ENVS}:vector", {"mode": mode}) for mode in MODES]]


def whole(planned, **options):
    episodes = concat(list(gathered(play(planned, **options), cut=False)))
    assert episodes.whole.all()
    return episodes


@settings(max_examples=25)
@given(st.sampled_from([*COUNTDOWNS, ("CartPole-v1", {})]), st.integers(1, 150), st.integers(0, 99))
def test_exactly_the_episodes_asked_for(case, count, seed):
    episodes = whole(plan(case[0], env_kwargs=case[1], episodes=count, seed=seed), batch_bytes=5000)
    assert len(set(episodes.ids)) == len(episodes) == count


@pytest.mark.parametrize(("env", "kwargs"), COUNTDOWNS, ids=str)
def test_no_row_crosses_a_reset_and_infos_belong_to_their_step(env, kwargs):
    episodes = whole(plan(env, env_kwargs=kwargs, episodes=30, infos=True), batch_bytes=1000)
    t, length = episodes.t, np.repeat(episodes.lengths, episodes.lengths)
    assert episodes.obs.tolist() == np.stack([t, length], 1).tolist()
    assert episodes.new_obs.tolist() == np.stack([t + 1, length], 1).tolist()
    assert episodes.rewards.tolist() == (t + 1).tolist()
    infos = [{"t": n, "odd": {"half": n / 2}} if n % 2 else {"t": n} for n in (t + 1).tolist()]
    assert [decode_info(text) for text in episodes.column("infos")] == infos


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1"])
def test_an_item_is_the_same_whoever_plays_it_and_however_it_is_batched(env):
    planned = plan(env, episodes=1100 if env == "CartPole-v1" else 100)
    order = [("eps_id", "ascending"), ("t", "ascending")]
    busy, fresh = RolloutWorker(planned), RolloutWorker(pickle.loads(pickle.dumps(planned)), batch_bytes=3000)
    first = table_of(busy.play(0)).sort_by(order)
    second = table_of(busy.play(1)).sort_by(order)
    assert second.equals(table_of(fresh.play(1)).sort_by(order))
    assert first["actions"][:20] != second["actions"][:20]
    assert first["obs"][:20] != second["obs"][:20]


@pytest.mark.parametrize(
    "options", [{"num_envs": 10}, {"env_kwargs": {"count": 10}}], ids=["plain", "vector"]
)
def test_quotas_do_not_favour_short_episodes(options):
    # Each slot must give the first lengths that its seed draws, however fast the other slots finish.
    env = f"{ENVS}:countdown" if "num_envs" in options else f"{ENVS}:vector"
    kwargs = {**options.get("env_kwargs", {}), "lengths": (1, 15)}
    planned = plan(env, **{**options, "env_kwargs": kwargs}, episodes=120)
    quota, drawn = 120 // (10 * planned.item_count), {}
    assert quota > 1
    for item, slot in np.ndindex(planned.item_count, 10):
        rng = np.random.default_rng(planned.first_seed + item * 10 + slot)
        drawn |= {f"{planned.key[:12]}-{item}-{slot}-{n}": (1, 15)[rng.integers(2)] for n in range(quota)}
    episodes = whole(planned)
    assert dict(zip(episodes.ids, episodes.lengths.tolist(), strict=True)) == drawn


@pytest.mark.parametrize(
    ("env", "kwargs", "steps", "most"),
    [
        (f"{ENVS}:countdown", {"lengths": (50,), "limit": 50}, 1, 50),
        (f"{ENVS}:countdown", {"lengths": (50,), "limit": 50}, 101, 150),
        (f"{ENVS}:countdown", {"lengths": (500,), "limit": 130}, 4300, 4420),
        (f"{ENVS}:countdown", {"lengths": (3000,)}, 8000, 9000),
        (f"{ENVS}:countdown", {}, 3000, 3030),
        (f"{ENVS}:vector", {"lengths": (50,), "limit": 50, "count": 8}, 60, 100),
        ("CartPole-v1", {}, 100, 200),
        ("CartPole-v1", {"max_episode_steps": 50}, 50_000, 50_500),
    ],
    ids=str,
)
def test_steps_are_whole_episodes_and_only_a_little_more_than_asked(env, kwargs, steps, most):
    assert steps <= whole(plan(env, env_kwargs=kwargs, steps=steps)).num_steps <= most


def remembering():
    """Sums the lengths that it has seen, and reports all that it was told of the step before."""

    def policy(obs, state, prev_action, prev_reward):
        told = np.stack([state, prev_action, prev_reward], 1)
        return {"logits": np.zeros((len(obs), 2)), "state_out": state + obs[:, 1], "told": told}

    policy.initial_state = np.float64(100)
    return policy


@pytest.mark.parametrize("amount", [{"episodes": 40}, {"steps": 3000}], ids=str)
@pytest.mark.parametrize(("env", "kwargs"), [*COUNTDOWNS, (f"{ENVS}:vector", {"count": 1})], ids=str)
def test_a_recurrent_policy_remembers_its_own_episode_only(env, kwargs, amount):
    episodes = whole(plan(env, remembering, env_kwargs=kwargs, **amount))
    t, length = episodes.t, np.repeat(episodes.lengths, episodes.lengths)
    prev_action = np.where(t > 0, np.roll(episodes.actions, 1), 0)
    assert episodes.column("told").tolist() == np.stack([100 + t * length, prev_action, t], 1).tolist()


def test_a_recurrent_policy_starts_afresh_in_an_own_vector_implementation():
    def counting():
        def policy(obs, state):
            return {"logits": np.zeros((len(obs), 2)), "state_out": state + 1}

        policy.initial_state = np.int64(0)
        return policy

    episodes = whole(plan("CartPole-v1", counting, episodes=40))
    assert episodes.column("state_out").tolist() == (episodes.t + 1).tolist()


def test_a_policy_that_writes_to_its_input_does_not_change_the_record():
    def scribbling():
        def policy(obs):
            obs[:] = 0
            return {"logits": np.zeros((len(obs), 2))}

        return policy

    planned = plan("CartPole-v1", scribbling, episodes=6)
    assert_replays(play(planned), planned.origin())


def test_a_policy_that_raises_names_the_episode_and_step():
    def fragile():
        return lambda obs: {"logits": np.zeros((1, 2)) * (1 // (2 - int(obs[0, 0])))}

    planned = plan(f"{ENVS}:countdown", fragile, env_kwargs={"lengths": (5,)}, episodes=1)
    with pytest.raises(RollbeamError, match=r"-0-0-0, step 2: .*ZeroDivisionError"):
        play(planned)


def test_memory_does_not_grow_with_the_length_of_an_episode():
    def peak(length):
        planned = plan(f"{ENVS}:image", env_kwargs={"size": 64, "length": length}, episodes=1)
        player = RolloutWorker(planned, batch_bytes=1 << 19)
        tracemalloc.start()
        try:
            assert max(batch.nbytes for batch in player.play(0)) < 1.1 * (1 << 19)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(700) < 1.3 * peak(70)


def replacing(position, value):
    return lambda result: (*result[:position], value, *result[position + 1 :])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replacing(1, np.nan), "NaN for reward"),
        (replacing(1, np.array([np.nan])), "NaN for reward"),
        (replacing(1, None), "None for reward"),
        (replacing(1, "1.0"), "'1.0' for reward"),
        (replacing(1, np.ones(2)), r"shape \(2,\) for reward"),
        (replacing(2, None), "None for terminated"),
        (replacing(3, 0.5), "0.5 for truncated"),
        (replacing(0, np.zeros(1, np.float32)), r"shape \(1,\) for the observation"),
        (replacing(0, 0.0), "0.0 for the observation"),
        (replacing(0, [0, 1e300]), r"the value 1e\+300 for the observation"),
        (replacing(0, [0, [1]]), r"\[0, \[1\]\] for the observation"),
        (lambda result: result[:4], "step returned 4 values"),
        (lambda result: None, "step returned a NoneType"),
    ],
)
def test_a_bad_return_value_names_the_episode_and_step(change, message):
    planned = plan(f"{ENVS}:failing", env_kwargs={"episode": 1, "change": change}, episodes=4, num_envs=2)
    with pytest.raises(DataError, match=f"^episode {planned.key[:12]}-0-0-1, step 3: .*{message}"):
        play(planned)


def test_a_nan_reward_in_a_vector_names_its_slot():
    def factory():
        makers = [lambda: envs.countdown((9,)), lambda: envs.failing(change=replacing(1, np.nan))]
        return gym.vector.SyncVectorEnv(makers)

    with pytest.raises(DataError, match=r"-0-1-0, step 3: .*NaN for reward"):
        play(plan(factory, episodes=2))


def returning(value, space):
    return gym.wrappers.TransformObservation(envs.countdown(), lambda obs: value, space)


@pytest.mark.parametrize("value", [0.5, 300, -1, np.nan])
def test_a_value_that_an_integer_space_cannot_hold_is_refused(value):
    kwargs = {"value": np.array([1, value]), "space": gym.spaces.Box(0, 255, (2,), np.uint8)}
    with pytest.raises(DataError, match=f"-0-0-0, step 0: .*the value {value} for the observation"):
        play(plan(returning, env_kwargs=kwargs, episodes=1))


def test_float64_for_a_float32_space_is_rounded_with_one_warning():
    kwargs = {"value": np.array([0.1]), "space": gym.spaces.Box(0, 1, (1,), np.float32)}
    with pytest.warns(UserWarning, match="rounded to float32") as caught:
        episodes = whole(plan(returning, env_kwargs=kwargs, episodes=5))
    assert len(caught) == 1
    assert set(episodes.obs.ravel().tolist()) == {float(np.float32(0.1))}


def test_playing_a_registered_environment_warns_of_nothing(monkeypatch):
    def careless():  # The passive checker objects to these observations, which are outside their bounds.
        return returning(np.array([5], np.float32), gym.spaces.Box(0, 1, (1,), np.float32))

    monkeypatch.setitem(gym.registry, "Careless-v0", gym.envs.registration.EnvSpec("Careless-v0", careless))
    with warnings.catch_warnings(action="error"):
        assert set(whole(plan("Careless-v0", episodes=3)).obs.ravel()) == {5}


@pytest.mark.parametrize(
    ("env", "kwargs", "place"),
    [
        ("failing", {}, "-0-0-0, step 3: "),
        ("vector", {"of": "failing"}, r"-0-0-0, step 3 \(or another of the 3"),
    ],
)
def test_an_environment_that_raises_fails_the_item(env, kwargs, place):
    with pytest.raises(RollbeamError, match=f"{place}.*RuntimeError: the simulator lost") as caught:
        play(plan(f"{ENVS}:{env}", env_kwargs=kwargs, episodes=3))
    assert isinstance(caught.value.__cause__, RuntimeError)


@pytest.mark.parametrize("ending", ["finished", "abandoned", "failed"])
def test_every_environment_is_closed(monkeypatch, ending):
    opened = []
    monkeypatch.setattr(envs.Failing, "close", lambda env: opened.remove(env))

    def factory():
        opened.append(envs.failing(episode=0 if ending == "failed" else 9))
        return opened[-1]

    batches = RolloutWorker(plan(factory, episodes=6, num_envs=3), batch_bytes=1).play(0)
    next(batches)
    assert len(opened) == 3
    if ending == "failed":
        with pytest.raises(RollbeamError):
            list(batches)
    else:
        list(batches) if ending == "finished" else batches.close()
    assert opened == []


def test_a_policy_that_changed_after_planning_is_refused(tmp_path):
    table = tmp_path / "table.json"
    table.write_text(json.dumps({"probs": [[0.25] * 4] * 16}))
    planned = plan("FrozenLake-v1", policy=str(table), episodes=5)
    sent = pickle.dumps(planned)
    assert_replays(play(planned), planned.origin())
    table.write_text(json.dumps({"probs": [[1, 0, 0, 0]] * 16}))
    with pytest.raises(RollbeamError, match="changed since the run was planned"):
        RolloutWorker(pickle.loads(sent))
