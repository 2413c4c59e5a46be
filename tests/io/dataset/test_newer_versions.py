"""What a later release stored is refused whole, or read where that is safe."""

import gzip
import json

import gymnasium as gym
import pytest

import rollbeam as rb
from rollbeam.errors import DataError
from rollbeam.io.dataset.log import CHECKPOINT_EVERY, CommitLog
from rollbeam.io.steps.events.wire import parse
from rollbeam.io.storage.location import Location
from tests.support.datasets import episodes, stage, write

REFUSAL = r"00000000000000000002.json: has format version 3.*Upgrade Rollbeam"


def edit_commit(dataset, number, change):
    path = dataset / "_commits" / f"{number:020d}.json"
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def newer(tmp_path, monkeypatch):
    """It has a move to finish and a file to clean, so any writer would have something to change."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps.csv").write_text("obs,action,reward\n1,0,1\n")
    write("newer", [episodes([2], "a")])
    write("newer", [episodes([2], "b")])
    stage("newer", [episodes([2], "c")])
    first = CommitLog(Location.of("newer")).state.files[0]
    (tmp_path / "newer/data" / first.name).rename(tmp_path / "newer/_staging" / first.staged)
    edit_commit(tmp_path / "newer", 2, lambda commit: commit.update(format_version=3))
    before = contents(tmp_path)
    yield tmp_path / "newer"
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "line",
    [
        "record CartPole-v1 newer --episodes 1 --seed 0",
        "convert steps.csv newer",
        "convert newer out",
        "convert newer out --on-error skip",
        "convert newer out --to jsonl",
        "evaluate newer --policy random --output out.json",
        "train CartPole-v1 --steps 100 --checkpoints out --record newer",
        "inspect newer",
        "verify newer",
        "clean newer --older-than 0",
        "history newer",
        "compact newer",
        "delete newer --where TRUE --yes",
        "restore newer --version 1 --yes",
    ],
)
def test_every_command_refuses_and_changes_nothing(cli, newer, line):
    result = cli(*line.split())
    assert (result.status, result.out) == (1, "")
    assert f"Error: {newer}/_commits/{2:020d}.json: has format version 3" in result.err


def test_python_readers_and_writers_refuse(newer):
    with pytest.raises(DataError, match=REFUSAL):
        rb.open_dataset(newer)
    with pytest.raises(DataError, match=REFUSAL):
        rb.RecordEpisodes(gym.make("CartPole-v1"), newer)


def test_a_newer_checkpoint_is_not_trusted(tmp_path):
    for number in range(CHECKPOINT_EVERY):
        write(tmp_path, [episodes([1], f"{number}-")])
    path = tmp_path / "_commits" / "checkpoint.json.gz"
    document = json.loads(gzip.decompress(path.read_bytes())) | {"format_version": 3, "files": []}
    path.write_bytes(gzip.compress(json.dumps(document).encode()))
    assert len(CommitLog(Location.of(tmp_path)).state.files) == CHECKPOINT_EVERY
    edit_commit(tmp_path, 2, lambda commit: commit.update(format_version=3))
    with pytest.raises(DataError, match=REFUSAL):
        rb.open_dataset(tmp_path)


def test_added_keys_are_passed_over_but_a_lost_one_is_damage(tmp_path):
    def add_keys(commit):
        for part in (commit, commit["totals"], commit["files"][0], commit["files"][0]["totals"]):
            part["later"] = 1

    write(tmp_path, [episodes([3])])
    before = CommitLog(Location.of(tmp_path)).state
    edit_commit(tmp_path, 1, add_keys)
    assert CommitLog(Location.of(tmp_path)).state == before
    edit_commit(tmp_path, 1, lambda commit: commit.pop("work"))
    with pytest.raises(DataError, match=r"damaged.*work"):
        rb.open_dataset(tmp_path)


def test_an_event_may_state_its_version():
    event = {"eps_id": "a", "t": 0, "obs": 1, "actions": 0}
    assert parse(json.dumps(event | {"format_version": 1}).encode()) == ("a", 0, {"obs": 1, "actions": 0})
    with pytest.raises(DataError, match=r"format_version is 2.*Upgrade Rollbeam"):
        parse(b'{"format_version": 2, "episode": "a"}')
