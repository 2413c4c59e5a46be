"""Episodes that depend on each other, as one user's do, and so must be resampled together."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option
from rollbeam.estimators.contrasts import LOGGED
from rollbeam.estimators.periods import KeyedSums
from rollbeam.evaluation.inputs import SESSION, USER, is_calendar, matching, time_columns

FEWEST_CLUSTERS = 10  # Effective ones.
_KEPT_GROUPS, _ROUNDING = 1 << 16, 1e-6
_CARRY_OVER_ERRORS = 3.5
_NOBODY = "^(|-1|anon|anonymous|guest|unknown|none|null|nan|n/a)$"
_BY_DAY = ("date", "day")


def _id_columns(steps: pa.RecordBatch) -> dict[str, pa.Array]:
    """The columns, and by dotted name the members of struct columns, that hold one value a row."""
    found, waiting = {}, list(zip(steps.schema.names, steps.columns, strict=True))
    for name, column in waiting:
        if pa.types.is_struct(column.type):
            waiting += zip((f"{name}.{key}" for key in column.type.names), column.flatten(), strict=True)
        elif not pa.types.is_nested(column.type):
            found[name] = column
    return found


def hashed(column: pa.Array, seed: int = 0, blank: str = "^$") -> Array:
    """A uint64 for each value, the same for 12 as for "12". It is 0 where that is null or matches `blank`."""
    encoded = column.dictionary_encode()
    values = encoded.dictionary
    is_bytes = pa.types.is_binary(values.type) or pa.types.is_fixed_size_binary(values.type)
    values = values.cast(pa.binary() if is_bytes or pa.types.is_large_binary(values.type) else pa.string())
    known = ~pc.match_substring_regex(values, blank, ignore_case=True).fill_null(True).to_numpy(
        zero_copy_only=False
    )
    hashes = np.append(np.where(known, hash_ids(values, seed), np.uint64(0)), np.uint64(0))
    return np.asarray(hashes[encoded.indices.cast(pa.int64()).fill_null(len(values)).to_numpy()])


def cluster_columns(pieces: Episodes, choice: str | None, seed: int) -> dict[str, Array]:
    """Per row, the hash of its piece's cluster as `cluster/NAME`, and of its session as `session/NAME`.

    Raises:
        DataError: The column that the user chose is not there.
    """
    if choice == "none":
        return {}
    columns = _id_columns(pieces.steps)
    if choice is None:
        usual = [name for name, column in columns.items() if column.type != pa.bool_()]
        chosen = {
            f"{role}/{name}": columns[name]
            for role, patterns in (("cluster", USER), ("session", SESSION))
            for name in sorted(matching(patterns, usual))[:1]
        }
    elif choice in columns:
        chosen = {f"cluster/{choice}": columns[choice]}
    elif choice in _BY_DAY and is_calendar(times := time_columns(pieces).get("time", np.zeros(1))).any():
        chosen = {f"cluster/{choice}": pa.array(times // 86_400, from_pandas=True)}
    else:
        raise DataError(
            "no such column holds one value a step",
            "Check its name. A table's state goes by obs and its time by timestamp, and only a log with "
            "times can be resampled by date.",
            place=option("cluster", choice),
        )
    firsts = pieces.offsets[:-1]
    return {
        name: np.repeat(hashed(each.take(firsts), seed, _NOBODY), pieces.lengths)
        for name, each in chosen.items()
    }


@dataclass(frozen=True, eq=False)
class Clusters:
    """How the episodes fall into the groups that a column names.

    An episode has a size of 1, and for each policy a size by how far its weight is from 1. `sample` has the
    sums of those for the groups with the least hashes, and `totals` for all groups. `alone` has, for the
    episodes that are in no group, the sums of their sizes to the powers 1, 1.5 and 3. Between the policies'
    sizes and the count, `sample` has the sums that `carries_over` needs.
    """

    columns: frozenset[str]
    sample: KeyedSums
    totals: Array
    alone: Array

    @classmethod
    def of(
        cls, columns: frozenset[str], keys: Array, weights: Array, returns: Array | float = 0.0
    ) -> "Clusters":
        """`weights` is `[policies, episodes]`. A key of 0 means no group."""
        sizes, known = np.vstack([np.abs(weights - 1), np.ones(len(keys))]), keys != 0
        single = sizes[:, ~known] if known.any() else sizes
        raised = single * np.sqrt(single)
        alone = np.stack([single.sum(axis=1), raised.sum(axis=1), np.vecdot(raised, raised)])
        sample = KeyedSums(np.zeros((1, 0), np.int64), sizes[:, :0])
        if known.any():
            gaps, weighted = weights[:, known] - 1, (weights * returns)[:, known]
            own = np.vstack([sizes[:-1, known], gaps, weighted, gaps * weighted, sizes[-1, known]])
            sample = KeyedSums.of([keys[known].view(np.int64)], own)
        return cls(columns, _least(sample), sizes[:, known].sum(axis=1), alone)

    def merged(self, other: "Clusters") -> "Clusters":
        parts = [each for each in (self.sample, other.sample) if len(each)]
        sample = _least(KeyedSums.joined(parts)) if parts else self.sample
        return Clusters(
            self.columns | other.columns, sample, self.totals + other.totals, self.alone + other.alone
        )

    @property
    def name(self) -> str:
        return ", ".join(sorted(self.columns))

    @property
    def repeats(self) -> int:
        """The episodes that share a group with an earlier one."""
        sampled = self.sample.sums[LOGGED].sum()
        return round(float(self.totals[LOGGED] * (1 - len(self.sample) / sampled))) if sampled else 0

    @property
    def largest(self) -> int:
        """The most episodes that one sampled group has."""
        return int(self.sample.sums[LOGGED].max(initial=0))

    def carries_over(self, policy: int) -> bool:
        """Whether the actions that a policy favours change the returns or number of a group's other rows.

        If they do not, a weight less 1 averages 0 whatever the other rows hold.
        """
        if not self.repeats:
            return False
        counts, policies = self.sample.sums[LOGGED], len(self.totals) - 1
        gaps, weighted, products = self.sample.sums[policies + policy : LOGGED : policies]
        by_number = gaps * (counts - 1)
        by_return = gaps * weighted - products - by_number * weighted.sum() / counts.sum()
        terms = np.array([by_number, by_return])[:, counts > 1]
        errors = np.linalg.norm(terms, axis=1) + _ROUNDING * np.abs([counts, weighted]).sum(axis=1)
        return bool((np.abs(terms.sum(axis=1)) > _CARRY_OVER_ERRORS * errors).any())

    def effective(self, policy: int = LOGGED) -> float:
        """The number of equal groups that are as even as these: in episodes, or in where a policy differs."""
        sizes, (alone, *powers) = self.sample.sums[policy], self.alone[:, policy]
        if not self.repeats or self.totals[policy] + alone <= _ROUNDING * self.totals[LOGGED]:
            return math.inf
        scale = self.totals[LOGGED] / self.sample.sums[LOGGED].sum()
        # A group's variance goes as its size if its episodes are independent, and as its square if alike.
        total, squares = scale * np.array([(sizes**1.5).sum(), (sizes**3).sum()]) + powers
        return float(total**2 / squares) if squares else math.inf


def _least(sums: KeyedSums) -> KeyedSums:
    return KeyedSums(sums.keys[:, :_KEPT_GROUPS], sums.sums[:, :_KEPT_GROUPS])


def group_keys(scored: Episodes, role: str) -> tuple[frozenset[str], Array]:
    """For whole, scored episodes: the columns in that role, and the hash of each one's group, or 0."""
    names = [name for name in scored.columns if name.startswith(f"{role}/")]
    if not names:
        return frozenset(), np.zeros(len(scored), np.uint64)
    keys = pc.coalesce(*(scored.steps[name].take(scored.offsets[:-1]) for name in names))
    return frozenset(name.partition("/")[2] for name in names), keys.fill_null(0).to_numpy()
