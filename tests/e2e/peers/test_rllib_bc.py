import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.peers


def test_rllib_clones_the_policy_from_a_recorded_dataset(peer, tmp_path):
    dataset = tmp_path / "cartpole"
    options = ["--episodes", "40", "--policy", "tests.e2e.peers.policies:balancer", "--seed", "0"]
    subprocess.run(
        [sys.executable, "-m", "rollbeam", "record", "CartPole-v1", dataset, *options],
        cwd=Path(__file__).resolve().parents[3],
        check=True,
    )
    rows = pq.read_table(dataset / "data")
    assert rows.num_rows > 40 * 400, "the scripted policy should balance"
    assert set(rows["actions"].to_pylist()) == {0, 1}

    answer = peer("rllib_bc.py", dataset)

    print(answer)
    assert answer["rows"] == rows.num_rows
    assert max(answer["random"], answer["untrained"]) < 50
    assert answer["trained"] > 300
