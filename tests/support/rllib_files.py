"""Small files laid out as RLlib's recorder writes them."""

import base64
import json
import math
import pickle
from pathlib import Path

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def pack(array, protocol=5):
    return pack_bytes(pickle.dumps(array, protocol))


def pack_bytes(content, **lz4_options):
    return base64.b64encode(lz4.frame.compress(content, **lz4_options)).decode("ascii")


def extension_field(name, storage, extension, metadata=b""):
    """The field that pyarrow shows for an extension type that is not registered."""
    keys = {"ARROW:extension:name": extension, "ARROW:extension:metadata": metadata}
    return pa.field(name, storage, metadata=keys)


def tensor_column(name, values):
    """The field and array of Ray's tensor type, for `values` with a leading row axis."""
    offsets = np.arange(len(values) + 1) * math.prod(values.shape[1:])
    column = pa.LargeListArray.from_arrays(offsets, pa.array(values.reshape(-1)))
    return extension_field(
        name, column.type, "ray.data.arrow_tensor_v2", json.dumps(values.shape[1:])
    ), column


def pickled_column(name, values, protocol=5):
    """The field and array of Ray's pickled-object type, for one value per row."""
    column = pa.array([pickle.dumps(value, protocol) for value in values], pa.large_binary())
    return extension_field(name, column.type, "ray.data.arrow_pickled_object"), column


def write_rows(folder, worker, counter, columns, files=1, prefix="035Kn51HLD0Mh6VEXPKBhZ"):
    """Write one of the recorder's folders inside `folder`, split into `files`, and return their paths.

    A column is anything that `pa.array` takes, a numpy array of two or more axes (stored as Ray's
    tensor type), or the result of `tensor_column` or `pickled_column`. A second run of the recorder
    has a later `prefix`.
    """
    fields, arrays = zip(*(_column(name, values) for name, values in columns.items()), strict=True)
    table = pa.Table.from_arrays(list(arrays), schema=pa.schema(fields))
    run = Path(folder) / f"run-{worker:06d}-{counter:05d}"
    run.mkdir(parents=True, exist_ok=True)
    paths = [run / f"{prefix}_{worker:016x}{counter:016x}_{block:06d}-0.parquet" for block in range(files)]
    for block, path in enumerate(paths):
        start, stop = (len(table) * edge // files for edge in (block, block + 1))
        pq.write_table(table[start:stop], path, compression="snappy")
    return paths


def _column(name, values):
    if isinstance(values, tuple) and values and isinstance(values[0], pa.Field):
        return values[0].with_name(name), values[1]
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return tensor_column(name, values)
    array = values if isinstance(values, pa.Array) else pa.array(values)
    return pa.field(name, array.type), array


def mutated(content, generator):
    """`content` with a byte changed, or a few dropped, inserted or copied, by a `random.Random`."""
    at, other = generator.randrange(len(content)), generator.randrange(len(content))
    count = generator.randint(1, 8)
    removed, inserted = generator.choices(
        [
            (1, generator.randbytes(1)),
            (1, content[other : other + 1]),
            (count, b""),
            (0, generator.randbytes(count)),
            (0, content[other : other + count]),
        ],
        weights=[3, 3, 1, 1, 1],
    )[0]
    return content[:at] + inserted + content[at + removed :]
