import itertools
import multiprocessing
import os
import threading
import time

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import rollbeam as rb
from rollbeam.io.dataset import writer
from rollbeam.io.dataset.data_file import DataFile
from rollbeam.io.dataset.loading import shuffling
from tests.support.datasets import episodes, write

LENGTHS = [5, 30, 1, 17, 2, 9, 40, 3]
STEPS = [(f"e{number}", t) for number, length in enumerate(LENGTHS) for t in range(length)]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 150)
    write(tmp_path, [episodes(LENGTHS)], max_rows_per_file=25, layout="compact")
    return tmp_path


def steps_of(batches):
    return [step for batch in batches for step in zip(batch["eps_id"], batch["t"].tolist(), strict=True)]


@pytest.mark.parametrize("where", [None, "length > 4"])
@pytest.mark.parametrize("count", [1, 3, 7, 200])
def test_shards_hold_everything_once_whatever_their_seeds(path, count, where):
    dataset = rb.open_dataset(path, where=where)
    expected = [step for step in STEPS if not where or LENGTHS[int(step[0][1:])] > 4]
    rows = [steps_of(dataset.transitions(8, shuffle=True, seed=i, shard=(i, count))) for i in range(count)]
    assert sorted(itertools.chain(*rows)) == expected and dataset.num_steps == len(expected)
    assert where or max(map(len, rows)) - min(map(len, rows)) <= 1
    if count < 10:
        found = [each for i in range(count) for each in dataset.episodes(shuffle=True, shard=(i, count))]
        assert all(each.whole[0] for each in found)
        assert sorted((each.ids[0], t) for each in found for t in each.t) == expected


def test_a_seed_repeats_the_order_and_a_small_pool_still_mixes_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "POOL_GROUPS", 5)
    write(tmp_path, [episodes([20] * 40)], max_rows_per_file=20)
    dataset = rb.open_dataset(tmp_path)
    orders = [steps_of(dataset.transitions(shuffle=True, seed=seed)) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    early = {int(eps_id[1:]) for eps_id, _ in orders[0][:60]}
    assert 2 < len(early) < 10 and max(early) - min(early) > 10
    first, again = ([each.ids[0] for each in dataset.episodes(shuffle=True, seed=3)] for _ in range(2))
    assert first == again != [each.ids[0] for each in dataset.episodes()]


def test_columns(path):
    dataset = rb.open_dataset(path)
    batch = next(dataset.transitions(1000, columns=["new_obs", "t"]))
    assert list(batch) == ["new_obs", "t"] and (batch["new_obs"][:, 1] == batch["t"] + 1).all()
    episode = next(dataset.episodes(columns=["rewards"]))
    assert episode.rewards.tolist() == [0, 1, 2, 3, 4] and episode.obs.mask.all()


@pytest.mark.parametrize(
    "arguments", [{"columns": ["ob"]}, {"columns": []}, {"shard": (2, 2)}, {"shard": 1}, {"seed": -1}]
)
def test_bad_arguments_are_refused_before_the_first_batch(path, arguments):
    for method in (rb.open_dataset(path).transitions, rb.open_dataset(path).episodes):
        with pytest.raises(rb.RollbeamError):
            method(**arguments)


def test_a_dataset_stays_on_its_commit(path):
    dataset = rb.open_dataset(path)
    batches = dataset.transitions(4)
    first = next(batches)
    write(path, [episodes([3], "later", extras={"new": np.ones(3)})])
    assert steps_of([first, *batches]) == steps_of(dataset.transitions()) == STEPS


def test_duckdb_and_polars_get_new_obs_restored(path):
    dataset = rb.open_dataset(path)
    for rows in (dataset, dataset.to_arrow()):
        query = "SELECT count(*), sum(new_obs[2] - t) FROM rows"
        assert duckdb.sql(query).fetchall() == [(len(STEPS), len(STEPS))], rows
    assert pl.DataFrame(dataset)["new_obs"].to_list() == [[int(eps_id[1:]), t + 1] for eps_id, t in STEPS]
    with pytest.warns(UserWarning, match="No episode"):
        assert pa.table(rb.open_dataset(path, where="FALSE").to_arrow(columns=["t"])).schema.names == ["t"]


def read_shard(dataset, index):
    return steps_of(dataset.transitions(shard=(index, 2)))


def test_a_fork_waits_for_reads_that_hold_a_lock(tmp_path, monkeypatch):
    write(tmp_path, [episodes([3, 3])], max_rows_per_file=3)
    lock, held, read = threading.Lock(), threading.Event(), DataFile.read_deferring

    def slow_second_file(self, *arguments):
        batch, images = read(self, *arguments)
        if batch.ids == ["e1"]:
            with lock:
                held.set()
                time.sleep(0.5)
        return batch, images

    monkeypatch.setattr(DataFile, "read_deferring", slow_second_file)
    running = rb.open_dataset(tmp_path).transitions(1)
    next(running)
    assert held.wait(30)
    if not (child := os.fork()):
        os._exit(lock.locked())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_dataset_in_use_survives_fork_and_spawn_on_any_store(store, method):
    write(store.location(), [episodes(LENGTHS)], max_rows_per_file=25)
    dataset = rb.open_dataset(store.url, storage_options=store.options)
    running = dataset.transitions(1)
    next(running)
    with multiprocessing.get_context(method).Pool(2) as pool:
        halves = pool.starmap_async(read_shard, [(dataset, 0), (dataset, 1)]).get(120)
    assert halves[0] + halves[1] == STEPS and len(list(running)) == len(STEPS) - 1


@pytest.mark.parametrize(("shards", "pool"), [(1, 1024), (4, 1024), (1, 40)])
def test_shuffled_batches_mix_as_uniform_ones_do(tmp_path, monkeypatch, shards, pool):
    monkeypatch.setattr(shuffling, "POOL_GROUPS", pool)
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 6000 if pool < 1024 else 300_000)
    write(tmp_path, [episodes([400] * 100)])  # The second half is the expert's.
    dataset = rb.open_dataset(tmp_path)
    for shard in range(shards):
        batches = dataset.transitions(columns=["obs"], shuffle=True, seed=shard, shard=(shard, shards))
        shares = np.array([(each["obs"][:, 0] >= 50).mean() for each in batches if len(each["obs"]) == 256])
        assert np.sqrt(np.mean((shares - 0.5) ** 2)) < 1.3 * 0.5 / 16


def test_the_order_does_not_depend_on_the_columns_or_the_batch_size(tmp_path):
    write(tmp_path, [episodes([300] * 9, width=500)], max_rows_per_file=1000)
    dataset = rb.open_dataset(tmp_path)
    few = steps_of(dataset.transitions(7, columns=["eps_id", "t"], shuffle=True, seed=1))
    assert few == steps_of(dataset.transitions(shuffle=True, seed=1))


@pytest.mark.parametrize("count", [0, 1, 2, 5, 64, 65, 70_000])
def test_a_permutation_has_each_number_once(count):
    order = np.concatenate([[], *shuffling.permutation(count, 1000, np.random.default_rng(0))])
    assert sorted(order) == list(range(count))
    assert count < 1000 or abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_column_has_one_type_in_every_batch(tmp_path, shuffle):
    write(tmp_path, [episodes([9], missing={"new_obs": np.arange(9) == 8})])
    write(tmp_path, [episodes([9], "later", extras={"value": np.ones(9)})])
    batches = list(rb.open_dataset(tmp_path).transitions(2, shuffle=shuffle))
    for name, unknown in {"obs": 0, "terminateds": 0, "new_obs": 2, "value": 9}.items():
        assert {np.ma.isMaskedArray(each[name]) for each in batches} == {bool(unknown)}
        assert sum(np.ma.count_masked(each[name]) for each in batches) == unknown


@pytest.fixture
def robot(tmp_path):
    chance = np.random.default_rng(0)
    obs = {
        "state": chance.normal(3, 2, (300, 2)),
        "camera": chance.integers(0, 256, (300, 12, 12, 3), np.uint8),
    }
    obs["state"][7, 1] = np.nan
    write(tmp_path, [episodes([100] * 3, obs=obs, new_obs=obs)], max_rows_per_file=70)
    return rb.open_dataset(tmp_path), obs


def test_columns_may_name_members(robot):
    dataset, obs = robot
    for batch in (
        next(dataset.transitions(300, columns=["obs.state"])),
        dataset.steps(columns=["obs.state"])[:],
    ):
        assert list(batch) == ["obs.state"]
        np.testing.assert_array_equal(batch["obs.state"], obs["state"])
    assert (
        dataset.to_arrow(columns=["obs.state"]).read_all()["obs.state"][0].as_py() == obs["state"][0].tolist()
    )
    for episode in (
        next(dataset.episodes(columns=["obs.state"])),
        dataset.episode("e0", columns=["obs.state"]),
    ):
        assert (
            episode.obs["camera"].mask.all() and episode.obs["state"][0].tolist() == obs["state"][0].tolist()
        )
    assert dataset.observation_space["camera"].shape == (12, 12, 3) and dataset.action_space.shape == ()


def test_statistics_are_numpys(robot):
    dataset, obs = robot
    found = dataset.statistics()
    functions = {
        "mean": np.nanmean,
        "std": np.nanstd,
        "min": np.nanmin,
        "max": np.nanmax,
        "q50": np.nanmedian,
    }
    for name, function in functions.items():
        np.testing.assert_allclose(found["obs"]["state"][name], function(obs["state"], axis=0))
        np.testing.assert_allclose(
            found["obs"]["camera"][name], function(obs["camera"], axis=(0, 1, 2))[None, None]
        )
        assert found["rewards"][name] == pytest.approx(function(np.arange(100)))
    assert found["obs"]["state"]["count"].tolist() == [300, 299]


@pytest.mark.parametrize(("shape", "axes"), [((9, 8, 3), (1, 2)), ((2, 3, 8, 9), (3, 4)), ((8, 8), (1, 2))])
def test_statistics_of_byte_images_are_exact(tmp_path, monkeypatch, shape, axes):
    monkeypatch.setattr("rollbeam.io.dataset.loading.statistics.SAMPLED_VALUES", 10)
    images = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    for image in images:
        write(
            tmp_path, [rb.Episodes.from_arrays(obs=image[None], actions=[0], rewards=None, terminated=True)]
        )
    found, pooled = rb.open_dataset(tmp_path).statistics()["obs"], {"axis": (0, *axes), "keepdims": True}
    expected = {name: getattr(np, name)(images, **pooled) for name in ("mean", "std", "min", "max")}
    expected |= {f"q{n:02}": np.quantile(images, n / 100, **pooled) for n in (1, 10, 50, 90, 99)}
    expected["count"] = np.ones_like(images, int).sum(**pooled)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].shape == values[0].shape
        np.testing.assert_allclose(found[name], values[0], err_msg=name)


def test_quantiles_of_many_values_come_from_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("rollbeam.io.dataset.loading.statistics.SAMPLED_VALUES", 5000)
    write(tmp_path, [episodes([50_000])])
    found = rb.open_dataset(tmp_path).statistics(columns=["rewards"])["rewards"]
    assert [found["q10"], found["q90"]] == pytest.approx([5000, 45_000], abs=700) and found[
        "mean"
    ] == 24_999.5
