import tempfile

import duckdb
import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbeam as rb
from rollbeam.episodes.batch import Ending, build_episodes
from rollbeam.episodes.gym_spaces import from_gymnasium, to_gymnasium
from rollbeam.episodes.nests import leaves, map_nest
from tests.support.cli import data_files, stored_rows
from tests.support.datasets import episodes, write

DTYPES = ["bool", "uint8", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
SHAPES = [(), (1,), (3,), (0,), (2, 3), (2, 1, 2), (17, 17), (5000,)]
LEAVES = st.one_of(
    st.builds(
        lambda dtype, shape: gym.spaces.Box(0, 1, shape, dtype), *map(st.sampled_from, (DTYPES, SHAPES))
    ),
    st.builds(gym.spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.just(gym.spaces.Box(-np.inf, np.array([1.0, np.inf]), dtype=np.float64)),
    st.just(gym.spaces.Box(-1, 1, (2,), np.longdouble)),
    st.just(gym.spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-1, 2]])),
    st.just(gym.spaces.MultiBinary([2, 2])),
    st.just(gym.spaces.Text(4, min_length=0, charset="a\0é😀 ")),
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3).map(gym.spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "b", "a.b", "list", "é x"]), inner, max_size=3).map(
            gym.spaces.Dict
        )
    ),
    max_leaves=5,
)


def sample(space, count, rng):
    """Random bits where the dtype allows, so that NaN, infinities and -0.0 all occur."""
    if isinstance(space, gym.spaces.Dict):
        return {key: sample(member, count, rng) for key, member in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(sample(member, count, rng) for member in space)
    if space.dtype == np.longdouble:
        return rng.random((count, *space.shape)).astype(np.longdouble) / 3
    if isinstance(space, gym.spaces.Box) and space.dtype != bool:
        size = count * int(np.prod(space.shape)) * space.dtype.itemsize
        return rng.choice(np.uint8([0, 128, 255, 7]), size).view(space.dtype).reshape(count, *space.shape)
    space.seed(int(rng.integers(1000)))
    values = [space.sample() for _ in range(count)]
    if isinstance(space, gym.spaces.Text):
        return np.array(values, object)
    return concatenate(space, values, create_empty_array(space, count))


def bits(nest, rows=slice(None)):
    def of(leaf):
        return leaf.tolist() if leaf.dtype in (object, np.longdouble) else leaf.tobytes()

    return map_nest(lambda leaf: (leaf.dtype.str, leaf[rows].shape, of(leaf[rows])), nest)


@settings(max_examples=120)
@given(
    obs_space=SPACES,
    action_space=SPACES,
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    cap=st.none() | st.integers(1, 12),
    layout=st.sampled_from(["full", "compact"]),
    seed=st.integers(0, 99),
)
def test_any_space_lengths_cap_and_layout(obs_space, action_space, lengths, cap, layout, seed):
    rng, total = np.random.default_rng(seed), sum(lengths)
    pool = sample(obs_space, 2 * total + 1, rng)
    # Most new_obs equal the next obs; the others, and the final ones, do not.
    following = np.where(rng.random(total) < 0.8, np.arange(1, total + 1), np.arange(total) + total + 1)
    expected = {
        "obs": map_nest(lambda leaf: leaf[:total], pool),
        "new_obs": map_nest(lambda leaf: leaf[following], pool),
        "actions": sample(action_space, total, rng),
        "rewards": rng.normal(size=total),
    }
    endings = rng.integers(0, 5, len(lengths))
    spaces = {"obs": from_gymnasium(obs_space), "actions": from_gymnasium(action_space)}
    ids = [f"e{number}" for number in range(len(lengths))]
    batch = build_episodes(ids=ids, lengths=lengths, endings=endings, spaces=spaces, **expected)
    cuts = np.unique([0, total, *rng.integers(0, total, 4)])
    pieces = [batch.slice_rows(cuts[i], cuts[i + 1]) for i in rng.permutation(len(cuts) - 1)]

    with tempfile.TemporaryDirectory() as folder:
        write(folder, pieces, max_rows_per_file=cap, layout=layout)
        read = {episode.ids[0]: episode for episode in rb.open_dataset(folder).episodes()}
        files = [pq.read_table(path, columns=["eps_id", "t"]).to_pydict() for path in data_files(folder)]

    assert sorted(read) == ids
    for number, start in enumerate(np.cumsum([0, *lengths[:-1]])):
        episode = read[ids[number]]
        assert (episode.first_t[0], episode.endings[0]) == (0, endings[number])
        assert to_gymnasium(episode.spec.observation) == obs_space
        for name, values in expected.items():
            assert bits(episode.column(name)) == bits(values, slice(start, start + lengths[number]))
        holders = [file for file in files if ids[number] in file["eps_id"]]
        assert len(holders) == 1 or lengths[number] > cap
        for file in holders:
            rows = np.flatnonzero(np.array(file["eps_id"]) == ids[number])
            assert (np.diff(rows) == 1).all() and (np.diff(np.array(file["t"])[rows]) == 1).all()
    assert all(0 < len(file["t"]) <= (cap or total) for file in files)


def test_flat_rows_by_hand():
    batch = build_episodes(
        ids=["a", "b", "c"],
        lengths=[2, 1, 1],
        endings=[Ending.TRUNCATED, Ending.UNKNOWN, Ending.OPEN],
        first_t=[0, 0, 7],
        obs=np.array([10, 11, 20, 30]),
        actions=np.array([1, 0, 1, 0]),
        rewards=None,
        new_obs=np.array([11, 12, -1, 31]),
        missing={"new_obs": np.array([False, False, True, False])},
    )
    assert rb.to_transitions(batch).to_pydict() == {
        "eps_id": ["a", "a", "b", "c"],
        "t": [0, 1, 0, 7],
        "obs": [10, 11, 20, 30],
        "actions": [1, 0, 1, 0],
        "rewards": [None] * 4,
        "new_obs": [11, 12, None, 31],
        "terminateds": [False, False, None, False],
        "truncateds": [False, True, None, False],
    }
    assert np.isnan(batch.rewards.data).all() and batch.rewards.mask.all()


def test_compact_layout_stores_only_final_observations(tmp_path):
    write(tmp_path, [episodes([3, 2])], layout="compact")
    assert stored_rows(tmp_path)["new_obs"].to_pylist() == [None, None, [0, 3], None, [1, 2]]


@pytest.mark.parametrize("layout", ["full", "compact"])
@pytest.mark.parametrize("images", ["auto", "raw"])
def test_other_tools_read_the_files(tmp_path, layout, images):
    rng = np.random.default_rng(0)
    pool = {
        "image": rng.integers(0, 255, (11, 20, 20), np.uint8),
        "pair": (rng.normal(size=(11, 3)).astype(np.float32), np.arange(11)),
        "half": np.arange(11, dtype=np.float16),
        "word": np.array(list("abcdefghijk"), object),
    }
    obs, new_obs = (map_nest(lambda leaf, part=part: leaf[part], pool) for part in (slice(10), slice(1, 11)))
    write(
        tmp_path,
        [episodes([4, 6], obs=obs, new_obs=new_obs)],
        layout=layout,
        images=images,
        max_rows_per_file=6,
    )
    data = tmp_path / "data"
    readers = {
        "pyarrow": pq.read_table(data).to_pylist(),
        "pandas": pd.read_parquet(data).to_dict("records"),
        "polars": pl.read_parquet(data).to_dicts(),
        "duckdb": duckdb.read_parquet(f"{data}/*.parquet").to_arrow_table().to_pylist(),
    }
    for name, rows in readers.items():
        assert [row["t"] for row in rows] == [0, 1, 2, 3, 0, 1, 2, 3, 4, 5], name
        for index, row in enumerate(rows):
            assert (row["obs"]["image"] == pool["image"][index].tobytes()) == (images == "raw"), name
            assert list(row["obs"]["pair"]["0"]) == pool["pair"][0][index].tolist(), name
            assert (row["obs"]["half"], row["obs"]["word"]) == (index, pool["word"][index]), name
        assert rows[-1]["new_obs"]["word"] == "k" and rows[-1]["terminateds"], name


@pytest.mark.parametrize("shuffle", [False, True])
def test_transitions_give_each_row_once(tmp_path, shuffle):
    write(tmp_path, [episodes([5, 30, 1, 17])], max_rows_per_file=8, layout="compact")
    batches = list(rb.open_dataset(tmp_path).transitions(10, shuffle=shuffle, seed=1))
    assert [len(batch["t"]) for batch in batches] == [10] * 5 + [3]
    rows = map_nest(lambda *parts: np.concatenate(parts), *batches)
    steps = list(zip(rows["eps_id"], rows["t"], strict=True))
    in_order = [(f"e{number}", t) for number, length in enumerate([5, 30, 1, 17]) for t in range(length)]
    assert sorted(steps) == in_order and (steps != in_order) == shuffle
    assert (rows["obs"][:, 1] == rows["t"]).all() and (rows["new_obs"][:, 1] == rows["t"] + 1).all()
    assert all(leaf.flags.writeable and type(leaf) is np.ndarray for leaf in leaves(batches[0]))


def test_a_cell_of_the_wrong_length_is_refused_not_shifted():
    batch = episodes([2])
    bent = batch.with_column("obs", pa.array([[1.0], [2.0, 3.0, 4.0]], batch.steps["obs"].type))
    with pytest.raises(rb.RollbeamError, match="length 1, not 2"):
        _ = bent.obs
