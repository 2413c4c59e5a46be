import json
import os
import shutil
import time

import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import StorageError
from rollbeam.io.dataset import appending, verification
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.dataset.writer import StagingWriter
from rollbeam.io.storage.location import Location
from tests.support.cli import data_files, stored_rows
from tests.support.datasets import commit, episodes, stage, write


def problems(cli, dataset):
    result = cli("verify", dataset, "--json")
    found = json.loads(result.out)
    assert (result.status, found["ok"]) == ((1, False) if found["problems"] else (0, True))
    return found["problems"]


def test_split_and_open_episodes_are_sound(cli, tmp_path):
    write(tmp_path, [episodes([9, 3]), episodes([5], "open", Ending.OPEN)], max_rows_per_file=4)
    assert problems(cli, tmp_path) == []
    assert "3 episodes, 17 steps" in cli("verify", tmp_path).out


def flip(path):
    content = bytearray(path.read_bytes())
    content[40] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.unlink, "missing"),
        (lambda path: os.truncate(path, 100), "has 100 bytes"),
        (flip, "checksum"),
        (lambda path: shutil.copy(path, f"{path}.copy.parquet"), "no commit names"),
    ],
)
def test_a_damaged_file_is_named(cli, tmp_path, damage, message):
    write(tmp_path, [episodes([3, 3, 3])], max_rows_per_file=3)
    path = data_files(tmp_path)[1]
    damage(path)
    (problem,) = problems(cli, tmp_path)
    assert problem.startswith(str(path)) and message in problem


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100), flip])
@pytest.mark.parametrize("remedy", ["copy", "convert"])
def test_the_remedies_for_a_damaged_file_work(cli, tmp_path, damage, remedy):
    write(data := tmp_path / "data", [episodes([3, 3, 3])], max_rows_per_file=3)
    content = (path := data_files(data)[1]).read_bytes()
    damage(path)
    assert problems(cli, data)[0].endswith(
        "with --replace, or convert the dataset into a new one with --on-error skip."
    )
    if remedy == "copy":
        path.write_bytes(content)
    else:
        assert cli("convert", data, tmp_path / "new", "--on-error", "skip", "--json").json["skipped"] == 1
        data = tmp_path / "new"
    assert problems(cli, data) == [] and len(stored_rows(data)) == (9 if remedy == "copy" else 6)


def test_a_lost_commit_is_named(cli, tmp_path):
    for prefix in "abc":
        write(tmp_path, [episodes([1], prefix)])
    (tmp_path / "_commits" / f"{2:020d}.json").unlink()
    (problem,) = problems(cli, tmp_path)
    assert f"{2:020d}.json" in problem and "convert the dataset's data/ folder into a new dataset" in problem
    assert cli("convert", tmp_path / "data", tmp_path / "new", "--json").json["steps"] == 3


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        ([(0, 3), (5, 9)], "episode e0 lacks steps 3 to 4"),
        ([(2, 9)], "episode e0 lacks steps 0 to 1"),
        ([(0, 5), (4, 9)], "episode e0 repeats step 4"),
        ([(0, 9), (0, 9)], "episode e0 repeats step 0"),
    ],
)
def test_gaps_and_repeats_are_named(cli, tmp_path, monkeypatch, cuts, message):
    monkeypatch.setattr(verification, "_PIECES_IN_MEMORY", 4)
    write(tmp_path, [episodes([2] * 20, "sound")])
    for cut in cuts:
        write(tmp_path, [episodes([9]).slice_rows(*cut)])
    gaps, damage = rb.verify(tmp_path)["gaps"], problems(cli, tmp_path)
    (named,), others = (gaps, damage) if "lacks" in message else (damage, gaps)
    assert message in named and others == []


def test_steps_after_an_end_are_named(cli, tmp_path):
    write(tmp_path, [episodes([3])])
    write(tmp_path, [episodes([9]).slice_rows(3, 5)])
    assert "goes on after its end at step 2" in problems(cli, tmp_path)[0]


def test_clean_takes_only_what_is_old_and_unreferenced(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rollbeam.io.dataset.transaction.publish", lambda log: None)
        write(tmp_path, [episodes([2], "unpublished")])
    abandoned = stage(tmp_path, [episodes([3], "abandoned")])
    for path in (tmp_path / "_staging").iterdir():
        os.utime(path, (time.time() - 2 * 86_400,) * 2)
    running = stage(tmp_path, [episodes([4], "running")])

    done = cli("clean", tmp_path, "--json").json
    assert (done["removed"], done["bytes"], done["kept"]) == (1, abandoned.files[0].bytes, 1)
    assert len(stored_rows(tmp_path)) == 2
    assert commit(tmp_path, abandoned, running).dropped == [abandoned]
    assert len(stored_rows(tmp_path)) == 6 and problems(cli, tmp_path) == []


@pytest.mark.parametrize("is_dataset", [False, True])
def test_clean_leaves_another_tools_staging_files(cli, tmp_path, is_dataset):
    if is_dataset:
        write(tmp_path, [episodes([2])])
    (tmp_path / "_staging").mkdir(exist_ok=True)
    (tmp_path / "_staging" / "upload.csv").write_text("theirs")
    before = sorted(tmp_path.rglob("*"))
    assert cli("clean", tmp_path, "--older-than", "0").status == (0 if is_dataset else 2)
    assert sorted(tmp_path.rglob("*")) == before


def test_clean_removes_the_file_that_a_killed_writer_had_open(cli, tmp_path):
    writer = StagingWriter(Location.of(tmp_path), WriteOptions.create(max_rows_per_file=2), None)
    writer.write(episodes([3], width=400_000))
    assert sorted(path.suffix for path in (tmp_path / "_staging").iterdir()) == [".partial", ".staged"]
    assert cli("clean", tmp_path, "--older-than", "0s", "--json").json["removed"] == 2
    assert not list((tmp_path / "_staging").iterdir())
    writer.discard()


@pytest.mark.parametrize(("rival", "steps"), [("twin", 3), ("clean", 0)])
def test_files_may_be_published_or_cleaned_while_their_ids_are_checked(
    cli, tmp_path, monkeypatch, rival, steps
):
    receipt, check = stage(tmp_path, [episodes([3])]), appending.episode_change
    receipt.named_ids = True

    def overtaken(*arguments):
        monkeypatch.setattr("rollbeam.io.dataset.transaction.episode_change", check)
        if rival == "twin":
            commit(tmp_path, receipt)
        else:
            cli("clean", tmp_path, "--older-than", "0s")
        return check(*arguments)

    monkeypatch.setattr("rollbeam.io.dataset.transaction.episode_change", overtaken)
    outcome = commit(tmp_path, receipt)
    assert len(outcome.dropped) == (rival == "clean")
    assert cli("verify", tmp_path, "--json").json["steps"] == steps


def test_rows_that_cannot_be_made_again_fail_loudly_after_a_clean(cli, tmp_path):
    receipt = stage(tmp_path, [episodes([3])])
    assert cli("clean", tmp_path, "--older-than", "0s", "--json").json["removed"] == 1
    with pytest.raises(StorageError, match="nothing was added"):
        Committer(CommitLog(Location.of(tmp_path)), {}).commit_all([receipt])


def test_a_commit_that_lands_while_clean_decides_keeps_its_files(cli, tmp_path, monkeypatch):
    receipt, create = stage(tmp_path, [episodes([3])]), Location.create

    def overtaken(self, data):
        monkeypatch.setattr(Location, "create", create)
        monkeypatch.setattr("rollbeam.io.dataset.transaction.publish", lambda log: None)
        commit(tmp_path, receipt)
        return create(self, data)

    monkeypatch.setattr(Location, "create", overtaken)
    assert cli("clean", tmp_path, "--older-than", "0", "--json").json["removed"] == 0
    assert len(stored_rows(tmp_path)) == 3


@pytest.mark.parametrize("arguments", [["verify"], ["clean"], ["clean", "--older-than", "5"]])
def test_bad_usage(cli, tmp_path, arguments):
    assert cli(*arguments, tmp_path).status == 2 and not list(tmp_path.iterdir())
