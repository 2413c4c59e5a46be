"""Writing steps that the dataset has already, against a plain dict of steps."""

import random

import apache_beam as beam
import numpy as np
import pytest

import rollbeam as rb
from rollbeam.io.dataset import merging
from tests.support.cli import stored_rows
from tests.support.datasets import episodes


@pytest.mark.parametrize("seed", range(12))
def test_any_pieces_in_any_writes_land_once(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(merging, "_ROWS_AT_ONCE", 7)
    rng, expected = random.Random(seed), {}
    truth = episodes([rng.randint(1, 9) for _ in range(6)])
    for _ in range(5):
        spans = [sorted(rng.sample(range(truth.num_steps + 1), 2)) for _ in range(rng.randint(1, 4))]
        batches = [truth.slice_rows(*span) for span in spans]
        rows, before = (
            [row for batch in batches for row in rb.to_transitions(batch).to_pylist()],
            len(expected),
        )
        expected |= {(row["eps_id"], row["t"]): row for row in rows}
        summary = rb.write(batches, tmp_path, max_rows_per_file=rng.choice([3, 100]))
        assert (summary["steps"], summary["repeats_dropped"]) == (
            len(expected) - before,
            len(rows) - summary["steps"],
        )
        assert stored_rows(tmp_path).to_pylist() == [expected[key] for key in sorted(expected)]
        assert rb.inspect(tmp_path)["episodes"] == len({eps_id for eps_id, _ in expected})
    assert rb.verify(tmp_path)["ok"] and not list((tmp_path / "_staging").iterdir())


@pytest.mark.parametrize("column", ["obs.image", "obs.word", "actions", "rewards", "action_logp"])
def test_one_other_value_in_a_step_is_a_conflict(tmp_path, column):
    def batch(changed):
        value = {
            name: np.array([0, int(name == changed)])
            for name in (column, "obs.image", "obs.word", "actions", "rewards", "action_logp")
        }
        image = np.zeros((2, 40, 41), np.uint8)
        image[:, -1, -1] = value["obs.image"]
        obs, outputs = (
            {"image": image, "word": value["obs.word"].astype(str)},
            {"action_logp": -1.0 * value["action_logp"]},
        )
        return rb.Episodes.from_arrays(
            obs=obs,
            actions=value["actions"],
            rewards=value["rewards"],
            terminated=True,
            ids="a",
            outputs=outputs,
        )

    assert [rb.write(batch(None), tmp_path)["steps"] for _ in range(2)] == [2, 0]
    with pytest.raises(rb.RollbeamError, match="episode a repeats step 1 with other values"):
        rb.write(batch(column), tmp_path)


def test_a_pipeline_that_is_run_again_or_restarted_adds_nothing(tmp_path):
    pipeline = beam.Pipeline("FnApiRunner")
    (
        pipeline
        | rb.Rollout("CartPole-v1", episodes=5, seed=1)
        | rb.ToTransitions()
        | rb.WriteTransitions(tmp_path)
    )
    pipeline.run().wait_until_finish()
    rows = stored_rows(tmp_path)
    pipeline.run().wait_until_finish()
    assert stored_rows(tmp_path) == rows and rb.inspect(tmp_path)["episodes"] == 5


def test_a_key_makes_a_rerun_harmless_for_rows_without_ids(tmp_path):
    for key in ("monday", "monday", "tuesday"):
        with beam.Pipeline("FnApiRunner") as pipeline:
            rows = (
                pipeline
                | beam.Create([{"arm": 1, "click": 0}] * 3)
                | rb.AssembleEpisodes()
                | rb.ToTransitions()
            )
            rows | rb.WriteTransitions(tmp_path, key=key)
    assert len(stored_rows(tmp_path)) == 6 and not list((tmp_path / "_staging").iterdir())
    summary = rb.write(next(iter(rb.open_dataset(tmp_path).episodes())), tmp_path, key="monday")
    assert (summary["steps"], summary["already_done"]) == (0, True)
