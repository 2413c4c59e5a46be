"""The list, kept beside a dataset, of what `--on-error skip` left out."""

import datetime
import json
import uuid
from collections.abc import Sequence

from rollbeam.io.storage import Location

SKIPPED = "_skipped"


class SkippedList:
    """One run's list, as JSON Lines."""

    def __init__(self, root: Location) -> None:
        started = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%SZ")
        self.location = root / SKIPPED / f"{started}-{uuid.uuid4().hex[:8]}.jsonl"
        self._saved: list[str] = []

    def save(self, problems: Sequence[str]) -> None:
        if list(problems) != self._saved:
            self.location.write_bytes(
                "".join(json.dumps({"problem": text}) + "\n" for text in problems).encode()
            )
            self._saved = list(problems)
