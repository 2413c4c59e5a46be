"""Episodes that depend on each other, as one user's do, and so must be resampled together."""

import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.selection.facts import row_times
from rollbeam.errors import DataError
from rollbeam.estimators.intervals import NORMAL_QUANTILE, t_quantile
from rollbeam.evaluation.inputs import place_of
from rollbeam.evaluation.logged import IdSample
from rollbeam.evaluation.usual_names import SESSION, USER, matching

FEWEST_CLUSTERS = 20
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


def hashed(column: pa.Array, seed: int = 0) -> Array:
    """A uint64 for each value, the same for 12 as for "12". It is 0 where the value is null or empty."""
    encoded = column.dictionary_encode()
    values = encoded.dictionary
    is_bytes = pa.types.is_binary(values.type) or pa.types.is_fixed_size_binary(values.type)
    values = values.cast(pa.binary() if is_bytes or pa.types.is_large_binary(values.type) else pa.string())
    known = pc.binary_length(values).fill_null(0).to_numpy() > 0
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
    elif choice in _BY_DAY and (times := row_times(pieces)).null_count < len(times):
        chosen = {f"cluster/{choice}": times.cast(pa.int64()).cast(pa.timestamp("us")).cast(pa.date32())}
    else:
        raise DataError(
            f"{place_of(pieces, 0)}: --cluster {choice}: no such column holds one value a step. Check the "
            "name. A table's time goes by timestamp and its state by obs, and date means each time's day."
        )
    firsts = pieces.offsets[:-1]
    return {name: np.repeat(hashed(each.take(firsts), seed), pieces.lengths) for name, each in chosen.items()}


@dataclass(frozen=True, eq=False)
class Clusters:
    """How the episodes fall into the groups that a column names."""

    columns: frozenset[str] = frozenset()
    episodes: int = 0
    sample: IdSample = field(default_factory=IdSample)

    def merged(self, other: "Clusters") -> "Clusters":
        if not (self.columns and other.columns):
            return self if self.columns else other
        columns, episodes = self.columns | other.columns, self.episodes + other.episodes
        return Clusters(columns, episodes, self.sample.merged(other.sample))

    @property
    def name(self) -> str:
        return ", ".join(sorted(self.columns))

    @property
    def repeats(self) -> int:
        """The episodes that share a group with an earlier one."""
        return self.sample.repeats(self.episodes)

    def effective(self, episodes: int, power: float = 1.0) -> float:
        """The effective number of groups, by their sizes to a power. The rest of `episodes` are alone."""
        sizes, alone = self.sample.counts.astype(np.float64), episodes - self.episodes
        scale = self.episodes / sizes.sum()
        return float(
            (scale * (sizes**power).sum() + alone) ** 2 / (scale * (sizes ** (2 * power)).sum() + alone)
        )

    def widening(self, episodes: int) -> float:
        """A bootstrap over a few clusters is too narrow, as a normal interval is beside Student's."""
        if not self.repeats:
            return 1.0
        # A cluster's share of the variance lies between that of its size and that of its size squared.
        count = max(self.effective(episodes, 1.5), 3.0)
        return t_quantile(count - 1) * math.sqrt(count / (count - 1)) / NORMAL_QUANTILE


def clusters_of(scored: Episodes, role: str, own_keys: Array) -> tuple[Clusters, Array]:
    """For whole, scored episodes: their groups in that role, and each one's group's key or else its own."""
    names = [name for name in scored.columns if name.startswith(f"{role}/")]
    if not names:
        return Clusters(), own_keys
    keys = (
        pc.coalesce(*(scored.steps[name].take(scored.offsets[:-1]) for name in names)).fill_null(0).to_numpy()
    )
    known = keys != 0
    columns = frozenset(name.partition("/")[2] for name in names)
    return Clusters(columns, int(known.sum()), IdSample.of(keys[known])), np.where(known, keys, own_keys)
