"""What `convert` does to the rows on their way: a user's function, and dropping columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.acting.identity import is_reference, load_attribute, name_of
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.schema import PIECE_COLUMNS
from rollbeam.episodes.spaces import leaf_spaces
from rollbeam.errors import DataError, RollbeamError, UsageError, describe, option
from rollbeam.io.sources.contract import Notes

Transform = str | Callable[[Episodes], Episodes] | None


@dataclass(frozen=True)
class Edits:
    """The function comes first, so it may still use a column that is dropped."""

    transform: Transform = None
    drop: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (self.transform is None or callable(self.transform) or is_reference(str(self.transform))):
            raise UsageError(
                f"{option('transform')} is {self.transform!r}", "Write it as package.module:function."
            )
        names = [self.drop] if isinstance(self.drop, str) else list(self.drop or ())
        for name in names:
            if not isinstance(name, str) or name in (*PIECE_COLUMNS, "obs", "actions"):
                raise UsageError(f"{name!r} cannot be dropped", "Name another column.", place=option("drop"))
        object.__setattr__(self, "drop", tuple(sorted(set(names))))

    @property
    def label(self) -> str | None:
        """What the log keeps of them, or None if there are none."""
        words = [] if self.transform is None else [f"transform {name_of(self.transform)}"]
        return ", ".join([*words, *(f"drop {name}" for name in self.drop)]) or None

    def load(self) -> Callable[[Episodes], Episodes] | None:
        found = load_attribute(self.transform) if isinstance(self.transform, str) else self.transform
        if self.transform is not None and not callable(found):
            raise UsageError("it is not a function", "Name one.", place=option("transform", self.transform))
        return found

    def apply(self, batches: Iterable[Episodes], notes: Notes) -> Iterator[Episodes]:
        """The edited batches. `notes` counts those in which each dropped name was found."""
        function = self.load()
        for batch in batches if function is None else gathered(batches, cut=True):
            edited = batch if function is None else self._transformed(batch, function)
            for name in self.drop:
                if _has(edited, name):  # It may be in some of the sources only.
                    edited = edited.replace(**{name: None})
                    notes.counts[f"dropped {name}"] += 1
            yield edited

    def check_found(self, notes: Notes, columns: Sequence[str]) -> None:
        """Refuse a name that no batch had, since a misspelt one would let its column through."""
        for name in self.drop:
            if not notes.counts[f"dropped {name}"]:
                remedy = f"Choose from {', '.join(columns)}, or name a member such as obs.camera."
                raise UsageError(f"there is no column {name!r}", remedy, place=option("drop"))

    def _transformed(self, batch: Episodes, function: Callable[[Episodes], Episodes]) -> Episodes:
        place = (
            f"transform {name_of(self.transform)}, in the batch that begins with episode {batch.id_column[0]}"
        )
        try:
            result = function(batch)
        except RollbeamError as error:
            raise DataError(error, place=place) from error
        except Exception as error:
            raise DataError(f"it raised {describe(error)}", "Correct the function.", place=place) from error
        if not (
            isinstance(result, Episodes)
            and result.id_column.equals(batch.id_column)
            and np.array_equal(result.offsets, batch.offsets)
            and np.array_equal(result.first_t, batch.first_t)
        ):
            raise DataError(
                "it did not return the same episodes and steps",
                f"Return batch.replace(...), and select episodes with {option('where')}.",
                place=place,
            )
        return result


def _has(batch: Episodes, name: str) -> bool:
    members = (path for top, space in batch.spec.spaces.items() for path, _ in leaf_spaces(space, top))
    return name in batch.columns or any(f"{path}.".startswith(f"{name}.") for path in members)
