"""What Rollbeam shows while it works, in a terminal or a notebook: notices, warnings and progress."""

import contextlib
import logging
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

from rollbeam.errors import RollbeamError, UsageError, option

# The command line prints a result's warnings itself, and turns this logger off.
result_logger = logging.getLogger("rollbeam.results")
# With those that end a line or turn the direction of writing.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text as one line with its control characters escaped, since data must not drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def tell(label: str, message: str) -> None:
    print(f"{label}: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def confirm(plan: str, *, yes: bool, changes: bool) -> None:
    """Unless `yes`, show the plan and ask whether to go ahead with its `changes`, if it has any."""
    if yes:
        return
    if not (_is_notebook() or (sys.stdin is not None and sys.stdin.isatty())):
        raise UsageError(f"{plan} Nothing was changed, as nobody can be asked", f"Add {option('yes', True)}.")
    if changes:
        print(f"{printable(plan)} Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        with contextlib.suppress(EOFError):
            if input().strip().lower() in ("y", "yes"):
                return
        raise RollbeamError("nothing was changed.")


def log_warnings(result: dict[str, Any]) -> dict[str, Any]:
    """Log a result's warnings, so that a caller who drops it still sees them, and return it."""
    for warning in result.get("warnings", ()):
        result_logger.warning("%s", printable(warning))
    for policy in result.get("policies", ()):
        for warning in policy["warnings"]:
            result_logger.warning("%s: %s", policy["name"], printable(warning))
    return result


class Progress:
    """Shows progress within its `with` block, as a bar in a terminal or a line in a notebook.

    `notice` is a label and a message to tell when the work begins, and so after its checks have passed.
    """

    def __init__(self, notice: tuple[str, str] | None = None) -> None:
        self.unit, self._notice = "", notice
        self._total: int | None = None
        self._done: Callable[[], int] = int
        self._draw: Callable[[], None] | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if _is_notebook():
            self._draw = self._notebook_line()
        elif sys.stderr is not None and sys.stderr.isatty():
            self._draw = self._terminal_bar()
        if self._draw is not None:
            finished = threading.Event()
            (follower := threading.Thread(target=self._follow, args=(finished,), daemon=True)).start()
            self._stack.callback(self._draw)
            self._stack.callback(follower.join)
            self._stack.callback(finished.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def is_shown(self) -> bool:
        return self._draw is not None

    @property
    def text(self) -> str:
        return f"{self._done():,}{f' of {self._total:,}' if self._total else ''} {self.unit}"

    def begin(self, unit: str, total: int | None, done: Callable[[], int]) -> None:
        """A phase begins, in which `done()` will rise towards `total`."""
        if self._notice is not None:
            tell(*self._notice)
        self.unit, self._total, self._done, self._notice = unit, total, done, None

    def _follow(self, finished: threading.Event) -> None:
        while not finished.wait(0.2) and self._draw is not None:
            self._draw()

    def _notebook_line(self) -> Callable[[], None]:
        from IPython.display import Pretty, display

        # Made on the caller's thread, so that it appears under the caller's cell.
        line = display(Pretty(""), display_id=True)
        return lambda: line.update(Pretty(self.text if self.unit else ""))

    def _terminal_bar(self) -> Callable[[], None]:
        from rich import progress as rich
        from rich.console import Console

        columns = rich.BarColumn(), "{task.description}", rich.TimeElapsedColumn(), rich.TimeRemainingColumn()
        bars = rich.Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
        self._stack.enter_context(bars)
        tasks: dict[object, Any] = {}

        def draw() -> None:
            if self.unit:
                if (phase := self._done) not in tasks:
                    for earlier in tasks.values():
                        bars.update(earlier, visible=False)
                    tasks[phase] = bars.add_task("", total=self._total)
                bars.update(tasks[phase], completed=phase(), description=self.text, refresh=True)

        return draw
