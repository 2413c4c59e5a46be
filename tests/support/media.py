"""Sources of JPEG, PNG and video, with the pixels that Pillow and PyAV themselves get from them."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import rollbeam as rb
from tests.support import lerobot_files, rlds_files
from tests.support.lerobot_files import CAMERA, FPS

SHAPE = (64, 96, 3)
_X265 = "log-level=none:pools=none:frame-threads=1"
# The encoder, its pixel format and its options.
VIDEOS = {
    "av1 as in lerobot": ("libsvtav1", "yuv420p", {"g": "2", "crf": "30", "preset": "12"}),
    "h264 b-frames": ("libx264", "yuv420p", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}),
    "h264 open": ("libx264", "yuv420p", {"x264-params": "keyint=8:bframes=2:b-adapt=0:open-gop=1"}),
    "hevc open": ("libx265", "yuv420p", {"x265-params": f"{_X265}:keyint=8:bframes=3:b-adapt=0"}),
    "depth as in lerobot": ("libx265", "gray12le", {"g": "2", "x265-params": f"{_X265}:lossless=1"}),
    "mpeg4": ("mpeg4", "yuv420p", {"g": "6"}),
    "h264 intra refresh": ("libx264", "yuv420p", {"x264-params": "keyint=8:intra-refresh=1:bframes=0"}),
    "mjpeg": ("mjpeg", "yuvj420p", {}),
}


def scenes(count, seed=0, shape=SHAPE):
    """A textured picture that moves sideways."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (shape[0] // 4, shape[1] // 4, 3), np.uint8)
    picture = np.asarray(Image.fromarray(coarse).resize(shape[1::-1]))
    return np.stack([np.roll(picture, 2 * step, axis=1) for step in range(count)])


def encoded(pixels, format="JPEG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decoded(files):
    return np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])


def played(path, layout="rgb24"):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format=layout) for frame in container.decode(video=0)])


def packets_of(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def film(path, images, kind, **colours):
    codec, layout, options = VIDEOS[kind]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, options)
        stream.height, stream.width, stream.pix_fmt = *images.shape[1:3], layout
        for name, value in colours.items():
            setattr(stream.codec_context, name, value)
        for image in images:
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def lerobot_video(folder, lengths, kind, images=None, **colours):
    """Episodes that share one video, with key frames wherever its kind has them. Returns the video's path."""
    images = scenes(sum(lengths)) if images is None else images
    feature = {"dtype": "video", "shape": list(images.shape[1:])}
    if "depth" in kind:
        feature = {"dtype": "video", "shape": [*images.shape[1:3], 1], "info": {"is_depth_map": True}}
    tables = [lerobot_files.frames(number, length) for number, length in enumerate(lengths)]
    lerobot_files.write_v3(folder, [tables], "mpeg4", {CAMERA: feature})
    film(path := lerobot_files.v3_video(folder, 0), images, kind, **colours)
    return path


def lerobot_images(folder, files, shape=SHAPE):
    cells = pa.array([{"bytes": file, "path": None} for file in files])
    table = lerobot_files.frames(0, len(files)).append_column(CAMERA, cells)
    return lerobot_files.write_v3(folder, [[table]], features={CAMERA: {"dtype": "image", "shape": shape}})


def rlds_images(folder, episodes, shape=SHAPE):
    """`episodes` has the files of each, with the final observation's."""
    camera = rlds_files.tensor("uint8", *shape, kind="image")
    features = rlds_files.declared(
        observation=rlds_files.members(top=camera, state=rlds_files.tensor("float32"))
    )
    records = [
        rlds_files.episode(
            len(files),
            observation=None,
            **{"observation/top": list(files), "observation/state": np.arange(len(files)) + 0.5},
        )
        for files in episodes
    ]
    return rlds_files.write_rlds(folder, [records], features)


def camera(dataset, column="obs"):
    """Each episode's images, in the order of the ids' numbers."""
    episodes = sorted(rb.open_dataset(dataset).episodes(), key=lambda each: int(each.ids[0].split("-")[-1]))
    values = [each.column(column) for each in episodes]
    return [next(leaf for key, leaf in each.items() if "top" in key) for each in values]


def data_files(dataset):
    return sorted((dataset / "data").glob("*.parquet"))


def stored_bytes(dataset):
    """All the binary cells of the data files, as a plain Parquet reader finds them."""
    found = []
    for path in data_files(dataset):
        table = pq.read_table(path).flatten().flatten()
        cells = (column.to_pylist() for column in table.columns if pa.types.is_large_binary(column.type))
        found += [cell for column in cells for cell in column if cell]
    return b"".join(found)


def camera_bytes(dataset):
    """What the camera's columns take in the data files."""
    footers = map(pq.read_metadata, data_files(dataset))
    groups = (footer.row_group(number) for footer in footers for number in range(footer.num_row_groups))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    return sum(chunk.total_compressed_size for chunk in chunks if chunk.path_in_schema.endswith("top"))


def info_of(export):
    return json.loads((export / "meta/info.json").read_text())
