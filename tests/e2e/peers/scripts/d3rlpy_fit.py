"""Usage: d3rlpy_fit.py FILE. Fits d3rlpy's BC on a D4RL file of Pendulum, and prints how well it imitates."""

import json
import sys

import d3rlpy
import h5py
import numpy as np


def main(path):
    d3rlpy.seed(0)
    with h5py.File(path) as file:
        arrays = {
            name: file[name][:] for name in ("observations", "actions", "rewards", "terminals", "timeouts")
        }
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    scaler = d3rlpy.preprocessing.MinMaxActionScaler()
    learner = d3rlpy.algos.BCConfig(learning_rate=0.003, action_scaler=scaler).create()
    silent = d3rlpy.logging.NoopAdapterFactory()
    learner.fit(dataset, n_steps=400, n_steps_per_epoch=400, logger_adapter=silent, show_progress=False)
    answer = {
        "returns": [float(episode.compute_return()) for episode in dataset.episodes],
        "error": float(np.abs(learner.predict(arrays["observations"]) - arrays["actions"]).mean()),
        "size": float(np.abs(arrays["actions"]).mean()),
    }
    print(json.dumps(answer))


if __name__ == "__main__":
    main(sys.argv[1])
