"""Files and folders on any fsspec file system, with retries, ranged reads and one-line errors."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TypeVar

from rollbeam.errors import StorageError
from rollbeam.io.storage import retry
from rollbeam.io.storage.client import Client, Failure, Kind
from rollbeam.io.storage.contract import BUFFER_BYTES, Denied, Listed, Outage
from rollbeam.io.storage.urls import CLOUDS, address_of

# A run of small reads doubles the fetch from the first size to the second. Parquet's jumps start again.
LEAST_FETCH, MOST_READ_AHEAD = 64 * 2**10, 8 * 2**20
T = TypeVar("T")
# The clients' time-outs miss a stalled upload, so a transfer slower than this is given up too.
_SLOWEST_BYTES_PER_SECOND = 50_000
_FOLDER_MARK = "_$folder$"
_REMEDIES = {
    Kind.MISSING: "Check the bucket's name, or create it first.",
    Kind.DENIED: "Check the credentials and their permissions.",
    Kind.NO_CREDENTIALS: "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    Kind.TRANSIENT: "Run it again once the store is healthy.",
    Kind.UNREACHABLE: "Check the endpoint and the network.",
}


class RangeReader(io.RawIOBase):
    """Meant to sit under an `io.BufferedReader`. `fetch` gives the bytes of a range, or the whole file."""

    def __init__(self, name: str, size: int, fetch: Callable[[range], bytes]) -> None:
        self.name, self._size, self._fetch = name, size, fetch
        self._position = 0
        self._held, self._data = range(0), b""
        self._read_ahead = LEAST_FETCH

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self._size), b""))

    def _next(self, wanted: int) -> memoryview:
        if self._position >= self._size or not wanted:
            return memoryview(b"")
        if self._position not in self._held:
            streaming = self._held and self._position == self._held.stop and wanted <= self._read_ahead
            self._read_ahead = min(2 * self._read_ahead, MOST_READ_AHEAD) if streaming else LEAST_FETCH
            # The buffer above asks for whole blocks first, and for the rest in a second read.
            length = max(wanted + BUFFER_BYTES, self._read_ahead)
            span = range(self._position, min(self._position + length, self._size))
            self._data = self._fetch(span)
            self._held = span if len(self._data) == len(span) else range(self._size)
        start = self._position - self._held.start
        data = memoryview(self._data)[start : start + wanted]
        self._position += len(data)
        return data


class CloudStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def read_bytes(self, url: str) -> bytes:
        return self._on_file("read", url, self._client.read, None, size=None)

    def open(self, url: str, moves_to: Sequence[str]) -> IO[bytes]:
        size = self._file("read", url).size
        places = list(dict.fromkeys([url, *moves_to]))

        def fetch(span: range) -> bytes:
            while places:
                with contextlib.suppress(FileNotFoundError):
                    data = self._on_file("read", places[0], self._client.read, span, size=len(span))
                    if len(data) in (len(span), size):  # A web server may ignore the range.
                        return data
                del places[0]
            raise StorageError(
                "cannot read (it was removed or replaced while open)", "Run it again.", place=url
            )

        return io.BufferedReader(RangeReader(url, size, fetch), BUFFER_BYTES)

    def size(self, url: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return self._file("look up", url).size
        return None

    def exists(self, url: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            self._on_file("look up", url, self._client.info)
            return True
        return False

    def children(self, url: str) -> list[str]:
        with contextlib.suppress(Denied):  # A policy for the keys below a folder leaves out its own.
            if self._client.lists_parent and not self.exists(url):
                return []
        with contextlib.suppress(FileNotFoundError):
            names = self._on_file("list", url, self._client.names, size=None)
            return sorted({name.rstrip("/") for name in names if not name.endswith(_FOLDER_MARK)} - {""})
        return []

    def files(self, url: str) -> list[Listed]:
        found: list[Listed] = []
        with contextlib.suppress(FileNotFoundError):
            found = self._on_file("list", url, self._client.find, size=None)
        if not found:
            with _translated_errors("list", url):
                self._check_bucket(url)
        # Consoles and Hadoop mark a folder with an empty object, under its name or one made from that.
        folders = {file.path[:end] for file in found for end in _slashes(file.path)}
        return [
            file
            for file in found
            if file.size or not (file.path in folders or file.path.endswith(("/", _FOLDER_MARK)))
        ]

    def write_bytes(self, url: str, data: bytes) -> None:
        with _translated_errors("write", url):
            self._write(url, self._client.put, data, False, size=len(data))

    def create(self, url: str, data: bytes) -> bool:
        with _translated_errors("write", url), _unless(Kind.EXISTS):
            self._write(url, self._client.put, data, True, size=len(data))
            return True
        return False

    def upload(self, url: str, finished: str) -> None:
        with _translated_errors("write", url):
            self._write(url, self._client.upload, finished, size=os.path.getsize(finished))
        os.unlink(finished)

    def move(self, url: str, target: str) -> None:
        self.copy(url, target)
        if address_of(url) != address_of(target):
            self.delete(url)

    def copy(self, url: str, target: str) -> None:
        source = self._file("read", url)
        if address_of(url) == address_of(target):
            return
        try:
            with _translated_errors("write", target), _unless(Kind.MISSING):
                self._request(target, self._client.copy, source, size=source.size)
                return
        except StorageError as error:
            # SeaweedFS calls a source that another writer has just moved an invalid argument.
            if isinstance(error, Outage) or self.size(url) is not None:
                raise
        raise _not_found(url)

    def delete(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._on_file("delete", url, self._client.delete)

    def _file(self, action: str, url: str) -> Listed:
        if (found := self._on_file(action, url, self._client.info)) is None:
            raise _not_found(url)
        return found

    def _on_file(
        self, action: str, url: str, call: Callable[..., T], *arguments: Any, size: int | None = 0
    ) -> T:
        with _translated_errors(action, url):
            with _unless(Kind.MISSING):
                if address_of(url).key or call not in (self._client.read, self._client.delete):
                    return self._request(url, call, *arguments, size=size)
            self._check_bucket(url)
        raise _not_found(url)

    def _write(self, url: str, call: Callable[..., None], *arguments: Any, size: int) -> None:
        self._check_bucket(url)  # SeaweedFS would make a missing one.
        self._request(url, call, *arguments, size=size)

    def _check_bucket(self, url: str) -> None:
        """fsspec takes a missing bucket for a missing file. Who may not look the bucket up cannot know."""
        address = address_of(url)
        if address.cloud in CLOUDS.values() and address.bucket not in self._client.buckets_seen:
            with _unless(Kind.DENIED):
                self._request(url.removesuffix(address.key).rstrip("/"), self._client.info)
            self._client.buckets_seen.add(address.bucket)

    def _request(self, url: str, call: Callable[..., T], *arguments: Any, size: int | None = 0) -> T:
        """`call(url, *arguments, timeout)` with retries. It moves `size` bytes, where that is known."""
        client, attempts = self._client, 0
        limit = None if size is None else 4 * retry.TIMEOUT_SECONDS + 5 + size / _SLOWEST_BYTES_PER_SECOND

        def attempt() -> T:
            nonlocal attempts
            attempts += 1
            try:
                result = call(url, *arguments, limit)
            except Exception as error:
                failure = client.explain(error, since=outside)
            else:
                client.has_answered = True
                if result:  # An empty listing is also what a missing bucket may give.
                    client.buckets_seen.add(address_of(url).bucket)
                return result
            client.has_answered |= failure.kind is not Kind.UNREACHABLE
            failure.attempts = attempts
            raise failure  # Outside the handler, so that nothing leads back to the client's own error.

        outside = sys.exception()

        def is_transient(error: Exception) -> bool:
            kind = error.kind if isinstance(error, Failure) else None
            if kind is Kind.UNREACHABLE:
                return client.has_answered or attempts < retry.MOST_ATTEMPTS_TO_REACH
            return kind is Kind.TRANSIENT

        return retry.retrying(attempt, is_transient)


@contextlib.contextmanager
def _translated_errors(action: str, url: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        cause = "the bucket does not exist" if failure.kind is Kind.MISSING else str(failure).rstrip(".")
        tries = f", after {failure.attempts} attempts" if failure.attempts > 1 else ""
        remedy = _REMEDIES.get(failure.kind, "Check the URL and the storage options.")
        error = {Kind.TRANSIENT: Outage, Kind.DENIED: Denied}.get(failure.kind, StorageError)
        raise error(f"cannot {action} ({cause}{tries})", remedy, place=url) from None


@contextlib.contextmanager
def _unless(kind: Kind) -> Iterator[None]:
    """Go on after the block if it fails in this way."""
    try:
        yield
    except Failure as failure:
        if failure.kind is not kind:
            raise


def _not_found(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)


def _slashes(path: str) -> Iterator[int]:
    end = len(path)
    while (end := path.rfind("/", 0, end)) > 0:
        yield end
