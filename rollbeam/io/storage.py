"""Paths on local disk or in a cloud store, with the few operations that the commit protocol needs."""

import contextlib
import errno
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any, TypeAlias

from rollbeam.errors import StorageError, UsageError, describe, require

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_CLIENTS = {
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "abfs": ("adlfs", "azure"),
    "az": ("adlfs", "azure"),
}


@dataclass(frozen=True)
class Entry:
    """A listed file. `version` changes when the file is rewritten; `modified` is in Unix seconds."""

    location: "Location"
    size: int
    version: str
    modified: float


@dataclass(frozen=True)
class Location:
    """A file or folder. It holds no connection, so it can be pickled and used after a fork.

    Operations raise FileNotFoundError for a missing file and StorageError for any other failure.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, path: PathLike, options: StorageOptions = None) -> "Location":
        text = os.fspath(path).removeprefix("file://")
        scheme, separator, rest = text.partition("://")
        if not text:
            raise UsageError("the path is empty. Give a local path or a gs://, s3:// or abfs:// URL.")
        if not separator:
            if (prefix := text.partition(":/")[0]) in _CLIENTS and prefix != text:
                raise UsageError(f"{text}: a slash is missing. Write {prefix}://BUCKET/FOLDER.")
            return cls(os.path.abspath(os.path.expanduser(text)), options or {})
        if scheme not in _CLIENTS or not rest.strip("/"):
            raise UsageError(
                f"{scheme}://: give a local path, or a bucket under gs://, s3://, abfs:// or az://."
            )
        return cls(f"{scheme}://{rest.strip('/')}", options or {})

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return replace(self, url=f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "Location":
        return replace(self, url=posixpath.dirname(self.url))

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def _filesystem(self) -> Any:
        import fsspec

        if self.is_local:
            return fsspec.filesystem("file")
        scheme = self.url.partition("://")[0]
        client, extra = _CLIENTS[scheme]
        require(client, extra=extra, purpose=f"{scheme}://")
        return fsspec.filesystem(scheme, **{"use_listings_cache": False, **self.options})

    @contextlib.contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, UsageError):
            raise
        except NotADirectoryError as error:
            raise FileNotFoundError(errno.ENOENT, "a part of the path is a file", self.url) from error
        except Exception as error:
            remedy = "Free some space." if getattr(error, "errno", 0) == errno.ENOSPC else _CHECK_PATH
            raise StorageError(f"{self}: cannot {action} ({describe(error)}). {remedy}") from error

    def read_bytes(self) -> bytes:
        with self._doing("read"):
            return bytes(self._filesystem.cat_file(self.url))

    def open(self) -> IO[bytes]:
        """The file, for reading with seeks."""
        with self._doing("read"):
            opened: IO[bytes] = open(self.url, "rb") if self.is_local else self._filesystem.open(self.url)  # noqa: SIM115
            return opened

    def size(self) -> int | None:
        """The file's size, or None if there is no such file."""
        with self._doing("look up"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            info = self._filesystem.info(self.url)
            return int(info["size"]) if info["type"] == "file" else None
        return None

    def exists(self) -> bool:
        with self._doing("look up"):
            return bool(self._filesystem.exists(self.url))

    def children(self) -> list[str]:
        """The names directly in this folder, sorted. Empty if there is no such folder."""
        with self._doing("list"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            paths = self._filesystem.ls(self.url, detail=False)
            return sorted(filter(None, map(posixpath.basename, paths)))
        return []

    def files(self) -> list[Entry]:
        """Every file at or below this path, sorted. Empty if there is none."""
        with self._doing("list"):
            found = self._filesystem.find(self.url, detail=True)
        return [
            Entry(replace(self, url=path), info["size"], str(info["mtime"]), info["mtime"])
            for path, info in sorted(found.items())
            if info["type"] == "file"
        ]

    def write_bytes(self, data: bytes) -> None:
        """Replace the file in one step: no reader sees part of it."""
        with self._doing("write"):
            if self.is_local:
                with _synced_copy(self.url, data) as temporary:
                    os.replace(temporary, self.url)
            else:
                self._filesystem.pipe_file(self.url, data)

    def create(self, data: bytes) -> bool:
        """Write the file only if it is absent. False if it was there."""
        with self._doing("write"):
            if self.is_local:
                with _synced_copy(self.url, data) as temporary, contextlib.suppress(FileExistsError):
                    os.link(temporary, self.url)
                    return True
            else:
                with contextlib.suppress(FileExistsError):
                    self._filesystem.pipe_file(self.url, data, mode="create")
                    return True
        return False

    def upload(self, finished: str) -> None:
        """Put a finished local file here, and take it from where it was."""
        with self._doing("write"):
            if self.is_local:
                os.makedirs(os.path.dirname(self.url), exist_ok=True)
                shutil.move(finished, self.url)
                _sync(self.url)
                _sync(os.path.dirname(self.url))
            else:
                self._filesystem.put_file(finished, self.url)
                os.unlink(finished)

    def move_to(self, target: "Location") -> None:
        with target._doing("write"):
            if self.is_local:
                os.makedirs(os.path.dirname(target.url), exist_ok=True)
                os.replace(self.url, target.url)
            else:
                self._filesystem.cp_file(self.url, target.url)
                self._filesystem.rm_file(self.url)

    def delete(self) -> None:
        """Remove the file, if it is there."""
        with self._doing("delete"), contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self.url)


_CHECK_PATH = "Check the path and your permissions."


@contextlib.contextmanager
def _synced_copy(path: str, data: bytes) -> Iterator[str]:
    """A hidden file beside `path` that holds `data` durably, for linking or renaming into place."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
        _sync(folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
