"""From a record's L steps to its L - 1 rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes, build_episodes
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.formats.flat import as_numbers
from rollbeam.io.formats.rlds.example import Example
from rollbeam.io.formats.rlds.features import Leaf
from rollbeam.io.formats.rlds.layout import EARLY_TERMINAL_COLUMN, RldsLayout, nested
from rollbeam.io.formats.rlds.values import Values, values_of
from rollbeam.io.limits import MAX_CELL_BYTES, check_size

# By RLDS's number for an alignment, how many steps after its observation the action and the reward are.
_UNKNOWN_ALIGNMENT, _SAR, _ARS, _RSA = 1, 2, 3, 4
_DELAYS = {_UNKNOWN_ALIGNMENT: (0, 0), _SAR: (0, 0), _ARS: (1, 1), _RSA: (0, 1)}
_WITH_THE_ACTION = ("action", "action_logp", "action_dist_inputs", "raw_actions")


@dataclass(frozen=True)
class Piece:
    """Rows of one record. The observation's arrays have one step more than the others."""

    record: int
    first_t: int
    rows: int
    ending: Ending
    arrays: dict[Leaf, Array]
    early_terminals: Array | None
    nbytes: int

    @property
    def form(self) -> object:
        """Equal for pieces that can share a batch."""
        shapes = [(leaf.key, array.shape[1:]) for leaf, array in self.arrays.items()]
        return shapes, self.early_terminals is None


class RldsEpisode:
    """One episode. Its images and zipped tensors stay encoded until their rows are asked for."""

    def __init__(self, example: Example, layout: RldsLayout) -> None:
        self._layout = layout
        needed = (*layout.observation, *layout.action)
        self._values: dict[Leaf, Values] = {
            leaf: values_of(example, leaf)
            for leaf in layout.leaves
            if not leaf.optional or leaf.key in example or leaf in needed
        }
        self.steps = self._count_steps()
        self.row_bytes = 1 + sum(values.step_bytes for values in self._values.values())
        check_size(self.row_bytes, MAX_CELL_BYTES, "one step")

    def _count_steps(self) -> int:
        counts = {leaf: values.count for leaf, values in self._values.items() if values.count is not None}
        first, steps = next(((leaf.key, n) for leaf, n in counts.items() if leaf.per_step), ("", 0))
        for leaf, count in counts.items():
            if count != (steps if leaf.per_step else 1):
                found = f"{count} steps, but {first} has {steps}" if leaf.per_step else f"{count} values"
                raise DataError(f"{leaf.key} has {found}", "Check that features.json belongs to this shard.")
        return steps

    def _flag(self, name: str) -> Array | None:
        leaf = self._layout.flags.get(name)
        if leaf is None or leaf not in self._values:
            return None
        return self._values[leaf].take(0, self.steps if leaf.per_step else 1).reshape(-1)

    @property
    def is_invalid(self) -> bool:
        flag = self._flag("invalid")
        return flag is not None and bool(flag[0])

    def _delays(self, warn: Callable[[str], None]) -> dict[Leaf, int]:
        flag = self._flag("alignment")
        kinds = [_SAR] if flag is None else np.unique(flag).tolist()
        if len(kinds) > 1 or kinds[0] not in _DELAYS:
            raise DataError(
                f"the steps' alignment is {kinds[:5]}",
                "Give all of them one of 2 (SAR), 3 (ARS) and 4 (RSA).",
            )
        if kinds[0] == _UNKNOWN_ALIGNMENT:
            warn("steps of unknown alignment were read as an observation, its action and that one's reward.")
        action, reward = _DELAYS[kinds[0]]
        by_field = dict.fromkeys(_WITH_THE_ACTION, action) | {"reward": reward, "discount": reward}
        return {leaf: by_field.get(leaf.path[0], 0) for leaf in self._values}

    def _ending(self, warn: Callable[[str], None]) -> tuple[Ending, Array | None]:
        first, last, terminal = map(self._flag, ("is_first", "is_last", "is_terminal"))
        if (first is not None and first[1:].any()) or (last is not None and last[:-1].any()):
            warn("is_first or is_last is set inside some records. Each record was kept as one episode.")
        if terminal is None:
            return Ending.UNKNOWN, None
        ending = Ending.TERMINATED if terminal[-1] else Ending.TRUNCATED
        if not terminal[:-1].any():
            return ending, None
        warn(
            "is_terminal is set before the last step of some records. Each was kept as one episode, "
            f"with its flags in the column {EARLY_TERMINAL_COLUMN}."
        )
        return ending, terminal[1:] != 0

    def _check_unused(self, delays: dict[Leaf, int], warn: Callable[[str], None]) -> None:
        """Padding is zero or NaN. Anything else in the step that makes no row may have been meant."""
        reward = (self._layout.reward,) if self._layout.reward else ()
        for field, leaves in (("action", self._layout.action), ("reward", reward)):
            for leaf in (leaf for leaf in leaves if leaf in self._values):
                step = 0 if delays[leaf] else self.steps - 1
                value = self._values[leaf].take(step, step + 1)
                if value.dtype != object and value.any() and value[value == value].any():
                    warn(
                        f"the {'first' if delays[leaf] else 'last'} step of some episodes has a non-zero "
                        f"{field}, which may be real. RLDS defines it as padding, so it is in no row."
                    )

    def pieces(self, record: int, warn: Callable[[str], None]) -> Iterator[Piece]:
        rows = self.steps - 1
        if rows < 1:
            warn("episodes of fewer than two steps hold no transition, and were left out.")
            return
        delays, (ending, early) = self._delays(warn), self._ending(warn)
        self._check_unused(delays, warn)
        flags, observation = set(self._layout.flags.values()), set(self._layout.observation)
        size = max(1, BATCH_BYTES // 2 // self.row_bytes)
        arrays: dict[Leaf, Array] = {}
        for start in range(0, rows, size):
            stop, before, arrays = min(rows, start + size), arrays, {}
            for leaf, values in self._values.items():
                if leaf in flags:
                    continue
                if not leaf.per_step:
                    value = before[leaf][:1] if start else values.take(0, 1)
                    arrays[leaf] = np.repeat(value, stop - start, axis=0)
                elif leaf not in observation:
                    arrays[leaf] = values.take(start + delays[leaf], stop + delays[leaf])
                elif start:  # The piece before has decoded this one's first observation.
                    arrays[leaf] = np.concatenate([before[leaf][-1:], values.take(start + 1, stop + 1)])
                else:
                    arrays[leaf] = values.take(0, stop + 1)
            yield Piece(
                record,
                start,
                stop - start,
                ending if stop == rows else Ending.OPEN,
                arrays,
                None if early is None else early[start:stop],
                (stop - start) * self.row_bytes,
            )


def batch_of(pieces: Sequence[Piece], ids: pa.StringArray, layout: RldsLayout, split: str | None) -> Episodes:
    def joined(leaves: Sequence[Leaf], steps: slice = slice(None)) -> dict[Leaf, Array]:
        return {leaf: np.concatenate([piece.arrays[leaf][steps] for piece in pieces]) for leaf in leaves}

    present, lengths = pieces[0].arrays, [piece.rows for piece in pieces]
    extras = {name: joined([leaf])[leaf] for name, leaf in layout.extras.items() if leaf in present}
    if "action_logp" in extras:
        extras["action_logp"] = as_numbers(extras["action_logp"], "action_logp")
    if early := [piece.early_terminals for piece in pieces if piece.early_terminals is not None]:
        extras[EARLY_TERMINAL_COLUMN] = np.concatenate(early)
    if split is not None:
        extras[layout.split_column] = pa.repeat(split, sum(lengths))
    reward = layout.reward
    return build_episodes(
        ids=ids,
        lengths=lengths,
        first_t=[piece.first_t for piece in pieces],
        endings=[piece.ending for piece in pieces],
        obs=nested(layout.observation, joined(layout.observation, slice(None, -1))),
        new_obs=nested(layout.observation, joined(layout.observation, slice(1, None))),
        actions=nested(layout.action, joined(layout.action)),
        rewards=joined([reward])[reward].reshape(-1) if reward and reward in present else None,
        extras=extras,
    )
