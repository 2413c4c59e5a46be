"""Policies saved by torch, Stable-Baselines3 and RLlib give what their own library gives."""

import functools
import re

import numpy as np
import pytest

from tests.support.peers import open_peer

pytestmark = pytest.mark.peers

SB3 = (
    "ppo ppo_box ppo_multi_binary ppo_image ppo_dict ppo_sde ppo_sde_squashed ppo_normalized "
    "ppo_dict_normalized a2c_multi_discrete dqn sac sac_sde td3 ddpg"
)
RLLIB = (
    "ppo ppo_normalized ppo_clipped ppo_lstm ppo_connectors appo_multi_discrete impala bc dqn sac "
    "module_inside module_alone"
)
CASES = [("sb3", name) for name in SB3.split()] + [("rllib", name) for name in RLLIB.split()]


@pytest.fixture(scope="module")
def answer(peer_command, tmp_path_factory):
    """Each library's script runs once, even if it fails."""

    @functools.cache
    def outcome(library):
        try:
            with open_peer(peer_command) as run:
                return run(f"{library}_policies.py", tmp_path_factory.mktemp(library))
        except pytest.fail.Exception as error:
            return error

    def answer(library):
        if isinstance(outcome(library), BaseException):
            raise outcome(library)
        return outcome(library)

    return answer


def assert_same(ours, theirs, name):
    assert np.ptp(theirs) > 0.05, f"{name} hardly varies, so a wrong policy could match it"
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("library", "case"), CASES)
def test_recorded_and_scored_values_are_the_librarys_own(answer, library, case):
    pairs = answer(library)["cases"][case]
    assert ({"actions"} if case in ("td3", "ddpg") else {"action_logp", "scored"}) <= set(pairs)
    for name, (ours, theirs) in pairs.items():
        assert_same(ours, theirs, name)


@pytest.mark.parametrize("library", ["torch", "sb3", "rllib"])
def test_the_commands_record_and_evaluate_with_the_librarys_probabilities(answer, library):
    ran = answer(library)["commands"]
    assert_same(*ran["action_logp"], "action_logp")
    (policy,) = ran["report"]["policies"]
    assert policy["estimates"]["is"]["value"] == pytest.approx(ran["is"], rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("library", "case", "message"),
    [
        ("sb3", "observations", "trained on the observations"),
        ("sb3", "bounds", "trained on the actions"),
        ("sb3", "statistics", "statistics are for observations of shape"),
        ("rllib", "connector", "cannot apply its PrevActionsPrevRewards connector"),
        ("rllib", "old", "old API stack.*onnx"),
        ("rllib", "alone", "bounds=rescale for normalize_actions=True"),
        ("rllib", "actions", "trained on the actions"),
    ],
)
def test_what_would_act_otherwise_is_refused(answer, library, case, message):
    assert re.search(message, answer(library)["refusals"][case])


def test_an_rllib_checkpoint_starts_no_ray_and_opens_no_socket(answer):
    assert answer("rllib")["quiet"] == {"ray_started": False, "socket_calls": []}


def test_a_module_from_the_users_script_acts_in_a_worker_process(answer):
    assert_same(*answer("torch")["instance"], "action_logp")


def test_a_model_given_as_an_object_acts_with_its_own_statistics(answer):
    assert_same(*answer("sb3")["objects"], "action_logp")
