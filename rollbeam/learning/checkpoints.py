"""A folder of checkpoints: `step-N.onnx` to act with, and `step-N.state.npz` to go on training from."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, RollbeamError, UsageError, describe, option
from rollbeam.io.storage.location import Location

FINAL = "final.onnx"
# Raise it when the header, or an array's name, shape or meaning, changes, and go on reading the older ones.
_VERSION = 1
_POLICY = re.compile(r"step-(\d{10,})\.onnx")
_RUN = "run.json"


@dataclass(frozen=True)
class RunState:
    """A run's settings and progress, as saved.

    `parent` is the checkpoint that the folder's run began from.
    """

    env: str
    env_kwargs: Any
    spec: dict[str, Any]
    seed: int
    settings: dict[str, str]
    parent: str | None
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    policy: Location
    run: RunState
    arrays: dict[str, Array]


def policies_in(folder: Location) -> list[Location]:
    """The policies in a folder of checkpoints, oldest first."""
    found = sorted((int(match[1]), match[0]) for match in map(_POLICY.fullmatch, folder.children()) if match)
    return [folder / name for _, name in found]


def save(folder: Location, run: RunState, model: bytes, arrays: Mapping[str, Array]) -> Location:
    """Save a checkpoint. The policy is written last, so every policy in the folder has its state."""
    policy = folder / f"step-{run.steps:010d}.onnx"
    if policy.exists():
        raise RollbeamError(
            "another run wrote it meanwhile", f"Give each run its own {option('checkpoints')}.", place=policy
        )
    content, header = io.BytesIO(), json.dumps({"version": _VERSION, **asdict(run)}).encode()
    np.savez(content, allow_pickle=False, **arrays, **{_RUN: np.frombuffer(header, np.uint8)})
    _state_of(policy).write_bytes(content.getvalue())
    policy.write_bytes(model)
    return policy


def load(path: Location) -> Checkpoint:
    """Load a checkpoint from its policy, or the newest in a folder from that folder or its `final.onnx`."""
    if not _POLICY.fullmatch(path.name):
        folder = path.parent if path.name == FINAL else path
        found = [] if folder.name.endswith((".onnx", ".npz")) else policies_in(folder)
        if not found:
            raise UsageError(
                "it is not a checkpoint", "Name a step-N.onnx of `train`, or its folder.", place=path
            )
        path = found[-1]
    state = _state_of(path)
    try:
        with np.load(io.BytesIO(state.read_bytes()), allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop(_RUN).tobytes())
        version = header.pop("version")
        if version == _VERSION:
            return Checkpoint(path, RunState(**header), arrays)
    except FileNotFoundError as error:
        raise UsageError(
            "there is no such file", f"Training needs it beside {path.name}.", place=state
        ) from error
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise damaged(path, error) from error
    raise DataError(
        f"it has checkpoint format {version!r}, and this release reads up to {_VERSION}",
        "Upgrade Rollbeam to go on training from it.",
        place=state,
    )


def damaged(policy: Location, error: Exception) -> DataError:
    return DataError(
        f"it is damaged ({describe(error)})",
        f"Move it and {policy.name} away, to go on from the checkpoint before.",
        place=_state_of(policy),
    )


def _state_of(policy: Location) -> Location:
    return policy.parent / f"{policy.name.removesuffix('.onnx')}.state.npz"
