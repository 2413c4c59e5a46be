"""numpy's npz archives, read as streams. Pickled arrays are never loaded."""

import contextlib
import functools
import hashlib
import math
import shutil
import struct
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, RollbeamError, describe, temporary_space
from rollbeam.io.formats.arrays.stored import PathGroup, StoredArray
from rollbeam.io.limits import MAX_CELL_BYTES, check_size
from rollbeam.io.sources.contract import (
    CutShort,
    open_source,
)
from rollbeam.io.storage.location import Location

# Deflate shrinks by 1,032 to 1 at best.
MAX_EXPANSION = 1_100
_MAGIC = b"PK\x03\x04"
_LONGEST_HEADER = 1 << 16
_SPOOLED_IN_MEMORY = 64 << 20


@contextlib.contextmanager
def _library(what: str) -> Iterator[None]:
    """zipfile, zlib and numpy's header parser report damage with a dozen exception types."""
    try:
        yield
    except RollbeamError:
        raise
    except Exception as error:
        raise DataError(f"{what} is damaged ({describe(error)})", "Restore the file from a copy.") from error


@contextlib.contextmanager
def open_archive(location: Location) -> Iterator[dict[str, "NpzArray"]]:
    """The arrays by name. Errors from inside the block name the array; the caller adds the file."""
    with open_source(location) as opened, contextlib.ExitStack() as cleanup:
        begins, size = opened.read(len(_MAGIC)), opened.seek(0, 2)
        if not _MAGIC.startswith(begins):
            raise DataError(
                "the file is not an npz archive with arrays",
                "If it is a pickle, which is never loaded, save its arrays with numpy.savez.",
            )
        with _library("the archive"):
            try:
                archive = cleanup.enter_context(zipfile.ZipFile(opened))
            except zipfile.BadZipFile as error:
                if not zipfile.is_zipfile(opened):
                    raise CutShort("the npz archive is cut short", "Restore it.") from error
                raise
            listed = archive.infolist()
            # Members that overlap could make a small file unpack the same bytes without end.
            if sum(info.compress_size for info in listed) > size:
                raise ValueError("its members are larger than the file")
            if not all(0 <= info.header_offset < size for info in listed):
                raise ValueError("a member lies outside the file")
        yield {
            info.filename.removesuffix(".npy"): NpzArray(opened, archive, info, cleanup)
            for info in listed
            if info.filename.endswith(".npy")
        }


@contextlib.contextmanager
def open_npz(location: Location) -> Iterator[PathGroup]:
    with open_archive(location) as members:
        yield PathGroup.of({path: functools.partial(members.__getitem__, path) for path in members})


def fingerprint(members: dict[str, "NpzArray"]) -> str:
    """A hash of the arrays, however and whenever they were zipped. Reading them through checks their CRCs."""
    digest = hashlib.sha256()
    for name in sorted(members):
        digest.update(name.encode(errors="replace"))
        for block in members[name].blocks():
            digest.update(block)
    return digest.hexdigest()


class NpzArray(StoredArray):
    """An array of an archive, which is read fastest in order."""

    def __init__(
        self,
        opened: IO[bytes],
        archive: zipfile.ZipFile,
        info: zipfile.ZipInfo,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._opened, self._archive, self._info, self._cleanup = opened, archive, info, cleanup
        self.path = info.filename.removesuffix(".npy")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{self.path} is not compressed as numpy does", "Save it with savez_compressed.")
        check_size(info.file_size, MAX_EXPANSION * info.compress_size, f"{self.path}, unpacked,")
        with _library(self.path), archive.open(info) as stream:
            shape, self._by_column, self.dtype = _header(stream)
            self._header_bytes = stream.tell()
            expected = self._header_bytes + math.prod(shape) * self.dtype.itemsize
            if min(shape, default=0) < 0 or not (self.dtype.hasobject or expected == info.file_size):
                raise ValueError(f"shape {list(shape)} of {self.dtype} is not {info.file_size:,} bytes")
        self.rows, self.shape = (shape or (0,))[0], shape[1:]
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize
        self._source: tuple[IO[bytes], int] | None = None
        self._held, self._held_from = b"", 0
        self.is_single, self.chunk_bytes, self.fault = not shape, 0 if self.can_seek else None, self._fault()

    @property
    def can_seek(self) -> bool:
        return self._info.compress_type == zipfile.ZIP_STORED and not self._by_column

    def _fault(self) -> DataError | None:
        if self.dtype.hasobject:
            return DataError(
                f"{self.path} is a pickled object array, which is never loaded because it could run code",
                "Save it as an array of numbers.",
            )
        if self.dtype.kind not in "biufUS" or self.dtype.shape or not self.row_bytes:
            return DataError(
                f"{self.path} holds {self.dtype} of shape {list(self.shape)}",
                "Save it as an array of numbers.",
            )
        check_size(self.row_bytes, MAX_CELL_BYTES, f"one row of {self.path}")
        return None

    def blocks(self) -> Iterator[bytes]:
        with _library(self.path), self._archive.open(self._info) as stream:
            while block := stream.read(4 << 20):
                yield block

    def value(self) -> Any:
        return self.read(0, 1)[0]

    def read(self, start: int, stop: int) -> Array:
        if self.fault:
            raise self.fault
        with _library(f"{self.path}, from row {start},"):
            if not self._by_column:
                data = self._bytes(start * self.row_bytes, stop * self.row_bytes)
                return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape)
            size = self.dtype.itemsize
            columns = (column * self.rows * size for column in range(self.row_bytes // size))
            data = b"".join(self._bytes(at + start * size, at + stop * size) for at in columns)
            return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape, order="F")

    def _bytes(self, start: int, stop: int) -> bytes:
        # Runs overlap by the next observation, and one step back in a deflated stream is a new start.
        kept = (
            self._held[start - self._held_from : stop - self._held_from] if start >= self._held_from else b""
        )
        if len(kept) == stop - start:
            return kept
        stream, offset = self._source = self._source or self._open()
        stream.seek(offset + self._header_bytes + start + len(kept))
        self._held, self._held_from = kept + stream.read(stop - start - len(kept)), start
        return self._held

    def _open(self) -> tuple[IO[bytes], int]:
        if self.can_seek:  # zipfile would read its way to the place.
            self._opened.seek(self._info.header_offset + 26)
            lengths = struct.unpack("<HH", self._opened.read(4))
            return self._opened, self._opened.tell() + sum(lengths)
        if not self._by_column:
            return self._cleanup.enter_context(self._archive.open(self._info)), 0
        spool = self._cleanup.enter_context(tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY))  # noqa: SIM115
        with temporary_space(f"unpack {self.path}"), self._archive.open(self._info) as stream:
            shutil.copyfileobj(stream, spool)
        return spool, 0


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        parse = np.lib.format.read_array_header_1_0
    else:
        parse, place = np.lib.format.read_array_header_2_0, stream.tell()
        if int.from_bytes(stream.read(4), "little") > _LONGEST_HEADER:  # numpy checks only after reading it.
            raise ValueError("its header is too long")
        stream.seek(place)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Headers written by Python 2 are read, with a warning.
        shape, by_column, dtype = parse(stream)
    return shape, by_column and len(shape) > 1, dtype
