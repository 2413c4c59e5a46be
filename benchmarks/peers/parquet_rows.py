"""Between numpy rows and Parquet with plain pyarrow, as docs/dataset-format.md describes."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.peers.checks import VALUES, check_rows
from benchmarks.peers.tasks import Rows, Source, spaces
from tests.support.frames import raw_groups

Numbering = Callable[[pa.Array], np.ndarray]


def parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.parquet"))


def row_groups(folder: Path, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    for path in parquet_files(folder):
        yield from _row_groups_of(path, columns)


def _row_groups_of(path: Path, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        if columns is None:
            yield from raw_groups(file)
            return
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns=columns, use_threads=False)


def table_of(source: Source) -> pa.Table:
    rows = source.rows()
    values = {name: _to_arrow(rows[name]) for name in ("t", *VALUES)}
    return pa.table({"eps_id": pa.array(source.ids()).take(rows["episode"]), **values})


def _to_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    edges = np.arange(len(values) + 1) * values[0].size
    if values.ndim == 2:
        return pa.ListArray.from_arrays(edges.astype(np.int32), values.ravel())
    return pa.Array.from_buffers(pa.large_binary(), len(values), [None, *map(pa.py_buffer, (edges, values))])


def _to_numpy(column: pa.ChunkedArray, shape: tuple[int, ...] = ()) -> np.ndarray:
    cells = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_large_binary(cells.type):
        edges = np.frombuffer(cells.buffers()[1], np.int64)[cells.offset :]
        flat = np.frombuffer(cells.buffers()[2], np.uint8)[edges[0] : edges[len(cells)]]
    else:
        flat = (cells.flatten() if shape else cells).to_numpy(zero_copy_only=False)
    return flat.reshape(len(cells), *shape)


@functools.cache
def _shapes(task: str) -> dict[str, tuple[int, ...]]:
    observation, action = spaces(task)
    return {"obs": observation.shape, "new_obs": observation.shape, "actions": action.shape}


def values_of(group: pa.Table, task: str) -> Rows:
    """A row group's values, with what the compact layout leaves out taken from the next row."""
    shapes, stored = _shapes(task), group["new_obs"]
    rows = {name: _to_numpy(group[name], shapes.get(name, ())) for name in VALUES if name != "new_obs"}
    if not stored.null_count:
        return rows | {"new_obs": _to_numpy(stored, shapes["obs"])}
    new_obs = np.roll(rows["obs"], -1, axis=0)
    if stored.null_count < len(stored):
        new_obs[stored.is_valid().to_numpy()] = _to_numpy(stored.drop_null(), shapes["obs"])
    return rows | {"new_obs": new_obs}


def stored_rows(folder: Path, task: str, number: Numbering) -> Iterator[Rows]:
    """`number` turns distinct ids into what becomes the rows' `episode`."""
    for group in row_groups(folder):
        yield _numbered_rows(group, task, number)


def _numbered_rows(group: pa.Table, task: str, number: Numbering) -> Rows:
    ids = pc.dictionary_encode(group["eps_id"].combine_chunks())
    episode = number(ids.dictionary)[ids.indices.to_numpy()]
    return values_of(group, task) | {"episode": episode, "t": _to_numpy(group["t"])}


def check_stored(folder: Path, task: str, source: Source) -> None:
    numbers = {name: index for index, name in enumerate(source.ids())}

    def number(ids: pa.Array) -> np.ndarray:
        return np.array([numbers.get(name, -1) for name in ids.to_pylist()])

    check_rows(stored_rows(folder, task, number), source)


_DIGESTS: dict[bytes, int] = {}


def digest(folder: Path, task: str) -> int:
    """A sum over rows of a hash of each one's id, step and values, so their order and files do not matter."""
    total = 0
    for path in parquet_files(folder):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        if content not in _DIGESTS:
            groups = (_numbered_rows(group, task, _hashed) for group in _row_groups_of(path))
            _DIGESTS[content] = sum(map(_sum_of_hashes, groups))
        total += _DIGESTS[content]
    return total % 2**64


def _hashed(ids: pa.Array) -> np.ndarray:
    hashes = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in ids.to_pylist())
    return np.frombuffer(b"".join(hashes), np.uint64)


def _sum_of_hashes(rows: Rows) -> int:
    hashes = rows["episode"].copy()
    for name in ("t", *VALUES):
        words = rows[name].reshape(len(hashes), -1)
        for word in words.view(f"u{words.itemsize}").T:
            hashes ^= word
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(29)
    return int(hashes.sum())
