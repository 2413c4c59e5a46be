"""Which format to export, and how."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollbeam.episodes.spec import PIECE_COLUMNS
from rollbeam.errors import UsageError, option
from rollbeam.io.storage import Location
from rollbeam.io.write_options import DEFAULT_FILE_SIZE, WriteOptions

if TYPE_CHECKING:
    from rollbeam.io.exports.contract import Exporter

FORMATS = {
    "rllib-rows": "rllib_rows.RllibRows",
    "rllib-episodes": "rllib_episodes.RllibEpisodes",
    "minari": "minari.Minari",
    "d4rl": "d4rl.D4rl",
    "jsonl": "jsonl.JsonLines",
}


@dataclass(frozen=True)
class ExportOptions:
    """Checked when made, without touching the destination."""

    format: str
    destination: Location
    writing: WriteOptions
    pack: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise UsageError(
                f"there is no export format {self.format!r}",
                f"Choose from {', '.join(FORMATS)}, or write a dataset of transitions.",
            )
        if self.writing.layout != "full" or self.writing.compress:
            given = option("compress") if self.writing.compress else option("layout")
            raise UsageError(f"{given} applies to transitions, not to {self.format}", "Leave it out.")
        check_packing(self.format, self.pack)
        capped = self.writing.max_rows_per_file or self.writing.max_file_size != DEFAULT_FILE_SIZE
        if capped and not self.exporter.rotates:
            raise UsageError(f"{self.format} keeps its rows in one file", "Leave out the limits on files.")
        if capped and self.is_one_file:
            raise UsageError(
                f"{self.destination} names one file, which cannot be split",
                "Name a folder, or leave out the limits on files.",
            )
        self.exporter.check_installed()

    @property
    def exporter(self) -> "type[Exporter]":
        module, _, name = FORMATS[self.format].partition(".")
        found: type[Exporter] = getattr(importlib.import_module(f"rollbeam.io.exports.{module}"), name)
        return found

    @property
    def is_one_file(self) -> bool:
        return self.destination.name.lower().endswith(self.exporter.suffixes)


def check_packing(format_name: str, pack: Sequence[str]) -> None:
    if pack and format_name != "rllib-rows":
        raise UsageError(f"{option('pack')} applies to rllib-rows, not to {format_name}", "Leave it out.")
    for name in pack:
        if name in (*PIECE_COLUMNS, "rewards", "infos", "agent_id", "module_id"):
            raise UsageError(
                "RLlib never unpacks it", "Pack obs, actions or a model output.", place=option("pack", name)
            )
