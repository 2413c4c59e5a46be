"""What counts as the same LeRobot source, and the ids of its episodes."""

import json
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.errors import RollbeamError
from tests.support.lerobot_files import CAMERA, frames, v3_video, write_v2, write_v3, write_video
from tests.support.sources import read_source


def robot(folder, version=3, count=2):
    tables = [frames(number, 3) for number in range(count)]
    if version == 2:
        return write_v2(folder, tables, "mpeg4")
    return write_v3(folder, [[table] for table in tables], "mpeg4")


def set_tasks(source, *texts):
    rows = [{"task_index": number, "task": text} for number, text in enumerate(texts)]
    if (source / "meta/tasks.jsonl").exists():
        (source / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    else:
        pq.write_table(pa.Table.from_pylist(rows), source / "meta/tasks.parquet")


def tasks_in(path):
    return sorted(task for each in read_source(path).episodes for task in each.steps["task"].to_pylist())


def ids_in(path, **options):
    return sorted(each.ids[0] for each in read_source(path, **options).episodes)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("text", ["s", "shove it all the way"])
def test_a_corrected_task_is_a_changed_source(tmp_path, version, text):
    source, out = robot(tmp_path / "in", version), tmp_path / "out"
    rb.convert(source, out)
    ids = ids_in(out)
    set_tasks(source, text, "pull")
    with pytest.raises(RollbeamError, match="replace"):
        rb.convert(source, out)
    assert tasks_in(out) == ["pull"] * 3 + ["push"] * 3
    summary = rb.convert(source, out, replace=True)
    assert summary["steps"] == 3 and not any("already" in each for each in summary["warnings"])
    assert (tasks_in(out), ids_in(out)) == (["pull"] * 3 + [text] * 3, ids)
    assert rb.convert(source, out)["steps"] == 0
    set_tasks(source, "push", "pull")
    rb.convert(source, out, replace=True)
    assert (tasks_in(out), ids_in(out)) == (["pull"] * 3 + ["push"] * 3, ids)


@pytest.mark.parametrize("version", [2, 3])
def test_new_tasks_and_episodes_convert_only_what_is_new(tmp_path, version):
    source, out = robot(tmp_path / "in", version), tmp_path / "out"
    rb.convert(source, out)
    set_tasks(robot(source, version, 3), "push", "pull", "lift")
    summary = rb.convert(source, out)
    assert (summary["steps"], summary["changed_sources"], len(tasks_in(out))) == (3, 0, 9)


def test_a_task_is_corrected_while_the_video_grows(tmp_path):
    source, out = robot(tmp_path / "in"), tmp_path / "out"
    rb.convert(source, out)
    set_tasks(robot(source, count=3), "shove", "pull")
    with pytest.raises(RollbeamError, match="replace"):
        rb.convert(source, out)
    rb.convert(source, out, replace=True)
    assert tasks_in(out) == ["pull"] * 3 + ["shove"] * 6


def test_a_copy_from_before_a_correction_is_not_stored_under_the_same_ids(tmp_path):
    source, out = robot(tmp_path / "in"), tmp_path / "out"
    shutil.copytree(source, tmp_path / "copy")
    rb.convert(source, out)
    set_tasks(source, "shove", "pull")
    rb.convert(source, out, replace=True)
    assert rb.convert(tmp_path / "copy", out)["steps"] == 0
    assert tasks_in(out) == ["pull"] * 3 + ["shove"] * 3


@pytest.mark.parametrize("version", [2, 3])
def test_ids_are_the_same_without_videos(tmp_path, version):
    source = robot(tmp_path / "in", version)
    rb.convert(source, tmp_path / "all")
    rb.convert(source, tmp_path / "states", videos=False)
    assert ids_in(tmp_path / "all") == ids_in(tmp_path / "states") == ids_in(source, videos=False)
    assert rb.convert(source, tmp_path / "states", videos=False)["steps"] == 0


def test_ids_are_the_same_with_some_cameras(tmp_path):
    side = "observation.images.side"
    source = write_v2(tmp_path, [frames(0, 3)], "mpeg4", {side: {"dtype": "video", "shape": [64, 96, 3]}})
    write_video(source / f"videos/chunk-000/{side}/episode_000000.mp4", [7, 8, 9], "mpeg4")
    for camera in (CAMERA, side):
        assert ids_in(source, format_options={"cameras": camera}) == ids_in(source)


def test_the_same_rows_with_another_video_are_kept(tmp_path):
    write_video(v3_video(robot(tmp_path / "in/b"), 0), range(50, 56), "mpeg4")
    robot(tmp_path / "in/a")
    assert len(set(ids_in(tmp_path / "in"))) == 4
    assert ids_in(tmp_path / "in", videos=False) == ids_in(tmp_path / "in/a")


def test_videos_that_cannot_be_read_do_not_stop_a_reading_without_them(tmp_path, monkeypatch):
    v3_video(robot(tmp_path / "a"), 0).write_bytes(b"not a video")
    robot(tmp_path / "b")
    assert len(ids := ids_in(tmp_path / "a", videos=False)) == 2
    monkeypatch.setitem(sys.modules, "av", None)
    assert ids_in(tmp_path / "b", videos=False) == ids
