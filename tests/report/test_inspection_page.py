import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from rich.filesize import decimal

from rollbeam.episodes.batch import Ending
from tests.report.reading import HOSTILE, chart_words, rows, words
from tests.support.cli import data_files
from tests.support.datasets import episodes, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def test_episodes_cut_over_files_count_once_and_open_ones_are_left_out(report):
    page = report([episodes([2, 5, 11]), episodes([4], "open", Ending.OPEN)], max_rows_per_file=3)
    assert "Mean 22, median 10, from 1 to 55." in words(page.figure("Return"))
    assert "Mean 6, median 5, from 2 to 11." in words(page.figure("Length"))
    assert "From every episode. Left out: 1 episode still open" in page.text
    assert rows(page.figure("actions")) == [["0", "54.5%", ""], ["1", "45.5%", ""]]  # 12 and 10 of 22


def test_a_sample_says_that_it_is_one(report, monkeypatch):
    monkeypatch.setattr("rollbeam.report.profile.SAMPLED_EPISODES", 7)
    monkeypatch.setattr("rollbeam.report.profile.SAMPLED_ACTIONS", 9)
    text = report([episodes([2] * 30)]).text
    assert "a sample of 7 of the 30 episodes" in text and "a sample of 9 of the 60 steps" in text


def test_where_and_by(report):
    batches = [episodes([2, 4, 6], "a", extras={"site": np.repeat(["x", "y", "x"], [2, 4, 6])})]
    page = report(batches, "--where", "length > 2", "--by", "site")
    assert "from 6 to 15." in words(page.figure("Return")) and "where length > 2" in page.text
    assert rows(page.section("By site")) == [["x", "15", "6", "1", ""], ["y", "6", "4", "1", ""]]
    assert "may also hold episodes that were not selected" in page.text


def test_an_empty_selection(report):
    page = report([episodes([2])], "--where", "length > 2", "--by", "length")
    assert "There are no episodes to show." in page.text and not list(page.root.iter("img"))


def test_only_open_episodes(report):
    assert "None of these episodes is whole" in report([episodes([2], ending=Ending.OPEN)]).text


def test_missing_values_are_not_zeros(report):
    absent = np.arange(6) == 1
    page = report([episodes([2, 4], missing={"rewards": absent, "actions": absent})])
    assert "from 6 to 6. Left out: 1 episode with a reward that is missing" in words(page.figure("Return"))
    assert rows(page.figure("actions")) == [["0", "60.0%", ""], ["1", "40.0%", ""]]
    assert "Left out: 1 step with no action." in page.text


@pytest.mark.parametrize(
    ("rewards", "said"),
    [
        (None, "Left out: 3 episodes"),
        ([1.7e308, -1.7e308, np.inf], "from -1.7e+308 to 1.7e+308. Left out: 1 episode"),
        ([5e-324, 0, 0], "from 0 to 4.941e-324."),
        ([0.3, 0.1 + 0.2, 0.3], "from 0.3 to 0.3."),
    ],
)
def test_awkward_returns(report, rewards, said):
    assert said in words(
        report([episodes([1, 1, 1], rewards=rewards and np.array(rewards))]).figure("Return")
    )


def test_nested_actions(report):
    arm = np.array([[0.5, -1], [1.5, np.nan], [1, -3], [1, -2]], np.float32)
    actions = {"arm": arm, "pair": (np.array([True, True, True, False]), np.array(["a", "b", "b", "b"]))}
    page = report([episodes([4], actions=actions)])
    assert "Mean 1, median 1, from 0.5 to 1.5." in words(page.figure("actions.arm[0]"))
    assert "from -3 to -1. Left out: 1 step" in words(page.figure("actions.arm[1]"))
    assert rows(page.figure("actions.pair.0")) == [["False", "25.0%", ""], ["True", "75.0%", ""]]
    assert rows(page.figure("actions.pair.1")) == [["a", "25.0%", ""], ["b", "75.0%", ""]]


def test_wide_actions_and_many_choices_are_cut_and_say_so(report):
    actions = (np.array([f"w{min(n, 25)}" for n in range(50)]), np.zeros((50, 30), bool))
    page = report([episodes([50], actions=actions)])
    shares = rows(page.figure("actions.0"))
    assert shares[0] == ["w25", "50.0%", ""] and shares[-1] == ["All others", "12.0%", ""]
    assert "the first 24 of 31 components" in page.text


def test_stored_bytes_are_those_that_duckdb_reads_from_the_footers(report, tmp_path):
    import duckdb

    obs = {"a": np.random.default_rng(0).random((40, 9)), "b": np.arange(40)}
    batch = episodes([10] * 4, obs=obs, new_obs=obs, extras={"x.y": np.arange(40.0)})
    page = report([batch], max_rows_per_file=15)
    query = "SELECT path_in_schema, sum(total_compressed_size) FROM parquet_metadata(?) GROUP BY 1"
    sizes = duckdb.connect().execute(query, [list(map(str, data_files(tmp_path / "data")))]).fetchall()
    expected = {
        path.removesuffix(", list, element").replace(", ", "."): decimal(size) for path, size in sizes
    }
    assert {name: size for name, size, *_ in rows(page.section("Bytes per column"))} == expected


def test_another_format(report, tmp_path):
    lines = ["eps_id,t,obs,actions,rewards,terminateds,truncateds"]
    lines += ["a,0,0.5,1,2.5,false,false", "a,1,0.5,1,1,true,false", "b,0,0.5,3,-1,true,false"]
    (tmp_path / "log.csv").write_text("\n".join(lines) + "\n")
    page = report(tmp_path / "log.csv")
    assert "from -1 to 3.5." in words(page.figure("Return"))
    assert "Episodes" in chart_words(page.figure("Return").find("img"))
    assert rows(page.figure("actions")) == [["1", "66.7%", ""], ["3", "33.3%", ""]]
    sizes = page.section("Bytes per column")
    assert "In memory" in words(sizes) and ["rewards", "24 bytes"] in [row[:2] for row in rows(sizes)]


def test_names_and_values_stay_text(report):
    texts, count = np.array([*HOSTILE, "bell\a\u202e"]), len(HOSTILE) + 1
    actions = {name: np.zeros(count, int) for name in HOSTILE} | {HOSTILE[3]: np.zeros(count)}
    frames = {HOSTILE[4]: np.zeros((count, 8, 8))}
    batch = episodes(
        [1] * count, HOSTILE[3], obs=frames, new_obs=None, actions=actions, extras={"<i>": texts}
    )
    page = report([batch], "--by", "<i>")
    assert {row[0] for row in rows(page.section("By <i>"))} == {*HOSTILE, r"bell\x07\u202e"}
    assert {words(title) for title in page.section("Actions").iter("h3")} == {f"actions.{n}" for n in HOSTILE}
    assert {row[0] for row in page.listed} == set(batch.ids) and f"obs.{HOSTILE[4]}: Read as" in page.text


def test_observations_are_read_only_for_the_played_episodes(cli, tmp_path, monkeypatch):
    write(tmp_path / "data", [episodes([3] * 30)], max_rows_per_file=3)
    reads, read = [], pq.ParquetFile.read_row_group

    def noted(file, group, columns, **options):
        reads.append(columns)
        return read(file, group, columns, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", noted)
    assert cli("inspect", tmp_path / "data").status == 0 and not reads
    shown = cli("inspect", tmp_path / "data", "--report", tmp_path / "r.html").out
    assert shown.endswith(f"Report: {tmp_path}/r.html\n")
    assert sum("obs" in columns for columns in reads) == 9
    assert sum("actions" in columns for columns in reads) == 30 + 9


def test_inspect_alone_imports_nothing_of_the_extra(tmp_path):
    write(tmp_path / "data", [episodes([3])])
    code = "import sys; from rollbeam.cli.main import run; print(run(sys.argv[1:]), *sys.modules)"
    command = [sys.executable, "-c", code, "inspect", tmp_path / "data"]
    status, *modules = subprocess.check_output(command, text=True).splitlines()[-1].split()
    assert status == "0" and not {"matplotlib", "jinja2", "PIL"} & set(modules)
