"""Usage: rllib_callback.py FOLDER SCENARIO... Real RLlib runs, each recorded in FOLDER/SCENARIO/data.

The environments keep their own log in FOLDER/SCENARIO/log, which owes nothing to RLlib or Rollbeam.
"""

import json
import os
import shutil
import signal
import sys
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

import rollbeam as rb


def plain(value):
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    return [plain(member) for member in value] if isinstance(value, tuple) else np.asarray(value).tolist()


class Nested(gym.Env):
    observation_space = gym.spaces.Dict(at=gym.spaces.Box(-9, 9, (2,)), room=gym.spaces.Discrete(3))
    action_space = gym.spaces.Dict(
        move=gym.spaces.Box(2, 5, (2,)),
        use=gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.Box(-3, 0, (1,))]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def observe(self):
        return {"at": self.np_random.uniform(-9, 9, 2).astype("f"), "room": int(self.np_random.integers(3))}

    def step(self, action):
        return self.observe(), float(action["move"][0]), self.np_random.random() < 0.1, False, {}


class Logged(gym.Wrapper):
    def __init__(self, config):
        name = config["name"]
        env = Nested() if name == "nested" else gym.make(name)
        super().__init__(gym.wrappers.TimeLimit(env, 17))
        self.file = Path(config["log"]) / f"{uuid.uuid4().hex}.jsonl"
        self.marks = {"role": config.get("role", "training"), "pid": os.getpid()}
        self.steps_to_failure = config.get("fail_after", -1)

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.episode, self.t, self.obs = uuid.uuid4().hex, 0, plain(obs)
        return obs, info

    def step(self, action):
        if self.steps_to_failure == 0:
            raise RuntimeError("the simulator crashed")
        self.steps_to_failure -= 1
        obs, reward, terminated, truncated, _ = self.env.step(action)
        row = {"episode": self.episode, "t": self.t, "obs": self.obs, "actions": plain(action)}
        row |= {"rewards": float(reward), "new_obs": plain(obs), **self.marks}
        row |= {"terminateds": bool(terminated), "truncateds": bool(truncated)}
        with self.file.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self.t, self.obs = self.t + 1, plain(obs)
        return obs, reward, terminated, truncated, {"episode": self.episode}


class CountSteps(RLlibCallback):
    def on_sample_end(self, *, samples, metrics_logger, **_):
        metrics_logger.log_value("counted", sum(map(len, samples)), reduce="sum")


def configure(folder, name="CartPole-v1", *, kind=PPOConfig, env_config=(), recorder=(), **runners):
    (folder / "log").mkdir(parents=True, exist_ok=True)
    config = (
        kind()
        .environment(Logged, env_config={"name": name, "log": str(folder / "log"), **dict(env_config)})
        .env_runners(**{"num_env_runners": 0, "num_envs_per_env_runner": 3, **runners})
        .training(train_batch_size_per_learner=120, minibatch_size=60, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .reporting(min_time_s_per_iteration=0)
        .debugging(seed=1)
    )
    return config.callbacks([CountSteps, rb.rllib_recorder(folder / "data", infos=True, **dict(recorder))])


def train(config, iterations=2):
    algorithm = config.build_algo()
    results = [algorithm.train() for _ in range(iterations)]
    algorithm.stop()
    algorithm.stop()
    return {"counted": sum(result.get("env_runners", {}).get("counted", 0) for result in results)}


def raised(function):
    try:
        function()
    except rb.RollbeamError as error:
        return f"{type(error).__name__}: {error}"
    return None


def cut(folder):
    return train(configure(folder, rollout_fragment_length=5, episode_lookback_horizon=3))


def cut_lists(folder):
    return train(configure(folder, rollout_fragment_length=1, episodes_to_numpy=False))


def complete(folder):
    return train(configure(folder, batch_mode="complete_episodes"))


def filtered(folder):
    return train(configure(folder, env_to_module_connector=lambda *_: MeanStdFilter()))


def recurrent(folder):
    model = {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 5}
    return train(configure(folder, rollout_fragment_length=10).rl_module(model_config=model))


def rescaled(folder):
    return train(configure(folder, "Pendulum-v1"))


def clipped(folder):
    return train(configure(folder, "Pendulum-v1").environment(normalize_actions=False, clip_actions=True))


def nested(folder):
    return train(configure(folder, "nested", env_to_module_connector=lambda *_: FlattenObservations()))


def nested_lists(folder):
    flatten = {"env_to_module_connector": lambda *_: FlattenObservations()}
    return train(configure(folder, "nested", episodes_to_numpy=False, **flatten))


def crashing_env(folder):
    # RLlib starts a sample's count again after a crash, so a sample must fit between two.
    runners = {"num_envs_per_env_runner": 1, "rollout_fragment_length": 20}
    config = configure(folder, env_config={"fail_after": 50}, **runners)
    return train(config.fault_tolerance(restart_failed_sub_environments=True))


def with_evaluation(folder, **options):
    config = configure(folder, "Pendulum-v1", **options)
    config.callbacks(
        [*config.callbacks_class, rb.rllib_recorder(folder / "eval", evaluation=True, infos=True)]
    )
    return config.evaluation(evaluation_duration=4)


def evaluation_runner(folder):
    overrides = {"env_config": {"role": "evaluation"}, "explore": False}
    config = with_evaluation(folder)
    return train(config.evaluation(evaluation_interval=1, evaluation_config=overrides))


def local_evaluation(folder):
    algorithm = with_evaluation(folder).build_algo()
    envs = [env.get_wrapper_attr("marks") for env in algorithm.env_runner.env.unwrapped.envs]
    for role, run in [("training", algorithm.train), ("evaluation", algorithm.evaluate)] * 2:
        for marks in envs:
            marks["role"] = role
        run()
    algorithm.stop()


def restored(folder):
    algorithm = configure(folder).build_algo()
    algorithm.train()
    checkpoint = algorithm.save_to_path(folder / "checkpoint")
    algorithm.stop()
    algorithm = Algorithm.from_checkpoint(checkpoint)
    algorithm.train()
    algorithm.stop()


def tuned(folder):
    config = configure(folder)
    run = tune.RunConfig(stop={"training_iteration": 2}, storage_path=str(folder / "tune"), verbose=0)
    return {"errors": tune.Tuner(PPO, param_space=config, run_config=run).fit().num_errors}


def remote(folder):
    return train(configure(folder, num_env_runners=2, rollout_fragment_length=5))


def asynchronous(folder):
    config = configure(folder, kind=APPOConfig, num_env_runners=1, rollout_fragment_length=10)
    return train(config.learners(num_learners=0))


def restarted(folder):
    config = configure(folder, num_env_runners=1, recorder={"max_rows_per_file": 50})
    algorithm = config.fault_tolerance(delay_between_env_runner_restarts_s=0).build_algo()
    while not list(folder.glob("data/data/*.parquet")):
        algorithm.train()
    [pid] = algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)
    os.kill(pid, signal.SIGKILL)
    logs = set((folder / "log").iterdir())
    while set((folder / "log").iterdir()) == logs:  # RLlib trains on nothing until the successor is up.
        algorithm.train()
    algorithm.stop()
    return {"killed": pid}


def break_store(folder):
    shutil.rmtree(folder / "data", ignore_errors=True)
    (folder / "data").write_text("a file where the dataset was")


def failing_store(folder):
    algorithm = configure(folder, num_env_runners=1, recorder={"max_rows_per_file": 20}).build_algo()
    break_store(folder)
    answer = {"train": raised(lambda: [algorithm.train() for _ in range(100)])}
    return answer | {"stop": raised(algorithm.stop)}


def failing_tail(folder):
    algorithm = configure(folder, num_env_runners=1).build_algo()
    algorithm.train()
    break_store(folder)
    return {"stop": raised(algorithm.stop)}


def refusals(folder):
    old = configure(folder).callbacks(rb.rllib_recorder(folder / "data"))
    old.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    multi = configure(folder, num_envs_per_env_runner=1)
    multi.environment(MultiAgentCartPole, env_config={"num_agents": 2})
    multi.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
    answer = {"old": raised(old.build_algo), "multi": raised(multi.build_algo)}
    break_store(folder)
    return answer | {"destination": raised(configure(folder, num_env_runners=1).build_algo)}


def unstopped(folder):
    """Must come last: the script ends with this algorithm running."""
    global running
    running = configure(folder, num_env_runners=1).build_algo()
    running.train()


if __name__ == "__main__":
    ray.init(
        address="local",
        num_cpus=4,
        object_store_memory=200 << 20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    answers = {name: globals()[name](Path(sys.argv[1]) / name) for name in sys.argv[2:]}
    print(json.dumps(answers, default=float), flush=True)
