"""`Evaluate` per window, and the whole streaming job."""

import json
import re
import runpy
import sys

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.transforms.window import FixedWindows, GlobalWindows, Sessions, SlidingWindows

import rollbeam as rb
from rollbeam.episodes.batch import concat
from rollbeam.evaluation import windows
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.storage.location import Location
from rollbeam.transforms.streaming import evaluate as evaluate_windows
from rollbeam.transforms.streaming.job import StreamJob
from tests.support import datasets
from tests.support.cli import PROJECT, stored_rows
from tests.transforms.streaming.running import (
    dead_letters,
    episode,
    event,
    pipeline,
    run,
    stored_steps,
    stream,
)


def logged(name, *lengths, logp=0.5):
    """Each step's ratio is 2, so an episode of n steps has the weight 2^n and the return n(n - 1) / 2."""
    columns = {"action_logp": np.full(sum(lengths), np.log(logp)), "new": np.zeros(sum(lengths))}
    return datasets.episodes(lengths, name, extras=columns)


def by_hand(*lengths):
    return pytest.approx(np.mean([2**n * n * (n - 1) / 2 for n in lengths]))


def figures(result):
    value = result["policies"][0]["estimates"]["is"]["value"] if result["policies"] else None
    return (*result["window"].values(), result["episodes"], value, *result["left_out"].values())


def evaluate(script, windowing, **options):
    def build(episodes):
        return episodes | beam.WindowInto(windowing, **options) | rb.Evaluate("column:new")

    return sorted((result for result, _ in run(script, build)), key=lambda result: result["window"]["start"])


def test_an_episode_counts_once_in_the_window_in_which_it_ends(monkeypatch):
    monkeypatch.setattr(evaluate_windows, "_MOST_HELD_STEPS", 600)
    long, mixed, unscorable = logged("long", 6), logged("mixed", 5), logged("nan", 2, logp=np.nan)
    script = [
        [logged("a", 2, 3), long.slice_rows(0, 2), unscorable],
        (130, [mixed.slice_rows(3, 5)]),
        65,
        (50, [logged("allowed", 4)]),
        71,
        (50, [logged("too late", 7)]),
        [long.slice_rows(2, 4), mixed.slice_rows(0, 3)],
        135,
        [long.slice_rows(4, 6), logged("b", 2), logged("headless", 3).slice_rows(1, 3)],
    ]
    results = evaluate(script, FixedWindows(60), allowed_lateness=10)
    assert list(map(figures, results)) == [
        (0, 60, 3, by_hand(2, 3, 4), 1, 1),
        (60, 120, 0, None, 2, 0),
        (120, 180, 3, by_hand(6, 5, 2), 0, 1),
    ]
    assert "episode nan0, step 0: action_logp is nan" in results[0]["warnings"][-1]
    assert "no episode became whole" in results[1]["warnings"][0]
    assert results[1].keys() == results[0].keys() and json.dumps(results, allow_nan=False)


def test_sliding_windows_each_count_an_episode_once():
    pieces = logged("p", 4)
    script = [[logged("a", 2), pieces.slice_rows(0, 1)], (40, [pieces.slice_rows(1, 4)])]
    assert list(map(figures, evaluate(script, SlidingWindows(60, 30)))) == [
        (-30, 30, 1, by_hand(2), 1, 0),
        (0, 60, 2, by_hand(2, 4), 0, 0),
        (30, 90, 1, by_hand(4), 0, 0),
    ]


@pytest.mark.faults
def test_bounded_input_can_be_evaluated_per_window(tmp_path):
    pieces = logged("p", 4)
    timed = [(pieces.slice_rows(1, 4), 70), (logged("a", 2), 0), (pieces.slice_rows(0, 1), 1)]
    with beam.Pipeline("FnApiRunner", argv=[]) as graph:
        (
            graph
            | beam.Create(timed)
            | beam.MapTuple(beam.window.TimestampedValue).with_output_types(rb.Episodes)
            | beam.WindowInto(FixedWindows(60))
            | rb.Evaluate("column:new")
            | beam.Map(lambda one: (tmp_path / f"{one['window']['start']}.json").write_text(json.dumps(one)))
        )
    found = [figures(json.loads(file.read_text())) for file in sorted(tmp_path.glob("*.json"))]
    assert found == [(0, 60, 1, by_hand(2), 1, 0), (60, 120, 1, by_hand(4), 0, 0)]


def result_of(batch, policy="column:new", **options):
    evaluator = Evaluator(EvaluationOptions.create(policy, **options))
    return windows.window_result(evaluator, windows.score(evaluator, batch), 0, 1)


def test_one_bad_episode_does_not_take_its_batch_along():
    result = result_of(concat([logged("a", 2, 3), logged("nan", 2, logp=np.nan), logged("b", 4)]))
    assert figures(result) == (0, 1, 3, by_hand(2, 3, 4), 0, 1)


def test_a_return_outside_its_range_gives_no_estimate_and_no_failure():
    result = result_of(logged("a", 2, 5), return_range=(0, 2))
    assert not result["policies"] and "outside the stated range" in result["warnings"][0]


def test_an_episode_with_a_repeated_piece_is_never_counted():
    evaluator, joining = Evaluator(EvaluationOptions.create("column:new")), windows.Joining()
    for rows in [(0, 2), (1, 3), (3, 4)]:
        ((eps_id, pieces),) = windows.score(evaluator, logged("a", 4).slice_rows(*rows))
        share = joining.add(eps_id, pieces, 0)
    assert not joining.whole and "repeats a step" in share.problem


@pytest.mark.parametrize(
    ("windowing", "options", "message"),
    [
        (beam.WindowInto(GlobalWindows()), {}, "global window never ends"),
        (beam.WindowInto(Sessions(5)), {}, "cannot use Sessions"),
        (beam.WindowInto(FixedWindows(5)), {"estimators": "dr"}, "not fitted per window"),
        (beam.WindowInto(FixedWindows(5), beam.trigger.AfterCount(1), 1), {}, "with no trigger"),
    ],
)
def test_what_cannot_work_is_refused_at_once(windowing, options, message):
    with pytest.raises(rb.RollbeamError, match=message):
        pipeline() | stream([logged("a", 1)]) | windowing | rb.Evaluate("random", **options)


def job(folder, **options):
    places = Location.of(folder / "rows"), WriteOptions(tags={"site": "x"}), Location.of(folder / "dead")
    return StreamJob("projects/my-project/subscriptions/s", *places, **options)


def test_the_job_writes_rows_dead_letters_and_a_result_for_each_window(tmp_path):
    logp = {"action_logp": np.log(0.25)}  # The random policy has 0.5.
    long, tagged = episode("long", 4, **logp), event("tagged", 0, site=5)
    odd, no_logp = event("odd", 0, True, actions=2, **logp), event("no_logp", 0, True)
    script = [
        [*episode("a", 2, **logp), *long[:2], tagged, odd, no_logp],
        20,
        70,
        [*long, *episode("b", 3, **logp)],
    ]
    options = {"policies": ("random",), "results": Location.of(tmp_path / "results"), "window_seconds": 60}
    with pipeline() as graph:
        spaces = "tests.support.envs:countdown"
        job(tmp_path, spaces=spaces, episode_timeout=10, **options).graph(graph, graph | stream(*script))
    files = sorted((tmp_path / "results").iterdir())
    assert [file.name[:16] for file in files] == ["19700101T000000Z", "19700101T000100Z"]
    assert [figures(json.loads(file.read_text())) for file in files] == [
        (0, 60, 1, by_hand(2), 1, 1),
        (60, 120, 2, by_hand(4, 3), 0, 0),
    ]
    lengths = {"a": 2, "b": 3, "long": 4, "no_logp": 1}
    assert stored_steps(tmp_path) == [(name, t) for name, length in lengths.items() for t in range(length)]
    assert set(stored_rows(tmp_path / "rows")["site"].to_pylist()) == {"x"}
    assert sorted(letter for letter, _ in dead_letters(tmp_path)) == [odd, tagged]


def test_the_job_reads_its_subscription_and_touches_no_storage_until_it_runs(tmp_path):
    graph = pipeline()
    assert not job(tmp_path).graph(graph).is_bounded
    (read,) = [part.transform for part in graph.transforms_stack[0].parts if "PubSub" in part.full_label]
    assert read._source.full_subscription == "projects/my-project/subscriptions/s" and not list(
        tmp_path.iterdir()
    )
    with pytest.raises(rb.RollbeamError, match="go together"):
        job(tmp_path, policies=("random",)).graph(pipeline())


def test_the_example_sees_the_world_change(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["stream.py", str(tmp_path)])
    runpy.run_path(str(PROJECT / "examples" / "stream.py"), run_name="__main__")
    shown = capsys.readouterr().out
    intervals = [tuple(map(float, pair)) for pair in re.findall(r"\(([\d.]+) to ([\d.]+)\)", shown)]
    (low, high), (later_low, later_high) = intervals
    assert later_low < 2 * 0.2 < later_high < low < 2 * 0.8 < high, shown
    assert len(stored_steps(tmp_path)) == len(set(stored_steps(tmp_path))) == 800
    assert [letter for letter, _ in dead_letters(tmp_path)] == [b"not an event"]
