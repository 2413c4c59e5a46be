"""Small Minari and HDF5 files, and damaged copies of any file."""

import collections
import io
import json
import random

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from rollbeam.errors import DataError
from tests.support.sources import read_source

VECTOR = {"type": "Box", "dtype": "float32", "shape": [2], "low": [-np.inf, -9.0], "high": [np.inf, 9e9]}
CHOICE = {"type": "Discrete", "dtype": "int64", "start": -1, "n": 3}


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def write_hdf5(path, tree, **options):
    def fill(group, members):
        for name, value in members.items():
            if isinstance(value, dict):
                fill(group.create_group(name), value)
            elif isinstance(value, np.ndarray) and value.ndim:
                group.create_dataset(name, data=value, **options)
            else:
                group[name] = value

    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        fill(file, tree)
    return path


def episode(steps, base=0, **changes):
    """Step t sees `base + t`, and gets it as its reward."""
    counted = base + np.arange(steps + 1)
    return {
        "observations": np.stack([counted, -counted], axis=1).astype(np.float32),
        "actions": counted[:-1] % 3 - 1,
        "rewards": counted[:-1].astype(float),
        "terminations": np.arange(steps) == steps - 1,
        "truncations": np.zeros(steps, bool),
        **changes,
    }


def write_minari(folder, storage, episodes, observations=VECTOR, first=0, batch_rows=32768, **metadata):
    """Adds the tables from number `first`. An HDF5 file is written anew."""
    data = folder / "data"
    data.mkdir(parents=True, exist_ok=True)
    document = {
        "total_episodes": first + len(episodes),
        "total_steps": 0,
        "data_format": storage,
        "dataset_id": "test-v0",
        "observation_space": json.dumps(observations),
        "action_space": json.dumps(CHOICE),
    }
    (data / "metadata.json").write_text(json.dumps(document | metadata))
    if storage == "hdf5":
        write_hdf5(data / "main_data.hdf5", {f"episode_{n}": each for n, each in enumerate(episodes)})
        return folder
    for number, each in enumerate(episodes, first):
        rows = len(each["observations"])
        table = pa.table({name: _column(values, rows) for name, values in each.items()})
        (own := data / str(number)).mkdir()
        (own / "metadata.json").write_text(json.dumps({"id": number, "total_steps": rows - 1}))
        if storage == "parquet":
            pq.write_table(table, own / "part-0.parquet", row_group_size=batch_rows)
        else:
            with pa.ipc.new_file(own / "part-0.arrow", table.schema) as writer:
                writer.write_table(table, max_chunksize=batch_rows)
    return folder


def _column(values, rows):
    if isinstance(values, dict):
        members = [_column(member, rows) for member in values.values()]
        shapes = [",".join(map(str, getattr(member, "shape", ())[1:])) for member in values.values()]
        fields = [
            pa.field(name, member.type, metadata={"shape": shape} if shape else None)
            for name, member, shape in zip(values, members, shapes, strict=True)
        ]
        return pa.StructArray.from_arrays(members, fields=fields)
    if isinstance(values, list):
        return pa.array(values)
    padded = np.concatenate([values, np.zeros((rows - len(values), *values.shape[1:]), values.dtype)])
    flat = pa.array(padded.reshape(-1))
    return flat if padded.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, padded[0].size)


def read_damaged(source, path, count, **options):
    """Reads `source` with `count` seeded mutations of `path`, and counts the reads and the refusals."""
    original, outcomes = path.read_bytes(), collections.Counter()
    # HDF5 files are mostly padding.
    places = [place for place in range(len(original)) if any(original[max(0, place - 3) : place + 1])]
    for seed in range(count):
        chance, data = random.Random(seed), bytearray(original)
        for place in chance.choices(places, k=chance.choice([1, 1, 2, 8])):
            data[place] = chance.choice([0, 255, data[place] ^ 1, chance.randrange(256)])
        path.write_bytes(data[: chance.randrange(len(data))] if seed % 10 == 9 else data)
        try:
            for each in read_source(source, **options).episodes:
                each.steps.validate(full=True)
        except DataError as error:
            assert str(source) in str(error), f"seed {seed}: {error}"
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        else:
            outcomes["read"] += 1
    path.write_bytes(original)
    return outcomes
