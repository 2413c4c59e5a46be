import gc
import itertools
import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rollbeam as rb
from rollbeam.errors import DataError, UsageError
from tests.recording.reference import Counter, Witness, as_set, counted, play, recorded, rows
from tests.support import envs


def words():
    env = gym.wrappers.TransformObservation(envs.countdown(), lambda obs: f"é{obs[0]}", gym.spaces.Text(9))
    return gym.wrappers.TransformAction(env, len, gym.spaces.Text(4))


MAKERS = {
    "nested": envs.nested,
    "image": lambda: envs.image(size=10),
    "camera": envs.camera,
    "text": words,
    "limited": lambda: envs.countdown(limit=5),
    "discrete": lambda: gym.make("FrozenLake-v1"),
}


@pytest.mark.parametrize("name", MAKERS)
def test_rows_are_what_the_environment_did(path, name):
    truth, rng = [], np.random.default_rng(0)
    with rb.RecordEpisodes(Witness(MAKERS[name](), truth), path, max_rows_per_file=40) as env:
        env.action_space.seed(0)
        env.reset(seed=0)
        for _ in range(150):
            if any(env.step(env.action_space.sample())[2:4]) or rng.random() < 0.05:
                env.reset()
            if rng.random() < 0.02:
                env.flush()
    assert recorded(path) == as_set(truth)
    assert (env.stats.rows_written, env.stats.buffered_rows) == (150, 0)
    assert env.stats.files_written == len(list(path.glob("data/*")))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", MAKERS)
def test_vector_rows_are_what_the_environments_did(path, name, mode):
    truth, rng = [], np.random.default_rng(1)

    def make():
        env = Witness(MAKERS[name](), truth)
        # Gymnasium keeps a final observation without copying it, and resets over it.
        return gym.wrappers.TransformObservation(env, lambda obs: pickle.loads(pickle.dumps(obs)), None)

    with rb.RecordVectorEpisodes(SyncVectorEnv([make] * 3, copy=False, autoreset_mode=mode), path) as env:
        env.action_space.seed(0)
        env.reset(seed=0)
        for step in range(80):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            mask = (rng.random(3) < 0.1) | ((terminated | truncated) & (mode is AutoresetMode.DISABLED))
            if step == 50:
                env.reset()
            elif mask.any():
                env.reset(options={"reset_mask": mask})
            if step % 30 == 29:
                env.flush()
    assert recorded(path) == as_set(truth)
    assert env.stats.rows_written == sum(map(len, truth))


def test_a_vector_environment_that_ignores_the_reset_mask_gets_no_row_across_its_reset(path):
    with rb.RecordVectorEpisodes(gym.make_vec("CartPole-v1", 3), path) as env:
        env.reset(seed=0)
        for _ in range(2):
            for _ in range(4):
                env.step(np.ones(3, int))
            env.reset(options={"reset_mask": np.array([True, False, False])})
    assert len(rows(path)) == 24
    for row in rows(path):  # The cart moves by its speed times the time step.
        assert row["new_obs"][0] == pytest.approx(row["obs"][0] + 0.02 * row["obs"][1], abs=1e-6)
    for steps in recorded(path):
        assert [step[0] for step in steps[1:]] == [step[3] for step in steps[:-1]]


def test_large_observations_that_change_when_another_slot_is_reset_are_kept_as_seen(path):
    calls, steps = itertools.count(), []
    env = gym.wrappers.vector.TransformObservation(
        SyncVectorEnv([lambda: envs.Image(40, length=99)] * 2), lambda obs: obs + np.uint8(next(calls))
    )
    with rb.RecordVectorEpisodes(env, path) as env:
        obs, _ = env.reset(seed=0)
        for step in range(12):
            if step == 6:
                obs, _ = env.reset(options={"reset_mask": np.array([True, False])})
            new_obs = env.step(np.zeros((2, 2), np.float32))[0]
            steps.append([obs[1].tolist(), new_obs[1].tolist()])
            obs = new_obs
    assert [[step[0], step[3]] for step in max(recorded(path), key=len)] == steps
    assert steps[5][1] != steps[6][0]


def test_an_inner_autoreset_step_is_not_a_row(path):
    truth = []
    with rb.RecordEpisodes(gym.wrappers.Autoreset(Witness(envs.countdown(), truth)), path) as env:
        env.reset(seed=0)
        for _ in range(60):
            env.step(0)
    assert recorded(path) == as_set(truth)


def test_steps_past_the_end_are_not_rows(path):
    with rb.RecordEpisodes(Counter(length=2), path) as env:
        env.reset()
        with pytest.warns(UserWarning, match="not recorded"):
            for _ in range(4):
                env.step(0)
        play(env, 1)
    assert counted(path) == [0, 1, 4]


def test_a_step_that_raises_is_not_a_row(path):
    with rb.RecordEpisodes(envs.failing(at=2), path) as env:
        env.reset()
        with pytest.raises(RuntimeError, match="licence"):
            play(env, 5, reset=False)
    assert [(row["t"], row["terminateds"]) for row in rows(path)] == [(0, False), (1, False)]


def test_a_vector_step_that_raises_leaves_its_episodes_open(path):
    inner = SyncVectorEnv([lambda: envs.countdown((5,)), lambda: envs.failing(at=2)])
    with rb.RecordVectorEpisodes(inner, path) as env, pytest.warns(UserWarning, match="not recorded"):
        env.reset()
        for step in range(11):
            if step == 2:
                with pytest.raises(RuntimeError):
                    env.step(np.zeros(2, int))
            else:
                env.step(np.zeros(2, int))
    assert (
        sorted([step[2] for step in steps] for steps in recorded(path))
        == [[1, 2]] * 2 + [[1, 2, 3, 4, 5]] * 2
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: (np.zeros(3, np.float32), *r[1:]), r"step 2: the observation is .* shape \(3,\)"),
        (lambda r: (r[0], float("nan"), *r[2:]), "step 2: .* NaN for reward"),
        (lambda r: (*r[:2], None, *r[3:]), "step 2: .* for terminated"),
    ],
)
def test_a_bad_value_names_its_step_and_loses_no_other(path, change, message):
    with rb.RecordEpisodes(envs.failing(at=2, change=change), path) as env:
        with pytest.raises(DataError, match=message):
            play(env, 5)
        play(env, 1)
    assert sorted(row["t"] for row in rows(path)) == [0, 0, 1]


def test_actions_come_in_many_forms_and_results_are_untouched(path):
    import torch

    inner = envs.image(length=9)
    with rb.RecordEpisodes(inner, path / "box") as env:
        assert env.reset()[0] is inner.frame
        with pytest.warns(UserWarning, match="the action is float64 .* rounded"):
            assert env.step(np.array([0.1, 0.5]))[0] is inner.frame
    assert rows(path / "box")[0]["actions"] == [np.float32(0.1), 0.5]
    with rb.RecordEpisodes(Counter(), path / "discrete") as env:
        env.reset()
        for action in (1, np.int32(0), np.array([1]), torch.tensor(0), True):
            env.step(action)
        for action in (0.5, 2**70, "left"):
            with pytest.raises(DataError, match="step 5: the action"):
                env.step(action)
    assert [row["actions"] for row in rows(path / "discrete")] == [1, 0, 1, 0, 1]


def test_outputs_belong_to_the_next_step(path):
    import torch

    state = np.ones(2, np.float32)
    with rb.RecordEpisodes(Counter(), path, tags={"run": "a"}) as env:
        for name in ("obs", "T", "infos", "run"):
            with pytest.raises(UsageError, match="another name"):
                env.add_outputs(**{name: 1})
        play(env, 1)
        env.add_outputs(action_logp=torch.tensor([-0.5], requires_grad=True), state_out={"h": (state, 3)})
        env.add_outputs(version=4, note="x")
        state[:] = 9
        play(env, 2, reset=False)
        with pytest.raises(DataError, match=r"'version' is float64 with the value 0\.5"):
            env.add_outputs(version=0.5)
        env.add_outputs(version=5)
        play(env, 1)
    found = sorted(rows(path), key=lambda row: row["rewards"])
    given = [[row.get(name) for name in ("action_logp", "state_out", "version", "note")] for row in found]
    assert given == [[None] * 4, [-0.5, {"h": {"0": [1, 1], "1": 3}}, 4, "x"], [None] * 4, [None] * 4]
    assert {row["run"] for row in found} == {"a"}
    with rb.RecordEpisodes(Counter(), path) as env, pytest.raises(DataError, match="version"):
        env.add_outputs(version=0.5)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_vector_outputs_and_infos_stay_with_their_rows(path, mode):
    with rb.RecordVectorEpisodes(envs.vector(mode=mode), path, infos=True) as env:
        obs, _ = env.reset(seed=0)
        with pytest.raises(DataError, match="for each of 3 environments"):
            env.add_outputs(echo=np.zeros((2, 2)))
        for step in range(30):
            env.add_outputs(step=np.full(3, step), echo=obs if step % 2 else None)
            obs = env.step(np.zeros(3, int))[0]
    assert len(rows(path)) > 50
    for row in rows(path):
        assert row["echo"] == (row["obs"] if row["step"] % 2 else None)
        info = json.loads(row["infos"])
        assert info["t"]["$scalar"] == row["t"] + 1 and "from_reset" not in info


def test_infos(path):
    with rb.RecordEpisodes(envs.countdown((2,)), path, infos=True) as env:
        play(env, 2)
    assert [json.loads(row["infos"]) for row in rows(path)] == [{"t": 1, "odd": {"half": 0.5}}, {"t": 2}]


def test_mistakes_are_refused_before_any_step(path, spool):
    with rb.RecordEpisodes(Counter(), path) as env:
        play(env, 3)
    with pytest.raises(UsageError, match="closed"):
        env.step(0)
    with pytest.raises(UsageError, match="type never changes"):
        rb.RecordEpisodes(envs.countdown(), path)
    with pytest.raises(UsageError, match="use RecordVectorEpisodes"):
        rb.RecordEpisodes(envs.vector(), path)
    with pytest.raises(UsageError, match="wrap each plain"):
        rb.RecordVectorEpisodes(Counter(), path)
    with pytest.raises(UsageError, match="max_file_seconds"):
        rb.RecordEpisodes(Counter(), path, max_file_seconds=0)
    with pytest.raises(UsageError, match="is not a dataset"):
        rb.RecordEpisodes(Counter(), path.parent)
    with pytest.raises(UsageError, match="cannot keep a spool"):
        rb.RecordEpisodes(Counter(), path, spool=next(path.glob("data/*")))
    with pytest.raises(UsageError, match="no such column"):
        play(rb.RecordEpisodes(Counter(), path, compress={"ob": "none"}), 1)
    assert counted(path) == [0, 1, 2] and not list(spool.iterdir())


def test_garbage_collection_writes_nothing(path):
    env = rb.RecordVectorEpisodes(envs.vector(), path)
    env.reset()
    env.step(np.zeros(3, int))
    writer = env._recorder.writer
    del env
    gc.collect()
    assert not rows(path)
    writer.close()
    assert len(rows(path)) == 3


def test_an_unused_recorder_writes_nothing(path, spool):
    with rb.RecordEpisodes(Counter(), path) as env:
        env.reset()
    assert not path.exists() and not list(spool.iterdir())


def test_async_vector_workers_share_a_dataset(path):
    makers = [lambda start=start: rb.RecordEpisodes(Counter(start, length=99), path) for start in (0, 20, 40)]
    env = AsyncVectorEnv(makers, context="fork")
    env.reset()
    for _ in range(20):
        env.step(np.zeros(3, int))
    env.close()
    assert counted(path) == list(range(60))
