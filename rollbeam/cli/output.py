"""What a command prints: its result on stdout, and all else on stderr."""

import contextlib
import json
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollbeam.report.console import printable, result_logger, tell


def show(result: Mapping[str, Any], as_json: bool, text: Callable[[Any], str]) -> None:
    if result.keys() == {"status", "message"}:  # Beam's options said not to wait for the job.
        text = operator.itemgetter("message")
    for warning in result.get("warnings", ()):
        tell("Warning", warning)
    print(json.dumps(result, allow_nan=False) if as_json else text(_escaped(result)))


def _escaped(value: Any) -> Any:
    """JSON whose text cannot forge lines."""
    if isinstance(value, Mapping):
        return {_escaped(key): _escaped(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escaped, value))
    return printable(value) if isinstance(value, str) else value


@contextlib.contextmanager
def working() -> Iterator[None]:
    """A block for the command's work, which leaves stdout and the result's warnings to `show`.

    What environments and policies print, from any language or child process, goes to stderr.
    """
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    result_logger.disabled = True
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        result_logger.disabled = False
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
