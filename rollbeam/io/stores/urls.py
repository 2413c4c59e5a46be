"""URLs. All that follows the bucket is the key, letter for letter."""

import re
from typing import NamedTuple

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
_AZURE_HOST = re.compile(r"([\w$-]+)@([a-z0-9]+)\.(?:dfs|blob)\.core\.windows\.net")
_BUCKET = re.compile(r"[\w$][\w.-]*")
_SIGNED = re.compile(r"[?&](?:sig|signature|x-amz-signature|x-goog-signature|access_token)=", re.IGNORECASE)


class Address(NamedTuple):
    cloud: str
    account: str | None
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
        return Address("azure", named[2], named[1], key)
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
