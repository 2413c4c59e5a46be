import datetime
import functools
import tempfile

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbeam as rb
from rollbeam.errors import UsageError
from rollbeam.io.storage.location import Location
from tests.support.datasets import episodes, write

pytestmark = pytest.mark.filterwarnings("ignore:.*No episode meets")
START = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
COUNT = 40


@functools.cache
def logged():
    """Episodes of every ending, and their facts worked out apart from Rollbeam."""
    rng = np.random.default_rng(0)
    lengths, endings = rng.integers(1, 9, COUNT), rng.integers(0, 5, COUNT)
    rewards = [rng.integers(-2, 4, length).astype(float) for length in lengths]
    kinds = [[None, "medium", "expert", "it's"][number // 10] for number in range(COUNT)]
    starts = [START + datetime.timedelta(hours=number) for number in range(COUNT)]
    # Both change within an episode, where only the first row may count.
    times = [
        start + datetime.timedelta(hours=int(t))
        for start, n in zip(starts, lengths, strict=True)
        for t in range(n)
    ]
    levels = [number // 8 + t for number in range(COUNT) for t in range(lengths[number])]
    extras = {
        "kind": pa.array(np.repeat(kinds, lengths)),
        "timestamp": pa.array(times),
        "level": pa.array(levels),
    }
    batch = episodes(lengths, endings=endings, rewards=np.concatenate(rewards), extras=extras)
    facts = {
        "eps_id": batch.ids,
        "return": [each.sum() for each in rewards],
        "length": lengths,
        "terminated": [[False, True, False, True, None][ending] for ending in endings],
        "truncated": [[False, False, True, True, None][ending] for ending in endings],
        "ending": [
            ["open", "terminated", "truncated", "terminated", "unknown"][ending] for ending in endings
        ],
        "start_time": [start.replace(tzinfo=None) for start in starts],
        "kind": kinds,
        "level": [number // 8 for number in range(COUNT)],
    }
    return batch, pa.table(facts)


@pytest.fixture(scope="module")
def datasets():
    """Whole episodes in small files; and pieces in no order, over several commits."""
    batch, rng = logged()[0], np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as cut:
        write(whole, [batch], max_rows_per_file=20)
        edges = [*range(0, batch.num_steps, 11), batch.num_steps]
        for index in rng.permutation(len(edges) - 1):
            write(cut, [batch.slice_rows(edges[index], edges[index + 1])], max_rows_per_file=6)
        yield whole, cut


COMPARISONS = st.sampled_from(["<", "<=", "=", "!=", ">", ">="])
ATOMS = st.one_of(
    st.builds(
        "{} {} {}".format, st.sampled_from(["return", "length", "level"]), COMPARISONS, st.integers(-1, 6)
    ),
    st.builds("{} {} level".format, st.sampled_from([0.5, 2, 3.0]), COMPARISONS),
    st.builds("kind {} '{}'".format, COMPARISONS, st.sampled_from(["medium", "expert", "it''s", "other"])),
    st.builds("start_time {} '2026-01-01 {:02}:00:00'".format, COMPARISONS, st.integers(0, 23)),
    st.builds("ending = '{}'".format, st.sampled_from(["open", "terminated", "truncated", "unknown"])),
    st.sampled_from(
        [
            *("terminated", "truncated", "terminated IS NULL", "truncated IS NOT TRUE", "kind IS NULL"),
            *("kind LIKE '%e%t'", "kind NOT LIKE 'm%'", "level NOT IN (0, 3)", "length BETWEEN 2 AND 4"),
            *("return / length > 0.5", "return > length - 2", "eps_id IN ('e3', 'e17')", "TRUE"),
            "start_time > TIMESTAMP '2026-01-03' - INTERVAL 20 HOUR",
        ]
    ),
)
PREDICATES = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("NOT ({})".format, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["AND", "OR"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(predicate=PREDICATES)
def test_selects_the_whole_episodes_that_duckdb_does(datasets, predicate):
    expected = duckdb.from_arrow(logged()[1]).filter(predicate).select("eps_id, length").fetchall()
    for path in datasets:
        found = [
            (episode.ids[0], episode.num_steps)
            for episode in rb.open_dataset(path, where=predicate.replace("level", "first(level)")).episodes()
        ]
        assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        ("rate = 0.1", ["e0"]),
        ("rate <= 0.1", ["e0"]),
        ("0.1 < rate", ["e1", "e2"]),
        ("rate >= 0.7 AND rate != 3", ["e1"]),
        ("rate = 0.10000000149011612", ["e0"]),
        ("exact = 0.1", ["e0"]),
        ("exact > 0.1", ["e1", "e2"]),
        ("user_id = 1234567890123456790", ["e1"]),
        ("user_id > 1234567890123456789", ["e1", "e2"]),
        ("user_id < 9999999999999999999", ["e0", "e1", "e2"]),
    ],
)
def test_numbers_are_compared_at_their_columns_precision(tmp_path, predicate, expected):
    extras = {
        "rate": np.array([0.1, 0.7, 3], np.float32),
        "exact": np.array([0.1, 0.1 + 1e-12, 3]),
        "user_id": 1234567890123456789 + np.arange(3),
    }
    write(tmp_path, [episodes([1, 1, 1], extras=extras)], max_rows_per_file=1)
    assert [each.ids[0] for each in rb.open_dataset(tmp_path, where=predicate).episodes()] == expected


def ids(path, where):
    return {episode.ids[0] for episode in rb.open_dataset(path, where=where).episodes()}


def test_the_hash_splits_episodes_the_same_way_forever(datasets, tmp_path):
    whole, cut = datasets
    test = ids(whole, "hash >= 0.8")
    assert test == ids(cut, "hash >= 0.8") and test | ids(cut, "hash < 0.8") == set(logged()[0].ids)
    assert test == {f"e{number}" for number in range(COUNT) if reference_hash(f"e{number}") >= 0.8}
    write(tmp_path, [episodes([1] * 5000)])
    assert 3900 < rb.open_dataset(tmp_path, where="hash < 0.8").num_episodes < 4100


def reference_hash(eps_id):
    def mix(state):
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    text = eps_id.encode()
    state = mix(len(text) ^ mix(0x5917 + 0x9E3779B97F4A7C15))
    for start in range(0, len(text), 8):
        state = mix(state ^ int.from_bytes(text[start : start + 8], "little"))
    return (state >> 11) / 2**53


def test_7_days_of_365_open_only_those_days_files(cli, tmp_path, monkeypatch):
    today = datetime.datetime.now(datetime.UTC)
    # A day's file has the end of one episode, a whole one, and the start of one that passes midnight.
    hours = [24 * day + hour for day in range(-365, 0) for hour in (1, 2, 22, 23, 24, 24.5)]
    times = pa.array([today + datetime.timedelta(hours=hour) for hour in hours])
    year = episodes([2, 4] * 365, extras={"timestamp": times, "action_logp": np.zeros(len(hours))})
    for day in range(365):
        write(tmp_path, [year.slice_rows(max(0, 6 * day - 2), 6 * day + 4)])
    opened, real_open = set(), Location.open
    monkeypatch.setattr(Location, "open", lambda self, **how: opened.add(self.name) or real_open(self, **how))

    last_week = "start_time >= now() - INTERVAL 7 DAY"
    assert ids(tmp_path, last_week) == set(year.ids[-14:])
    assert cli("inspect", tmp_path, "--where", last_week, "--json").json["steps"] == 7 * 6 - 2
    result = cli("evaluate", tmp_path, "--where", last_week, "--policy", "column:action_logp", "--json").json
    assert (result["episodes"], result["left_out"]) == (13, {"open": 1, "broken": 0})
    assert sorted(int(name.split("-")[1]) for name in opened if name.endswith(".parquet")) == list(
        range(359, 366)
    )


@pytest.mark.parametrize("value", [1_767_225_600, 1_767_225_600_000.0, 1_767_225_600_000_000_000])
def test_a_timestamp_may_count_from_1970_in_any_unit(tmp_path, value):
    write(tmp_path, [episodes([1, 1], extras={"timestamp": np.array([value, 3])})])
    assert ids(tmp_path, "start_time = '2026-01-01'") == {"e0"} and ids(tmp_path, "start_time IS NULL") == {
        "e1"
    }


def test_members_of_structs_and_columns_named_like_facts(tmp_path):
    extras = {"user": {"age": np.array([30, 50])}, "length": np.array([7, 9])}
    write(tmp_path, [episodes([1, 1], extras=extras)])
    assert ids(tmp_path, "user.age > 40") == ids(tmp_path, '"length" = 9 AND length = 1') == {"e1"}


@pytest.mark.parametrize(
    ("predicate", "message"),
    [
        ("", "characters of text"),
        ("return >", "not a condition"),
        ("retrun > 1", "no column 'retrun'"),
        ('kind = "expert"', "single quotes"),
        ("kind > 3", "cannot combine"),
        ("length", "not true or false"),
        ("obs > 1", "no column 'obs'"),
        ("ending = 'done'", "no ending"),
        ("start_time > 'yesterday'", "not a time"),
        ("start_time > now() - INTERVAL 1 MONTH", "units"),
        ("start_time > now() - INTERVAL 99999999999 DAY", "too large"),
        ("__import__('os').system('true')", "cannot use"),
        ("kind IN (SELECT * FROM read_csv('other.csv'))", "cannot use"),
        ("kind = read_text('other.txt')", "cannot use"),
        ("TRUE; COPY t TO 'out.csv'", "condition"),
        ("(" * 3000 + "TRUE" + ")" * 3000, "not a condition|nested too deeply"),
        ("length" + " + length" * 100 + " > 0", "nested too deeply"),
        ("length = 1 OR " * 2000 + "TRUE", "characters of text"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_not_a_plain_condition_is_refused(datasets, predicate, message):
    with pytest.raises(UsageError, match=message):
        rb.open_dataset(datasets[0], where=predicate)


def test_an_empty_selection_does_not_pass_in_silence(cli, datasets):
    with pytest.warns(UserWarning, match="No episode meets"):
        assert not list(rb.open_dataset(datasets[0], where="kind = 'exprt'").transitions())
    for command in (["inspect"], ["evaluate", "--policy", "column:level"]):
        assert "No episode meets" in cli(*command, datasets[0], "--where", "kind = 'zzz'").err


def test_start_time_needs_a_time(tmp_path):
    write(tmp_path, [episodes([1])])
    with pytest.raises(UsageError, match="timestamp or date column"):
        rb.open_dataset(tmp_path, where="start_time > now()")
