"""Small files laid out as RLlib's recorder writes them."""

import base64
import io
import json
import math
import pickle
import zlib
from pathlib import Path

import lz4.frame
import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbeam.episodes.nests import leaves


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


def npy_text(array, **options):
    """An array as RLlib stores a space's bounds."""
    stream = io.BytesIO()
    np.save(stream, array, **options)
    return base64.b64encode(zlib.compress(stream.getvalue())).decode()


def box_map(low, high, shape, dtype="<f4"):
    bounds = {"low": npy_text(np.full(shape, low, dtype)), "high": npy_text(np.full(shape, high, dtype))}
    return {"space": "box", **bounds, "shape": shape, "dtype": dtype}


def chunk_state(eps_id, start, stop, ends=False, lookback=0, finalized=False):
    """Steps `start:stop` as `get_state` gives them. Step t sees [t, 0], earns t and returns {"after": t}."""

    def buffer(values, space=None, stacks=finalized):
        data = np.array(values) if stacks else values
        return {"data": data, "lookback": lookback, "finalized": stacks, "space": space}

    steps, seen = range(start - lookback, stop), range(start - lookback, stop + 1)
    return {
        "id_": eps_id,
        "agent_id": None,
        "module_id": None,
        "observations": buffer([np.float32([t, 0]) for t in seen], box_map(0, 1000, (2,))),
        "actions": buffer([np.int32(t % 2) for t in steps], {"space": "discrete", "n": 2, "start": 0}),
        "rewards": buffer([float(t) for t in steps]),
        "infos": buffer([{"after": t - 1} for t in seen], stacks=False),
        "extra_model_outputs": {"action_logp": buffer([np.float32(-t) for t in steps])},
        "is_terminated": np.bool_(ends),
        "is_truncated": np.bool_(False),
        "t_started": start,
        "t": stop,
    }


def write_chunks(folder, counter, states, **options):
    """One of the recorder's folders of episodes. A state may be given as its bytes."""
    cells = [
        state if isinstance(state, bytes) else msgpack.packb(state, default=msgpack_numpy.encode)
        for state in states
    ]
    return write_rows(folder, 0, counter, {"item": cells}, prefix=f"{counter:022d}", **options)


def per_step(nest):
    return sum(leaf.reshape(len(leaf), -1).sum(axis=1, dtype=np.float64) for leaf in leaves(nest))


def assert_recording(episodes, expected):
    """Compare with what the environment produced while RLlib recorded."""
    found = {episode.ids[0]: episode for episode in episodes}
    assert found.keys() == expected["episodes"].keys()
    for eps_id, truth in expected["episodes"].items():
        episode = found[eps_id]
        assert episode.t.tolist() == list(range(truth["length"]))
        assert (episode.terminated[0], episode.truncated[0]) == (truth["terminated"], truth["truncated"])
        ours = {
            "return": episode.rewards.sum(),
            "return_gamma_0.9": episode.rewards @ 0.9**episode.t,
            "sum_obs": per_step(episode.obs).sum(),
            "sum_new_obs": per_step(episode.new_obs).sum(),
            "order_check": (episode.t + 1) @ (per_step(episode.obs) + per_step(episode.actions)),
        }
        assert ("action_logp" in episode.columns) == (truth["sum_action_logp"] is not None)
        if "action_logp" in episode.columns:
            ours["sum_action_logp"] = episode.column("action_logp").sum()
        if "sum_state_out" in truth:
            ours["sum_state_out"] = per_step(episode.column("state_out")).sum()
        assert ours == pytest.approx({key: truth[key] for key in ours}, rel=1e-6, abs=1e-5)
