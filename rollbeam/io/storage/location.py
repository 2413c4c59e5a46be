"""Paths on local disk or in a cloud store, with the few operations that the commit protocol needs."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, TypeAlias, TypeVar

from rollbeam.errors import UsageError
from rollbeam.io.concurrency import CALLS_AT_ONCE, IS_POSIX, map_at_once
from rollbeam.io.storage.connections import client_for
from rollbeam.io.storage.contract import Store
from rollbeam.io.storage.local import LocalStore
from rollbeam.io.storage.urls import CLOUDS, address_of, checked_url

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None
T = TypeVar("T")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


@dataclass(frozen=True)
class Entry:
    """A listed file. `version` changes when the file's content does; `modified` is in Unix seconds."""

    location: "Location"
    size: int
    version: str
    modified: float


@dataclass(frozen=True)
class Location:
    """A file or folder. It holds no connection, so it can be pickled and used after a fork.

    Operations retry what may pass. They raise FileNotFoundError for a missing file, and StorageError for
    any other failure, a missing bucket included.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, path: PathLike, options: StorageOptions = None) -> "Location":
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"a {type(path).__name__} is given for a path", "Give a local path or a URL.")
        text = os.fspath(path).removeprefix("file://")
        if not text:
            raise UsageError("the path is empty", "Give a local path or a gs://, s3:// or abfs:// URL.")
        if not isinstance(options, Mapping | None):
            raise UsageError(f"storage_options is a {type(options).__name__}", "Give a dict.")
        if url := _URL.fullmatch(text):
            return cls(checked_url(url[1], url[2]), options or {})
        if (prefix := text.partition(":/")[0]) in CLOUDS and prefix != text:
            raise UsageError("a slash is missing", f"Write {prefix}://BUCKET/FOLDER.", place=f"{prefix}:/")
        # No cloud's credentials need travel with a local path.
        return cls(os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/"))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return replace(self, url=f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(
            self.url.partition("?")[0] if self.url.startswith(("http:", "https:")) else self.url
        )

    @property
    def parent(self) -> "Location":
        """The folder above. That of a bucket is the bucket."""
        if not self.is_local and not address_of(self.url).key:
            return self
        return replace(self, url=posixpath.dirname(self.url))

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_read_only(self) -> bool:
        """Whether this is neither on a local disk nor in one of the three clouds."""
        return not self.is_local and self.url.partition("://")[0] not in CLOUDS

    def check_writable(self) -> None:
        if not IS_POSIX:
            raise UsageError("on Windows, Rollbeam only reads", "To write, run it under WSL.", place=self)
        if self.is_read_only:
            raise UsageError(
                "such URLs can only be read",
                "Write to a local path, or to a gs://, s3:// or abfs:// URL.",
                place=self,
            )

    def is_within(self, folder: "Location") -> bool:
        """Whether this is `folder`, or lies below it."""
        return f"{self.url}/".startswith(f"{folder.url.rstrip('/')}/")

    def for_each(self, call: Callable[[T], object], items: Sequence[T]) -> None:
        """Make storage calls here: in order on a disk, and many at once where each costs a round trip."""
        map_at_once(call, items, 1 if self.is_local else CALLS_AT_ONCE)

    @property
    def _store(self) -> Store:
        if self.is_local:
            return LocalStore()
        client = client_for(self.url, self.options)
        from rollbeam.io.storage.remote import CloudStore  # Imported late, as aiohttp is slow to load.

        return CloudStore(client)

    @property
    def _writable(self) -> Store:
        self.check_writable()
        return self._store

    def read_bytes(self) -> bytes:
        return self._store.read_bytes(self.url)

    def open(self, moves_to: Sequence["Location"] = ()) -> IO[bytes]:
        """The file, for reading with seeks. Reading goes on if it is moved along `moves_to` meanwhile."""
        return self._store.open(self.url, [place.url for place in moves_to])

    def size(self) -> int | None:
        """The file's size, or None if there is no such file."""
        return self._store.size(self.url)

    def exists(self) -> bool:
        return self._store.exists(self.url)

    def children(self) -> list[str]:
        """The names directly in this folder, sorted. Empty if there is no such folder."""
        return self._store.children(self.url)

    def files(self) -> list[Entry]:
        """Every file at or below this path, sorted. Empty if there is none."""
        return [
            Entry(replace(self, url=file.path), file.size, file.version, file.modified)
            for file in sorted(self._store.files(self.url))
        ]

    def write_bytes(self, data: bytes) -> None:
        """Replace the file in one step: no reader sees part of it."""
        self._writable.write_bytes(self.url, data)

    def create(self, data: bytes) -> bool:
        """Write the file only if it is absent.

        False if it was there, which it also is when this call's first attempt landed and the reply was lost.
        """
        return self._writable.create(self.url, data)

    def upload(self, finished: str) -> None:
        """Put a finished local file here in one step, and take it from where it was."""
        self._writable.upload(self.url, finished)

    def move_to(self, target: "Location") -> None:
        """Move the file within its disk or bucket. It is at one place or both at every moment.

        Raises:
            FileNotFoundError: The file is gone, perhaps because another mover was quicker.
        """
        here, there = (None if each.is_local else address_of(each.url)[:3] for each in (self, target))
        if here != there:
            raise UsageError(f"cannot move to {target}", "Choose a target in the same bucket.", place=self)
        self._writable.move(self.url, target.url)

    def copy_to(self, target: "Location") -> None:
        """Give a file that never changes a second, new name within its disk or bucket."""
        self._writable.copy(self.url, target.url)

    def delete(self) -> None:
        """Remove the file, if it is there."""
        self._writable.delete(self.url)
