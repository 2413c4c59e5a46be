"""The range of each fact among the episodes that begin in a file, in a form for the commit log.

A range is `[lowest, highest]`, with a third item `"time"` if those are microseconds since 1970. It is `[]`,
or absent, if no episode has a value, and null if the range is not known.
"""

import math
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.selection.facts import TIME, column_key, derived, is_comparable, piece_facts

Range: TypeAlias = list[Any] | None
Statistics: TypeAlias = dict[str, Range]

# These are known only for an episode that lies in one piece.
WHOLE_EPISODE_FACTS = ("return", "length", "terminated", "truncated", "ending")
_LONGEST_TEXT = 100


def statistics_of(batch: Episodes) -> Statistics:
    begins = batch.first_t == 0
    if not begins.any():
        return {}
    columns = [field.name for field in batch.steps.schema if is_comparable(field.type)]
    facts = piece_facts(batch, columns).filter(begins)
    ranges = {column_key(name): _range(facts[column_key(name)]) for name in columns}
    ranges["start_time"] = _range(derived(facts, "start_time"))
    all_whole = batch.whole[begins].all()
    return ranges | {
        name: _range(derived(facts, name)) if all_whole else None for name in WHOLE_EPISODE_FACTS
    }


def _range(values: pa.Array) -> Range:
    if values.null_count == len(values):
        return []
    if values.type == TIME:
        return [*pc.min_max(values.cast(pa.int64())).as_py().values(), "time"]
    ends = list(pc.min_max(values).as_py().values())
    unfit = (len(end) > _LONGEST_TEXT if isinstance(end, str) else not math.isfinite(end) for end in ends)
    return None if any(unfit) else ends


def merged(ours: Statistics, theirs: Statistics) -> Statistics:
    def union(left: Range, right: Range) -> Range:
        if left is None or right is None:
            return None
        return (
            [min(left[0], right[0]), max(left[1], right[1]), *left[2:]] if left and right else left or right
        )

    return {name: union(ours.get(name, []), theirs.get(name, [])) for name in ours | theirs}


def ends_of(known: list[Any]) -> pa.Array:
    return pa.array(known[:2], TIME if known[2:] else None)
