import gymnasium as gym
import numpy as np
import pytest

import rollbeam as rb

ONE = {"obs": [0, 1, 2], "actions": [5, 6], "rewards": [0.5, 1], "terminated": True}
EXPECTED = {
    "eps_id": ["a", "a", "7"],
    "t": [0, 1, 0],
    "obs": [0, 1, 10],
    "actions": [5, 6, 7],
    "rewards": [1.0, 2.0, 3.0],
    "new_obs": [1, 2, 11],
    "terminateds": [False, True, False],
    "truncateds": [False, False, True],
}


@pytest.mark.parametrize(
    "form",
    [
        {
            "obs": [0, 1, 2, 10, 11],
            "lengths": [2, 1],
            "terminated": [True, False],
            "truncated": [False, True],
        },
        {"obs": [0, 1, 2, 10, 11], "terminated": [0, 1, 0], "truncated": [0, 0, 1]},
        {"obs": [0, 1, 10], "new_obs": [1, 2, 11], "terminated": [0, 1, 0], "truncated": [0, 0, 1]},
    ],
)
def test_each_form_gives_the_same_rows(form):
    batch = rb.Episodes.from_arrays(actions=[5, 6, 7], rewards=[1, 2, 3], ids=["a", 7], **form)
    assert rb.to_transitions(batch).to_pydict() == EXPECTED


def test_nests_outputs_and_spaces_are_kept_and_copied():
    positions = np.arange(6.0).reshape(3, 2)
    space = gym.spaces.Dict(at=gym.spaces.Box(0, 9, (2,)), word=gym.spaces.Text(3))
    changes = {"obs": {"at": positions, "word": ["a", "b", "c"]}, "terminated": None, "rewards": None}
    batch = rb.Episodes.from_arrays(
        **ONE | changes, outputs={"action_logp": [-1, -2]}, observation_space=space
    )
    positions[:] = 0
    assert batch.new_obs["at"].dtype == np.float32
    last = rb.to_transitions(batch).to_pylist()[-1]
    assert last["new_obs"] == {"at": [4, 5], "word": "c"} and last["action_logp"] == -2
    assert last["rewards"] is last["terminateds"] is None


def test_ids_are_unique_by_default():
    assert rb.Episodes.from_arrays(**ONE).ids != rb.Episodes.from_arrays(**ONE).ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": [0]}, "need 3 observations"),
        ({"new_obs": [1, 2]}, "found 3"),
        ({"new_obs": [[1], [2]], "obs": [0, 1]}, "new_obs: expected 2 values"),
        ({"obs": {"a": [0, 1, 2], "b": [0, 1]}}, "2 and 3 rows"),
        ({"obs": [[0], [1, 2], [3]]}, "same shape"),
        ({"obs": [{"a": 1}] * 3}, "obs"),
        ({"rewards": [1]}, "2 values of rewards"),
        ({"rewards": [[1], [2]]}, "rewards: expected"),
        ({"actions": []}, "0 rows"),
        ({"outputs": {"t": [1, 2]}}, "standard column"),
        ({"outputs": {"vf_preds": [1]}}, "vf_preds"),
        ({"lengths": [3]}, "add up to the 2"),
        ({"lengths": [2], "terminated": [True, False]}, "inside an episode"),
        ({"terminated": [False, False, True]}, "one per step"),
        ({"terminated": "yes"}, "True and False"),
        ({"ids": ["a", "b"]}, "1 different ids"),
        ({"action_space": gym.spaces.Box(0, 1, (3,))}, "declared space"),
    ],
)
def test_what_does_not_add_up_is_refused(changes, message):
    with pytest.raises(rb.RollbeamError, match=message):
        rb.Episodes.from_arrays(**ONE | changes)
