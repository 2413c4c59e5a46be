"""Conditions over an episode's steps, and on 64-bit integers, against DuckDB's answers."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import rollbeam as rb
from rollbeam.errors import UsageError
from tests.support.datasets import episodes

BIG = 2**63 + 11
SAME_IN_SQL = {
    "any(success)": "bool_or(success)",
    "NOT all(speed > 0.1)": "NOT bool_and(speed > 0.1)",
    "last(success) AND first(speed) < 0.5": "last(success ORDER BY t) AND first(speed ORDER BY t) < 0.5",
    "any(success AND speed > 0.5) OR min(speed) > 0.4": (
        "bool_or(success AND speed > 0.5) OR min(speed) > 0.4"
    ),
    "max(speed) - min(speed) > 0.6": "max(speed) - min(speed) > 0.6",
    "sum(success) >= 2": "sum(success::INT) >= 2",
    "sum(speed * 2) > length": "sum(speed * 2) > count(*)",
    "last(speed) IS NULL": "last(speed ORDER BY t) IS NULL",
    f"who = {BIG + 1}": f"min(who) = {BIG + 1}",
    f"who <> {BIG}": f"min(who) <> {BIG}",
    f"who > {BIG} AND who - 2 < {BIG}": f"min(who) = {BIG + 1}",
    f"sum(who) = {3 * BIG}": f"sum(who) = {3 * BIG}",
    f"signed < {2**62 + 1} AND signed < who": f"min(signed) < {2**62 + 1}",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pieces of 60 episodes, written in three commits of small files."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("aggregates")
    lengths = rng.integers(1, 7, 60)
    steps, offset = lengths.sum(), np.repeat(rng.integers(0, 3, 60), lengths)
    extras = {"success": rng.random(steps) < 0.3, "speed": rng.random(steps)}
    extras |= {"who": np.uint64(BIG) + offset.astype(np.uint64), "signed": 2**62 + offset}
    batch = episodes(lengths, extras=extras, missing={"speed": rng.random(steps) < 0.2})
    for part in range(3):
        rb.write(batch.filter_rows(batch.t // 2 == part), path, max_rows_per_file=9)
    return path


@pytest.mark.parametrize(("ours", "theirs"), SAME_IN_SQL.items())
def test_the_same_episodes_as_in_sql(data, ours, theirs, tmp_path):
    query = f"SELECT eps_id FROM '{data}/data/*.parquet' GROUP BY eps_id HAVING {theirs}"
    expected = {eps_id for (eps_id,) in duckdb.sql(query).fetchall()}
    assert 0 < len(expected) < 60
    rb.convert(data / "data", tmp_path, where=ours)  # Loose files are judged as any log is.
    for dataset in (rb.open_dataset(data, where=ours), rb.open_dataset(tmp_path)):
        assert {each.ids[0] for each in dataset.episodes()} == expected


@pytest.mark.parametrize("rows", [1, 4], ids=["a file a step", "one file"])
@pytest.mark.parametrize("flags", [[False, False, False, True], [None, None, None, True]], ids=str)
@pytest.mark.parametrize("condition", ["success", "success = true", "NOT success OR length > 1"])
def test_a_bare_column_that_varies_says_so(tmp_path, rows, flags, condition):
    rb.write(episodes([4], extras={"success": pa.array(flags)}), tmp_path, max_rows_per_file=rows)
    for source in (tmp_path, tmp_path / "data"):
        with pytest.raises(
            UsageError, match=r"'success' varies within episode e0.*last\(success\).*any\(\.\.\.\)"
        ):
            rb.inspect(source, where=condition)
    assert rb.inspect(tmp_path, where="last(success)")["steps"] == 4


def test_a_value_that_only_some_rows_repeat_does_not_vary(tmp_path):
    rb.write(
        episodes([4], extras={"user": pa.array(["ann", None, None, "ann"])}), tmp_path, max_rows_per_file=2
    )
    assert rb.inspect(tmp_path, where="user = 'ann'")["steps"] == 4


@pytest.mark.parametrize(
    "condition",
    [
        "any(speed)",
        "max(length) > 1",
        "sum(1) > 1",
        "any(last(success))",
        "max(speed, 2) > 1",
        "sum(DISTINCT speed) > 1",
    ],
)
def test_what_has_no_meaning_is_refused(data, condition):
    with pytest.raises(UsageError):
        rb.open_dataset(data, where=condition)
