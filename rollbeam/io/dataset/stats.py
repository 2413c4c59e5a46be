"""Mergeable statistics of rows: totals, and the pieces of the episodes that are not whole yet."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import decode, is_known, same_bytes
from rollbeam.episodes.nests import leaves
from rollbeam.episodes.spaces import Space, undeclared

_EXAMPLES = 3


@dataclass
class Totals:
    """Counts of episodes, steps and endings, and the sum of rewards.

    `episodes` counts only whole episodes for a file, and all episodes for a dataset.
    """

    episodes: int = 0
    steps: int = 0
    terminated: int = 0
    truncated: int = 0
    ended_unknown: int = 0
    rewarded_steps: int = 0
    reward_sum: float = 0.0
    missing_new_obs: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __sub__(self, other: "Totals") -> "Totals":
        return self + Totals(*(-value for value in vars(other).values()))

    @classmethod
    def of(cls, batch: Episodes) -> "Totals":
        rewards = batch.steps["rewards"]
        return cls(
            episodes=int(batch.whole.sum()),
            steps=batch.num_steps,
            terminated=int(batch.terminated.sum()),
            truncated=int(batch.truncated.sum()),
            ended_unknown=int((batch.endings == Ending.UNKNOWN).sum()),
            rewarded_steps=len(rewards) - rewards.null_count,
            reward_sum=pc.sum(rewards, min_count=0).as_py(),
            missing_new_obs=batch.steps["new_obs"].null_count,
        )

    def to_json(self) -> dict[str, Any]:
        finite = math.isfinite(self.reward_sum)
        return vars(self) | {"reward_sum": self.reward_sum if finite else str(self.reward_sum)}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Totals":
        fields: dict[str, Any] = document | {"reward_sum": float(document["reward_sum"])}
        return cls(**fields)


class PieceStats(NamedTuple):
    """One piece of an episode, with the steps `first_t:next_t`.

    `head` and `tail` are digests of its first `obs` and last `new_obs`.
    """

    first_t: int
    next_t: int
    ended: bool
    head: str | None = None
    tail: str | None = None


def joined(pieces: Iterable[PieceStats]) -> list[PieceStats]:
    """One episode's pieces in order, with each that continues the one before it merged into that."""
    runs: list[PieceStats] = []
    for piece in sorted(pieces, key=lambda piece: piece.first_t):
        if runs and runs[-1].next_t == piece.first_t and not runs[-1].ended:
            piece = piece._replace(first_t=runs[-1].first_t, head=runs.pop().head)
        runs.append(piece)
    return runs


def is_whole(runs: Sequence[PieceStats]) -> bool:
    """Whether an episode's `joined` pieces run from step 0 to its end."""
    return len(runs) == 1 and runs[0].first_t == 0 and runs[0].ended


class LastRow(NamedTuple):
    """Where an open episode stopped in a source whose rows are counted, and its sequence number there.

    `next_t` is given if that row was skipped, as the episode's pieces then stop short of it.
    """

    source: str
    number: int | None
    next_t: int | None


@dataclass
class EpisodeStats:
    """Mergeable statistics of rows. `totals.episodes` leaves out the episodes that are still in `pieces`.

    With `find_breaks`, it counts the steps whose `new_obs` differs from the following `obs`.
    """

    find_breaks: bool = False
    totals: Totals = field(default_factory=Totals)
    pieces: dict[str, list[PieceStats]] = field(default_factory=dict)
    breaks: int = 0
    break_examples: list[str] = field(default_factory=list)

    def add(self, batch: Episodes) -> Totals:
        """Account for `batch` and return its own totals."""
        totals = Totals.of(batch)
        self.totals += totals
        if self.find_breaks:
            self._find_breaks_inside(batch)
        partial = np.flatnonzero(~batch.whole)
        heads = tails = [None] * len(partial)
        if self.find_breaks and len(partial):
            space = batch.spec.observation
            heads = _digests(batch.steps["obs"].take(batch.offsets[partial]), space)
            tails = _digests(batch.steps["new_obs"].take(batch.offsets[partial + 1] - 1), space)
        first_t, ended = batch.first_t[partial], batch.endings[partial] != Ending.OPEN
        columns = first_t.tolist(), (first_t + batch.lengths[partial]).tolist(), ended.tolist(), heads, tails
        for eps_id, *values in zip(batch.id_column.take(partial).to_pylist(), *columns, strict=True):
            self._attach(eps_id, PieceStats(*values))
        return totals

    def merge(self, other: "EpisodeStats") -> None:
        self.find_breaks |= other.find_breaks
        self.totals += other.totals
        self.breaks += other.breaks
        self.break_examples = (self.break_examples + other.break_examples)[:_EXAMPLES]
        for eps_id, pieces in other.pieces.items():
            for piece in pieces:
                self._attach(eps_id, piece)

    def check_join(self, eps_id: str, t: int, tail: str | None, head: str | None) -> None:
        """Count a break if step `t`'s `obs` is known to differ from the `new_obs` before it."""
        if tail is not None and head is not None and tail != head:
            self._note_break(eps_id, t)
            self.breaks += 1

    def _note_break(self, eps_id: str, t: int) -> None:
        if len(self.break_examples) < _EXAMPLES:
            self.break_examples.append(f"episode {eps_id} before step {t}")

    def _attach(self, eps_id: str, piece: PieceStats) -> None:
        held = self.pieces.setdefault(eps_id, [])
        place = len(held)
        while place and held[place - 1].first_t > piece.first_t:
            place -= 1
        held.insert(place, piece)
        for left in (place, place - 1):
            if (
                0 <= left < len(held) - 1
                and held[left].next_t == held[left + 1].first_t
                and not held[left].ended
            ):
                before, after = held[left : left + 2]
                self.check_join(eps_id, after.first_t, before.tail, after.head)
                held[left : left + 2] = [after._replace(first_t=before.first_t, head=before.head)]
        if is_whole(held):
            del self.pieces[eps_id]
            self.totals.episodes += 1

    def _find_breaks_inside(self, batch: Episodes) -> None:
        before, after = batch.steps["new_obs"][:-1], batch.steps["obs"][1:]
        differs = is_known(before) & is_known(after) & ~same_bytes(before, after, batch.spec.observation)
        differs[batch.offsets[1:-1] - 1] = False
        rows = np.flatnonzero(differs) + 1
        self.breaks += len(rows)
        for row in rows[:_EXAMPLES].tolist():
            step = batch.slice_rows(row, row + 1)
            self._note_break(step.ids[0], int(step.first_t[0]))


def _digests(column: pa.Array, space: Space) -> list[Any]:
    arrays = [np.ma.getdata(leaf) for leaf in leaves(decode(column, undeclared(space)))]

    def digest(row: int) -> str:
        parts = [repr(leaf[row]).encode() if leaf.dtype == object else leaf[row].tobytes() for leaf in arrays]
        return hashlib.blake2b(b"".join(parts), digest_size=8).hexdigest()

    return [digest(row) if known else None for row, known in enumerate(is_known(column))]
