"""Files and folders on any object store, with retries and one-line errors."""

import asyncio
import contextlib
import errno
import io
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import IO, Any, TypeVar

from rollbeam.errors import StorageError
from rollbeam.io import retry
from rollbeam.io.stores.client import Client, Failure, Kind, Page
from rollbeam.io.stores.contract import Listed, Outage
from rollbeam.io.stores.ranges import RangeReader
from rollbeam.io.stores.urls import address_of

T = TypeVar("T")

PAGE_SIZE = 1000
# The clients' time-outs miss a stalled upload, so a transfer slower than this is given up too.
_SLOWEST_BYTES_PER_SECOND = 50_000
_REMEDIES = {
    Kind.MISSING: "Check the bucket's name, or create it first.",
    Kind.DENIED: "Check the credentials and their permissions.",
    Kind.NO_CREDENTIALS: "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    Kind.TRANSIENT: "Run it again once the store is healthy.",
    Kind.UNREACHABLE: "Check the endpoint and the network.",
}


class CloudStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def read_bytes(self, url: str) -> bytes:
        return self._on_file("read", url, self._client.read, None, size=None)

    def open(self, url: str, moves_to: str | None) -> IO[bytes]:
        size = self._on_file("read", url, self._client.stat).size
        places = [url] if moves_to is None else [url, moves_to]

        def fetch(span: range) -> bytes:
            while places:
                with contextlib.suppress(FileNotFoundError):
                    data = self._on_file("read", places[0], self._client.read, span, size=len(span))
                    if len(data) == len(span):
                        return data
                del places[0]
            raise StorageError(
                "cannot read (it was removed or replaced while open)", "Run it again.", place=url
            )

        return io.BufferedReader(RangeReader(url, size, fetch))

    def size(self, url: str) -> int | None:
        found = self._stat(url)
        return None if found is None else found.size

    def exists(self, url: str) -> bool:
        if any(page.files or page.folders for page in self._pages(url, deep=False, limit=1)):
            return True
        return not address_of(url).key or self._stat(url) is not None

    def children(self, url: str) -> list[str]:
        start, names = len(_prefix(url)), set[str]()
        for page in self._pages(url, deep=False, limit=PAGE_SIZE):
            paths = [*page.folders, *(file.path for file in page.files if not _is_marker(file))]
            names.update(path[start:].removesuffix("/") for path in paths)
        return sorted(names - {""})

    def files(self, url: str) -> list[Listed]:
        found = [file for page in self._pages(url, deep=True, limit=PAGE_SIZE) for file in page.files]
        if not found and (itself := self._stat(url)):
            return [itself._replace(path=url)]
        start = len(_prefix(url))
        files = (file for file in found if not _is_marker(file))
        # Some tools mark a folder with an empty object of the same name.
        folders = {file.path[:end] for file in found for end in _slashes(file.path)}
        return [
            file._replace(path=f"{url}/{file.path[start:]}")
            for file in files
            if file.size or file.path not in folders
        ]

    def write_bytes(self, url: str, data: bytes) -> None:
        with _told("write", url):
            self._write(url, self._client.put, data, False, size=len(data))

    def create(self, url: str, data: bytes) -> bool:
        with _told("write", url), _unless(Kind.EXISTS):
            self._write(url, self._client.put, data, True, size=len(data))
            return True
        return False

    def upload(self, url: str, finished: str) -> None:
        with _told("write", url):
            self._write(url, self._client.upload, finished, size=os.path.getsize(finished))
        os.unlink(finished)

    def move(self, url: str, target: str) -> None:
        source = self._on_file("read", url, self._client.stat)
        if address_of(url) == address_of(target):
            return
        try:
            with _told("write", target), _unless(Kind.MISSING):
                self._request(
                    target, lambda bucket, key: self._client.copy(bucket, source, key), size=source.size
                )
                self.delete(url)
                return
        except StorageError as error:
            # SeaweedFS calls a source that another writer has just moved an invalid argument.
            if isinstance(error, Outage) or self._stat(url) is not None:
                raise
        raise _not_found(url)

    def delete(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._on_file("delete", url, self._client.delete)

    def _stat(self, url: str) -> Listed | None:
        with contextlib.suppress(FileNotFoundError):
            return self._on_file("look up", url, self._client.stat)
        return None

    def _pages(self, url: str, *, deep: bool, limit: int) -> Iterator[Page]:
        def next_page(bucket: str, _: str) -> Awaitable[Page]:
            return self._client.page(bucket, _prefix(url), deep, limit, token)

        token: str | None = None
        while True:
            with _told("list", url):
                page = self._request(url, next_page)
            yield page
            if not (token := page.next_token):
                return

    def _on_file(
        self, action: str, url: str, call: Callable[..., Awaitable[T]], *arguments: Any, size: int | None = 0
    ) -> T:
        with _told(action, url):
            if address_of(url).key:
                with _unless(Kind.MISSING):
                    return self._request(url, call, *arguments, size=size)
            self._check_bucket(url)
        raise _not_found(url)

    def _write(self, url: str, call: Callable[..., Awaitable[None]], *arguments: Any, size: int) -> None:
        self._check_bucket(url)  # SeaweedFS would make a missing one.
        self._request(url, call, *arguments, size=size)

    def _check_bucket(self, url: str) -> None:
        """Only a listing tells a missing bucket from a missing file. Who may not list cannot know."""
        bucket = address_of(url).bucket
        if bucket not in self._client.buckets_seen:
            with _unless(Kind.DENIED):
                self._request(url, self._client.page, False, 1, None)
            self._client.buckets_seen.add(bucket)

    def _request(
        self, url: str, call: Callable[..., Awaitable[T]], *arguments: Any, size: int | None = 0
    ) -> T:
        """`call(bucket, key, *arguments)` with retries. It moves `size` bytes, where that is known."""
        client, (_, _, bucket, key), attempts = self._client, address_of(url), 0
        limit = None if size is None else 4 * retry.TIMEOUT_SECONDS + 5 + size / _SLOWEST_BYTES_PER_SECOND

        async def guarded() -> T | Failure:
            try:
                return await asyncio.wait_for(call(bucket, key, *arguments), limit)
            except Exception as error:
                return client.explain(error)  # Returned, so that nothing leads back to the client's error.

        def attempt() -> T:
            nonlocal attempts
            attempts += 1
            future = asyncio.run_coroutine_threadsafe(guarded(), client.filesystem.loop)
            try:
                outcome = future.result()
            finally:
                future.cancel()  # After Ctrl-C.
            if not isinstance(outcome, Failure):
                client.has_answered = True
                client.buckets_seen.add(bucket)
                return outcome
            client.has_answered |= outcome.kind is not Kind.UNREACHABLE
            outcome.attempts = attempts
            raise outcome

        def may_pass(error: Exception) -> bool:
            kind = error.kind if isinstance(error, Failure) else None
            if kind is Kind.UNREACHABLE:
                return client.has_answered or attempts < retry.MOST_ATTEMPTS_TO_REACH
            return kind is Kind.TRANSIENT

        return retry.retrying(attempt, may_pass)


@contextlib.contextmanager
def _told(action: str, url: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        cause = "the bucket does not exist" if failure.kind is Kind.MISSING else str(failure).rstrip(".")
        tries = f", after {failure.attempts} attempts" if failure.attempts > 1 else ""
        remedy = _REMEDIES.get(failure.kind, "Check the URL and the storage options.")
        error = Outage if failure.kind is Kind.TRANSIENT else StorageError
        raise error(f"{url}: cannot {action} ({cause}{tries}). {remedy}") from None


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


def _prefix(url: str) -> str:
    key = address_of(url).key
    return key and f"{key}/"


def _slashes(path: str) -> Iterator[int]:
    end = len(path)
    while (end := path.rfind("/", 0, end)) > 0:
        yield end


def _is_marker(file: Listed) -> bool:
    """Consoles and Hadoop make these so that an empty folder shows."""
    return file.path.endswith("/") or (file.path.endswith("_$folder$") and not file.size)
