"""Where a writer's files go: to local disk while they are written, then to staging."""

import contextlib
import hashlib
import os
import uuid
from typing import IO, NamedTuple

from rollbeam.errors import UsageError
from rollbeam.io.storage import Location


class StagedFile(NamedTuple):
    """One finished file of an export.

    `name` is its path both below its attempt's folder and, once published, below the snapshot's.
    """

    name: str
    bytes: int
    sha256: str


class ExportFiles:
    """The files of one attempt at an export, as they go to staging.

    `only_name` replaces the writer's own name for its file, when the destination is one file.
    """

    def __init__(self, staged: Location, scratch: str, only_name: str | None) -> None:
        self._staged, self._scratch, self._only_name = staged, scratch, only_name
        self.files: list[StagedFile] = []
        self._open: dict[str, IO[bytes]] = {}

    def open(self, name: str) -> IO[bytes]:
        if name not in self._open:
            if {"", ".", ".."} & set(name.split("/")) or (self._only_name and self._open):
                raise UsageError(
                    f"the format's writer asked for the file {name!r}, which this export cannot hold",
                    "Export to a folder, or correct the writer.",
                )
            self._open[name] = open(self.new_path(), "wb")  # noqa: SIM115
        return self._open[name]

    def add_opened(self) -> None:
        """Take the files that `open` gave out."""
        for name, file in self._open.items():
            file.close()
            self.add_data(file.name, name)

    def close(self) -> None:
        for file in self._open.values():
            with contextlib.suppress(OSError):  # Only after a failure is one still open.
                file.close()

    def new_path(self) -> str:
        return os.path.join(self._scratch, uuid.uuid4().hex)

    def add_data(self, path: str, name: str) -> None:
        """Take a finished file of the format."""
        self.add(path, self._only_name or f"data/{name}")

    def add(self, path: str, name: str) -> None:
        with open(path, "rb") as file:
            checksum, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        (self._staged / name).upload(path)
        self.files.append(StagedFile(name, size, checksum))

    def add_bytes(self, content: bytes, name: str) -> None:
        (self._staged / name).write_bytes(content)
        self.files.append(StagedFile(name, len(content), hashlib.sha256(content).hexdigest()))
