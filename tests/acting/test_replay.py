import numpy as np
import pyarrow as pa
import pytest

from tests.support.replay import assert_replays, table_of
from tests.support.rollouts import ENVS, MODES, plan, play

CASES = [
    ("CartPole-v1", {"max_episode_steps": 20}),
    ("Pendulum-v1", {"max_episode_steps": 15, "g": 5.0}),
    ("FrozenLake-v1", {}),
    ("Blackjack-v1", {}),
    (f"{ENVS}:nested", {}),
    (f"{ENVS}:image", {}),
    *[(f"{ENVS}:vector", {"of": of, "mode": mode}) for of in ("nested", "image") for mode in MODES],
]


@pytest.mark.parametrize("amount", [{"episodes": 23}, {"steps": 150}], ids=str)
@pytest.mark.parametrize(("env", "kwargs"), CASES, ids=str)
def test_recorded_actions_reproduce_every_row(env, kwargs, amount):
    planned = plan(env, env_kwargs=kwargs, **amount)
    assert_replays(play(planned, batch_bytes=4000), planned.origin(), env_kwargs=kwargs)


@pytest.mark.parametrize("amount", [{"episodes": 23}, {"steps": 150}], ids=str)
@pytest.mark.parametrize("batch_bytes", [1, 70_000, 300_000])
@pytest.mark.parametrize("slots", [1, 3, 6])
def test_large_observations_that_are_copied_once_replay(slots, batch_bytes, amount):
    planned = plan(f"{ENVS}:camera", num_envs=slots, **amount)
    assert_replays(play(planned, batch_bytes=batch_bytes), planned.origin())


@pytest.mark.parametrize("batch_bytes", [1, 70_000, 300_000])
@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_large_observations_of_a_vector_that_reuses_its_arrays_replay(mode, batch_bytes):
    kwargs = {"of": "camera", "mode": mode}
    planned = plan(f"{ENVS}:vector", env_kwargs=kwargs, episodes=23)
    assert_replays(play(planned, batch_bytes=batch_bytes), planned.origin(), env_kwargs=kwargs)


def test_obs_and_new_obs_of_a_long_episode_share_memory_that_nobody_can_change():
    batch, *_ = play(plan(f"{ENVS}:camera", env_kwargs={"length": 30}, episodes=2, num_envs=2))
    obs, new_obs = batch.obs["pixels"], batch.new_obs["pixels"]
    assert np.shares_memory(obs, new_obs) and not obs.flags.writeable and not new_obs.flags.writeable


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"episodes": 1030, "env_kwargs": {"max_episode_steps": 12}}),
        ("CartPole-v1", {"episodes": 5, "num_envs": 1}),
        ("CartPole-v1", {"episodes": 3, "num_envs": 7}),
        ("Blackjack-v1", {"episodes": 61, "num_envs": 3}),
    ],
    ids=str,
)
def test_several_items_and_odd_slot_counts_replay(env, options):
    planned = plan(env, **options)
    assert planned.item_count > 1 or options["episodes"] < 10
    assert planned.origin()["own_vector"] == (env == "CartPole-v1")
    assert_replays(play(planned), planned.origin())


@pytest.mark.parametrize("column", ["obs", "new_obs", "rewards", "truncateds"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_replayer_notices_the_smallest_change_to_a_last_row(env, column):
    planned = plan(env, episodes=2, env_kwargs={"max_episode_steps": 5})
    table = table_of(play(planned))
    rows = table.to_pylist()
    if column == "truncateds":
        rows[-1].update(terminateds=True, truncateds=False)
    elif column == "rewards":
        rows[-1][column] = np.nextafter(rows[-1][column], 9)
    else:
        rows[-1][column][0] = np.nextafter(np.float32(rows[-1][column][0]), np.float32(9))
    with pytest.raises(AssertionError, match=r"step 4: .*but the replay gives"):
        assert_replays(pa.Table.from_pylist(rows, table.schema), planned.origin())
