import pytest

from tests.e2e.test_examples import example
from tests.support.cli import stored_rows

pytestmark = pytest.mark.peers


def test_d3rlpy_learns_from_every_step_of_the_mixture(d3rlpy_peer, tmp_path):
    example("mixture.py", tmp_path)
    answer = d3rlpy_peer("d3rlpy_example.py", tmp_path / "mixture")

    rows = stored_rows(tmp_path / "mixture").to_pylist()
    assert any(row["terminateds"] for row in rows) and any(row["truncateds"] for row in rows)
    # Only a termination has no next observation: the value goes on past a timeout.
    expected = [
        [row["obs"], row["actions"], row["rewards"], None if row["terminateds"] else row["new_obs"]]
        for row in rows
    ]
    assert sorted(answer["transitions"]) == sorted(expected)
    assert answer["return"] > 200  # A random policy gets about 22.
