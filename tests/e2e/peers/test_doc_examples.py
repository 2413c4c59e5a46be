"""The docs' examples that need Ray or Stable-Baselines3. Those of BC and MARWIL are in their own tests."""

import numpy as np
import pytest
from scipy.stats import norm

from tests.support.cli import stored_rows

pytestmark = pytest.mark.peers


def test_eight_processes_record_into_one_dataset(peer, tmp_path):
    steps = peer("sb3_doc_examples.py", tmp_path, "subprocesses")["steps"]
    rows = stored_rows(tmp_path / "data/live").to_pylist()
    assert len(steps) == 8 * 50
    assert sorted([row["obs"], row["actions"]] for row in rows) == sorted(steps)


def test_a_normalised_sac_model_records_by_its_own_distribution(peer, tmp_path):
    theirs = peer("sb3_doc_examples.py", tmp_path, "sac")
    rows = stored_rows(tmp_path / "data/sac").to_pandas()
    raw = np.concatenate(rows.raw_actions.tolist())
    assert len(rows) == 100 * 200 and np.ptp(theirs["mean"]) > 0.05
    np.testing.assert_allclose(rows.action_logp, norm.logpdf(raw, theirs["mean"], theirs["std"]), atol=1e-3)
    np.testing.assert_allclose(np.concatenate(rows.actions.tolist()), 2 * np.tanh(raw), atol=1e-5)


def test_a_ppo_run_is_recorded_and_its_checkpoint_evaluated(peer, tmp_path):
    answer = peer("rllib_doc_examples.py", tmp_path)
    assert len(stored_rows(tmp_path / "run")) == answer["sampled"] >= 4000

    rows = stored_rows(tmp_path / "data/converted").to_pandas()
    rows["ratio"] = np.array(answer["probs"])[rows.index, rows.actions] / 0.5
    rows["gain"] = rows.rewards * 0.99**rows.t
    episodes = rows.groupby("eps_id").agg({"ratio": "prod", "gain": "sum"})
    (policy,) = answer["result"]["policies"]
    assert np.ptp(rows.ratio) > 0.05
    expected = (episodes.ratio * episodes.gain).mean()
    assert policy["estimates"]["is"]["value"] == pytest.approx(expected, rel=1e-3)
