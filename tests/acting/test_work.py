import functools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.acting.rollout import RolloutOptions
from rollbeam.errors import UsageError
from tests.support import envs
from tests.support.rollouts import ENVS, plan


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episodes": None}, "either `episodes` or `steps`"),
        ({"steps": 5}, "either `episodes` or `steps`"),
        ({"episodes": 0}, "`episodes` is 0. Give a whole number, 1 or more"),
        ({"episodes": 2.5}, "`episodes` is 2.5"),
        ({"episodes": True}, "`episodes` is True"),
        ({"seed": -1}, "`seed` is -1"),
        ({"num_envs": 0}, "`num_envs` is 0"),
        ({"num_envs": 10**9}, "at most 65536"),
        ({"env": envs.Countdown()}, "a function that builds one"),
        ({"env": " "}, "Give a Gymnasium id"),
        ({"env_kwargs": [1]}, "`env_kwargs` is a list"),
        ({"policy": "random"}, "PolicySpec"),
        ({"infos": "no"}, "True or False"),
    ],
)
def test_bad_options_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        RolloutOptions(
            **{"env": "X-v0", "policy": PolicySpec.parse("random", None), "episodes": 1, **changes}
        )


@settings(max_examples=60)
@given(
    st.sampled_from(["CartPole-v1", "Pendulum-v1", "Blackjack-v1", f"{ENVS}:image", f"{ENVS}:vector"]),
    st.sampled_from(["episodes", "steps"]),
    st.integers(1, 100) | st.integers(1, 10**6),
)
def test_items_add_up_to_the_amount_and_seeds_fit_an_int32(env, unit, amount):
    planned = plan(env, **{unit: amount})
    due = [planned.expected(index) for index in range(planned.item_count)]
    assert sum(due) == amount
    assert min(due) >= 1
    assert 0 <= planned.first_seed < planned.item_seed(planned.item_count) < 2**31


@pytest.mark.parametrize(
    ("env", "amount", "slots", "items"),
    [
        ("CartPole-v1", {"episodes": 1}, 1, 1),
        ("CartPole-v1", {"episodes": 100_000}, 1024, 12),
        ("CartPole-v1", {"episodes": 65_536 * 100}, 1024, 100),
        ("Pendulum-v1", {"steps": 300}, 2, 1),
        ("Pendulum-v1", {"episodes": 240}, 8, 12),
        ("Pendulum-v1", {"steps": 2_400_000}, 8, 100),
    ],
)
def test_default_sizes(env, amount, slots, items):
    planned = plan(env, **amount)
    assert (planned.slots, planned.item_count) == (slots, items)


def test_a_huge_plan_is_small_and_a_larger_one_is_refused():
    planned = plan("CartPole-v1", episodes=10**10)
    assert len(pickle.dumps(planned)) < 5000
    assert pickle.loads(pickle.dumps(planned)).origin() == planned.origin()
    with pytest.raises(UsageError, match="several runs"):
        plan("CartPole-v1", episodes=10**15)


def test_the_key_follows_what_decides_the_rows(tmp_path):
    table = tmp_path / "table.json"
    table.write_text(json.dumps({"probs": [[0.25] * 4] * 16}))
    base = {"env": "FrozenLake-v1", "policy": str(table), "episodes": 50, "num_envs": 2}
    first = plan(**base)
    assert plan(**base, infos=True).key == plan(**{**base, "env": "FrozenLake"}).key == first.key
    same_seeds = [{"policy": "random"}, {"deterministic": True}, {"env_kwargs": {"is_slippery": False}}]
    new_seeds = [{"seed": 1}, {"episodes": 51}, {"episodes": None, "steps": 50}, {"num_envs": 3}]
    others = [plan(**{**base, **change}) for change in same_seeds + new_seeds]
    assert len({first.key, *(other.key for other in others)}) == 8
    assert [other.first_seed == first.first_seed for other in others] == [True] * 3 + [False] * 4


def test_factories_that_share_a_name_have_their_own_keys():
    def closure(length):
        return lambda: envs.countdown((length,))

    factories = [closure(1), closure(2), lambda: envs.nested(), lambda: envs.image()]
    factories += [functools.partial(envs.countdown, (length,)) for length in (1, 2)]
    assert len({plan(factory, episodes=1).key for factory in factories}) == 6
    assert plan(closure(1), episodes=1).key == plan(closure(1), episodes=1).key


def test_the_key_is_the_same_in_another_process():
    call = "plan(partial(envs.countdown, api_token={'a', 'b', 'c'}), episodes=9, env_kwargs={'limit': 3}).key"
    imports = "from functools import partial; from tests.support import envs, rollouts"
    command = [sys.executable, "-c", f"{imports}; print(rollouts.{call})"]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    factory = functools.partial(envs.countdown, api_token={"c", "b", "a"})
    assert printed.strip() == plan(factory, episodes=9, env_kwargs={"limit": 3}).key


def test_the_origin_is_strict_json_without_secrets():
    def factory(**ignored):
        return envs.countdown()

    kwargs = {"api_token": "hunter2", "db": [{"Password": "hunter2"}], "max_tokens": 5, "limit": np.inf}
    origin = json.loads(json.dumps(plan(factory, steps=4, env_kwargs=kwargs).origin(), allow_nan=False))
    assert origin["env_kwargs"] == {
        "api_token": "***",
        "db": [{"Password": "***"}],
        "max_tokens": 5,
        "limit": {"$float": "inf"},
    }


def test_a_drawn_seed_gives_the_same_plan_again():
    drawn = plan("CartPole-v1", episodes=3, seed=None)
    assert plan("CartPole-v1", episodes=3, seed=drawn.origin()["seed"]).key == drawn.key


def test_num_envs_cannot_contradict_a_vector_factory():
    with pytest.raises(UsageError, match="builds 3 environments, but num_envs is 4"):
        plan(f"{ENVS}:vector", episodes=9, num_envs=4)


def test_random_cannot_be_planned_as_deterministic():
    with pytest.raises(UsageError, match="no best action"):
        plan("CartPole-v1", episodes=1, deterministic=True)


def test_a_policy_for_other_spaces_is_refused(tmp_path):
    table = tmp_path / "table.json"
    table.write_text(json.dumps({"probs": [[0.5, 0.5]] * 16}))
    with pytest.raises(UsageError, match=r"table\.json"):
        plan("FrozenLake-v1", policy=str(table), episodes=1)
