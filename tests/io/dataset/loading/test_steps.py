"""Steps by number, against plain loops over the episodes that were written."""

import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import rollbeam as rb
from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.errors import StorageError, UsageError
from rollbeam.io.dataset import writer
from rollbeam.io.dataset.loading import cache, steps
from tests.support.datasets import episodes, write

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital.*")


def tangled(path, seed):
    """Episodes of every ending, in pieces over several commits. Returns them as plain lists, by id."""
    chance, played, pieces = np.random.default_rng(seed), {}, [[], [], []]
    for number in range(12):
        length, ending = int(chance.integers(1, 14)), Ending(int(chance.choice([0, 1, 1, 2, 2, 3, 4])))
        has_final, t = bool(chance.integers(2)), np.arange(length)
        each = played[f"e{number}"] = {
            "obs": [[number, step] for step in range(length + 1)],
            "rewards": chance.normal(size=length).tolist(),
            "ending": ending,
            "has_final": has_final,
        }
        whole = build_episodes(
            ids=[f"e{number}"],
            lengths=[length],
            endings=[ending],
            obs=np.array(each["obs"][:-1], float),
            actions=t,
            rewards=np.array(each["rewards"]),
            new_obs=np.array(each["obs"][1:], float),
            missing={"new_obs": np.where(t == length - 1, not has_final, chance.random(length) < 0.2)},
            extras={"note": np.array([f"{number}/{step // 3}" for step in t], object)},
        )
        cuts = (
            [0, *np.sort(chance.integers(0, length + 1, 2)), length]
            if number % 2
            else [0, length, length, length]
        )
        for commit, start, stop in zip(chance.permutation(3), cuts, cuts[1:], strict=False):
            if start < stop:
                pieces[commit].append(whole.slice_rows(int(start), int(stop)))
    for own in filter(None, pieces):
        write(path, own, max_rows_per_file=17, layout=["full", "compact"][seed % 2])
    return played


def quietly(dataset, **options):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        found = dataset.steps(**options)
    assert [
        f" {found.left_out} since" in str(each.message) or ", and" in str(each.message) for each in told
    ] == [True] * bool(found.left_out)
    return found


def usable(each):
    """How many of an episode's steps have a target."""
    is_terminal = each["ending"] in (Ending.TERMINATED, Ending.BOTH)
    return len(each["rewards"]) - (each["ending"] == Ending.UNKNOWN or not (is_terminal or each["has_final"]))


@pytest.fixture(params=range(8))
def data(request, tmp_path, monkeypatch):
    """The dataset, its episodes in its own order, and a cache size. Each way to keep rows gets some seeds."""
    seed = request.param
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 400)
    monkeypatch.setattr(steps, "_CHUNK_ROWS", 11)
    monkeypatch.setattr(cache, "MAPPED_BYTES", 0 if seed % 4 == 1 else 1 << 30)
    monkeypatch.setattr(cache, "HELD_BYTES", 500 if seed > 3 else 1 << 30)
    played, dataset = (
        tangled(tmp_path, seed),
        rb.open_dataset(tmp_path, where="length > 2" if seed == 7 else None),
    )
    return dataset, [played[each.ids[0]] for each in dataset.episodes()], [None, None, 0, 1500][seed % 4]


def test_episodes_by_number_are_those_of_a_scan(data):
    dataset, played, _ = data
    assert len(dataset) == len(played) and dataset[-1].ids == dataset[len(played) - 1].ids
    for number, episode in enumerate(dataset):
        found = dataset[number]
        assert (found.ids, found.steps.to_pydict(), found.endings) == (
            episode.ids,
            episode.steps.to_pydict(),
            episode.endings,
        )
    with pytest.raises(IndexError):
        dataset[len(played)]


def test_plain_steps(data):
    dataset, played, size = data
    every = dataset.steps(columns=["obs", "note", "t"], cache_size=size)
    expected = [obs for each in played for obs in each["obs"][:-1]]
    order = np.random.default_rng(0).permutation(len(expected))
    for rows in np.array_split(order, 9):
        batch = every[rows]
        assert batch["obs"].tolist() == [expected[row] for row in rows]
        assert batch["note"].tolist() == [f"{expected[row][0]}/{expected[row][1] // 3}" for row in rows]
    assert (
        len(every) == dataset.num_steps
        and every[-1]["t"] == expected[-1][1]
        and every[[]]["obs"].shape == (0, 2)
    )
    with pytest.raises(IndexError):
        every[[0, len(every)]]


@pytest.mark.parametrize("n_step", [None, 1, 3, 50])
def test_n_step_transitions(data, n_step):
    dataset, played, size = data
    expected = []
    for each in played:
        for t in range(usable(each)):
            stop = min(t + (n_step or 1), usable(each))
            is_last = stop == len(each["rewards"])
            terminated = is_last and each["ending"] in (Ending.TERMINATED, Ending.BOTH)
            truncated = is_last and each["ending"] in (Ending.TRUNCATED, Ending.BOTH)
            new_obs = [0, 0] if is_last and not each["has_final"] else each["obs"][stop]
            reward = sum(0.9**k * value for k, value in enumerate(each["rewards"][t:stop]))
            expected.append(
                [
                    *each["obs"][t],
                    *new_obs,
                    reward,
                    terminated,
                    truncated,
                    0.9 ** (stop - t) * (not terminated),
                ]
            )
    found = quietly(dataset, n_step=n_step, gamma=n_step and 0.9, cache_size=size)
    batch, names = found[:], ["obs", "new_obs", "rewards", "terminateds", "truncateds", "discount"]
    assert {type(each) for each in batch.values()} == {np.ndarray}
    columns = np.column_stack([batch[name] for name in names if name in batch])
    np.testing.assert_allclose(columns, np.array(expected)[:, : 8 if n_step else 7])
    assert found.left_out == dataset.num_steps - len(expected)


@pytest.mark.parametrize(("window", "before", "gamma"), [(1, 0, None), (4, 1, 0.5), (20, 19, None)])
def test_windows_and_returns_to_go(data, window, before, gamma):
    dataset, played, size = data
    expected = {"obs": [], "rewards": [], "mask": [], "returns_to_go": []}
    for each in (each for each in played if each["ending"] != Ending.OPEN):
        rewards = each["rewards"]
        returns = [
            sum((gamma or 1) ** k * value for k, value in enumerate(rewards[t:])) for t in range(len(rewards))
        ]
        for t in range(len(rewards)):
            times = range(t - before, t - before + window)
            expected["mask"].append([0 <= time < len(rewards) for time in times])
            expected["obs"].append([each["obs"][min(max(time, 0), len(rewards) - 1)] for time in times])
            for name, values in (("rewards", rewards), ("returns_to_go", returns)):
                expected[name].append([values[time] if 0 <= time < len(rewards) else 0 for time in times])
    options = {"window": window, "before": before, "gamma": gamma, "cache_size": size}
    batch = quietly(dataset, columns=["obs", "rewards"], returns_to_go=True, **options)[:]
    assert batch.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(batch[name], values, err_msg=name)


def test_each_column_has_its_own_window(data):
    dataset, played, size = data
    window, before = {"obs": 2, "actions": 5, "rewards": 3, "returns_to_go": 4}, {"obs": 1, "rewards": 2}
    options = {"window": window, "before": before, "returns_to_go": True, "cache_size": size}
    batch = quietly(dataset, columns=["obs", "actions", "rewards", "t"], **options)[:]
    ended = [each for each in played if each["ending"] != Ending.OPEN]
    assert batch["t"].tolist() == [t for each in ended for t in range(len(each["rewards"]))]
    assert batch["mask"].keys() == window.keys()
    for name, count in window.items():
        values, mask = [], []
        for each in ended:
            steps = range(len(each["rewards"]))
            own = (each | {"actions": steps, "returns_to_go": np.cumsum(each["rewards"][::-1])[::-1]})[name]
            for t in steps:
                times = [t - before.get(name, 0) + k for k in range(count)]
                mask.append([time in steps for time in times])
                nearest = [own[min(max(time, 0), steps[-1])] for time in times]
                values.append(nearest if name in ("obs", "actions") else np.multiply(nearest, mask[-1]))
        np.testing.assert_allclose(batch[name], values, err_msg=name)
        assert batch["mask"][name].tolist() == mask


def test_a_members_window_beats_its_columns_and_the_loader_stacks_both(tmp_path):
    obs = {"state": np.arange(4.0), "camera": np.arange(4) * 10}
    rb.write(rb.Episodes.from_arrays(obs=obs, actions=[5, 6, 7], rewards=None, terminated=True), tmp_path)
    found = rb.open_dataset(tmp_path).steps(window={"obs.state": 3, "obs": 2}, before=1)
    (batch,) = DataLoader(found, batch_size=3)
    assert batch["obs"]["state"].tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 2]]
    assert batch["obs"]["camera"].tolist() == [[0, 0], [0, 10], [10, 20]]
    assert batch["actions"].tolist() == [5, 6, 7] and batch["known"]["rewards"].shape == (3,)
    assert found[2]["mask"]["obs.state"].tolist() == [True, True, False]


def test_the_warning_tells_of_lost_rewards_and_its_remedy_keeps_them(tmp_path):
    write(tmp_path, [episodes([1, 3, 4], ending=Ending.TRUNCATED, new_obs=None)])
    dataset = rb.open_dataset(tmp_path)
    with pytest.warns(UserWarning, match="are 3 since.* lost with 2 of .* leave `new_obs` out of `columns`"):
        assert dataset.steps()[:]["rewards"].sum() == 4
    assert quietly(dataset, columns=["obs", "rewards"])[:]["rewards"].sum() == 9


def test_no_window_or_return_crosses_a_gap(tmp_path):
    whole = episodes([8])
    write(tmp_path, [whole.slice_rows(0, 3), whole.slice_rows(5, 8)])
    dataset = rb.open_dataset(tmp_path)
    assert dataset.steps(window=3)[:]["mask"].sum(axis=1).tolist() == [3, 2, 1] * 2
    assert quietly(dataset, returns_to_go=True)[:]["returns_to_go"].tolist() == [18, 13, 7]


def test_other_unknown_values_are_marked(tmp_path):
    write(tmp_path, [episodes([2], rewards=None)])
    write(tmp_path, [episodes([2], "later", extras={"value": np.ones(2)})])
    found = rb.open_dataset(tmp_path).steps()
    assert {name: each.tolist() for name, each in found[:]["known"].items()} == {
        name: [False, False, True, True] for name in ("rewards", "value")
    }
    assert found[[3]]["known"].keys() == {"rewards", "value"}


@pytest.mark.parametrize(
    "options",
    [
        {"n_step": 3},
        {"gamma": 0.9},
        {"window": 0},
        {"before": 1},
        {"window": {"actions": 0}},
        {"window": {"action": 2}},
        {"window": {"returns_to_go": 2}},
        {"window": {"actions": 2}, "columns": ["obs"]},
        {"window": {"actions": 2}, "before": {"obs": 1}},
        {"window": {"actions": 3, "obs": 2}, "before": 2},
        {"window": 2, "before": {"obs": 1}},
        {"window": 2, "n_step": 2, "gamma": 1},
        {"n_step": 1, "gamma": 2},
    ],
)
def test_options_that_make_no_sense_are_refused(tmp_path, options):
    write(tmp_path, [episodes([2])])
    with pytest.raises(UsageError):
        rb.open_dataset(tmp_path).steps(**options)


@pytest.fixture
def numbered(tmp_path):
    write(tmp_path, [episodes([10] * 10)], max_rows_per_file=30)
    return rb.open_dataset(tmp_path).steps(window=2, returns_to_go=True)


def numbers(loader):
    return [int(number) for batch in loader for number in batch["obs"][:, 0] @ torch.tensor([10.0, 1.0])]


def test_pytorch_supplies_order_weights_and_shards(numbered):
    assert sorted(numbers(DataLoader(numbered, 16, shuffle=True))) == list(range(100))
    weighted = WeightedRandomSampler([0] * 98 + [1, 1], 50)
    assert set(numbers(DataLoader(numbered, 16, sampler=weighted))) == {98, 99}
    halves = [
        numbers(DataLoader(numbered, 16, sampler=DistributedSampler(numbered, 2, rank))) for rank in (0, 1)
    ]
    assert sorted(halves[0] + halves[1]) == list(range(100))
    assert next(iter(DataLoader(numbered, 3, collate_fn=list)))[2]["t"].tolist() == [2, 3]
    assert numbers(DataLoader(torch.utils.data.Subset(numbered, [7, 5]), 2)) == [7, 5]


def test_a_stateful_loader_resumes(numbered):
    first, second = (StatefulDataLoader(numbered, 10, shuffle=True) for _ in range(2))
    batches = iter(first)
    begun = numbers([next(batches), next(batches)])
    second.load_state_dict(first.state_dict())
    assert sorted(begun + numbers(second)) == list(range(100))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_fill_one_cache_from_any_store(store, method, monkeypatch):
    write(store.location(), [episodes([10] * 10)], max_rows_per_file=30)
    found = rb.open_dataset(store.url, storage_options=store.options).steps(columns=["obs"], window=1)
    loader = DataLoader(found, 10, num_workers=1 + (method == "fork"), multiprocessing_context=method)
    assert numbers(loader) == list(range(100))
    monkeypatch.setattr(cache, "open_committed", None)  # The workers have read all of it.
    assert numbers(DataLoader(found, 50)) == list(range(100))


def test_a_copy_that_outlives_the_cache_makes_its_own(tmp_path):
    write(tmp_path, [episodes([3])])
    copied = pickle.dumps(rb.open_dataset(tmp_path).steps(returns_to_go=True))
    other = rb.open_dataset(tmp_path).steps(columns=["t"])  # Its file may get the same descriptor.
    assert other[:]["t"].tolist() == [0, 1, 2] and pickle.loads(copied)[:]["returns_to_go"].tolist() == [
        3,
        3,
        2,
    ]


def test_the_cache_keeps_to_its_size_and_a_full_disk_is_an_error(tmp_path, monkeypatch):
    write(tmp_path, [episodes([1000], width=100)])
    written, pwrite = [], os.pwrite
    monkeypatch.setattr(
        os,
        "pwrite",
        lambda file, data, offset: written.append(offset + len(data)) or pwrite(file, data, offset),
    )
    assert rb.open_dataset(tmp_path).steps(cache_size="50kB")[:]["obs"][:, 1].tolist() == list(range(1000))
    assert 49_000 < max(written) < 50_200

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(StorageError, match="TMPDIR"):
        rb.open_dataset(tmp_path).steps()[0]
