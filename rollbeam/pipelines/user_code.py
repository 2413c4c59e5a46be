"""Finding the user's own modules, and what they import, without running them."""

import ast
import importlib.metadata
import importlib.util
import os
import site
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollbeam.errors import UsageError, describe

# Every worker downloads them at its start. Weights belong in a bucket or an image.
MOST_BYTES = 100 << 20
_USE_AN_IMAGE = "Install it in an image, and name that with Beam's --sdk_container_image."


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
