"""Episodes counted by the value of one fact or first-row column."""

import math
from typing import Any

import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.expressions.facts import column_key, derived, joined_facts, piece_facts
from rollbeam.episodes.expressions.parsing import DERIVED
from rollbeam.errors import UsageError, option

MOST_GROUPS = 10_000
_SUMS = [("length", "count"), ("length", "sum"), ("return", "count"), ("return", "sum")]
_SUMS += [("terminated", "sum"), ("truncated", "sum")]


class Breakdown:
    def __init__(self, by: str) -> None:
        self._by = by
        self._sums: dict[Any, list[float]] = {}
        self._partial: list[pa.Table] = []

    def add(self, batch: Episodes) -> None:
        facts = piece_facts(batch, [self._by])
        self._count(facts.filter(batch.whole))
        if not batch.whole.all():
            self._partial.append(facts.filter(~batch.whole))

    def groups(self) -> list[dict[str, Any]]:
        """In the order of the values, with the episodes that have none last."""
        if (facts := joined_facts(self._partial)) is not None:
            self._count(facts)
        self._partial = []
        groups = []
        for value in sorted(self._sums, key=lambda value: (value is None, value)):
            episodes, steps, rewarded, reward_sum, terminated, truncated = self._sums[value]
            known = rewarded and math.isfinite(reward_sum)
            is_plain = (
                value is None
                or isinstance(value, str)
                or (isinstance(value, int | float) and math.isfinite(value))
            )
            groups.append(
                {
                    "value": value if is_plain else str(value).removesuffix(" 00:00:00+00:00"),
                    "episodes": episodes,
                    "steps": steps,
                    "terminated": terminated,
                    "truncated": truncated,
                    "reward_sum": reward_sum if known else None,
                    "mean_return": reward_sum / rewarded if known else None,
                }
            )
        return groups

    def _count(self, facts: pa.Table) -> None:
        if column_key(self._by) in facts.column_names:
            values = facts[column_key(self._by)]
        else:
            values = derived(facts, self._by) if self._by in DERIVED else pa.nulls(len(facts), pa.string())
        table = pa.table({"value": values, **{name: derived(facts, name) for name, _ in _SUMS}})
        for row in table.group_by("value", use_threads=False).aggregate(_SUMS).to_pylist():
            held = self._sums.get(row["value"], [0] * len(_SUMS))
            self._sums[row["value"]] = [
                total + (row[f"{name}_{how}"] or 0) for total, (name, how) in zip(held, _SUMS, strict=True)
            ]
        if len(self._sums) > MOST_GROUPS:
            raise UsageError(
                f"there are over {MOST_GROUPS:,} values",
                "Choose a coarser column.",
                place=option("by", self._by),
            )
