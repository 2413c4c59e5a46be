"""Episodes that were cut off, left open, or chosen by how they turned out."""

import re

import numpy as np
import pyarrow as pa
import pytest

from rollbeam.episodes.batch import Ending, concat
from tests.evaluation import scenarios
from tests.evaluation.cases import evaluate, logged
from tests.evaluation.scenarios import DAY, NEW_YEAR


def status(result):
    return result["ranking"][0]["status"]


@pytest.mark.parametrize("marked", [Ending.TERMINATED, Ending.UNKNOWN])
def test_episodes_that_end_with_the_log_are_counted(marked):
    case = scenarios.subscribers(np.random.default_rng(0), marked)
    times, lengths = case.episodes.column("timestamp"), case.episodes.lengths
    at_the_end = (times[case.episodes.offsets[1:] - 1] == times.max()) & (lengths > 1)
    at_the_end &= (lengths < 60) | (marked == Ending.UNKNOWN)
    result = case.result()
    assert result["cut_off"] == at_the_end.sum() and status(result) == "rough"
    shift = float(re.search(r"by about ([\d.]+)\.", result["warnings"][0])[1])
    assert shift == pytest.approx(case.logged - result["behaviour"]["value"], rel=0.4)


def test_a_discount_that_leaves_nothing_to_cut_off_leaves_it_usable():
    rng = np.random.default_rng(0)
    lengths = rng.integers(200, 400, 300)
    episodes = logged(lengths, rng.random(lengths.sum()), 0.5, endings=[Ending.TRUNCATED] * 300)
    assert (status(evaluate(episodes, gamma=0.9)), status(evaluate(episodes))) == ("usable", "rough")
    assert evaluate(episodes)["truncated"] == 300


@pytest.mark.parametrize("clock", ["the same date", "its own clock", "together"])
def test_episodes_that_only_share_their_last_time_are_not_cut_off(clock):
    rng = np.random.default_rng(0)
    lengths = np.full(1000, 5) if clock == "together" else np.minimum(rng.geometric(0.1, 1000), 5)
    episodes = logged(lengths, rng.random(lengths.sum()), 0.5)
    times = {
        "the same date": NEW_YEAR + DAY * np.repeat(rng.integers(0, 3, 1000), lengths),
        "its own clock": 0.02 * episodes.t,
        "together": NEW_YEAR + DAY * episodes.t,
    }
    result = evaluate(episodes.with_column("timestamp", pa.array(times[clock])))
    assert (result["cut_off"], status(result)) == (0, "usable")


@pytest.mark.parametrize(
    ("length", "reward", "target", "verdict"),
    [(5, 1.0, 0.5, "usable"), (5, 60.0, 0.5, "rough"), (400, 1.0, 0.5, "rough"), (5, 1.0, 1.0, "rough")],
)
def test_a_few_open_episodes_count_by_their_length_return_and_weight(length, reward, target, verdict):
    rng = np.random.default_rng(0)
    whole = logged([10] * 2000, rng.normal(1, 1, 20_000), 0.5)
    unfinished = logged([length] * 3, reward, target, endings=[Ending.OPEN] * 3, ids=list("abc"))
    assert status(evaluate(concat([whole, unfinished]))) == verdict


def test_open_episodes_count_as_those_that_lasted_as_long_ended():
    """Only episodes that last pay, and at their end. The open ones have lasted, and show no reward yet."""
    lengths = np.repeat([1, 10], [9900, 100])
    whole = logged(lengths, 0, 0.5)
    whole = whole.with_column("rewards", pa.array(1.0 * (whole.t == 9)))
    unfinished = logged([5] * 10, 0, 0.5, endings=[Ending.OPEN] * 10, ids=list("abcdefghij"))
    result = evaluate(concat([whole, unfinished]))
    assert status(result) == "rough" and "by about 0.00099" in result["warnings"][0]


@pytest.fixture
def log(tmp_path):
    """2,000 episodes of two steps, of which one is truncated."""
    rng = np.random.default_rng(0)
    rows = "".join(
        f"{n // 2},{n % 2},{rng.integers(2)},0.5,{rng.integers(3)},"
        f"{n % 2 * (n > 1)},{int(n == 1)},{n // 2 % 2}\n"
        for n in range(4000)
    )
    (tmp_path / "log.csv").write_text(f"episode,t,action,propensity,reward,terminated,truncated,shop\n{rows}")
    (tmp_path / "p.json").write_text('{"probs": [0.4, 0.6]}')
    return tmp_path / "log.csv"


def test_a_condition_on_outcomes_counts_by_what_it_leaves_out(cli, log):
    conditions = {
        "return > 0": "rough",
        "first(rewards) < 2": "rough",
        "return >= 0": "usable",
        "shop = 1": "usable",
    }
    conditions |= {"terminated": "usable", "terminated AND shop = 1": "rough"}
    assert cli("convert", log, log.with_name("data")).status == 0
    for source in (log, log.with_name("data")):
        for condition, verdict in conditions.items():
            result = cli(
                "evaluate", source, "--policy", log.with_name("p.json"), "--where", condition, "--json"
            ).json
            assert status(result) == verdict, (source, condition)


def test_a_dataset_that_was_converted_with_such_a_condition_is_rough(cli, log):
    assert cli("convert", log, log.with_name("data"), "--where", "return > 1").status == 0
    result = cli("evaluate", log.with_name("data"), "--policy", log.with_name("p.json"), "--json").json
    assert status(result) == "rough" and "'return > 1' chose episodes" in result["warnings"][0]


def test_a_stray_time_does_not_hide_the_end_of_the_log():
    case = scenarios.subscribers(np.random.default_rng(0))
    clean, times = case.result()["cut_off"], case.episodes.column("timestamp").copy()
    times[case.episodes.offsets[1:4] - 1] += 90 * DAY
    case.episodes = case.episodes.with_column("timestamp", pa.array(times))
    assert clean - 3 <= case.result()["cut_off"] <= clean


def test_a_cohort_is_cut_off_only_if_the_log_does_not_say_that_it_ended(cli, tmp_path):
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.geometric(0.2, 1000), 6)
    rows = "".join(
        f"{n},2026-03-0{t + 1},{rng.integers(2)},0.5,{rng.integers(3)},{int(t == length - 1)}\n"
        for n, length in enumerate(lengths)
        for t in range(length)
    )
    (tmp_path / "log.csv").write_text(f"episode,date,action,propensity,reward,terminated\n{rows}")
    (tmp_path / "p.json").write_text('{"probs": [0.45, 0.55]}')
    command = "evaluate", tmp_path / "log.csv", "--policy", tmp_path / "p.json", "--json"
    assert status(cli(*command).json) == "usable"
    (tmp_path / "log.csv").write_text(f"episode,date,action,propensity,reward,other\n{rows}")
    assumed = cli(*command, "--done-means", "terminated").json
    assert (status(assumed), assumed["cut_off"]) == ("rough", (lengths == 6).sum())
    assert status(cli(*command, "--done-means", "terminated", "--time-limit", 6).json) == "usable"
