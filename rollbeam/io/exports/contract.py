"""What a format must do to be exported to."""

import abc
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError, option
from rollbeam.io.exports.options import ExportOptions
from rollbeam.io.exports.outlet import ExportFiles
from rollbeam.io.formats.options import NoOptions, typed_options
from rollbeam.io.formats.registry import writable_formats, writer_class
from rollbeam.io.ledger import Totals
from rollbeam.io.records import Json


@dataclass(frozen=True)
class ExportContents:
    """The columns and origins of the rows to export, which a writer is told before the first row.

    `gaps` names the optional columns that lack a value somewhere; `origins` says what wrote the rows.
    `has_received_actions` says that some rows are known to hold what the environment received.
    """

    schema: RowSchema
    gaps: Collection[str]
    origins: Sequence[Json]
    has_received_actions: bool


class Writer(abc.ABC):
    """Writes one export in a format. Rollbeam publishes its files together, once `finish` has returned.

    Every batch has the schema of `contents`. An episode's pieces come one after the other, in order.

    Attributes:
        Options: A dataclass of the writer's own options, whose values are in `format_options`.
        suffixes: A destination that ends in one of these is a file, not a folder.
        rotates: Whether it keeps to the limits on a file's rows and size.
        holds_open_episodes: If not, episodes that are open or lack steps are left out and counted.
        holds_unknown_rewards: If not, such rows are refused. `holds_unknown_steps` says the same of
            unknown observations, actions and reasons for an end.
        needs_final_observation: Whether episodes that lack it are refused.
    """

    name: ClassVar[str] = ""  # The registry sets it.
    Options: ClassVar[type] = NoOptions
    suffixes: ClassVar[tuple[str, ...]] = ()
    rotates: ClassVar[bool] = False
    holds_open_episodes: ClassVar[bool] = False
    holds_unknown_rewards: ClassVar[bool] = False
    holds_unknown_steps: ClassVar[bool] = False
    needs_final_observation: ClassVar[bool] = False

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        self.options, self.contents, self.output = options, contents, output
        self.format_options: Any = typed_options(self.Options, options.format_options)
        self.totals = Totals()
        self.left_out = 0
        self.warnings: list[str] = []
        self.left_out_because: list[str] = []

    @classmethod  # noqa: B027
    def check_installed(cls) -> None:
        """Raise UsageError if an extra is missing."""

    @classmethod  # noqa: B027
    def check_spec(cls, spec: Spec) -> None:
        """Raise UsageError if the format cannot hold these spaces."""

    @classmethod
    def check_rows(cls, batch: Episodes) -> None:
        """Raise DataError if the format would have to invent a value."""
        if cls.holds_unknown_steps:
            return
        if (unknown := batch.endings == Ending.UNKNOWN).any():
            remedy = f"Say it with {option('done_means')} or {option('time_limit')}."
            raise cls._refusal(batch, unknown, "the source does not say why it ended", remedy)
        for name in ("obs", "actions", *(() if cls.holds_unknown_rewards else ("rewards",))):
            if (lacking := np.logical_or.reduceat(lacks_value(batch.steps[name]), batch.offsets[:-1])).any():
                ability = "holds_unknown_rewards" if name == "rewards" else "holds_unknown_steps"
                raise cls._refusal(
                    batch, lacking, f"it has unknown {name}", export_instead(operator.attrgetter(ability))
                )
        if cls.needs_final_observation:
            lacking = lacks_value(batch.steps["new_obs"])[batch.offsets[1:] - 1] & (
                batch.endings != Ending.OPEN
            )
            if lacking.any():
                remedy = export_instead(lambda other: not other.needs_final_observation)
                raise cls._refusal(batch, lacking, "it has no final observation", remedy)

    @classmethod
    def check_early(cls, batch: Episodes) -> None:
        """Refuse now, while rows are still being made, what the export is sure to refuse."""
        cls.check_spec(batch.spec)
        if len(kept := batch if cls.holds_open_episodes else batch.filter(batch.whole)):
            cls.check_rows(kept)

    @classmethod
    def _refusal(cls, batch: Episodes, pieces: Array, cause: str, remedy: str) -> DataError:
        eps_id = batch.id_column[int(pieces.argmax())].as_py()
        return DataError(f"{cause}, which {cls.name} cannot express", remedy, place=f"episode {eps_id}")

    @classmethod
    def advice(cls, summary: Json) -> list[str]:
        """Lines for the terminal on how to read the export."""
        return []

    def open(self, name: str) -> IO[bytes]:
        """The binary file `name` of the export. Asking again gives the same file, and Rollbeam closes it."""
        return self.output.open(name)

    def add(self, batch: Episodes) -> None:
        self.write(batch)
        self.totals += Totals.of(batch)

    @abc.abstractmethod
    def write(self, batch: Episodes) -> None:
        """Write the batch's rows."""

    def finish(self) -> Json | None:
        """Write what is left after the last batch. It may return keys of its own for the summary."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of what is open, whether or not `finish` was reached."""

    def warn_left_out(self, warning: str) -> None:
        self.warn(warning)
        self.left_out_because.append(warning)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def export_instead(can: Callable[[type[Writer]], bool]) -> str:
    """A remedy that names the formats whose writers can do something."""
    *others, last = (name for name in writable_formats() if can(writer_class(name)))
    return f"Export to {', '.join(others)}{' or ' * bool(others)}{last} instead."


def lacks_value(column: pa.Array) -> Array:
    """Per row, whether the value or one of its members is null."""
    lacking: Array = column.is_null().to_numpy(zero_copy_only=False)
    for member in column.flatten() if pa.types.is_struct(column.type) else ():
        lacking = lacking | lacks_value(member)
    return lacking
