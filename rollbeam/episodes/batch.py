"""The element that every transform passes on."""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.columns import arrow_type, decode, encode, is_known, with_nulls
from rollbeam.episodes.media import NO_MEDIA, Media
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.schema import RESERVED_COLUMNS, OutcomeFilter, RowSchema, Spec, decode_spec
from rollbeam.episodes.spaces import Space, Tensor, Text, space_of
from rollbeam.errors import DataError

# Large enough to hide the cost of a Beam element, small enough that a few in flight do not matter.
BATCH_BYTES = 8 << 20
_FLOAT64 = Tensor("float64", ())


class Ending(enum.IntEnum):
    """How a piece ends. The first four equal `terminated + 2 * truncated`."""

    OPEN = 0
    TERMINATED = 1
    TRUNCATED = 2
    BOTH = 3
    UNKNOWN = 4  # The episode is over, but the source does not say why.


def spans(starts: Array, lengths: Array) -> Array:
    """The ranges `starts[i] : starts[i] + lengths[i]`, end to end."""
    before = np.cumsum(lengths) - lengths
    positions = np.arange(int(lengths.sum()))
    positions += np.repeat(starts - before, lengths)
    return positions


def offsets_of(lengths: Array | Sequence[int]) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]).astype(np.int64)


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Many episodes, or pieces of them, end to end. `len()` counts pieces and `num_steps` rows.

    Piece `i` is rows `offsets[i]:offsets[i + 1]`, never empty: consecutive steps of episode `ids[i]` from
    step `first_t[i]`. In each row, `actions` was chosen on seeing `obs` and led to `rewards` and `new_obs`.
    The last `new_obs` of an episode is its final observation; never bootstrap from it if `terminated`.

    Rows are held as Arrow columns and read as nested numpy arrays, masked where values are unknown.
    `media` has the JPEG, PNG or video that images came from, which writers keep for unchanged pixels.
    """

    spec: Spec
    id_column: pa.StringArray
    first_t: Array
    offsets: Array
    endings: Array
    steps: pa.RecordBatch
    media: Media = NO_MEDIA

    @staticmethod
    def from_arrays(
        *,
        obs: Nest,
        actions: Nest,
        rewards: Nest | None,
        terminated: Any,
        truncated: Any = False,
        new_obs: Nest | None = None,
        lengths: Sequence[int] | Array | None = None,
        ids: str | Sequence[str | int] | None = None,
        first_t: int | Sequence[int] | Array = 0,
        outputs: Mapping[str, Nest] | None = None,
        observation_space: Any = None,
        action_space: Any = None,
    ) -> "Episodes":
        """A checked copy of one episode, or of several end to end. Dicts and tuples of arrays are nests.

        Args:
            obs: T + 1 observations for each episode of T steps. With only T, the final one is in `new_obs`
                or else unknown. In any array, a masked row is an unknown value.
            actions: One per step, as are `rewards` (None if unknown), `new_obs` and each of `outputs`.
            terminated: One flag for all, one per episode or one per step; `truncated` likewise. With both
                false an episode is open. None means that it ended for an unknown reason.
            lengths: The steps of each episode. Without it, episodes end where a per-step flag is set.
            ids: One per episode, unique in the dataset. Random by default.
            first_t: For a piece of a long episode, the number of its first step: one for all, or one each.
                Give the pieces one id, and leave all but the last open.
            outputs: More columns, such as `action_logp`.
            observation_space: A Gymnasium space to declare; `action_space` likewise.

        Raises:
            RollbeamError: The shapes or lengths do not agree.
        """
        from rollbeam.episodes.arrays import from_arrays

        columns = {"obs": obs, "actions": actions, "rewards": rewards, "new_obs": new_obs}
        spaces = {"obs": observation_space, "actions": action_space}
        return from_arrays(columns, outputs or {}, (terminated, truncated), lengths, ids, first_t, spaces)

    def __len__(self) -> int:
        return len(self.endings)

    def __iter__(self) -> Iterator["Episodes"]:
        """Each piece as a batch of one."""
        return (self.slice(piece, piece + 1) for piece in range(len(self)))

    def __repr__(self) -> str:
        return f"Episodes({len(self)} pieces, {self.num_steps} steps, columns={self.steps.schema.names})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling an Arrow slice would take its whole parent along.
        return Episodes.from_bytes, (self.to_bytes(),)

    @property
    def ids(self) -> list[str]:
        return list(self.id_column.to_pylist())

    @property
    def num_steps(self) -> int:
        return int(self.offsets[-1])

    @property
    def lengths(self) -> Array:
        return np.asarray(self.offsets[1:] - self.offsets[:-1])

    @property
    def t(self) -> Array:
        return spans(self.first_t, self.lengths)

    @property
    def terminated(self) -> Array:
        """Per piece. False also when the episode is open or the reason for its end is unknown."""
        return np.asarray(self.endings & np.uint8(Ending.TERMINATED) != 0)

    @property
    def truncated(self) -> Array:
        """Per piece. False also when the episode is open or the reason for its end is unknown."""
        return np.asarray(self.endings & np.uint8(Ending.TRUNCATED) != 0)

    @property
    def whole(self) -> Array:
        """Per piece, whether it runs from step 0 to the episode's end."""
        return np.asarray((self.first_t == 0) & (self.endings != Ending.OPEN.value))

    @property
    def is_last(self) -> Array:
        """Per row, whether it is its episode's last step, whatever the reason. An open episode has none."""
        marks = np.zeros(self.num_steps, bool)
        marks[self.offsets[1:] - 1] = self.endings != Ending.OPEN
        return marks

    @property
    def obs(self) -> Nest:
        return self.column("obs")

    @property
    def new_obs(self) -> Nest:
        return self.column("new_obs")

    @property
    def actions(self) -> Nest:
        return self.column("actions")

    @property
    def rewards(self) -> Array:
        rewards: Array = self.column("rewards")
        return rewards

    @property
    def columns(self) -> list[str]:
        return list(self.steps.schema.names)

    def column(self, name: str) -> Nest:
        """One value per row: a model output, a tag, or `obs`, `actions`, `rewards` or `new_obs`."""
        return decode(self.steps.column(name), self.spec.space(name))

    def known(self, name: str) -> Array:
        """Per row, whether the column exists and holds a value."""
        return is_known(self.steps.column(name)) if name in self.columns else np.zeros(self.num_steps, bool)

    @property
    def schema(self) -> RowSchema:
        return RowSchema(self.steps.schema, self.spec)

    @functools.cached_property
    def nbytes(self) -> int:
        return int(self.steps.nbytes + self.id_column.nbytes + 17 * len(self))

    def conformed(self, schema: RowSchema) -> "Episodes":
        if self.spec == schema.spec and self.steps.schema == schema.fields:
            return self
        return dataclasses.replace(self, spec=schema.spec, steps=schema.conform(self.steps))

    def with_column(self, name: str, column: pa.Array, space: Space | None = None) -> "Episodes":
        """Add or replace a step column. `space` is needed unless the column is a plain scalar."""
        spec = (
            self.spec
            if space is None
            else dataclasses.replace(self.spec, spaces={**self.spec.spaces, name: space})
        )
        if name in self.columns:
            return dataclasses.replace(
                self, spec=spec, steps=self.steps.set_column(self.columns.index(name), name, column)
            )
        return dataclasses.replace(self, spec=spec, steps=self.steps.append_column(name, column))

    def with_media(self, media: Media) -> "Episodes":
        """The same rows, with those of these encoded frames that they can use."""
        return dataclasses.replace(self, media=media.within(self.steps)) if media or self.media else self

    def replace(
        self, *, observation_space: Any = None, action_space: Any = None, **columns: Any
    ) -> "Episodes":
        """A copy with some columns changed, added or dropped. The spaces follow the new values.

        Each keyword names a column, or a member such as `**{"obs.camera": None}`. Give it one of these:

        - A function, which gets the known rows and returns as many. One for `obs` changes `new_obs` too.
        - Values with one row per step. With such an `obs`, also give `new_obs`, which may be None.
        - None, to drop it.

        `observation_space` and `action_space` declare Gymnasium spaces for the result.

        Raises:
            RollbeamError: The values do not fit the steps, or the column cannot be changed in that way.
        """
        from rollbeam.episodes.editing import replaced

        for name, values in columns.items():
            is_array = isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim)
            if is_array and len(values) == len(self) != self.num_steps:
                raise DataError(
                    f"expected a value for each of the {self.num_steps} steps, found one for each episode",
                    "Give np.repeat(values, batch.lengths).",
                    place=name,
                )
        edited = replaced(self, columns, {"obs": observation_space, "actions": action_space})
        if not self.media:
            return edited
        return dataclasses.replace(edited, media=self.media.after_edit(self.steps, edited.steps))

    def slice(self, start: int, stop: int) -> "Episodes":
        """Pieces `start:stop`, sharing memory."""
        if (start, stop) == (0, len(self)):
            return self
        offsets = self.offsets[start : stop + 1]
        return Episodes(
            self.spec,
            self.id_column[start:stop],
            self.first_t[start:stop],
            offsets - offsets[0],
            self.endings[start:stop],
            self.steps.slice(offsets[0], offsets[-1] - offsets[0]),
            self.media,
        )

    def slice_rows(self, start: int, stop: int) -> "Episodes":
        """Rows `start:stop`, sharing memory. A piece that loses its last row becomes open."""
        if (start, stop) == (0, self.num_steps):
            return self
        first = int(np.searchsorted(self.offsets, start, "right")) - 1
        last = int(np.searchsorted(self.offsets, stop, "left"))
        first_t, endings = self.first_t[first:last].copy(), self.endings[first:last].copy()
        first_t[0] += start - self.offsets[first]
        if stop < self.offsets[last]:
            endings[-1] = Ending.OPEN
        offsets = np.clip(self.offsets[first : last + 1], start, stop) - start
        steps = self.steps.slice(start, stop - start)
        return Episodes(self.spec, self.id_column[first:last], first_t, offsets, endings, steps, self.media)

    def take(self, pieces: Array) -> "Episodes":
        """A copy of the pieces at these positions, in this order."""
        lengths = self.lengths[pieces]
        return Episodes(
            self.spec,
            self.id_column.take(pieces),
            self.first_t[pieces],
            offsets_of(lengths),
            self.endings[pieces],
            self.steps.take(spans(self.offsets[pieces], lengths)),
        ).with_media(self.media)

    def filter(self, keep: Array) -> "Episodes":
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def filter_rows(self, keep: Array) -> "Episodes":
        """The rows that `keep` marks. A piece is cut where it loses rows, and is open without its last."""
        if keep.all():
            return self
        rows = np.flatnonzero(keep)
        pieces = np.searchsorted(self.offsets, rows, "right") - 1
        firsts = np.flatnonzero((np.diff(rows, prepend=-2) > 1) | (np.diff(pieces, prepend=-1) > 0))
        offsets, own = np.append(firsts, len(rows)), pieces[firsts]
        has_last = rows[offsets[1:] - 1] + 1 == self.offsets[own + 1]
        first_t = self.first_t[own] + rows[firsts] - self.offsets[own]
        endings = np.where(has_last, self.endings[own], Ending.OPEN).astype(np.uint8)
        kept = Episodes(self.spec, self.id_column.take(own), first_t, offsets, endings, self.steps.take(rows))
        return kept.with_media(self.media)

    def split(self, max_bytes: int = BATCH_BYTES) -> Iterator["Episodes"]:
        """Batches of about `max_bytes`. Only a piece larger than that is cut."""
        if self.nbytes <= max_bytes:
            yield self
            return
        rows, start = max(1, max_bytes * self.num_steps // self.nbytes), 0
        while start < self.num_steps:
            boundary = int(self.offsets[np.searchsorted(self.offsets, start + rows, "right") - 1])
            stop = boundary if boundary > start else start + rows
            yield self.slice_rows(start, stop)
            start = stop

    def cut(self, rows: Array) -> "Episodes":
        """The same rows, with a piece beginning at each of these. The inverse of `joined`."""
        if not len(rows):
            return self
        offsets = np.union1d(self.offsets, rows)
        own = np.searchsorted(self.offsets, offsets[:-1], "right") - 1
        first_t = self.first_t[own] + offsets[:-1] - self.offsets[own]
        endings = np.where(offsets[1:] == self.offsets[own + 1], self.endings[own], np.uint8(Ending.OPEN))
        return Episodes(
            self.spec, self.id_column.take(own), first_t, offsets, endings, self.steps, self.media
        )

    def joined(self) -> "Episodes":
        """The same rows, with each piece that continues the one before it merged into it."""
        if len(self) < 2:
            return self
        continues = (
            (self.endings[:-1] == Ending.OPEN)
            & (self.first_t[1:] == (self.first_t + self.lengths)[:-1])
            & pc.equal(self.id_column[1:], self.id_column[:-1]).to_numpy(zero_copy_only=False)
        )
        if not continues.any():
            return self
        firsts = np.flatnonzero(np.concatenate([[True], ~continues]))
        bounds = np.append(firsts, len(self))
        ids, endings = self.id_column.take(firsts), self.endings[bounds[1:] - 1]
        return Episodes(
            self.spec, ids, self.first_t[firsts], self.offsets[bounds], endings, self.steps, self.media
        )

    def to_bytes(self, compression: str | None = None) -> bytes:
        pieces = pa.record_batch(
            {"id": self.id_column, "first_t": self.first_t, "length": self.lengths, "ending": self.endings}
        )
        parts = [self.spec.encoded, to_stream(pieces), to_stream(self.steps, compression)]
        marks = self.spec.outcome_filter, self.spec.ends_assumed
        if media := self.media.within(self.steps):
            return bytes(msgpack.packb([*parts, *marks, media.to_bytes()]))
        return bytes(msgpack.packb([*parts, *marks] if any(marks) else parts))

    @staticmethod
    def from_bytes(data: bytes) -> "Episodes":
        encoded, *parts = msgpack.unpackb(data)
        spec, (pieces, steps) = decode_spec(encoded), map(from_stream, parts[:2])
        if parts[2:]:
            spec = dataclasses.replace(
                spec, outcome_filter=parts[2] and OutcomeFilter(*parts[2]), ends_assumed=parts[3]
            )
        first_t, lengths, endings = (pieces[name].to_numpy() for name in ("first_t", "length", "ending"))
        media = Media.from_bytes(parts[4]) if parts[4:] else NO_MEDIA
        return Episodes(spec, pieces["id"], first_t, offsets_of(lengths), endings, steps, media)


def to_stream(batch: pa.RecordBatch, compression: str | None = None) -> memoryview:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue())


def from_stream(data: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()


def concat(batches: Sequence[Episodes]) -> Episodes:
    """One batch with all the pieces. A column that some batches lack is null there."""
    if len(batches) == 1:
        return batches[0]
    schema = functools.reduce(RowSchema.widened, (batch.schema for batch in batches))
    return Episodes(
        schema.spec,
        pa.concat_arrays([batch.id_column for batch in batches]),
        np.concatenate([batch.first_t for batch in batches]),
        offsets_of(np.concatenate([batch.lengths for batch in batches])),
        np.concatenate([batch.endings for batch in batches]),
        pa.concat_batches([schema.conform(batch.steps) for batch in batches]),
        Media.merged(batch.media for batch in batches),
    )


def build_episodes(
    *,
    ids: Sequence[str] | pa.Array,
    lengths: Array | Sequence[int],
    endings: Array | Sequence[int],
    obs: Nest,
    actions: Nest,
    rewards: Array | None,
    new_obs: Nest | None,
    first_t: Array | Sequence[int] | None = None,
    missing: Mapping[str, Array] | None = None,
    extras: Mapping[str, Nest | pa.Array] | None = None,
    spaces: Mapping[str, Space] | None = None,
    actions_as_logged: bool = False,
) -> Episodes:
    """A checked batch from one value per piece (`ids` to `endings`, `first_t`) and one per row (the rest).

    The batch may share memory with the arrays, so the caller must not write to them afterwards.

    Args:
        missing: Per column, the rows whose value is unknown. What the array holds there is dropped.
        extras: Further columns. An Arrow array is kept as it is, nulls included.
        spaces: The declared spaces, by column. The others are described by dtype and shape.
    """
    offsets = offsets_of(lengths)
    rows, pieces = int(offsets[-1]), len(offsets) - 1
    starts = np.zeros(pieces, np.int64) if first_t is None else np.asarray(first_t, np.int64)
    if not len(ids) == len(endings) == len(starts) == pieces or (np.diff(offsets) < 1).any():
        raise DataError("each piece needs an id, an ending and at least one step.")
    if clashes := sorted(set(extras or ()) & set(RESERVED_COLUMNS)):
        raise DataError(
            f"{clashes[0]!r} is the name of a standard column", "Give the extra one another name."
        )
    declared = {"rewards": _FLOAT64, "action_logp": _FLOAT64, **(spaces or {})}
    declared["new_obs"] = declared["obs"] = declared.get("obs") or space_of(obs)
    given = {"obs": obs, "actions": actions, "rewards": rewards, "new_obs": new_obs, **(extras or {})}
    columns, kept = {}, {}
    for name, values in given.items():
        if isinstance(values, pa.Array):
            space = declared.get(name)
            columns[name] = values.cast(pa.float64()) if space == _FLOAT64 else values
        else:
            space = declared.get(name) or space_of(values)
            absent = values is None
            columns[name] = pa.nulls(rows, arrow_type(space)) if absent else encode(values, space, rows, name)
        if len(columns[name]) != rows:
            raise DataError(f"expected {rows} values, found {len(columns[name])}.", place=name)
        if missing and name in missing:
            columns[name] = with_nulls(columns[name], missing[name])
        if space is not None and (name in ("obs", "actions") or (name != "new_obs" and not is_plain(space))):
            kept[name] = space
    id_column = ids.cast(pa.string()) if isinstance(ids, pa.Array) else pa.array(ids, pa.string())
    spec = Spec(kept, actions_as_logged)
    return Episodes(spec, id_column, starts, offsets, np.asarray(endings, np.uint8), pa.record_batch(columns))


def is_plain(space: Space) -> bool:
    """Whether the Arrow type alone says all that the space does."""
    return space == Text() or (
        type(space) is Tensor and not space.shape and np.dtype(space.dtype).itemsize <= 8
    )
