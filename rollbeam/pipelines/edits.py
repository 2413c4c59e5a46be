"""What `convert` does to the rows on their way: a user's function, and dropping columns."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.acting.identity import is_reference, load_attribute, name_of
from rollbeam.episodes.batch import BATCH_BYTES, Episodes
from rollbeam.episodes.gather import Gatherer
from rollbeam.episodes.schema import PIECE_COLUMNS, RowSchema
from rollbeam.episodes.spaces import leaf_spaces
from rollbeam.errors import DataError, RollbeamError, UsageError, describe, option
from rollbeam.io.sources.contract import Notes

Transform = str | Callable[[Episodes], Episodes] | None
# For one episode, without `new_obs`. A thousand steps of two 480x640 cameras take 1.7 GiB.
MOST_EPISODE_BYTES = 2 << 30
_NEEDED = (*PIECE_COLUMNS, "obs", "actions")


@dataclass(frozen=True)
class Edits:
    """A function and the names to drop. The function comes first, so it may use a column that is dropped.

    It gets whole episodes, unless `stepwise` says that it treats each step alone.
    """

    transform: Transform = None
    drop: Sequence[str] = ()
    stepwise: bool = False

    def __post_init__(self) -> None:
        if not (self.transform is None or callable(self.transform) or is_reference(str(self.transform))):
            raise UsageError(
                f"{option('transform')} is {self.transform!r}", "Write it as package.module:function."
            )
        names = [self.drop] if isinstance(self.drop, str) else list(self.drop or ())
        for name in names:
            if not isinstance(name, str) or name in _NEEDED:
                raise UsageError(f"{name!r} cannot be dropped", "Name another column.", place=option("drop"))
        object.__setattr__(self, "drop", tuple(sorted(set(names))))

    @property
    def label(self) -> str | None:
        """What the log keeps of them, or None if there are none."""
        words = [] if self.transform is None else [f"transform {name_of(self.transform)}"]
        return ", ".join([*words, *(f"drop {name}" for name in self.drop)]) or None

    @property
    def needs_whole_episodes(self) -> bool:
        return self.transform is not None and not self.stepwise

    def load(self) -> Callable[[Episodes], Episodes] | None:
        found = load_attribute(self.transform) if isinstance(self.transform, str) else self.transform
        if self.transform is not None and not callable(found):
            raise UsageError("it is not a function", "Name one.", place=option("transform", self.transform))
        return found

    def apply(self, batches: Iterable[Episodes], notes: Notes) -> Iterator[Episodes]:
        """The edited batches. `notes` counts those in which each dropped name was found."""
        function = self.load()

        def edit(batch: Episodes) -> Iterator[Episodes]:
            edited = batch if function is None else self._transformed(batch, function)
            for name in self.drop:
                if _has(edited, name):  # It may be in some of the sources only.
                    edited = edited.replace(**{name: None})
                    notes.counts[f"dropped {name}"] += 1
            if edited.nbytes <= 2 * BATCH_BYTES:
                return iter([edited])
            # Copies, since a slice would keep this episode in memory while the next is gathered.
            return (part.take(np.arange(len(part))) for part in edited.split())

        return itertools.chain.from_iterable(
            map(edit, _whole(batches) if self.needs_whole_episodes else batches)
        )

    def check_found(self, notes: Notes, schema: RowSchema) -> None:
        """Refuse a name that no batch had, since a misspelt one would let its column through."""
        for name in self.drop:
            if not notes.counts[f"dropped {name}"]:
                remedy = f"Choose from {', '.join(each for each in _names(schema) if each not in _NEEDED)}."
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


def _whole(batches: Iterable[Episodes]) -> Iterator[Episodes]:
    """The batches with each episode in one piece. One that is too large is refused as its rows come."""
    gatherer, sizes = Gatherer(cut=False), collections.Counter[str]()

    def released(batch: Episodes) -> Episodes:
        for eps_id in batch.ids if sizes else ():
            sizes.pop(eps_id, None)
        return batch

    for batch in batches:
        step_bytes, partial = (batch.nbytes - batch.steps["new_obs"].nbytes) // batch.num_steps, ~batch.whole
        ids = batch.id_column.filter(partial).to_pylist()
        for eps_id, length in zip(ids, batch.lengths[partial].tolist(), strict=True):
            sizes[eps_id] += length * step_bytes
            if sizes[eps_id] > MOST_EPISODE_BYTES:
                raise UsageError(
                    f"it decodes to over {MOST_EPISODE_BYTES >> 30} GiB, too much to transform whole",
                    f"If the function treats each step alone, add {option('stepwise', True)}. Otherwise "
                    "first shrink or drop its images, in a conversion of their own.",
                    place=f"episode {eps_id}",
                )
        yield from map(released, gatherer.add(batch))
    yield from gatherer.drain()


def _names(schema: RowSchema) -> list[str]:
    """The columns and their innermost members."""
    members = (path for top, space in schema.spec.spaces.items() for path, _ in leaf_spaces(space, top))
    return list(dict.fromkeys([*members, *schema.fields.names]))


def _has(batch: Episodes, name: str) -> bool:
    members = (path for top, space in batch.spec.spaces.items() for path, _ in leaf_spaces(space, top))
    return name in batch.columns or any(f"{path}.".startswith(f"{name}.") for path in members)
