"""Seeded episodes of awkward spaces, and a reader of LeRobot's files that uses none of our code."""

import datetime
import decimal
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import build_episodes
from rollbeam.episodes.nests import map_nest
from rollbeam.episodes.spaces import DictOf, Discrete, Tensor, Text, TupleOf, make_box

DTYPES = ("bool", "uint8", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64")
SHAPES = ((), (1,), (3,), (1, 1), (2, 3), (2, 1, 2), (1, 2, 1, 2, 1, 2), (0,), (300, 1), (5000,))
IMAGES = ((5, 6, 3), (5, 6, 1), (3, 5, 6), (1, 5, 6), (16, 17), (4, 6, 6), (5, 6, 4))
KEYS = ("state", "image", "images.top", "a/b", "a_b", "a.b", "a", "0", "Ünï code", "")
EXTRAS = (
    "index",
    "timestamp",
    "task_index",
    "next.done",
    "action_dist_inputs",
    "observation.x",
    "final",
    "infos",
)
TEXTS = ("", "null", "pick up", 'a "b"\n\0', "no task given", "日本")
TYPED = {
    "when": (pa.timestamp("ns", "Europe/Paris"), [1_700_000_000_123_456_789, None, -5]),
    "day": (pa.date32(), [datetime.date(2024, 2, 29), None]),
    "price": (pa.decimal128(20, 4), [decimal.Decimal("1234567890123456.0001"), decimal.Decimal(0)]),
    "blob": (pa.binary(), [b"\0\xff", b"", None]),
    "ragged": (pa.list_(pa.float32()), [[], [0.1, None, float("inf")], None]),
    "record": (pa.struct({"a": pa.int8(), "b": pa.duration("ms")}), [{"a": 1, "b": 7}, {"a": None}, None]),
    "long": (pa.large_string(), list(TEXTS)),
    "task": (pa.string(), list(TEXTS)),
}


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_of(rng, options, most):
    return [options[at] for at in rng.permutation(len(options))[: rng.integers(most + 1)]]


def awkward_space(rng, depth=0):
    kind = rng.integers(2 if depth == 2 else 0, 8)
    if kind == 0:
        return DictOf(tuple((key, awkward_space(rng, depth + 1)) for key in some_of(rng, KEYS[:-1], 4)))
    if kind == 1:
        return TupleOf(tuple(awkward_space(rng, depth + 1) for _ in range(rng.integers(1, 3))))
    declared = [
        Text(0, 9, "ab"),
        Text(),
        Discrete("int64", (), 5, -2),
        make_box("float32", (2,), [-1, 0], np.inf),
    ]
    if kind == 2:
        return pick(rng, declared)
    return Tensor("uint8", pick(rng, IMAGES)) if kind == 3 else Tensor(pick(rng, DTYPES), pick(rng, SHAPES))


def values_of(rng, space, rows):
    if isinstance(space, DictOf):
        return {key: values_of(rng, member, rows) for key, member in space.members}
    if isinstance(space, TupleOf):
        return tuple(values_of(rng, member, rows) for member in space.members)
    if isinstance(space, Text):
        return np.array([pick(rng, TEXTS) for _ in range(rows)], object)
    shape, dtype = (rows, *space.shape), np.dtype(space.dtype)
    if dtype.kind == "f":
        special = rng.choice([np.nan, np.inf, -0.0, np.finfo(dtype).tiny], shape)
        return np.where(rng.random(shape) < 0.02, special, rng.normal(size=shape)).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return rng.integers(low, high, shape, dtype, endpoint=True)


def awkward_episodes(seed):
    """Every ending, finals that are known or not, breaks in the observations, and columns with gaps."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 9, rng.integers(1, 7))
    rows, lasts = int(lengths.sum()), np.cumsum(lengths) - 1
    spaces = {"obs": DictOf((("x", Tensor("int8", ())), ("y", awkward_space(rng, 1))))}
    if rng.random() < 0.7:
        spaces["obs"] = awkward_space(rng, 2)
    spaces["actions"] = pick(rng, [awkward_space(rng, 2), TupleOf((Text(), awkward_space(rng)))])
    spaces |= {name: awkward_space(rng, 2) for name in some_of(rng, EXTRAS, 3)}
    spaces |= (
        {"nest": DictOf((("x", Tensor("int8", ())), ("y", awkward_space(rng))))} if seed % 3 == 0 else {}
    )
    pool, after = values_of(rng, spaces["obs"], 2 * rows), np.arange(1, rows + 1)
    own = np.isin(after - 1, lasts) | (rng.random(rows) < pick(rng, [0, 0.2]))
    extras = {name: values_of(rng, space, rows) for name, space in list(spaces.items())[2:]}
    missing = {name: rng.random(rows) < pick(rng, [0, 0, 0.3, 1]) for name in ("rewards", *extras)}
    missing["new_obs"] = np.isin(after - 1, lasts) & (rng.random(rows) < pick(rng, [0, 0.5]))
    for name in some_of(rng, list(TYPED), 3):
        extras[name] = pa.array([pick(rng, TYPED[name][1]) for _ in range(rows)], TYPED[name][0])
    if "task" in extras and seed % 2:
        missing["task"] = rng.random(rows) < 0.5
    batch = build_episodes(
        ids=[f"{pick(rng, TEXTS)}{number}" for number in range(len(lengths))],
        lengths=lengths,
        endings=rng.integers(1, 5, len(lengths)),
        obs=map_nest(lambda leaf: leaf[:rows], pool),
        new_obs=map_nest(lambda leaf: leaf[np.where(own, rows + after - 1, after)], pool),
        actions=values_of(rng, spaces["actions"], rows),
        rewards=rng.normal(size=rows),
        extras=extras,
        missing=missing,
        spaces=spaces,
    )
    return replace(batch, spec=replace(batch.spec, actions_as_logged=seed % 5 == 0))


def table_in(folder):
    return pa.concat_tables(map(pq.read_table, sorted(folder.glob("*/*.parquet"))))


def info_of(folder):
    return json.loads((folder / "meta/info.json").read_text())


def tasks_of(folder):
    """The texts by number."""
    table = pq.read_table(folder / "meta/tasks.parquet").to_pydict()
    return dict(zip(table["task_index"], table.get("task") or table["__index_level_0__"], strict=True))
