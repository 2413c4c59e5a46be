"""The one cast, and the one type inference that files, dicts and events share."""

import json
import random
from fractions import Fraction

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rollbeam as rb
from rollbeam.episodes.coerce import cast
from tests.support.cli import stored_rows

NUMBERS = st.sampled_from(
    ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
)


def exactly(value):
    return Fraction(value) if np.isfinite(float(value)) else str(float(value))


@given(NUMBERS.flatmap(lambda dtype: arrays.arrays(dtype, 4)), NUMBERS)
def test_a_cast_marks_exactly_the_values_that_it_changes(values, dtype):
    stored, lost = cast(values, dtype)
    pairs = zip(values.tolist(), stored.tolist(), strict=True)
    assert lost.tolist() == [exactly(before) != exactly(after) for before, after in pairs]


def test_rounding_allows_all_but_overflow_and_fractions_of_integers():
    assert cast(np.array([0.1, 1e300, np.inf]), "float32", rounding=True)[1].tolist() == [False, True, False]
    assert cast(np.array([0.5, 2.0]), "int64", rounding=True)[1].tolist() == [True, False]


def whole(rng):
    return rng.randrange(5)


def real(rng):
    return rng.choice([whole(rng), rng.randrange(99) / 8 + 0.0625])


def word(rng):
    return rng.choice(["red", "grün", "b c"])


def listed(*makers):
    return lambda rng: [make(rng) for make in makers]


def keyed(**makers):
    return lambda rng: {key: make(rng) for key, make in makers.items()}


VALUES = [
    whole,
    real,
    word,
    listed(whole, whole),
    listed(real, real, whole),
    listed(listed(whole, whole), listed(whole, whole)),
    listed(whole, word),
    keyed(x10=listed(whole, whole), x9=whole, name=word),
    keyed(inner=keyed(speed=real)),
]
EXTRAS = [*VALUES, lambda rng: rng.random() < 0.5, lambda rng: 2**62 + whole(rng), listed(word, word)]
OPTIONAL = {
    "action_logp": [lambda rng: -whole(rng)],
    "infos": [keyed(lives=whole, note=word)],
    "timestamp": [
        lambda rng: 1_700_000_000 + whole(rng),
        lambda rng: 1_700_000_000 + real(rng),
        lambda rng: 1_700_000_000_000 + whole(rng),
        lambda rng: f"2026-01-31T12:00:0{whole(rng)}Z",
    ],
    "vf_preds": [whole],
    "level": EXTRAS,
    "detail": EXTRAS,
}


def random_steps(seed):
    rng = random.Random(seed)
    obs, actions = VALUES[seed % len(VALUES)], rng.choice(VALUES)
    extras = {name: rng.choice(makers) for name, makers in OPTIONAL.items() if rng.random() < 0.8}
    steps = []
    for eps_id in ("a", "b"):
        seen = [obs(rng) for _ in range(4)]
        for t in range(3):
            step = {"eps_id": eps_id, "t": t, "obs": seen[t], "actions": actions(rng), "rewards": whole(rng)}
            step |= {"new_obs": seen[t + 1], "terminateds": t == 2, "truncateds": False}
            steps.append(step | {name: make(rng) for name, make in extras.items()})
    return steps


def by_file(cli, steps, dataset):
    log = dataset.with_suffix(f".{steps[0]['eps_id']}.jsonl")
    log.write_text("".join(json.dumps(step) + "\n" for step in steps))
    assert cli("convert", log, dataset).status == 0


def by_pipeline(elements, dataset, **options):
    with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        episodes = pipeline | beam.Create(elements, reshuffle=False) | rb.AssembleEpisodes(**options)
        episodes | rb.ToTransitions() | rb.WriteTransitions(dataset)


def by_events(steps, dataset, **options):
    dead = dataset.with_suffix(".dead")
    by_pipeline([json.dumps(step).encode() for step in steps], dataset, dead_letters=dead, **options)
    assert not list(dead.glob("*.jsonl"))


def contents(dataset):
    rows = rb.open_dataset(dataset).to_arrow().read_all()
    return rows.schema, rows.schema.metadata, stored_rows(dataset).to_pylist()


@pytest.mark.parametrize("seed", range(18))
def test_the_same_steps_make_equal_datasets_by_file_by_dicts_and_by_events(cli, tmp_path, seed):
    steps = random_steps(seed)
    by_file(cli, steps, tmp_path / "file")
    by_pipeline(steps, tmp_path / "dicts")
    by_events(steps, tmp_path / "events")
    assert contents(tmp_path / "file") == contents(tmp_path / "dicts") == contents(tmp_path / "events")
    assert [row["rewards"] for row in contents(tmp_path / "file")[2]] == [step["rewards"] for step in steps]


def step(eps_id, **changes):
    fields = {"eps_id": eps_id, "t": 0, "obs": [1, 2], "actions": [0, 1], "rewards": 1, "terminateds": True}
    return fields | {"level": 3, "timestamp": 1_700_000_000} | changes


def test_a_stream_joins_a_backfill_and_keeps_later_fractions(cli, tmp_path):
    by_file(cli, [step("a")], tmp_path / "rows")
    by_events([step("b")], tmp_path / "rows")
    by_events([step("c", obs=[0.5, 2], level=3.5)], tmp_path / "rows", like=tmp_path / "rows")
    rows = stored_rows(tmp_path / "rows")
    assert rows["obs"].to_pylist() == [[1, 2], [1, 2], [0.5, 2]]
    assert rows["actions"].type.value_type == pa.int64()
    assert rows["level"].to_pylist() == [3, 3, None] and rows["level_float64"].to_pylist() == [
        None,
        None,
        3.5,
    ]
    assert {str(time) for time in rows["timestamp"].to_pylist()} == {"2023-11-14 22:13:20+00:00"}


def test_an_existing_datasets_types_win(cli, tmp_path):
    held = {"level": np.float64([0.5]), "timestamp": np.int64([7]), "vf_preds": np.int32([1])}
    first = rb.Episodes.from_arrays(
        obs=np.int16([[0, 0], [1, 1]]),
        actions=np.float32([[0, 1]]),
        rewards=[0],
        terminated=True,
        outputs=held,
    )
    with beam.Pipeline("FnApiRunner", argv=[]) as pipeline:
        pipeline | beam.Create([first]) | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "rows")
    before = contents(tmp_path / "rows")[0]
    by_file(cli, [step("x", vf_preds=2)], tmp_path / "rows")
    by_events([step("y", vf_preds=2)], tmp_path / "rows", like=tmp_path / "rows")
    schema, _, rows = contents(tmp_path / "rows")
    assert schema == before and [row["timestamp"] for row in rows] == [7, 1_700_000_000, 1_700_000_000]


def test_long_integers_in_an_observation_are_not_rounded(cli, tmp_path):
    by_file(cli, [step("a", obs=[2**60 + 1, 2])], tmp_path / "rows")
    assert stored_rows(tmp_path / "rows")["obs"].to_pylist() == [[2**60 + 1, 2]]
