"""A decoder of the `frames` encoding that follows docs/dataset-format.md and uses none of Rollbeam."""

import itertools
import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CODECS = {b"zstd": "zstd", b"lz4\0": "lz4_raw"}


def read_raw(path):
    """A data file as `--images raw` would have stored it."""
    with pq.ParquetFile(path) as file:
        return pa.concat_tables(raw_groups(file))


def raw_groups(file):
    """The row groups or segments of an open Parquet file, with raw cells."""
    metadata = file.metadata.metadata or {}
    groups = (file.read_row_group(group, use_threads=False) for group in range(file.num_row_groups))
    if b"rollbeam.segments" not in metadata:
        yield from groups
        return
    footer, lengths = json.loads(metadata[b"rollbeam"]), iter(json.loads(metadata[b"rollbeam.segments"]))
    for rest in groups:
        while len(rest):
            length = next(lengths)
            segment, rest = rest[:length], rest[length:]
            for image in footer["images"]:
                if image["encoding"] == "frames":
                    segment = _with_raw_cells(segment, image["path"][1:], footer["spaces"]["obs"])
            yield segment


def _with_raw_cells(segment, members, space):
    names = ("obs", "new_obs")
    columns = stored = [segment[name].combine_chunks() for name in names]
    for member in members:
        space = space["members"][member if space["kind"] == "dict" else int(member)]
        stored = [each.flatten()[each.type.get_field_index(member)] for each in stored]
    cell = next((cell for each in stored for cell in each.to_pylist() if cell is not None), None)
    if cell is None:
        return segment
    assert struct.pack("<I", checksum(segment, cell[:-4])) == cell[-4:]
    size = int(np.prod(space["shape"])) * np.dtype(space["dtype"]).itemsize
    images = decode_cell(cell[:-4], len(segment), size)
    for side, name in enumerate(names):
        # The compact layout's nulls stay.
        cells = pa.array(images[side::2], pa.large_binary(), mask=np.array(stored[side].is_null()))
        column = with_member(columns[side], members, cells)
        segment = segment.set_column(segment.schema.get_field_index(name), name, column)
    return segment


def checksum(segment, data):
    steps = zip(segment["eps_id"].to_pylist(), segment["t"].to_pylist(), strict=True)
    runs = itertools.groupby((eps_id, t - row) for row, (eps_id, t) in enumerate(steps))
    ids = "".join(eps_id for (eps_id, _), _ in runs)
    return zlib.crc32(ids.encode() + segment["t"].to_numpy().astype("<i8").tobytes() + data)


def with_member(column, members, cells):
    if not members:
        return cells
    parts = [
        with_member(part, members[1:], cells) if name == members[0] else part
        for name, part in zip(column.type.names, column.flatten(), strict=True)
    ]
    return pa.StructArray.from_arrays(parts, fields=list(column.type), mask=column.is_null())


def split_cell(data, rows):
    """The header's fields, the codes, the number of frames and the blocks."""
    header = _, _, per_block, _, _, has_background = struct.unpack_from("<4sIIBBB", data)
    codes = data[15 : 15 + 2 * rows]
    count = sum(1 if code == 2 else max(code - 2, 0) for code in codes)
    sizes = struct.unpack_from(f"<{-(-count // per_block) + has_background}I", data, 15 + 2 * rows)
    edges = list(itertools.accumulate(sizes, initial=15 + 2 * rows + 4 * len(sizes)))
    assert edges[-1] == len(data)
    return header, codes, count, [data[start:stop] for start, stop in itertools.pairwise(edges)]


def decode_cell(data, rows, image_bytes):
    """The raw cells of the first row's obs, its new_obs, the second row's obs, and so on."""
    (codec, runs, per_block, depth, newest_first, has_background), codes, count, blocks = split_cell(
        data, rows
    )
    frame_bytes = image_bytes // depth

    def decompressed(block, frames):
        plain = block if codec == b"none" else pa.decompress(block, frames * frame_bytes, CODECS[codec])
        return np.frombuffer(plain, np.uint8).reshape(frames, frame_bytes)

    background = decompressed(blocks.pop(), 1) if has_background else np.uint8(0)
    frames = itertools.chain.from_iterable(
        decompressed(block, min(per_block, count - number * per_block)) ^ background
        for number, block in enumerate(blocks)
    )
    images, stack = [], None
    for code in codes:
        if code == 2:
            stack = [*stack[1:], next(frames)]
        elif code > 2:
            stack = list(itertools.islice(frames, code - 2))
            stack = stack[:1] * (depth - len(stack)) + stack
        if code:
            parts = [frame.reshape(runs, -1) for frame in (stack[::-1] if newest_first else stack)]
        images.append(np.concatenate(parts, axis=1).tobytes() if code else None)
    return images
