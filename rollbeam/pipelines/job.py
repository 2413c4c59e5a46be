"""What a job is. Each command is written once in these terms, and any executor can run it.

A job is a series of phases that share one state. A phase plans work items from the state, workers process
the items in parallel, and the phase finishes by putting their receipts into the state:

    start -> (plan -> process -> finish) for each phase -> result

The state, the items and the receipts may all be pickled, and none of them holds rows. A runner may repeat
any of these calls, so each must be safe to repeat.
"""

import abc
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.writer import Receipt, StagingWriter


@dataclass(kw_only=True)
class State:
    """A job's state between its phases. Each job adds fields of its own.

    Attributes:
        outdated: Another writer or a changed source has overtaken the plan. The local executor then plans
            again from the first phase. A graph cannot, so the result asks for another run.
        output: Once this is set, the remaining phases are passed over.
    """

    outdated: bool = False
    output: Any = None


S = TypeVar("S", bound=State)


class Monitor:
    """Hears of a worker's progress. Each executor passes on what it can show."""

    def advance(self, amount: int) -> None:
        """So many more of the phase's units are done."""

    def writing(self, writer: StagingWriter) -> contextlib.AbstractContextManager[None]:
        """A block in which rows are written."""
        return contextlib.nullcontext()

    def wrote(self, receipt: Receipt) -> None:
        """The receipt's files are staged."""


class Worker(Protocol):
    """Processes some of a phase's items. It ends with one call of `finish`, or of `discard` on failure."""

    def process(self, item: Any) -> None: ...

    def finish(self) -> list[Any]:
        """The receipts for all that was processed."""

    def discard(self) -> None: ...


class Mapper:
    """A worker whose receipts are a function's results, one for each item."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self._receipts = function, list[Any]()

    def process(self, item: Any) -> None:
        self._receipts.append(self._function(item))

    def finish(self) -> list[Any]:
        return self._receipts

    def discard(self) -> None:
        pass


class Phase(abc.ABC, Generic[S]):
    """One parallel step of a job.

    Attributes:
        commits: Whether `finish` makes its receipts last. The local executor then works in rounds and calls
            it after each, so that a run that is killed loses little.
    """

    commits: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """For the labels of a graph's steps."""
        return type(self).__name__

    @abc.abstractmethod
    def plan(self, state: S) -> Sequence[Any]:
        """The work items, in order."""

    @abc.abstractmethod
    def worker(self, monitor: Monitor) -> Worker: ...

    @abc.abstractmethod
    def finish(self, state: S, receipts: list[Any]) -> None:
        """Update the state from the workers' receipts, which come in any order."""

    @abc.abstractmethod
    def amount(self, items: Sequence[Any]) -> tuple[str, int | None]:
        """The unit in which workers report progress, and how many the items come to, if that is known."""

    def may_stop_after(self, item: Any) -> bool:
        """Whether a round may end with this item."""
        return True

    def merge(self, receipts: list[Any]) -> list[Any]:
        """Fewer receipts that say the same, for a graph to collect. It leaves those given unchanged."""
        return receipts

    def digest(self, items: Sequence[Any]) -> str:
        """Tells plans apart, if planning again can give other items."""
        return ""

    def has_committed(self, state: S) -> bool:
        """Whether an earlier attempt at `finish` has landed, so that the receipts no longer matter."""
        return False


class Job(abc.ABC, Generic[S]):
    """A command's work. Making one touches no storage, so a template's launcher can do it."""

    @property
    @abc.abstractmethod
    def phases(self) -> Sequence[Phase[Any]]: ...

    @abc.abstractmethod
    def start(self, run: str | None) -> S:
        """Check what can be checked before any work. `run` names a run whose steps may be repeated."""

    @abc.abstractmethod
    def result(self, state: S) -> Json:
        """The command's JSON."""

    def abort(self, error: BaseException) -> None:
        """Clear up after a local run that has failed. It may raise an error that says more."""
