"""Making episodes of decoded columns for all of RLlib's formats, and finding the records that do not decode.

Each level of all the steps is handled at once, so no Python code runs per step.
"""

import collections
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, build_episodes, offsets_of
from rollbeam.episodes.coerce import form_of
from rollbeam.episodes.columns import is_known, with_nulls
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import DictOf, Space, TupleOf, space_of
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.rllib.pickles import RESTORE, checked_shape
from rollbeam.io.msgpack_arrays import check_plain, decode_array, is_encoded_array
from rollbeam.io.sources.contract import Notes, is_number
from rollbeam.io.steps.numbering import EpisodeRuns

FLAGS = ("terminateds", "truncateds", "dones")
# No episode gets this far, and sums of such step numbers still fit int64.
LAST_STEP = 1 << 48
_NUMBERS = {bool, int, float}
_SEQUENCES = {list, tuple}
_ARRAY_KEYS = (b"type", b"shape", b"data")
_T = TypeVar("_T")
Reject = Callable[[int, DataError], None]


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


def to_episodes(pieces: Numbered, columns: Columns, notes: Notes) -> Episodes:
    values, missing, spaces = dict(columns.values), dict(columns.missing), columns.spaces
    if "action_logp" not in values and "action_prob" in values:
        values["action_logp"] = _logarithms(values["action_prob"])
        if "action_prob" in missing:
            missing["action_logp"] = missing["action_prob"]
    elif "action_prob" in values:
        logp, chance = (_floats(values[name], missing.get(name)) for name in ("action_logp", "action_prob"))
        if logp is not None and chance is not None:
            values["action_logp"] = _reconciled(logp, chance, notes)
            missing.pop("action_logp", None)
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


def _floats(values: Nest | pa.Array, missing: Array | None) -> pa.Array | None:
    """A column of one number a step as float64, or None if it is another kind."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu" and values.size == len(values):
        values = pa.array(values.ravel())
    if not (isinstance(values, pa.Array) and is_number(values.type)):
        return None
    return with_nulls(values.cast(pa.float64()), np.zeros(len(values), bool) if missing is None else missing)


def _reconciled(logp: pa.Array, chance: pa.Array, notes: Notes) -> pa.Array:
    """`logp`, but from `chance` where it is absent or only a placeholder of 0."""
    logged, stated = (each.to_numpy(zero_copy_only=False) for each in (logp, chance))
    with np.errstate(divide="ignore", invalid="ignore"):
        derived = np.log(stated)
        # A float32 probability overflows at about e^88, and people round small ones.
        agree = np.isclose(
            np.exp(np.minimum(logged, 88)), np.minimum(stated, np.exp(88)), rtol=1e-3, atol=1e-6
        )
    differs = ~agree & ~np.isnan(logged) & ~np.isnan(stated)
    replaced = ((logged == 0) | ~is_known(logp)) & (stated > 0)
    if (differs & replaced).any():
        notes.warn(
            "Some steps have an action_logp of 0 beside an action_prob that is not 1. The 0 is taken for a "
            "placeholder, and action_logp is the logarithm of action_prob there."
        )
    if (differs & ~replaced).any():
        notes.warn(
            "The source contradicts itself: on some steps action_logp is not the logarithm of action_prob. "
            "Both columns are kept as logged, and evaluation uses action_logp."
        )
    return pa.array(np.where(replaced, derived, logged), mask=~(is_known(logp) | replaced))


class Irregular(DataError):
    """Values that arrays of one shape cannot hold."""

    def __init__(self) -> None:
        super().__init__(
            "the values are missing or differ in kind or shape. Every step needs one of the same form."
        )


def stack(values: Sequence[Any], space: Space | None = None, depth: int = 0) -> Nest:
    """One or more values along a new first axis. `space` tells a tuple from a list of numbers."""
    limits.check_nesting(depth)
    kinds = set(map(type, values))
    if kinds <= _NUMBERS:
        return _numbers(values, kinds)
    if kinds == {str}:
        return np.array(values, object)
    if kinds == {dict} and all(map(operator.contains, values, itertools.repeat(b"nd"))):
        return _arrays(values)
    if kinds == {dict}:
        return _dicts(values, space, depth)
    if kinds <= _SEQUENCES:
        return _sequences(values, space, depth)
    if dict in kinds and len(kinds) > 1:  # An environment may mix numpy's values with Python's.
        return _in_turn(values, list(map(is_encoded_array, values)), space, depth)
    raise Irregular


def _in_turn(values: Sequence[Any], keys: Sequence[Any], space: Space | None, depth: int) -> Nest:
    """Stack the values of each key apart, then put them back in order with the widest dtype."""
    rows: dict[Any, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    if len(rows) == 1:
        raise Irregular
    parts = [stack([values[row] for row in chosen], space, depth + 1) for chosen in rows.values()]
    if not all(isinstance(part, np.ndarray) for part in parts):
        raise Irregular
    return concat_nests(parts)[np.argsort(np.concatenate(list(rows.values())))]


def _numbers(values: Sequence[Any], kinds: set[type]) -> Array:
    for dtype in ("float64",) if float in kinds else ("int64", "uint64") if int in kinds else ("bool",):
        try:
            return np.array(values, dtype)
        except OverflowError:
            continue
    raise Irregular


def _dicts(values: Sequence[Any], space: Space | None, depth: int) -> Nest:
    keys = values[0].keys()
    if not all(map(operator.eq, map(dict.keys, values), itertools.repeat(keys))):
        raise Irregular
    members = dict(space.members) if isinstance(space, DictOf) else {}
    return {
        str(key): stack(list(map(operator.itemgetter(key), values)), members.get(str(key)), depth + 1)
        for key in keys
    }


def _sequences(values: Sequence[Any], space: Space | None, depth: int) -> Nest:
    length = len(values[0])
    if set(map(len, values)) != {length}:
        raise Irregular
    declared = isinstance(space, TupleOf) and len(space.members) == length
    if declared or not _is_tensor(values[0]):
        members = space.members if isinstance(space, TupleOf) and declared else [None] * length
        columns = zip(zip(*values, strict=True), members, strict=True)
        return tuple(stack(column, member, depth + 1) for column, member in columns)
    if not length:
        return np.zeros((len(values), 0))
    flat = stack(list(itertools.chain.from_iterable(values)), None, depth + 1)
    if not isinstance(flat, np.ndarray) or flat.dtype == object or flat.ndim > limits.MAX_AXES:
        raise Irregular
    return flat.reshape(len(values), length, *flat.shape[1:])


def _is_tensor(value: Sequence[Any]) -> bool:
    """Whether `value` is numbers in lists of equal length, to any depth."""
    while not (kinds := set(map(type, value))) <= _NUMBERS:
        if not kinds <= _SEQUENCES or len(set(map(len, value))) > 1:
            return False
        value = list(itertools.chain.from_iterable(value))
    return True


def _arrays(maps: Sequence[Any]) -> Array:
    """Encoded arrays of one dtype and shape are joined, and decoded as one."""
    fields: list[list[Any]] = [list(map(dict.get, maps, itertools.repeat(key))) for key in _ARRAY_KEYS]
    types, shapes, contents = fields
    if set(map(type, types)) != {str} or any(map(dict.get, maps, itertools.repeat(b"kind"))):
        for each in maps:
            check_plain(each)
    if len(set(types)) > 1:
        values: Array = _in_turn(maps, types, None, 0)
        return values
    dtype, distinct = check_plain(maps[0]), {shape or () for shape in set(shapes)}
    if len(distinct) > 1:
        raise Irregular
    shape = checked_shape(distinct.pop(), dtype.itemsize)
    if set(map(type, contents)) != {bytes} or set(map(len, contents)) != {dtype.itemsize * math.prod(shape)}:
        raise DataError(f"an array of {dtype} with shape {shape} has the wrong size", RESTORE)
    joined = {
        b"nd": True,
        b"type": types[0],
        b"shape": [len(maps) * math.prod(shape)],
        b"data": b"".join(contents),
    }
    values = decode_array(joined).reshape(len(maps), *shape)
    if dtype.kind == "b":  # numpy misbehaves on a boolean byte other than 0 or 1.
        return np.asarray(values.view(np.uint8) != 0)
    return np.asarray(values, object if dtype.kind == "U" else dtype.newbyteorder("="))


def decoded(value: Any, depth: int = 0) -> Any:
    """One msgpack value with numpy's values restored."""
    limits.check_nesting(depth)
    if is_encoded_array(value):
        stacked = _arrays([value])
        return stacked[0, ...] if value[b"nd"] else stacked[0]
    if type(value) is dict:
        return {key: decoded(member, depth + 1) for key, member in value.items()}
    if type(value) is tuple:
        return [decoded(member, depth + 1) for member in value]
    return value


@contextlib.contextmanager
def malformed() -> Iterator[None]:
    """Turn what numpy and Arrow raise on values of the wrong kind into a DataError."""
    try:
        yield
    except DataError:
        raise
    except (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"a value is not of the kind that RLlib writes ({describe(error)[:200]})", "Correct it."
        ) from error


def sound_spans(
    start: int, stop: int, decode: Callable[[int, int], _T], reject: Reject
) -> Iterator[tuple[int, int, _T]]:
    """The spans of records that decode, with their values. `reject` gets each other record and its error."""
    try:
        with malformed():
            value = decode(start, stop)
    except DataError as error:
        problem = error
    else:
        yield start, stop, value
        return
    if stop - start == 1:
        reject(start, problem)
        return
    middle = (start + stop) // 2
    yield from sound_spans(start, middle, decode, reject)
    yield from sound_spans(middle, stop, decode, reject)


def salvaged(count: int, decode: Callable[[Array], Episodes], reject: Reject) -> list[Episodes]:
    """The records that decode and have the shapes that most of them have. `decode` takes their positions."""
    spans = list(sound_spans(0, count, lambda start, stop: decode(np.arange(start, stop)), reject))
    if len(spans) < 2:
        return [batch for *_, batch in spans]
    forms: dict[str, collections.Counter[Space]] = collections.defaultdict(collections.Counter)
    for start, stop, batch in spans:
        for name, space in batch.spec.spaces.items():
            forms[name][form_of(space)] += stop - start
    usual = {name: max(counts, key=counts.__getitem__) for name, counts in forms.items()}
    kept, batches = np.zeros(count, bool), []
    for start, stop, batch in spans:
        odd = [name for name, space in batch.spec.spaces.items() if form_of(space) != usual[name]]
        kept[start:stop] = not odd
        batches += [] if odd else [batch]
        for record in range(start, stop) if odd else ():
            found = (
                f"column {odd[0]!r} is {form_of(batch.spec.spaces[odd[0]])} here, but {usual[odd[0]]} nearby"
            )
            remedy = "Every step needs the same form: pad the values, or convert these separately."
            reject(record, DataError(found, remedy))
    # Together where possible, so that they share the widest dtype.
    with contextlib.suppress(DataError), malformed():
        return [decode(np.flatnonzero(kept))] if batches else []
    return batches
