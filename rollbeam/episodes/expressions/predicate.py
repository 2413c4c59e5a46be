"""Evaluating a predicate on episodes' facts, and on a file's statistics."""

import datetime
import decimal
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.expressions.facts import (
    EXACT,
    TIME,
    TIME_COLUMNS,
    WHOLE_EPISODE_FACTS,
    Statistics,
    aggregated,
    column_key,
    derived,
    ends_of,
    in_order,
    joined_facts,
    piece_facts,
    step_values,
    varies,
)
from rollbeam.episodes.expressions.parsing import DERIVED, Node, parse, parse_time, walk
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import OutcomeFilter
from rollbeam.errors import UsageError, option

_ORDERINGS = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
_MIRRORED = _ORDERINGS | {"equal": "equal", "not_equal": "not_equal"}
_INTEGERS = (pa.int64(), pa.uint64(), EXACT)
_NUMBERS = (*_INTEGERS, pa.float32(), pa.float64())
# A shorter number would be found in paths and conditions that have nothing to do with it.
_LEAST_NAMING = 10**4
_ENDINGS = ("terminated", "truncated", "unknown", "open")


@dataclass(frozen=True)
class Where:
    """A condition on whole episodes. As in SQL, a comparison with an unknown value selects nothing.

    An episode whose step 0 is absent is selected only with `takes_headless`.
    """

    text: str
    root: Node
    takes_headless: bool = False

    @classmethod
    def parse(cls, text: str, now: datetime.datetime | None = None) -> "Where":
        """`now()` is fixed here, so that all workers agree on it."""
        where = cls(text, parse(text, now or datetime.datetime.now(datetime.UTC)))
        for node in walk(where.root):
            if node.operation in ("equal", "not_equal") and Node("derived", ("ending",)) in node.arguments:
                for value in (side.arguments[0] for side in node.arguments if side.operation == "constant"):
                    if value not in _ENDINGS:
                        raise UsageError(
                            f"no ending is {value!r}",
                            f"Choose from {', '.join(_ENDINGS)}.",
                            place=option("where"),
                        )
        return where

    def _names(self, operation: str) -> set[str]:
        return {node.arguments[0] for node in walk(self.root) if node.operation == operation}

    @functools.cached_property
    def columns(self) -> set[str]:
        return self._names("column")

    @functools.cached_property
    def bare_columns(self) -> set[str]:
        """Those named outside any aggregate, which must have one value in each episode."""
        return {
            node.arguments[0] for node in walk(self.root, into_aggregates=False) if node.operation == "column"
        }

    @functools.cached_property
    def _aggregates(self) -> dict[str, Node]:
        return {_aggregate_key(node): node for node in walk(self.root) if node.operation == "aggregate"}

    @property
    def named_values(self) -> set[str]:
        """The texts and long numbers that it looks for in a column or an id."""
        values = [
            (node.operation, side.arguments[0])
            for node in walk(self.root)
            if node.operation in ("equal", "not_equal", "like")
            and Node("derived", ("ending",)) not in node.arguments
            for side in node.arguments
            if side.operation == "constant"
        ]
        texts = [
            part
            for how, text in values
            if isinstance(text, str)
            for part in (text.split("%") if how == "like" else [text])
        ]
        numbers = [str(value) for _, value in values if type(value) is int and abs(value) >= _LEAST_NAMING]
        return {*filter(None, texts), *numbers}

    @property
    def none_selected(self) -> str:
        return (
            f"No episode meets the condition {self.text!r}. With {option('by')}, inspect shows a "
            "column's values."
        )

    @property
    def uses_time(self) -> bool:
        return "start_time" in self._names("derived")

    @property
    def needs_the_end(self) -> bool:
        later = self._names("aggregate") - {"first"}
        return bool(later) or not self._names("derived").isdisjoint(WHOLE_EPISODE_FACTS)

    def outcome_filter(self, source_steps: int | None) -> OutcomeFilter | None:
        """None if it asks only about what was known before an episode's first action."""
        by_reward = "return" in self._names("derived") or "rewards" in self.columns
        later = by_reward or self.needs_the_end or any(name.startswith("new_obs") for name in self.columns)
        return OutcomeFilter(self.text, by_reward, source_steps) if later else None

    @functools.cached_property
    def columns_to_read(self) -> set[str]:
        """The step columns behind its facts, with every struct that a dotted name may lie in."""
        parts = [name.split(".") for name in self.columns]
        prefixes = {".".join(each[:count]) for each in parts for count in range(1, len(each) + 1)}
        return {"rewards", *prefixes, *(TIME_COLUMNS if self.uses_time else ())}

    def check(self, columns: Mapping[str, pa.DataType]) -> None:
        """Refuse a name or a comparison that data with these comparable columns could never answer."""
        if absent := sorted(self.columns - columns.keys()):
            raise UsageError(
                f"no column {absent[0]!r} holds single values; text goes in 'single quotes'",
                f"Choose from {', '.join([*DERIVED, *columns])}.",
                place=option("where"),
            )
        if self.uses_time and "timestamp" not in columns and columns.get("date") != TIME:
            raise UsageError(
                "start_time needs a timestamp or date column, and this data has neither",
                "Select by another column.",
                place=option("where"),
            )
        own = {"eps_id": pa.string(), "length": pa.int64(), "return": pa.float64(), "ended_as": pa.uint8()}
        named = {column_key(name): columns[name] for name in self.columns}
        facts = pa.schema(own | {"start_time": TIME} | named).empty_table()
        self.matches(self._with_aggregates(facts, facts, np.zeros(1, np.int64)))

    def _with_aggregates(self, facts: pa.Table, steps: pa.Table, offsets: Array) -> pa.Table:
        for key, node in self._aggregates.items():
            function, inner = node.arguments
            values = (_truth if function in ("any", "all") else _value)(inner, steps)
            if function == "sum" and values.type not in (*_NUMBERS, pa.bool_(), pa.null()):
                raise UsageError(
                    f"{_shown(inner)} is not a number", "Sum another column.", place=option("where")
                )
            facts = facts.append_column(key, aggregated(function, values, offsets))
        return facts

    def _facts(self, batch: Episodes) -> pa.Table:
        """A row per piece. Raises UsageError if a bare column varies within one."""
        facts, values = piece_facts(batch, ()), step_values(batch, self.columns)
        for name in self.bare_columns & values.keys():
            _check_constant(name, values[name], batch.offsets, facts)
            # A later piece may lack the value in its first row.
            function = "max" if values[name].null_count else "first"
            facts = facts.append_column(column_key(name), aggregated(function, values[name], batch.offsets))
        steps = {column_key(name): column for name, column in values.items()}
        return self._with_aggregates(
            facts, pa.table(steps | {"rows": pa.nulls(batch.num_steps)}), batch.offsets
        )

    def matches(self, facts: pa.Table) -> Array:
        answer = _truth(self.root, facts)
        if isinstance(answer, pa.Scalar):
            return np.full(len(facts), bool(answer.as_py()))
        return np.asarray(answer.fill_null(False).to_numpy(zero_copy_only=False))

    def may_match(self, statistics: Statistics) -> bool:
        """False only if no episode that begins in the file can be selected, or show a column to vary."""
        return ("length" in statistics or bool(self.bare_columns)) and _possible(self.root, statistics)[0]

    def partial_facts(self, batch: Episodes) -> pa.Table:
        """The facts of the pieces that cannot be judged alone."""
        return self._facts(batch).filter(~batch.whole)

    def choose(self, partial_facts: Sequence[pa.Table]) -> list[str]:
        """The selected ones among episodes in pieces."""
        if (facts := joined_facts(partial_facts)) is None:
            return []
        pieces, offsets = in_order(partial_facts) if self.bare_columns else (facts, None)
        for name in self.bare_columns:
            if offsets is not None and (key := column_key(name)) in pieces.column_names:
                _check_constant(name, values := pieces[key].combine_chunks(), offsets, facts)
                facts = facts.set_column(
                    facts.column_names.index(key), key, aggregated("max", values, offsets)
                )
        has_head = (facts["first_t"].to_numpy() == 0) | self.takes_headless
        return list(facts["eps_id"].filter(self.matches(facts) & has_head).to_pylist())

    def keeps(self, batch: Episodes, chosen: Sequence[str]) -> Array:
        """Per piece, whether its episode is selected. `chosen` answers for those that are not whole."""
        among = pc.is_in(batch.id_column, pa.array(chosen, pa.string())).to_numpy(zero_copy_only=False)
        return np.where(batch.whole, self.matches(self._facts(batch)), among)


def _aggregate_key(node: Node) -> str:
    return "{}({})".format(*node.arguments)


def _check_constant(name: str, values: pa.Array, offsets: Array, facts: pa.Table) -> None:
    if (varying := varies(values, offsets, facts["first_t"].to_numpy() == 0)).any():
        raise UsageError(
            f"column {name!r} varies within episode {facts['eps_id'][int(varying.argmax())]}, so the "
            "condition must say which steps count",
            f"Use first({name}), last({name}), min({name}), max({name}) or sum({name}), or put a condition "
            "in any(...) or all(...).",
            place=option("where"),
        )


def _truth(node: Node, facts: pa.Table) -> Any:
    value = _value(node, facts)
    if value.type not in (pa.bool_(), pa.null()):
        raise UsageError(
            f"{_shown(node)} is not true or false", "Compare it with something.", place=option("where")
        )
    return value.cast(pa.bool_())


def _value(node: Node, facts: pa.Table) -> Any:
    match node.operation, node.arguments:
        case "constant", (value,):
            return _scalar(value)
        case "derived", (name,):
            return derived(facts, name)
        case "column", (name,):
            key = column_key(name)
            return facts[key].combine_chunks() if key in facts.column_names else pa.nulls(len(facts))
        case "aggregate", _:
            return facts[_aggregate_key(node)].combine_chunks()
        case "and" | "or", parts:
            combine = pc.and_kleene if node.operation == "and" else pc.or_kleene
            return functools.reduce(combine, (_truth(part, facts) for part in parts))
        case "not", (part,):
            return pc.invert(_truth(part, facts))
        case "is_null", (part,):
            return pc.is_null(_value(part, facts))
    left, right = (_value(side, facts) for side in node.arguments)
    return _binary(node.operation, left, right, node)


def _scalar(value: Any) -> pa.Scalar:
    if type(value) is int and not -(2**63) <= value < 2**63:
        return pa.scalar(decimal.Decimal(value), EXACT)
    return pa.scalar(value, TIME if isinstance(value, datetime.datetime) else None)


def _binary(operation: str, left: Any, right: Any, node: Node) -> Any:
    if pa.null() in (left.type, right.type):
        return left if left.type == pa.null() else right
    sides = [_suited(left, right, operation), _suited(right, left, operation)]
    try:
        if operation == "like":
            return pc.match_like(left, right.as_py())
        result = pc.call_function(operation, sides)
        return result.cast(EXACT) if pa.types.is_decimal(result.type) else result
    except pa.ArrowException:
        first, second = (
            f"{_shown(side)} ({value.type})"
            for side, value in zip(node.arguments, (left, right), strict=True)
        )
        raise UsageError(
            f"{option('where')} cannot combine {first} with {second}", "Only text and times go in 'quotes'."
        ) from None


def _suited(value: Any, other: Any, operation: str) -> Any:
    if other.type == TIME and isinstance(value, pa.StringScalar):
        return _scalar(parse_time(value.as_py()))
    if value.type not in _NUMBERS:
        return value
    if operation in _MIRRORED and value.type == other.type:
        return value
    if value.type in _INTEGERS and other.type in _INTEGERS and operation in (*_MIRRORED, "add", "subtract"):
        return value.cast(EXACT)
    if operation in _MIRRORED and other.type == pa.float32() and isinstance(value, pa.Scalar):
        value = value.cast(pa.float32(), safe=False)  # Or a stored 0.1 would be greater than 0.1.
    return value.cast(pa.float64(), safe=False)


def _shown(node: Node) -> str:
    return str(node.arguments[0]) if node.operation in ("constant", "derived", "column") else "an expression"


def _possible(node: Node, statistics: Statistics) -> tuple[bool, bool]:
    """Whether the condition may be true, and whether it may be false, for some episode."""
    match node.operation, tuple(map(_first_as_bare, node.arguments)):
        case "and" | "or", parts:
            trues, falses = zip(*(_possible(part, statistics) for part in parts), strict=True)
            return (all(trues), any(falses)) if node.operation == "and" else (any(trues), all(falses))
        case "not", (part,):
            return _possible(part, statistics)[::-1]
        case "derived" | "column", _:
            return _possible(Node("equal", (node, Node("constant", (True,)))), statistics)
        case operation, (Node("constant") as constant, Node("derived" | "column") as fact) if (
            operation in _MIRRORED
        ):
            return _possible(Node(_MIRRORED[operation], (fact, constant)), statistics)
        case operation, (Node("derived" | "column") as fact, Node("constant") as constant) if (
            operation in _MIRRORED
        ):
            return _possible_comparison(Node(operation, (fact, constant)), statistics)
    return True, True


def _first_as_bare(argument: Any) -> Any:
    """A column's range holds its value in each first row too."""
    is_first = (
        isinstance(argument, Node) and argument.operation == "aggregate" and argument.arguments[0] == "first"
    )
    return argument.arguments[1] if is_first else argument


def _possible_comparison(node: Node, statistics: Statistics) -> tuple[bool, bool]:
    fact = node.arguments[0]
    (name,) = fact.arguments
    untracked = name in ("hash", "eps_id") if fact.operation == "derived" else "." in name
    known = (
        None if untracked else statistics.get(name if fact.operation == "derived" else column_key(name), [])
    )
    if not known:
        return (known is None,) * 2

    ends = ends_of(known)
    # The log does not say whether floats were stored in 32 bits.
    widths = [ends, ends.cast(pa.float32(), safe=False)] if ends.type == pa.float64() else [ends]
    trues, falses = zip(*(_possible_between(each, node) for each in widths), strict=True)
    return any(trues), any(falses)


def _possible_between(ends: pa.Array, node: Node) -> tuple[bool, bool]:
    def at_ends(operation: str) -> list[bool]:
        return list(_binary(operation, ends, _scalar(node.arguments[1].arguments[0]), node).to_pylist())

    if node.operation in _ORDERINGS:
        answers = at_ends(node.operation)
        return any(answers), not all(answers)
    equal = at_ends("less_equal")[0] and at_ends("greater_equal")[1], not all(at_ends("equal"))
    return equal if node.operation == "equal" else equal[::-1]
