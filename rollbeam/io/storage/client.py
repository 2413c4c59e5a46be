"""One attempt at each storage operation on an fsspec file system, and what a failure of it means."""

import contextlib
import datetime
import email.utils
import enum
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import aiohttp
import fsspec

from rollbeam.errors import describe
from rollbeam.io.storage import retry
from rollbeam.io.storage.contract import Listed
from rollbeam.io.storage.secrets import without_secrets
from rollbeam.io.storage.urls import address_of

_LONGEST_CAUSE = 400


class Kind(enum.Enum):
    MISSING = enum.auto()
    EXISTS = enum.auto()
    DENIED = enum.auto()
    NO_CREDENTIALS = enum.auto()
    TRANSIENT = enum.auto()
    UNREACHABLE = enum.auto()
    LASTING = enum.auto()


class Failure(Exception):
    """A client's error, reduced to its meaning and a line that holds no secret."""

    def __init__(self, kind: Kind, cause: str) -> None:
        super().__init__(without_secrets(cause)[:_LONGEST_CAUSE])
        self.kind = kind
        self.attempts = 1


class Client:
    """Calls an fsspec file system through its documented methods that take one literal path.

    A subclass for a cloud sets its options and recognises its errors. Each method raises the file system's
    own errors, and gives up after `timeout` seconds if the file system is asynchronous.
    """

    lists_parent = False  # Whether listing a missing folder goes on to list all of its parent.

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem
        self.has_answered = False
        self.buckets_seen: set[str] = set()

    def path(self, url: str) -> str:
        address = address_of(url)
        return f"{address.bucket}/{address.key}".rstrip("/")

    def call(self, method: str, *arguments: Any, timeout: float | None, **keywords: Any) -> Any:
        limit = {"timeout": timeout} if self.filesystem.async_impl else {}
        return getattr(self.filesystem, method)(*arguments, **keywords, **limit)

    def info(self, url: str, timeout: float | None) -> Listed | None:
        """A file's entry, or None for a folder."""
        info = self.call("info", self.path(url), timeout=timeout)
        return listed(url, info) if info["type"] == "file" else None

    def read(self, url: str, span: range | None, timeout: float | None) -> bytes:
        part = {"start": span.start, "end": span.stop} if span else {}
        return bytes(self.call("cat_file", self.path(url), **part, timeout=timeout))

    def find(self, url: str, timeout: float | None) -> list[Listed]:
        """Every file at or below `url`, by its URL."""
        found = self.call("find", path := self.path(url), detail=True, timeout=timeout)
        inside = {name: info for name, info in found.items() if f"{name}/".startswith(f"{path}/")}
        files = {
            name: info for name, info in inside.items() if info["type"] == "file"
        }  # SeaweedFS has folders.
        return [listed(url + name.removeprefix(path), info) for name, info in files.items()]

    def names(self, url: str, timeout: float | None) -> list[str]:
        """The names directly in a folder."""
        prefix = f"{self.path(url)}/"
        found = self.call("ls", prefix[:-1], detail=False, timeout=timeout)
        return [name.removeprefix(prefix) for name in found if name.startswith(prefix)]

    def put(self, url: str, data: bytes, if_absent: bool, timeout: float | None) -> None:
        self.call(
            "pipe_file", self.path(url), data, mode="create" if if_absent else "overwrite", timeout=timeout
        )

    def upload(self, url: str, finished: str, timeout: float | None) -> None:
        self.call("put_file", finished, self.path(url), timeout=timeout)

    def copy(self, url: str, source: Listed, timeout: float | None) -> None:
        """Returns only once the copy is complete."""
        self.call("cp_file", self.path(source.path), self.path(url), timeout=timeout)

    def delete(self, url: str, timeout: float | None) -> None:
        self.call("rm_file", self.path(url), timeout=timeout)

    def recognise(self, error: BaseException) -> Failure | None:
        """What an error of this store's own libraries means."""
        status = getattr(getattr(error, "response", None), "status_code", None)
        return http_failure(status, describe(error)) if isinstance(status, int) and status >= 400 else None

    def explain(self, error: Exception, since: BaseException | None) -> Failure:
        """`since` is an error that was being handled before the call, and so is none of its causes."""
        chain = list(itertools.takewhile(lambda link: link is not since, _chain(error)))
        for link in chain:
            if failure := link if isinstance(link, Failure) else self.recognise(link):
                return Failure(failure.kind, str(failure))
        for kind, types in _COMMON_ERRORS:
            for link in chain:
                if isinstance(link, types):
                    return Failure(kind, describe(link))
        return Failure(Kind.LASTING, describe(error))


class OtherClient(Client):
    """The client for any other fsspec protocol, which is only read."""

    def path(self, url: str) -> str:
        return str(fsspec.core.strip_protocol(url)).rstrip("/")


class HttpClient(OtherClient):
    """A web server. A page counts as a folder, whose links below it are its entries."""

    def info(self, url: str, timeout: float | None) -> Listed | None:
        info = self.call("info", url, timeout=timeout)
        if info.get("mimetype") == "text/html":
            return None
        size = len(self.read(url, None, timeout)) if info["size"] is None else info["size"]
        return listed(url, info | {"size": size})

    def find(self, url: str, timeout: float | None) -> list[Listed]:
        if itself := self.info(url, timeout):
            return [itself]
        found = []
        for name in self.names(url, timeout):
            with contextlib.suppress(FileNotFoundError):  # A dead link must not hide the files beside it.
                found += self.find(f"{url}/{name}", timeout)
        return found

    def names(self, url: str, timeout: float | None) -> list[str]:
        if self.info(url, timeout):
            return []
        links = self.call("ls", f"{url}/", detail=False, timeout=timeout)
        names = (link.removeprefix(f"{url}/").rstrip("/") for link in links)
        return sorted({name for name in names if re.fullmatch(r"[^/?#:]*[^/?#:.]", name)})

    def recognise(self, error: BaseException) -> Failure | None:
        if isinstance(error, aiohttp.ClientResponseError) and error.status >= 400:
            return http_failure(error.status, error.message)
        return None


def listed(url: str, info: Mapping[str, Any]) -> Listed:
    """An entry from fsspec's details, in which each store has its own names for the version and the time."""
    when = next(
        (info[key] for key in ("LastModified", "mtime", "Last-Modified", "created") if info.get(key)), 0
    )
    when = email.utils.parsedate_to_datetime(when) if isinstance(when, str) else when
    modified = when.timestamp() if isinstance(when, datetime.datetime) else float(when)
    version = next((info[key] for key in ("ETag", "generation", "blob_id", "sha") if info.get(key)), modified)
    return Listed(url, int(info["size"]), str(version).strip('"'), modified)


_COMMON_ERRORS = (
    (Kind.LASTING, (aiohttp.ClientConnectorCertificateError,)),
    (Kind.UNREACHABLE, (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)),
    (Kind.TRANSIENT, (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)),
    (Kind.TRANSIENT, (aiohttp.ClientResponseError, ConnectionError, TimeoutError)),
    (Kind.MISSING, (FileNotFoundError, NotADirectoryError, IsADirectoryError)),
    (Kind.DENIED, (PermissionError,)),
)
_STATUSES = {401: Kind.DENIED, 403: Kind.DENIED, 404: Kind.MISSING, 412: Kind.EXISTS}


def http_timeout() -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(sock_connect=retry.CONNECT_TIMEOUT_SECONDS, sock_read=retry.TIMEOUT_SECONDS)


def http_failure(status: int, detail: str, kind: Kind | None = None) -> Failure:
    transient = status in (408, 429, 499) or (status >= 500 and status != 501)
    usual = Kind.TRANSIENT if transient else _STATUSES.get(status, Kind.LASTING)
    return Failure(kind or usual, " ".join(f"HTTP {status} {detail}".split()))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
