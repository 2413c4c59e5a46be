"""Parsing URLs, and choosing the storage options that apply to each store."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rollbeam.errors import UsageError, option

# The values are also the names of the extras that install each client.
CLOUDS = {
    "gs": "gcs",
    "gcs": "gcs",
    "s3": "s3",
    "s3a": "s3",
    "abfs": "azure",
    "abfss": "azure",
    "az": "azure",
}
_AZURE_HOST = re.compile(
    r"([\w$-]+)@([a-z0-9]+)\.(?:dfs|blob)\."
    r"(core\.(?:windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)|fabric\.microsoft\.com)"
)
_ACCESS_POINT = r"arn:aws[a-z-]*:s3:[a-z0-9-]*:\d{12}:accesspoint"
_BUCKET = re.compile(rf"(?:{_ACCESS_POINT}:)?[\w$][\w.-]*")
_SIGNED = re.compile(r"[?&](?:sig|signature|x-amz-signature|x-goog-signature|access_token)=", re.IGNORECASE)
VARIABLE = "ROLLBEAM_STORAGE_OPTIONS"
_SECTIONS = CLOUDS | {"azure": "azure"}
_EXAMPLE = """Write it like '{"s3": {"endpoint_url": "https://HOST"}}'."""


class Address(NamedTuple):
    cloud: str
    account: str | None  # The host of an Azure account's blobs.
    bucket: str
    key: str


def other_protocols() -> list[str]:
    """The protocols that fsspec knows, of which all but the clouds' are only read."""
    import fsspec

    return list(fsspec.available_protocols())


def address_of(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if CLOUDS.get(scheme) == "azure" and (named := _AZURE_HOST.fullmatch(bucket)):
        return Address("azure", f"{named[2]}.blob.{named[3]}", named[1], key)
    return Address(CLOUDS.get(scheme, scheme), None, bucket, key)


def checked_url(scheme: str, rest: str) -> str:
    """The URL in its usual form. Errors never repeat it, since it may hold a secret."""
    scheme = scheme.lower()
    if not rest.strip("/") or (scheme not in CLOUDS and scheme not in other_protocols()):
        raise UsageError(
            "this is no URL that can be read",
            "Give a local path, a bucket under gs://, s3://, abfs:// or az://, or another of fsspec's URLs.",
            place=f"{scheme}://",
        )
    # AWS takes a colon there too, and the bucket is then the URL's first part like any other.
    rest = re.sub(rf"^({_ACCESS_POINT})/", r"\1:", rest)
    url = f"{scheme}://{rest.strip('/')}"
    if _SIGNED.search(url):
        raise UsageError(
            "the URL holds a signature, which would be logged", _use_options(), place=f"{scheme}://"
        )
    if scheme not in CLOUDS:
        if re.match(r"[^/]*:(?!\d+(/|$)).*@", rest) or (
            scheme.startswith("http") and "@" in address_of(url).bucket
        ):
            raise UsageError(
                "the URL holds a password, which would be logged", _use_options(), place=f"{scheme}://"
            )
    elif not _BUCKET.fullmatch(address_of(url).bucket):
        forms = f"{scheme}://BUCKET/FOLDER"
        if CLOUDS[scheme] == "azure":
            forms = f"{scheme}://CONTAINER/FOLDER or {scheme}://CONTAINER@ACCOUNT.dfs.core.windows.net/FOLDER"
        raise UsageError(
            "the URL must start with a bucket's name, and no password or port",
            f"Write {forms}. {_use_options()}",
            place=f"{scheme}://",
        )
    return url


def _use_options() -> str:
    return f"Put credentials in ROLLBEAM_STORAGE_OPTIONS or {option('storage_options')}."


def options_for(cloud: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The client's keywords. `given` wins over the environment, and a scheme's section over the flat form."""
    return _chosen(cloud, _from_environment(), VARIABLE) | _chosen(cloud, given, "storage options")


def _chosen(cloud: str, options: Mapping[str, Any], place: str) -> dict[str, Any]:
    protocols = [*_SECTIONS, *other_protocols()]
    sections = {
        name
        for name, value in options.items()
        if name in _SECTIONS or (name in protocols and isinstance(value, Mapping))
    }
    # The flat form is for the clouds alone, or a cloud's token might be sent to some other server.
    chosen = {name: value for name, value in options.items() if name not in sections and cloud in _SECTIONS}
    for name, section in options.items():
        if _SECTIONS.get(name, name) == cloud:
            if not isinstance(section, Mapping):
                raise UsageError(f"{name!r} must hold an object", _EXAMPLE, place=place)
            chosen.update(section)
    return chosen


def _from_environment() -> dict[str, Any]:
    try:
        options = json.loads(os.environ.get(VARIABLE, "").strip() or "{}")
    except json.JSONDecodeError as error:
        problem = f"is not JSON ({error.msg} at character {error.pos})"
    else:
        if isinstance(options, dict):
            return options
        problem = "must be a JSON object"
    # Outside the handler, because the decoder's error carries the whole text.
    raise UsageError(f"{VARIABLE} {problem}", _EXAMPLE)
