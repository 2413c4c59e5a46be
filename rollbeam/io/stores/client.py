"""The requests that differ from cloud to cloud, and what their failures mean.

The fsspec clients find credentials and carry requests. Their file-like layer is passed over: it expands
globs, takes a missing bucket for a missing file, makes buckets, and retries out of sight.
"""

import abc
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import aiohttp

from rollbeam.errors import describe
from rollbeam.io.stores.contract import Listed
from rollbeam.io.stores.secrets import without_secrets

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


class Page(NamedTuple):
    """Part of a listing. Folders are prefixes, which end in a slash."""

    files: list[Listed]
    folders: list[str]
    next_token: str | None


class Client(abc.ABC):
    """Each method makes one attempt, on the event loop of `filesystem`."""

    filesystem: Any

    def __init__(self) -> None:
        self.has_answered = False
        self.buckets_seen: set[str] = set()

    @abc.abstractmethod
    async def stat(self, bucket: str, key: str) -> Listed: ...

    @abc.abstractmethod
    async def read(self, bucket: str, key: str, span: range | None) -> bytes: ...

    @abc.abstractmethod
    async def page(self, bucket: str, prefix: str, deep: bool, limit: int, token: str | None) -> Page: ...

    @abc.abstractmethod
    async def put(self, bucket: str, key: str, data: bytes, if_absent: bool) -> None: ...

    @abc.abstractmethod
    async def upload(self, bucket: str, key: str, path: str) -> None: ...

    @abc.abstractmethod
    async def copy(self, bucket: str, source: Listed, key: str) -> None:
        """Returns only once the copy is complete."""

    @abc.abstractmethod
    async def delete(self, bucket: str, key: str) -> None: ...

    @abc.abstractmethod
    def recognise(self, error: BaseException) -> Failure | None:
        """What an error of this cloud's own libraries means."""

    def explain(self, error: Exception) -> Failure:
        chain = list(_chain(error))
        for link in chain:
            if failure := link if isinstance(link, Failure) else self.recognise(link):
                return Failure(failure.kind, str(failure))
        for kind, types in _NETWORK_ERRORS:
            for link in chain:
                if isinstance(link, types):
                    return Failure(kind, describe(link))
        return Failure(Kind.LASTING, describe(error))


_NETWORK_ERRORS = (
    (Kind.LASTING, (aiohttp.ClientConnectorCertificateError,)),
    (Kind.UNREACHABLE, (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)),
    (Kind.TRANSIENT, (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)),
    (Kind.TRANSIENT, (aiohttp.ClientResponseError, ConnectionError, TimeoutError)),
)
_STATUSES = {401: Kind.DENIED, 403: Kind.DENIED, 404: Kind.MISSING, 412: Kind.EXISTS}


def http_failure(status: int, detail: str, kind: Kind | None = None) -> Failure:
    transient = status in (408, 429, 499) or (status >= 500 and status != 501)
    usual = Kind.TRANSIENT if transient else _STATUSES.get(status, Kind.LASTING)
    return Failure(kind or usual, " ".join(f"HTTP {status} {detail}".split()))


def range_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
