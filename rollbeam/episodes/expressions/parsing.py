"""A `--where` predicate's text as a tree of the few operations that we evaluate.

sqlglot only parses. Whatever is not listed here is refused, so a predicate cannot run code or read a file.
"""

import datetime
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollbeam.errors import UsageError, option

LONGEST_PREDICATE = 20_000
DERIVED = ("return", "length", "terminated", "truncated", "ending", "start_time", "hash", "eps_id")
_BINARY = {
    "EQ": "equal",
    "NEQ": "not_equal",
    "LT": "less",
    "LTE": "less_equal",
    "GT": "greater",
    "GTE": "greater_equal",
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
}
# Functions of an expression over an episode's steps.
AGGREGATES = ("any", "all", "first", "last", "min", "max", "sum")
_UNITS = ("second", "minute", "hour", "day", "week")
_EXAMPLE = "Write it like: return > 100 AND policy = 'expert' AND start_time > now() - INTERVAL 7 DAY"


@dataclass(frozen=True)
class Node:
    """An operation on other nodes, or a `constant`, `derived` field or `column` with its value or name.

    An `aggregate` has its function's name and a node.
    """

    operation: str
    arguments: tuple[Any, ...]


def parse_time(text: str) -> datetime.datetime:
    """ISO 8601. Without a zone it is UTC."""
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(
            f"{text!r} is not a time", "Write it like '2026-01-31 12:00'.", place=option("where")
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


def parse(text: str, now: datetime.datetime) -> Node:
    import sqlglot

    if not isinstance(text, str) or not 0 < len(text.strip()) <= LONGEST_PREDICATE:
        raise UsageError(f"{option('where')} takes 1 to {LONGEST_PREDICATE:,} characters of text", _EXAMPLE)
    try:
        # As a condition, so that no statement is even recognised.
        trees = sqlglot.Dialect.get_or_raise("duckdb").parse_into(sqlglot.exp.Condition, text)
        if len(trees) != 1 or trees[0] is None:
            raise UsageError(f"{option('where')} takes one condition", _EXAMPLE)
        return _Translator(now).node(trees[0], 0)
    except sqlglot.errors.SqlglotError as error:
        near = next((each.get("highlight") for each in getattr(error, "errors", ())), None)
        raise UsageError(
            f"{option('where')} is not a condition{f' (near {near!r})' if near else ''}", _EXAMPLE
        ) from None
    except (RecursionError, OverflowError):
        raise UsageError(
            f"{option('where')} is nested too deeply, or has too large an interval", "Simplify it."
        ) from None


def _constant(value: Any) -> Node:
    """Whole numbers stay exact well beyond what a 64-bit column can hold."""
    too_large = isinstance(value, int) and abs(value) >= 10**25
    return Node("constant", (float(value) if too_large else value,))


@dataclass(frozen=True)
class _Translator:
    now: datetime.datetime

    def node(self, tree: Any, depth: int) -> Node:
        if depth > 64:
            raise RecursionError
        found = self._operation(tree, depth + 1) or self._leaf(tree)
        if found is None:
            raise UsageError(f"{option('where')} cannot use {tree.sql()[:80]}", _EXAMPLE)
        return Node("not", (found,)) if tree.args.get("negate") else found

    def _operation(self, tree: Any, depth: int) -> Node | None:
        def part(name: str) -> Node:
            return self.node(tree.args[name], depth)

        match type(tree).__name__:
            case kind if kind in _BINARY:
                return _folded(Node(_BINARY[kind], (part("this"), part("expression"))))
            case "And" | "Or":
                return Node(tree.key, tuple(self.node(each, depth) for each in tree.flatten()))
            case "Paren":
                return part("this")
            case "Not":
                return Node("not", (part("this"),))
            case "Neg":
                return _folded(Node("subtract", (_constant(0), part("this"))))
            case "Between" if not tree.args.get("symmetric"):
                ends = {"greater_equal": part("low"), "less_equal": part("high")}
                return Node("and", tuple(Node(name, (part("this"), end)) for name, end in ends.items()))
            case "In" if tree.expressions:
                choices = (self.node(each, depth) for each in tree.expressions)
                return Node("or", tuple(Node("equal", (part("this"), choice)) for choice in choices))
            case "Is" if tree.expression.key == "null":
                return Node("is_null", (part("this"),))
            case "Is" if tree.expression.key == "boolean":
                known = Node("not", (Node("is_null", (part("this"),)),))
                return Node("and", (known, Node("equal", (part("this"), part("expression")))))
            case "Like" if tree.expression.is_string:
                return Node("like", (part("this"), part("expression")))
            case "Any" | "First" | "Last" | "Min" | "Max" | "Sum" if len(list(tree.iter_expressions())) == 1:
                return _aggregate(tree.key, part("this"))
            case "Anonymous" if tree.name.lower() == "all" and len(tree.expressions) == 1:
                return _aggregate("all", self.node(tree.expressions[0], depth))
        return None

    def _leaf(self, tree: Any) -> Node | None:
        match type(tree).__name__:
            case "Column" if all(part.key == "identifier" for part in tree.parts):
                name = ".".join(part.name for part in tree.parts)
                derived = name.lower() in DERIVED and not tree.this.quoted
                return Node("derived", (name.lower(),)) if derived else Node("column", (name,))
            case "Literal" if tree.is_string:
                return _constant(tree.name)
            case "Literal" if re.fullmatch(r"[\d.]+([eE][-+]?\d+)?", tree.name) and tree.name.count(".") < 2:
                return _constant(int(tree.name) if re.fullmatch(r"\d{1,25}", tree.name) else float(tree.name))
            case "Boolean":
                return _constant(bool(tree.this))
            case "Cast" if tree.this.is_string and tree.to.sql().startswith(("DATE", "TIMESTAMP")):
                return _constant(parse_time(tree.this.name))
            case "CurrentTimestamp":
                return _constant(self.now)
            case "Anonymous" if tree.name.lower() == "now" and not tree.expressions:
                return _constant(self.now)
            case "CurrentDate":
                return _constant(self.now.replace(hour=0, minute=0, second=0, microsecond=0))
            case "Interval" if re.fullmatch(r"\d+(\.\d+)?", tree.name):
                unit = tree.text("unit").lower().removesuffix("s")
                if unit not in _UNITS:
                    raise UsageError(
                        f"give an interval in one of these units: {', '.join(_UNITS)}.", place=option("where")
                    )
                return _constant(datetime.timedelta(**{f"{unit}s": float(tree.name)}))
        return None


def _aggregate(function: str, inner: Node) -> Node:
    inside = {node.operation for node in walk(inner)}
    if inside & {"aggregate", "derived"} or "column" not in inside:
        raise UsageError(
            f"{function}(...) takes an expression of the steps' own columns",
            'Write it like any(success) or max(speed) > 2, with a column such as "return" in double quotes.',
            place=option("where"),
        )
    return Node("aggregate", (function, inner))


def walk(node: Node, *, into_aggregates: bool = True) -> Iterator[Node]:
    yield node
    for argument in node.arguments if into_aggregates or node.operation != "aggregate" else ():
        if isinstance(argument, Node):
            yield from walk(argument, into_aggregates=into_aggregates)


def without_values(text: str) -> str:
    """A condition with a question mark in the place of each number and text."""
    import sqlglot

    tree = sqlglot.parse_one(text, dialect="duckdb", into=sqlglot.exp.Condition)
    blank = tree.transform(lambda node: sqlglot.exp.Placeholder() if node.key == "literal" else node)
    return str(blank.sql(comments=False))


def _folded(node: Node) -> Node:
    """Sums of constants become constants, which file statistics can be compared with."""
    if node.operation in ("add", "subtract") and all(each.operation == "constant" for each in node.arguments):
        left, right = (each.arguments[0] for each in node.arguments)
        try:
            if not isinstance(left, str):
                return _constant(left + right if node.operation == "add" else left - right)
        except TypeError:
            pass
        raise UsageError(f"{option('where')} cannot {node.operation} {left} and {right}", _EXAMPLE)
    return node
