"""The sample cases, whose answers were worked out in 80-digit arithmetic."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from rollbeam.episodes.batch import concat
from rollbeam.episodes.ids import hash_ids
from rollbeam.estimators.accumulator import sample_counts
from tests.evaluation.cases import naive_magic
from tests.support.cli import data_files
from tests.support.sources import read_source

CASES = ["fixed_horizon", "variable_length", "long_horizon", "long_horizon_overflow"]
MODEL = ["--q-column", "q_taken", "--v-column", "v_state"]


def assert_equal(entry, answer):
    if answer["value"] is None:
        assert (entry["value"], entry["sign"]) == (None, answer["sign"])
        assert entry["log_abs"] == pytest.approx(answer["log_abs"], rel=0, abs=1e-9)
    else:
        assert entry["value"] == pytest.approx(answer["value"], rel=1e-9, abs=0)


def assert_matches(result, expected, rule=""):
    assert (result["episodes"], result["steps"]) == (expected["episodes"], expected["rows"])
    for policy in result["policies"]:
        found = policy["estimates"] | {
            "behaviour_return": policy["baseline"] if rule else result["behaviour"],
            "mean_weight": policy["mean_weight"],
            "ess": {"value": policy["ess"]},
        }
        assert found.keys() - {"mis"} == {key.lower() for key in expected[f"estimates{rule}"]}
        for key, answer in expected[f"estimates{rule}"].items():
            assert_equal(found[key.lower()], answer)
        for key, answer in expected[f"standard_errors{rule}"].items():
            assert_equal(found[key.lower()]["standard_error"], answer)
        by_step = dict(zip(policy["ess_by_step"]["steps"], policy["ess_by_step"]["ess"], strict=True))
        for step, answer in expected["ESS_by_step"].items():
            assert by_step[int(step)] == pytest.approx(answer, rel=1e-9)


def magic_of(folder, gamma, tails=None):
    """The samples have no answer for MAGIC, which depends on the resamples. This one is in long doubles."""
    episodes = read_source(folder / "episodes.csv").episodes
    lists = []
    for one in episodes:
        rewards, ratios = one.rewards.copy(), np.exp(one.column("target_logp") - one.column("action_logp"))
        if tails is not None and one.truncated[0] and not one.terminated[0]:
            rewards[-1] += gamma * tails[one.new_obs[-1]]
        lists.append(list(zip(ratios, rewards, one.column("q_taken"), one.column("v_state"), strict=True)))
    return {"value": naive_magic(lists, gamma, sample_counts(hash_ids(concat(episodes).id_column)))}


def job(folder, source):
    """The command for both the table and the logged column of its log-probabilities, and the answers."""
    expected = json.loads((folder / "expected.json").read_text())
    expected["estimates"]["MAGIC"] = magic_of(folder, expected["gamma"])
    policies = ["--policy", "column:target_logp", "--policy", folder / "target_policy.json"]
    return ["evaluate", source, *policies, *MODEL, *MODEL, "--gamma", expected["gamma"], "--json"], expected


@pytest.mark.parametrize("case", CASES)
def test_through_the_command(samples, cli, case):
    folder = samples / "evaluation" / case
    arguments, expected = job(folder, folder / "episodes.csv")
    assert_matches(cli(*arguments).json, expected)


def test_with_two_workers_and_episodes_cut_across_files(samples, cli, tmp_path):
    for case in CASES:
        folder, dataset = samples / "evaluation" / case, tmp_path / case
        assert cli("convert", folder / "episodes.csv", dataset, "--max-rows-per-file", 700).status == 0
        assert len(data_files(dataset)) > 2
        arguments, expected = job(folder, dataset)
        assert_matches(cli(*arguments, "--workers", 2).json, expected)


@pytest.mark.parametrize("case", CASES)
def test_going_past_truncations(samples, cli, tmp_path, case):
    folder = samples / "evaluation" / case
    rows = pyarrow.csv.read_csv(folder / "episodes.csv")
    model = np.append(
        json.loads((folder / "mdp.json").read_text())["model_v"], 1e6
    )  # Never for an end state.
    pyarrow.csv.write_csv(rows.append_column("next", pa.array(model[rows["new_obs"]])), tmp_path / "rows.csv")
    arguments, expected = job(folder, tmp_path / "rows.csv")
    result = cli(*arguments, "--truncation", "bootstrap", *["--next-v-column", "next"] * 2).json
    # A case without truncations has one answer for both rules.
    for key in ("estimates", "standard_errors"):
        expected.setdefault(f"{key}_bootstrap_truncated", expected[key])
    expected["estimates_bootstrap_truncated"] = expected["estimates_bootstrap_truncated"] | {
        "MAGIC": magic_of(folder, expected["gamma"], model)
    }
    assert_matches(result, expected, "_bootstrap_truncated")
    assert_equal(result["behaviour"], expected["estimates"]["behaviour_return"])
