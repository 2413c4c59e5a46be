"""Record, write and evaluate in one Beam pipeline, then read the rows back without Beam.

Usage: python examples/pipeline.py DATASET
"""

import sys

import apache_beam as beam
from cartpole_policies import candidate, logging_policy

import rollbeam as rb


def show(result):
    print("WPDIS estimate:", round(result["policies"][0]["estimates"]["wpdis"]["value"], 1))


def main(path):
    with beam.Pipeline(runner="FnApiRunner", argv=[]) as pipeline:
        episodes = pipeline | rb.Rollout("CartPole-v1", logging_policy, episodes=1000, seed=0)
        episodes | rb.ToTransitions() | rb.WriteTransitions(path, max_rows_per_file=10_000)
        episodes | rb.Evaluate({"candidate": candidate}, gamma=0.99) | beam.Map(show)

    dataset = rb.open_dataset(path)
    print("Episodes:", sum(1 for _ in dataset.episodes()))
    print("A batch of observations:", next(dataset.transitions(batch_size=256, shuffle=True))["obs"].shape)


if __name__ == "__main__":
    main(sys.argv[1])
