"""TensorFlow Datasets reads what `--to rlds` writes."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import leaves, map_nest
from rollbeam.episodes.spaces import DictOf, Tensor
from tests.io.export.cases import ENVS, as_batch, assert_same, play, rows_of
from tests.support import media
from tests.support.awkward import DTYPES, SHAPES, awkward_episodes
from tests.support.datasets import episodes
from tests.support.peers import open_peer, peer_python

pytestmark = pytest.mark.peers


@pytest.fixture
def through_tfds(tmp_path):
    """Exports each batch in several shards. Gives what TFDS reads, and the ids of each slice `train[-1:]`."""

    def run(batches, **options):
        for name, batch in batches.items():
            rb.write(batch, tmp_path / name, to="rlds", max_rows_per_file=20, **options)
        with open_peer(peer_python(".venv-tfds")) as peer:
            last = peer("tfds_load.py", tmp_path / "found", *(tmp_path / name for name in batches))
        return pickle.loads((tmp_path / "found").read_bytes()), last

    return run


def as_tfds(nest):
    """TFDS has dicts for tuples, and bytes for text."""
    if isinstance(nest, dict | tuple):
        return {
            str(key): as_tfds(each)
            for key, each in (nest.items() if isinstance(nest, dict) else enumerate(nest))
        }
    return [text.encode() for text in nest] if nest.dtype == object else nest


def test_tfds_reads_the_steps_that_the_environments_gave(through_tfds):
    played = {name: play(make(), 6) for name, make in ENVS.items()}
    found, last = through_tfds({name: as_batch(played[name], make()) for name, make in ENVS.items()})
    for name in ENVS:
        assert last[name] == ["e5"]
        for episode, expected in zip(found[name]["train"], played[name], strict=True):
            steps, length = episode["steps"], len(expected["rewards"])
            assert_same(steps["observation"], as_tfds(expected["observations"]))
            assert_same(rows_of(steps["action"], slice(-1)), as_tfds(expected["actions"]))
            assert_same(steps["reward"][:-1], expected["rewards"])
            assert_same(steps["is_terminal"], np.append(False, expected["terminations"]))
            assert_same(steps["discount"][:-1], 1 - expected["terminations"].astype(np.float32))
            assert_same(
                (steps["is_first"], steps["is_last"]), tuple(np.arange(length + 1) == [[0], [length]])
            )


def contents(nest, row):
    """A step's values by their bits. Sorted, since an awkward key is not the feature's name."""
    values = [leaf[row] for leaf in leaves(nest)]
    texts = [
        each.encode() if isinstance(each, str) else each for each in values if isinstance(each, str | bytes)
    ]
    arrays = [each for each in values if not isinstance(each, str | bytes) and each.size]
    return sorted(texts), sorted((each.dtype.name, each.shape, each.tobytes()) for each in arrays)


def test_tfds_reads_every_dtype_shape_and_column_exactly(through_tfds):
    every = DictOf(
        tuple(
            (f"{dtype}_{n}", Tensor(dtype, shape)) for dtype in DTYPES for n, shape in enumerate(SHAPES[1:9])
        )
    )
    batches = {f"seed{seed}": awkward_episodes(seed) for seed in range(12)}
    batches["every"] = awkward_episodes(0, {"obs": Tensor("uint64", (2,)), "actions": every})
    found, _ = through_tfds(batches)
    for name, batch in batches.items():
        row, obs, new_obs, actions = 0, batch.obs, batch.new_obs, batch.actions
        for record in found[name]["train"]:
            steps, marks = record["steps"], record["episode_metadata"]
            assert marks["first_step"] == batch.t[row]
            for step in range(marks["num_actions"]):
                assert contents(steps.get("observation", ()), step) == contents(obs, row)
                assert contents(steps.get("action", ()), step) == contents(actions, row)
                if batch.known("new_obs")[row]:
                    known = map_nest(np.ma.getdata, new_obs)
                    assert contents(steps.get("observation", ()), step + 1) == contents(known, row)
                if batch.known("rewards")[row]:
                    assert steps["reward"][step] == batch.rewards[row]
                ragged = batch.steps["ragged"][row].as_py()
                assert steps["ragged"][step].tolist() == (ragged or [])
                assert steps["is_known"]["ragged"][step] == (ragged is not None)
                row += 1
        assert row == batch.num_steps


def test_tfds_reads_a_robots_splits(through_tfds):
    changes = {"rewards": None, "missing": {"new_obs": np.ones(45, bool)}, "ending": Ending.UNKNOWN}
    batch = episodes(
        [15] * 3, extras={"split": pa.array(np.repeat(["train", "val", "train"], 15))}, **changes
    )
    found, last = through_tfds({"robot": batch})
    assert last == {"robot": ["e2"]}
    for episode, number in zip(found["robot"]["train"] + found["robot"]["val"], (0, 2, 1), strict=True):
        assert episode["steps"]["observation"].tolist() == [[number, t] for t in range(15)]
        assert episode["steps"]["action"].tolist() == [t % 2 for t in range(15)]
        assert "reward" not in episode["steps"]


def test_tfds_reads_jpegs_and_pngs_in_one_feature(tmp_path):
    source = tmp_path / "source"
    files = [media.encoded(image, format) for image in media.scenes(2) for format in ("JPEG", "PNG")]
    rb.convert(media.rlds_images(source, [files]), tmp_path / "out", to="rlds")
    with open_peer(peer_python(".venv-tfds")) as peer:
        peer("tfds_load.py", tmp_path / "found", tmp_path / "out")
    (episode,) = pickle.loads((tmp_path / "found").read_bytes())["out"]["train"]
    found, ours = episode["steps"]["observation"]["top"], media.decoded(files)
    np.testing.assert_array_equal(found[1::2], ours[1::2])
    assert np.abs(found[::2].astype(int) - ours[::2]).max() <= 4  # TensorFlow rounds a JPEG otherwise.
