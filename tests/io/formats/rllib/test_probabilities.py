"""Sources that have both `action_prob` and `action_logp`."""

import json

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from tests.support.rllib_files import chunk_state, write_chunks, write_rows
from tests.support.sources import read_source


def write(folder, kind, outputs):
    columns = {"eps_id": [7] * 3, "obs": [[0.0], [1.0], [2.0]], "actions": [0, 1, 0], **outputs}
    columns |= {"rewards": [1.0] * 3, "terminateds": [False, False, True]}
    if kind == "rllib-json":
        (folder / "out.json").write_text(json.dumps({"type": "SampleBatch", **columns}) + "\n")
    elif kind == "rllib-rows":
        write_rows(folder, 0, 1, columns)
    else:
        buffers = {name: {"data": data, "lookback": 0, "finalized": False} for name, data in outputs.items()}
        write_chunks(folder, 1, [chunk_state("e", 0, 3, ends=True) | {"extra_model_outputs": buffers}])
    return folder


@pytest.mark.parametrize("kind", ["rllib-json", "rllib-rows", "rllib-episodes"])
@pytest.mark.parametrize(
    ("chances", "logged", "expected", "words"),
    [
        ([0.8, 2.15, 1.0], [0, 0, 0], np.log([0.8, 2.15, 1.0]), "placeholder"),
        (
            [0.5, 0.25, 0.5],
            [-0.6931472, 0.0, -0.6931472],
            [-0.6931472, np.log(0.25), -0.6931472],
            "placeholder",
        ),
        ([0.5, 0.5, 0.0], [-0.6931472, -2.0, 0.0], None, "contradicts itself"),
        ([0.0, 1.0, 0.3679], [-200.0, 0.0, -1.0], None, None),
    ],
)
def test_the_two_are_compared(tmp_path, kind, chances, logged, expected, words):
    read = read_source(write(tmp_path, kind, {"action_prob": chances, "action_logp": logged}), format=kind)
    (found,) = read.episodes
    assert found.column("action_logp").tolist() == list(logged if expected is None else expected)
    assert found.column("action_prob").tolist() == chances
    assert [words in warning for warning in read.notes.warnings] == [True] * bool(words)


def test_an_absent_logarithm_is_filled_in(tmp_path):
    outputs = {"action_prob": [0.5, 0.25, None], "action_logp": [-0.6931472, None, None]}
    (found,) = read_source(write(tmp_path, "rllib-rows", outputs), format="rllib-rows").episodes
    assert found.column("action_logp").tolist() == [-0.6931472, np.log(0.25), None]


def test_an_export_scales_both_with_the_actions(tmp_path):
    batch = rb.Episodes.from_arrays(
        obs=np.zeros((3, 1)),
        actions=np.zeros((2, 1), np.float32),
        rewards=np.ones(2),
        terminated=True,
        outputs={"action_prob": np.full(2, 0.25), "action_logp": np.log([0.25, 0.25])},
        action_space=gym.spaces.Box(-2, 2, (1,)),
    )
    rb.write(batch, tmp_path / "rows.parquet", to="rllib-rows")
    rows = pq.read_table(tmp_path / "rows.parquet")
    assert rows["action_prob"].to_pylist() == pytest.approx([0.5, 0.5])  # Uniform on [-1, 1].
    assert rows["action_logp"].to_pylist() == pytest.approx(np.log([0.5, 0.5]))
