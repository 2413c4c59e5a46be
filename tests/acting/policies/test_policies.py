import functools
import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces

from rollbeam.acting.env_loop import PolicyFailure
from rollbeam.acting.identity import load_attribute
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import UsageError
from tests.support.policies import VECTOR, act, actor_of, constant, load, scaled

TWO, THREE = spaces.Discrete(2), spaces.Discrete(3)
MASKED = spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(3))


def table(path, probs):
    path.write_text(json.dumps({"note": "ignored", "probs": probs}), encoding="utf-8-sig")
    return path


def fingerprint(spec):
    return PolicySpec.parse(spec).fingerprint()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("greedy", "not a policy"),
        (3, "not a policy"),
        ("q.onnx,epsilo=1", "no option 'epsilo'.*output, inputs, epsilon"),
        ("q.onnx,epsilon=2", "from 0 to 1"),
        ("q.onnx,output=values", "logits, probs"),
        ("q.onnx,epsilon=0,epsilon=1", "twice"),
        ("nowhere.json", "no such file"),
        ("no_such_module:f", "no module 'no_such_module'"),
        ("json.py:loads", "Leave out '.py'"),
        ("json:nothing", "has no 'nothing'"),
        ("math:pi", "not a factory"),
        (lambda env: env, r"takes \(env\)"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: None, "cannot be called"),
        (lambda: lambda obs, state: obs, "initial_state"),
    ],
)
def test_a_bad_spec_gets_one_line(spec, message):
    with pytest.raises(UsageError, match=message) as error:
        load(spec, TWO)
    assert "\n" not in str(error.value)


def test_a_module_with_a_missing_dependency_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "needs_more.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"importing needs_more failed.*absent_dependency"):
        load_attribute("needs_more:make")


def test_a_table_respects_starts_and_survives_a_change_of_folder(tmp_path, monkeypatch):
    table(tmp_path / "a,b.json", [[1, 0], [0, 1], [1, 0]])
    monkeypatch.chdir(tmp_path)
    spec = pickle.loads(pickle.dumps(PolicySpec.parse("a,b.json,epsilon=0")))
    monkeypatch.chdir("/")
    policy = load(spec, spaces.Discrete(2, start=5), spaces.Discrete(3, start=-1))
    assert act(policy, np.array([-1, 0, 1])).actions.tolist() == [5, 6, 5]
    with pytest.raises(PolicyFailure, match="table's 3 states"):
        act(policy, np.array([-2]))


def test_a_table_has_a_level_for_each_member_of_the_observation(tmp_path):
    path = table(tmp_path / "t.json", [[[1, 0], [0, 1]], [[1, 0], [1, 0]]])
    policy = load(path, TWO, spaces.Tuple([TWO, TWO]))
    assert act(policy, (np.array([0, 1]), np.array([1, 0]))).actions.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("probs", "message"),
    [
        ([[1, 0]], "1 states"),
        ([[1, 0, 0]] * 2, "needs 2 numbers"),
        ([[1, 0], [0.5, 0.4]], r"probs\[1\] has the sum 0.9"),
        ([[1, 0], [1]], "equal length"),
        ([[1, 0], [None, 1]], "rows of numbers"),
    ],
)
def test_a_bad_table_is_refused_at_load(tmp_path, probs, message):
    with pytest.raises(UsageError, match=message):
        load(table(tmp_path / "t.json", probs), TWO, TWO)


def test_undeclared_spaces_suit_a_table_but_not_random(tmp_path):
    bare = Tensor("int64", ())
    assert act(load(table(tmp_path / "t.json", [[0, 0, 1]]), bare, bare), np.array([0])).actions == [2]
    for spec in ("random", lambda action_space: action_space.n):
        with pytest.raises(UsageError, match='spaces="ENV"'):
            load(spec, bare)


def test_fingerprints_follow_content_options_and_arguments(tmp_path):
    one, copy, other = (table(tmp_path / f"{name}.json", [[p, 1 - p]]) for name, p in enumerate((1, 1, 0)))
    assert fingerprint(one) == fingerprint(copy)
    assert fingerprint(f"{one},epsilon=.5,mask=none") == fingerprint(f"{copy},mask=none,epsilon=0.50")
    named = "tests.support.policies:scaled"
    specs = [one, other, f"{one},epsilon=0.5", "random", named, f"{named},version=2"]
    specs += [functools.partial(scaled, scale, threading.Lock()) for scale in (1, 2)]
    specs += [constant(logits=np.array([0, 1])), constant(logits=np.array([1, 0])), lambda: 1, lambda: 2]
    assert len(set(map(fingerprint, specs))) == len(specs)


def test_fingerprints_hold_across_processes_and_torch_stays_out():
    code = (
        "import functools, sys; from tests.support.policies import *\n"
        "print(PolicySpec.parse(functools.partial(scaled, 2, set('abcdef'))).fingerprint())\n"
        "print('torch' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [fingerprint(functools.partial(scaled, 2, set("fedcba"))), "False"]


def test_a_factory_gets_the_spaces_and_its_extra_outputs_become_columns():
    outputs = act(load("tests.support.policies:even", THREE), slots=2).outputs
    assert list(outputs) == ["action_logp", "vf_preds", "action_dist_inputs"]
    np.testing.assert_allclose(outputs["action_logp"], [-np.log(3)] * 2)


def test_a_bare_array_must_be_declared():
    obs = np.float32([[0, 2, 1]])
    with pytest.raises(PolicyFailure, match=",output=q_values"):
        act(load(lambda: np.negative, THREE), obs)
    actions, outputs = act(load((lambda: np.negative, "output=q_values"), THREE), obs)
    assert (actions.tolist(), outputs["action_logp"].tolist()) == ([0], [0])


def test_a_policy_that_works_in_place_changes_nothing_on_record():
    reused = np.zeros(1)

    def policy(obs):
        obs += 1
        reused[:] += 1
        return {"logits": obs, "calls": reused}

    actor, obs = actor_of(load(lambda: policy, THREE), 1), np.zeros((1, 3), np.float32)
    assert [step.outputs["calls"].tolist() for step in (actor.act(obs), actor.act(obs))] == [[1], [2]]
    assert not obs.any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda obs: {"logits": obs, "rewards": obs}, "standard column"),
        (lambda obs: {"logits": obs, "action_logp": obs}, "standard column"),
        (lambda obs: {"logits": obs, "probs": obs}, "both logits and probs"),
        (lambda obs: {"logits": obs[0]}, "one row for each"),
        (lambda obs: {"logits": obs[:, :2]}, "needs 3 numbers"),
        (lambda obs: {"logits": obs, "note": None}, "note is not an array"),
        (lambda obs: {}, "does not say"),
        (lambda obs: obs["x"], "raised IndexError"),
    ],
)
def test_unusable_outputs_fail(function, message):
    with pytest.raises(PolicyFailure, match=message):
        act(load(lambda: function, THREE), slots=2)


def test_scripted_actions_are_cast_and_keep_their_log_probability():
    space = spaces.Tuple([TWO, spaces.Text(2)])
    script = lambda obs, rng: {"actions": ([1.0], ["ab"]), "action_logp": [-0.5]}  # noqa: E731
    (choice, text), outputs = act(load(lambda: script, space), slots=1)
    assert (choice.dtype, text.tolist(), outputs["action_logp"].tolist()) == (np.int64, ["ab"], [-0.5])
    actions, outputs = act(load(constant("bounds=clip", actions=[3.0]), spaces.Box(-1, 1)), slots=1)
    assert (actions.tolist(), list(outputs), outputs["raw_actions"].tolist()) == (
        [[1]],
        ["raw_actions"],
        [[3]],
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("random", [0.5, 0, 0.5]),
        ("random,mask=none", [1 / 3] * 3),
        ((lambda: lambda obs: {"q_values": obs["x"]}, "epsilon=0.2"), [0.1, 0, 0.9]),
        (lambda: lambda obs: {"logits": obs["x"], "action_mask": obs["x"] > 1}, [0, 0, 1]),
    ],
)
def test_masked_actions_are_never_taken_or_explored(spec, expected):
    obs = {"x": np.tile(np.float32([1, 9, 2]), (300, 1)), "action_mask": np.tile([1, 0, 1], (300, 1))}
    actions, outputs = act(load(spec, THREE, MASKED), obs, slots=300)
    assert set(actions.tolist()) == set(np.flatnonzero(expected).tolist())
    np.testing.assert_allclose(np.exp(outputs["action_logp"]), np.array(expected)[actions])


def test_a_mask_that_does_not_fit_is_refused_at_load():
    with pytest.raises(UsageError, match="3 entries for 2"):
        load("random", TWO, MASKED)
    with pytest.raises(UsageError, match="mask=legal"):
        load("random,mask=legal", THREE, MASKED)


def test_random_never_repeats_a_block_and_has_no_mode():
    policy = load("random", spaces.Box(0, 1, (1,), float))
    actor = actor_of(policy, 2)
    assert len(np.unique([actor.act(None).actions for _ in range(600)])) == 1200
    with pytest.raises(UsageError, match="no best action"):
        actor_of(policy, 2, deterministic=True)
