"""Finding, in an RLlib checkpoint, the files that decide how it acts. None of them is unpickled here."""

import re
from dataclasses import dataclass

from rollbeam.errors import UsageError
from rollbeam.io.storage import Location

CONSTRUCTOR = "class_and_ctor_args.pkl"
TO_MODULE, TO_ENV = "env_to_module_connector", "module_to_env_connector"
_LEARNER_MODULES = "learner_group/learner/rl_module"
_INSIDE = re.compile(rf"(.+)/(?:{_LEARNER_MODULES}(?:/[^/]+)?|(?:eval_)?env_runner/rl_module(?:/[^/]+)?)")
# Connectors are saved with the first of these that the algorithm had.
_CONNECTOR_OWNERS = ("env_runner/", "", "eval_env_runner/")


@dataclass(frozen=True)
class RllibFiles:
    """A checkpoint's files, by role: `module/NAME`, `TO_MODULE/NAME`, `TO_ENV/NAME` or `config`."""

    files: dict[str, bytes]

    @classmethod
    def read(cls, location: Location) -> "RllibFiles":
        names = location.children()
        if "learner_group" in names:
            algorithm, module = location, location / _LEARNER_MODULES
        else:
            _check_module_folder(location, names)
            # A module acts otherwise without the connectors of the checkpoint that it is part of.
            inside = _INSIDE.fullmatch(location.url.rstrip("/"))
            algorithm, module = Location(inside[1], location.options) if inside else location, location
        files = _read_folder(_single_module(module), "module")
        if "learner_group" in algorithm.children() and (algorithm / CONSTRUCTOR).exists():
            for owner in _CONNECTOR_OWNERS:
                if (algorithm / f"{owner}{TO_MODULE}").children():
                    for pipeline in (TO_MODULE, TO_ENV):
                        files |= _read_folder(algorithm / f"{owner}{pipeline}", pipeline)
                    break
            else:
                files["config"] = (algorithm / CONSTRUCTOR).read_bytes()
        elif "learner_group" in names:
            raise UsageError(f"the checkpoint has no {CONSTRUCTOR}", "Copy it whole.", place=location)
        return cls(files)

    @property
    def contents(self) -> list[bytes]:
        return [part for name, data in sorted(self.files.items()) for part in (name.encode(), data)]


def _check_module_folder(location: Location, names: list[str]) -> None:
    if "policies" in names or any(re.fullmatch(r"policy_state\.\w+|checkpoint-\d+", name) for name in names):
        raise UsageError(
            "this checkpoint is from RLlib's old API stack",
            "Restore it there, export it with policy.export_model(folder, onnx=OPSET) and give the .onnx "
            "file, or train on the new stack.",
            place=location,
        )
    if CONSTRUCTOR in names and any(name.startswith("module_state.") for name in names):
        return
    if checkpoints := [name for name in names if re.fullmatch(r"checkpoint_\d+", name)]:
        raise UsageError(
            "it holds checkpoints", f"Give one, such as {location / checkpoints[-1]}.", place=location
        )
    found = "it is not an RLlib checkpoint" if names else "there is no such folder"
    raise UsageError(
        found,
        "Give the whole folder of an algorithm or an RLModule, or a file that ends in .json, .onnx, .pt, "
        ".pth, .pt2 or .zip.",
        place=location,
    )


def _single_module(folder: Location) -> Location:
    """The folder itself, or the only module in it if it is that of a MultiRLModule."""
    members = [name for name in folder.children() if "." not in name or (folder / name).size() is None]
    modules = [name for name in members if CONSTRUCTOR in (folder / name).children()]
    if len(modules) > 1:
        raise UsageError(
            f"it holds the modules {', '.join(modules)}",
            f"Give one, such as {folder / modules[0]}.",
            place=folder,
        )
    return folder / modules[0] if modules else folder


def _read_folder(folder: Location, role: str) -> dict[str, bytes]:
    start = len(folder.url.rstrip("/")) + 1
    files = {
        f"{role}/{entry.location.url[start:]}": entry.location.read_bytes()
        for entry in folder.files()
        if entry.location.name.endswith((".pkl", ".msgpack")) and not entry.location.name.startswith(".")
    }
    if f"{role}/{CONSTRUCTOR}" not in files:
        raise UsageError(f"there is no {CONSTRUCTOR}", "Copy the checkpoint whole.", place=folder)
    return files
