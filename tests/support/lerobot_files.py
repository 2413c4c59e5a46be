"""Writing LeRobot datasets, with videos whose frames show their own numbers."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS, BITS, CAMERA = 10, 12, "observation.images.top"
SHAPE = (64, 8 * BITS, 3)
_QUIET = {"libx264": {"bf": "3"}, "libx265": {"x265-params": "log-level=none:keyint=12:pools=none"}}


def painted(number):
    """A stripe per bit, which survives any codec."""
    stripes = np.repeat(number >> np.arange(BITS) & 1, 8) * 255
    return np.ascontiguousarray(np.broadcast_to(stripes[None, :, None], SHAPE), np.uint8)


def painted_numbers(frames):
    return ((np.asarray(frames)[:, 32, 4::8, 1] > 127) @ (1 << np.arange(BITS))).tolist()


def write_video(path, numbers, codec="libx264", rate=FPS, options=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, {"g": "12", **_QUIET.get(codec, {})})
        stream.height, stream.width, stream.pix_fmt = *SHAPE[:2], "yuv420p"
        for number in numbers:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(painted(number), format="rgb24")))
        container.mux(stream.encode())


def frames(number, length, **changes):
    """Frame t of episode n has the state [n, t] and the action 100 n + t, which its video shows too."""
    t = np.arange(length)
    columns = {
        "observation.state": pa.array([[number, step] for step in range(length)], pa.list_(pa.float32(), 2)),
        "action": 100 * number + t,
        "timestamp": (t / FPS).astype(np.float32),
        "frame_index": t,
        "episode_index": np.full(length, number),
        "task_index": np.full(length, number % 2),
    }
    columns |= {name.replace("__", "."): values for name, values in changes.items()}
    return pa.table({name: values for name, values in columns.items() if values is not None})


def _write_info(folder, video, features, **info):
    usual = {
        "observation.state": {"dtype": "float32", "shape": [2]},
        "action": {"dtype": "int64", "shape": [1]},
        CAMERA: {"dtype": "video", "shape": list(SHAPE)} if video else None,
    }
    features = {name: each for name, each in (usual | (features or {})).items() if each}
    (folder / "meta").mkdir(parents=True, exist_ok=True)
    (folder / "meta/info.json").write_text(json.dumps({"fps": FPS, "features": features, **info}))


def _write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def v2_video(folder, number):
    return folder / f"videos/chunk-{number // 2:03d}/{CAMERA}/episode_{number:06d}.mp4"


def v2_data(folder, number):
    return folder / f"data/chunk-{number // 2:03d}/episode_{number:06d}.parquet"


def write_v2(folder, tables, video=None, features=None, **info):
    """`video` names a codec."""
    usual = {
        "codebase_version": "v2.1",
        "chunks_size": 2,
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }
    _write_info(folder, video, features, **usual | info)
    lines = {
        "episodes": [{"episode_index": number, "length": len(table)} for number, table in enumerate(tables)],
        "tasks": [{"task_index": 0, "task": "push"}, {"task_index": 1, "task": "pull"}],
    }
    for name, rows in lines.items():
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for number, table in enumerate(tables):
        _write_table(v2_data(folder, number), table)
        if video:
            write_video(v2_video(folder, number), table["action"].to_pylist(), video)
    return folder


def v3_video(folder, index):
    return folder / f"videos/{CAMERA}/chunk-000/file-{index:03d}.mp4"


def write_v3(folder, files, video=None, features=None, per_video=100, row_group_size=None):
    """`files` has the episodes of each data file. Videos are cut elsewhere: after `per_video` episodes."""
    paths = {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    _write_info(folder, video, features, codebase_version="v3.0", **paths)
    _write_table(folder / "meta/tasks.parquet", pa.table({"task_index": [1, 0], "task": ["pull", "push"]}))
    listed, shown = [], {}
    for index, tables in enumerate(files):
        path = folder / f"data/chunk-000/file-{index:03d}.parquet"
        _write_table(path, pa.concat_tables(tables), row_group_size=row_group_size)
        for table in tables:
            number, film = table["episode_index"][0].as_py(), len(listed) // per_video
            row = {
                "episode_index": number,
                "length": len(table),
                "data/chunk_index": 0,
                "data/file_index": index,
            }
            if video:
                start = len(shown.setdefault(film, []))
                shown[film] += table["action"].to_pylist()
                clip = {"chunk_index": 0, "file_index": film, "from_timestamp": start / FPS}
                clip["to_timestamp"] = len(shown[film]) / FPS
                row |= {f"videos/{CAMERA}/{name}": value for name, value in clip.items()}
            listed.append(row)
    _write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed))
    for film, numbers in shown.items():
        write_video(v3_video(folder, film), numbers, video)
    return folder
