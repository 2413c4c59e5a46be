import collections

import apache_beam as beam
import pyarrow.compute as pc
import pytest
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.typehints import TypeCheckError

import rollbeam as rb
from tests.support.cli import stored_rows
from tests.support.datasets import episodes

both_engines = pytest.mark.parametrize("runner", ["FnApiRunner", "BundleBasedDirectRunner"])


def pipeline(runner="FnApiRunner"):
    return beam.Pipeline(runner=runner, argv=[])


@both_engines
def test_the_main_job_in_a_users_pipeline(cli, tmp_path, runner):
    cli("record", "CartPole-v1", tmp_path / "command", "--episodes", 1100, "--seed", 0)
    expected = stored_rows(tmp_path / "command")
    with pipeline(runner) as p:
        played = p | rb.Rollout("CartPole-v1", policy="random", episodes=1100, seed=0)
        written = played | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "ours", max_rows_per_file=9000)
        result = played | rb.Evaluate({"same": "random"})
        value = result | beam.Map(lambda found: round(found["policies"][0]["estimates"]["wis"]["value"], 6))
        assert_that(value, equal_to([round(len(expected) / 1100, 6)]), label="value")
        assert_that(written | beam.Map(lambda summary: summary["steps"]), equal_to([len(expected)]))
    assert stored_rows(tmp_path / "ours") == expected

    with pipeline(runner) as p:
        shuffled = p | rb.ReadEpisodes(tmp_path / "ours") | beam.Reshuffle()
        shuffled | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "copy")
    assert stored_rows(tmp_path / "copy") == expected


@both_engines
def test_rllib_rows_in_a_users_pipeline(cli, samples, tmp_path, runner):
    source = samples / "rllib-recorded" / "pendulum_rows"
    cli("convert", source, tmp_path / "command")
    with pipeline(runner) as p:
        p | rb.ReadEpisodes(source) | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "ours")
    assert stored_rows(tmp_path / "ours") == stored_rows(tmp_path / "command")


def test_rows_may_be_changed_on_the_way_and_a_second_run_appends(tmp_path):
    def with_bonus(rows):
        return rows.append_column("bonus", pc.multiply(rows["rewards"], 2))

    for prefix in "ab":
        with pipeline() as p:
            rows = p | beam.Create([episodes([3], prefix)]) | rb.ToTransitions()
            rows | beam.Map(with_bonus) | rb.WriteTransitions(tmp_path)
    assert stored_rows(tmp_path)["bonus"].to_pylist() == [0, 2, 4] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.replace_schema_metadata(None), "lost the schema metadata"),
        (lambda rows: rows.drop_columns("t"), "no 't' column"),
        (lambda rows: rows.set_column(2, "obs", rows["t"]), "'obs' must be"),
    ],
)
def test_rows_that_no_longer_fit_are_refused(tmp_path, change, message):
    with pytest.raises(rb.RollbeamError, match=message), pipeline() as p:
        (
            p
            | beam.Create([episodes([3])])
            | rb.ToTransitions()
            | beam.Map(change)
            | rb.WriteTransitions(tmp_path)
        )
    assert not list(tmp_path.iterdir())


def test_forgetting_to_flatten_fails_while_the_graph_is_built(tmp_path):
    with pytest.raises(TypeCheckError):
        pipeline() | rb.Rollout("CartPole-v1", episodes=1) | rb.WriteTransitions(tmp_path)


@both_engines
def test_the_writer_reports_beam_metrics(tmp_path, runner):
    p = pipeline(runner)
    (
        p
        | beam.Create([episodes([3, 4])])
        | rb.ToTransitions()
        | rb.WriteTransitions(tmp_path, max_rows_per_file=4)
    )
    result = p.run()
    result.wait_until_finish()
    found = result.metrics().query(beam.metrics.MetricsFilter().with_namespace("rollbeam"))
    counts = collections.Counter()
    for counter in found["counters"]:
        counts[counter.key.metric.name] += counter.attempted
    assert (counts["rows_written"], counts["files_written"]) == (7, 2) and counts["write_microseconds"] > 0
    assert [buffered.attempted.max for buffered in found["distributions"]] == [7]
