"""Where an exporter's files go: to local disk while they are written, then to staging."""

import hashlib
import os
import uuid
from typing import NamedTuple

from rollbeam.io.storage import Location


class StagedFile(NamedTuple):
    """`name` is its path both below its attempt's folder and, once published, below the snapshot's."""

    name: str
    bytes: int
    sha256: str


class Outlet:
    """`only_name` replaces the exporter's own name for its file, when the destination is one file."""

    def __init__(self, staged: Location, scratch: str, only_name: str | None) -> None:
        self._staged, self._scratch, self._only_name = staged, scratch, only_name
        self.files: list[StagedFile] = []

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
