"""The list, kept beside a dataset, of what `--on-error skip` left out."""

import time
import uuid
from collections.abc import Sequence

from rollbeam.io.records import compact_time, json_lines
from rollbeam.io.storage import Location

SKIPPED = "_skipped"


class SkippedList:
    """The list of the records that one run skipped, saved as JSON Lines."""

    def __init__(self, root: Location) -> None:
        self.location = root / SKIPPED / f"{compact_time(time.time())}-{uuid.uuid4().hex[:8]}.jsonl"
        self._saved: list[str] = []

    def save(self, problems: Sequence[str]) -> None:
        if list(problems) != self._saved:
            self.location.write_bytes(json_lines({"problem": text} for text in problems))
            self._saved = list(problems)
