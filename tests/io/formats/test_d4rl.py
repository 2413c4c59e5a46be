import json
import shutil
import struct

import h5py
import numpy as np
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.episodes.infos import decode_info, encode_info
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, StorageError
from rollbeam.io.formats import hdf5, isolation
from rollbeam.io.formats.flat import infos_column
from rollbeam.io.formats.tables import survey
from rollbeam.io.sources.contract import CutShort, Notes
from rollbeam.io.storage.location import Location
from tests.support.array_files import read_damaged, write_hdf5
from tests.support.sources import read_source


def arrays(rows=7, terminals=(1,), timeouts=(4,), **changes):
    counted = np.arange(rows)
    tree = {
        "observations": np.stack([counted, -counted], axis=1).astype(np.float32),
        "actions": counted[:, None] / 2,
        "rewards": counted.astype(np.float32),
        "terminals": np.isin(counted, terminals),
        "timeouts": None if timeouts is None else np.isin(counted, timeouts),
        **changes,
    }
    return {name: value for name, value in tree.items() if value is not None}


def shapes(read):
    return [(each.num_steps, Ending(each.endings[0]).name) for each in read.episodes]


def warned(read, words):
    return any(words in warning for warning in read.notes.warnings)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.hdf5"


@pytest.mark.parametrize(
    "name", ["antmaze-umaze-v0", "hopper-medium-v0", "hopper-medium-v2", "walker2d-medium-replay-v1"]
)
def test_samples(samples, name):
    folder = samples / "d4rl" / name
    expected, read = json.loads((folder / "expected.json").read_text()), read_source(folder)
    rows = read.rows.to_pydict()
    assert (read.format, read.notes.warnings) == ("d4rl", [])
    assert [each.num_steps for each in read.episodes] == expected["episode_lengths"]
    assert sum(rows["rewards"]) == pytest.approx(expected["reward_sum"])
    assert [sum(rows["terminateds"]), sum(rows["truncateds"])] == [
        expected["terminated"],
        expected["truncated"],
    ]
    assert rows["new_obs"].count(None) == (0 if expected["has_next_observations"] else 2)
    with h5py.File(next(folder.glob("*.hdf5"))) as file:
        assert rows["obs"] == file["observations"][:].tolist()
        assert rows["actions"] == file["actions"][:].tolist()
        if "infos/action_log_probs" in file:
            assert rows["action_logp"] == file["infos/action_log_probs"][:].tolist()
        if "infos" in file:
            np.testing.assert_array_equal(
                decode_info(rows["infos"][7])["qpos"], file["infos/qpos"][7], strict=True
            )


def test_a_lost_final_observation_is_null_and_the_tail_is_open(path):
    read = read_source(write_hdf5(path, arrays()))
    assert shapes(read) == [(2, "TERMINATED"), (3, "TRUNCATED"), (2, "OPEN")]
    assert [row and row[0] for row in read.rows["new_obs"].to_pylist()] == [1, None, 3, 4, None, 6, None]
    assert read.episodes[0].spec.observation == Tensor("float32", (2,))


def test_next_observations_are_kept_even_where_they_disagree(path):
    after = arrays()["observations"] + 100
    read = read_source(write_hdf5(path, arrays(next_observations=after)))
    assert read.rows["new_obs"].to_pylist() == after.tolist()
    assert rb.convert(path, path.parent / "out")["breaks"] == 4


def test_columns_of_one_float_flags_and_other_arrays(path):
    tree = arrays(terminals=(1, 4), costs=np.arange(7.0), t=np.arange(7), metadata={"weights": np.ones(7)})
    tree |= {name: tree[name][:, None].astype(">f8") for name in ("rewards", "terminals")}
    tree["infos"] = {"action_log_probs": -np.ones((7, 1)), "seed": 3, "goal": {"x": np.arange(7)}}
    read = read_source(write_hdf5(path, tree))
    assert shapes(read) == [(2, "TERMINATED"), (3, "BOTH"), (2, "OPEN")]
    row = read.rows.to_pylist()[3]
    assert (row["rewards"], row["costs"], row["action_logp"], row["infos"]) == (3, 3, -1, '{"goal":{"x":3}}')
    assert "metadata" not in row and row["source_t"] == 3 and warned(read, "infos/seed")


def test_without_timeouts_the_time_limit_cuts(path):
    write_hdf5(path, arrays(12, terminals=(1,), timeouts=None))
    read = read_source(path)
    assert shapes(read) == [(2, "UNKNOWN"), (10, "OPEN")] and warned(read, "--time-limit")
    read = read_source(path, time_limit=4)
    assert shapes(read) == [(2, "TERMINATED"), (4, "TRUNCATED"), (4, "TRUNCATED"), (2, "OPEN")]
    assert read.rows["new_obs"].null_count == 4 and not read.notes.warnings


def test_end_flags_under_another_name_are_not_passed_over_in_silence(path):
    tree = arrays()
    tree["fell"] = tree.pop("terminals")
    assert warned(read_source(write_hdf5(path, tree)), "--map terminateds=")
    read = read_source(path, mapping={"terminateds": "fell"})
    assert shapes(read) == [(2, "TERMINATED"), (3, "TRUNCATED"), (2, "OPEN")] and not read.notes.warnings


def test_runs_of_flags_are_reported(path):
    read = read_source(write_hdf5(path, arrays(terminals=(2, 3, 4), timeouts=())))
    assert [steps for steps, _ in shapes(read)] == [3, 1, 1, 2] and warned(read, "consecutive rows")


def test_a_large_file_is_split_without_changing_its_rows(path, monkeypatch):
    monkeypatch.setattr(survey, "TASK_BYTES", 1 << 20)
    frames = np.zeros((600, 12_000), np.uint8)
    frames[:, 0] = np.arange(600) % 251
    tree = arrays(600, terminals=(9,), timeouts=None, observations=frames)
    read = read_source(write_hdf5(path, tree, compression="lzf"), time_limit=550)
    assert read.tasks > 1
    assert shapes(read) == [(10, "TERMINATED"), (550, "TRUNCATED"), (40, "OPEN")]
    assert read.episodes[1].new_obs[:, 0].tolist() == [*frames[11:560, 0], None]


def test_ids_follow_the_content(path, tmp_path):
    first = read_source(write_hdf5(path, arrays())).rows["eps_id"]
    shutil.copy(path, tmp_path / "copy.h5")
    assert read_source(tmp_path).rows["eps_id"] == first
    write_hdf5(tmp_path / "other.h5", arrays(8))
    assert len(read_source(tmp_path).episodes) == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(6)}, "rewards has 6 rows, but actions has 7"),
        ({"actions": None}, "no array has a usual name for the action"),
        ({"rewards": np.ones((7, 2))}, "is not a number"),
        ({"rewards": {"a": np.ones(7)}}, "rewards is a group"),
        ({"actions": np.ones(7, "i4,i4")}, "actions holds"),
        ({"next_observations": np.ones((7, 3))}, "column 'next_observations'.*is not float32"),
        ({"infos": h5py.ExternalLink("other.h5", "/")}, "external link"),
        (
            {"metadata": {"a": h5py.ExternalLink("b.h5", "/")}, "infos": h5py.SoftLink("/metadata/a/x")},
            "external",
        ),
        ({"infos": h5py.SoftLink("/infos")}, "contains itself"),
        ({"infos": {"up": h5py.SoftLink("/infos")}}, "contains itself"),
    ],
)
def test_bad_files_are_named(path, changes, message):
    with pytest.raises(DataError, match=f"data.hdf5.*{message}"):
        read_source(write_hdf5(path, arrays(**changes)))


def test_a_flag_that_is_neither_is_named(path):
    with pytest.raises(DataError, match="terminals is nan in row 2"):
        read_source(write_hdf5(path, arrays() | {"terminals": np.array([0, 0, np.nan, 0, 0, 0, 0])}))


def virtual(file):
    layout = h5py.VirtualLayout((7, 1), "f8")
    layout[:] = h5py.VirtualSource("other.h5", "actions", (7, 1))
    file.create_virtual_dataset("extra", layout)


def many_paths(file):
    for level in range(40):
        file[f"metadata/{level}/a"] = file[f"metadata/{level}/b"] = file.require_group(
            f"metadata/{level + 1}"
        )
    file["infos"] = file["metadata/0"]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (virtual, "virtual dataset"),
        (
            lambda file: file.create_dataset("extra", (7,), "u1", external=[("other.bin", 0, 7)]),
            "external storage",
        ),
        (lambda file: file.create_dataset("extra", (10**12,), "u1", chunks=(10,)), "declares"),
        (lambda file: file.create_dataset("extra", (7, 10**9), "u1", chunks=(1, 10)), "one row of extra"),
        (
            lambda file: file.create_dataset("extra", (7,), "u1", chunks=(10**9,), maxshape=(None,)),
            "one chunk",
        ),
        (many_paths, "10,000 members"),
    ],
)
def test_what_leaves_the_file_or_passes_a_limit_is_refused(path, add, message):
    with h5py.File(write_hdf5(path, arrays()), "a") as file:
        add(file)
    with pytest.raises(DataError, match=message):
        read_source(path)


def test_a_soft_link_inside_the_file_is_followed(path):
    tree = arrays(rewards=h5py.SoftLink("/metadata/r"), metadata={"r": np.full(7, 2.0)})
    assert read_source(write_hdf5(path, tree)).rows["rewards"].to_pylist() == [2] * 7


@pytest.mark.parametrize("size", [0, 5, 60, 3000])
def test_a_cut_file(path, size):
    path.write_bytes(write_hdf5(path, arrays()).read_bytes()[:size])
    with pytest.raises(CutShort, match=r"data\.hdf5"):
        read_source(path)


def test_a_failing_store_is_not_damage(path, monkeypatch):
    class Failing:
        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

        def seek(self, *place):
            return 10_000

        def read(self, size):
            raise StorageError("the store is down")

    monkeypatch.setattr(hdf5, "open_source", lambda location: Failing())
    with pytest.raises(StorageError, match="is down"), hdf5.open_hdf5(Location.of(path)):
        pass


def test_narrow_chunks_are_not_read_a_row_at_a_time(path, monkeypatch):
    reads, readinto = [], hdf5._Blocks.readinto
    monkeypatch.setattr(hdf5._Blocks, "readinto", lambda *given: reads.append(1) or readinto(*given))
    write_hdf5(path, {"a": np.ones((5000, 4))}, chunks=(2500, 1))
    with hdf5.open_hdf5(Location.of(path)) as root:
        assert root.member("a").read(0, 5000).sum() == 20_000
    assert 8 <= len(reads) < 50


def test_a_file_on_which_the_library_spins_is_refused(path, monkeypatch):
    names = np.array(list("abcdefg"), h5py.string_dtype())
    data = bytearray(write_hdf5(path, arrays(infos={"name": names})).read_bytes())
    assert len(read_source(path).episodes) == 3
    struct.pack_into("<QQ", data, data.index(b"GCOL") + 16, 0, 0)  # A heap entry of no size.
    path.write_bytes(data)
    monkeypatch.setattr(isolation, "STALL_SECONDS", 0.5)
    with pytest.raises(DataError, match=r"data\.hdf5: (reading made no progress|.*not readable HDF5)"):
        read_source(path)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import os; os.kill(os.getpid(), 11)", r"crashed \(SIGSEGV\)"),
        ("while True: pass", "no progress"),
        ("bytearray(3 << 30)", "over the limit"),
    ],
)
def test_a_child_that_fails_is_an_error_and_the_next_one_works(path, monkeypatch, code, message):
    monkeypatch.setattr(isolation, "STALL_SECONDS", 0.5)
    with pytest.raises(DataError, match=f"a.h5: .*{message}"):
        list(isolation.isolated("a.h5", Notes(), Runs(code)))
    monkeypatch.undo()
    assert len(read_source(write_hdf5(path, arrays())).episodes) == 3


class Runs:
    """Reaches the child as a function that runs this code, as the child cannot import a test module."""

    def __init__(self, code):
        self.code = code

    def __reduce__(self):
        return eval, (f"lambda notes: exec({self.code!r}, {{}})",)


def test_mutations(path, monkeypatch):
    monkeypatch.setattr(isolation, "STALL_SECONDS", 1.0)
    write_hdf5(path, arrays(infos={"x": np.ones((7, 2))}), compression="gzip")
    outcomes = read_damaged(path, path, 100)
    assert outcomes["read"] and outcomes["refused"]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint64", "float16", "float32", ">f8", "g"])
def test_infos_by_column_equal_infos_by_row(dtype):
    chance = np.random.default_rng(0)
    values = chance.integers(0, 200, (6, 2, 2)).astype(dtype)
    if values.dtype.kind == "f":
        values[:3] = chance.normal(size=(3, 2, 2)) * 1e-3
        values[0] = [[np.nan, np.inf], [-np.inf, -0.0]]
        values[1, 0] = np.finfo(dtype).max, np.finfo(dtype).tiny
    text = np.array(['"', "é", "\n", "", "\\", "\0"], object)
    columns = {'a"': values, "in": {"$b": values[:, 0], "text": text}, "none": {}}
    for row, found in enumerate(infos_column(columns, 6).to_pylist()):
        info = {'a"': values[row], "in": {"$b": values[row, 0], "text": text[row]}, "none": {}}
        assert repr(json.loads(found)) == repr(json.loads(encode_info(info)))
    scalars = [decode_info(found)["s"] for found in infos_column({"s": values[:, 0, 0]}, 6).to_pylist()]
    np.testing.assert_array_equal(np.array(scalars, dtype), values[:, 0, 0])
