"""Small sources in the layouts that people save, each with its right counts."""

import json

import pytest

import rollbeam as rb
from tests.recording.reference import rows

NAMES = [
    "csv-autoreset-rows",
    "csv-density-over-one",
    "csv-done-at-limit",
    "csv-final-observation-row",
    "csv-reset-row-first",
    "csv-restarted-run",
    "csv-sp-next-state",
    "csv-timeouts-stay-open",
    "csv-vector-env-plain",
    "dsjson-ranking-as-action",
    "hdf5-aloha-episodes",
    "hdf5-d3rlpy-v1",
    "hdf5-d3rlpy-v2",
    "hdf5-dones-ignored",
    "hdf5-robomimic-demos",
    "json-nested-episodes",
    "jsonl-episode-per-line",
    "jsonl-episode-per-line-no-reward",
    "jsonl-nested-fields",
    "lerobot-one-camera-missing",
    "lerobot-overlapping-clips",
    "lfs-pointer",
    "minari-episode-lacks-final-obs",
    "npz-dreamer-episodes",
    "npz-flat-transitions",
    "parquet-constant-step-column",
    "rllib-prob-contradicts-logp",
    "xlsx-steps",
]
SAID = {
    "csv-timeouts-stay-open": "--time-limit 4",
    "lerobot-overlapping-clips": "overlap",
    "lfs-pointer": "git lfs pull",
}


def test_every_sample_is_tried(samples):
    assert sorted(folder.name for folder in (samples / "layouts").iterdir()) == sorted(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_samples(samples, name, tmp_path, cli):
    folder = samples / "layouts" / name
    expected = json.loads((folder / "expected.json").read_text())
    result = cli("convert", folder / "source", tmp_path / "out", *expected.pop("command"))
    assert SAID.get(name, "") in " ".join((result.out + result.err).split())
    if expected["steps"] is None:
        assert result.status != 0
        return
    assert result.status == 0, result.err
    steps, returns = rows(tmp_path / "out"), {}
    for step in steps:
        returns[step["eps_id"]] = returns.get(step["eps_id"], 0) + (step["rewards"] or 0)
    found = {
        "episodes": len(returns),
        "steps": len(steps),
        "reward_sum": sum(returns.values()),
        "terminated": sum(step["terminateds"] is True for step in steps),
        "truncated": sum(step["truncateds"] is True for step in steps),
        "episode_returns": sorted(returns.values()),
        "first_obs": steps[0]["obs"],
        "first_action_logp": steps[0].get("action_logp"),
    }
    if "actions_from_1" in expected:
        found["actions_from_1"] = [step["actions"] + 1 for step in steps]
    for key, value in expected.items():
        if key != "fault" and value is not None:
            assert found[key] == pytest.approx(value), key
    assert rb.verify(tmp_path / "out")["ok"]
