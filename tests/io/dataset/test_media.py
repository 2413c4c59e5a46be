"""JPEG, PNG and video stay in their own bytes, and only for pixels that they still decode to."""

import pickle
import sys

import apache_beam as beam
import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.episodes import media as episode_media
from rollbeam.episodes.batch import concat
from rollbeam.episodes.transitions import from_transitions, to_transitions_with_media
from rollbeam.errors import DataError, UsageError
from rollbeam.io.dataset.data_file import DataFile
from rollbeam.io.dataset.log import open_log
from rollbeam.io.media import FrameDecoder
from rollbeam.io.storage.location import Location
from tests.support import media
from tests.support.media import camera, camera_bytes, data_files, decoded, encoded, scenes, stored_bytes
from tests.support.sources import read_source

LENGTHS = [12, 12, 6]  # Each begins at a key frame, as LeRobot writes them.
TOP = ("obs", "images.top")


@pytest.fixture(autouse=True)
def _small_row_groups(monkeypatch):
    """Three or four rows each, as a real camera's frames give."""
    monkeypatch.setenv("SVT_LOG", "1")
    monkeypatch.setattr("rollbeam.io.dataset.writer.ROW_GROUP_BYTES", 1 << 16)


def convert(source, destination, **options):
    rb.convert(source, destination, workers=1, **options)
    return destination


@pytest.fixture
def jpegs(tmp_path):
    """A dataset of three episodes, and each one's files."""
    files = [[encoded(image) for image in scenes(6, seed)] for seed in range(3)]
    return convert(media.rlds_images(tmp_path / "rlds", files), tmp_path / "jpegs"), files


def assert_holds(dataset, files):
    """The dataset has each file once, little else, and gives Pillow's pixels."""
    stored = stored_bytes(dataset)
    assert [stored.count(file) for each in files for file in each] == [1] * sum(map(len, files))
    assert len(stored) < 1.1 * sum(len(file) for each in files for file in each)
    for obs, new_obs, own in zip(camera(dataset), camera(dataset, "new_obs"), files, strict=True):
        np.testing.assert_array_equal(obs, decoded(own[:-1]))
        np.testing.assert_array_equal(new_obs, decoded(own[1:]))


def assert_gives_frames(dataset, expected, lengths=LENGTHS):
    """In order, and a row at a time in any order from the file alone."""
    for obs, new_obs, own in zip(
        camera(dataset), camera(dataset, "new_obs"), np.split(expected, np.cumsum(lengths)[:-1]), strict=True
    ):
        np.testing.assert_array_equal(obs, own)
        np.testing.assert_array_equal(new_obs[:-1], own[1:])
        assert np.ma.getmaskarray(new_obs)[-1].all()
    rng = np.random.default_rng(0)
    for path in data_files(dataset):
        with path.open("rb") as opened:
            file = DataFile(opened, path)
            for group in rng.permutation(file.groups).tolist():
                rows, images = file.read(group, ["actions"]).actions, file.images(group, TOP)
                frames = np.cumsum([0, *lengths])[rows // 100] + rows % 100
                for row in rng.permutation(len(rows)):
                    np.testing.assert_array_equal(images.take(np.array([row]))[0], expected[frames[row]])
                some = rng.integers(len(rows), size=6)
                np.testing.assert_array_equal(images.take(some), expected[frames[some]])


@pytest.mark.parametrize("kind", ["av1 as in lerobot", "h264 b-frames", "h264 open", "hevc open", "mpeg4"])
def test_a_video_is_stored_once_and_decodes_as_pyav_plays_it(tmp_path, kind):
    lengths = [30] if "open" in kind else LENGTHS
    video = media.lerobot_video(tmp_path / "source", lengths, kind)
    dataset = convert(tmp_path / "source", tmp_path / "data")
    assert_gives_frames(dataset, media.played(video), lengths)
    assert open_log(Location.of(dataset)).state.files[0].row_groups > 6
    stored, packets = stored_bytes(dataset), media.packets_of(video)
    assert {stored.count(packet) for packet in packets if len(packet) > 128} == {1}
    assert camera_bytes(dataset) < sum(map(len, packets)) + 5000  # A frame's pixels would take 18,432.


def test_depth_video_keeps_its_packets_and_gives_the_readers_depths(tmp_path):
    video = media.lerobot_video(tmp_path / "source", LENGTHS, "depth as in lerobot")
    dataset = convert(tmp_path / "source", tmp_path / "data")
    codes = media.played(video, "gray12le")[..., None]
    metres = np.exp(np.log(3.51) + codes / 4095 * np.log(13.5 / 3.51)) - 3.5
    read = np.concatenate([each.obs["images.top"] for each in read_source(tmp_path / "source").episodes])
    np.testing.assert_allclose(read, 1000 * metres, atol=0.51)
    assert_gives_frames(dataset, read)
    stored = stored_bytes(dataset)
    assert {stored.count(packet) for packet in media.packets_of(video) if len(packet) > 128} == {1}


def test_a_videos_colour_matrix_and_range_are_kept(tmp_path):
    video = media.lerobot_video(
        tmp_path / "source", LENGTHS, "mpeg4", colorspace=1, color_primaries=1, color_trc=1
    )
    dataset = convert(tmp_path / "source", tmp_path / "data")
    assert_gives_frames(dataset, media.played(video))
    assert camera_bytes(dataset) < video.stat().st_size + 2000


@pytest.mark.parametrize("kind", ["h264 intra refresh", "mjpeg"])
def test_frames_that_do_not_decode_from_a_key_frame_or_of_other_codecs_are_pixels(tmp_path, kind):
    video = media.lerobot_video(tmp_path / "source", LENGTHS, kind)
    dataset = convert(tmp_path / "source", tmp_path / "data")
    assert_gives_frames(dataset, media.played(video))
    assert len(stored_bytes(dataset)) > 5 * np.prod(media.SHAPE)


def test_a_run_over_the_limit_is_stored_as_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr("rollbeam.io.formats.lerobot.video._MOST_RUN_PACKETS", 8)
    video = media.lerobot_video(tmp_path / "source", LENGTHS, "h264 b-frames")
    dataset = convert(tmp_path / "source", tmp_path / "data")
    assert_gives_frames(dataset, media.played(video))
    packets, stored = media.packets_of(video), stored_bytes(dataset)
    assert (packets[0] in stored, packets[24] in stored) == (False, True)


@pytest.mark.parametrize("layout", ["full", "compact"])
def test_each_file_decodes_alone_and_upkeep_keeps_the_video(tmp_path, layout):
    video = media.lerobot_video(tmp_path / "source", LENGTHS, "h264 b-frames")
    dataset = convert(tmp_path / "source", tmp_path / "data", max_rows_per_file=5, layout=layout)
    expected, limit = media.played(video), video.stat().st_size + 2000
    assert len(data_files(dataset)) > 5
    assert_gives_frames(dataset, expected)
    rb.compact(dataset, max_rows_per_file=1000, workers=1)
    copy = convert(dataset, tmp_path / "copy")
    for each in (dataset, copy):
        assert_gives_frames(each, expected)
        assert camera_bytes(each) < limit
    rb.delete(dataset, where="episode_index = 2", yes=True)
    assert_gives_frames(dataset, expected[:24], LENGTHS[:2])
    stored = stored_bytes(dataset)
    assert [packet in stored for packet in media.packets_of(video)[::12]] == [True, True, False]


@pytest.mark.parametrize("kind", ["av1 as in lerobot", "h264 b-frames", "h264 open", "hevc open"])
@pytest.mark.parametrize("way", ["where", "delete"])
def test_no_episode_holds_frames_of_one_that_begins_between_key_frames(tmp_path, kind, way):
    video = media.lerobot_video(tmp_path / "source", [15, 15], kind)
    where = {"where": "episode_index = 0"} if way == "where" else {}
    dataset = convert(tmp_path / "source", tmp_path / "data", max_rows_per_file=15, **where)
    if way == "delete":
        assert_gives_frames(dataset, media.played(video), [15, 15])
        rb.delete(dataset, where="episode_index = 1", yes=True)
    assert_gives_frames(dataset, media.played(video)[:15], [15])
    with av.open(video) as file:
        packets = [bytes(each) for each in sorted(filter(bytes, file.demux()), key=lambda each: each.pts)]
    stored = stored_bytes(dataset)
    assert packets[0] in stored and not any(
        each in stored for each in set(packets[15:]) - set(packets[:15]) if len(each) > 16
    )


def test_rlds_images_stay_through_every_way_of_copying(jpegs, tmp_path):
    dataset, files = jpegs
    assert_holds(dataset, files)
    rb.write(rb.open_dataset(dataset).episodes(), tmp_path / "written")
    assert_holds(tmp_path / "written", files)
    with beam.Pipeline(runner="FnApiRunner", argv=[]) as p:
        episodes = p | rb.ReadEpisodes(tmp_path / "rlds") | beam.FlatMap(iter).with_output_types(rb.Episodes)
        rows = episodes | "Episodes" >> beam.Reshuffle() | rb.ToTransitions() | "Rows" >> beam.Reshuffle()
        rows | rb.WriteTransitions(tmp_path / "piped")
    assert_holds(tmp_path / "piped", files)
    rb.delete(dataset, where=f"eps_id = '{rb.open_dataset(dataset)[2].ids[0]}'", yes=True)
    assert_holds(dataset, files[:2])


def test_steps_that_the_commit_merges_keep_their_files(jpegs, tmp_path):
    dataset, files = jpegs
    batch = concat(list(rb.open_dataset(dataset).episodes()))
    rb.write([batch.slice(0, 1)], tmp_path / "merged")
    rb.write([batch], tmp_path / "merged")
    assert_holds(tmp_path / "merged", files)


def test_users_see_only_ordinary_images(jpegs):
    dataset, files = jpegs
    table = pa.table(rb.open_dataset(dataset).to_arrow())
    assert table["obs"].combine_chunks().field("top")[0].as_py() == decoded(files[0])[0].tobytes()
    assert set(table.schema.metadata or ()) <= {b"rollbeam.spec"}
    assert rb.open_dataset(dataset)[0].columns == ["obs", "actions", "rewards", "new_obs", "split"]


def test_raw_stores_the_pixels(jpegs, tmp_path):
    dataset, files = jpegs
    (path,) = data_files(convert(dataset, tmp_path / "raw", images="raw"))
    assert pq.read_table(path)["obs"][0]["top"].as_py() == decoded(files[0])[0].tobytes()


@pytest.mark.parametrize("shape", [(64, 96, 3), (3, 64, 96)])
def test_images_in_lerobots_data_files_stay(tmp_path, shape):
    files = [encoded(image, "PNG") for image in scenes(5)]
    dataset = convert(media.lerobot_images(tmp_path / "source", files, shape), tmp_path / "data")
    np.testing.assert_array_equal(camera(dataset)[0], scenes(5))
    assert [stored_bytes(dataset).count(file) for file in files] == [1] * 5


def test_alohas_padded_frames_stay_and_keep_their_colours(tmp_path):
    files = [encoded(image) for image in scenes(9)]
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = file["observations/qpos"] = np.arange(18.0).reshape(9, 2)
        file["observations/images/top"] = [np.frombuffer(each.ljust(9000, b"\0"), np.uint8) for each in files]
        file["compress_len"] = [list(map(len, files))]
    dataset = convert(tmp_path / "episode_0.hdf5", tmp_path / "data")
    (episode,) = rb.open_dataset(dataset).episodes()
    np.testing.assert_array_equal(episode.obs["images"]["top"], decoded(files)[..., ::-1])
    np.testing.assert_array_equal(episode.new_obs["images"]["top"][:-1], decoded(files)[1:, ..., ::-1])
    assert sum(map(len, files)) < len(stored_bytes(dataset)) < 1.1 * sum(map(len, files))


def edited(batch, rng):
    """One of the things that a user's step can do to a batch."""
    rows = batch.num_steps

    def nudged(images):
        images[rng.random(len(images)) < 0.3, 5, 7, 1] ^= 1
        return images

    def in_rows():
        table = to_transitions_with_media(batch)
        shuffled = table["obs"].take(rng.permutation(rows))
        return from_transitions(table.set_column(table.schema.get_field_index("obs"), "obs", shuffled))

    edits = [
        lambda: batch.replace(**{"obs.images.top": nudged}),
        lambda: batch.replace(**{"obs.images.top": lambda images: np.roll(images, 1, axis=0)}),
        lambda: batch.replace(**{"obs.images.top": lambda images: images[..., ::-1]}),
        lambda: batch.replace(copy=batch.obs["images.top"][::-1]),
        lambda: batch.with_column("new_obs", batch.steps["obs"].take(rng.permutation(rows))),
        lambda: batch.take(rng.permutation(len(batch))),
        lambda: batch.filter_rows((rng.random(rows) < 0.8) | (np.arange(rows) == 0)),
        lambda: concat([pickle.loads(pickle.dumps(each)) for each in batch]),
        in_rows,
    ]
    return edits[rng.integers(len(edits))]()


def by_step(table):
    return table.sort_by([("eps_id", "ascending"), ("t", "ascending")]).to_pylist()


@pytest.mark.parametrize("collides", [False, True])
@pytest.mark.parametrize("source", ["jpeg", "video"])
def test_whatever_is_done_to_a_batch_its_own_pixels_are_stored(tmp_path, monkeypatch, source, collides):
    if collides:  # Every checksum is the same, so that only comparing the pixels can tell.
        monkeypatch.setattr(episode_media, "zlib", type("Colliding", (), {"crc32": lambda data: 0}))
    if source == "video":
        media.lerobot_video(tmp_path / "source", [12, 4], "h264 b-frames")
    else:
        media.lerobot_images(tmp_path / "source", [encoded(image) for image in scenes(12)])
    first, kept = concat(read_source(tmp_path / "source").episodes), 0
    for seed in range(5):
        rng, batch = np.random.default_rng([seed, collides]), first
        for _ in range(3):
            batch = edited(batch, rng)
        rb.write([batch], auto := tmp_path / f"auto{seed}")
        rb.write([batch], raw := tmp_path / f"raw{seed}", images="raw")
        plain = pa.concat_tables(pq.read_table(path) for path in data_files(raw))
        assert by_step(pa.table(rb.open_dataset(auto).to_arrow())) == by_step(plain)
        kept += any(each.media for each in rb.open_dataset(auto).episodes())
    assert kept


def blanked(batch):
    return batch.replace(**{"obs.top": lambda images: images * (images[:, :1, :1, :1] % 2)})


def test_a_transforms_changed_frames_leave_no_file_behind(jpegs, tmp_path):
    _, files = jpegs
    dataset = convert(tmp_path / "rlds", tmp_path / "changed", transform=blanked)
    assert len(data_files(dataset)) == 1
    stays = [decoded(each)[:, 0, 0, 0] % 2 == 1 for each in files]
    assert 3 < np.sum(stays) < 15
    for images, own, keeps in zip(camera(dataset), files, stays, strict=True):
        np.testing.assert_array_equal(images, (decoded(own) * keeps[:, None, None, None])[:-1])
        assert [file in stored_bytes(dataset) for file in own] == keeps.tolist()


def test_a_frame_that_is_masked_does_not_stay_in_its_neighbours_packets(tmp_path):
    video = media.lerobot_video(tmp_path / "source", [6], "av1 as in lerobot")
    shown = np.uint8([1, 1, 0, 1, 1, 1])[:, None, None, None]
    (batch,) = read_source(tmp_path / "source").episodes
    rb.write(batch.replace(**{"obs.images.top": lambda images: images * shown}), tmp_path / "data")
    np.testing.assert_array_equal(camera(tmp_path / "data")[0], media.played(video) * shown)
    stored = stored_bytes(tmp_path / "data")
    assert [packet in stored for packet in media.packets_of(video)[::2]] == [True, False, True]


def test_a_batch_carries_only_the_bytes_that_its_rows_can_use(jpegs):
    dataset, files = jpegs
    batch = concat(list(rb.open_dataset(dataset).episodes()))
    sent = batch.slice_rows(5, 7).to_bytes()
    assert [file for each in files for file in each if file in sent] == files[1][:3]
    assert not batch.replace(**{"obs.top": None}).media


def test_only_the_images_that_are_asked_for_are_decoded(jpegs, monkeypatch):
    dataset, files = jpegs
    seen, pixels = [], FrameDecoder.pixels
    monkeypatch.setattr(FrameDecoder, "pixels", lambda self, frame: seen.append(frame) or pixels(self, frame))
    opened = rb.open_dataset(dataset)
    assert sum(len(each["actions"]) for each in opened.transitions(columns=["obs.state", "actions"])) == 15
    opened.steps(columns=["obs.top"])[[7]]
    assert [frame.run.packets for frame in seen] == [(files[1][2],)]


def test_reading_without_the_extra_names_it(jpegs, monkeypatch):
    dataset, _ = jpegs
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert len(rb.open_dataset(dataset).steps(columns=["obs.state"])[[0, 1]]["obs.state"]) == 2
    for read in (lambda: rb.open_dataset(dataset)[0], lambda: rb.verify(dataset)):
        with pytest.raises(UsageError, match="'formats' extra"):
            read()


def test_reading_video_without_the_extra_names_it(tmp_path, monkeypatch):
    media.lerobot_video(tmp_path / "source", [3], "mpeg4")
    dataset = convert(tmp_path / "source", tmp_path / "data")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UsageError, match="'formats' extra"):
        camera(dataset)


def test_a_flipped_bit_is_a_data_error_that_verify_finds(tmp_path, cli):
    video = media.lerobot_video(tmp_path / "source", LENGTHS, "h264 b-frames")
    (path,) = data_files(convert(tmp_path / "source", tmp_path / "data", compress={"*": "none"}))
    content = bytearray(path.read_bytes())
    content[content.index(media.packets_of(video)[12]) + 200] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match=path.name):  # Its packets lie in an earlier segment.
        rb.open_dataset(tmp_path / "data").steps(columns=["obs.images.top"])[[22]]
    assert cli("verify", tmp_path / "data").status == 1


@pytest.mark.parametrize("source", ["jpeg", "video"])
def test_bytes_that_do_not_decode_under_a_right_checksum_are_found_too(tmp_path, monkeypatch, cli, source):
    def truncated(self, packet, **options):
        return self._blob(packet[: len(packet) // 3])

    monkeypatch.setattr("rollbeam.io.dataset.images.media._Writer._packet", truncated)
    if source == "video":
        media.lerobot_video(tmp_path / "source", [5], "av1 as in lerobot")
    else:
        media.lerobot_images(tmp_path / "source", [encoded(image) for image in scenes(5)])
    dataset = convert(tmp_path / "source", tmp_path / "data")
    with pytest.raises(DataError, match=r"part-.*obs\.images\.top: .* is damaged"):
        camera(dataset)
    assert cli("verify", dataset).status == 1


def test_octo_bridge_is_smaller_than_its_source(samples, tmp_path):
    source = samples / "rlds/octo-bridge"
    dataset = convert(source, tmp_path / "data")
    sizes = [
        sum(path.stat().st_size for path in each.rglob("*") if path.is_file()) for each in (dataset, source)
    ]
    assert sizes[0] < sizes[1]
    stored = concat(list(rb.open_dataset(dataset).episodes()))
    assert stored.steps == concat(read_source(source).episodes).steps
