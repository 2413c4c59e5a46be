"""Recognising credentials, and keeping them out of stored arguments and of the clients' messages."""

import functools
import logging
import os
import re
import traceback
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"
# Anything shorter is no credential, and hiding it would garble ordinary words.
_SHORTEST = 4
_SECRET_NAME = re.compile(r"key|secret|token|password|credential|authorization|username", re.IGNORECASE)
# Narrower, for a user's own arguments: `max_tokens` is no secret.
_SECRET_ARGUMENT = re.compile(
    r"secret|passw|passphrase|credential|(token|apikey|accesskey|(^|[_.-])(key|auth))$", re.IGNORECASE
)
_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_SAS_TOKEN"),
    *("AZURE_STORAGE_CLIENT_SECRET", "AZURE_CLIENT_SECRET", "AZURE_PASSWORD"),
)
_GCSFS_METHODS = ("anon", "cloud", "cache", "browser", "google_default")
# For credentials that a client fetches itself, and those inside a longer setting.
_SHAPES = (
    re.compile(r"(?<=://)([^/\s:@]*:[^\s@]+)(?=@)"),
    re.compile(r"\b(?:Bearer |SharedKey |Credential=)([^\s'\",]{8,})"),
    re.compile(
        r"(?:\bsig|(?<!access)signature|accountkey|accesskey(?:id)?|private_key|secret|password|token)"
        r"(?:[=:>]|['\"] ?: ?b?['\"])([^\s'\"&;,<]+)",
        re.IGNORECASE,
    ),
)
_CLIENT_LOGGERS = frozenset(
    {"adlfs", "aiobotocore", "aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "msal", "s3fs"}
    | {"oauthlib", "requests_oauthlib", "urllib3"}
)
_known: tuple[str, ...] = ()


def remember_secrets(options: Mapping[str, Any]) -> None:
    """From now on, hide the credentials in `options` and the environment."""
    global _known
    found = set(_secrets_in([options, {name: os.environ.get(name) for name in _VARIABLES}], False))
    found |= {urllib.parse.unquote(secret) for secret in found}
    found |= {urllib.parse.quote(secret, safe=safe) for secret in found for safe in ("", "/")}
    usable = {secret for secret in found if len(secret) >= _SHORTEST and secret not in _GCSFS_METHODS}
    _known = tuple(sorted(usable.union(_known), key=len, reverse=True))
    _guard_client_loggers()


def without_secrets(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, HIDDEN)
    for shape in _SHAPES:
        text = shape.sub(lambda match: match[0].removesuffix(match[1]) + HIDDEN, text)
    return text


def names_a_secret(argument: object) -> bool:
    return _SECRET_ARGUMENT.search(str(argument)) is not None


def masked(value: Any) -> Any:
    """`value` with whatever lies under a key that names a secret replaced, at any depth."""
    if isinstance(value, Mapping):
        return {key: HIDDEN if names_a_secret(key) else masked(member) for key, member in value.items()}
    return type(value)(map(masked, value)) if type(value) in (list, tuple) else value


def _secrets_in(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets_in(inner, bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets_in(inner, is_secret)
    elif isinstance(value, str):
        if is_secret:
            yield value
        for shape in _SHAPES:
            yield from shape.findall(value)


@functools.cache
def _guard_client_loggers() -> None:
    """A logger's filters miss its children's records, so the records are cleaned as they are made."""
    make = logging.getLogRecordFactory()

    def make_clean(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make(*arguments, **keywords)
        if str(record.name).partition(".")[0] in _CLIENT_LOGGERS:
            try:
                text = record.getMessage()
            except (TypeError, ValueError):  # A client's bad format must not fail its call.
                text = str(record.msg)
            if record.exc_info:
                text += "\n" + "".join(traceback.format_exception(*record.exc_info))
            record.msg, record.args, record.exc_info = without_secrets(text), None, None
        return record

    logging.setLogRecordFactory(make_clean)
