"""What a step column means. The first run into a dataset decides, and leaves a memo for later ones."""

from collections.abc import Mapping
from typing import NamedTuple

from rollbeam.errors import DataError
from rollbeam.io.formats.contract import History, Notes
from rollbeam.io.formats.tables.assembling import Rules
from rollbeam.io.formats.tables.mapping import STEP_FROM_1

# These are stored in the commit log.
FROM_0, FROM_1, _RUNNING = "steps from 0", "steps from 1", "running count in "


class StepNumbers(NamedTuple):
    """The range of a step column over all rows. `may_lack_0` says that skipped rows could be the first."""

    column: str
    least: int
    greatest: int
    rows: int
    has_several_episodes: bool
    may_lack_0: bool = False
    least_place: str = ""


def meaning_of(numbers: StepNumbers, history: History, held: Mapping[str, object]) -> str:
    """Decide how these step numbers count. The answer is kept with the dataset as a memo."""
    settled = set(history.memos.values())
    for meaning in (_RUNNING + numbers.column, FROM_0, FROM_1):
        if meaning in settled:
            return meaning
    # Rows from other formats or datasets leave no memo, only their columns and unfinished episodes.
    is_dense = numbers.greatest - numbers.least + 1 == numbers.rows
    is_fresh = not (history.open_episodes or history.partial)
    runs_on = numbers.has_several_episodes and is_dense
    if runs_on and ("sequence_number" in held or is_fresh) and STEP_FROM_1 not in held:
        return _RUNNING + numbers.column
    if "sequence_number" in held and numbers.least > 1 and is_dense:
        return _RUNNING + numbers.column
    starts_at_1 = numbers.least == 1 and is_fresh and not numbers.may_lack_0
    return FROM_1 if starts_at_1 or (numbers.least >= 1 and STEP_FROM_1 in held) else FROM_0


def numbering_of(numbers: StepNumbers, meaning: str, notes: Notes) -> Rules:
    column = numbers.column
    if meaning == FROM_0:
        return Rules("", "t")
    if meaning != FROM_1:
        notes.warn(
            f"Column {column!r} counts on from episode to episode, so it only orders the rows and is kept as "
            "sequence_number. t starts at 0 in each episode."
        )
        return Rules("", "order")
    if numbers.least == 0:  # Skipping these rows would shift the rest of their episodes.
        raise DataError(
            "this is step 0, but the dataset's earlier tables were read as counting from 1",
            "Correct the row or, if steps count from 0, convert all of this source's files into a new "
            "dataset.",
            place=f"{numbers.least_place}, column {column!r}",
        )
    notes.warn(f"Column {column!r} counts from 1, so t is one less. It is kept as {STEP_FROM_1}.")
    return Rules("", "t", 1)
