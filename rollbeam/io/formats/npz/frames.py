"""The image files that a Stable Baselines 2 expert file names in place of observations."""

import re
from collections.abc import Mapping

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.formats.contract import Notes, open_source
from rollbeam.io.formats.images import LOSSY, ImageError, decode_images, is_jpeg
from rollbeam.io.limits import MAX_CELL_BYTES, check_size
from rollbeam.io.storage import Entry


class Frames:
    """Observations that are stored as image files.

    `files` are those of the source that lie beside or below the archive, by their path from its folder.
    """

    def __init__(self, files: Mapping[str, Entry], first_path: Array, notes: Notes) -> None:
        self._files, self._notes = files, notes
        self._shape: tuple[int, ...] | None = None
        first = self.read(first_path, 0)[0]
        self._shape, self.row_bytes = first.shape, first.nbytes

    def read(self, paths: Array, first_row: int) -> Array:
        entries = [self._find(path, row) for row, path in enumerate(paths.reshape(-1).tolist(), first_row)]
        cells = [_content(entry) for entry in entries]
        if any(map(is_jpeg, cells)):
            self._notes.warn(LOSSY)
        try:
            frames = decode_images(cells, self._shape)
        except ImageError as error:
            raise DataError(
                error, place=f"row {first_row + error.index}, {entries[error.index].location}"
            ) from error
        if frames.ndim == 3:
            return frames[..., np.newaxis]
        # The recorder hands four channels to OpenCV as they are, which takes them for BGRA.
        return frames[..., [2, 1, 0, 3]] if frames.shape[-1] == 4 else frames

    def _find(self, path: str | bytes, row: int) -> Entry:
        """Paths start from wherever the recorder ran, so the longest ending that is in the source counts."""
        text = path if isinstance(path, str) else path.decode(errors="replace")
        names = re.split(r"[/\\]+", text)[-16:]
        for start in range(len(names)):
            if entry := self._files.get("/".join(names[start:])):
                return entry
        raise DataError(
            f"row {row} names the image {text[:200]!r}, which is not inside the source",
            "Put the images' folder beside the npz file, and give the folder that holds both as the source.",
        )


def _content(entry: Entry) -> bytes:
    check_size(entry.size, MAX_CELL_BYTES, str(entry.location))
    with open_source(entry.location) as opened:
        return opened.read()
