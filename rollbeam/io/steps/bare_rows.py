"""Folding rows that hold only an observation into the steps beside them.

Loggers write such a row after a reset, or for the final observation. So does a vector environment with
next-step autoreset, whose filler row follows each end.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from rollbeam.episodes.columns import is_known, with_nulls
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option
from rollbeam.io.sources.contract import Notes
from rollbeam.io.steps.assembly import Rules, marked_starts, same_ids
from rollbeam.io.steps.numbers import mask_of
from rollbeam.io.steps.rows import Origin, Reject, has_ended, unflagged_end
from rollbeam.io.steps.structure import Structure
from rollbeam.io.steps.typed import TypedSteps

_CONTEXT_ROWS = 8  # Of the batch before. More than one, since steps may come again.


def without_bare_rows(
    batches: Iterable[TypedSteps],
    structure: Structure,
    rules: Rules,
    origins: Sequence[Origin],
    reject: Reject,
    notes: Notes,
) -> Iterator[TypedSteps]:
    """Ordered steps without their bare rows. One that is out of place is rejected."""
    context, done = None, 0
    for steps, is_last in _with_lookahead(filter(len, batches)):
        steps = steps if context is None else TypedSteps.concat([context, steps])
        folded, misplaced = (_after_resets if structure.extra_row == "first" else _before_finals)(
            steps, structure, rules
        )
        stop = len(steps) - (not is_last)  # The next row may belong to this one.
        due = np.zeros(len(steps), bool)
        due[done:stop] = True
        for key in steps.keys.filter(due & misplaced & ~steps["lost"]).to_pylist():
            reject(_out_of_place(structure, origins[key["table"]].place(key["line"])))
        folded = folded.with_key("lost", steps["lost"] | misplaced)
        folded = folded.take(np.flatnonzero(due & (~steps["bare"] | misplaced)))
        if (~is_known(folded.values["obs"]) & ~folded["lost"]).any():
            notes.warn("Some steps' obs is null, since the row before them, which holds it, is missing.")
        yield folded
        start = max(0, len(steps) - _CONTEXT_ROWS)
        context, done = steps.take(np.arange(start, len(steps))), stop - start


def _with_lookahead(batches: Iterator[TypedSteps]) -> Iterator[tuple[TypedSteps, bool]]:
    current = next(batches, None)
    while current is not None:
        following = next(batches, None)
        yield current, following is None
        current = following


def _out_of_place(structure: Structure, place: str) -> DataError:
    if structure.autoreset == "next-step":
        return DataError(
            "the row follows an end, but unlike the filler rows of next-step autoreset it has a reward or a "
            "flag",
            f"If there are no filler rows, add {option('format_options', {'autoreset': 'disabled'})}.",
            place=place,
        )
    side, other = ("first", "last") if structure.extra_row == "first" else ("last", "first")
    return DataError(
        f"the row has no action, and is not its episode's {side}",
        f"Fill it in or, if such rows come {other}, add {option('format_options', {'extra_row': other})}.",
        place=place,
    )


def _same_label(steps: TypedSteps) -> Array:
    """For each row but the first, whether its id or label is that of the row before."""
    labels = steps.keys["id"]
    return np.ones(len(steps) - 1, bool) if labels.null_count else same_ids(labels)


def _goes_on(steps: TypedSteps, rules: Rules) -> Array:
    """Whether each row is in the episode of the row before."""
    same = _same_label(steps)
    if rules.split != "ids":
        numbers = 2 * steps["step"] + ~steps["bare"] if rules.steps else None  # A reset may share step 0.
        same &= ~marked_starts(steps["ending"], numbers, steps["first"])
    return np.append(False, same)


def _comes_again(steps: TypedSteps, rules: Rules) -> Array:
    """Whether each row is another copy of the step before it."""
    same = _same_label(steps) & (np.diff(steps["step"]) == 0) & ~steps["bare"][1:] & ~steps["bare"][:-1]
    return np.append(False, same & (rules.split == "ids" and rules.steps in ("t", "order")))


def _after_resets(steps: TypedSteps, structure: Structure, rules: Rules) -> tuple[TypedSteps, Array]:
    """Each row has the observation that its action led to, and so takes its own from the row before."""
    bare, numbers, goes_on = steps["bare"], steps["step"], _goes_on(steps, rules)
    after_bare = np.append(False, bare[:-1])
    misplaced = bare & goes_on & ~after_bare & (rules.split == "ids" or bool(rules.steps))
    bare = bare & ~misplaced
    firsts = goes_on & np.append(False, bare[:-1])
    folded = steps.with_key("first", steps["first"] | firsts)
    if not structure.shifts:
        return folded, misplaced
    gaps = np.diff(numbers, prepend=0)
    own = np.maximum.accumulate(np.where(_comes_again(steps, rules), 0, np.arange(len(steps))))
    known = (goes_on & ((gaps <= 1) | (rules.steps != "t")))[own]
    obs = steps.values["obs"].take(pa.array(own - 1, mask=~known))
    return folded.with_value("new_obs", steps.values["obs"]).with_value("obs", obs), misplaced


def _before_finals(steps: TypedSteps, structure: Structure, rules: Rules) -> tuple[TypedSteps, Array]:
    """The bare row gives the step before it its next observation, and ends its episode."""
    bare, endings, same = steps["bare"], steps["ending"], _same_label(steps)
    ended = has_ended(endings)
    if structure.autoreset == "next-step":
        rewards = np.asarray(steps.values["rewards"].fill_null(0))
        misplaced = bare & ((rewards != 0) | ended)
    else:
        stays = _goes_on(steps, rules)
        stays = np.append(stays[1:] & ~bare[1:], False)
        misplaced = bare & stays & ~(np.append(False, ended[:-1]) & (rules.split != "ids"))
    takes = np.append((bare & ~misplaced)[1:] & same & ~bare[:-1], False)
    if rules.steps == "t":  # Not across a lost step.
        takes[:-1] &= np.diff(steps["step"]) <= 1
    has_copy = np.append(_comes_again(steps, rules)[1:], False)
    own = np.minimum.accumulate(np.where(has_copy, len(steps), np.arange(len(steps)))[::-1])[::-1]
    takes = takes[own]
    rows = np.where(takes, own + 1, np.arange(len(steps)))
    closed = np.where(ended[rows], endings[rows], unflagged_end(rules.flags)).astype(np.uint8)
    folded = steps.with_key("ending", np.where(takes & ~ended, closed, endings))
    folded = folded.with_key("reach", np.where(ended, steps["reach"], steps["reach"][rows]))
    given = steps.values["new_obs"]
    finals = with_nulls(steps.values["obs"].take(rows), ~takes)
    source = np.arange(len(steps)) + len(steps) * mask_of(given.is_null())
    return folded.with_value("new_obs", pa.concat_arrays([given, finals]).take(source)), misplaced
