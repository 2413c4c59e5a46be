"""LeRobot datasets with depth, and those whose metadata is incomplete or contradicts their files."""

import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbeam.errors import DataError, UsageError
from tests.io.formats.test_lerobot import LENGTHS, assert_lined_up, episodes
from tests.support.array_files import encoded
from tests.support.lerobot_files import CAMERA, FPS, SHAPE, frames, v3_video, write_v2, write_v3
from tests.support.sources import read_source

SIDE = "observation.images.side"
LISTING = "meta/episodes/chunk-000/file-000.parquet"


def relist(source, **columns):
    listed = pq.read_table(source / LISTING).to_pydict() | columns
    pq.write_table(pa.table(listed), source / LISTING)


def change_info(source, change):
    info = json.loads((source / "meta/info.json").read_text())
    change(info)
    (source / "meta/info.json").write_text(json.dumps(info))


def depth_dataset(folder, codes, info, layout="gray12le"):
    features = {CAMERA: {"dtype": "video", "shape": [64, 64, 1], "info": info}}
    write_v3(folder, [[frames(0, len(codes))]], "mpeg4", features)
    with av.open(str(v3_video(folder, 0)), "w") as container:
        stream = container.add_stream("ffv1", FPS)
        stream.height, stream.width, stream.pix_fmt = 64, 64, layout
        for frame in codes.astype(np.uint16):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format=layout)))
        container.mux(stream.encode())
    return folder


@pytest.mark.parametrize(
    ("stated", "dtype", "unit"),
    [
        ({}, "uint16", 1000),
        ({"depth_unit": "m"}, "float32", 1),
        ({"video.use_log": False, "video.depth_max": 20.0}, "uint16", 1000),
        ({"video.depth_max": 1.0, "video.shift": 0.5}, "float32", 1000),
        ({"video.depth_max": 200.0}, "float32", 1000),
    ],
)
def test_depth_codes_become_the_depths_that_were_recorded(tmp_path, stated, dtype, unit):
    low, high, shift = 0.01, stated.get("video.depth_max", 10.0), stated.get("video.shift", 3.5)
    metres = np.random.default_rng(0).uniform(low, high, (3, 64, 64))
    scaled = (lambda each: np.log(each + shift)) if stated.get("video.use_log", True) else np.asarray
    codes = np.rint(4095 * (scaled(metres) - scaled(low)) / (scaled(high) - scaled(low)))
    read = read_source(depth_dataset(tmp_path, codes, {"is_depth_map": True, **stated}))
    depths = read.episodes[0].obs["images.top"]
    assert (depths.dtype, depths.shape, read.notes.warnings) == (dtype, (3, 64, 64, 1), [])
    np.testing.assert_allclose(depths[..., 0] / unit, metres, atol=high / 1900)
    assert len(np.unique(depths)) == len(np.unique(codes))


def test_a_metre_is_not_its_code(tmp_path):
    source = depth_dataset(tmp_path, np.full((1, 64, 64), 755), {"video.is_depth_map": True})
    assert np.unique(read_source(source).episodes[0].obs["images.top"]).tolist() == [1000]


def test_grey_that_holds_no_codes_is_read_as_stored(tmp_path):
    values = np.full((1, 64, 64), 755)
    plain = read_source(depth_dataset(tmp_path / "plain", values, {}))
    marked = read_source(depth_dataset(tmp_path / "marked", values, {"is_depth_map": True}, "gray10le"))
    for read in (plain, marked):
        assert np.unique(read.episodes[0].obs["images.top"]).tolist() == [755]
    assert not plain.notes.warnings and "no depth codes" in marked.notes.warnings[0]


def test_an_impossible_depth_scale_is_named(tmp_path):
    source = depth_dataset(tmp_path, np.zeros((1, 64, 64)), {"is_depth_map": True, "video.shift": -1})
    with pytest.raises(DataError, match=rf"info\.json: {CAMERA}: .*make no scale"):
        read_source(source)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_depth_images_are_exact(tmp_path, dtype):
    depths = np.random.default_rng(0).uniform(0, 9000, (2, 6, 7)).astype(dtype)
    cells = [{"bytes": encoded(each, "TIFF"), "path": "frame.tiff"} for each in depths]
    features = {"observation.depth": {"dtype": "image", "shape": [6, 7, 1], "info": {"is_depth_map": True}}}
    read = read_source(write_v3(tmp_path, [[frames(0, 2, observation__depth=cells)]], features=features))
    np.testing.assert_array_equal(read.episodes[0].obs["depth"], depths[..., None], strict=True)
    assert not read.notes.warnings


@pytest.mark.parametrize("listed", [[0, 0, 0, 1, 1], [0, 0, 0, 0, 0], [2, 2, 1, 0, 0]])
def test_episodes_listed_under_the_wrong_file_keep_their_videos(tmp_path, listed):
    tables = episodes()
    source = write_v3(tmp_path, [tables[:2], tables[2:4], tables[4:]], "mpeg4", per_video=2)
    relist(source, **{"data/file_index": listed})
    read = read_source(source)
    assert_lined_up(read)
    assert not read.notes.warnings


def test_a_listed_episode_without_rows_is_named(tmp_path):
    source = write_v3(tmp_path, [episodes()])
    pq.write_table(pa.concat_tables(episodes()[:4]), source / "data/chunk-000/file-000.parquet")
    assert ["have no rows: 4." in each for each in read_source(source).notes.warnings] == [True]


@pytest.mark.parametrize("version", [2, 3])
def test_paths_that_are_not_given_are_the_usual_ones(tmp_path, version):
    write_v2(tmp_path, episodes(), "mpeg4") if version == 2 else write_v3(tmp_path, [episodes()], "mpeg4")
    change_info(tmp_path, lambda info: [info.pop("data_path"), info.pop("video_path")])
    assert_lined_up(read_source(tmp_path))


def test_lance_storage_is_called_that(tmp_path):
    source = write_v3(tmp_path, [episodes()])
    (source / "data").rename(source / "frames.lance")
    change_info(source, lambda info: info.update(storage_format="lance"))
    with pytest.raises(DataError, match=r"Lance tables.*Convert the Parquet dataset"):
        read_source(source)


def clip_times(starts):
    stops = np.add(starts, LENGTHS)
    return {
        f"videos/{CAMERA}/{end}_timestamp": np.divide(at, FPS)
        for end, at in (("from", starts), ("to", stops))
    }


@pytest.mark.parametrize("starts", [[0, 7, 0, 38, 51], [0, 7, 8, 0, 13], [0, 0, 0, 0, 0]])
def test_overlapping_clips_get_their_own_frames_where_the_video_shows_them(tmp_path, starts):
    source = write_v3(tmp_path, [episodes()[:2], episodes()[2:]], "libx264")
    relist(source, **clip_times(starts))
    read = read_source(source)
    assert_lined_up(read)
    assert ["overlap" in each for each in read.notes.warnings] == [True]


def test_other_overlaps_are_refused_with_ways_out(tmp_path):
    source = write_v3(tmp_path, [episodes()], "libx264", per_video=4)
    relist(source, **{f"videos/{CAMERA}/file_index": [0] * 5})  # The last now has the first's frames.
    with pytest.raises(DataError, match=r"episode 0: .*overlaps that of episode 4.*shared_frames=true"):
        read_source(source)
    assert_lined_up(read_source(source, on_error="skip"), [1, 2, 3])
    assert len(read_source(source, videos=False).episodes) == 5
    first, *_, last = read_source(source, format_options={"shared_frames": "true"}).episodes
    np.testing.assert_array_equal(last.obs["images.top"], first.obs["images.top"][:5])


def test_a_clip_that_is_only_listed_too_long_overlaps_nothing(tmp_path):
    source = write_v3(tmp_path, [episodes()], "libx264")
    relist(source, **{f"videos/{CAMERA}/to_timestamp": [9.0] * 5})
    read = read_source(source)
    assert_lined_up(read)
    assert not read.notes.warnings


@pytest.fixture
def two_cameras(tmp_path):
    """Of the second, there is no video."""
    side = {SIDE: {"dtype": "video", "shape": list(SHAPE)}}
    return write_v3(tmp_path, [episodes()], "mpeg4", side, per_video=3)


@pytest.mark.parametrize("mapping", [{}, {"obs": f"observation.state,{CAMERA}"}, {"obs": "observation.*"}])
def test_an_absent_camera_is_left_out(two_cameras, mapping):
    read = read_source(two_cameras, mapping=mapping)
    assert_lined_up(read)
    assert set(read.episodes[0].obs) == {"state", "images.top"}
    assert [f"left out {SIDE}" in each for each in read.notes.warnings] == [True]


def test_an_absent_camera_that_is_asked_for_is_an_error(two_cameras):
    with pytest.raises(DataError, match=f"no video of {SIDE}"):
        read_source(two_cameras, mapping={"obs": f"observation.state,{SIDE}"})
    with pytest.raises(UsageError, match=f"no video 'top'. Choose from {CAMERA}, {SIDE}"):
        read_source(two_cameras, format_options={"cameras": "top"})


def test_a_camera_with_some_videos_can_be_done_without(two_cameras):
    listed = pq.read_table(two_cameras / LISTING).to_pydict()
    relist(two_cameras, **{name.replace(CAMERA, SIDE): values for name, values in listed.items()})
    shutil.copytree(two_cameras / "videos" / CAMERA, two_cameras / "videos" / SIDE)
    (two_cameras / "videos" / SIDE / "chunk-000/file-001.mp4").unlink()
    with pytest.raises(DataError, match=f"episode 3: .*is missing.*--format-option cameras={CAMERA},"):
        read_source(two_cameras)
    assert_lined_up(read_source(two_cameras, format_options={"cameras": CAMERA}))


def test_the_sample_with_overlapping_clips_gets_each_frame_once(samples):
    read = read_source(samples / "layouts/lerobot-overlapping-clips/source")
    shades = np.concatenate([each.obs["images.top"].mean(axis=(1, 2, 3)) for each in read.episodes])
    np.testing.assert_allclose(shades, np.arange(10, 171, 20), atol=2)
