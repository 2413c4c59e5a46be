"""The commands as Python functions."""

import contextlib
import datetime
import inspect
import os
import pty
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import rollbeam as rb
from rollbeam.cli.options import as_flag
from rollbeam.errors import DataError, UsageError
from tests.e2e.docs.command_line import COMMANDS, options
from tests.support.cli import environment, stored_rows
from tests.support.datasets import episodes

LOG = "episode,step,obs,action,reward,done\n1,0,0.5,0,1,0\n1,1,0.25,1,2,1\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_of_a_command_is_a_keyword_of_its_function(name):
    parameters = inspect.signature(getattr(rb, name)).parameters
    flags = {as_flag(key, False if key == "videos" else None) for key in parameters}
    flags |= {"--policy"} if "policies" in parameters else set()
    assert set(options(name)) - {"--json", "--help"} <= flags


def test_the_functions_return_what_the_commands_print(cli, tmp_path):
    def both(name, *arguments, flags=(), **keywords):
        printed = cli(name, *(str(each).replace("WHO", "cli") for each in arguments), *flags, "--json").json
        returned = getattr(rb, name)(*(str(each).replace("WHO", "py") for each in arguments), **keywords)
        same = printed.keys() - {"destination", "created"}
        assert returned.keys() == printed.keys() and all(returned[key] == printed[key] for key in same)

    both(
        "record", "FrozenLake-v1", tmp_path / "WHO", flags=["--episodes=50", "--seed=1"], episodes=50, seed=1
    )
    both("convert", tmp_path / "py", tmp_path / "WHO2", flags=["--where=length > 5"], where="length > 5")
    both("evaluate", tmp_path / "py", flags=["--policy=random", "--gamma=0.9"], policies="random", gamma=0.9)
    both("inspect", tmp_path / "py", flags=["--by=length"], by="length")
    both("verify", tmp_path / "py")
    both("clean", tmp_path / "py", flags=["--older-than=1h"], older_than=datetime.timedelta(hours=1))
    assert stored_rows(tmp_path / "py2") == stored_rows(tmp_path / "cli2")


def test_errors_and_warnings_name_keywords(tmp_path, caplog):
    (log := tmp_path / "log.csv").write_text(LOG)
    (warning,) = (each for each in rb.convert(log, tmp_path / "a")["warnings"] if "why" in each)
    assert warning.endswith("Say it with `done_means` or `time_limit`.") and warning in caplog.text
    for call, told in (
        (lambda: rb.record("CartPole-v1", tmp_path / "b"), "Give either `episodes` or `steps`"),
        (lambda: rb.evaluate(log, "random", gamma=2), "`gamma` is 2"),
        (lambda: rb.convert(log, tmp_path / "b", format="excel"), "`format`: there is no format"),
        (lambda: rb.convert(log, tmp_path / "b", mapping={"obs": "x"}, workers=2), 'mapping={"obs": "x"}'),
        (lambda: rb.convert(log, tmp_path / "b", to="minari"), "`done_means` or `time_limit`"),
        (
            lambda: rb.train("CartPole-v1", steps=9, checkpoints=tmp_path, settings={"lr": "x"}),
            'settings={"lr"',
        ),
    ):
        with pytest.raises(rb.RollbeamError, match=re.escape(told)) as caught:
            call()
        assert "--" not in str(caught.value)


def test_workers_word_their_errors_for_the_command_line_too(cli, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"episode,step,obs,action,reward\n{name},x,0,0,0\n")
    for how in (["--workers", 2], ["--", "--runner=BundleBasedDirectRunner"]):
        assert "add --map t=none." in cli("convert", tmp_path, tmp_path / "out", *how).err


class Remade(CartPoleEnv, gym.utils.EzPickle):
    """Pickles as its constructor's arguments, as the MuJoCo environments do."""

    def __init__(self):
        CartPoleEnv.__init__(self)
        gym.utils.EzPickle.__init__(self)


@pytest.mark.parametrize("make", [lambda: gym.make("CartPole-v1"), Remade])
def test_an_environment_and_a_policy_as_objects(tmp_path, make):
    env = make()
    env.unwrapped.force_mag = 3.0
    job = {"policy": lambda obs: {"actions": (obs[:, 0] > 0).astype(int)}, "episodes": 3, "seed": 0}
    rb.record(env, tmp_path, **job)
    assert env.unwrapped.state is None
    replay = CartPoleEnv()
    replay.force_mag = 3.0
    for row in stored_rows(tmp_path).to_pylist():
        replay.state, replay.steps_beyond_terminated = np.array(row["obs"]), None
        assert row["actions"] == (row["obs"][0] > 0)
        np.testing.assert_allclose(replay.step(row["actions"])[0], row["new_obs"], atol=1e-5)
    env.reset()
    env.step(env.action_space.sample())
    assert rb.record(env, tmp_path, **job)["steps"] == 0
    env.unwrapped.force_mag = 4.0
    assert rb.record(env, tmp_path, **job)["episodes"] == 3


def test_an_environment_that_cannot_be_copied_is_refused(tmp_path):
    env = gym.make("CartPole-v1")
    env.unwrapped.log = (line for line in ())
    with pytest.raises(UsageError, match=r"CartPole-v1: it cannot be copied.*Give its id"):
        rb.record(env, tmp_path, episodes=1)


SCRIPT = """
import gymnasium as gym, rollbeam as rb
from gymnasium.envs.classic_control import CartPoleEnv

print("the script ran")

class Short(CartPoleEnv):
    pass

gym.register("Short-v0", Short, max_episode_steps=3)
chances = [1.0, 0.0]
def left(obs):
    return {"probs": [chances] * len(obs)}

print(rb.record("Short-v0", "a", policy=left, episodes=2000, seed=0, workers=2)["steps"])
print(rb.evaluate(["a"], {"left": left}, workers=2)["policies"][0]["estimates"]["is"]["value"])
print(rb.record("Short-v0", "a", policy=left, episodes=2000, seed=0)["steps"])
chances = [0.0, 1.0]  # The same function is now another policy.
print(rb.record("Short-v0", "a", policy=left, episodes=2000, seed=0)["steps"])
print(rb.train("Short-v0", steps=64, checkpoints="k", settings={"batch_steps": 64}, seed=0)["return_mean"])
"""


def test_a_script_needs_no_guard_for_its_own_environment_and_policy_to_reach_workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["the script ran", "6000", "3.0", "0", "6000", "3.0"], done.stderr


def test_a_terminal_shows_progress(tmp_path):
    ours, theirs = pty.openpty()
    code = "import rollbeam as rb; rb.record('CartPole-v1', 'a', episodes=50, seed=0)"
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment(TERM="xterm"), stderr=theirs, check=True
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # That is how it ends.
        while more := terminal.read(1 << 16):
            shown += more
    assert b"50 of 50 episodes" in shown


def test_write_takes_any_iterable_and_appends(tmp_path):
    batch = episodes([3, 4], "a")
    pieces = iter([batch.slice_rows(5, 7), batch.slice_rows(0, 5)])
    assert rb.write(pieces, tmp_path / "rows", tags={"run": "x"})["episodes"] == 2
    assert rb.write(episodes([2], "b"), tmp_path / "rows")["steps"] == 2
    rows = stored_rows(tmp_path / "rows")
    assert rows["t"].to_pylist() == [0, 1, 2, 0, 1, 2, 3, 0, 1] and rows["run"].null_count == 2
    rb.write(rb.open_dataset(tmp_path / "rows").episodes(), tmp_path / "copy.jsonl", to="jsonl")
    assert len((tmp_path / "copy.jsonl").read_text().splitlines()) == 9


@pytest.mark.parametrize("to", ["transitions", "jsonl"])
def test_a_write_that_fails_leaves_no_file(tmp_path, to):
    def failing():
        yield episodes([300])
        raise DataError("the source broke")

    for given, error in ((failing(), DataError), ([episodes([3]), {"obs": 1}], UsageError)):
        with pytest.raises(error):
            rb.write(given, tmp_path / "out", to=to, max_rows_per_file=10)
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "call",
    [
        lambda path: rb.write(episodes([2]), path, compress="zstd"),
        lambda path: rb.write(episodes([2]), path, compress={"obs": 3}),
        lambda path: rb.write(episodes([2]), path, tags=["a=b"]),
        lambda path: rb.write(None, path),
        lambda path: rb.convert(None, path),
        lambda path: rb.convert("logs", path, mapping="obs=x"),
        lambda path: rb.convert("logs", path, mapping={"obs": 3}),
        lambda path: rb.convert("logs", path, format_options="scale=2"),
        lambda path: rb.inspect([path]),
        lambda path: rb.inspect(path, report=True),
        lambda path: rb.train("CartPole-v1", steps=64, checkpoints=path, settings="lr=1"),
        lambda path: rb.train("CartPole-v1", steps=64, checkpoints=path, stop_return="a"),
    ],
)
def test_a_value_of_the_wrong_type_is_bad_usage(tmp_path, call):
    with pytest.raises(UsageError):
        call(tmp_path / "out")


def test_train_takes_numpys_numbers(tmp_path):
    numbers = {"steps": np.int64(64), "seed": np.int64(3), "num_envs": np.int32(2)}
    assert rb.train("CartPole-v1", checkpoints=tmp_path, settings={"batch_steps": 64}, **numbers)["seed"] == 3


def test_objects_of_one_name_are_told_apart_and_take_options(tmp_path):
    rb.record("CartPole-v1", tmp_path, episodes=20, seed=0)
    policies = [(lambda obs, p=p: np.tile([p, 1 - p], (len(obs), 1)), "output=probs") for p in (0.5, 0.4)]
    both, (alone,) = (rb.evaluate(tmp_path, given)["policies"] for given in (policies, policies[0]))
    assert [each["name"] for each in both] == [f"{alone['name']} {number}" for number in (1, 2)]
    assert alone["estimates"]["is"]["value"] == pytest.approx(len(stored_rows(tmp_path)) / 20)
    with pytest.raises(rb.RollbeamError, match=r"such as \(policy, ") as caught:
        rb.record("CartPole-v1", tmp_path, episodes=1, policy=policies[0][0])
    assert caught.value.code == "policy_failed"
