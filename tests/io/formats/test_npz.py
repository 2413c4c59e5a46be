import io
import json
import pickle
import zipfile

import numpy as np
import pytest

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError
from rollbeam.io.formats import flat
from rollbeam.io.formats.tables import survey
from rollbeam.io.sources.contract import CutShort
from tests.support.array_files import encoded, read_damaged
from tests.support.sources import read_source


def expert(**changes):
    arrays = {
        "obs": np.arange(10.0).reshape(5, 2),
        "actions": np.arange(5)[:, None],
        "rewards": np.arange(5.0),
        "episode_starts": np.array([True, False, False, True, False]),
        "episode_returns": np.array([3.0, 7.0]),
    }
    return {name: value for name, value in (arrays | changes).items() if value is not None}


def imitation(**changes):
    arrays = {"obs": np.arange(7.0), "acts": np.arange(5), "indices": [3], "terminal": [True, False]}
    return arrays | changes


def saved(path, arrays, save=np.savez):
    save(path, **arrays)
    return path


def warned(read, words):
    return any(words in warning for warning in read.notes.warnings)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.npz"


@pytest.mark.parametrize("name", ["imitation-cartpole", "sb2-expert-pendulum"])
def test_samples(samples, name):
    folder = samples / "npz" / name
    expected, read = json.loads((folder / "expected.json").read_text()), read_source(folder)
    assert read.format == "npz"
    assert [each.num_steps for each in read.episodes] == expected["episode_lengths"]
    assert sum(each.rewards.sum() for each in read.episodes) == pytest.approx(expected["reward_sum"])
    assert {each.endings[0] for each in read.episodes} == {Ending.UNKNOWN}
    with np.load(next(folder.glob("*.npz"))) as stored:
        if name.startswith("imitation"):
            seen = np.concatenate([np.vstack([each.obs[:1], each.new_obs]) for each in read.episodes])
            assert len(read.notes.warnings) == 1 and warned(read, "Left out, as pickles")
        else:
            seen = np.concatenate([each.obs for each in read.episodes])
            assert read.rows["new_obs"].null_count == 100 and not read.notes.warnings
        np.testing.assert_array_equal(seen, stored["obs"], strict=True)


def test_starts_become_ends_and_discrete_columns_scalars(path):
    read = read_source(saved(path, expert(obs=np.arange(5)[:, None], rewards=np.arange(5.0)[:, None])))
    rows = read.rows.to_pydict()
    assert rows["new_obs"] == [1, 2, None, 4, None] and rows["actions"] == [0, 1, 2, 3, 4]
    assert rows["terminateds"] == [False, False, None, False, None]
    assert read.episodes[0].spec.action == Tensor("int64", ()) and not read.notes.warnings
    assert [each.endings[0] for each in read_source(path, time_limit=3).episodes] == [2, 1]


@pytest.mark.parametrize(
    ("returns", "last", "warning"),
    [
        ([3, 8], Ending.UNKNOWN, "episode 1 add up to 7"),
        ([3, 7, 1], Ending.UNKNOWN, "ends 2 episodes"),
        ([3], Ending.OPEN, None),
        (None, Ending.OPEN, None),
    ],
)
def test_episode_returns_check_the_split(path, returns, last, warning):
    read = read_source(saved(path, expert(episode_returns=returns)))
    assert read.episodes[1].endings[0] == last
    assert warned(read, warning) if warning else not read.notes.warnings


def test_imitation_has_final_observations_and_may_lack_rewards(path):
    read = read_source(saved(path, imitation(weights=np.arange(5.0))))
    rows = read.rows.to_pydict()
    assert (rows["obs"], rows["new_obs"]) == ([0, 1, 2, 4, 5], [1, 2, 3, 5, 6])
    assert rows["rewards"] == [None] * 5 and rows["weights"] == [0, 1, 2, 3, 4]
    assert [each.endings[0] for each in read.episodes] == [Ending.UNKNOWN, Ending.OPEN]
    [only] = read_source(saved(path, imitation(obs=np.arange(6.0), indices=[], terminal=[True]))).episodes
    assert only.num_steps == 5


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("seed", range(4))
def test_any_storage_and_window_give_the_same_rows(path, monkeypatch, save, order, seed):
    chance = np.random.default_rng(seed)
    lengths = chance.integers(1, 9, 6)
    episodes = [chance.normal(size=(length + 1, 2, 3)) for length in lengths]
    monkeypatch.setattr(flat, "rows_in", lambda size, limit: seed + 1)
    monkeypatch.setattr(survey, "TASK_BYTES", 100)
    ends, actions = np.cumsum(lengths), np.arange(lengths.sum())
    for final in (True, False):
        obs = np.concatenate([each if final else each[:-1] for each in episodes]).astype(">f8", order)
        marks = {"acts": actions, "indices": ends[:-1]}
        marks = marks if final else {"actions": actions, "episode_starts": np.isin(actions, ends - lengths)}
        read = read_source(saved(path, {"obs": obs, **marks}, save))
        assert (read.tasks > 2) == (save is np.savez and order == "C")
        assert read.rows["actions"].to_pylist() == actions.tolist()
        for found, expected in zip(read.episodes, episodes, strict=True):
            np.testing.assert_array_equal(found.obs, expected[:-1])
            assert found.new_obs[:-1].tolist() == expected[1:-1].tolist()
            assert found.known("new_obs")[-1] == final


def test_ids_follow_the_arrays(path, tmp_path):
    other = saved(tmp_path / "other.npz", expert(), np.savez_compressed)
    assert read_source(saved(path, expert())).rows == read_source(other).rows == read_source(tmp_path).rows


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_are_never_loaded(path, tmp_path):
    payload = np.array([Touches(tmp_path / "ran")] * 5)
    assert warned(read_source(saved(path, imitation(infos=payload))), "as pickles")
    with pytest.raises(DataError, match="acts is a pickled object array"):
        read_source(saved(path, imitation(acts=payload)))
    path.write_bytes(pickle.dumps(payload))
    with pytest.raises(DataError, match="not an npz archive"):
        read_source(path)
    assert not (tmp_path / "ran").exists()


def with_images(folder, frames, kind="PNG"):
    (folder / "images").mkdir(parents=True)
    for number, frame in enumerate(frames):
        (folder / "images" / f"{number}.img").write_bytes(encoded(frame, kind))
    saved(folder / "data.npz", expert(obs=np.array([f"../runs\\images/{n}.img" for n in range(5)])))
    return folder


@pytest.mark.parametrize(("channels", "stored"), [(1, 0), (3, [0, 1, 2]), (4, [2, 1, 0, 3])])
def test_images_are_found_beside_the_archive(tmp_path, channels, stored):
    frames = np.random.default_rng(0).integers(0, 256, (5, 4, 6, channels), np.uint8)
    read = read_source(with_images(tmp_path, frames[..., stored]))
    np.testing.assert_array_equal(np.concatenate([each.obs for each in read.episodes]), frames)
    assert not read.notes.warnings


def test_a_bad_image_costs_its_step(tmp_path):
    with_images(tmp_path, np.zeros((5, 8, 8, 3), np.uint8), "JPEG")
    (tmp_path / "images" / "1.img").write_bytes(b"no")
    with pytest.raises(DataError, match=r"row 1: .*1\.img"):
        read_source(tmp_path)
    read = read_source(tmp_path, on_error="skip")
    assert read.rows["actions"].to_pylist() == [3, 4, 0, 2] and len(read.notes.skipped) == 1
    assert read.rows["t"].to_pylist() == [0, 1, 0, 2] and read.rows["new_obs"][2].as_py() is None
    assert warned(read, "JPEG")


@pytest.mark.parametrize("name", ["../outside.png", "{}/outside.png"])
def test_images_outside_the_source_are_refused(tmp_path, name):
    (tmp_path / "outside.png").write_bytes(encoded(np.zeros((4, 4), np.uint8)))
    (tmp_path / "source").mkdir()
    saved(tmp_path / "source" / "data.npz", expert(obs=np.array([name.format(tmp_path)] * 5)))
    with pytest.raises(DataError, match="not inside the source"):
        read_source(tmp_path / "source")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (expert(rewards=np.ones(4)), "rewards has 4 rows, but actions has 5"),
        (expert(episode_starts=np.arange(5)), "episode_starts is 2 in row 2"),
        (imitation(obs=np.ones(6)), "obs has 6 rows, where 5 actions need 5, or 7"),
        (imitation(indices=[9]), "indices must be"),
        (imitation(indices=[3, 3]), "episode 1 no steps"),
        (imitation(acts=np.zeros((10**15, 0))), "acts holds"),
        ({"weights": np.ones(3)}, "no array has a usual name for the action"),
        ({"timesteps": [1], "results": [1], "ep_lengths": [1]}, "evaluation scores"),
    ],
)
def test_bad_archives_are_named(path, arrays, message):
    with pytest.raises(DataError, match=f"data.npz.*{message}"):
        read_source(saved(path, arrays))


def test_evaluation_scores_beside_episodes_are_passed_over(path, tmp_path):
    saved(path, expert())
    saved(tmp_path / "evaluations.npz", {"timesteps": [1], "results": [1], "ep_lengths": [1]})
    read = read_source(tmp_path)
    assert len(read.episodes) == 2 and warned(read, "evaluation scores")


def test_a_shape_with_no_data_is_refused(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(saved(path, expert(rewards=None)), "a") as archive:
        archive.writestr("rewards.npy", header.getvalue())
    with pytest.raises(DataError, match="rewards is damaged"):
        read_source(path)


def test_a_changed_value_fails_its_checksum(path):
    data = saved(path, expert(obs=np.full((5, 2000), 1.5))).read_bytes()
    place = data.rindex(np.float64(1.5).tobytes())
    path.write_bytes(data[:place] + b"\1" + data[place + 1 :])
    with pytest.raises(DataError, match=r"obs is damaged.*CRC"):
        read_source(path)


@pytest.mark.parametrize("size", [0, 3, 700])
def test_a_cut_archive(path, size):
    path.write_bytes(saved(path, expert()).read_bytes()[:size])
    with pytest.raises(CutShort, match=r"data\.npz"):
        read_source(path)


@pytest.mark.parametrize(("arrays", "save"), [(expert(), np.savez), (imitation(), np.savez_compressed)])
def test_mutations(path, arrays, save):
    outcomes = read_damaged(path, saved(path, arrays, save), 300)
    assert outcomes["read"] and outcomes["refused"]
