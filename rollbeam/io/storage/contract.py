"""What every store does. `Location` documents the meaning of each operation."""

from collections.abc import Sequence
from typing import IO, NamedTuple, Protocol

from rollbeam.errors import StorageError

BUFFER_BYTES = 8192  # Of a file that is read with seeks. Python 3.14's own default is 16 times as large.


class Outage(StorageError):
    """The store kept failing in a way that passes, so the same call may work later."""

    code = "store_down"


class Denied(StorageError):
    """The store does not allow this call."""


class Listed(NamedTuple):
    path: str
    size: int
    version: str
    modified: float


class Store(Protocol):
    def read_bytes(self, url: str) -> bytes: ...
    def open(self, url: str, moves_to: Sequence[str]) -> IO[bytes]: ...
    def size(self, url: str) -> int | None: ...
    def exists(self, url: str) -> bool: ...
    def children(self, url: str) -> list[str]: ...
    def files(self, url: str) -> list[Listed]: ...
    def write_bytes(self, url: str, data: bytes) -> None: ...
    def create(self, url: str, data: bytes) -> bool: ...
    def upload(self, url: str, finished: str) -> None: ...
    def move(self, url: str, target: str) -> None: ...
    def copy(self, url: str, target: str) -> None: ...
    def delete(self, url: str) -> None: ...
