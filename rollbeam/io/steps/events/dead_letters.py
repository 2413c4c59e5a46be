"""Saving refused events, each with its reason."""

import base64
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from rollbeam.io.dataset.metadata import compact_time, json_lines
from rollbeam.io.storage.location import Location


class DeadLetter(NamedTuple):
    event: bytes
    reason: str


def save(folder: Location, letters: Sequence[tuple[DeadLetter, float]]) -> None:
    """Write letters, each with its event's time, to a file named by its content, which a retry replaces."""
    data = json_lines(
        {"time": time, "reason": reason, "event": base64.b64encode(event).decode()}
        for (event, reason), time in letters
    )
    name = f"{compact_time(letters[0][1])}-{hashlib.sha256(data).hexdigest()[:16]}.jsonl"
    (folder / name).write_bytes(data)
