import io
import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.infos import decode_info
from rollbeam.episodes.nests import map_nest
from rollbeam.episodes.spaces import Box, Discrete, Tensor, TupleOf
from rollbeam.errors import DataError
from rollbeam.io.dataset.metadata import LogState
from rollbeam.io.formats import flat, isolation
from rollbeam.io.sources.contract import CutShort, Notes, ReadOptions
from rollbeam.io.sources.discovery import source_roots
from rollbeam.io.sources.planning import SourceReader
from tests.support.array_files import CHOICE, VECTOR, encoded, episode, read_damaged, write_hdf5, write_minari
from tests.support.sources import read_source

STORAGES = ["hdf5", "arrow", "parquet"]
SAMPLES = [f"cartpole-{each}" for each in STORAGES]
SAMPLES += ["dict-infos-arrow", "dict-infos-hdf5", "image-jpeg-hdf5", "image-raw-parquet"]
every_storage = pytest.mark.parametrize("storage", STORAGES)


def warned(read, words):
    return any(words in warning for warning in read.notes.warnings)


def picture(shape):
    return {"type": "Box", "dtype": "uint8", "shape": list(shape), "low": 0, "high": 255}


def data_file(folder):
    return next(path for path in sorted(folder.rglob("*.*")) if path.suffix != ".json")


def summary(nest, row):
    def leaf(values):
        value = np.asarray(values[row])
        return {"shape": list(value.shape), "mean": value.mean()} if value.ndim == 3 else value.tolist()

    return json.loads(json.dumps(map_nest(leaf, nest)))


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(samples, name):
    folder = samples / "minari" / f"{name}-v0"
    expected, read = json.loads((folder / "expected.json").read_text()), read_source(folder)
    endings = [each.endings[0] for each in read.episodes]
    assert read.format == "minari"
    assert [each.num_steps for each in read.episodes] == expected["episode_lengths"]
    assert sum(each.rewards.sum() for each in read.episodes) == pytest.approx(expected["reward_sum"])
    assert endings.count(Ending.BOTH) == expected["both_flags"]
    assert sum(each.terminated[0] for each in read.episodes) == expected["terminated"]
    assert sum(each.truncated[0] for each in read.episodes) == expected["truncated"]
    assert summary(read.episodes[0].obs, 0) == expected["first_observation"]
    assert summary(read.episodes[-1].new_obs, -1) == expected["final_observation_of_last_episode"]
    assert ["JPEG" in warning for warning in read.notes.warnings] == [True] * ("jpeg" in name)


@pytest.mark.parametrize("names", [SAMPLES[:3], SAMPLES[3:5]])
def test_storages_give_the_same_rows(samples, names):
    first, *others = (read_source(samples / "minari" / f"{name}-v0") for name in names)
    for other in others:
        assert other.rows.drop_columns("eps_id") == first.rows.drop_columns("eps_id")
        assert other.episodes[0].spec == first.episodes[0].spec


@every_storage
def test_rows_spaces_and_infos(tmp_path, storage):
    infos = {"t": np.arange(4), "deep": {"grid": np.arange(16, dtype=np.int8).reshape(4, 2, 2)}}
    [found] = read_source(write_minari(tmp_path, storage, [episode(3, infos=infos)])).episodes
    assert found.obs[:, 0].tolist() == found.rewards.tolist() == [0, 1, 2]
    assert found.new_obs[:, 0].tolist() == [1, 2, 3] and found.actions.tolist() == [-1, 0, 1]
    assert found.spec.action == Discrete("int64", (), 3, -1)
    assert found.spec.observation == Box("float32", (2,), (-np.inf, -9), (np.inf, np.float32(9e9)))
    decoded = [decode_info(text) for text in found.column("infos")]
    assert [info["t"] for info in decoded] == [1, 2, 3]
    np.testing.assert_array_equal(decoded[0]["deep"]["grid"], infos["deep"]["grid"][1], strict=True)


@every_storage
def test_order_identical_episodes_and_ways_to_name_the_source(tmp_path, storage):
    folder = write_minari(tmp_path / "a" / "one-v0", storage, [episode(1 + n // 2) for n in range(12)])
    read = read_source(folder)
    assert [each.num_steps for each in read.episodes] == [1 + n // 2 for n in range(12)]
    shutil.copytree(folder, tmp_path / "copy")
    assert read_source(folder / "data").rows == read_source(tmp_path).rows == read.rows
    write_minari(tmp_path / "b", storage, [episode(1)], dataset_id="two-v0")
    assert len(read_source(tmp_path).episodes) == 13


@every_storage
def test_endings(tmp_path, storage):
    episodes = [
        episode(2, truncations=np.array([False, True])),
        episode(2, terminations=np.array([True, False])),
        episode(0),
    ]
    read = read_source(write_minari(tmp_path, storage, episodes, total_episodes=5))
    assert [each.endings[0] for each in read.episodes] == [Ending.BOTH, Ending.OPEN]
    assert warned(read, "before their last step") and warned(read, "no steps") and warned(read, "counts 5")


@pytest.mark.parametrize("storage", STORAGES[1:])
@pytest.mark.parametrize("batch_rows", [1, 2, 3, 6])
@pytest.mark.parametrize("task_bytes", [500, 1 << 20])
def test_an_episode_spans_record_batches(tmp_path, storage, batch_rows, task_bytes, monkeypatch):
    monkeypatch.setattr(flat, "TASK_BYTES", task_bytes)
    episodes = [episode(6, infos={"t": np.arange(7), "word": list("abcdefg"), "path": [[1]] * 6 + [None]})]
    [found] = read_source(write_minari(tmp_path, storage, episodes, batch_rows=batch_rows)).episodes
    assert found.new_obs[:, 0].tolist() == [1, 2, 3, 4, 5, 6] and found.endings[0] == Ending.TERMINATED
    assert decode_info(found.column("infos")[-1]) == {"t": 6, "word": "g", "path": None}


@every_storage
def test_a_huge_episode_is_shared_between_tasks(tmp_path, storage, monkeypatch):
    monkeypatch.setattr(flat, "TASK_BYTES", 3 << 20)
    frames = np.zeros((701, 100, 100), np.uint8)
    frames[:, 0, 0] = np.arange(701) % 251
    write_minari(tmp_path, storage, [episode(700, observations=frames)], picture((100, 100)), batch_rows=200)
    read = read_source(tmp_path)
    [found] = read.episodes
    assert read.tasks > 1 and found.endings[0] == Ending.TERMINATED and not read.notes.warnings
    assert found.rewards.tolist() == list(range(700))
    np.testing.assert_array_equal(found.new_obs[:, 0, 0], frames[1:, 0, 0])


@pytest.mark.parametrize("layout", ["ragged", "table", "arrow", "parquet", "raw"])
@pytest.mark.parametrize("shape", [(32, 40), (32, 40, 3)])
def test_jpeg_is_told_by_the_stored_values(tmp_path, layout, shape):
    frames = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    cells = [encoded(frame, "JPEG") for frame in (frames[[0, 0, 0]] if layout == "table" else frames)]
    rows = [np.frombuffer(cell, np.uint8) for cell in cells]
    stored = {"raw": frames, "table": rows, "ragged": np.fromiter(rows, object).astype(h5py.vlen_dtype("u1"))}
    storage, values = ("hdf5", stored[layout]) if layout in stored else (layout, cells)
    write_minari(
        tmp_path, storage, [episode(2, observations=values)], picture(shape), jpeg_encoding=layout == "raw"
    )
    read = read_source(tmp_path)
    expected = frames if layout == "raw" else [np.asarray(Image.open(io.BytesIO(cell))) for cell in cells]
    np.testing.assert_array_equal(read.episodes[0].new_obs, expected[1:])
    assert warned(read, "JPEG") == (layout != "raw")


def test_old_datasets_keep_metadata_in_the_file_or_have_none(tmp_path):
    pair = {"_index_0": np.arange(3), "_index_1": np.ones((3, 2), np.float32)}
    stored = episode(2, observations=pair, rewards=np.ones((2, 1)), infos={"t": np.arange(2), "seed": 5})
    path = write_hdf5(tmp_path / "data" / "main_data.hdf5", {"episode_0": stored | {"state": np.ones(3)}})
    read = read_source(tmp_path)
    assert read.episodes[0].spec.observation == TupleOf((Tensor("int64", ()), Tensor("float32", (2,))))
    assert read.rows["infos"].to_pylist() == ['{"t":0}', '{"t":1}']
    assert warned(read, "infos/seed") and warned(read, "state")
    with h5py.File(path, "a") as file:
        file.attrs["observation_space"] = json.dumps({"type": "Tuple", "subspaces": [CHOICE, VECTOR]})
    assert read_source(path).episodes[0].spec.observation.members[0] == Discrete("int64", (), 3, -1)


def test_floats_wider_than_their_space_are_not_rounded(tmp_path):
    episodes = [episode(1), episode(1, observations=np.full((2, 2), 0.1))]
    read = read_source(write_minari(tmp_path, "hdf5", episodes))
    assert read.rows["obs"].to_pylist() == [[0, 0], [0.1, 0.1]] and warned(read, "widened to float64")


def test_from_a_bucket(tmp_path, stores):
    store = stores("s3")
    for storage in STORAGES:
        write_minari(tmp_path / storage, storage, [episode(3), episode(2, 5)])
    for path in tmp_path.rglob("*.*"):
        store.location(str(path.relative_to(tmp_path))).write_bytes(path.read_bytes())
    root = store.location()
    assert read_source(root.url, root.options).rows == read_source(tmp_path).rows


def convert(folder, state):
    """The rewards that a run adds, and its notes. `state` learns what a commit would teach it."""
    reader, notes = SourceReader(source_roots(folder, None), ReadOptions()), Notes()
    work = reader.plan([reader.survey(found) for found in reader.discover(state, notes)], state, notes)
    for item in work:
        state.sources.update(item.sources)
        state.work.update(item.fingerprints)
    return [reward for item in work for batch in reader.read(item, notes) for reward in batch.rewards], notes


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_a_dataset_of_tables_that_grew_repeats_nothing(tmp_path, storage, monkeypatch):
    state = LogState()
    assert convert(write_minari(tmp_path, storage, [episode(2)]), state)[0] == [0, 1]
    with monkeypatch.context() as patch:
        patch.setattr("rollbeam.io.storage.location.Location.open", None)
        assert SourceReader(source_roots(tmp_path, None), ReadOptions()).discover(state, Notes()) == []
    added, notes = convert(write_minari(tmp_path, storage, [episode(2, 10)], first=1), state)
    assert added == [10, 11] and not notes.warnings


@every_storage
def test_a_bad_episode_is_named_or_skipped(tmp_path, storage):
    write_minari(tmp_path, storage, [episode(2), episode(2, observations=np.ones((3, 5), "f4")), episode(1)])
    with pytest.raises(DataError, match=r"(hdf5|arrow|parquet), episode 1: obs: expected"):
        read_source(tmp_path)
    read = read_source(tmp_path, on_error="skip")
    assert [each.num_steps for each in read.episodes] == [2, 1] and len(read.notes.skipped) == 1


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (episode(2, observations=np.ones((1, 2), "f4")), "2 rewards need 3 observations"),
        (episode(2, observations={"a": np.ones(3)}), "observations has members"),
        ({"rewards": np.ones(2)}, "there are no observations"),
        (h5py.ExternalLink("../../other/data/main_data.hdf5", "episode_0"), "external link"),
    ],
)
def test_bad_groups_are_named(tmp_path, stored, message):
    with pytest.raises(DataError, match=f"episode 0: .*{message}"):
        read_source(write_minari(tmp_path, "hdf5", [stored]))


@pytest.mark.parametrize(
    "space",
    [
        {"type": "Graph"},
        VECTOR | {"dtype": "object"},
        VECTOR | {"shape": [3]},
        picture((10**6, 10**6)),
        json.loads('{"type": "Tuple", "subspaces": [' * 70 + "]}" * 70),
    ],
)
def test_bad_spaces_are_named(tmp_path, space):
    with pytest.raises(DataError, match=r"metadata\.json: .*(not a space|the limit)"):
        read_source(write_minari(tmp_path, "arrow", [episode(2)], space))


@every_storage
def test_a_cut_file(tmp_path, storage):
    path = data_file(write_minari(tmp_path, storage, [episode(2)]))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(CutShort, match=path.name):
        read_source(tmp_path)


@every_storage
def test_mutations(tmp_path, storage, monkeypatch):
    monkeypatch.setattr(isolation, "STALL_SECONDS", 1.0)
    write_minari(tmp_path, storage, [episode(3, infos={"xy": np.ones((4, 2))})])
    for path, count in ((data_file(tmp_path), 80), (tmp_path / "data" / "metadata.json", 30)):
        outcomes = read_damaged(tmp_path, path, count)
        assert outcomes["read"] and outcomes["refused"]


@every_storage
@pytest.mark.parametrize("in_pieces", [False, True])
def test_an_episode_without_its_final_observation_keeps_every_step(tmp_path, monkeypatch, storage, in_pieces):
    short = [each | {"observations": each["observations"][:-1]} for each in (episode(5, 10), episode(1, 20))]
    if in_pieces:
        monkeypatch.setattr(flat, "TASK_BYTES", 30_000 if storage == "hdf5" else 32)
    read = read_source(
        write_minari(tmp_path, storage, [episode(2), *short], batch_rows=2 if in_pieces else 9)
    )
    for found, (base, steps) in zip(read.episodes, [(0, 2), (10, 5), (20, 1)], strict=True):
        seen = list(range(base, base + steps))
        assert found.obs[:, 0].tolist() == found.rewards.tolist() == seen and found.terminated.all()
        assert found.new_obs[:, 0].tolist() == [*seen[1:], None if base else 2]
    assert warned(read, "last new_obs is null")


def test_an_open_table_without_its_final_observation_is_told_by_its_count(tmp_path):
    stored = episode(3, terminations=np.zeros(3, bool), infos={"n": np.arange(3)})
    write_minari(tmp_path, "arrow", [stored | {"observations": stored["observations"][:-1]}])
    (tmp_path / "data/0/metadata.json").write_text('{"total_steps": 3}')
    (found,) = read_source(tmp_path).episodes
    assert found.rewards.tolist() == [0, 1, 2] and found.known("infos").tolist() == [True, True, False]


CHUNK = 32_768


def shuffled(folder, storage, order, steps, shows, **metadata):
    """A dataset whose first episode has its chunks in this order. Step t earns t."""
    rng = np.random.default_rng(0)
    noise = rng.random((steps + 1, 2), np.float32)
    walk = np.cumsum(noise - 0.5, axis=0)
    stored = episode(steps, observations=walk if shows == "motion" else noise)
    stored |= {"infos": {"frame": 4 * np.arange(steps + 1)}} if shows == "counter" else {}
    write_minari(folder, storage, [stored, episode(2)], **metadata)
    path = folder / f"data/0/part-0.{storage}"
    table = pq.read_table(path) if storage == "parquet" else pa.ipc.open_file(path.read_bytes()).read_all()
    with (pq.ParquetWriter if storage == "parquet" else pa.ipc.new_file)(path, table.schema) as writer:
        for chunk in order:
            writer.write_table(table.slice(chunk * CHUNK, CHUNK).combine_chunks())
    return stored


@pytest.mark.parametrize(
    ("storage", "order", "steps", "shows"),
    [
        ("arrow", [1, 0], 40_000, "nothing"),
        ("parquet", [1, 0], CHUNK, "nothing"),
        ("parquet", [1, 0], 2 * CHUNK - 1, "nothing"),
        ("parquet", [1, 0, 2], 70_000, "counter"),
        ("arrow", [2, 3, 0, 1], 100_000, "motion"),
        ("parquet", [0, 1, 2], 70_000, "motion"),
    ],
)
def test_shuffled_chunks_are_put_in_order(tmp_path, monkeypatch, storage, order, steps, shows):
    monkeypatch.setattr(flat, "TASK_BYTES", 1 << 20)
    stored = shuffled(tmp_path, storage, order, steps, shows, minari_version="0.5.4")
    read = read_source(tmp_path)
    found = read.episodes[0]
    assert found.rewards.tolist() == found.t.tolist() == list(range(steps)) and found.terminated.all()
    np.testing.assert_array_equal(found.new_obs, stored["observations"][1:])
    assert warned(read, "have been put in order") == (order != sorted(order)) == bool(read.notes.warnings)


def test_chunks_whose_order_cannot_be_known_are_named(cli, tmp_path):
    shuffled(tmp_path / "source", "parquet", [0, 2, 1], 70_000, "nothing")
    result = cli("convert", tmp_path / "source", tmp_path / "out")
    assert result.status == 1 and "data/0/part-0.parquet: the episode is stored out of order" in result.err
    assert "chunk 2 of 3" in result.err and "--on-error skip" in result.err
    summary = cli("convert", tmp_path / "source", tmp_path / "out", "--on-error", "skip", "--json").json
    assert (summary["steps"], summary["skipped"]) == (2, 1)


@pytest.mark.parametrize(("version", "warns"), [("0.5.4", True), ("0.6.0", False)])
def test_an_order_that_cannot_be_checked_is_pointed_out(tmp_path, version, warns):
    shuffled(tmp_path, "arrow", [0, 1, 2], 70_000, "nothing", minari_version=version)
    read = read_source(tmp_path)
    assert read.episodes[0].num_steps == 70_000 and warned(read, "cannot prove it") == warns
