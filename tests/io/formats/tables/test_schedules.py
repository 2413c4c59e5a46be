"""Tables that arrive late or out of order. Each `obs` is the row's true `t`."""

import json
import os
import random
import time

import pytest

from rollbeam.errors import DataError
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.formats import text as streams
from rollbeam.io.storage.location import Location
from tests.support.cli import stored_rows
from tests.support.sources import read_source


class Schedule:
    def __init__(self, cli, folder):
        self.cli, self.logs, self.data = cli, folder / "logs", folder / "data"
        self.logs.mkdir()

    def write(self, name, steps, episode="a", *, base=0, column="step", end=None, busy=False, **more):
        rows = [{"episode": episode, "obs": t, "action": 0, "done": t == end, **more} for t in steps]
        lines = [json.dumps(row | ({column: row["obs"] + base} if column else {})) for row in rows]
        path = self.logs / f"{name}.jsonl"
        path.write_text("\n".join(lines) + "\n")
        os.utime(path, (time.time() - (0 if busy else 9000),) * 2)
        return path

    def convert(self, *options, source=None):
        return self.cli("convert", source or self.logs, self.data, "--min-age", "1h", "--json", *options)

    def check(self, count):
        rows = stored_rows(self.data)
        assert rows["t"].to_pylist() == rows["obs"].to_pylist()
        assert len(rows) == count
        assert self.cli("verify", self.data).status == 0


@pytest.fixture
def hourly(cli, tmp_path):
    return Schedule(cli, tmp_path)


@pytest.mark.parametrize("end", [None, 8])
def test_a_late_file_fills_its_gap_without_a_warning_of_gaps(hourly, end):
    hourly.write(0, range(3))
    hourly.write(2, range(6, 9), end=end)
    assert "shows the gaps" in hourly.convert().err
    hourly.write(1, range(3, 6))
    result = hourly.convert()
    assert result.status == 0 and "gaps" not in result.err
    hourly.check(9)


@pytest.mark.parametrize("base", [0, 1])
def test_steps_in_any_order_of_runs_land_once(hourly, base, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 150)
    rng = random.Random(base)
    runs = {(episode, t): rng.randrange(4) for episode in "abc" for t in range(12)} | {("a", 0): 0}
    for run in range(4):
        for episode in "abc":
            if steps := [t for t in range(12) if runs[episode, t] == run]:
                hourly.write(f"{episode}{run}", steps[:: -1 if run % 2 else 1], episode, base=base, end=11)
        assert hourly.convert().status == 0
    hourly.check(36)


def test_late_rows_that_have_no_place_are_refused(hourly):
    hourly.write(0, [0, 1, 2, 6, 7], end=7)
    hourly.convert()
    hourly.write(1, [2], reward=1)
    hourly.write(2, [3, 4], end=4)
    result = hourly.convert()
    assert result.status == 1 and "1.jsonl, line 1: episode a repeats step 2 with other values" in result.err
    assert "2.jsonl, line 2: episode a ends at step 4" in result.err
    assert hourly.convert("--on-error", "skip").json["skipped"] == 2
    hourly.write(3, [5, 6, 8])
    assert "3.jsonl, line 3: episode a goes on after its end" in hourly.convert().err
    summary = hourly.convert("--on-error", "skip").json
    assert (summary["steps"], summary["repeats_dropped"], summary["skipped"]) == (1, 1, 1)
    assert stored_rows(hourly.data)["t"].to_pylist() == [0, 1, 2, 3, 5, 6, 7]


def test_rows_that_fill_a_gap_do_not_end_their_episode(hourly):
    for name, steps in enumerate([[0, 2], [1]]):
        rows = "".join(f"a,{t},{t},0\n" for t in steps)
        (hourly.logs / f"{name}.csv").write_text("episode,step,obs,action\n" + rows)
        assert hourly.cli("convert", hourly.logs, hourly.data, "--done-means", "truncated").status == 0
    hourly.check(3)


def test_late_files_keep_to_what_where_decided(hourly):
    hourly.write(0, [0, 2], "b", end=2, kind="good")
    hourly.write(2, [2, 3], kind="bad")
    assert "lack their beginning" in hourly.convert("--where", "kind = 'good'").err
    hourly.write(1, [0, 1], kind="good")
    hourly.write(3, [1], "b", kind="good")
    assert hourly.convert("--where", "kind = 'good'").json["steps"] == 1
    hourly.check(3)


@pytest.mark.parametrize("by_file", [False, True])
def test_a_source_that_counts_from_0_always_does(hourly, by_file):
    for name, (steps, episode) in enumerate([([0, 1, 2], "a"), ([1, 2], "b"), ([0], "b")]):
        path = hourly.write(name, steps, episode, end=2)
        assert hourly.convert(source=path if by_file else None).status == 0
    hourly.check(6)


def test_step_1_fills_a_gap_from_another_folder(hourly, tmp_path):
    hourly.write(0, [0, 2], end=2)
    hourly.convert()
    (tmp_path / "mended").mkdir()
    hourly.write(1, [1]).rename(tmp_path / "mended" / "1.jsonl")
    assert hourly.convert(source=tmp_path / "mended").status == 0
    hourly.check(3)


def test_steps_that_look_like_a_running_count_in_a_later_run_are_not_renumbered(hourly):
    hourly.write(0, [0], end=0)
    hourly.convert()
    hourly.write(1, [0, 1], "b", end=1)
    path = hourly.write(2, [2, 3], "c", end=3)
    path.write_text((hourly.logs / "1.jsonl").read_text() + path.read_text())
    (hourly.logs / "1.jsonl").unlink()
    assert hourly.cli("convert", hourly.logs, hourly.data).status == 0
    assert stored_rows(hourly.data)["t"].to_pylist() == [0, 0, 1, 2, 3]


def test_a_first_run_that_lacks_step_0_locks_nothing_out(hourly):
    hourly.write(1, [1, 2], end=2)
    assert "counts from 1" in hourly.convert().err
    hourly.write(2, [0, 1], "b", end=1)
    assert "stored rows were changed" in hourly.convert().err
    hourly.write(0, [0])
    assert hourly.convert().json["steps"] == 1
    hourly.check(5)
    assert "step_from_1" not in stored_rows(hourly.data).column_names


def test_a_stray_step_0_does_not_renumber_a_source_that_plainly_counts_from_1(hourly, tmp_path):
    for number in range(100):
        hourly.write(number, [0, 1], f"e{number}", base=1, end=1)
    hourly.convert()
    path = hourly.write("other", [0, 1], "b", end=1)
    result = hourly.convert("--on-error", "skip")
    assert result.status == 1 and "other.jsonl, line 1" in result.err and "another folder" in result.err
    (tmp_path / "elsewhere").mkdir()
    assert hourly.convert(source=path.rename(tmp_path / "elsewhere/other.jsonl")).json["steps"] == 2
    hourly.write(100, [0, 1], "c", base=1, end=1)
    assert hourly.convert().status == 0
    hourly.check(204)


def test_a_skipped_first_row_does_not_make_a_source_count_from_1(hourly):
    path = hourly.write(0, [1, 2], end=2)
    path.write_text("{garbled\n" + path.read_text())
    result = hourly.cli("convert", hourly.logs, hourly.data, "--on-error", "skip")
    assert "Skipped 1" in result.err and "--on-error" not in result.err
    hourly.write(1, [0])
    assert hourly.convert().status == 0
    hourly.check(3)


def test_one_skipped_row_does_not_hide_that_a_source_counts_from_1(hourly):
    hourly.write(0, [0, 1], base=1, end=1)
    path = hourly.write(1, [0, 1], "b", base=1, end=1)
    path.write_text("{garbled\n" + path.read_text())
    assert "counts from 1" in hourly.cli("convert", hourly.logs, hourly.data, "--on-error", "skip").err
    hourly.check(4)


def test_a_running_count_stays_one_when_a_number_is_missing(hourly):
    first, second = hourly.write(0, [0, 1], end=1), hourly.write(1, [0, 1], "b", base=2, end=1)
    second.write_text(first.read_text() + second.read_text())
    first.unlink()
    assert "counts on" in hourly.cli("convert", hourly.logs, hourly.data).err
    hourly.write(2, [0, 1], "c", base=4, end=1)
    hourly.write(3, [0, 1], "d", base=7, end=1)
    assert hourly.convert().status == 0
    hourly.check(8)


def test_rows_that_only_their_order_numbers_are_refused_if_they_come_too_late(hourly):
    hourly.write(0, range(3), column=None)
    hourly.write(2, range(6, 9), column=None)
    hourly.convert()
    hourly.write(1, range(3, 6), column=None)
    result = hourly.convert()
    assert result.status == 1 and "1.jsonl, line 1" in result.err and "2.jsonl" in result.err
    assert "new dataset" in result.err and len(stored_rows(hourly.data)) == 6
    assert hourly.convert("--on-error", "skip").json["skipped"] == 3


@pytest.mark.parametrize("column", ["sequence_number", "timestamp"])
@pytest.mark.parametrize("runs", [1, 3])
def test_numbers_and_times_order_steps_across_files_and_runs(hourly, column, runs):
    for name, steps in enumerate([[7, 8, 4], [1, 3, 6], [0, 2, 3, 5]]):
        hourly.write(name, steps, column=column, base=1_790_000_000, end=8)
        assert runs == 1 or hourly.convert().status == 0
    assert hourly.convert().status == 0
    hourly.check(9)
    new_obs = stored_rows(hourly.data)["new_obs"].to_pylist()
    assert all(value in (None, t + 1) for t, value in enumerate(new_obs))


def test_equal_steps_within_one_second_are_no_repeats(hourly):
    rows = [
        f"a,{obs},0,2027-01-31T12:00:0{second}\n" for obs, second in [(0, 0), (0, 0), (1, 0), (1, 1), (2, 1)]
    ]
    for name, some in enumerate([rows[:4], rows[4:]]):
        (hourly.logs / f"{name}.csv").write_text("episode,obs,action,time\n" + "".join(some))
        assert hourly.cli("convert", hourly.logs, hourly.data).status == 0
    assert stored_rows(hourly.data)["obs"].to_pylist() == [0, 0, 1, 1, 2]


def test_counted_rows_wait_for_an_earlier_file_of_their_episode(hourly):
    hourly.write(0, range(3), column=None)
    path = hourly.write(1, range(3, 6), column=None, busy=True)
    path.write_text(path.read_text()[:-9])
    hourly.write(2, range(6, 9), column=None)
    hourly.write(3, range(2), "b", column=None)
    summary = hourly.convert().json
    assert (summary["waiting_sources"], summary["steps"]) == (2, 5)
    hourly.write(1, range(3, 6), column=None)
    assert hourly.convert().status == 0
    hourly.check(11)


def test_a_file_waits_for_one_that_waits(hourly):
    (hourly.logs / "1.csv").write_text('episode,obs,action\na,0,0\na,"1')
    for name, rows in [("2.csv", "a,2,0\nb,0,0"), ("3.csv", "b,1,0"), ("4.csv", "c,0,0")]:
        (hourly.logs / name).write_text(f"episode,obs,action\n{rows}")
        os.utime(hourly.logs / name, (0, time.time() - 9000))
    assert hourly.convert().json["waiting_sources"] == 3
    assert stored_rows(hourly.data)["eps_id"].to_pylist() == ["c"]


def test_folders_named_in_turn_follow_each_other_whatever_their_names(hourly):
    for name, steps in [("jan", [0, 1]), ("feb", [2, 3])]:
        (hourly.logs / name).mkdir()
        hourly.write(f"{name}/0", steps, column=None)
        assert hourly.convert(source=hourly.logs / name).status == 0
    hourly.check(4)


def test_a_skipped_last_row_keeps_its_place_for_the_next_run(hourly):
    hourly.write(0, [0, 1, None], column=None, end=3)
    hourly.write(1, [None], "b", column=None, end=1)
    assert hourly.convert("--on-error", "skip").json["skipped"] == 2

    def last_rows():
        return {
            each.last_row for each in EpisodeIndex(CommitLog(Location.of(hourly.data))).earlier(None).values()
        }

    assert last_rows() == {(str(hourly.logs / "0.jsonl"), None, 3), (str(hourly.logs / "1.jsonl"), None, 1)}
    hourly.write(2, [3], column=None, end=3)
    hourly.write(3, [1], "b", column=None, end=1)
    assert hourly.convert().status == 0
    assert stored_rows(hourly.data)["t"].to_pylist() == [0, 1, 3, 1]
    assert last_rows() == {None}


def test_several_writers_do_not_hold_each_other_up(hourly):
    for hour in range(3):
        for writer in "12":
            for busy in (0, 1):
                start = 2 * (hour + busy)
                hourly.write(f"w{writer}-{hour + busy}", [start, start + 1], writer, column=None, busy=busy)
        assert hourly.convert().json["steps"] == 4
    hourly.check(12)


def test_a_jump_from_one_run_to_the_next_gets_a_warning(hourly):
    for name, (steps, warns) in enumerate([([0, 1], False), ([2], False), ([5], True)]):
        hourly.write(name, steps, column="sequence_number")
        assert ("numbers jump" in hourly.convert().err) == warns


@pytest.mark.parametrize(
    ("base", "warns"), [*((1_790_000_000 * 1000**unit, False) for unit in range(4)), (5_000_000, True)]
)
def test_jumps_in_epoch_times_get_no_warning(hourly, base, warns):
    hourly.write(0, [0, 7, 30], column="sequence_number", base=base)
    assert any("jump" in warning for warning in read_source(hourly.logs).notes.warnings) == warns


def test_a_skipped_cell_gets_no_advice_to_skip(hourly):
    hourly.write(0, range(2))
    hourly.write(1, [2], reward="x")
    (problem,) = read_source(hourly.logs, on_error="skip").notes.skipped
    assert problem.startswith(f"{hourly.logs}/1.jsonl, line 1") and "--on-error" not in problem
    with pytest.raises(DataError, match="--on-error skip"):
        read_source(hourly.logs)
