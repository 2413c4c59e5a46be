"""Damaged data and metadata give a DataError or valid rows, and nothing else."""

import copy
import json
import random
import zlib

import numpy as np
import pytest

from rollbeam.errors import DataError
from tests.support.lerobot_files import frames, write_v2, write_v3
from tests.support.rlds_files import declared, episode, framed, png, sequence, tensor, write_rlds
from tests.support.sources import read_source

ROUNDS = 50
ODD_VALUES = [None, True, -1, 0, 1, 3, 10**30, 1e400, "", "-1", "{x}", "\ud800", [], [0], [-1, -1], {}, [[]]]
ODD_VALUES += ["string", "image", "video", "bool", "float32", "zlib", "bytes", "v2.0", "v3.0"]
PIXELS = png(np.arange(12, dtype=np.uint8).reshape(2, 2, 3))
STEPS = {
    "view": [PIXELS] * 3,
    "zipped": [zlib.compress(bytes(8))] * 3,
    "seen/ragged_flat_values": np.arange(3),
    "seen/ragged_row_lengths_0": np.array([2, 0, 1]),
}
RECORD = episode(3, metadata={"name": [b"first"]}, **STEPS)


def rlds(folder):
    features = declared(
        {"name": {"text": {}}},
        view=tensor("uint8", 2, 2, 3, kind="image"),
        zipped=tensor("int32", 2, encoding="zlib"),
        seen=sequence(tensor("int64")),
    )
    return write_rlds(folder, [[RECORD] * 2], features)


def lerobot(folder, version):
    more = {"observation.image": [{"bytes": PIXELS, "path": ""}] * 4, "next.done": [False] * 3 + [True]}
    tables = [frames(number, 4, **more) for number in range(4 - version, 3)]
    features = {"observation.image": {"dtype": "image", "shape": [2, 2, 3]}}
    if version == 2:
        return write_v2(folder, tables, "libx264", features)
    return write_v3(folder, [tables], "libx264", features)


def with_bytes_changed(data, dice):
    data, at = bytearray(data), dice.randrange(len(data))
    if dice.random() < 0.15:
        del data[at : at + dice.choice([1, 8, len(data)])]
    else:
        for position in [at, *dice.sample(range(len(data)), dice.randrange(3))]:
            data[position] = dice.choice([0, 1, 127, 255, data[position] ^ 1 << dice.randrange(8)])
    return bytes(data)


def with_a_value_changed(data, dice):
    document = json.loads(data)
    nodes, places = [document], []
    for node in nodes:
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            nodes += [node[key]] if isinstance(node[key], dict | list) else []
    node, key = dice.choice(places)
    if dice.random() < 0.2:
        del node[key]
    else:
        node[key] = copy.deepcopy(dice.choice(ODD_VALUES))
    return json.dumps(document).encode()


def with_a_record_changed(data, dice):
    """Under a good checksum, so that the parser sees the damage."""
    return framed(RECORD) + framed(with_bytes_changed(RECORD, dice))


@pytest.mark.parametrize(
    ("version", "name", "change"),
    [
        (None, "*tfrecord*", with_bytes_changed),
        (None, "*tfrecord*", with_a_record_changed),
        (None, "features.json", with_a_value_changed),
        (None, "dataset_info.json", with_a_value_changed),
        (2, "info.json", with_a_value_changed),
        (2, "episodes.jsonl", with_a_value_changed),
        (2, "tasks.jsonl", with_bytes_changed),
        (3, "info.json", with_a_value_changed),
        (3, "data/*/*.parquet", with_bytes_changed),
        (3, "meta/episodes/*/*.parquet", with_bytes_changed),
        (3, "tasks.parquet", with_bytes_changed),
        (3, "*.mp4", with_bytes_changed),
    ],
)
def test_mutations(tmp_path, version, name, change):
    (path,) = (lerobot(tmp_path, version) if version else rlds(tmp_path)).rglob(name)
    original, refused = path.read_bytes(), 0
    for seed in range(ROUNDS):
        path.write_bytes(change(original, random.Random(seed)))
        options = {"format": "lerobot" if version else "rlds", "on_error": "fail" if seed % 4 else "skip"}
        try:
            read = read_source(tmp_path, **options)
        except DataError as error:
            refused += 1
            assert str(tmp_path) in str(error), seed
            continue
        for each in read.episodes:
            each.steps.validate(full=True)
            assert each.known("obs").all() and each.known("actions").all(), seed
    assert refused
