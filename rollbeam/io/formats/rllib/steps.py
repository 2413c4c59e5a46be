"""From decoded columns to Episodes, in the same way for all of RLlib's formats."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, build_episodes, offsets_of
from rollbeam.episodes.coerce import form_of
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import Space, space_of
from rollbeam.errors import DataError
from rollbeam.io.formats.numbering import EpisodeRuns

FLAGS = ("terminateds", "truncateds", "dones")
# No episode gets this far, and sums of such step numbers still fit int64.
LAST_STEP = 1 << 48


@dataclass(frozen=True)
class Numbered:
    """Runs with the `t` of each one's first row."""

    runs: EpisodeRuns
    first_t: Array

    @functools.cached_property
    def _offsets(self) -> Array:
        return offsets_of(self.runs.lengths)

    def at(self, rows: Array) -> "Numbered":
        """The pieces that these rows form. Each row keeps its `t`, whichever are left out."""
        run = np.searchsorted(self._offsets, rows, "right") - 1
        starts = np.flatnonzero(np.append(True, (np.diff(run) != 0) | (np.diff(rows) != 1)))
        run, first, lengths = run[starts], rows[starts], np.diff(starts, append=len(rows))
        endings = self.runs.endings[run]
        endings[first + lengths < self._offsets[run + 1]] = Ending.OPEN
        pieces = EpisodeRuns(self.runs.ids.take(run), lengths, endings)
        return Numbered(pieces, self.first_t[run] + first - self._offsets[run])


@dataclass
class Columns:
    """Values by column, the rows in which a column's value is unknown, and the declared spaces."""

    values: dict[str, Nest | pa.Array] = field(default_factory=dict)
    missing: dict[str, Array] = field(default_factory=dict)
    spaces: dict[str, Space] = field(default_factory=dict)

    def put(self, name: str, values: Nest, known: Array | None = None) -> None:
        """With `known`, `values` has one row for each true in it."""
        if known is not None and not known.all():
            values = take(values, np.maximum(np.cumsum(known) - 1, 0))
            self.missing[name] = ~known
        self.values[name] = values


@contextlib.contextmanager
def in_column(name: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(error, place=f"column {name!r}") from error


def take(nest: Nest, rows: Array | slice | int) -> Nest:
    return map_nest(lambda leaf: leaf[rows], nest)


def concat_nests(nests: Sequence[Nest]) -> Nest:
    if len(nests) == 1:
        return nests[0]
    if len({form_of(space_of(nest)) for nest in nests}) > 1:
        raise DataError("the values differ in shape", "Every step needs one of the same shape.")
    return map_nest(lambda *parts: np.concatenate(parts), *nests)


def endings_of(flags: Mapping[str, Array], rows: int) -> Array:
    """Each row's `Ending`, from those of the boolean `FLAGS` that the source has."""
    terminated, truncated, done = (flags.get(name, np.zeros(rows, bool)) for name in FLAGS)
    endings: Array = terminated.astype(np.uint8) + 2 * truncated.astype(np.uint8)
    endings[done & (endings == Ending.OPEN)] = Ending.UNKNOWN
    return endings


def to_episodes(pieces: Numbered, columns: Columns) -> Episodes:
    values, missing, spaces = dict(columns.values), dict(columns.missing), columns.spaces
    if "action_logp" not in values and "action_prob" in values:
        values["action_logp"] = _logarithms(values["action_prob"])
        if "action_prob" in missing:
            missing["action_logp"] = missing["action_prob"]
    obs, actions, new_obs = values.pop("obs"), values.pop("actions"), values.pop("new_obs", None)
    if "actions" not in spaces:
        actions = map_nest(_discrete_as_int64, actions)
    if new_obs is not None and "obs" not in spaces and form_of(space_of(obs)) == form_of(space_of(new_obs)):
        obs = map_nest(lambda leaf, other: leaf.astype(np.result_type(leaf, other), copy=False), obs, new_obs)
    return build_episodes(
        ids=pieces.runs.ids,
        lengths=pieces.runs.lengths,
        endings=pieces.runs.endings,
        first_t=pieces.first_t,
        obs=obs,
        actions=actions,
        rewards=values.pop("rewards", None),
        new_obs=new_obs,
        extras=values,
        missing=missing,
        spaces=spaces,
        # RLlib logs a continuous action as sampled, before it is scaled or clipped for the environment.
        actions_as_logged=any(leaf.dtype.kind == "f" for leaf in leaves(actions)),
    )


def _discrete_as_int64(leaf: Array) -> Array:
    """RLlib stores a discrete action as int32 or int64 depending on who chose it; Gymnasium's is int64."""
    return leaf.astype(np.int64) if leaf.dtype.kind in "iu" and leaf.itemsize < 8 else leaf


def _logarithms(probabilities: Nest | pa.Array) -> pa.Array:
    column = probabilities if isinstance(probabilities, pa.Array) else pa.array(probabilities)
    values = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if (values < 0).any():
        raise DataError(f"action_prob is {values[values < 0][0]}, below zero", "Correct it.")
    with np.errstate(divide="ignore", invalid="ignore"):
        return pa.array(np.log(values), mask=column.is_null().to_numpy(zero_copy_only=False))
