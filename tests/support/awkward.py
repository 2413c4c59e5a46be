"""Seeded episodes with awkward spaces, values and columns, and an exact comparison of rows."""

import datetime
import decimal

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import build_episodes, concat
from rollbeam.episodes.columns import with_nulls
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.nests import map_nest
from rollbeam.episodes.spaces import DictOf, Discrete, Tensor, Text, TupleOf, make_box

DTYPES = [
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
]
SHAPES = [(), (), (1,), (3,), (2, 3), (0,), (300,), (70, 70), (8, 9, 1), (8, 9, 3), (9, 8, 4), (4, 8, 8)]
KEYS = ["a", "b/c", "b_c", "", "0", "features", "type", "é ü", "x.y", "steps"]
TEXTS = ["", "pick up", "nul\0inside", "日本語", "long " * 40]


def random_space(rng, depth=0):
    kind = rng.integers(7 if depth < 2 else 5)
    if kind == 5:
        keys = rng.choice(KEYS, rng.integers(not depth, 4), replace=False).tolist()
        return DictOf(tuple((key, random_space(rng, depth + 1)) for key in keys))
    if kind == 6:
        return TupleOf(
            tuple(random_space(rng, depth + 1) for _ in range(rng.integers(1, 12 if depth else 3)))
        )
    shape = SHAPES[rng.integers(len(SHAPES))]
    tensor = Tensor("uint8" if kind == 0 else str(rng.choice(DTYPES)), shape)
    others = [Text(0, 200, "ab"), Discrete("int64", (), 5, -2), make_box("float32", (2,), -np.inf, [1, 2])]
    return others[rng.integers(3)] if kind == 4 else tensor


def random_values(rng, space, rows):
    """Any bits at all, so floats have NaNs with payloads and integers their extremes."""
    if isinstance(space, DictOf):
        return {key: random_values(rng, member, rows) for key, member in space.members}
    if isinstance(space, TupleOf):
        return tuple(random_values(rng, member, rows) for member in space.members)
    if isinstance(space, Text):
        return np.array(TEXTS, object)[rng.integers(len(TEXTS), size=rows)]
    if space.dtype == "bool":
        return rng.random((rows, *space.shape)) < 0.5
    raw = rng.bytes(rows * space.size * np.dtype(space.dtype).itemsize)
    return np.frombuffer(raw, space.dtype).reshape(rows, *space.shape)


def arrow_columns(rng, rows):
    """Columns of the types that tables bring along, some under names that formats use themselves."""
    choices = {
        "time": pa.array([datetime.datetime(2026, 1, 2, 3, 4, 5, 6), None], pa.timestamp("us", "UTC")),
        "day": pa.array([datetime.date(1969, 1, 2), datetime.date(2026, 3, 4)]),
        "ragged": pa.array([[0.1, 2.5, -3], [], None], pa.list_(pa.float64())),
        "blob": pa.array([b"\xff\0", b""]),
        "words": pa.array([["a", "b"], [], None]),
        "price": pa.array([decimal.Decimal("1.10"), decimal.Decimal("-2.25")]),
        "nest": pa.array([{"n": 1, "s": None}, {"n": None, "s": "x"}, None]),
        "is_last": pa.array([7, None, -1], pa.int16()),
        "observation": pa.array(["a", None, ""]),
        "action_logp": pa.array([-0.1, -2.0]),
    }
    return {name: each.take(rng.integers(len(each), size=rows)) for name, each in choices.items()}


def awkward_episodes(seed, spaces=None):
    """Whole episodes with every kind of ending, with unknown rewards and final observations, and a break."""
    rng = np.random.default_rng(seed)
    spaces = spaces or {name: random_space(rng) for name in ("obs", "actions", "state")}
    lengths = rng.integers(1, 9, 7)
    rows, lasts = int(lengths.sum()), np.cumsum(lengths) - 1
    seen = random_values(rng, spaces["obs"], rows + len(lengths) + 1)
    now = np.arange(rows) + np.repeat(np.arange(len(lengths)), lengths)
    after = np.where(np.arange(rows) == rng.integers(rows), -1, now + 1)
    extras = {name: random_values(rng, spaces[name], rows) for name in spaces.keys() - {"obs", "actions"}}
    batch = build_episodes(
        ids=[f"episode/{number} é" for number in range(len(lengths))],
        lengths=lengths,
        endings=1 + np.arange(len(lengths)) % 4,
        obs=map_nest(lambda leaf: leaf[now], seen),
        new_obs=map_nest(lambda leaf: leaf[after], seen),
        actions=random_values(rng, spaces["actions"], rows),
        rewards=rng.normal(size=rows),
        missing={"rewards": rng.random(rows) < (0, 0.3, 1)[seed % 3]}
        | {"new_obs": np.isin(np.arange(rows), lasts[rng.random(len(lasts)) < 0.5])},
        extras=extras | arrow_columns(rng, rows),
        spaces=spaces,
    )
    for name in extras if seed % 2 else ():
        batch = batch.with_column(name, with_nulls(batch.steps[name], rng.random(rows) < 0.3))
    return batch


def _bits(column):
    """Python values in which floats are their bits, since NaN equals nothing."""
    if pa.types.is_floating(column.type):
        return column.view(pa.type_for_alias(f"uint{column.type.bit_width}")).to_pylist()
    if pa.types.is_struct(column.type):
        return column.is_valid().to_pylist(), dict(
            zip(column.type.names, map(_bits, column.flatten()), strict=True)
        )
    if pa.types.is_list(column.type):
        return column.value_lengths().to_pylist(), _bits(column.flatten())
    return column.to_pylist()


def assert_same_rows(found, expected):
    """Two iterables of batches have the same episodes bit for bit, with the same columns and spaces."""
    ours, theirs = (concat(list(gathered(each, cut=False))) for each in (found, expected))
    ours, theirs = (each.take(np.argsort(each.ids)) for each in (ours, theirs))
    assert ours.schema == theirs.schema
    assert ours.ids == theirs.ids
    for name in ("first_t", "lengths", "endings"):
        assert getattr(ours, name).tolist() == getattr(theirs, name).tolist()
    for name in theirs.columns:
        assert _bits(ours.steps[name]) == _bits(theirs.steps[name]), name
