"""The RLlib recorder without Ray, driven by a stand-in that calls the hooks in RLlib's order.

tests/e2e/peers/test_rllib_callback.py checks it against RLlib itself.
"""

import pickle
import subprocess
import sys
import uuid
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.errors import DataError, UsageError
from rollbeam.recording.rllib import RecorderHooks, RunnerSettings


class Counter(gym.Env):
    """Observes [episode number, t], and logs each step."""

    observation_space = gym.spaces.Box(0, np.inf, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, log, numbers):
        self.log, self.numbers = log, numbers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.t = next(self.numbers), 0
        return np.array([self.number, 0], "f"), {}

    def step(self, action):
        terminated, truncated = self.np_random.random() < 0.2, self.t == 5
        obs, new_obs = [self.number, self.t], [self.number, self.t + 1]
        self.log.append((obs, self.t, action.tolist(), new_obs, terminated, truncated))
        self.t += 1
        action[:] = np.nan
        return np.array(new_obs, "f"), 1.0, terminated, truncated, {}


class Episode:
    is_numpy = False

    def __init__(self, id_=None, t_started=0):
        self.id_, self.t_started = id_ or uuid.uuid4().hex, t_started
        self.actions, self.extra_model_outputs = [], {}

    def __len__(self):
        return len(self.actions)

    def get_actions(self):
        return self.actions

    def get_extra_model_outputs(self, name):
        return self.extra_model_outputs[name]


class Runner:
    def __init__(self, path, slots=2, seed=0, worker_index=0, mode="NextStep", **config):
        self.log, self.worker_index, self.random = [], worker_index, np.random.default_rng(seed)
        defaults = {"enable_env_runner_and_connector_v2": True, "is_multi_agent": False, "env": "Counter"}
        defaults |= {"in_evaluation": False, "normalize_actions": True, "clip_actions": False}
        self.config = SimpleNamespace(**defaults | config)
        numbers = iter(range(10**6))
        envs = [lambda: Counter(self.log, numbers)] * slots
        self.env = gym.vector.SyncVectorEnv(envs, copy=False, autoreset_mode=mode)
        self.hooks = RecorderHooks()
        self.hooks.settings = RunnerSettings(str(path), False, False, {"spool": path.parent / "spool"})
        self.hooks.on_environment_created(env_runner=self)
        self.env.reset(seed=seed)
        self.episodes = [self.start(slot) for slot in range(slots)]

    def start(self, slot):
        self.hooks.on_episode_start(episode=(episode := Episode()), env_index=slot)
        return episode

    def sample(self, steps, outputs=lambda sample: {"action_logp": sample[0]}):
        for _ in range(steps):
            samples = self.random.normal(size=(len(self.episodes), 1)).astype("f")
            obs, _, terminated, truncated, _ = self.env.step(np.clip(2 * samples, -2, 2))
            obs[:] = -1  # As a connector might.
            for slot, episode in enumerate(self.episodes):
                if episode is None:
                    self.episodes[slot] = self.start(slot)
                    continue
                episode.actions.append(samples[slot])
                for name, value in outputs(samples[slot]).items():
                    episode.extra_model_outputs.setdefault(name, []).append(value)
                self.hooks.on_episode_step(episode=episode, env_index=slot)
                if terminated[slot] or truncated[slot]:
                    self.episodes[slot] = None
        self.hooks.on_sample_end()
        self.episodes = [
            None if old is None else Episode(old.id_, old.t_started + len(old)) for old in self.episodes
        ]


def rows(path, names=("obs", "t", "actions", "new_obs", "terminateds", "truncateds")):
    return sorted(tuple(row[name] for name in names) for row in pq.read_table(path / "data").to_pylist())


@pytest.mark.parametrize("seed", range(8))
def test_every_step_is_recorded_once_however_samples_are_cut(tmp_path, seed):
    runner = Runner(tmp_path / "run", slots=1 + seed % 3, seed=seed)
    for steps in np.random.default_rng(seed).integers(0, 9, 12):
        runner.sample(steps)
    runner.env.close()
    runner.env.close()
    assert rows(tmp_path / "run") == sorted(runner.log)
    for (action,), (raw,), logp in rows(tmp_path / "run", ("actions", "raw_actions", "action_logp")):
        assert (action, logp) == (np.clip(2 * raw, -2, 2), raw)


def test_an_episode_shared_with_evaluation_is_not_taken_up_again(tmp_path):
    runner = Runner(tmp_path / "run", slots=3)
    runner.sample(2)
    before = list(runner.log)
    runner.hooks._recorder.evaluating = True
    runner.sample(1)
    shared, count = {obs[0] for obs, *_ in runner.log[len(before) :]}, len(runner.log)
    runner.hooks._recorder.evaluating = False
    runner.sample(20)
    runner.env.close()
    after = [row for row in runner.log[count:] if row[0][0] not in shared]
    assert 0 < len(after) < len(runner.log) - count
    assert rows(tmp_path / "run") == sorted(before + after)


def test_evaluation_runners_record_nothing(tmp_path):
    runner = Runner(tmp_path / "run", in_evaluation=True)
    runner.sample(9)
    runner.env.close()
    assert runner.log and not (tmp_path / "run").exists()


def test_an_output_with_a_standard_name_is_kept_under_another(tmp_path):
    runner = Runner(tmp_path / "run")
    runner.sample(3, lambda _: {"t": 70})
    runner.env.close()
    assert rows(tmp_path / "run") == sorted(runner.log)
    assert set(rows(tmp_path / "run", ["model_t"])) == {(70,)}


def test_an_output_given_on_some_steps_is_refused(tmp_path):
    runner = Runner(tmp_path / "run")
    with pytest.raises(DataError, match=r"the model gave 'bonus' on \d of \d steps"):
        runner.sample(30, lambda sample: {"bonus": 1.0} if sample[0] > 0 else {})
    runner.env.close()


def test_a_remote_runner_keeps_its_failure_for_the_driver(tmp_path):
    runner = Runner(tmp_path / "run", worker_index=2)
    runner.sample(3, lambda _: {"plan": 1j})
    runner.env.close()
    group = SimpleNamespace(foreach_env_runner=lambda ask, **_: [pickle.loads(pickle.dumps(ask(runner)))])
    algorithm = SimpleNamespace(env_runner_group=group, eval_env_runner_group=None)
    with pytest.raises(DataError, match=r"RLlib env runner 2: .*complex128"):
        RecorderHooks().on_train_result(algorithm=algorithm)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_multi_agent": True}, "single-agent"),
        ({"enable_env_runner_and_connector_v2": False}, "new API stack"),
        ({"mode": "SameStep"}, "autoreset mode is SAME_STEP"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        Runner(tmp_path / "run", **options)


def test_bad_options_and_a_missing_rllib_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.rllib.callbacks.callbacks", None)
    with pytest.raises(UsageError, match="layout 'tiny' is unknown"):
        rb.rllib_recorder("run", layout="tiny")
    with pytest.raises(UsageError, match=r"pip install 'ray\[rllib\]'"):
        rb.rllib_recorder("run")


def test_paths_are_fixed_when_the_recorder_is_made(monkeypatch, tmp_path):
    module = SimpleNamespace(RLlibCallback=type("RLlibCallback", (), {}))
    monkeypatch.setitem(sys.modules, "ray.rllib.callbacks.callbacks", module)
    monkeypatch.chdir(tmp_path)
    assert rb.rllib_recorder("run").settings.path == str(tmp_path / "run")
    settings = rb.rllib_recorder("s3://bucket/run", storage_options={"secret": "hunter2"}).settings
    assert settings.path == "s3://bucket/run"
    assert "hunter2" not in repr(settings)


def test_the_name_loads_no_heavy_library():
    code = "import sys, rollbeam; rollbeam.rllib_recorder; print({'ray', 'apache_beam'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
