"""JSON documents that hold steps, read as the JSON Lines that they could have been."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollbeam.errors import DataError, describe, mapped
from rollbeam.io import limits
from rollbeam.io.formats.tables.files import JsonLines, NotATable, Position, TableBlock
from rollbeam.io.formats.text import BLOCK_BYTES, open_text
from rollbeam.io.sources.contract import CutShort, located
from rollbeam.io.steps.names import UserMapping, find_roles, is_episode_name, unmatched_paths
from rollbeam.io.steps.packed_cells import unpacked

# Python's parser needs about eight times as much memory.
MAX_DOCUMENT_BYTES = 128 << 20
_ACTION_KEY = re.compile(rb'"(actions?|acts?)"\s*:', re.IGNORECASE)
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def is_lines(head: bytes, mapping: UserMapping) -> bool:
    """Whether a `.json` file that begins so has a record on each line, and is not one document."""
    first, _, rest = head.lstrip().partition(b"\n")
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(first)
        if rest.strip() or not isinstance(record, dict):
            return bool(rest.strip())
        return _has_action(record, mapping) or "steps" in record
    # The first line may be damaged. In a document, the lines of an array's objects end with commas.
    whole = [line for line in rest.splitlines()[:3] if line.startswith(b"{") and line.rstrip().endswith(b"}")]
    return not first.rstrip().endswith((b"[", b"{", b",")) and bool(whole)


def _has_action(record: dict[str, Any], mapping: UserMapping) -> bool:
    roles = find_roles(list(record), mapping)
    entered = {path.split(".")[0] for path in unmatched_paths(list(record), mapping)}
    is_entered = any(key.casefold() in entered for key in record)
    return "actions" in roles or "_label_cost" in record or is_entered


@dataclass
class JsonDocument(JsonLines):
    """Its records are the steps or episodes that it holds, at any depth, and count from 0."""

    unit, is_log = "record", False

    def _blocks(self, start: Position | None) -> Iterator[TableBlock]:
        with located(self.location):
            document = self._load()
            if is_episode_name(self.location.name) and isinstance(document, list):
                document = [document]
            records = list(self._records(document, 0))
        if not records:
            raise NotATable(
                "it holds no list of steps", f"If it does, name the action with {mapped('actions')}."
            )
        lines, number, row = io.BytesIO(), 0, 0
        for count, record in enumerate(records, 1):
            lines.write(_ENCODER.encode(record).encode() + b"\n")
            if lines.tell() >= BLOCK_BYTES or count == len(records):
                rows = self._steps_in(self._parse(lines.getvalue(), number, row))
                for part in unpacked(rows):
                    yield TableBlock(part, lines.tell() * len(part) // len(rows), None)
                lines, number, row = io.BytesIO(), count, row + len(rows)

    def _load(self) -> Any:
        with open_text(self.location, self.encoding) as stream:
            text = stream.peek(MAX_DOCUMENT_BYTES + 1)
        kind = DataError if _ACTION_KEY.search(text) else NotATable
        if len(text) > MAX_DOCUMENT_BYTES:
            raise kind(
                f"the JSON document is over the limit of {MAX_DOCUMENT_BYTES:,} bytes",
                "Write JSON Lines instead, with a step or an episode on each line.",
            )
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            is_cut = text.lstrip().startswith((b"[", b"{")) and not text.rstrip().endswith((b"]", b"}"))
            if kind is DataError and is_cut:
                raise CutShort("the JSON document is cut short", "Restore it.") from error
            raise kind(
                f"it is neither JSON Lines nor a JSON document ({describe(error)})", "Correct it."
            ) from error

    def _are_steps(self, value: Any) -> bool:
        """Whether this is a list of single steps."""
        first = value[0] if isinstance(value, list) and value else None
        if not isinstance(first, dict) or not any(
            _has_action(each, self.mapping) for each in value[:2] if isinstance(each, dict)
        ):
            return False
        roles = find_roles(list(first), self.mapping)
        outcomes = (first[name] for role in ("rewards", "dones") for name in roles.columns.get(role, ()))
        return not any(isinstance(each, list) and each[1:] for each in outcomes)

    def _records(self, value: Any, depth: int, is_member: bool = False) -> Iterator[Any]:
        """The steps or episodes in `value`. A list of steps that `is_member` of a collection is one."""
        limits.check_nesting(depth)
        if self._are_steps(value):
            yield from [{"steps": value}] if is_member else value
        elif isinstance(value, list) and value and isinstance(value[0], dict | list):
            for member in value:
                yield from self._records(member, depth + 1, True)
        elif isinstance(value, dict) and _has_action(value, self.mapping):
            if any(isinstance(each, list | dict) for each in value.values()):
                yield value
        elif isinstance(value, dict):
            lists = [key for key, member in value.items() if self._are_steps(member)]
            if len(lists) == 1 and (is_member or lists[0].casefold() == "steps"):
                yield value
            else:
                for member in value.values():
                    yield from self._records(member, depth + 1, len(lists) > 1 or isinstance(member, dict))
