"""Wheels of the code that is running, for workers that have only Beam.

Rollbeam is on no package registry, so no wheel may require it by name: pip would fetch a stranger's package.
An installed copy has no build files either, which is why no build tool is used.
"""

import base64
import csv
import hashlib
import importlib.metadata
import io
import tomllib
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rollbeam.pipelines.user_code import files_of

_PACKAGE = Path(__file__).resolve().parents[1]
_WHEEL_FILE = b"Wheel-Version: 1.0\nGenerator: rollbeam\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _declared() -> list[Requirement]:
    """A checkout's own file comes first, since an editable install's metadata goes stale."""
    file = _PACKAGE.parent / "pyproject.toml"
    project = tomllib.loads(file.read_text()).get("project", {}) if file.is_file() else {}
    if project.get("name") != "rollbeam":
        return [Requirement(text) for text in importlib.metadata.requires("rollbeam") or ()]
    optional = project["optional-dependencies"].items()
    texts = [f"{text}; extra == '{extra}'" for extra, texts in optional for text in texts]
    return [Requirement(text) for text in (*project["dependencies"], *texts)]


def requirements(extras: Collection[str]) -> dict[str, str]:
    """Rollbeam's requirements with these extras, by name, in the versions that are installed here."""
    wanted: dict[str, str] = {}
    for need in _declared():
        name = canonicalize_name(need.name)
        if need.marker and not any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        if name == "rollbeam":
            wanted |= requirements(need.extras)
        elif name != "apache-beam":  # The worker's image has it, and it must stay as it is.
            wanted[name] = pinned(name) or f"{name}{need.specifier}"
    return wanted


def pinned(name: str) -> str | None:
    try:
        # Without a local part such as +cpu, which registries do not have.
        return f"{name}=={Version(importlib.metadata.version(name)).public}"
    except importlib.metadata.PackageNotFoundError:
        return None


def rollbeam_wheel(folder: Path, requires: Iterable[str]) -> Path:
    files = dict(files_of("rollbeam", _PACKAGE))
    return write_wheel(folder, "rollbeam", importlib.metadata.version("rollbeam"), files, requires)


def write_wheel(
    folder: Path, name: str, version: str, files: Mapping[str, Path], requires: Iterable[str] = ()
) -> Path:
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {text}" for text in sorted(requires)]
    contents = {inside: file.read_bytes() for inside, file in files.items()} | {
        f"{info}/METADATA": "\n".join([*metadata, ""]).encode(),
        f"{info}/WHEEL": _WHEEL_FILE,
    }
    record = io.StringIO()
    rows = [(inside, f"sha256={_digest(data)}", len(data)) for inside, data in contents.items()]
    csv.writer(record, lineterminator="\n").writerows([*rows, (f"{info}/RECORD", "", "")])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for inside, data in (*contents.items(), (f"{info}/RECORD", record.getvalue().encode())):
            wheel.writestr(inside, data)
    return path


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
