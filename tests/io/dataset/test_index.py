import shutil

import numpy as np
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.io.dataset import index, sorted_rows, writer
from rollbeam.io.dataset.data_file import DataFile
from tests.support.cli import data_files
from tests.support.datasets import episodes
from tests.support.upkeep import episode, write_log


@pytest.fixture
def groups_read(monkeypatch):
    read, outlines, groups = DataFile.read_deferring, DataFile.outlines, []
    monkeypatch.setattr(DataFile, "read_deferring", lambda *given: groups.append(given[1]) or read(*given))
    monkeypatch.setattr(DataFile, "outlines", lambda *given: groups.extend(given[1]) or outlines(*given))
    return groups


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Ten commits of 100 episodes in several row groups, and an episode that lies in two more."""
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 2000)
    for module, name, value in (
        (sorted_rows, "_SMALL_ROWS", 1),
        (sorted_rows, "_GROUP_ROWS", 16),
        (index, "SEGMENT_ROWS", 80),
    ):
        monkeypatch.setattr(module, name, value)
    long = episodes([6], prefix="long")
    rb.write(long.slice_rows(0, 2), tmp_path)
    for number in range(10):
        rb.write(episodes([3] * 100, prefix=f"{number}-"), tmp_path)
    rb.write(long.slice_rows(2, 6), tmp_path)
    return tmp_path


def test_an_episode_is_fetched_from_its_own_row_groups(data, groups_read):
    dataset = rb.open_dataset(data)
    assert dataset.episode("7-93").obs.tolist() == [[93, 0], [93, 1], [93, 2]]
    assert len(groups_read) == 1 and groups_read[0] > 0
    long = dataset.episode("long0", columns=["rewards"])
    assert (long.rewards.tolist(), long.whole.tolist(), len(groups_read)) == (list(range(6)), [True], 3)
    for opened, eps_id in (
        (dataset, "absent"),
        (rb.open_dataset(data, version=3), "7-93"),
        (rb.open_dataset(data, where="length = 6"), "7-93"),
    ):
        with pytest.raises(KeyError, match=f"there is no episode '{eps_id}'"):
            opened.episode(eps_id)
    assert len(list((data / "_index").iterdir())) <= 5


@pytest.mark.parametrize("harm", ["lost", "cut", "flipped", "doubled"])
def test_it_is_only_a_cache_and_compact_rebuilds_it(data, groups_read, harm):
    for path in list((data / "_index").iterdir()):
        content = bytearray(path.read_bytes())
        content[60] ^= harm == "flipped"
        path.write_bytes(content[: -9 if harm == "cut" else None])
        shutil.copy(path, f"{path}x") if harm == "doubled" else path.unlink() if harm == "lost" else None
    dataset, ids = rb.open_dataset(data), [f"{n % 10}-{n // 10}" for n in range(0, 1000, 37)]
    assert [dataset.episode(eps_id).num_steps for eps_id in ids[:3]] == [3] * 3
    rb.compact(data, max_rows_per_file=300)
    groups_read.clear()
    assert [rb.open_dataset(data).episode(eps_id).ids for eps_id in ids] == [[eps_id] for eps_id in ids]
    assert len(groups_read) == len(ids)


def test_an_append_reads_no_stored_episode_but_those_it_continues(tmp_path, groups_read):
    for hour in range(5):
        write_log(
            tmp_path / f"logs/{hour}.csv",
            [episode(f"{hour}-{n}", 3, "ann")[0] for n in range(500)],
            numbered=False,
        )
        rb.convert(tmp_path / "logs", data := tmp_path / "data")
    commits = [path.read_text().replace(str(tmp_path), "") for path in (data / "_commits").iterdir()]
    assert max(map(len, commits)) < 2900
    for file in data_files(data)[1:]:
        file.rename(file.with_suffix(".away"))
    write_log(tmp_path / "logs/5.csv", episode("0-7", 3, "ann")[1:], numbered=False)
    groups_read.clear()
    # The new file's ids, and the group that holds the episode's start.
    assert rb.convert(tmp_path / "logs", data)["terminated"] == 1 and len(groups_read) == 2
    assert rb.open_dataset(data).episode("0-7").t.tolist() == [0, 1, 2] and rb.inspect(data)["open"] == 2499


def test_one_call_of_write_cannot_give_two_episodes_one_id(tmp_path):
    after_the_end = episodes([2], first_t=np.array([2]), ending=Ending.OPEN)
    for second, options in (
        (episodes([2], rewards=np.ones(2)), {}),
        (after_the_end, {}),
        (episodes([2]), {"to": "jsonl"}),
    ):
        with pytest.raises(rb.RollbeamError, match=r"episode e0 (repeats step|goes on after).* its own id"):
            rb.write([episodes([2]), second], tmp_path / "data", **options)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
