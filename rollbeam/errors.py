"""The errors that Rollbeam raises on purpose. Each message gives the place, the cause and the remedy."""

import importlib
from types import ModuleType


class RollbeamError(Exception):
    """A failure that the message explains in full, so the command line prints no traceback."""


class UsageError(RollbeamError, ValueError):
    """A bad option, environment, policy or destination."""


class DataError(RollbeamError, ValueError):
    """Input that is damaged, contradictory or past a limit."""


class StorageError(RollbeamError):
    """A read or write that failed for good."""


def describe(error: BaseException) -> str:
    """Someone else's exception on one line, for use inside our own message."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {module}, which did not import ({describe(error)}). "
            f"Install the '{extra}' extra: pip install '.[{extra}]' in a clone of Rollbeam."
        ) from error
