"""Episodes' lengths and returns, and the choice of those that a page lists and plays."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array

# Not the seed of `--where hash`, or a selection by hash would decide the sample too.
SEED = 0x5A3
_MOST_LISTED = 1000
PLAYED_COLUMNS = ("rewards", "actions", "obs", "task")
# This many of the best are listed, and as many of the worst.
_EXTREMES = 100
_FIELDS = {
    "key": (np.uint64, np.minimum),
    "length": (np.int64, np.add),
    "return": (np.float64, np.add),
    "first_t": (np.int64, np.minimum),
    "next_t": (np.int64, np.maximum),
    "ending": (np.uint8, np.maximum),
    "first_part": (np.int64, np.minimum),
    "last_part": (np.int64, np.maximum),
}
_ENDS = {"return": ("best", "worst"), "length": ("longest", "shortest")}
_ENDINGS = {
    Ending.OPEN: "open",
    Ending.TERMINATED: "terminated",
    Ending.TRUNCATED: "truncated",
    Ending.BOTH: "terminated and truncated",
    Ending.UNKNOWN: "unknown",
}


@dataclass(frozen=True)
class ListedEpisode:
    """A row of the list of episodes.

    Attributes:
        steps: From its first step that was seen to its last. `length` counts those that were seen.
        reward_sum: NaN if a reward is missing.
        parts: The parts of the reading that may hold its steps.
        role: Why it was chosen for the player, such as `best`, if its rank decided that.
    """

    eps_id: str
    steps: range
    length: int
    reward_sum: float
    ending: Ending
    parts: range
    is_played: bool
    role: str

    @property
    def ending_text(self) -> str:
        if self.length > len(self.steps):
            return f"{_ENDINGS[self.ending]}, repeats steps"
        return _ENDINGS[self.ending] + ", lacks steps" * (self.length < self.steps.stop)


# Gives batches that hold these episodes, and perhaps others.
Rereader = Callable[[Sequence[ListedEpisode]], Iterable[Episodes]]


class EpisodeSample:
    """The `size` episodes whose ids hash lowest, and the best and worst of all.

    Any other is held only until it is whole, since its return is not known before.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: dict[str, Array] = {name: np.empty(0, dtype) for name, (dtype, _) in _FIELDS.items()}
        self._ids = pa.array([], pa.string())
        self._new: list[tuple[pa.Array, dict[str, Array]]] = []
        self._new_pieces = 0

    def __len__(self) -> int:
        self._merge()
        return min(self._size, len(self._ids))

    def add(self, batch: Episodes, part: int = 0) -> None:
        rewards = batch.steps["rewards"].to_numpy(zero_copy_only=False)
        with np.errstate(invalid="ignore", over="ignore"):
            returns = np.add.reduceat(rewards, batch.offsets[:-1])
        pieces = {
            "key": hash_ids(batch.id_column, SEED),
            "length": batch.lengths,
            "return": returns,
            "first_t": batch.first_t,
            "next_t": batch.first_t + batch.lengths,
            "ending": batch.endings,
            **dict.fromkeys(("first_part", "last_part"), np.full(len(batch), part)),
        }
        self._new.append((batch.id_column, pieces))
        self._new_pieces += len(batch)
        if self._new_pieces > len(self._ids):  # Merging at each batch would take quadratic time.
            self._merge()

    def _merge(self) -> None:
        if not self._new_pieces:
            return
        ids = pa.concat_arrays([self._ids, *(own for own, _ in self._new)])
        rows = {
            name: np.concatenate([held, *(pieces[name] for _, pieces in self._new)])
            for name, held in self._held.items()
        }
        order = np.argsort(rows["key"], kind="stable")
        ordered = rows["key"][order]
        firsts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
        with np.errstate(invalid="ignore", over="ignore"):
            self._held = {
                name: combine.reduceat(rows[name][order], firsts) for name, (_, combine) in _FIELDS.items()
            }
        kept, ranked = ~self._is_whole(), self._ranked()
        kept[: self._size] = kept[ranked[:_EXTREMES]] = kept[ranked[-_EXTREMES:]] = True
        self._held = {name: values[kept] for name, values in self._held.items()}
        self._ids, self._new, self._new_pieces = ids.take(order[firsts[kept]]), [], 0

    def _is_whole(self) -> Array:
        held = self._held
        has_all = (held["first_t"] == 0) & (held["length"] == held["next_t"])
        return np.asarray(has_all & (held["ending"] != Ending.OPEN))

    def _measure(self) -> str:
        """What ranks the episodes: their return or, if no whole one has any, their length."""
        return "length" if np.isnan(self._held["return"][self._is_whole()]).all() else "return"

    def _ranked(self) -> Array:
        """The whole episodes with a known measure, highest first. Their ids' hashes break ties."""
        values = self._held[self._measure()]
        rows = np.flatnonzero(self._is_whole() & ~np.isnan(values))
        return rows[np.argsort(-values[rows], kind="stable")]

    def whole(self) -> tuple[Array, Array]:
        """Lengths and returns of the sample's whole episodes. A missing reward gives NaN."""
        self._merge()
        rows = np.flatnonzero(self._is_whole()[: self._size])
        return self._held["length"][rows], self._held["return"][rows]

    def listed(self, each: int) -> list[ListedEpisode]:
        """The episodes to list, best first. Without returns, the longest count as the best.

        The `each` best are played, and as many at the sample's median and of the worst. If too few can be
        ranked, others make up the number.
        """
        self._merge()
        ranked, everyone = self._ranked(), np.arange(len(self._ids))
        roles = _roles(ranked, ranked[ranked < self._size], each, *_ENDS[self._measure()])
        played = _first_distinct(3 * each, np.array(list(roles), int), ranked[: 3 * each], everyone)
        rows = _first_distinct(_MOST_LISTED, played, ranked[:_EXTREMES], ranked[-_EXTREMES:], everyone)
        rows = _first_distinct(len(rows), ranked[np.isin(ranked, rows)], rows)
        held = {name: values[rows].tolist() for name, values in self._held.items()}
        return [
            ListedEpisode(
                self._ids[row].as_py(),
                range(held["first_t"][n], held["next_t"][n]),
                held["length"][n],
                held["return"][n],
                Ending(held["ending"][n]),
                range(held["first_part"][n], held["last_part"][n] + 1),
                row in played,
                roles.get(row, ""),
            )
            for n, row in enumerate(rows.tolist())
        ]


def _roles(ranked: Array, sampled: Array, each: int, top: str, bottom: str) -> dict[int, str]:
    """Why each row is played. Of two episodes in the middle, the worse is the median."""
    if len(ranked) < 2:
        return {}
    middle = len(sampled) // 2
    around = sampled[max(0, middle - each // 2) : middle + each // 2 + 1]
    groups = (
        (f"near the {bottom}", ranked[-each:]),
        (f"near the {top}", ranked[:each]),
        ("near the median", around),
        ("median", sampled[middle : middle + 1]),
        (bottom, ranked[-1:]),
        (top, ranked[:1]),
    )
    return {row: role for role, rows in groups for row in rows.tolist()}


def _first_distinct(count: int, *groups: Array) -> Array:
    rows = np.concatenate(groups)
    return rows[np.sort(np.unique(rows, return_index=True)[1])[:count]]
