"""Zarr stores of version 2 or 3, as folders or zip files. They must be read inside `isolated`."""

import contextlib
import functools
import json
import math
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, RollbeamError, describe, require
from rollbeam.io.formats.arrays.stored import PathGroup, StoredArray
from rollbeam.io.formats.isolation import made_progress
from rollbeam.io.limits import MAX_CELL_BYTES, check_nesting, check_size
from rollbeam.io.sources.contract import open_source
from rollbeam.io.storage.location import Location

GROUP_FILES = (".zgroup", "zarr.json")
_ARRAY_FILES = (".zarray", "zarr.json")
_METADATA_BYTES = 16 << 20
# A chunk that holds only the fill value is not written, so a few bytes can declare an array of any size.
MAX_UNWRITTEN_BYTES, MAX_UNWRITTEN_RATIO = 1 << 30, 100
_READ_AHEAD_BYTES = 96 << 20
# Only these, since a codec may also be `pickle`. Those of imagecodecs decode pixels.
_CODECS = {
    *[
        "bytes",
        "transpose",
        "sharding_indexed",
        "crc32c",
        "crc32",
        "adler32",
        "fletcher32",
        "vlen-utf8",
        "vlen-bytes",
    ],
    *[
        "blosc",
        "zstd",
        "zlib",
        "gzip",
        "lz4",
        "bz2",
        "lzma",
        "shuffle",
        "delta",
        "quantize",
        "fixedscaleoffset",
        "bitround",
        "packbits",
    ],
}
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp", "avif")}


@contextlib.contextmanager
def _library(what: str) -> Iterator[None]:
    """zarr and its codecs report damage with many exception types."""
    made_progress(MAX_CELL_BYTES / 50e6)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of dtypes and codecs that the specification lacks.
            yield
    except (RollbeamError, MemoryError):
        raise
    except Exception as error:
        raise DataError(
            f"{what} is not readable Zarr ({describe(error)})", "Restore the store from a copy."
        ) from error


class _Files:
    """A store's files: their sizes by key, and a way to open one."""

    def __init__(self, sizes: Mapping[str, int], opener: Callable[[str], IO[bytes]]) -> None:
        self.sizes, self._opener, self._lock = sizes, opener, threading.Lock()

    def read(self, key: str, start: int = 0, stop: int | None = None, limit: int = MAX_CELL_BYTES) -> bytes:
        stop = self.sizes[key] if stop is None else min(stop, self.sizes[key])
        check_size(stop - start, limit, key, "Save it in smaller chunks.")
        with self._lock, self._opener(key) as opened:
            opened.seek(start)
            return opened.read(stop - start)


def _store(files: _Files) -> Any:
    zarr = require("zarr", extra="formats", purpose="Reading Zarr")

    class Store(zarr.storage.MemoryStore):  # type: ignore[name-defined]
        """Reads through Rollbeam's storage. Opening an array and reading from it need only `get`."""

        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            if key not in files.sizes:
                return None
            start = getattr(byte_range, "start", getattr(byte_range, "offset", 0))
            if hasattr(byte_range, "suffix"):
                start = max(0, files.sizes[key] - byte_range.suffix)
            buffer = (prototype or zarr.core.buffer.default_buffer_prototype()).buffer
            return buffer.from_bytes(files.read(key, start, getattr(byte_range, "end", None)))

    return Store(read_only=True)


@contextlib.contextmanager
def open_zarr(location: Location, remarks: set[str]) -> Iterator[PathGroup]:
    """`location` is a zip file, or the file that describes a folder's root group."""
    with contextlib.ExitStack() as cleanup:
        if location.name in GROUP_FILES:
            folder = location.parent
            sizes = {entry.location.url[len(folder.url) + 1 :]: entry.size for entry in folder.files()}
            files = _Files(sizes, lambda key: open_source(folder / key))
        else:
            with _library("the file"):
                archive = zipfile.ZipFile(cleanup.enter_context(open_source(location)))
                files = _Files({each.filename: each.file_size for each in archive.infolist()}, archive.open)
        store, written, arrays = _store(files), dict[str, int](), dict[str, Callable[[], StoredArray]]()
        for key in files.sizes:
            path, _, name = key.rpartition("/")
            if name in _ARRAY_FILES and path:
                with _library(key):
                    metadata = json.loads(files.read(key, limit=_METADATA_BYTES))
                    if metadata.get("node_type", "array") == "array":
                        version = 2 if name == ".zarray" else 3
                        arrays[path] = functools.partial(
                            ZarrArray, store, path, version, metadata, written, remarks
                        )
        for key in files.sizes:
            path, _, name = key.rpartition("/")
            while path and path not in arrays:
                path = path.rpartition("/")[0]
            written[path] = written.get(path, 0) + (name not in (*_ARRAY_FILES, ".zattrs", ""))
        yield PathGroup.of(arrays)


def _codecs(value: Any, depth: int = 0) -> Iterator[str]:
    """The name of every codec in this part of an array's metadata."""
    check_nesting(depth)
    if isinstance(value, dict):
        yield from (str(value[key]).removeprefix("numcodecs.") for key in ("id", "name") if key in value)
    elif isinstance(value, str) and depth < 3:
        yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(member, dict | list) or isinstance(value, list):
            yield from _codecs(member, depth + 1)


class ZarrArray(StoredArray):
    def __init__(
        self,
        store: Any,
        path: str,
        version: int,
        metadata: Any,
        written: Mapping[str, int],
        remarks: set[str],
    ) -> None:
        self.path, self.dtype, self.row_bytes = path, np.dtype(object), 1
        with _library(path):
            sizes = [int(size) for size in metadata["shape"]]
            self.rows, self.shape, self.is_single = (sizes or [0])[0], tuple(sizes[1:]), not sizes
            codecs = set(_codecs([metadata.get(key) for key in ("compressor", "filters", "codecs")]))
            if unknown := sorted(codecs - _CODECS - _IMAGE_CODECS):
                self.fault = DataError(
                    f"{path} needs the codec {unknown[0]!r}, which is never run",
                    "Save it as an array of numbers.",
                )
                return
            if codecs & _IMAGE_CODECS:
                require("imagecodecs.numcodecs", extra="imagecodecs", purpose=path).register_codecs(
                    verbose=False
                )
            zarr = require("zarr", extra="formats", purpose="Reading Zarr")
            self._array = zarr.open_array(store, path=path, mode="r", zarr_format=version)
            self.dtype, chunk, stored = (
                self._array.dtype,
                self._array.chunks,
                self._array.shards or self._array.chunks,
            )
            count = math.prod(-(-size // each) for size, each in zip(sizes, stored, strict=True))
        self.row_bytes = max(1, math.prod(self.shape) * self.dtype.itemsize)
        self._chunk_rows, self.chunk_bytes = (chunk or (1,))[0], math.prod(chunk) * self.dtype.itemsize
        check_size(self.row_bytes, MAX_CELL_BYTES, f"one row of {path}")
        check_size(self.chunk_bytes, MAX_CELL_BYTES, f"one chunk of {path}", "Save it in smaller chunks.")
        if self.dtype.kind not in "biufUSTO" or (self.shape and self.dtype.kind not in "biuf"):
            self.fault = DataError(
                f"{path} holds {self.dtype}", "Save it as numbers, or one string per step."
            )
        if count > MAX_UNWRITTEN_RATIO * written[path] and self.rows * self.row_bytes > MAX_UNWRITTEN_BYTES:
            raise DataError(
                f"{path} declares {count:,} chunks but has {written[path]:,}, over the limit of "
                f"{MAX_UNWRITTEN_RATIO} to 1",
                "Shrink the array to the rows that were written.",
            )
        if written[path] < count and math.prod(self.shape) > 1:
            remarks.add(
                f"{path} lacks {count - written[path]:,} of its {count:,} chunks, which read as its fill "
                "value. Zarr leaves such chunks out, but so does an unfinished copy."
            )
        self._held, self._held_from = np.empty((0, *self.shape), np.uint8), 0

    def value(self) -> Any:
        with _library(self.path):
            return self._array[()]

    def read(self, start: int, stop: int) -> Array:
        if self.fault:
            raise self.fault
        if start < self._held_from or stop > self._held_from + len(self._held):
            # A chunk is decompressed whole, so take the rest of its rows too.
            ahead = min(
                self.rows, stop + -stop % self._chunk_rows, start + _READ_AHEAD_BYTES // self.row_bytes
            )
            kept = self._held[start - self._held_from :] if start >= self._held_from else self._held[:0]
            with _library(f"{self.path}, from row {start},"):
                fresh = self._array[start + len(kept) : max(stop, ahead)]
            self._held, self._held_from = np.concatenate([kept, fresh]) if len(kept) else fresh, start
        return self._held[start - self._held_from : stop - self._held_from]
