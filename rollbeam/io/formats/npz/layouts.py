"""Where the steps and the episodes' ends are, in each library's archive."""

import abc
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spec import RESERVED_COLUMNS
from rollbeam.errors import DataError
from rollbeam.io.formats import flat
from rollbeam.io.formats.npz.archive import NpzArray

ReadRows = Callable[[int, int], Array]


class NpzLayout(abc.ABC):
    """The names and arrangement of one library's arrays.

    `required` starts with the actions' name; `optional` with the rewards'.
    """

    required: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]]

    def __init__(self, members: dict[str, NpzArray]) -> None:
        self.members = members
        self.actions, self.obs = members[self.required[0]], members["obs"]
        self.rewards = members.get(self.optional[0])
        self.rows = self.actions.rows
        self.per_step = [member for member in (self.actions, self.obs, self.rewards) if member]
        for member in self.per_step:
            member.check_readable()
        if self.rewards:
            self._check_length(self.rewards, self.rows)
        others = [member for name, member in members.items() if name not in self.required + self.optional]
        self.extras = [member for member in others if self._is_column(member)]
        self.left_out = [member for member in others if member not in self.extras]
        self.per_step += self.extras

    def _is_column(self, member: NpzArray) -> bool:
        is_numbers = member.dtype.kind in "biuf" and member.row_bytes > 0
        return is_numbers and member.rows == self.rows and member.name not in (*RESERVED_COLUMNS, "infos")

    def _check_length(self, member: NpzArray, expected: int) -> None:
        if member.rows != expected:
            raise DataError(
                f"{member.name} has {member.rows} rows where {expected} are needed for {self.rows} actions",
                "Save arrays that belong together.",
            )

    def values(self, member: NpzArray, start: int, stop: int) -> Array:
        return member.read(start, stop)

    def doubts(self) -> list[str]:
        """What the archive's own totals say against its rows."""
        return []

    @abc.abstractmethod
    def find_ends(self, stretch: flat.FlatRange) -> tuple[Array, Array]: ...

    @abc.abstractmethod
    def observations(self, pieces: flat.FlatPieces, read: ReadRows) -> tuple[Array, Array, Array]:
        """`obs`, `new_obs`, and the rows whose `new_obs` is unknown."""


class StableBaselines(NpzLayout):
    required = ("actions", "obs", "episode_starts")
    optional = ("rewards", "episode_returns")

    def __init__(self, members: dict[str, NpzArray]) -> None:
        super().__init__(members)
        self._starts, self._returns = members["episode_starts"], members.get("episode_returns")
        self._starts.check_readable()
        for member in (self.obs, self._starts):
            self._check_length(member, self.rows)

    def values(self, member: NpzArray, start: int, stop: int) -> Array:
        is_discrete = member.shape == (1,) and member.dtype.kind in "iu"
        return member.read(start, stop)[:, 0] if is_discrete else member.read(start, stop)

    def find_ends(self, stretch: flat.FlatRange) -> tuple[Array, Array]:
        after = self._starts.read(stretch.start + 1, min(stretch.stop + 1, self.rows))
        ends = np.flatnonzero(flat.as_flags(after, "episode_starts", stretch.start + 1))
        # No flag follows the last episode. It ended if its return was written down.
        if stretch.stop == self.rows and self._returns and self._returns.rows > stretch.episode + len(ends):
            ends = np.append(ends, stretch.stop - stretch.start - 1)
        return ends, np.full(len(ends), Ending.UNKNOWN)

    def observations(self, pieces: flat.FlatPieces, read: ReadRows) -> tuple[Array, Array, Array]:
        seen = read(pieces.stretch.start, min(pieces.stretch.stop + 1, self.rows))
        following, unknown = flat.next_rows(pieces, self.rows)
        return seen[: len(following)], seen[following], unknown

    def doubts(self) -> list[str]:
        if not (self.rows and self.rewards and self._returns) or self._returns.dtype.hasobject:
            return []
        stated = flat.as_numbers(self._returns.whole(), "episode_returns")
        sums, sizes, ended = np.zeros(len(stated) + 1), np.zeros(len(stated) + 1), 0
        with np.errstate(all="ignore"):
            for pieces in flat.windows(flat.FlatRange(0, self.rows), flat.rows_in(8), self.find_ends):
                rewards = flat.as_numbers(
                    self.rewards.read(pieces.stretch.start, pieces.stretch.stop), "rewards"
                )
                starts, slots = (
                    np.cumsum(pieces.lengths) - pieces.lengths,
                    pieces.numbers.clip(max=len(stated)),
                )
                sums[slots] += np.add.reduceat(rewards.astype(np.float64), starts)
                sizes[slots] += np.add.reduceat(np.abs(rewards.astype(np.float64)), starts)
                ended += len(pieces.ends)
            wrong = np.flatnonzero(np.abs(sums[:-1] - stated) > 1e-3 * sizes[:-1])  # Summed in float32.
        if ended != len(stated):
            return [f"episode_starts ends {ended} episodes, but episode_returns has {len(stated)}."]
        return [
            f"the rewards of episode {episode} add up to {sums[episode]:g}, but episode_returns "
            f"has {stated[episode]:g}. Check episode_starts."
            for episode in wrong[:1]
        ]


class Imitation(NpzLayout):
    required = ("acts", "obs", "indices")
    optional = ("rews", "terminal")

    def __init__(self, members: dict[str, NpzArray]) -> None:
        super().__init__(members)
        splits = flat.as_numbers(members["indices"].whole(), "indices")
        if not ((splits > 0) & (splits < self.rows) & (splits == np.floor(splits))).all():
            raise DataError(f"indices must be whole numbers from 1 to {self.rows - 1}", "Save them again.")
        self._last_rows = np.append(splits.astype(np.int64), self.rows) - 1
        if (stuck := np.flatnonzero(np.diff(self._last_rows) < 1)).size:
            raise DataError(f"indices gives episode {stuck[0] + 1} no steps", "Save them in rising order.")
        episodes = len(self._last_rows)
        self._check_length(self.obs, self.rows + episodes)
        # `terminal` is set at time limits too. Without it, the trajectory is a fragment.
        self._endings = np.full(episodes, Ending.UNKNOWN)
        if terminal := members.get("terminal"):
            self._check_length(terminal, episodes)
            self._endings[~flat.as_flags(terminal.whole(), "terminal", 0)] = Ending.OPEN

    def find_ends(self, stretch: flat.FlatRange) -> tuple[Array, Array]:
        within = slice(*np.searchsorted(self._last_rows, (stretch.start, stretch.stop)))
        return self._last_rows[within] - stretch.start, self._endings[within]

    def observations(self, pieces: flat.FlatPieces, read: ReadRows) -> tuple[Array, Array, Array]:
        # Each earlier episode has one more observation than actions.
        first = pieces.stretch.start + pieces.stretch.episode
        shifts = np.repeat(np.arange(len(pieces.lengths)), pieces.lengths)
        rows = np.arange(len(shifts)) + shifts
        seen = read(first, first + int(rows[-1]) + 2)
        return seen[rows], seen[rows + 1], np.zeros(len(rows), bool)


def layout_of(members: dict[str, NpzArray]) -> type[NpzLayout] | None:
    return next((kind for kind in (StableBaselines, Imitation) if set(kind.required) <= set(members)), None)
