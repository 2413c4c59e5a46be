"""Sources without episode ids that hold the same episodes, as pruned and merged copies do."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Episodes
from rollbeam.errors import DataError, Incomplete
from rollbeam.io.sources.copies import SAMPLE_SIZE, Owner, add_episodes
from tests.support import array_files, rlds_files
from tests.support.sources import read_source

LENGTH = 12
COPY = "same observations and actions as episodes of"


def states(seed):
    return np.random.default_rng(seed).normal(size=(LENGTH + 1, 2)).astype(np.float32)


def flat(seeds):
    t = np.tile(np.arange(LENGTH), len(seeds))
    obs = np.concatenate([states(seed)[:-1] for seed in seeds])
    return {"observations": obs, "actions": t % 2, "rewards": t / 2, "terminals": t == LENGTH - 1}


def table(seeds, **more):
    columns = flat(seeds)
    obs = columns.pop("observations")
    return pa.table({"obs_0": obs[:, 0], "obs_1": obs[:, 1], **columns, **more})


def d4rl(path, seeds):
    array_files.write_hdf5(path.with_suffix(".hdf5"), flat(seeds))


def robomimic(path, seeds):
    demos = {}
    for number, columns in enumerate(flat([seed]) for seed in seeds):
        demos[f"demo_{number}"] = {"obs": columns.pop("observations"), "dones": columns.pop("terminals")}
        demos[f"demo_{number}"] |= columns
    array_files.write_hdf5(path.with_suffix(".hdf5"), {"data": demos})


def npz(path, seeds):
    np.savez(path.with_suffix(".npz"), **flat(seeds))


def parquet(path, seeds, **more):
    pq.write_table(table(seeds, **more), path.with_suffix(".parquet"))


def csv(path, seeds):
    pyarrow.csv.write_csv(table(seeds), path.with_suffix(".csv"))


def minari(path, seeds, storage="hdf5"):
    shutil.rmtree(path, ignore_errors=True)
    episodes = [array_files.episode(LENGTH, observations=states(seed)) for seed in seeds]
    array_files.write_minari(path, storage, episodes, dataset_id=f"{path.name}-v0")


def minari_tables(path, seeds):
    minari(path, seeds, "arrow")


def rlds(path, seeds):
    rlds_files.write_rlds(
        path, [[rlds_files.episode(LENGTH + 1, observation=states(seed))] for seed in seeds]
    )


WRITERS = [d4rl, robomimic, npz, parquet, csv, minari, minari_tables, rlds]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_holds(path, seeds):
    found = sorted(each.obs.astype(np.float32).tolist() for each in read_source(path).episodes)
    assert found == sorted(states(seed)[:-1].tolist() for seed in seeds)


@pytest.mark.parametrize("write", WRITERS)
def test_of_two_new_sources_the_pruned_one_is_left_unread(source, out, write):
    for name, seeds in {"a": [3, 1], "b": [0, 1, 2, 3], "c": [4]}.items():
        write(source / name, seeds)
    with pytest.raises(Incomplete, match=f"in/a.*{COPY} .*in/b"):
        rb.convert(source, out)
    assert_holds(out, [0, 1, 2, 3, 4])


@pytest.mark.parametrize("write", WRITERS)
def test_a_merged_copy_is_known_after_its_original_has_gone(source, out, write):
    write(source / "a", [0, 1, 2])
    rb.convert(source, out)
    shutil.rmtree(source)
    source.mkdir()
    write(source / "b", [5, 6, 7, 8, 1])
    with pytest.raises(Incomplete, match=f'in/b.*{COPY} .*in/a.*id_scope="file"'):
        rb.convert(source, out)
    assert_holds(out, [0, 1, 2])
    rb.convert(source, out, id_scope="file")
    assert rb.convert(source, out)["steps"] == 0
    assert_holds(out, [0, 1, 2, 5, 6, 7, 8, 1])


@pytest.mark.parametrize("write", [d4rl, parquet, csv, minari, minari_tables])
def test_a_source_that_grew_is_known_by_its_old_and_new_episodes(source, out, write):
    for seeds in ([0, 1], [0, 1, 2], [0, 1, 2, 3]):
        write(source / "a", seeds)
        rb.convert(source, out)
    for seed in (0, 3):
        write(source / "b", [9, seed])
        with pytest.raises(Incomplete, match=COPY):
            rb.convert(source, out)
    assert_holds(out, [0, 1, 2, 3])


def test_a_copy_in_another_format_is_known(tmp_path, out):
    parquet(tmp_path / "a", [0, 1, 2])
    csv(tmp_path / "b", [2])
    rb.convert(tmp_path / "a.parquet", out)
    with pytest.raises(Incomplete, match=COPY):
        rb.convert(tmp_path / "b.csv", out)


@pytest.mark.parametrize("write", [npz, csv])
def test_episodes_that_a_correction_removed_may_come_again(source, out, write):
    write(source / "a", range(8))
    rb.convert(source, out)
    write(source / "a", [0, 1, 2, 3, 4, 6, 7])
    rb.convert(source, out, replace=True)
    write(source / "b", [9, 5])
    rb.convert(source, out)
    assert_holds(out, [*range(8), 9])


def test_files_with_more_episodes_than_the_sample_are_compared(source, out):
    npz(source / "a", range(8 * SAMPLE_SIZE))
    npz(source / "b", range(8 * SAMPLE_SIZE, 16 * SAMPLE_SIZE))
    assert rb.convert(source, out, workers=2)["episodes"] == 16 * SAMPLE_SIZE
    npz(source / "c", range(15 * SAMPLE_SIZE, 23 * SAMPLE_SIZE))
    with pytest.raises(Incomplete, match=f"in/c.*{COPY} .*in/b"):
        rb.convert(source, out)


def test_a_task_that_gives_equal_episodes_by_itself_is_converted(source, out):
    days = np.random.default_rng(0).integers(30, size=(4, 25)).tolist()
    for day, seeds in enumerate(days):
        npz(source / str(day), seeds)
    rb.convert(source, out)
    assert_holds(out, [seed for seeds in days for seed in seeds])


def test_one_twin_does_not_hide_a_copy(source, out):
    npz(source / "a", [0, 0, 1, 2, 3])
    npz(source / "b", [0, 1, 2, 3])
    with pytest.raises(Incomplete, match=COPY):
        rb.convert(source, out)


def test_runs_of_a_seeded_task_are_told_apart_by_their_times(source, out):
    for day in range(2):
        parquet(source / str(day), [0, 1], timestamp=86400 * day + np.arange(2 * LENGTH))
    rb.convert(source, out)
    assert_holds(out, [0, 1, 0, 1])


def test_an_evaluation_does_not_count_a_copy_as_more_evidence(source):
    for name, seeds in {"a": [0, 1, 2], "b": [1, 2]}.items():
        halves = np.full(LENGTH * len(seeds), 0.5)
        parquet(source / name, seeds, action_prob=halves)
    with pytest.raises(DataError, match=f"in/b.*{COPY} .*in/a"):
        rb.evaluate(source, "random", action_names="0,1")
    assert rb.evaluate(source, "random", action_names="0,1", id_scope="file")["episodes"] == 5


@pytest.mark.parametrize("seed", range(10))
def test_a_sample_does_not_depend_on_how_the_rows_were_cut(seed):
    chance, owner = np.random.default_rng(seed), Owner("a", "a", "0" * 16, "a")
    changes = chance.permutation(LENGTH)  # Each episode stands still after so many.
    obs = np.concatenate([states(n)[np.minimum(np.arange(LENGTH), last)] for n, last in enumerate(changes)])
    columns = flat(changes)
    batch = Episodes.from_arrays(
        obs=obs,
        actions=columns["actions"],
        rewards=columns["rewards"],
        terminated=columns["terminals"],
        ids=[f"{owner.prefix}-{number}" for number in range(LENGTH)],
    )
    whole, cut = {}, {}
    add_episodes(whole, [owner], batch)
    edges = np.unique([0, len(obs), *chance.integers(len(obs), size=20 * seed + 1)])
    for number in chance.permutation(len(edges) - 1):
        add_episodes(cut, [owner], batch.slice_rows(edges[number], edges[number + 1]))
    assert len(whole[owner].finished()) == (changes >= 8).sum()
    assert cut[owner].finished().tolist() == whole[owner].finished().tolist()
