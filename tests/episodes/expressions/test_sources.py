import datetime

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import rollbeam as rb
from rollbeam.io.sources.discovery import folder_values
from rollbeam.io.storage.location import Location
from tests.support.cli import stored_rows
from tests.support.datasets import episodes, write
from tests.support.rllib_files import write_rows
from tests.support.sources import read_source

DAY = datetime.date(2026, 1, 31)


def save(path, *steps):
    """Each step is an id, a reward and whether it is the last."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = "".join(f"{eps_id},0,0,{reward},{last},0.5\n" for eps_id, reward, last in steps)
    path.write_text("episode,obs,action,reward,terminated,action_prob\n" + rows)


@pytest.mark.parametrize(
    ("root", "file", "values"),
    [
        ("/logs", "/logs/policy=v%202/region=eu/a.csv", {"policy": "v 2", "region": "eu"}),
        ("/logs", "/logs/2026-01-31/a.csv", {"date": DAY}),
        ("/logs", "/logs/20260131/07/a.csv", {"date": DAY, "hour": "07"}),
        ("/logs", "/logs/2026/01/31/13/a.csv", {"date": DAY, "hour": "13"}),
        ("/logs", "/logs/dt=2026-01-31/hour=9/a.csv", {"dt": "2026-01-31", "date": DAY, "hour": "9"}),
        (
            "/logs",
            "/logs/year=2026/month=1/day=31/a.csv",
            {"year": "2026", "month": "1", "day": "31", "date": DAY},
        ),
        ("/logs/date=2026-01-31", "/logs/date=2026-01-31/a.csv", {"date": DAY}),
        ("/x=1/2026-01-31/logs", "/x=1/2026-01-31/logs/a.csv", {}),
        ("/logs", "/logs/2026-02-31/run-000001-00002/12/a=b.csv", {}),
    ],
)
def test_folder_names(root, file, values):
    assert folder_values(Location(file), [Location(root)]) == values


def test_each_row_gets_its_own_files_folders(tmp_path):
    for hour, last in ((13, False), (14, True)):
        save(
            tmp_path / "tables" / "team=a" / "2026-01-31" / str(hour) / "log.csv",
            ("a", 1, last),
            (f"b{hour}", 1, True),
        )
        columns = {"eps_id": ["a"], "obs": np.zeros((1, 2)), "actions": [0], "terminateds": [last]}
        write_rows(tmp_path / "rllib" / f"hour={hour}", 0, hour, columns)
    rows = read_source(tmp_path / "tables").rows.sort_by("eps_id").to_pydict()
    assert (rows["hour"], rows["date"], rows["team"]) == (["13", "14", "13", "14"], [DAY] * 4, ["a"] * 4)
    assert read_source(tmp_path / "rllib").rows["hour"].to_pylist() == ["13", "14"]


@pytest.fixture
def logs(tmp_path):
    """Only by its last step does `a` earn more than 5, and `b` less."""
    save(tmp_path / "logs" / "2026-01-30" / "log.csv", ("a", 1, False), ("b", 9, False), ("c", 6, True))
    save(tmp_path / "logs" / "2026-01-31" / "log.csv", ("a", 7, True), ("b", -8, True), ("d", 1, True))
    return tmp_path / "logs"


@pytest.mark.parametrize(
    ("where", "steps"), [("return > 5", ["a", "a", "c"]), ("start_time >= '2026-01-31'", ["d"])]
)
@pytest.mark.parametrize("converted", [False, True])
def test_every_reader_selects_the_same(cli, logs, tmp_path, where, steps, converted):
    source = logs
    if converted:
        cli("convert", logs, source := tmp_path / "all", "--max-rows-per-file", 1)
    for name, runner in (("lanes", []), ("graph", ["--", "--runner=BundleBasedDirectRunner"])):
        assert cli("convert", source, tmp_path / name, "--where", where, *runner).status == 0
        assert stored_rows(tmp_path / name)["eps_id"].to_pylist() == steps
    for command in (["inspect"], ["evaluate", "--policy", "column:action_logp"]):
        result = cli(*command, source, "--where", where, "--json").json
        assert (result["episodes"], result["steps"]) == (len(set(steps)), len(steps))
    with beam.Pipeline(runner="FnApiRunner", argv=[]) as p:
        rows = p | rb.ReadEpisodes(source, where=where) | rb.ToTransitions()
        assert_that(rows | beam.FlatMap(lambda batch: batch["eps_id"].to_pylist()), equal_to(steps))


def test_on_a_schedule_the_rest_of_an_unselected_episode_is_no_new_episode(cli, tmp_path):
    job = ["convert", tmp_path / "logs", tmp_path / "data", "--where", "rewards > 5"]
    for hour, steps in enumerate([(9, 1), (1, 9), (1, 9)]):
        save(tmp_path / "logs" / f"{hour}.csv", *zip("ab", steps, [hour == 2] * 2, strict=True))
        assert cli(*job, "--json").json["steps"] == 1
    assert stored_rows(tmp_path / "data").select(["eps_id", "t"]).to_pydict() == {
        "eps_id": ["a"] * 3,
        "t": [0, 1, 2],
    }
    other = cli(*job[:-1], "rewards <= 5")
    assert other.status == 2 and "already converted" in other.err


def test_a_mixture_keeps_every_row_under_distinct_ids(cli, tmp_path):
    for name, reward in (("medium", 1.0), ("expert", 5.0)):
        write(
            tmp_path / name,
            [episodes([2, 3], rewards=np.full(5, reward)).slice_rows(0, 4)],
            tags={"kind": name},
        )
    job = ["convert", tmp_path / "medium", tmp_path / "expert", tmp_path / "mix", "--json"]
    assert cli(*job).json["episodes"] == 4
    write(
        tmp_path / "expert",
        [episodes([2, 3], rewards=np.full(5, 5.0)).slice_rows(4, 5)],
        tags={"kind": "expert"},
    )
    assert cli(*job).json["steps"] == 1 and cli("verify", tmp_path / "mix").status == 0

    found = cli("inspect", tmp_path / "mix", "--by", "kind", "--json").json
    by_kind = [
        (each["value"], each["episodes"], each["steps"], each["mean_return"]) for each in found["groups"]
    ]
    assert by_kind == [("expert", 2, 5, 12.5), ("medium", 2, 4, 2.0)]
    assert {"e0", "e1"} < set(stored_rows(tmp_path / "mix")["eps_id"].to_pylist())
    text = cli("inspect", tmp_path / "mix", "--by", "kind").out
    assert str(tmp_path / "expert") in text and "12.5" in text


def test_the_same_episodes_in_other_files_are_dropped_not_doubled(cli, tmp_path):
    write(tmp_path / "a", [episodes([2, 3])])
    write(tmp_path / "b", [episodes([2, 3])], layout="compact")
    result = cli("convert", tmp_path / "a", tmp_path / "b", tmp_path / "mix")
    assert "Dropped 5 steps" in result.err and rb.inspect(tmp_path / "mix")["steps"] == 5


def test_inspect_traces_a_mixture_back_to_its_policies(cli, tmp_path):
    for seed, kind in enumerate("ab"):
        cli(
            "record",
            "CartPole-v1",
            tmp_path / "data",
            "--episodes",
            3,
            "--seed",
            seed,
            "--tag",
            f"kind={kind}",
        )
    cli("convert", tmp_path / "data", tmp_path / "merged")
    text = cli("inspect", tmp_path / "merged").out
    assert "from record env=CartPole-v1 policy=random seed=1 tag kind=b" in text
    groups = cli("inspect", tmp_path / "merged", "--by", "ending", "--json").json["groups"]
    assert [(each["value"], each["episodes"]) for each in groups] == [("terminated", 6)]
    assert "no column 'knd'" in cli("inspect", tmp_path / "merged", "--by", "knd").err
