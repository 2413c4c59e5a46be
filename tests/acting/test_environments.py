import gymnasium as gym
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.envs.registration import EnvSpec

from rollbeam.acting.environments import EnvMaker
from rollbeam.errors import UsageError
from tests.support import envs
from tests.support.rollouts import ENVS


def facts(env, **kwargs):
    return EnvMaker(env, kwargs).inspect()


def needs_a_package():
    raise gym.error.DependencyNotInstalled('Box2D is not installed, run `pip install "gymnasium[box2d]"`')


def silent_vector():
    env = CartPoleVectorEnv(2)
    env.metadata = {}
    return env


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("Cartpole-v1", {}, r"Did you mean CartPole-v1\?"),
        ("Pendulum-v0", {}, r"Did you mean Pendulum-v1\?"),
        ("zzzzzzzzzzzz", {}, "no such id is registered. If a package"),
        ("a:b:c", {}, "write it as Id"),
        ("no_such_module:Env-v0", {}, "no_such_module:Env-v0: there is no module"),
        (f"{ENVS}:absent", {}, "has no 'absent'"),
        (f"{ENVS}:Absent-v3", {}, "no such id"),
        (f"{ENVS}:__name__", {}, "it is a str"),
        ("builtins:dict", {}, "the factory returned a dict"),
        ("Pendulum-v1", {"gravity": 3}, "unexpected keyword argument 'gravity'.*keyword arguments"),
        (f"{ENVS}:graph", {}, r"observation_space\['map'\] is a Graph space"),
        (needs_a_package, {}, r"gymnasium\[box2d\].*Install what it needs"),
        (silent_vector, {}, "autoreset_mode"),
    ],
)
def test_a_bad_environment_is_one_line_with_a_remedy(env, kwargs, message):
    with pytest.raises(UsageError, match=message) as caught:
        facts(env, **kwargs)
    assert "\n" not in str(caught.value)


def test_a_failed_build_does_not_show_secrets():
    def connect(password):
        raise ConnectionError(f"login with {password} refused")

    for env in ("Pendulum-v1", connect):
        with pytest.raises(UsageError, match="could not be built") as caught:
            facts(env, password="hunter2")
        assert "hunter2" not in str(caught.value)


def test_ids_are_given_their_version():
    assert facts("CartPole").source == "CartPole-v1"
    assert facts("gymnasium.envs:CartPole").source == "gymnasium.envs:CartPole-v1"
    assert facts("gymnasium.envs:CartPole-v0").horizon == 200


@pytest.mark.parametrize(
    ("env", "kwargs", "horizon", "own_vector", "fixed_slots"),
    [
        ("CartPole-v1", {}, 500, True, None),
        ("CartPole-v1", {"max_episode_steps": 7, "sutton_barto_reward": True}, 7, True, None),
        ("CartPole-v1", {"max_episode_steps": -1}, None, False, None),
        ("Blackjack-v1", {}, None, False, None),
        (envs.nested, {}, 8, False, None),
        (f"{ENVS}:vector", {"limit": 4, "count": 5}, 4, False, 5),
        (gym.make_vec, {"id": "CartPole-v1", "num_envs": 6}, 500, False, 6),
    ],
)
def test_time_limit_and_kind(env, kwargs, horizon, own_vector, fixed_slots):
    found = facts(env, **kwargs)
    assert (found.horizon, found.own_vector, found.fixed_slots) == (horizon, own_vector, fixed_slots)


def other_spaces(num_envs, max_episode_steps):
    env = CartPoleVectorEnv(num_envs, max_episode_steps)
    env.single_action_space = gym.spaces.Discrete(3)
    return env


@pytest.mark.parametrize(
    ("changes", "qualifies"),
    [
        ({}, True),
        ({"vector_entry_point": other_spaces}, False),
        ({"vector_entry_point": lambda num_envs, **ignored: CartPoleVectorEnv(num_envs)}, False),
        ({"vector_entry_point": "no_such_module:Vector"}, False),
        ({"entry_point": lambda: gym.wrappers.ClipReward(CartPoleEnv(), 0, 0.5)}, False),
        ({"max_episode_steps": None}, False),
    ],
)
def test_a_vector_implementation_is_used_only_if_it_means_the_same(monkeypatch, changes, qualifies):
    fields = {"entry_point": CartPoleEnv, "vector_entry_point": CartPoleVectorEnv, "max_episode_steps": 9}
    monkeypatch.setitem(gym.registry, "Pole-v0", EnvSpec("Pole-v0", **{**fields, **changes}))
    assert facts("Pole-v0").own_vector == qualifies
