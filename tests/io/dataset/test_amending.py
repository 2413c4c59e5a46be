"""What later runs learn of stored rows: their ends, and that their numbers are not all whole."""

import json
import os
import time

import pytest

import rollbeam as rb
from tests.support.cli import stored_rows


@pytest.fixture
def convert(tmp_path):
    (tmp_path / "logs").mkdir()

    def run(name=None, rows=(), age=0, **options):
        if name is not None:
            (path := tmp_path / f"logs/{name}.jsonl").write_text(
                "".join(json.dumps(row) + "\n" for row in rows)
            )
            os.utime(path, (time.time() - age,) * 2)
        return rb.convert(tmp_path / "logs", tmp_path / "data", **options)

    return run


def steps(episode, numbers, column="step", **more):
    return [
        {"episode": episode, "obs": t, "action": 0, "reward": 1} | ({column: t} if column else {}) | more
        for t in numbers
    ]


def ends(dataset):
    rows = stored_rows(dataset).to_pylist()
    assert [row["t"] for row in rows] == [row["obs"] for row in rows] and rb.verify(dataset)["ok"]
    return "".join(
        {(False, False): ".", (True, False): "T", (False, True): "/"}.get(
            (row["terminateds"], row["truncateds"]), "?"
        )
        for row in rows
    )


@pytest.mark.parametrize("column", ["step", "sequence_number", None])
def test_an_idle_episode_is_truncated_and_opens_again_if_it_goes_on(convert, tmp_path, column):
    convert(1, steps("a", range(2), column, terminated=False), age=7200, idle_timeout="3h")
    rb.compact(tmp_path / "data", layout="compact")
    summary = convert(2, steps("b", range(2), column, terminated=False), idle_timeout="1h")
    assert (summary["timed_out"], summary["open_episodes"]) == (1, 1) and ends(tmp_path / "data") == "./.."
    rb.compact(tmp_path / "data")
    summary = convert(3, steps("a", [2], column, terminated=True), idle_timeout="1h")
    assert (summary["timed_out"], summary["open_episodes"]) == (0, 1) and ends(tmp_path / "data") == "..T.."


def test_an_episodes_own_timestamps_tell_how_long_it_has_been_idle(convert, tmp_path):
    rows = [*steps("a", [0], timestamp=time.time() - 7200), *steps("b", [0], timestamp=time.time())]
    assert convert(1, rows, idle_timeout="1h")["timed_out"] == 1 and ends(tmp_path / "data") == "/."


@pytest.mark.parametrize("column", ["step", "sequence_number", None])
def test_an_assumed_end_moves_on_with_its_episode(convert, tmp_path, column):
    convert(1, steps("a", range(2), column), done_means="terminated")
    convert(2, steps("a", range(2, 4), column), done_means="terminated")
    assert ends(tmp_path / "data") == "...T" and rb.inspect(tmp_path / "data")["episodes"] == 1


def test_done_means_ends_the_episodes_of_a_dataset_that_has_no_ends(convert, tmp_path):
    for name, numbers in enumerate([range(2), range(2, 3)]):
        convert(name, steps("a", numbers, action_prob=1) + steps(f"b{name}", [0], action_prob=1))
    (policy := tmp_path / "policy.json").write_text(json.dumps({"probs": [1.0]}))
    assert rb.evaluate(tmp_path / "data", policy, done_means="terminated")["episodes"] == 3
    rb.convert(tmp_path / "data", tmp_path / "limited", time_limit=3)
    rb.convert(tmp_path / "data", tmp_path / "ended", done_means="terminated")
    assert [ends(tmp_path / name) for name in ("data", "limited", "ended")] == [".....", "../..", "..TTT"]
    convert(done_means="truncated")
    assert ends(tmp_path / "data") == "..///"


def test_done_means_can_be_added_later_and_leaves_open_what_a_column_says_is_open(convert, tmp_path):
    convert(1, steps("a", [0], done=True) + steps("b", [0], done=False))
    assert ends(tmp_path / "data") == "?."
    convert(done_means="terminated")
    assert ends(tmp_path / "data") == "T."


@pytest.mark.parametrize("nest", [lambda value: value, lambda value: {"speed": value, "gear": 3}])
def test_whole_numbers_in_a_first_run_do_not_lock_out_fractions(convert, tmp_path, nest):
    for name, value in enumerate([1, 2.0, 0.5]):
        convert(name, [{"episode": name, "obs": nest(value), "action": value, "terminated": True}])
        assert str(stored_rows(tmp_path / "data")["actions"].type) == ("int64" if name < 2 else "double")
    assert stored_rows(tmp_path / "data")["obs"].to_pylist() == list(map(nest, [1, 2, 0.5]))
    assert rb.verify(tmp_path / "data")["ok"] and next(
        iter(rb.open_dataset(tmp_path / "data", version=1).episodes())
    )


def test_rewards_that_are_not_finite_are_reported_with_a_remedy_that_works(convert, tmp_path):
    rewards = {"a": float("nan"), "b": float("inf"), "c": 1.0}
    summary = convert(
        1, [row for name, each in rewards.items() for row in steps(name, [0], reward=each, terminated=True)]
    )
    assert summary["non_finite_rewards"] == 2
    where = summary["warnings"][0].partition('where="')[2].removesuffix('".')
    assert rb.inspect(tmp_path / "data", where=where)["episodes"] == 1
