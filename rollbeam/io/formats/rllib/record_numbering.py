"""Ids and step numbers for the runs of a JSON source."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option
from rollbeam.io.formats.contract import History, Notes
from rollbeam.io.formats.rllib.losses import next_steps, report_gaps

# What a survey keeps of each run. `checksum` is of its observations and actions.
RUN = np.dtype(
    [
        ("steps", "i8"),
        ("logged_t", "i8"),
        ("line", "i8"),
        ("checksum", "f8"),
        ("ending", "u1"),
        ("counts_up", "?"),
    ]
)
LEFT_OUT = -1


class RunNumbers(NamedTuple):
    """The numbering of runs: each one's episode, its first `t` or `LEFT_OUT`, and how it ends."""

    ids: pa.StringArray
    first_t: Array
    endings: Array


def episode_ids(ids: pa.Array, agents: pa.Array, history: History) -> pa.StringArray:
    """One id for each agent's part. One that began while the first agent seemed alone keeps its id."""
    began_alone = pc.and_(
        pc.equal(agents, "0"), pc.is_in(ids, pa.array(list(history.open_episodes), pa.string()))
    )
    return pc.if_else(began_alone, ids, pc.binary_join_element_wise(ids, agents, "/"))


class Numbering:
    """Numbers runs that are given in the order of files and lines."""

    def __init__(
        self, ids: pa.StringArray, runs: Array, is_new: Array, place: Callable[[int], str], notes: Notes
    ) -> None:
        self._ids, self._runs, self._is_new, self._place, self._notes = ids, runs, is_new, place, notes
        self._codes = ids.dictionary_encode().indices.to_numpy()
        self._endings = runs["ending"].copy()
        self._kept = is_new.copy()
        self._by_order = np.zeros(len(runs), bool)

    def settle_repeats(self, *, keep_finished_agents: bool) -> None:
        """Leave out each run that has the id, the logged steps and the values of an earlier one.

        RLlib writes a finished agent's steps again while the others play on. With `keep_finished_agents`
        those stay as logged, unless the first copy is in the destination, where it cannot be reopened.
        """
        runs, ended = self._runs, self._endings != Ending.OPEN
        keys = runs["checksum"], self._endings, runs["steps"], runs["logged_t"], self._codes
        order = np.lexsort((self._is_new, *keys))
        order = order[((runs["logged_t"] >= 0) & (ended | (runs["counts_up"] & (runs["steps"] > 1))))[order]]
        is_copy = np.logical_and.reduce([key[order[1:]] == key[order[:-1]] for key in keys])
        leads = np.append(True, ~is_copy)[: len(order)]
        copies, earlier = order[1:][is_copy], order[:-1][is_copy]
        originals = order[leads][np.cumsum(leads)[~leads] - 1]
        stays = self._is_new[originals] & ended[copies] & keep_finished_agents
        dropped = copies[~stays & self._is_new[copies]]
        self._kept[dropped] = False
        self._notes.counts["repeats_dropped"] += int(runs["steps"][dropped].sum())
        if stays.any():
            first = int(copies[stays].min())
            self._endings[earlier[stays]] = Ending.OPEN
            self._by_order = np.isin(self._codes, self._codes[copies[stays]])
            self._notes.warn(
                f"{runs['steps'][copies[stays]].sum()} step(s) of agents that had finished are logged a "
                f"second time, first those of {self._ids[first].as_py()} in {self._place(first)}. They are "
                f"kept as logged, which makes those episodes too long. {option('on_error', 'skip')} leaves "
                "them out."
            )

    def number(
        self, history: History, reject: Callable[[DataError], None], *, several_agents: bool
    ) -> RunNumbers:
        """By the logged `t` in the episodes where it is consistent, and by order in the others."""
        first_t = np.full(len(self._runs), LEFT_OUT, np.int64)
        chosen = np.flatnonzero(self._kept)
        if chosen.size:
            base = np.zeros(len(first_t), np.int64)
            base[chosen] = next_steps(self._ids.take(chosen), history.open_episodes)
            order = chosen[np.argsort(self._codes[chosen], kind="stable")]
            firsts = np.flatnonzero(np.diff(self._codes[order], prepend=-1))
            sizes = np.diff(firsts, append=len(order))
            before = offsets_of(self._runs["steps"][order])[:-1]
            first_t[order] = base[order] + before - np.repeat(before[firsts], sizes)
            counts_from_one = (self._runs["logged_t"][order] == first_t[order] + 1).all()
            trusted = chosen[:0] if counts_from_one else self._use_logged(chosen, base, several_agents)
            first_t[trusted] = self._runs["logged_t"][trusted]
            self._check_ends(order[~np.isin(order, trusted)], first_t, reject)
        return RunNumbers(self._ids, first_t, self._endings)

    def _use_logged(self, chosen: Array, base: Array, several_agents: bool) -> Array:
        """The runs whose logged `t` can be trusted. Gaps between them are reported."""
        runs, codes = self._runs, self._codes
        # With several agents, t counts the environment's steps, which an agent may sit out.
        if several_agents and not runs["counts_up"][chosen].all():
            return chosen[:0]
        order = chosen[np.lexsort((runs["logged_t"][chosen], codes[chosen]))]
        logged = runs["logged_t"][order]
        goes_on = np.diff(codes[order], prepend=-1) == 0
        expected = np.where(goes_on, np.roll(logged + runs["steps"][order], 1), base[order])
        doubtful = ~runs["counts_up"][order] | (logged < expected) | self._by_order[order]
        doubtful |= goes_on & np.roll(self._endings[order] != Ending.OPEN, 1)
        doubtful |= ~goes_on & (logged > expected) & several_agents
        sound = np.flatnonzero(~np.isin(codes[order], codes[order[doubtful]]))
        report_gaps(self._ids.take(order[sound]), logged[sound], expected[sound], self._notes)
        trusted: Array = order[sound]
        return trusted

    def _check_ends(self, order: Array, first_t: Array, reject: Callable[[DataError], None]) -> None:
        """Refuse the runs that follow their episode's end. `order` groups them by episode."""
        firsts = np.flatnonzero(np.diff(self._codes[order], prepend=-1))
        ends_before = offsets_of(self._endings[order] != Ending.OPEN)[:-1]
        late = ends_before > np.repeat(ends_before[firsts], np.diff(firsts, append=len(order)))
        for run in np.sort(order[late]).tolist():
            reject(
                DataError(
                    f"episode {self._ids[run].as_py()} goes on after its end",
                    f"If each file numbers its own episodes, add {option('id_scope', 'file')}; otherwise "
                    "remove those steps.",
                    place=self._place(run),
                )
            )
            first_t[run] = LEFT_OUT
