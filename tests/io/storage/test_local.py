"""What is particular to local disk."""

import errno
import os

import pytest

from rollbeam.errors import StorageError, UsageError
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.storage.location import Location


def listed(root):
    return [os.path.relpath(entry.location.url, root) for entry in Location.of(root).files()]


def refusing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def test_links_are_followed_once(tmp_path):
    for name in ("logs/real/a", "elsewhere/b", "unrelated"):
        Location.of(tmp_path / name).write_bytes(b"1")
    links = {"alias": "real", "far": "../elsewhere", "real/back": "..", "up": "..", "file": "real/a"}
    for name, target in (links | {"broken": "nowhere", "itself": "itself"}).items():
        (tmp_path / "logs" / name).symlink_to(target)
    assert listed(tmp_path / "logs") == ["far/b", "file", "real/a"]
    assert listed(tmp_path / "logs" / "far") == ["b"]


def test_files_may_vanish_during_a_listing(tmp_path, monkeypatch):
    (tmp_path / "kept").write_bytes(b"1")
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: [*listdir(path), "vanished"])
    assert listed(tmp_path) == ["kept"]


def test_a_disk_without_hard_links_is_refused_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    with pytest.raises(UsageError, match=f"^{tmp_path}/data: .*no hard links.*Use another disk"):
        open_destination(Location.of(tmp_path / "data"))
    assert not list(tmp_path.iterdir())


def test_an_upload_across_disks_is_whole_or_absent(tmp_path, monkeypatch):
    finished, target, replace = tmp_path / "finished", Location.of(tmp_path / "to" / "file"), os.replace
    finished.write_bytes(b"rows")
    monkeypatch.setattr(
        os,
        "replace",
        lambda *paths: (refusing(errno.EXDEV) if paths[0] == str(finished) else replace)(*paths),
    )
    with monkeypatch.context() as full, pytest.raises(StorageError, match="Free some space"):
        full.setattr("shutil.copyfileobj", lambda _, file: file.write(b"ro") and refusing(errno.ENOSPC)())
        target.upload(str(finished))
    assert listed(tmp_path) == ["finished"]
    target.upload(str(finished))
    assert listed(tmp_path) == ["to/file"] and target.read_bytes() == b"rows"


def test_a_failing_disk_is_a_storage_error(tmp_path):
    (tmp_path / "file").write_bytes(b"rows")
    with Location.of(tmp_path / "file").open() as opened, open(tmp_path / "other", "wb") as write_only:
        os.dup2(write_only.fileno(), opened.fileno())
        for count in (1, -1):
            with pytest.raises(StorageError, match="file: cannot read"):
                opened.read(count)
