"""Local disk, or anything mounted like it."""

import collections
import contextlib
import errno
import io
import os
import posixpath
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from rollbeam.errors import StorageError, describe
from rollbeam.io.storage.contract import BUFFER_BYTES, Listed

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EXDEV)
_NOT_OFFERED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)
_ABSENT = (FileNotFoundError, NotADirectoryError)


class LocalStore:
    def read_bytes(self, url: str) -> bytes:
        with _doing("read", url), open(url, "rb") as file:
            return file.read()

    def open(self, url: str, moves_to: Sequence[str]) -> IO[bytes]:
        with _doing("read", url):
            return io.BufferedReader(_File(url), BUFFER_BYTES)

    def size(self, url: str) -> int | None:
        with _doing("look up", url):
            status = _status(url)
        return status.st_size if status and stat.S_ISREG(status.st_mode) else None

    def exists(self, url: str) -> bool:
        with _doing("look up", url):
            return _status(url) is not None

    def children(self, url: str) -> list[str]:
        with _doing("list", url):
            return _names(url)

    def files(self, url: str) -> list[Listed]:
        with _doing("list", url):
            return list(_walk(url))

    def write_bytes(self, url: str, data: bytes) -> None:
        with _doing("write", url), _synced_copy(url, io.BytesIO(data)) as temporary:
            os.replace(temporary, url)

    def create(self, url: str, data: bytes) -> bool:
        with _doing("write", url), _synced_copy(url, io.BytesIO(data)) as temporary:
            try:
                os.link(temporary, url)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                raise StorageError(
                    "cannot write (this file system has no hard links, which commits need)",
                    "Use another disk, or the gs://, s3:// or abfs:// URL of a mounted bucket.",
                    place=url,
                ) from None
        return True

    def upload(self, url: str, finished: str) -> None:
        with _doing("write", url):
            os.makedirs(os.path.dirname(url), exist_ok=True)
            _sync(finished)
            try:
                os.replace(finished, url)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                with open(finished, "rb") as file, _synced_copy(url, file) as temporary:
                    os.replace(temporary, url)
                os.unlink(finished)
            _sync(os.path.dirname(url))

    def move(self, url: str, target: str) -> None:
        with _doing("write", target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(url, target)

    def copy(self, url: str, target: str) -> None:
        with _doing("write", target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.link(url, target)
            os.utime(target)  # `clean` goes by a staged file's age.
            _sync(os.path.dirname(target))

    def delete(self, url: str) -> None:
        with _doing("delete", url), contextlib.suppress(*_ABSENT):
            os.unlink(url)


class _File(io.FileIO):
    """A failing disk must not be taken for a damaged file, as a bare OSError would be."""

    def readinto(self, buffer: Any) -> int | None:
        with _doing("read", str(self.name)):
            return super().readinto(buffer)

    def readall(self) -> bytes:
        with _doing("read", str(self.name)):
            return super().readall()


@contextlib.contextmanager
def _doing(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (OSError, ValueError) as error:
        if isinstance(error, NotADirectoryError) and action == "read":
            raise FileNotFoundError(errno.ENOENT, "a part of the path is a file", path) from error
        full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space." if full else "Check the path and your permissions."
        raise StorageError(f"cannot {action} ({describe(error)})", remedy, place=path) from error


def _status(path: str) -> os.stat_result | None:
    """None for what has vanished, and for a link that leads nowhere."""
    try:
        return os.stat(path)
    except OSError as error:
        if isinstance(error, _ABSENT) or error.errno == errno.ELOOP:
            return None
        raise


def _names(folder: str) -> list[str]:
    with contextlib.suppress(*_ABSENT):
        return sorted(os.listdir(folder))
    return []


def _walk(root: str) -> Iterator[Listed]:
    """Each folder is entered once, by its own name rather than a link's, and none above `root`."""
    # By their real paths, since some mounts give many folders one inode number.
    entered = set(map(str, Path(os.path.realpath(root)).parents))
    waiting, links = collections.deque([root]), collections.deque[str]()
    while waiting or links:
        followed = not waiting
        path = (waiting or links).popleft()
        if (status := _status(path)) is None:
            continue
        if stat.S_ISREG(status.st_mode):
            version = f"{status.st_mtime_ns}-{status.st_size}-{status.st_ino}"
            yield Listed(path, status.st_size, version, status.st_mtime)
        elif stat.S_ISDIR(status.st_mode) and (real := os.path.realpath(path)) not in entered:
            if not followed and os.path.islink(path):
                links.append(path)
                continue
            entered.add(real)
            waiting.extend(posixpath.join(path, name) for name in _names(path))


@contextlib.contextmanager
def _synced_copy(path: str, content: IO[bytes]) -> Iterator[str]:
    """A hidden file beside `path` that holds `content` durably, for linking or renaming into place."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            _flush(file.fileno())
        yield temporary
        _sync(folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flush(descriptor)
    except OSError as error:
        if not (error.errno in _NOT_OFFERED and os.path.isdir(path)):  # Some mounts sync only files.
            raise
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    import fcntl  # Windows lacks it, and only reads.

    os.fsync(descriptor)
    if full := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, fsync leaves the data in the drive's cache.
        try:
            fcntl.fcntl(descriptor, full)
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise
