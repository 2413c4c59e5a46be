import datetime as dt
import json
import math
import pickle
import random
import re
from decimal import Decimal
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.utils.timestamp import Timestamp
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbeam as rb
from rollbeam.episodes.batch import BATCH_BYTES
from rollbeam.io.sources.contract import Notes, ReadOptions
from rollbeam.io.steps import unordered
from rollbeam.io.steps.records import Chunker, merge_places
from tests.e2e.test_examples import example
from tests.support.cli import stored_rows
from tests.support.replay import table_of
from tests.support.sources import read_source

both_engines = pytest.mark.parametrize("runner", ["FnApiRunner", "BundleBasedDirectRunner"])
NOON = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC)
BERLIN = dt.timezone(dt.timedelta(hours=1))


def pipeline(runner="FnApiRunner"):
    return beam.Pipeline(runner=runner, argv=[])


def assembled(bundles, **options):
    """The transform's passes without Beam, so that the test chooses the bundles."""
    options, notes, chunks, shares = ReadOptions(**options), Notes(), [], {}
    for bundle in bundles:
        chunker = Chunker(options.mapping)
        chunks += [chunk for element in bundle for chunk in chunker.add(element)]
        chunks += chunker.flush()
    roles = unordered.roles_of(merge_places(chunk.places for chunk in chunks), options)
    counts = unordered.merge_counts(unordered.count_steps(chunk, roles) for chunk in chunks)
    plan = pickle.loads(pickle.dumps(unordered.make_plan(roles, counts, options, notes)))
    for chunk in chunks:
        for share, part in unordered.deal(chunk, plan, notes):
            shares.setdefault(share, []).append(part)
    batches = [batch for parts in shares.values() for batch in unordered.assemble(parts, plan, notes)]
    assert len({(batch.steps.schema, batch.spec.encoded) for batch in batches}) == 1
    return batches


def sorted_rows(batches):
    return table_of(batches).sort_by([("eps_id", "ascending"), ("t", "ascending")])


def rows_of(steps, **options):
    """The rows, which must be the same from one bundle and from one for each step, in reverse."""
    together = sorted_rows(assembled([steps], **options))
    apart = sorted_rows(assembled([[step] for step in reversed(steps)], **options))
    assert apart.schema == together.schema and repr(apart.to_pydict()) == repr(
        together.to_pydict()
    )  # NaN too.
    return together


def episode(*changes):
    return [{"episode": "a", "step": t, "obs": t, "action": 0, **change} for t, change in enumerate(changes)]


def log(episodes=12, first_step=0, seed=0):
    generator = random.Random(seed)
    return [
        {
            "game": number,
            "step": first_step + t,
            "x_2": generator.random(),
            "x_10": t,
            "action": generator.randrange(3),
            "reward": generator.choice([0, 1, 0.5]),
            "propensity": generator.choice([1, 0.25]),
            "done": t == number % 4,
            "note": generator.choice([None, "007", "é"]),
            "info": {f"key{t}": [t]},
        }
        for number in range(episodes)
        for t in range(number % 4 + 1)
    ]


MAPPING = {"eps_id": "game", "obs": "x_*"}


@both_engines
def test_shuffled_steps_give_the_rows_that_convert_gives(cli, tmp_path, monkeypatch, runner):
    monkeypatch.setattr(unordered, "SHARE_BYTES", 500)
    steps, source = log(), tmp_path / "steps.jsonl"
    source.write_text("".join(json.dumps(step) + "\n" for step in steps))
    cli("convert", source, tmp_path / "file", "--map", "eps_id=game", "--map", "obs=x_*", "--time-limit", 4)
    random.Random(0).shuffle(steps)
    with pipeline(runner) as p:
        episodes = p | beam.Create(steps) | rb.AssembleEpisodes(mapping=MAPPING, time_limit=4)
        episodes | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "ours")
    rows = stored_rows(tmp_path / "ours")
    assert rows == stored_rows(tmp_path / "file")
    assert len(rows) == 30 and sum(rows["truncateds"].to_pylist()) == 3


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(0, 1), st.integers(1, 9), st.booleans())
def test_bundles_order_and_element_kinds_change_nothing(tmp_path_factory, seed, first_step, count, gaps):
    generator, source = random.Random(seed), tmp_path_factory.mktemp("log") / "steps.parquet"
    steps = [step for step in log(8, first_step, seed) if not gaps or generator.random() < 0.8]
    steps = [{name: value for name, value in step.items() if name != "info"} for step in steps]
    pq.write_table(pa.Table.from_pylist(steps), source)
    generator.shuffle(steps)
    forms = [
        lambda some: [{name: value for name, value in step.items() if value is not None} for step in some],
        lambda some: [beam.Row(**step) for step in some],
        lambda some: [pa.RecordBatch.from_pylist([step]) for step in some],
        lambda some: [pa.Table.from_pylist(some)],
    ]
    bundles = [generator.choice(forms)(steps[start::count]) for start in range(count)]
    expected = sorted_rows(read_source(source, mapping=MAPPING).episodes)
    assert sorted_rows(assembled(bundles, mapping=MAPPING)) == expected


class Step(NamedTuple):
    episode: str
    step: int
    obs: float
    action: int


def in_some_form(step):
    form = [step, beam.Row(**step._asdict()), pa.Table.from_pylist([step._asdict()])][step.step]
    return beam.window.TimestampedValue(form, step.step)


@both_engines
def test_rows_tuples_and_arrow_from_any_windows(runner):
    steps = [Step("a", 1, 1.5, 0), Step("b", 0, 7.0, 0), Step("a", 2, 2, 0), Step("a", 0, 0.5, 1)]
    with pipeline(runner) as p:
        windowed = (
            p | beam.Create(steps) | beam.Map(in_some_form) | beam.WindowInto(beam.window.FixedWindows(1))
        )
        found = windowed | rb.AssembleEpisodes() | beam.Map(lambda batch: (batch.ids, batch.obs.tolist()))
        assert_that(found, equal_to([(["a", "b"], [0.5, 1.5, 2, 7])]))


@both_engines
def test_no_steps_give_no_episodes(runner):
    with pipeline(runner) as p:
        assert_that(p | beam.Create([]) | rb.AssembleEpisodes(), equal_to([]))


def test_rows_as_bigquery_gives_them():
    first = {
        "obs": {"position": [Decimal("0.1"), Decimal("2")], "user": {"age": 30, "city": "Oslo"}},
        "reward": Decimal("0.100000000"),
        "event_time": NOON.astimezone(BERLIN),
        "price": Decimal("2"),
        "local": dt.datetime(2026, 3, 1, 13, 0, 0, 5),
        "seen": Timestamp(NOON.timestamp()),
        "day": dt.date(2026, 3, 1),
        "clock": dt.time(12, 30),
        "zoned_clock": dt.time(12, 30, tzinfo=BERLIN),
        "blob": b"\xff\x00",
        "nested": {"blob": b"\xff", "price": Decimal("1.5")},
        "items": [{"sku": "x", "price": Decimal("1.5"), "day": dt.date(2026, 3, 1)}, {"sku": None}],
        "tags": ["new", "sale"],
        "scores": [],
        "nothing": None,
    }
    second = dict.fromkeys(first) | {
        "obs": {"position": [Decimal("1"), Decimal("3")], "user": {"age": 31, "city": None}},
        "event_time": dt.datetime(2026, 3, 1, 12, 0, 1),
        "price": Decimal("19.99"),
        "items": [],
        "tags": [],
        "scores": [],
    }
    rows = rows_of(episode(first, second)).to_pydict()
    later = {"position": [1.0, 3.0], "user": {"age": 31, "city": None}}
    assert rows["obs"] == [{"position": [0.1, 2.0], "user": {"age": 30, "city": "Oslo"}}, later]
    assert rows["new_obs"] == [later, None]
    assert rows["rewards"] == [0.1, None] and rows["price"] == [2.0, 19.99]
    assert rows["timestamp"] == [NOON, NOON + dt.timedelta(seconds=1)] and rows["seen"] == [NOON, None]
    for name in ("local", "day", "clock", "blob"):
        assert rows[name] == [first[name], None]
    assert rows["zoned_clock"] == ["12:30:00+01:00", None]
    assert rows["nested"] == [{"blob": "/w==", "price": 1.5}, None]
    assert rows["items"] == ['[{"sku":"x","price":1.5,"day":"2026-03-01"},{"sku":null}]', "[]"]
    assert rows["tags"] == ['["new","sale"]', "[]"] and rows["scores"] == [[], []]
    assert "nothing" not in rows


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 2.0, 3], [None, 2.0, 3.0]),
        ([None, 2, 3], [None, 2, 3]),
        ([1, "one", True], ["1", "one", "true"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([np.float32(0.5), 2**24 + 1], [0.5, 2.0**24 + 1]),
        ([dt.date(2026, 3, 1), dt.datetime(2026, 3, 1, 5)], ["2026-03-01", "2026-03-01 05:00:00.000000"]),
        ([[1, 2], [0.5, 1]], [[1.0, 2.0], [0.5, 1.0]]),
        ([[1], [1, 2]], [[1], [1, 2]]),
        ([[1], [1.5, 2]], [[1.0], [1.5, 2.0]]),
        ([[None, None], [1, None], [1.5, 2]], [[math.nan, math.nan], [1.0, math.nan], [1.5, 2.0]]),
        ([Decimal("NaN"), Decimal(1)], [math.nan, 1.0]),
        ([bytearray(b"\xff"), b"a"], [b"\xff", b"a"]),
        ([{"a": 1}, {"b": "x"}], [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
        ([np.str_("x"), "y"], ["x", "y"]),
        ([np.datetime64("2026-03-01T05:00"), None], [dt.datetime(2026, 3, 1, 5), None]),
    ],
)
def test_a_columns_type_is_decided_over_all_bundles(values, expected):
    assert repr(rows_of(episode(*({"kept": value} for value in values)))["kept"].to_pylist()) == repr(
        expected
    )


def test_numpy_values_keep_their_types():
    frames = np.random.default_rng(0).integers(256, size=(3, 40, 40, 3), dtype=np.uint8)
    steps = [
        {"episode": np.int64(7), "t": np.int32(t), "obs": frames[t], "action": np.float32([t, 0.1])}
        | {"reward": np.float32(0.5), "terminated": np.bool_(t == 2)}
        for t in (1, 2, 0)
    ]
    (batch,) = assembled([steps[:1], steps[1:]])
    assert batch.ids == ["7"] and batch.terminated.tolist() == [True] and batch.rewards.tolist() == [0.5] * 3
    np.testing.assert_array_equal(batch.obs, frames, strict=True)
    np.testing.assert_array_equal(batch.actions, np.float32([[0, 0.1], [1, 0.1], [2, 0.1]]), strict=True)


def test_a_tuple_of_unlike_values_is_a_tuple():
    (batch,) = assembled([episode({"obs": (np.array([0.5, 1]), 3)}, {"obs": (np.array([1.5, 2]), 4)})])
    assert [member.tolist() for member in batch.obs] == [[[0.5, 1], [1.5, 2]], [3, 4]]


def test_vectors_as_text_take_the_spaces_of_an_environment():
    with pipeline() as p:
        steps = p | beam.Create(episode({"obs": "[0 1 0 0.25]"}))
        found = steps | rb.AssembleEpisodes(spaces="CartPole-v1", done_means="truncated")
        shown = found | beam.Map(lambda batch: (batch.obs.dtype.name, batch.obs.tolist(), batch.truncated[0]))
        assert_that(shown, equal_to([("float32", [[0, 1, 0, 0.25]], True)]))


@pytest.mark.parametrize(
    "times", [[-1.5, -1, 0.25], [5, 70, 900], [NOON, "2026-03-01T12:00:01Z", dt.datetime(2026, 3, 2)]]
)
def test_times_order_steps_that_have_no_number(times):
    rows = rows_of([{"episode": "a", "time": time, "obs": t, "action": 0} for t, time in enumerate(times)])
    assert rows["t"].to_pylist() == rows["obs"].to_pylist() == [0, 1, 2]
    assert rows.schema.names[-2:] == ["truncateds", "timestamp"]


@pytest.mark.parametrize("name", ["step", "sequence_number"])
def test_a_counter_that_runs_on_only_orders(name):
    rows = rows_of([{"episode": number // 2, name: number, "action": 0} for number in range(4)])
    assert rows["t"].to_pylist() == [0, 1, 0, 1] and rows["sequence_number"].to_pylist() == [0, 1, 2, 3]


def test_gaps_stay_gaps():
    rows = rows_of(episode({}, {}, {"step": 3}))
    assert rows["t"].to_pylist() == [0, 1, 3] and rows["new_obs"].to_pylist() == [1, None, None]


@pytest.mark.parametrize("more", [{}, {"done": True}])
def test_equal_rows_of_a_bandit_log_are_separate_episodes(monkeypatch, more):
    monkeypatch.setattr(unordered, "SHARE_BYTES", 100)
    batches = assembled([[{"item_id": 3, "click": 1, "propensity_score": 0.5, **more}] * 10] * 2)
    rows = table_of(batches).to_pydict()
    assert len(batches) > 1 and all(batch.whole.all() for batch in batches)
    assert len(set(rows["eps_id"])) == 20 and rows["action_logp"] == [math.log(0.5)] * 20


def test_batches_are_a_few_megabytes():
    numbers = np.random.default_rng(0).permutation(600_000)
    table = pa.table({"episode": numbers // 3, "t": numbers % 3, "obs": numbers, "action": numbers % 2})
    batches = assembled([[table]])
    assert 1 < len(batches) < 10 and max(batch.nbytes for batch in batches) <= BATCH_BYTES
    rows = table_of(batches)
    assert len(rows) == 600_000
    assert (
        rows["eps_id"].cast(pa.int64()).to_numpy() * 3 + rows["t"].to_numpy() == rows["obs"].to_numpy()
    ).all()


def unnumbered(*times):
    return [{"episode": "a", "action": n, "time": time} for n, time in enumerate(times)]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (episode({}, {}, {"step": 1}), "episode a repeats step 1 with other values. Remove"),
        (episode({}, {"done": True}, {}), "episode a goes on after its end, at step 2"),
        (episode({}, {"propensity": 2}), "the step with episode=a, step=1, column 'propensity': '2' is not"),
        (episode({}, {"episode": None}), "step=1, column 'episode': an empty cell is not an episode id"),
        (episode({}, {}, {"obs": [1, 2]}), "episode=a, step=2, column 'obs'"),
        (episode({"kept": object()}), "column 'kept': a value of type object cannot be stored"),
        ([{"episode": "a", "action": 0}] * 2, "episode a has several steps, with no step number or time"),
        (unnumbered(5, 5), "episode a has two steps at time 5, so their order cannot be known"),
        (unnumbered(5, None), "an empty cell leaves the order of the steps unknown"),
        (unnumbered("noon", "dusk"), "column 'time' is not all times or all numbers"),
        ([{"step": 0, "action": 0}], "'step' but no episode id"),
        ([{"done": False, "action": 0}], "'done' but no episode id"),
        ([{"obs": 0, "move": 0}], "no column has a usual name for the action"),
        ([("a", 0)], "a step is a tuple"),
        (episode(*({"kept": {key: 0}} for key in range(3000))), "3,000 dicts have 3,000 different keys"),
        ([{}], "a step has no columns"),
    ],
)
def test_bad_steps_are_named(steps, message):
    with pytest.raises(rb.RollbeamError, match=re.escape(message)):
        assembled([steps])


def test_messages_name_python_arguments(caplog):
    with pytest.raises(Exception, match=re.escape('mapping={"actions": "COLUMN"}.')), pipeline() as p:
        p | beam.Create([{"obs": 0, "move": 0}]) | rb.AssembleEpisodes()
    with pipeline() as p:
        p | beam.Create(episode({})) | rb.AssembleEpisodes()
    assert 'add done_means="terminated"' in caplog.text
    with pytest.raises(rb.RollbeamError, match="`time_limit` is 0"):
        rb.AssembleEpisodes(time_limit=0)
    with pytest.raises(rb.RollbeamError, match=r"colour.*no such column of ours"):
        rb.AssembleEpisodes(mapping={"colour": "x"})


def test_an_unbounded_input_is_refused():
    with pytest.raises(rb.RollbeamError, match="the input is unbounded"):
        pipeline("BundleBasedDirectRunner") | Stream().add_elements(episode({})) | rb.AssembleEpisodes()


def test_the_example_estimates_the_true_return(tmp_path):
    shown = example("existing_pipeline.py", tmp_path)
    assert float(re.search(r"Estimated return: ([\d.]+)", shown)[1]) == pytest.approx(3 * 0.8, abs=0.06)
    assert "Episodes: 2000" in shown
