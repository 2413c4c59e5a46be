"""Checkpoints as stored data. Those in `checkpoint_v1` must open in every release, so never rewrite them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

STEPS = 128
NAME = f"step-{STEPS:010d}"


@pytest.fixture
def folder(tmp_path):
    """A run on Pendulum-v1 with seed 0, `lstm=true`, `hidden=2`, `batch_steps=64` and `batch_uses=1`."""
    return Path(shutil.copytree(Path(__file__).parent / "checkpoint_v1", tmp_path / "run"))


def train(cli, folder):
    return cli("train", "Pendulum-v1", "--steps", STEPS, "--checkpoints", folder, "--json")


def test_version_1_restores_the_policy_that_was_saved_with_it(cli, folder):
    result = train(cli, folder).json
    assert [result[key] for key in ("steps", "new_steps", "updates", "seed")] == [STEPS, 0, 2, 0]
    chance = np.random.default_rng(0)
    inputs = {"obs": chance.random((5, 3), np.float32), "state_in": chance.random((5, 4), np.float32)}
    names = ["action_dist_inputs", "vf_preds", "state_out"]
    saved, restored = (
        onnxruntime.InferenceSession(folder / name).run(names, inputs)
        for name in (f"{NAME}.onnx", "final.onnx")
    )
    for theirs, ours in zip(saved, restored, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_a_newer_version_is_refused_and_left_as_it_is(cli, folder):
    header = json.dumps({"version": 2, "laid_out": "in another way"}).encode()
    np.savez(folder / f"{NAME}.state.npz", **{"run.json": np.frombuffer(header, np.uint8)})
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = train(cli, folder)
    assert result.status == 1
    assert "state.npz: it has checkpoint format 2, and this release reads up to 1. Upgrade" in result.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["final.onnx", "metrics.jsonl"])
def test_a_new_run_replaces_no_file_of_another_program(cli, tmp_path, name):
    (tmp_path / name).write_text('{"loss": 1}\n')
    result = train(cli, tmp_path)
    assert result.status == 2
    assert f"training would replace its {name}" in result.err
    assert (tmp_path / name).read_text() == '{"loss": 1}\n'
