"""Recording an RLlib training run. Ray is imported only when a recorder is made."""

import os
from collections.abc import Mapping
from typing import Any

from rollbeam.errors import UsageError, describe
from rollbeam.io.write_options import WriteOptions, checked_seconds
from rollbeam.recording.rllib_callback import RecorderHooks
from rollbeam.recording.rllib_runner import RunnerSettings


def rllib_recorder(
    path: str | os.PathLike[str],
    *,
    evaluation: bool = False,
    infos: bool = False,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    max_file_seconds: float = 60,
    compress: Mapping[str, str] | None = None,
    layout: str = "full",
    tags: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    spool: str | os.PathLike[str] | None = None,
) -> type:
    """A class for `config.callbacks(...)` that appends every step of a single-agent run to a dataset.

    `algo.stop()` writes the tail. A failed write raises from `train()`, `evaluate()` or `stop()`. A runner
    that is killed loses its current sample and at most `max_file_seconds` before it.

    Args:
        evaluation: Record the episodes of `algo.evaluate()` instead of those of training.
        infos: Keep each step's `info`, as JSON.
        storage_options: Settings for the store's client. RLlib pickles them into checkpoints with the
            rest of the config, so leave secrets to the cloud's own environment variables.
    """
    files: dict[str, Any] = {
        "max_rows_per_file": max_rows_per_file,
        "max_file_size": max_file_size,
        "compress": compress,
        "layout": layout,
        "tags": tags,
    }
    WriteOptions.create(**files)  # So that a typing mistake is reported here, not from inside an actor.
    try:
        from ray.rllib.callbacks.callbacks import RLlibCallback
    except ImportError as error:
        raise UsageError(
            f"rllib_recorder needs RLlib, which did not import ({describe(error)})",
            "Install it: pip install 'ray[rllib]'.",
        ) from error
    options = files | {
        "max_file_seconds": checked_seconds(max_file_seconds, "max_file_seconds"),
        "storage_options": storage_options,
        "spool": spool and _anchored(spool),
    }
    settings = RunnerSettings(_anchored(path), evaluation, infos, options)
    return type("RollbeamRecorder", (RecorderHooks, RLlibCallback), {"settings": settings})


def _anchored(path: str | os.PathLike[str]) -> str:
    """Tune gives each trial another working folder, so a relative path is resolved now."""
    url = os.fspath(path)
    return url if "://" in url else os.path.abspath(os.path.expanduser(url))
