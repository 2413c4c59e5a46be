"""Reading and writing HDF5 files. Other people's files must be read inside `isolated`."""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import DictOf, Space, TupleOf, named_members
from rollbeam.errors import DataError, RollbeamError, StorageError, describe, require
from rollbeam.io.export.sequences import Extra, choose_extras, has_floats
from rollbeam.io.export.writer import Writer
from rollbeam.io.formats.arrays.stored import StoredArray
from rollbeam.io.formats.images import is_image
from rollbeam.io.formats.isolation import made_progress
from rollbeam.io.limits import MAX_CELL_BYTES, check_nesting, check_size
from rollbeam.io.sources.contract import CutShort, open_source
from rollbeam.io.storage.location import Location

# Gzip shrinks by 1,032 to 1 at best, so an array that claims more was declared and never written.
MAX_EXPANSION = 2_000
MAX_UNWRITTEN_BYTES = 16 << 20
# Links can reach one group by many paths, so a few KB can hold a tree of any size.
MAX_MEMBERS = 10_000
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LONGEST_SUPERBLOCK = 100
_BLOCK_BYTES, _HELD_BLOCKS = 1 << 20, 32
# An uncompressed chunk that does not fit is read a row at a time. h5py's own are 1 MB at most.
_CHUNK_CACHE_BYTES = 8 << 20
_READ_AHEAD_BYTES = 96 << 20
_SLOWEST_BYTES_PER_SECOND = 10e6
_COPY_IN = "Only what is inside the file is read: copy the data into it."
# HDF5 caches 1 MiB of chunks for a dataset, and rereads a larger one for each append.
_CHUNK_BYTES = 256 << 10
# Below this, a chunk index takes more than compression saves.
_SMALL_BYTES = 16 << 10


@functools.cache
def _h5py() -> Any:
    return require("h5py", extra="formats", purpose="Reading HDF5")


class _Blocks(io.RawIOBase):
    """libhdf5 makes many small reads that jump back and forth, and each would be a request to a store."""

    def __init__(self, opened: IO[bytes]) -> None:
        self._opened, self._position = opened, 0
        self.size = opened.seek(0, io.SEEK_END)
        self.failure: StorageError | None = None
        self._block = functools.lru_cache(_HELD_BLOCKS)(self._fetch)

    def _fetch(self, number: int) -> memoryview:
        try:
            self._opened.seek(number * _BLOCK_BYTES)
            return memoryview(self._opened.read(_BLOCK_BYTES))
        except StorageError as error:
            self.failure = error  # libhdf5 may report it as damage.
            raise

    def release(self) -> None:
        self._block.cache_clear()  # The cache refers to `self`, so it would wait for the garbage collector.

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, filled = memoryview(buffer).cast("B"), 0
        while filled < len(target):
            number, offset = divmod(self._position, _BLOCK_BYTES)
            data = self._block(number)[offset:][: len(target) - filled] if self._position < self.size else b""
            if not data:
                raise OSError("an address lies past the end of the file")
            target[filled : filled + len(data)] = data
            filled += len(data)
            self._position += len(data)
        return filled


@contextlib.contextmanager
def open_hdf5(location: Location) -> Iterator["Group"]:
    """The root group. Errors from inside the block name the member; the caller adds the file."""
    h5py = _h5py()
    with open_source(location) as opened:
        blocks = _Blocks(opened)
        with _library(blocks, "the file"):
            try:
                file = h5py.File(blocks, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)
            except OSError as error:
                opened.seek(0)
                begun = blocks.size < _LONGEST_SUPERBLOCK and _SIGNATURE.startswith(opened.read(8))
                if begun or "truncated file" in str(error):
                    raise CutShort("the HDF5 file is cut short", "Restore it.") from error
                raise
        try:
            with _library(blocks, "the file"):
                root = file["/"]
            yield Group(root, "", blocks)
        finally:
            with contextlib.suppress(Exception):  # Nothing was written, and the first error says more.
                file.close()
            blocks.release()


@contextlib.contextmanager
def _library(blocks: _Blocks, what: str) -> Iterator[None]:
    """h5py reports damage with a dozen exception types."""
    made_progress()
    try:
        yield
    except RollbeamError:
        raise
    except Exception as error:
        raise blocks.failure or DataError(
            f"{what} is not readable HDF5 ({describe(error)})", "Restore the file from a copy."
        ) from error
    finally:
        # Its traceback leads back here through libhdf5, a cycle that is never collected and crashes at exit.
        blocks.failure = None


class Group:
    """A group whose links stay inside the file."""

    def __init__(self, group: Any, path: str, blocks: _Blocks) -> None:
        self._group, self.path, self._blocks = group, path, blocks

    def names(self) -> list[str]:
        found: list[str] = []

        def add(name: bytes) -> None:
            found.append(name.decode())
            if not len(found) % 1000:
                made_progress()

        with _library(self._blocks, self.path or "the file"):
            self._group.id.links.iterate(add)
        return found

    def attribute(self, name: str) -> Any:
        with _library(self._blocks, f"the attribute {name}"):
            return self._group.attrs.get(name)

    def member(self, name: str) -> "Group | Hdf5Array":
        path = f"{self.path}/{name}".lstrip("/")
        with _library(self._blocks, path):
            found = _follow(self._group, name, path, itertools.count())
            kind = Group if isinstance(found, _h5py().Group) else Hdf5Array
            return kind(found, path, self._blocks)

    def tree(self, name: str) -> Nest:
        """The member as an array, or as nested dicts of them."""
        return self._tree(name, 0, itertools.count(1))

    def _tree(self, name: str, depth: int, visited: Iterator[int]) -> Nest:
        check_nesting(depth)
        if next(visited) > MAX_MEMBERS:
            raise DataError(f"a group has over the limit of {MAX_MEMBERS:,} members", "Record fewer arrays.")
        member = self.member(name)
        if isinstance(member, Hdf5Array):
            return member
        return {key: member._tree(key, depth + 1, visited) for key in member.names()}


def _follow(group: Any, name: str, path: str, hops: Iterator[int]) -> Any:
    """Resolves soft links a step at a time, since the library would follow one through an external link."""
    h5py, key = _h5py(), name.encode()
    if "/" in name:
        raise ValueError("a name holds a slash")
    kind = group.id.links.get_info(key).type
    if kind == h5py.h5l.TYPE_HARD:
        found = h5py.h5o.open(group.id, key)
        return (
            h5py.Group(found) if isinstance(found, h5py.h5g.GroupID) else h5py.Dataset(found, readonly=True)
        )
    if kind != h5py.h5l.TYPE_SOFT:
        raise DataError(f"{path} is an external link to another file", _COPY_IN)
    check_nesting(next(hops))
    target = group.id.links.get_val(key).decode()
    found = group["/"] if target.startswith("/") else group
    for step in target.split("/"):
        if step not in ("", "."):
            found = _follow(found, step, path, hops)
    return found


class Hdf5Array(StoredArray):
    """An array whose rows are numbers, text or bytes."""

    def __init__(self, dataset: Any, path: str, blocks: _Blocks) -> None:
        self._dataset, self.path, self._blocks = dataset, path, blocks
        if dataset.is_virtual:  # First, because asking for the shape can open the other files.
            raise DataError(f"{path} is a virtual dataset, made of other files", _COPY_IN)
        if dataset.external:
            raise DataError(f"{path} has external storage in another file", _COPY_IN)
        self.rows = (dataset.shape or (0,))[0]
        self.shape = (dataset.shape or ())[1:]
        self.dtype = dataset.dtype
        self.row_bytes = max(1, math.prod(self.shape) * self.dtype.itemsize)
        self.is_text = _h5py().check_string_dtype(self.dtype) is not None and not self.shape
        self.is_bytes = _h5py().check_vlen_dtype(self.dtype) == np.dtype(np.uint8) and not self.shape
        self.is_numbers = self.dtype.kind in "biuf"
        chunk = dataset.chunks or (1,)
        self.chunk_rows: int = chunk[0]
        self.chunk_bytes, self.is_single = self.chunk_rows * self.row_bytes, dataset.shape == ()
        if not (self.is_numbers or self.is_text or self.is_bytes):
            self.fault = DataError(
                f"{path} holds {self.dtype}", "Save it as numbers, or one string per step."
            )
        check_size(self.row_bytes, MAX_CELL_BYTES, f"one row of {path}")
        remedy = "Save it in smaller chunks, with h5repack."
        check_size(math.prod(chunk) * self.dtype.itemsize, MAX_CELL_BYTES, f"one chunk of {path}", remedy)
        if (declared := self.rows * self.row_bytes) > MAX_UNWRITTEN_BYTES:
            stored = min(dataset.id.get_storage_size(), blocks.size)
            if declared > MAX_EXPANSION * stored:
                raise DataError(
                    f"{path} declares {declared:,} bytes but stores {stored:,}, over the limit of "
                    f"{MAX_EXPANSION:,} to 1",
                    "Shrink the array to the rows that were written.",
                )
        self._held, self._held_from = np.empty((0, *self.shape), np.uint8), 0

    def read(self, start: int, stop: int) -> Array:
        """Numbers, or an object array of str for text and of uint8 arrays for bytes."""
        if start < self._held_from or stop > self._held_from + len(self._held):
            self._load(start, stop)
        return self._held[start - self._held_from : stop - self._held_from]

    def value(self) -> Any:
        with _library(self._blocks, self.path):
            return self._dataset[()]

    def _load(self, start: int, stop: int) -> None:
        if self.fault:
            raise self.fault
        if self.is_numbers:  # A chunk is decompressed whole, so take the rest of its rows too.
            chunk_end = min(self.rows, stop + -stop % self.chunk_rows)
            stop = max(stop, min(chunk_end, start + _READ_AHEAD_BYTES // self.row_bytes))
        touched = min(self.rows, stop - start + 2 * self.chunk_rows) * self.row_bytes
        with _library(self._blocks, f"{self.path}, from row {start},"):
            made_progress(touched / _SLOWEST_BYTES_PER_SECOND)
            cells = self._dataset[start:stop]
            if self.is_text and not (len(cells) and is_image(cells[0])):
                cells = np.array([cell.decode() for cell in cells], object)
            self._held = cells
            self._held_from = start

    def measured_row_bytes(self) -> int:
        """Roughly what a row takes once read. Text and bytes are judged by their first rows."""
        if not (self.rows and (self.is_text or self.is_bytes)):
            return self.row_bytes
        return self.row_bytes + max(map(len, self.read(0, min(self.rows, 4))))


def per_row(tree: Nest, lengths: tuple[int, ...], left_out: list[str]) -> Nest:
    """`tree` with only the numbers and text that have one of these lengths, or None if there are none."""
    if isinstance(tree, dict):
        kept = {key: per_row(member, lengths, left_out) for key, member in tree.items()}
        return {key: member for key, member in kept.items() if member is not None} or None
    if tree.rows in lengths and (tree.is_numbers or tree.is_text):
        return tree
    left_out.append(tree.path)
    return None


def import_h5py(format_name: str) -> Any:
    return require("h5py", extra="formats", purpose=f"writing {format_name}")


def unusable_name(name: str, space: Space) -> str | None:
    """The first of `name` and the keys in `space` that cannot name an HDF5 object."""
    if name in ("", ".") or "/" in name or "\0" in name:
        return name
    members = named_members(space) if isinstance(space, DictOf | TupleOf) else ()
    return next((key for member in members if (key := unusable_name(*member)) is not None), None)


def info_columns(writer: Writer) -> dict[str, Extra]:
    """The columns for the `infos` group. The environment's own infos stay JSON text, under `json`."""
    spec = writer.contents.schema.spec
    if spec.actions_as_logged and has_floats(spec.action):
        writer.warn(
            "The actions are as they were logged, and may not be what the environment received: "
            "RLlib logs its module's sample, before scaling and clipping."
        )
    extras = choose_extras(writer, lambda name, space: unusable_name(name, space) is None)
    if "infos" in extras and "json" not in extras:
        extras["json"] = extras.pop("infos")
    return extras


class Hdf5File:
    """A new file of arrays that grow by rows."""

    def __init__(self, format_name: str, path: str) -> None:
        self._h5py, self.path = import_h5py(format_name), path
        self.root = self._h5py.File(path, "w", locking=False)

    def append(self, group: Any, name: str, values: Nest, *, is_all: bool = False) -> None:
        """Add rows to the arrays of a nest. `is_all` says that none came before and none will follow."""
        if isinstance(values, tuple):
            values = {f"_index_{position}": member for position, member in enumerate(values)}
        with _as_os_error():
            if isinstance(values, dict):
                inner = group.require_group(name)
                for key, member in values.items():
                    self.append(inner, key, member, is_all=is_all)
            else:
                self._append_array(group, name, values, is_all)

    def _append_array(self, group: Any, name: str, values: Array, is_all: bool) -> None:
        has_files = values.dtype == object and isinstance(values[0], np.ndarray)
        is_text = values.dtype == object and not has_files
        if is_text and "\0" in "".join(values):
            raise DataError(
                "HDF5 cannot hold text with a NUL character", "Export to jsonl instead.", place=name
            )
        dtype, shape = self._h5py.string_dtype() if is_text else values.dtype, values.shape[1:]
        dtype = self._h5py.vlen_dtype(np.uint8) if has_files else dtype
        if is_all and values.nbytes < _SMALL_BYTES and not has_files:
            group.create_dataset(name, data=values, dtype=dtype)
            return
        if name not in group:
            rows = max(1, _CHUNK_BYTES // max(1, values[0:1].nbytes))
            group.create_dataset(
                name,
                (0, *shape),
                dtype,
                maxshape=(None, *(size or None for size in shape)),
                chunks=(min(rows, len(values)) if is_all else rows, *(size or 1 for size in shape)),
                compression="gzip",  # The one filter that every HDF5 reader has.
                compression_opts=1,
            )
        array = group[name]
        array.resize(len(array) + len(values), axis=0)
        if has_files:  # h5py would take several files of one length for a table.
            for row, file in enumerate(values, len(array) - len(values)):
                array[row] = file
        else:
            array[-len(values) :] = values

    def finish(self) -> str:
        with _as_os_error():
            self.root.close()
        return self.path

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # Still open only after a failure, already raised.
            self.root.close()


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """h5py reports some failed writes as RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(describe(error)) from error
