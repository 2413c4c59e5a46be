"""Add Rollbeam to a pipeline that already has episodes as arrays, and steps as rows.

A walker starts in cell 0 and has three moves, each worth 1 if it goes right. The logged walker tosses a coin.

Usage: python examples/existing_pipeline.py DATASET
"""

import json
import sys
import tempfile
from pathlib import Path

import apache_beam as beam
import numpy as np

import rollbeam as rb


def walk(seed):
    moves = np.random.default_rng(seed).integers(2, size=3)
    return np.append(0, moves.cumsum()), moves


def simulated_episode(seed):
    cells, moves = walk(seed)
    return rb.Episodes.from_arrays(
        ids=f"simulated-{seed}",
        obs=cells,
        actions=moves,
        rewards=moves.astype(float),
        terminated=True,
        outputs={"action_logp": np.log(np.full(3, 0.5))},
    )


def logged_steps(seed):
    """Rows as `ReadFromBigQuery` would give them. Their order does not matter."""
    cells, moves = (values.tolist() for values in walk(seed))
    for step in (2, 0, 1):
        yield {
            "session": f"logged-{seed}",
            "step": step,
            "cell": cells[step],
            "action": moves[step],
            "reward": moves[step],
            "propensity": 0.5,
            "done": step == 2,
        }


def show(result):
    print("Estimated return:", round(result["policies"][0]["estimates"]["wpdis"]["value"], 2))


def main(path, folder):
    policy = Path(folder, "mostly_right.json")  # Its true return is 3 x 0.8.
    policy.write_text(json.dumps({"probs": [[0.2, 0.8]] * 4}))

    with beam.Pipeline(runner="FnApiRunner", argv=[]) as pipeline:
        simulated = pipeline | "Seeds" >> beam.Create(range(200)) | beam.Map(simulated_episode)
        logged = (
            pipeline
            | "Sessions" >> beam.Create(range(200, 2000))
            | beam.FlatMap(logged_steps)
            | rb.AssembleEpisodes(mapping={"eps_id": "session", "obs": "cell"}, done_means="terminated")
        )
        episodes = (simulated, logged) | beam.Flatten()
        episodes | rb.ToTransitions() | rb.WriteTransitions(path)
        episodes | rb.Evaluate(str(policy)) | beam.Map(show)

    print("Episodes:", rb.open_dataset(path).num_episodes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
