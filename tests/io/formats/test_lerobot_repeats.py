"""Copies of a LeRobot dataset that hold its episodes under other numbers."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

import rollbeam as rb
from rollbeam.errors import DataError
from tests.support.lerobot_files import frames, write_v2, write_v3
from tests.support.sources import read_source

LENGTH = 10


def recorded(seed):
    return np.random.default_rng(seed).normal(size=(LENGTH, 2))


def robot(folder, seeds, version=3, states=recorded):
    """An episode for each seed, numbered from 0."""
    tables = [
        frames(
            number,
            LENGTH,
            observation__state=pa.array(states(seed).tolist(), pa.list_(pa.float32(), 2)),
            action=np.arange(LENGTH),
        )
        for number, seed in enumerate(seeds)
    ]
    return write_v2(folder, tables) if version == 2 else write_v3(folder, [tables], row_group_size=7)


def assert_holds(path, seeds):
    found = sorted(each.obs.tolist() for each in read_source(path).episodes)
    assert found == sorted(recorded(seed).astype(np.float32).tolist() for seed in seeds)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("rollbeam.io.formats.lerobot.reader._TASK_DECODED_BYTES", 1)


@pytest.mark.parametrize("versions", [(3, 3), (2, 2), (2, 3)])
@pytest.mark.parametrize("seeds", [[1, 2], [7, 8, 1]], ids=["pruned", "merged"])
def test_a_copy_is_refused_beside_its_original(tmp_path, versions, seeds):
    out, original = tmp_path / "out", robot(tmp_path / "in/a", [0, 1, 2], versions[0])
    copy = robot(tmp_path / "in/b", seeds, versions[1])
    with pytest.raises(DataError, match=r"in/b/.*same observations and actions as episodes of .*in/a/"):
        rb.convert(tmp_path / "in", out)
    rb.convert(original, out)
    shutil.rmtree(original)
    with pytest.raises(DataError, match=r'in/b/.*in/a/.*id_scope="file"'):
        rb.convert(copy, out)
    assert_holds(out, [0, 1, 2])
    rb.convert(copy, out, id_scope="file")
    assert_holds(out, [0, 1, 2, *seeds])


@pytest.mark.parametrize("version", [2, 3])
def test_new_episodes_and_a_datasets_own_twins_are_kept(tmp_path, version):
    out = tmp_path / "out"
    rb.convert(robot(tmp_path / "a", [0, 0, 1], version), out)
    rb.convert(robot(tmp_path / "a", [0, 0, 1, 1, 2], version), out)
    rb.convert(robot(tmp_path / "b", [3], version), out)
    assert rb.convert(shutil.move(tmp_path / "a", tmp_path / "moved"), out)["steps"] == 0
    rb.convert(robot(tmp_path / "moved", [0, 0, 1, 1, 2, 4], version), out)
    assert_holds(out, [0, 0, 1, 1, 2, 3, 4])


@pytest.mark.parametrize("states", [lambda _: np.full((LENGTH, 2), 0.5), lambda _: recorded(0).round()])
def test_episodes_that_may_be_equal_by_chance_are_kept(tmp_path, states):
    robot(tmp_path / "in/a", [0, 1], states=states)
    robot(tmp_path / "in/b", [2], states=states)
    assert rb.convert(tmp_path / "in", tmp_path / "out")["steps"] == 3 * LENGTH


def test_an_export_is_known_by_its_ids(tmp_path):
    out = tmp_path / "out"
    rb.convert(robot(tmp_path / "a", [0, 1]), out)
    rb.convert(out, tmp_path / "export", to="lerobot")
    rb.convert(tmp_path / "export", out)
    assert_holds(out, [0, 1])


def test_pruning_in_place_is_a_correction_unless_it_removes_a_file(tmp_path):
    rb.convert(robot(tmp_path / "v3", [0, 1, 2]), tmp_path / "a")
    rb.convert(robot(tmp_path / "v3", [0, 2]), tmp_path / "a", replace=True)
    assert_holds(tmp_path / "a", [0, 2])

    rb.convert(robot(tmp_path / "v2", [0, 1, 2], 2), tmp_path / "b")
    shutil.rmtree(tmp_path / "v2")
    with pytest.raises(DataError, match=r"episode_000001.*episode_000002"):
        rb.convert(robot(tmp_path / "v2", [0, 2], 2), tmp_path / "b", replace=True)
    assert_holds(tmp_path / "b", [0, 1, 2])
