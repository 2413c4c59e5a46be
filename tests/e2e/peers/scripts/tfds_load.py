"""Usage: tfds_load.py OUTPUT EXPORT... Pickles to OUTPUT the episodes that TFDS reads from each split."""

import json
import os
import pickle
import sys
from pathlib import Path

# Before the import, so that nothing asks Google Cloud or the Hugging Face Hub.
os.environ |= {"NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True
IN_ORDER = tfds.ReadConfig(interleave_cycle_length=1)


def stack(*values):
    """Numbers of one shape as an array, and anything else as a list."""
    is_regular = not isinstance(values[0], bytes) and len({np.shape(value) for value in values}) == 1
    return np.stack(values) if is_regular else list(values)


def episodes(dataset):
    return [
        episode | {"steps": tf.nest.map_structure(stack, *episode["steps"])}
        for episode in tfds.as_numpy(dataset)
    ]


def main(output, *exports):
    found, answer = {}, {}
    for export in map(Path, exports):
        summary = json.loads((export / "_export.json").read_text())["rlds"]
        builder = tfds.builder_from_directory(summary["directory"])
        splits = builder.as_dataset(read_config=IN_ORDER)
        found[export.name] = {str(name): episodes(dataset) for name, dataset in splits.items()}
        last = tfds.load(summary["name"], data_dir=export, split="train[-1:]", download=False, try_gcs=False)
        answer[export.name] = [each["episode_metadata"]["episode_id"].numpy().decode() for each in last]
    with open(output, "wb") as file:
        pickle.dump(found, file)
    print(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
