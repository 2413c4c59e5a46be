"""Record, convert and evaluate reinforcement-learning episodes with Apache Beam.

The names in `__all__` are the public interface. Each is imported on first use, so that reading a dataset
does not load Beam.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollbeam.episodes.batch import Episodes
    from rollbeam.episodes.infos import decode_info
    from rollbeam.episodes.transitions import to_transitions
    from rollbeam.errors import RollbeamError
    from rollbeam.io.dataset.loading.dataset import open_dataset
    from rollbeam.io.steps.events.wire import encode_step
    from rollbeam.pipelines.compact import compact
    from rollbeam.pipelines.convert import convert
    from rollbeam.pipelines.evaluate import evaluate
    from rollbeam.pipelines.inspect import inspect
    from rollbeam.pipelines.maintenance import clean, verify
    from rollbeam.pipelines.record import record
    from rollbeam.pipelines.train import train
    from rollbeam.pipelines.versions import delete, history, restore
    from rollbeam.pipelines.write import write
    from rollbeam.recording.rllib import rllib_recorder
    from rollbeam.recording.sb3 import sb3_recorder
    from rollbeam.recording.wrappers import RecordEpisodes, RecordVectorEpisodes
    from rollbeam.transforms.assemble import AssembleEpisodes
    from rollbeam.transforms.evaluate import Evaluate
    from rollbeam.transforms.read import ReadEpisodes, Rollout
    from rollbeam.transforms.write import ToTransitions, WriteEpisodes, WriteTransitions

__all__ = [
    "AssembleEpisodes",
    "Episodes",
    "Evaluate",
    "ReadEpisodes",
    "RecordEpisodes",
    "RecordVectorEpisodes",
    "RollbeamError",
    "Rollout",
    "ToTransitions",
    "WriteEpisodes",
    "WriteTransitions",
    "clean",
    "compact",
    "convert",
    "decode_info",
    "delete",
    "encode_step",
    "evaluate",
    "history",
    "inspect",
    "open_dataset",
    "record",
    "restore",
    "rllib_recorder",
    "sb3_recorder",
    "to_transitions",
    "train",
    "verify",
    "write",
]

_MODULES = {
    "AssembleEpisodes": "transforms.assemble",
    "Episodes": "episodes.batch",
    "Evaluate": "transforms.evaluate",
    "ReadEpisodes": "transforms.read",
    "RecordEpisodes": "recording.wrappers",
    "RecordVectorEpisodes": "recording.wrappers",
    "RollbeamError": "errors",
    "Rollout": "transforms.read",
    "ToTransitions": "transforms.write",
    "WriteEpisodes": "transforms.write",
    "WriteTransitions": "transforms.write",
    "decode_info": "episodes.infos",
    "encode_step": "io.steps.events.wire",
    "open_dataset": "io.dataset.loading.dataset",
    "rllib_recorder": "recording.rllib",
    "sb3_recorder": "recording.sb3",
    "to_transitions": "episodes.transitions",
    "record": "pipelines.record",
    "convert": "pipelines.convert",
    "evaluate": "pipelines.evaluate",
    "inspect": "pipelines.inspect",
    "train": "pipelines.train",
    "write": "pipelines.write",
    "compact": "pipelines.compact",
    "history": "pipelines.versions",
    "delete": "pipelines.versions",
    "restore": "pipelines.versions",
    "verify": "pipelines.maintenance",
    "clean": "pipelines.maintenance",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rollbeam' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rollbeam.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()) is not None:
    from rollbeam.report.notebook import register as _register

    _register(_shell)
