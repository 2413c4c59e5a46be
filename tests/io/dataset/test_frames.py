"""The `frames` encoding, against the arrays that went in and a decoder written from the format's page."""

import json
import pickle
import shutil
import struct
import tracemalloc
from pathlib import Path

import apache_beam as beam
import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes.batch import BATCH_BYTES, concat
from rollbeam.errors import DataError
from rollbeam.io.dataset import segments, writer
from rollbeam.io.dataset.data_file import DataFile, Footer
from rollbeam.io.dataset.images import frames
from tests.release import contents
from tests.release.write import play
from tests.support import envs
from tests.support.cli import data_files, stored_rows
from tests.support.datasets import episodes, write
from tests.support.frames import checksum, split_cell, with_member

STACKINGS = {
    "none": lambda window: window[-1],
    "first": np.stack,
    "last": lambda window: np.stack(window, axis=-1),
    "channels first": np.concatenate,
    "channels last": lambda window: np.concatenate(window, axis=-1),
    "newest first": lambda window: np.stack(window[::-1]),
    "newest first, last": lambda window: np.concatenate(window[::-1], axis=-1),
}


def stacked(rng, lengths, stacking="first", padding="copies", shape=(3, 11, 9), dtype="uint8", depth=4):
    """`obs` and `new_obs` of episodes whose frames are random bits, so floats include NaNs of all kinds."""
    obs, new_obs = [], []
    for length in lengths:
        bits = rng.integers(0, 256, (length + 1, *shape[:-1], shape[-1] * np.dtype(dtype).itemsize), np.uint8)
        seen = list(bits.view(dtype))
        seen = [seen[0] if padding == "copies" else np.zeros(shape, dtype)] * (depth - 1) + seen
        stacks = [STACKINGS[stacking](seen[t : t + depth]) for t in range(length + 1)]
        obs, new_obs = obs + stacks[:-1], new_obs + stacks[1:]
    return np.array(obs), np.array(new_obs)


def moving_dot(lengths, size=64):
    """Stacks of a dot on a still, noisy scene."""
    rng = np.random.default_rng(0)
    seen = np.tile(rng.integers(0, 200, size * size, np.uint8), (sum(lengths) + 4, 1))
    seen[np.arange(len(seen)), rng.integers(0, size * size, len(seen))] = 255
    stacks = seen.reshape(-1, size, size)[np.arange(sum(lengths) + 1)[:, None] + np.arange(4)]
    return episodes(lengths, obs=stacks[:-1], new_obs=stacks[1:])


def opened(path):
    return DataFile(pa.BufferReader(Path(path).read_bytes()), path)


def encodings(dataset):
    footers = [json.loads(pq.read_metadata(path).metadata[b"rollbeam"]) for path in data_files(dataset)]
    return {feature for footer in footers for feature in footer.get("features") or ["raw"]}


def restored(dataset):
    rows = rb.open_dataset(dataset).to_arrow().read_all().replace_schema_metadata(None)
    return rows.sort_by([("eps_id", "ascending"), ("t", "ascending")])


@pytest.mark.parametrize("padding", ["copies", "zeros"])
@pytest.mark.parametrize("stacking", STACKINGS)
def test_each_frame_is_stored_once(tmp_path, stacking, padding):
    lengths = [9, 1, 2, 20]
    obs, new_obs = stacked(np.random.default_rng(0), lengths, stacking, padding)
    write(tmp_path, [episodes(lengths, obs={"pair": (obs,)}, new_obs={"pair": (new_obs,)})])
    cell = pq.read_table(tmp_path / "data")["obs"][0].as_py()["pair"]["0"]
    blank = padding == "zeros" and stacking != "none"
    assert split_cell(cell[:-4], sum(lengths))[2] == sum(lengths) + len(lengths) * (1 + blank)
    read = concat(list(rb.open_dataset(tmp_path).episodes()))
    assert np.array_equal(read.obs["pair"][0], obs) and np.array_equal(read.new_obs["pair"][0], new_obs)


def flawed(rng):
    """Stacks whose pattern breaks in every way, as the values that must come back."""
    lengths = rng.integers(1, 25, rng.integers(1, 5)).tolist()
    rows, dtype = sum(lengths), rng.choice(["uint8", "uint16", "float16", "float32", "float64"])
    how = rng.choice(list(STACKINGS)), rng.choice(["copies", "zeros"])
    sides = stacked(rng, lengths, *how, (3, 10, int(rng.integers(9, 13))), dtype, int(rng.integers(2, 6)))
    if rng.random() < 0.5:  # Mostly blank, so that a changed bit makes 0.0 into -0.0, and LZ4 does well.
        for side in sides:
            side.view(np.uint8)[side.view(np.uint8) < 254] = 0
    for side in sides:
        cells = side.reshape(rows, -1).view(np.uint8)
        for row in rng.integers(0, rows, rng.integers(0, 4)):
            cells[row, rng.choice([0, -1, rng.integers(cells.shape[1])])] ^= 0x80
    masks = [rng.random(rows) < rng.choice([0, 0, 0.2, 1]) for _ in sides]
    return lengths, [
        np.ma.MaskedArray(side, np.broadcast_to(mask, side.shape[::-1]).T)
        for side, mask in zip(sides, masks, strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_every_value_comes_back_bit_for_bit(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", int(rng.choice([20_000, 100_000, BATCH_BYTES])))
    monkeypatch.setattr(segments, "_ROW_GROUP_BYTES", int(rng.choice([10_000, 1 << 20])))
    monkeypatch.setattr(frames, "_BLOCK_BYTES", int(rng.choice([1, 3000, 1 << 17])))
    lengths, sides = flawed(rng)
    nested, beside = seed % 2, np.arange(sum(lengths) + 1)
    obs, new_obs = (
        {"a.b": (side, other), "a": {"b": side[:, ::-1]}} if nested else side
        for side, other in zip(sides, (beside[:-1], beside[1:]), strict=True)
    )
    codec = str(rng.choice(["zstd", "zstd:5", "lz4", "gzip", "none"]))
    options = {"layout": str(rng.choice(["full", "compact"])), "compress": {"obs": codec}}
    for images in ("auto", "raw"):
        write(tmp_path / images, [episodes(lengths, obs=obs, new_obs=new_obs)], images=images, **options)
    assert encodings(tmp_path / "auto") == {"frames"}
    assert stored_rows(tmp_path / "auto").equals(stored_rows(tmp_path / "raw"))
    assert restored(tmp_path / "auto").equals(restored(tmp_path / "raw"))

    file, members = opened(*data_files(tmp_path / "auto")), ("a.b", "0") if nested else ()
    for name, side in zip(("obs", "new_obs"), sides, strict=True):
        known, values = ~side.mask.reshape(len(side), -1)[:, 0], side.filled(0)
        if name == "new_obs" and not nested:  # The writer fills a null from the episode's next step.
            follows = np.setdiff1d(np.flatnonzero(~known), np.cumsum(lengths) - 1)
            known[follows] = ~sides[0].mask.reshape(len(side), -1)[follows + 1, 0]
            values[follows] = sides[0].filled(0)[follows + 1]
        for group in rng.permutation(file.groups):
            start, stop = file.group_offsets[group : group + 2]
            images = pickle.loads(pickle.dumps(file.images(group, (name, *members))))
            rows = rng.integers(0, stop - start, rng.integers(0, 12))
            taken = images.take(rows)
            assert images.known.tolist() == known[start:stop].tolist()
            assert (taken.dtype, taken.shape) == (side.dtype, (len(rows), *side.shape[1:]))
            assert taken.tobytes() == values[start + rows].tobytes()


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("longdouble", (1, 1)),
        ("longdouble", (17, 17)),
        ("bool", (2, 129)),
        ("int64", (1, 257)),
        ("uint8", (64, 5, 1)),
    ],
)
def test_odd_tensors_come_back(tmp_path, dtype, shape):
    seen = np.random.default_rng(0).integers(0, 2, (6, *shape)).astype(dtype)
    write(tmp_path, [episodes([5], obs=seen[:-1], new_obs=seen[1:])])
    (read,) = rb.open_dataset(tmp_path).episodes()
    assert (
        read.obs.dtype == dtype
        and np.array_equal(read.obs, seen[:-1])
        and np.array_equal(read.new_obs, seen[1:])
    )


@pytest.mark.parametrize("seed", range(14))
def test_batches_in_order_have_the_images_of_their_own_rows(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 40_000)
    rng = np.random.default_rng(seed)
    lengths, dtype = rng.integers(1, 40, 12), ("uint8", "float32")[seed % 3 == 0]
    obs, new_obs = stacked(rng, lengths, list(STACKINGS)[seed % 7], dtype=dtype)
    obs[rng.integers(len(obs))] = obs[0]
    rows = episodes(lengths, obs={"eye": obs}, new_obs={"eye": new_obs}, actions=np.arange(len(obs)))
    for part, images in ((rows.slice(0, 7), "auto"), (rows.slice(7, 9), "raw"), (rows.slice(9, 12), "auto")):
        write(tmp_path, part.split(40_000), images=images, layout=("full", "compact")[seed % 2])
    dataset, numbers = rb.open_dataset(tmp_path, where="length > 12"), []
    for shard in range(3):
        for batch in dataset.transitions(int(rng.integers(1, 50)), shard=(shard, 3)):
            for name, truth in (("obs", obs), ("new_obs", new_obs)):
                found, expected = batch[name]["eye"], truth[batch["actions"]]
                assert type(found) is np.ndarray and found.flags.writeable
                assert (found.dtype, found.shape, found.tobytes()) == (
                    dtype,
                    expected.shape,
                    expected.tobytes(),
                )
            numbers += batch["actions"].tolist()
    assert sorted(numbers) == np.flatnonzero(np.repeat(lengths > 12, lengths)).tolist()


def test_batches_in_order_name_the_file_of_a_damaged_block(tmp_path):
    write(tmp_path / "data", [moving_dot([70])])
    (path,) = data_files(tmp_path / "data")
    rows = pq.read_table(path)
    data, sizes = rows["obs"][0].as_py()[:-4], slice(15 + 2 * 70, 15 + 2 * 70 + 8)
    first, second = struct.unpack("<II", data[sizes])
    faulty = data[: sizes.start] + struct.pack("<II", first + 9, second - 9) + data[sizes.stop :]
    cell = faulty + struct.pack("<I", checksum(rows, faulty))
    shutil.move(rewritten(path, tmp_path / "bad.parquet", lambda rows: with_cell(rows, cell)), path)
    with pytest.raises(DataError, match=rf"{path.name}: .*a block of frames is damaged"):
        list(rb.open_dataset(tmp_path / "data").transitions())


def test_random_reads_parse_a_footer_once_and_follow_a_file_that_is_retired(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 200_000)
    dots, parsed, real = moving_dot([20] * 5), [], Footer.__init__
    write(tmp_path, dots.split(200_000))
    steps = rb.open_dataset(tmp_path).steps(columns=["obs"])
    monkeypatch.setattr(Footer, "__init__", lambda *given: parsed.append(given) or real(*given))
    assert all(np.array_equal(steps[row]["obs"], dots.obs[row]) for row in (0, 30, 60)) and len(parsed) == 1
    rb.compact(tmp_path, images="raw")
    assert np.array_equal(steps[[99, 45]]["obs"], dots.obs[[99, 45]])


def test_changing_a_batchs_obs_never_changes_its_new_obs(tmp_path):
    dots = moving_dot([9])
    rb.write(dots, tmp_path)
    (episode,), (batch,) = rb.open_dataset(tmp_path).episodes(), rb.open_dataset(tmp_path).transitions()
    batch["obs"][:] = 0
    assert np.array_equal(batch["new_obs"], dots.new_obs)
    with pytest.raises(ValueError, match="read-only"):
        episode.obs[:] = 0


def test_only_the_images_and_blocks_that_are_asked_for_are_decoded(tmp_path, monkeypatch):
    dots, decoded, real = moving_dot([100]), [], frames._Blocks._block
    obs, new_obs = (
        {"front": each, "side": each[:, :2], "x": np.arange(100)} for each in (dots.obs, dots.new_obs)
    )
    write(tmp_path, [episodes([100], obs=obs, new_obs=new_obs)], layout="compact")

    def noted(blocks, number, count):
        decoded.append((blocks.space.shape[0], count))
        return real(blocks, number, count)

    monkeypatch.setattr(frames._Blocks, "_block", noted)
    file = opened(*data_files(tmp_path))
    assert file.encoded_leaves == {(name, key) for name in ("obs", "new_obs") for key in ("front", "side")}
    assert file.images(0, ("obs", "x")) is None
    file.read(0, ["rewards"]), file.read(0, ["obs", "new_obs"], [("obs", "x"), ("new_obs", "x")])
    images = file.images(0, ("new_obs", "front"))
    assert images.known.all() and images.nbytes < 20_000 and not decoded
    assert np.array_equal(images.take(np.array([41, 40])), dots.new_obs[[41, 40]])
    assert decoded == [(4, 32), (4, 1)]  # One block, and the background.
    decoded.clear()
    read = file.read(0, ["new_obs"], [("new_obs", "side")])
    assert np.array_equal(read.new_obs["side"], new_obs["side"]) and read.new_obs["front"].mask.all()
    assert {depth for depth, _ in decoded} == {2}


def test_a_row_group_holds_many_segments_and_each_is_a_few_megabytes(tmp_path):
    dots = moving_dot([900, 300])
    rb.write(dots, tmp_path)
    (path,) = data_files(tmp_path)
    file = opened(path)
    assert file.metadata.num_row_groups == 1 and file.groups > 3
    assert max(file.read(group).nbytes for group in range(file.groups)) <= 2 * BATCH_BYTES
    assert path.stat().st_size < 40 * dots.num_steps and rb.verify(tmp_path)["ok"]
    assert np.array_equal(rb.open_dataset(tmp_path).episode("e1").new_obs, dots.new_obs[900:])


@pytest.mark.parametrize("limit", [40_000, 150_000, 1_200_000])
def test_files_fill_up_to_their_limit(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 100_000)
    lengths = [10] * (limit // 1500)
    obs, new_obs = stacked(np.random.default_rng(0), lengths)
    write(tmp_path, episodes(lengths, obs=obs, new_obs=new_obs).split(100_000), max_file_size=limit)
    *full, last = (path.stat().st_size for path in data_files(tmp_path))
    assert full and all(0.7 * limit < size <= limit for size in full) and last <= limit


def test_the_codec_of_obs_decides_the_size(tmp_path):
    obs, new_obs = (side & 3 for side in stacked(np.random.default_rng(0), [200]))
    for codec in ("none", "lz4", "gzip", "zstd"):
        write(tmp_path / codec, [episodes([200], obs=obs, new_obs=new_obs)], compress={"obs": codec})
    none, lz4, gzip, zstd = (
        data_files(tmp_path / each)[0].stat().st_size for each in ("none", "lz4", "gzip", "zstd")
    )
    assert none > 201 * obs[0, 0].size > lz4 > max(gzip, zstd)


def rewritten(source, target, change):
    """The file after another tool has changed its rows and kept its footer."""
    with pq.ParquetFile(source) as file:
        rows, footer = change(file.read()), file.metadata.metadata
    with pq.ParquetWriter(target, rows.schema) as output:
        output.write_table(rows)
        output.add_key_value_metadata({key: footer[key] for key in (b"rollbeam", b"rollbeam.segments")})
    return target


def with_cell(rows, cell):
    cells = pa.array([bytes(cell), *[b""] * (len(rows) - 1)], pa.large_binary())
    return rows.set_column(2, "obs", with_member(rows["obs"], (), cells))


@pytest.mark.parametrize("codec", ["zstd", "none"])
@pytest.mark.parametrize("kind", ["noise", "dots"])
def test_damage_is_an_error_that_names_the_file(tmp_path, kind, codec):
    rng = np.random.default_rng(0)
    obs, new_obs = stacked(rng, [70])
    batch = moving_dot([70]) if kind == "dots" else episodes([70], obs=obs, new_obs=new_obs)
    write(tmp_path / "data", [batch], compress={"obs": codec})
    (path,) = data_files(tmp_path / "data")
    rows = pq.read_table(path)
    cell = rows["obs"][0].as_py()

    def read(cell):
        return opened(rewritten(path, tmp_path / "bad.parquet", lambda rows: with_cell(rows, cell))).read(0)

    assert np.array_equal(read(cell).obs, batch.obs)
    for place in [*range(0, 16, 3), *rng.integers(16, len(cell), 6), len(cell) - 1]:
        for damaged in (cell[:place], cell[:place] + bytes([cell[place] ^ 4]) + cell[place + 1 :]):
            with pytest.raises(DataError, match=r"bad\.parquet: .*images of obs are damaged"):
                read(damaged)

    # With a right checksum, as from a faulty writer: sizes that the rows cannot need are never allocated.
    data, huge = cell[:-4], struct.pack("<I", 2**32 - 1)
    faults = [(0, b"gzip"), (4, huge), (4, bytes(4)), (8, bytes(4)), (8, b"\1\0"), (12, b"\0"), (12, b"\xff")]
    faults += [(15, b"\1"), (15, b"\xff"), (16, b"\1"), (18, b"\6"), (15 + 140, huge)]
    tracemalloc.start()
    try:
        for place, wrong in faults:
            faulty = data[:place] + wrong + data[place + len(wrong) :]
            with pytest.raises(DataError, match=r"bad\.parquet"):
                read(faulty + struct.pack("<I", checksum(rows, faulty)))
        assert tracemalloc.get_traced_memory()[1] < BATCH_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", [[3, 4, 5, 0, 1, 2], [0, 2, 1, 3, 4, 5], [0, 1, 2], [3, 4, 5]])
def test_rows_that_another_tool_has_moved_get_no_other_rows_images(tmp_path, order):
    write(tmp_path / "data", [moving_dot([3, 3])])
    moved = rewritten(
        *data_files(tmp_path / "data"), tmp_path / "moved.parquet", lambda rows: rows.take(order)
    )
    with pytest.raises(DataError, match=r"moved\.parquet: .*another tool"):
        rb.convert(moved, tmp_path / "copy")


def test_a_loose_file_decodes_alone_and_its_commit_names_the_feature(tmp_path):
    rb.write(moving_dot([3, 5]), tmp_path / "data")
    rb.convert(shutil.copy(*data_files(tmp_path / "data"), tmp_path), tmp_path / "copy", images="raw")
    assert pq.read_table(tmp_path / "copy" / "data").replace_schema_metadata(None) == restored(
        tmp_path / "data"
    )
    for name, features in (("data", ["frames"]), ("copy", [])):
        assert json.loads(min((tmp_path / name / "_commits").glob("0*")).read_text())["features"] == features


def test_compact_changes_the_encoding_only_when_asked(tmp_path, cli):
    dots = moving_dot([3, 5, 4])
    rb.write(dots, tmp_path, images="raw", max_rows_per_file=5)
    expected = restored(tmp_path)
    for arguments, encoding in (([], "raw"), (["--images=auto"], "frames"), (["--images=raw"], "raw")):
        assert cli("compact", tmp_path, *arguments, "--json").json["files"] == 1
        assert encodings(tmp_path) == {encoding} and restored(tmp_path) == expected
        assert cli("compact", tmp_path, *arguments, "--json").json["files"] == 0
    rb.compact(tmp_path, images="auto"), rb.delete(tmp_path, "eps_id = 'e0'", yes=True)
    assert encodings(tmp_path) == {"frames"} and restored(tmp_path) == expected[3:]


def by_command(path, **options):
    rb.record(envs.image, path, episodes=1, **options)


def by_transform(path, **options):
    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        rows = pipeline | rb.Rollout(envs.image, episodes=1) | rb.ToTransitions()
        rows | rb.WriteTransitions(path, **options)


def by_wrapper(path, **options):
    with rb.RecordEpisodes(envs.image(), path, **options) as env:
        env.reset(), env.step(env.action_space.sample())


def by_vector_wrapper(path, **options):
    env = rb.RecordVectorEpisodes(gym.vector.SyncVectorEnv([envs.image]), path, **options)
    env.reset(), env.step(env.action_space.sample()), env.close()


@pytest.mark.parametrize("append", [by_command, by_transform, by_wrapper, by_vector_wrapper])
def test_an_append_keeps_the_datasets_encoding(tmp_path, append):
    for name, first, encoding in (("a", {}, "frames"), ("b", {"images": "raw"}, "raw")):
        append(tmp_path / name, **first), append(tmp_path / name)
        assert len(data_files(tmp_path / name)) == 2 and encodings(tmp_path / name) == {encoding}


def test_a_dataset_of_version_1_stays_raw_until_it_is_compacted_otherwise(tmp_path):
    data = shutil.copytree(Path(contents.__file__).parent / "v1" / "full", tmp_path / "data")
    with rb.RecordEpisodes(contents.EverySpace(), data) as env:
        play(env)
    expected = restored(data)["obs"].to_pylist()
    assert encodings(data) == {"raw"} and rb.compact(data)["files"] and encodings(data) == {"raw"}
    assert rb.compact(data, images="auto")["files"] and encodings(data) == {"frames"}
    assert restored(data)["obs"].to_pylist() == expected


def test_a_wrong_choice_is_refused(tmp_path, cli):
    refused = cli("record", "CartPole-v1", tmp_path, "--episodes=1", "--images=jpeg")
    assert refused.status == 2 and "--images is 'jpeg'. Choose auto or raw." in refused.err
    with pytest.raises(rb.RollbeamError, match="applies to transitions, not to jsonl"):
        rb.write(moving_dot([2]), tmp_path / "export", to="jsonl", images="raw")


@pytest.mark.parametrize("row_group_bytes", [1, 60_000, 10**7])
def test_outlines_give_each_segments_own_pieces(tmp_path, monkeypatch, row_group_bytes):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 50_000)
    monkeypatch.setattr(segments, "_ROW_GROUP_BYTES", row_group_bytes)
    lengths = [3, 170, 1, 1, 42, 90, 5]
    obs, new_obs = stacked(np.random.default_rng(0), lengths)
    write(tmp_path, episodes(lengths, obs=obs, new_obs=new_obs).split(50_000))
    file = opened(*data_files(tmp_path))

    def pieces(groups, batch):
        return zip(groups, batch.ids, batch.first_t, batch.lengths, batch.endings, strict=True)

    assert file.groups > 6
    for groups in (range(file.groups), range(2, 6), range(3, 4), range(0)):
        one_by_one = [(group, file.read(group)) for group in groups]
        expected = [piece for group, batch in one_by_one for piece in pieces([group] * len(batch), batch)]
        assert [piece for found in file.outlines(groups) for piece in pieces(*found)] == expected
