import numpy as np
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


def test_the_callback_records_each_step_as_it_was_and_a_frozen_model_has_weights_of_1(peer, tmp_path):
    answers = peer("sb3_callback.py", tmp_path)
    assert answers.pop("example") == 2048
    for case, found in answers.items():
        assert len(found["recorded"]) == 240 and found["breaks"] == 0, case
        assert np.array(found["recorded"]) == pytest.approx(np.array(found["witnessed"]), abs=1e-6), case
        if case == "td3":
            assert "weights" not in found and "since it is deterministic" in found["warnings"][0]
        else:
            assert found["weights"] == pytest.approx([1, 1], abs=1e-3) and found["warnings"] == [], case
