"""Getting a job ready for Dataflow: checking its options, and packing Rollbeam and the user's modules.

Rollbeam is on no package registry, so no wheel may require it by name: pip would fetch a stranger's package.
An installed copy has no build files either, which is why no build tool is used.
"""

import ast
import base64
import contextlib
import csv
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import re
import site
import sys
import tomllib
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions, SetupOptions, WorkerOptions
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rollbeam.errors import RollbeamError, UsageError, describe, option, require
from rollbeam.io.storage.secrets import without_secrets
from rollbeam.pipelines.requirements import extras_for, modules_for, refuse_local_paths

# Every worker downloads them at its start. Weights belong in a bucket or an image.
MOST_BYTES = 100 << 20
_USE_AN_IMAGE = "Install it in an image, and name that with Beam's --sdk_container_image."
_PACKAGE = Path(__file__).resolve().parents[1]
_WHEEL_FILE = b"Wheel-Version: 1.0\nGenerator: rollbeam\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# A requirement that names Rollbeam with no `@ URL` after it.
_FROM_A_REGISTRY = re.compile(r"^[ \t]*rollbeam(?![\w./-])(?![^#\n]*@)", re.IGNORECASE | re.MULTILINE)


@dataclass
class UserCode:
    """The user's own modules that a job imports.

    `files` is by the path below site-packages. `libraries` came from a registry, and are not copied.
    """

    files: dict[str, Path] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)


def find_user_code(modules: Iterable[str]) -> UserCode:
    """Follows import statements from these top-level modules. A package is taken whole."""
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    named, code, size = set(modules), UserCode(), 0
    waiting, seen = sorted(named), {"rollbeam", "__main__", *sys.stdlib_module_names}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if not (roots := _roots(name)):
            code.missing |= {name} & named  # Another import may be optional.
            continue
        if libraries := _libraries(name, roots):
            code.libraries |= libraries
            continue
        for inside, file in (entry for root in roots for entry in files_of(name, root)):
            if file.suffix in (".so", ".pyd", ".dylib"):
                raise UsageError("compiled code cannot be copied to the workers", _USE_AN_IMAGE, place=file)
            if (size := size + file.stat().st_size) > MOST_BYTES:
                raise UsageError(
                    f"with it your modules pass {MOST_BYTES >> 20} MiB, the most that is copied to the "
                    "workers",
                    _USE_AN_IMAGE,
                    place=file,
                )
            code.files[inside] = file
            waiting += _imports(file) if file.suffix == ".py" else ()
    return code


def files_of(name: str, root: Path) -> Iterator[tuple[str, Path]]:
    """A module's file or a package's files, each with its path below site-packages. Hidden ones stay."""
    if root.is_file():
        yield f"{name}{root.suffix}", root
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(each for each in folders if each != "__pycache__" and not each.startswith("."))
        for file in (Path(folder, each) for each in sorted(names) if not each.startswith(".")):
            yield f"{name}/{file.relative_to(root).as_posix()}", file


def _roots(name: str) -> list[Path]:
    if (spec := importlib.util.find_spec(name)) is None:
        return []
    if spec.submodule_search_locations is not None:
        return [Path(place) for place in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec.origin and spec.has_location else []


def _libraries(name: str, roots: list[Path]) -> set[str]:
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    if not any(root.is_relative_to(folder) for root in roots for folder in sites):
        return set()
    return {
        owner.name
        for owner in importlib.metadata.distributions()
        # pip leaves this file when it installs from a folder, a file or a repository.
        if owner.read_text("direct_url.json") is None
        and any(line.startswith((f"{name}/", f"{name}.")) for line in _record(owner))
    }


def _record(distribution: importlib.metadata.Distribution) -> list[str]:
    return (distribution.read_text("RECORD") or "").splitlines()


def _imports(file: Path) -> list[str]:
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"it is not valid Python ({describe(error)})", "Correct it.", place=file) from error
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return [name.partition(".")[0] for name in names]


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


def prepare(job: Any, options: Any) -> None:
    refuse_local_paths(job)
    cloud = options.view_as(GoogleCloudOptions)
    # Beam would answer a missing or bad one by making a bucket, even in a dry run.
    if PipelineOptionsValidator(options, None).validate_gcs_path(cloud, "temp_location"):
        raise UsageError(
            f"--temp_location is {cloud.temp_location or 'missing'}, and Dataflow needs a folder in Cloud "
            "Storage",
            "Give it as gs://BUCKET/FOLDER.",
        )
    setup = options.view_as(SetupOptions)
    if setup.save_main_session is None:  # Beam would pickle the calling script's variables for the workers.
        setup.save_main_session = False
    if setup.requirements_file:
        try:
            listed = Path(setup.requirements_file).read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise UsageError(describe(error), "Check the path.", place="--requirements_file") from error
        if _FROM_A_REGISTRY.search(listed):
            raise UsageError(
                f"{setup.requirements_file} lists rollbeam, which is on no registry, so pip would fetch "
                "someone else's package",
                "Remove that line: Rollbeam sends itself to the workers.",
            )


def stage_code(job: Any, options: Any, folder: Path) -> list[str]:
    """Add wheels in `folder` to the options: the user's modules and, without an image, Rollbeam.

    Returns warnings.
    """
    setup, image = options.view_as(SetupOptions), options.view_as(WorkerOptions).sdk_container_image
    brings_packages = image or setup.requirements_file or setup.extra_packages or setup.setup_file
    code, staged, warnings = find_user_code(modules_for(job)), [], []
    if code.missing and not brings_packages:
        raise UsageError(
            f"there is no module {min(code.missing)!r} to send to the workers",
            "Run from its folder, or name its package with --requirements_file or --extra_package after "
            "`--`.",
        )
    if not image:
        requires, known = requirements({"gcs", *extras_for(job)}), requirements({"all"})
        imported = {canonicalize_name(name) for name in code.libraries} - {"apache-beam"}
        requires |= {name: known[name] for name in imported if name in known}
        staged.append(rollbeam_wheel(folder, requires.values()))
        # Not installed by name unasked: one from a private registry could be a stranger's on the public one.
        if (others := sorted(imported - known.keys())) and not brings_packages:
            warnings.append(
                f"the job's code imports {', '.join(pinned(name) or name for name in others)}, "
                "which the workers may lack. List them in a file, and add --requirements_file to "
                f"{option('beam_args')}."
            )
    if code.files:
        staged.append(write_wheel(folder, "rollbeam_job_modules", "0", code.files))
    # Ours go first, so that a later package that requires Rollbeam finds it installed.
    setup.extra_packages = [*map(str, staged), *(setup.extra_packages or ())] or None
    return warnings


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turns a missing library, a refusal and a failed job into our own errors."""
    require("google.cloud.dataflow_v1beta3", extra="gcs", purpose="--runner=DataflowRunner")
    from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except DataflowRuntimeException as error:
        # The service's message is a worker's whole traceback, which ends with the cause.
        cause = without_secrets(str(error).strip().splitlines()[-1])
        raise RollbeamError(f"the Dataflow job did not finish ({cause})", "See the job's log.") from error
    except (GoogleAPIError, GoogleAuthError) as error:
        raise RollbeamError(
            f"Google Cloud refused the job ({without_secrets(describe(error))})",
            "Check the credentials, the project and the account's roles.",
        ) from error
