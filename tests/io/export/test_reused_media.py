"""Exports copy the JPEG, PNG and video that a dataset has kept, where its pixels are unchanged."""

import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollbeam as rb
from rollbeam.errors import DataError
from tests.support import media
from tests.support.lerobot_files import CAMERA, FPS
from tests.support.media import camera, decoded, encoded, scenes, stored_bytes

LENGTHS = [12, 12, 6]  # Each begins at a key frame, as LeRobot writes them.


@pytest.fixture(autouse=True)
def _small_row_groups(monkeypatch):
    monkeypatch.setenv("SVT_LOG", "1")
    monkeypatch.setattr("rollbeam.io.dataset.writer.ROW_GROUP_BYTES", 1 << 16)


def convert(source, destination, **options):
    rb.convert(source, destination, workers=1, **options)
    return destination


def clips(export, layout="rgb24"):
    """Each episode's frames, as PyAV plays them between the timestamps that LeRobot goes by."""
    found = []
    for row in pq.read_table(export / "meta/episodes").to_pylist():
        clip = {
            name: row[f"videos/{CAMERA}/{name}"] for name in ("file_index", "from_timestamp", "to_timestamp")
        }
        frames = media.played(export / f"videos/{CAMERA}/chunk-000/file-{clip['file_index']:03d}.mp4", layout)
        found.append(frames[round(clip["from_timestamp"] * FPS) : round(clip["to_timestamp"] * FPS)])
    return found


def embedded(export):
    return [cell["bytes"] for cell in pq.read_table(export / "data")[CAMERA].to_pylist()]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "lengths"),
    [
        *((kind, LENGTHS) for kind in ("av1 as in lerobot", "h264 b-frames", "mpeg4")),
        *((kind, [19]) for kind in ("h264 open", "hevc open", "depth as in lerobot")),
    ],
)
def test_a_video_comes_back_packet_for_packet(tmp_path, kind, lengths):
    video = media.lerobot_video(tmp_path / "source", lengths, kind)
    dataset = convert(tmp_path / "source", tmp_path / "data")
    export = convert(dataset, tmp_path / "export", to="lerobot")
    assert media.packets_of(export / video.relative_to(tmp_path / "source")) == media.packets_of(video)
    assert_same(camera(convert(export, tmp_path / "again")), camera(dataset))


def test_chosen_episodes_keep_their_frames_in_any_shard(tmp_path):
    video = media.lerobot_video(tmp_path / "source", LENGTHS, "h264 b-frames")
    options = {"to": "lerobot", "where": "episode_index != 1", "max_rows_per_file": 12}
    export = convert(tmp_path / "source", tmp_path / "export", **options)
    frames = media.played(video)
    assert len(list(export.rglob("*.mp4"))) == 2
    assert_same(clips(export), [frames[:12], frames[24:]])


def test_a_video_that_stands_still_is_copied_too(tmp_path):
    greys = np.repeat(np.uint8([40, 120, 40, 200, 40]), [9, 2, 8, 1, 10])
    images = greys[:, None, None, None] + np.zeros(media.SHAPE, np.uint8)
    video = media.lerobot_video(tmp_path / "source", LENGTHS, "av1 as in lerobot", images)
    frames = media.played(video)
    assert len(np.unique(frames, axis=0)) < 10
    dataset = convert(convert(tmp_path / "source", tmp_path / "data"), tmp_path / "copy", id_scope="file")
    assert_same(clips(convert(dataset, tmp_path / "export", to="lerobot")), np.split(frames, [12, 24]))


def reversed_in_time(batch):
    return batch.replace(**{"obs.images.top": lambda images: images[::-1]})


def one_pixel_changed(batch):
    def change(images):
        images[0, 0, 0, 0] ^= 1
        return images

    return batch.replace(**{"obs.images.top": change})


@pytest.mark.parametrize(
    ("kind", "options", "exporting"),
    [
        ("h264 b-frames", {"transform": reversed_in_time}, {}),
        ("h264 b-frames", {"transform": one_pixel_changed}, {}),
        ("h264 b-frames", {}, {"images": "raw"}),
        ("hevc open", {}, {}),  # Its episodes need each other's frames.
    ],
)
def test_frames_that_no_longer_are_a_video_become_exact_images(tmp_path, kind, options, exporting):
    media.lerobot_video(tmp_path / "source", LENGTHS, kind)
    dataset = convert(tmp_path / "source", tmp_path / "data", **options)
    export = convert(dataset, tmp_path / "export", to="lerobot", **exporting)
    assert media.info_of(export)["features"][CAMERA]["dtype"] == "image"
    np.testing.assert_array_equal(decoded(embedded(export)), np.concatenate(camera(dataset)))


def test_videos_of_two_codecs_become_exact_images(tmp_path):
    videos = [media.lerobot_video(tmp_path / kind, [5], kind) for kind in ("mpeg4", "h264 b-frames")]
    for kind in ("mpeg4", "h264 b-frames"):
        convert(tmp_path / kind, tmp_path / "data")
    export = convert(tmp_path / "data", tmp_path / "export", to="lerobot")
    np.testing.assert_array_equal(decoded(embedded(export)), np.concatenate(list(map(media.played, videos))))


def test_a_copy_that_plays_other_pixels_is_not_published(tmp_path, monkeypatch):
    media.lerobot_video(tmp_path / "source", [6], "mpeg4")
    dataset = convert(tmp_path / "source", tmp_path / "data")
    monkeypatch.setattr("rollbeam.io.formats.lerobot.copying.PixelConverter", lambda av: lambda *_: scenes(1))
    with pytest.raises(DataError, match=r'same pixels.*images="raw"'):
        convert(dataset, tmp_path / "export", to="lerobot")
    assert not list((tmp_path / "export").rglob("*.mp4"))


def test_lerobot_gets_the_files_that_any_reader_decodes_alike(tmp_path):
    images, turned = scenes(5), Image.Exif()
    turned[274] = 3
    files = [
        encoded(images[0]),
        encoded(images[1]),
        encoded(images[2], "PNG"),
        encoded(images[3, ..., 0]),
        encoded(images[4], exif=turned),
    ]
    source = media.lerobot_images(tmp_path / "source", files)
    dataset = convert(source, tmp_path / "data", transform=one_pixel_changed)
    found = embedded(convert(dataset, tmp_path / "export", to="lerobot"))
    assert [ours == theirs for ours, theirs in zip(found, files, strict=True)] == [
        False,
        True,
        True,
        False,
        False,
    ]
    np.testing.assert_array_equal(decoded(found), camera(dataset)[0])


@pytest.mark.parametrize("images", ["auto", "raw"])
def test_rlds_and_minari_get_the_jpegs_back(tmp_path, images):
    files = [[encoded(image) for image in scenes(length, length)] for length in (6, 2)]
    dataset = convert(media.rlds_images(tmp_path / "source", files), tmp_path / "data")
    rlds = convert(dataset, tmp_path / "rlds", to="rlds", images=images)
    minari = convert(dataset, tmp_path / "toy-v0", to="minari", images=images)
    shard = next(rlds.rglob("*.tfrecord-*")).read_bytes()
    assert {file in shard for each in files for file in each} == {images == "auto"}
    assert json.loads((minari / "data/metadata.json").read_text())["jpeg_encoding"] == (images == "auto")
    with h5py.File(minari / "data/main_data.hdf5") as file:
        stored = [[cell.tobytes() for cell in file[f"episode_{n}/observations/top"]] for n in range(2)]
    assert stored == (
        files if images == "auto" else [[one.tobytes() for one in decoded(each)] for each in files]
    )
    for export in (rlds, minari):
        again = convert(export, tmp_path / f"{export.name}-again")
        assert_same(camera(again, "new_obs"), [decoded(each[1:]) for each in files])
        assert (files[0][3] in stored_bytes(again)) == (images == "auto")


def test_one_final_png_among_jpegs_makes_minari_store_pixels(tmp_path):
    files = [*map(encoded, scenes(4)), encoded(scenes(5)[4], "PNG")]
    export = convert(media.rlds_images(tmp_path / "source", [files]), tmp_path / "toy-v0", to="minari")
    assert not json.loads((export / "data/metadata.json").read_text())["jpeg_encoding"]
    with h5py.File(export / "data/main_data.hdf5") as file:
        np.testing.assert_array_equal(file["episode_0/observations/top"], decoded(files))
