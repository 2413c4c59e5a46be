"""What the reader needs of a container: groups, and arrays that are read a run of rows at a time."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from rollbeam.episodes.media import NO_MEDIA, STILL, Decoding, Media
from rollbeam.episodes.nests import Array, Nest
from rollbeam.errors import DataError
from rollbeam.io.formats.images import LOSSY, decode_images, is_image, is_jpeg
from rollbeam.io.limits import MAX_CELL_BYTES, check_nesting, check_size
from rollbeam.io.media import arranged
from rollbeam.io.sources.contract import open_source
from rollbeam.io.storage.location import Entry

_SHORTEST_IMAGE = 64


class StoredArray:
    """An array in a file. A single value counts as no rows.

    Attributes:
        shape: That of one row.
        chunk_bytes: How much is decompressed to read any row. It is None if reading must start at the first.
        fault: Why it cannot be read, if so.
    """

    path: str
    rows: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    row_bytes: int
    chunk_bytes: int | None = 0
    is_single = False
    fault: DataError | None = None

    def read(self, start: int, stop: int) -> Array:
        raise NotImplementedError

    def value(self) -> Any:
        """The value of an array that `is_single`."""
        raise NotImplementedError

    def whole(self) -> Array:
        check_size(self.rows * self.row_bytes, MAX_CELL_BYTES, self.path)
        return self.read(0, self.rows)

    def measured_row_bytes(self) -> int:
        return self.row_bytes


class StoredGroup(Protocol):
    def names(self) -> list[str]: ...

    def member(self, name: str) -> "StoredGroup | StoredArray": ...

    def tree(self, name: str) -> Nest:
        """The member as an array, or as nested dicts of them."""


class PathGroup:
    """The group at a prefix, in a container that lists its arrays by path. Each is opened when asked for."""

    def __init__(self, members: dict[str, Any]) -> None:
        self._members = members

    @classmethod
    def of(cls, arrays: Mapping[str, Callable[[], StoredArray]]) -> "PathGroup":
        root: dict[str, Any] = {}
        for path, opener in sorted(arrays.items()):
            *groups, name = path.split("/")
            check_nesting(len(groups))
            members = root
            for group in groups:
                if not isinstance(members := members.setdefault(group, {}), dict):
                    raise DataError(f"{path} lies inside an array", "Rename one of them.")
            members[name] = opener
        return cls(root)

    def names(self) -> list[str]:
        return list(self._members)

    def member(self, name: str) -> "PathGroup | StoredArray":
        found = self._members[name]
        return PathGroup(found) if isinstance(found, dict) else found()

    def tree(self, name: str) -> Nest:
        found = self.member(name)
        return {key: found.tree(key) for key in found.names()} if isinstance(found, PathGroup) else found


class Reshaped(StoredArray):
    """An array with its first two axes made one."""

    def __init__(self, array: StoredArray) -> None:
        self._array, self._width = array, array.shape[0]
        self.path, self.dtype, self.fault = array.path, array.dtype, array.fault
        self.rows, self.shape = array.rows * self._width, array.shape[1:]
        self.row_bytes = max(1, array.row_bytes // self._width)
        self.chunk_bytes = array.chunk_bytes and max(array.chunk_bytes, array.row_bytes)

    def read(self, start: int, stop: int) -> Array:
        first = start // self._width
        values = self._array.read(first, -(-stop // self._width)).reshape(-1, *self.shape)
        return values[start - first * self._width :][: stop - start]


class Counting(StoredArray):
    """The sub-environment of each of `rows` rows, in which `count` of them take turns."""

    def __init__(self, rows: int, count: int) -> None:
        self.path, self.rows, self.shape, self._count = "env_id", rows, (), count
        self.dtype, self.row_bytes = np.dtype(np.int64), 8

    def read(self, start: int, stop: int) -> Array:
        return np.arange(start, stop) % self._count


class Images(StoredArray):
    """The decoded frames of an array of JPEG or PNG cells. One that fails is masked, and is in `errors`.

    `media` has the files of the frames that were read last.
    """

    def __init__(self, array: StoredArray, remarks: set[str], *, is_bgr: bool = False) -> None:
        self._array, self._is_bgr = array, is_bgr
        self.path, self.rows, self.chunk_bytes = array.path, array.rows, array.chunk_bytes
        self.errors: dict[int, DataError] = {}
        try:
            encoded = self._bytes(array.read(0, 1)[0])
            try:
                [first] = decode_images([encoded])
            except DataError:
                [first] = decode_images([encoded], dtype="uint16")
        except DataError as error:
            raise DataError(error, place=f"{self.path}, row 0") from error
        remarks.update([LOSSY] * is_jpeg(encoded))
        self.dtype, self.row_bytes, self.media = first.dtype, first.nbytes, NO_MEDIA
        self._decoding = Decoding(STILL, first.dtype.name, first.shape, self._channels(first.shape))
        self.shape = self._arranged(first[np.newaxis]).shape[1:]

    @staticmethod
    def are_in(array: StoredArray) -> bool:
        """Whether its cells are encoded images, which may be padded with zeros."""
        is_padded = array.dtype == np.uint8 and len(array.shape) == 1 and array.shape[0] >= _SHORTEST_IMAGE
        if array.fault or not array.rows or not (is_padded or (array.dtype.kind in "OS" and not array.shape)):
            return False
        cell = array.read(0, 1)[0]
        return not isinstance(cell, str) and is_image(bytes(cell[:8]))

    def _bytes(self, cell: Any) -> bytes:
        return bytes(cell)

    def _channels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The order in which to take a decoded image's channels, if it is not their own."""
        return (2, 1, 0) if self._is_bgr and shape[2:] == (3,) else ()

    def _arranged(self, frames: Array) -> Array:
        return arranged(frames, self._decoding)

    def read(self, start: int, stop: int) -> Array:
        frames = np.zeros((stop - start, *self._decoding.shape), self.dtype)
        failed, files = np.zeros(stop - start, bool), {}
        for index, cell in enumerate(self._array.read(start, stop)):
            try:
                file = self._bytes(cell)
                frames[index] = decode_images([file], self._decoding.shape, self.dtype.name)[0]
                files[index] = file.rstrip(b"\0")  # Neither a JPEG nor a PNG ends in a zero.
            except DataError as error:
                self.errors[start + index], failed[index] = DataError(error, place=self.path), True
        frames = self._arranged(frames)
        self.media = Media.of_files(files.values(), (frames[index] for index in files), self._decoding)
        if failed.any():
            frames = np.ma.array(frames)
            frames[failed] = np.ma.masked
        return frames


class ImageFiles(Images):
    """Frames whose cells are paths. `files` are the source's, by their path from the archive's folder."""

    def __init__(self, array: StoredArray, remarks: set[str], files: Mapping[str, Entry]) -> None:
        self._files = files
        super().__init__(array, remarks)

    def _bytes(self, cell: Any) -> bytes:
        """Paths start from wherever the recorder ran, so the longest ending that is in the source counts."""
        text = cell if isinstance(cell, str) else cell.decode(errors="replace")
        names = re.split(r"[/\\]+", text)[-16:]
        for start in range(len(names)):
            if entry := self._files.get("/".join(names[start:])):
                check_size(entry.size, MAX_CELL_BYTES, str(entry.location))
                with open_source(entry.location) as opened:
                    content = opened.read()
                if not is_image(content):
                    raise DataError(f"{entry.location} is not a JPEG or a PNG", "Restore it.")
                return content
        raise DataError(
            f"the image {text[:200]!r} is not inside the source",
            "Put the images' folder beside the npz file, and give the folder that holds both as the source.",
        )

    def _channels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        # The recorder hands four channels to OpenCV as they are, which takes them for BGRA.
        return (2, 1, 0, 3) if shape[2:] == (4,) else ()

    def _arranged(self, frames: Array) -> Array:
        return frames[..., np.newaxis] if frames.ndim == 3 else super()._arranged(frames)
