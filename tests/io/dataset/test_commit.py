import json

import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.errors import DataError, StorageError
from rollbeam.io.dataset.log import CHECKPOINT_EVERY, CommitLog
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.storage.location import Location
from tests.support.cli import data_files, stored_rows
from tests.support.datasets import commit, episodes, stage, write


def test_staged_rows_are_invisible_until_committed(tmp_path):
    receipt = stage(tmp_path, [episodes([3])])
    assert not list(tmp_path.rglob("*.parquet"))
    commit(tmp_path, receipt)
    assert len(stored_rows(tmp_path)) == 3 and not list((tmp_path / "_staging").iterdir())


def test_committing_a_receipt_again_changes_nothing_and_reports_the_same(tmp_path):
    receipt = stage(tmp_path, [episodes([3])])
    first, second = commit(tmp_path, receipt, receipt), commit(tmp_path, receipt)
    assert first.totals == second.totals and first.totals.steps == 3 and not second.dropped
    assert len(stored_rows(tmp_path)) == 3


def test_a_group_that_overlaps_is_dropped_whole(tmp_path):
    first = stage(tmp_path, [episodes([3], "a")], work=["a"])
    second = stage(tmp_path, [episodes([3], "a"), episodes([2], "b")], work=["a", "b"])
    third = stage(tmp_path, [episodes([1], "c")], work=["c"])
    commit(tmp_path, first)
    assert commit(tmp_path, second, third).dropped == [second]
    assert stored_rows(tmp_path)["eps_id"].to_pylist() == ["a0"] * 3 + ["c0"]
    assert not list((tmp_path / "_staging").iterdir())


def test_losing_the_race_for_a_number_takes_the_next(tmp_path, monkeypatch):
    ours, theirs = stage(tmp_path, [episodes([3], "a")]), stage(tmp_path, [episodes([2], "b")])
    create = Location.create

    def beaten(self, data):
        monkeypatch.undo()
        commit(tmp_path, theirs)
        return create(self, data)

    monkeypatch.setattr(Location, "create", beaten)
    commit(tmp_path, ours)
    assert CommitLog(Location.of(tmp_path)).state.version == 2 and len(stored_rows(tmp_path)) == 5


def test_a_writer_recognises_its_own_commit_after_a_lost_reply(tmp_path, monkeypatch):
    create = Location.create
    monkeypatch.setattr(Location, "create", lambda self, data: create(self, data) and False)
    assert write(tmp_path, [episodes([3])]).totals.steps == 3
    assert CommitLog(Location.of(tmp_path)).state.version == 1


def test_an_interrupted_move_is_read_whole_and_finished_by_the_next_writer(tmp_path, monkeypatch):
    def refuse(self, target):
        raise StorageError("no")

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Location, "move_to", refuse)
        write(tmp_path, [episodes([3], "a")])
    assert not data_files(tmp_path)
    assert [episode.num_steps for episode in rb.open_dataset(tmp_path).episodes()] == [3]
    write(tmp_path, [episodes([2], "b")])
    assert len(stored_rows(tmp_path)) == 5


def test_an_episode_is_joined_across_commits_and_counted_once(tmp_path):
    batch = episodes([6])
    write(tmp_path, [batch.slice_rows(0, 4)])
    assert CommitLog(Location.of(tmp_path)).state.open == 1
    write(tmp_path, [batch.slice_rows(4, 6)])
    dataset = rb.open_dataset(tmp_path)
    (episode,) = dataset.episodes()
    assert dataset.num_episodes == 1 and rb.to_transitions(episode) == rb.to_transitions(batch)
    assert not CommitLog(Location.of(tmp_path)).state.open


def test_rows_numbered_from_a_stale_log_are_dropped(tmp_path):
    batch = episodes([6], ending=Ending.OPEN)
    write(tmp_path, [batch.slice_rows(0, 2)])
    slow = Committer(CommitLog(Location.of(tmp_path)), {}, planned_at=1)
    write(tmp_path, [batch.slice_rows(2, 4)])
    assert slow.commit([stage(tmp_path, [batch.slice_rows(2, 3)])]).dropped
    assert stored_rows(tmp_path)["t"].to_pylist() == [0, 1, 2, 3]


def test_the_checkpoint_is_only_a_cache(tmp_path):
    for number in range(CHECKPOINT_EVERY + 2):
        write(tmp_path, [episodes([2], f"{number}-", ending=number % 2)])
    root, checkpoint = Location.of(tmp_path), tmp_path / "_commits" / "checkpoint.json.gz"
    replayed = CommitLog(root, use_checkpoint=False).state
    assert CommitLog(root).state == replayed
    checkpoint.write_bytes(checkpoint.read_bytes()[:50])
    assert CommitLog(root).state == replayed


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "missing, but later ones exist"),
        (lambda path: path.write_text("{"), "damaged"),
        (lambda path: path.write_text(json.dumps({"format_version": 3})), "Upgrade Rollbeam"),
        (lambda path: path.write_text(path.read_text().replace("part-", "../part-")), "outside the dataset"),
    ],
)
def test_a_damaged_log_is_refused(tmp_path, damage, message):
    for prefix in "abc":
        write(tmp_path, [episodes([1], prefix)])
    damage(tmp_path / "_commits" / f"{2:020d}.json")
    with pytest.raises(DataError, match=message):
        rb.open_dataset(tmp_path)
