"""The errors that Rollbeam raises on purpose, and how their messages name options."""

import contextlib
import contextvars
import importlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, ClassVar, TypeAlias


class RollbeamError(Exception):
    """A problem that its message explains in full, so the command line prints no traceback.

    Another error can be given as the cause. Its fields are then taken over, with `place` before its own.

    Attributes:
        code: The kind of problem, for programs to tell them apart.
        place: The file, record or option concerned. It may be empty, like `remedy`.
        cause: What is wrong there.
        remedy: What to do about it.
    """

    code: ClassVar[str] = "failed"
    # Beam would otherwise raise a copy that has the step's name in its message, and none of the fields.
    _tagged_with_step = True

    def __init__(self, cause: str | Exception, remedy: str = "", *, place: object = "") -> None:
        places = [str(place)]
        if isinstance(cause, RollbeamError):
            places.append(cause.place)
            remedy, cause = _sentences(cause.remedy, remedy), cause.cause
        self.place: str = ": ".join(filter(None, places))
        self.cause: str = str(cause)
        self.remedy: str = remedy
        super().__init__(_sentences(": ".join(filter(None, (self.place, self.cause))), remedy))

    def add_remedy(self, more: str) -> None:
        self.args, self.remedy = (_sentences(str(self), more),), _sentences(self.remedy, more)


class UsageError(RollbeamError, ValueError):
    """A bad option, environment, policy or destination."""

    code = "bad_usage"


class DataError(RollbeamError, ValueError):
    """Input that is damaged, contradictory or past a limit."""

    code = "bad_data"


class Incomplete(DataError):
    """A conversion that left some sources unread. `summary` says what it did with the others."""

    code = "incomplete"
    summary: dict[str, Any]


class StorageError(RollbeamError):
    """A read or write that failed for good."""

    code = "storage_failed"


def _sentences(first: str, second: str) -> str:
    if not (first and second):
        return first or second
    return f"{first} {second}" if first.endswith((".", "?")) else f"{first}. {second}"


def describe(error: BaseException) -> str:
    """Someone else's exception on one line, for use inside our own message."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@contextlib.contextmanager
def temporary_space(purpose: str, remedy: str = "") -> Iterator[None]:
    """Explains a failure to use a temporary file. `purpose` follows the word "cannot"."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot {purpose} ({describe(error)})",
            _sentences("Free space there, or point TMPDIR elsewhere.", remedy),
            place=tempfile.gettempdir(),
        ) from error


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {module}, which did not import ({describe(error)})",
            f"Install the '{extra}' extra: pip install '.[{extra}]' in a clone of Rollbeam.",
        ) from error


# Spells an option, given its Python keyword and a value or None, as one front end takes it.
Wording: TypeAlias = Callable[[str, object], str]


def as_keyword(name: str, value: object) -> str:
    if value is None:
        return f"`{name}`"
    return f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str | dict) else value}"


wording: contextvars.ContextVar[Wording] = contextvars.ContextVar("wording", default=as_keyword)


@contextlib.contextmanager
def worded(how: Wording) -> Iterator[None]:
    """Within the block, messages spell options in this way."""
    token = wording.set(how)
    try:
        yield
    finally:
        wording.reset(token)


def option(name: str, value: object = None) -> str:
    """An option for a message: `on_error="skip"` in Python, and `--on-error skip` on the command line."""
    return wording.get()(name, value)


def as_dict(value: object, name: str) -> dict[str, Any]:
    """The value of an option that takes a dict with text for keys, or None for an empty one."""
    given = {} if value is None else value
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise UsageError(f"{option(name)} is a {type(value).__name__}", "Give a dict with text for keys.")
    return dict(given)


def mapped(ours: str, theirs: str = "COLUMN") -> str:
    """The option that says where a table keeps one of our columns."""
    return option("mapping", {ours: theirs})
