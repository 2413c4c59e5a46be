"""What a format must do to be exported to."""

import abc
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError, option
from rollbeam.io.exports.options import ExportOptions
from rollbeam.io.exports.outlet import Outlet
from rollbeam.io.ledger import Totals
from rollbeam.io.records import Json


@dataclass(frozen=True)
class Contents:
    """What is known of all the rows before the first is written.

    `gaps` names the optional columns that lack a value somewhere; `origins` says what wrote the rows.
    `has_received_actions` says that some rows are known to hold what the environment received.
    """

    schema: RowSchema
    gaps: Collection[str]
    origins: Sequence[Json]
    has_received_actions: bool


class Exporter(abc.ABC):
    """Turns batches into local files, which it hands to an `Outlet`. A file that describes others goes last.

    Every batch has the schema of `contents`. An episode's pieces come one after the other, in order.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()  # A destination that ends in one is a file, not a folder.
    rotates: ClassVar[bool] = False
    holds_open_episodes: ClassVar[bool] = False
    holds_unknown_rewards: ClassVar[bool] = False
    needs_final_observation: ClassVar[bool] = False

    def __init__(self, options: ExportOptions, contents: Contents, outlet: Outlet) -> None:
        self.options, self.contents, self.outlet = options, contents, outlet
        self.totals = Totals()
        self.left_out = 0
        self.warnings: list[str] = []

    @classmethod  # noqa: B027
    def check_installed(cls) -> None:
        """Raise UsageError if an extra is missing."""

    @classmethod  # noqa: B027
    def check_spec(cls, spec: Spec) -> None:
        """Raise UsageError if the format cannot hold these spaces."""

    @classmethod
    def check_rows(cls, batch: Episodes) -> None:
        """Raise DataError if the format would have to invent a value."""
        cls._refuse(
            batch,
            batch.endings == Ending.UNKNOWN,
            "the source does not say why it ended",
            f"Say it with {option('done_means')} or {option('time_limit')}",
        )
        for name in ("obs", "actions", *(() if cls.holds_unknown_rewards else ("rewards",))):
            other = "rllib-rows or jsonl" if name == "rewards" else "jsonl"
            lacking = np.logical_or.reduceat(lacks_value(batch.steps[name]), batch.offsets[:-1])
            cls._refuse(batch, lacking, f"it has unknown {name}", f"Export to {other} instead")
        if cls.needs_final_observation:
            lacking = lacks_value(batch.steps["new_obs"])[batch.offsets[1:] - 1]
            cls._refuse(
                batch,
                lacking & (batch.endings != Ending.OPEN),
                "it has no final observation",
                "Export to d4rl, rllib-rows or jsonl instead",
            )

    @classmethod
    def check_early(cls, batch: Episodes) -> None:
        """Refuse now, while rows are still being made, what the export is sure to refuse."""
        cls.check_spec(batch.spec)
        if len(kept := batch if cls.holds_open_episodes else batch.filter(batch.whole)):
            cls.check_rows(kept)

    @classmethod
    def _refuse(cls, batch: Episodes, pieces: Array, cause: str, remedy: str) -> None:
        if pieces.any():
            eps_id = batch.id_column[int(pieces.argmax())].as_py()
            raise DataError(
                f"{cause}, which {cls.name} cannot express", f"{remedy}.", place=f"episode {eps_id}"
            )

    @abc.abstractmethod
    def write(self, batch: Episodes) -> None:
        """Write the rows, and add what was written to `totals`."""

    @abc.abstractmethod
    def finish(self) -> Json:
        """Hand over the remaining files. Returns the format's own keys for the summary."""

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of open files, whether or not `finish` was reached."""

    def count(self, batch: Episodes) -> None:
        self.totals += Totals.of(batch)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def lacks_value(column: pa.Array) -> Array:
    """Per row, whether the value or one of its members is null."""
    lacking: Array = column.is_null().to_numpy(zero_copy_only=False)
    for member in column.flatten() if pa.types.is_struct(column.type) else ():
        lacking = lacking | lacks_value(member)
    return lacking
