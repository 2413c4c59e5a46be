import pytest

from tests.recording.reference import rows

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(("built_in", "ending"), [("child", "close"), ("parent", "exit")])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_dataset_holds_what_subproc_vec_env_returned(peer, tmp_path, method, built_in, ending):
    answer = peer("sb3_recording.py", tmp_path / "dataset", tmp_path / "spool", method, built_in, ending)
    found = [
        [row["obs"], row["actions"], row["new_obs"], row["terminateds"] or row["truncateds"]]
        for row in rows(tmp_path / "dataset")
    ]
    assert len(found) == 400 and sorted(found) == sorted(answer["steps"])
