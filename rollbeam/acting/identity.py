"""Names and digests for the parts of a run, the same in every process and free of secrets."""

import functools
import hashlib
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from rollbeam.episodes.infos import to_json_value
from rollbeam.errors import UsageError, describe

MASK = "***"
_SECRET = re.compile(
    r"secret|passw|passphrase|credential|(token|apikey|accesskey|(^|[_.-])(key|auth))$", re.I
)


def name_of(source: Any) -> str:
    """An id as it is, and a factory as `package.module:name`."""
    if isinstance(source, str):
        return source
    if isinstance(source, functools.partial):
        return f"partial({name_of(source.func)})"
    named = source if hasattr(source, "__qualname__") else type(source)
    return f"{named.__module__}:{named.__qualname__}"


def digest(*values: Any) -> str:
    """A hash of the values. The order of a dict's keys does not matter."""
    text = json.dumps(to_json_value(values, _identity), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _identity(value: Any) -> Any:
    # A repr will not do: it often holds an address.
    if isinstance(value, functools.partial):
        return digest(value.func, value.args, value.keywords)
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, CodeType):
        return digest(value.co_code, value.co_consts, value.co_names)
    if isinstance(value, FunctionType) and "<" in value.__qualname__:  # Lambdas and closures share names.
        captured = [cell.cell_contents for cell in value.__closure__ or () if cell.cell_contents is not value]
        return digest(name_of(value), value.__code__, value.__defaults__, value.__kwdefaults__, captured)
    if isinstance(value, FunctionType | type):
        return name_of(value)
    try:
        return hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()
    except Exception as error:
        raise UsageError(
            f"a {type(value).__name__} cannot be sent to workers ({describe(error)}). "
            "Build it inside an environment factory instead."
        ) from error


def masked(value: Any) -> Any:
    """`value` with whatever lies under a key that looks like a secret replaced, at any depth."""
    if isinstance(value, Mapping):
        return {key: MASK if _SECRET.search(str(key)) else masked(member) for key, member in value.items()}
    return type(value)(map(masked, value)) if type(value) in (list, tuple) else value


def without_secrets(text: str, kwargs: Mapping[str, Any]) -> str:
    for secret in _secrets(kwargs, False):
        text = text.replace(secret, MASK)
    return text


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _secrets(member, secret or bool(_SECRET.search(str(key))))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _secrets(member, secret)
    elif secret and isinstance(value, str) and value:
        yield value
