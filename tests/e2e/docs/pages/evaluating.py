"""The README, and the pages on evaluation, policies and training."""

import ast
import json
import re
import sys
from pathlib import Path

import apache_beam as beam
import gymnasium as gym
import numpy as np
import pytest

from tests.e2e.docs import inputs
from tests.e2e.docs.expectations import after, before
from tests.e2e.docs.outcomes import answer, discounted_return, figures, verified
from tests.report.reading import Page
from tests.support.cli import stored_rows

DECISIONS = ["decisions.csv", "--map=actions=offer", "--map=action_prob=p_offer", "--map=rewards=bought"]


def inverse_propensity(rows, probability):
    """The plain and the self-normalised estimate."""
    weights = np.array([probability(row) / row["p_offer"] for row in rows])
    total = weights @ [row["bought"] for row in rows]
    return total / len(rows), total / weights.sum()


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def assert_acted_by(dataset, logits_of):
    rows = stored_rows(dataset)
    probabilities = softmax(logits_of(np.array(rows["obs"].to_pylist(), np.float32)))
    taken = probabilities[np.arange(len(rows)), rows["actions"].to_numpy()]
    assert rows["action_logp"].to_numpy() == pytest.approx(np.log(taken), abs=1e-4)


@after("README.md", "> candidate.json")
def the_candidate_is_a_table(scratch):
    scratch.probs = np.array(json.loads(Path("candidate.json").read_text())["probs"])
    assert scratch.probs.sum() == pytest.approx(1)


@after("README.md", "--policy candidate.json")
def the_estimate_is_importance_sampling(scratch):
    rows = stored_rows("data/cartpole").to_pandas()
    ratios = rows.assign(ratio=scratch.probs[rows.actions] / 0.5, gain=rows.rewards * 0.99**rows.t)
    episodes = ratios.groupby("eps_id").agg({"ratio": "prod", "gain": "sum"})
    assert figures("IS", scratch.out) == pytest.approx([(episodes.ratio * episodes.gain).mean()], rel=1e-3)


@after("docs/api.md", "rb.Rollout")
def the_logging_policy_is_worth_the_logged_return(scratch):
    assert verified("data/pipeline")["episodes"] == 1000
    (policy,) = ast.literal_eval(scratch.out)["policies"]
    assert policy["estimates"]["is"]["value"] == pytest.approx(discounted_return("data/pipeline", 0.99))


@before("docs/evaluation.md")
def evaluation_inputs(scratch):
    inputs.recording("data/cartpole")
    inputs.cartpole_policies(a=0.1, b=-0.1, candidate=0.1)
    scratch.decisions = inputs.decisions()
    scratch.give_episodes("data/cartpole")


@after("docs/evaluation.md", "rb.Evaluate")
def the_transform_agrees_with_the_command(scratch):
    scratch.value | beam.Map(lambda result: Path("result.json").write_text(json.dumps(result)))
    scratch.pipeline.run().wait_until_finish()
    (policy,) = json.loads(Path("result.json").read_text())["policies"]
    (same,) = answer("evaluate", "data/cartpole", "--policy=candidate.onnx", "--gamma=0.99")["policies"]
    assert policy["estimates"]["wpdis"]["value"] == pytest.approx(same["estimates"]["wpdis"]["value"])


@after("docs/evaluation.md", "prob:p_a")
def decisions_get_the_inverse_propensity_estimates(scratch):
    a, b = (inverse_propensity(scratch.decisions, lambda row, p=p: row[p]) for p in ("p_a", "p_b"))
    for labels, expected in (("IS", "PDIS"), (a[0], b[0])), (("WIS", "WPDIS"), (a[1], b[1])):
        for label in labels:
            assert figures(label, scratch.out) == pytest.approx(expected, abs=1e-3)
    assert re.search(r"Ranking .* The data shows that p_a is better than p_b", " ".join(scratch.out.split()))


@after("docs/evaluation.md", "def by_age")
def a_function_is_a_candidate(scratch):
    Path("candidates.py").write_text(scratch.text)
    found = answer("evaluate", *DECISIONS, "--map=obs=age,spend", "--policy=candidates:by_age")
    del sys.modules["candidates"]
    expected, _ = inverse_propensity(
        scratch.decisions, lambda row: 0.6 if row["offer"] == (row["age"] < 40) else 0.2
    )
    assert found["policies"][0]["estimates"]["is"]["value"] == pytest.approx(expected)


@before("docs/long-episodes.md")
def two_logs_of_a_lake(scratch):
    for name, chances in (("old", [0.7, 0.1, 0.1, 0.1]), ("candidate", [0.1, 0.4, 0.4, 0.1])):
        Path(f"{name}.json").write_text(json.dumps({"probs": chances}))
    for seed, policy in enumerate(("random", "old.json")):
        answer("record", "FrozenLake-v1", "data/long", "--policy", policy, "--episodes", 3000, "--seed", seed)


@after("docs/long-episodes.md", "--logging-policy")
def balanced_weights_and_the_table_are_near_the_lakes_true_value(scratch):
    truth = lake_value(np.tile([0.1, 0.4, 0.4, 0.1], (16, 1)), 1.0)
    assert figures("WPDIS", scratch.out) + figures("MIS", scratch.out) == pytest.approx(
        [truth] * 2, rel=1 / 3
    )


def lake_value(policy, gamma):
    moves, values = gym.make("FrozenLake-v1").unwrapped.P, np.zeros(16)
    for _ in range(100):
        q = [
            [sum(p * (r + gamma * values[to]) for p, to, r, _ in moves[s][a]) for a in range(4)]
            for s in range(16)
        ]
        values = (policy * q).sum(axis=1)
    return values[0]


LAKE_LOGITS = {"a": np.tile([0, 0.5, 0.5, 0], (16, 1)), "b": np.zeros((16, 4))}


@before("docs/fitted-models.md")
def a_lake_that_a_table_can_fit(scratch):
    inputs.recording("data/logs", env="FrozenLake-v1", episodes=3000)
    for name, logits in LAKE_LOGITS.items():
        inputs.linear_policy(f"{name}.onnx", logits)


@after("docs/fitted-models.md", "--estimators all")
def the_model_is_near_the_lakes_true_values(scratch):
    truths = [lake_value(softmax(logits), 0.99) for logits in LAKE_LOGITS.values()]
    # About 40 of the episodes reach the goal, so the logs tell its chance to within a sixth.
    assert figures("DM", scratch.out) == pytest.approx(truths, rel=1 / 3)


@before("docs/reports.md")
def report_inputs(scratch):
    inputs.recording("data/cartpole", episodes=50)
    inputs.cartpole_policies(a=0.1, b=-0.1)


@after("docs/reports.md", "short.html")
def only_the_short_episodes_are_listed(scratch):
    lengths = stored_rows("data/cartpole")["eps_id"].value_counts().to_pylist()
    short = {each["values"] for each in lengths if each["counts"] < 15}
    assert len(short) > 1 and {row[0] for row in Page(Path("short.html").read_bytes()).listed} == short


@after("docs/policies.md", "torch.onnx.export")
def the_exported_network_acts(scratch):
    import torch

    inputs.recording("data/net", "--policy=net.onnx,output=logits", episodes=5)
    assert_acted_by("data/net", lambda obs: scratch.names["net"](torch.from_numpy(obs)).detach().numpy())


@after("docs/policies.md", "def lean")
def the_factory_is_saved_as_a_module(scratch):
    Path("my_policies.py").write_text(scratch.text)
    assert callable(scratch.names["lean"](None, None))


@after("docs/policies.md", "my_policies:lean")
def the_factory_acts(scratch):
    del sys.modules["my_policies"]
    assert_acted_by("data/lean", lambda obs: scratch.names["lean"](None, None)(obs)["logits"])
