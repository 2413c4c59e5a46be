import numpy as np
import pytest

import rollbeam as rb
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.errors import UsageError
from rollbeam.io.dataset import deletion
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.storage.location import Location
from tests.support.cli import data_files, stored_rows
from tests.support.datasets import commit, episodes, stage, write
from tests.support.upkeep import episode, everything_in, our_steps, write_log

ALICE, BOB = episode("visit-of-a", 4, "alice"), episode("b", 4, "bob")


@pytest.mark.parametrize("kind", ["local", "s3", "gcs", "azure"])
def test_after_clean_nothing_of_them_is_left_and_they_stay_deleted(stores, kind, tmp_path):
    store, logs = stores(kind), tmp_path / "logs"
    options = {"storage_options": store.direct_options}
    reading = {"where": "user IN ('alice', 'bob')", "on_error": "skip"}
    write_log(logs / "alice/1.csv", ALICE[:2] + BOB[:2], numbered=False)
    with open(logs / "alice/1.csv", "a") as log:
        log.write("visit-of-x,0.5,alice,bob,True,1\n")  # Its reward is no number, so it is listed as skipped.
    assert rb.convert(logs, store.url, **reading, **options)["skipped"] == 1
    assert b"alice" in b"".join(everything_in(store).values())

    assert rb.delete(store.url, "user = 'alice'", yes=True, **options)["steps"] == 2
    assert rb.history(store.url, **options)["versions"][-1]["origin"]["where"] == "user = ?"
    rb.clean(store.url, keep_versions=0, **options)
    assert [
        path for path, data in everything_in(store).items() if b"alice" in data or b"visit-of-a" in data
    ] == []

    assert rb.convert(logs, store.url, **reading, **options)["already_done"]
    with pytest.raises(UsageError, match=r"user IN \(\?, \?\)"):
        rb.convert(logs, store.url, where="user = 'bob'", **options)
    write_log(logs / "later/2.csv", ALICE[2:] + BOB[2:], numbered=False)
    done = rb.convert(logs, store.url, **reading, **options)
    assert done["steps"] == 2 and any(
        "Left out 2 steps of episodes that were deleted" in w for w in done["warnings"]
    )
    assert our_steps(store.url, **options) == BOB and not store.location("_staging").files()


def test_a_tag_and_a_failed_runs_file_go_too(stores):
    store = stores("local")
    rb.write(episodes([3], prefix="b"), store.url, tags={"user": "bob"})
    stage(store.url, [episodes([3], prefix="secret")], tags={"user": "alice"})
    rb.write(episodes([3], prefix="secret"), store.url, tags={"user": "alice"})
    rb.delete(store.url, "user LIKE 'alice%'", yes=True)
    rb.clean(store.url, keep_versions=0)
    assert [
        path for path, data in everything_in(store).items() if b"alice" in data or b"secret" in data
    ] == []


def test_only_the_files_that_hold_them_change_and_keep_their_place_and_encoding(tmp_path):
    for prefix in "abc":
        rb.write(episodes([2, 3], prefix=prefix), tmp_path, layout="compact", compress={"obs": "gzip:3"})
    first, _, last = data_files(tmp_path)
    rb.delete(tmp_path, "eps_id = 'b0'", yes=True)
    assert data_files(tmp_path)[::2] == [first, last]
    assert [each.ids[0] for each in rb.open_dataset(tmp_path).episodes()] == ["a0", "a1", "b1", "c0", "c1"]
    assert len({repr(file.encoding) for file in CommitLog(Location.of(tmp_path)).state.files}) == 1


def test_an_episode_without_its_beginning_is_deleted_too(tmp_path):
    write_log(tmp_path / "1.csv", BOB)
    write_log(tmp_path / "2.csv", ALICE[2:])
    for name in ("1.csv", "2.csv"):
        rb.convert(tmp_path / name, tmp_path / "data")
    assert rb.delete(tmp_path / "data", "user = 'alice' AND length > 1", yes=True)["episodes"] == 1
    assert our_steps(tmp_path / "data") == BOB


@pytest.mark.parametrize("first", ["the writer", "the deletion"])
def test_steps_that_a_writer_adds_meanwhile_go_too(tmp_path, first):
    whole = episodes([4, 4])
    rb.write(whole.filter_rows(whole.t < 2), tmp_path)
    log, where = CommitLog(Location.of(tmp_path)), Where.parse("eps_id = 'e0'")
    found, rest = deletion.select(log, where), stage(tmp_path, [whole.filter_rows(whole.t >= 2)])
    steps = [lambda: commit(tmp_path, rest), lambda: deletion.delete(log, where, found.ids, int)]
    for step in steps if first == "the writer" else reversed(steps):
        step()
    commit(tmp_path, rest)  # A runner's retry.
    assert stored_rows(tmp_path).select(["eps_id", "t"]).to_pydict() == {
        "eps_id": ["e1"] * 4,
        "t": [0, 1, 2, 3],
    }
    found = rb.inspect(tmp_path)
    assert (found["episodes"], found["open"], found["terminated"], rb.verify(tmp_path)["ok"]) == (
        1,
        0,
        1,
        True,
    )


def test_an_id_of_64_bits_is_told_from_its_neighbour(tmp_path):
    users = np.array([2**64 - 2, 2**64 - 1, 1234567890123456789, 1234567890123456790], np.uint64)
    rb.write(episodes([1] * 4, extras={"user": users}), tmp_path, max_rows_per_file=2)
    rb.delete(tmp_path, f"user IN ({users[1]}, {users[2]})", yes=True)
    assert stored_rows(tmp_path)["user"].to_pylist() == [users[0], users[3]]


def test_deleting_by_outcome_makes_an_evaluation_rough_but_deleting_by_id_does_not(tmp_path):
    def verdict(path):
        return rb.evaluate(path, "random")["ranking"][0]["verdict"]

    rb.record("CartPole-v1", data := tmp_path / "data", episodes=2000, seed=0)
    rb.delete(data, "hash < 0.2", yes=True)
    assert verdict(data)["status"] == "usable"
    rb.delete(data, "return < 20", yes=True)
    rb.convert(data, tmp_path / "copy")
    for found in map(verdict, (data, tmp_path / "copy")):
        assert found["status"] == "rough" and "return < ?" in found["reason"]


def test_repeated_episodes_can_be_deleted_as_verify_says(tmp_path):
    for batch in (episodes([2, 3]), episodes([2])):
        write(tmp_path, [batch])  # As an earlier release could.
    assert "`rollbeam delete`" in rb.verify(tmp_path)["problems"][0]
    rb.delete(tmp_path, "eps_id = 'e0'", yes=True)
    assert rb.verify(tmp_path)["ok"] and rb.inspect(tmp_path)["episodes"] == 1
