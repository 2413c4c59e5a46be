"""Names and digests for the parts of a run, the same in every process and free of secrets."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollbeam.acting import factory_fingerprint
from rollbeam.episodes.infos import to_json_value

MASK = "***"
_SECRET = re.compile(
    r"secret|passw|passphrase|credential|(token|apikey|accesskey|(^|[_.-])(key|auth))$", re.I
)


class Identified:
    """An object that has worked out its own name and fingerprint."""

    name: str
    fingerprint: bytes


def name_of(source: Any) -> str:
    """An id as it is, and a factory as `package.module:name`."""
    if isinstance(source, str):
        return source
    if isinstance(source, Identified):
        return source.name
    if isinstance(source, functools.partial):
        return f"partial({name_of(source.func)})"
    named = source if hasattr(source, "__qualname__") else type(source)
    return f"{named.__module__}:{named.__qualname__}"


def digest(*values: Any) -> str:
    """A hash of the values. The order of a dict's keys does not matter."""
    # A repr will not do for other objects: it often holds an address.
    described = to_json_value(values, _fingerprint)
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _fingerprint(value: Any) -> str:
    return (
        value.fingerprint if isinstance(value, Identified) else factory_fingerprint.object_digest(value)
    ).hex()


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
