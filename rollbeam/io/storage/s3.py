"""Amazon S3 and its look-alikes, through s3fs."""

from typing import Any

import botocore.exceptions
import s3fs

from rollbeam.errors import describe
from rollbeam.io.concurrency import CALLS_AT_ONCE
from rollbeam.io.storage import retry
from rollbeam.io.storage.client import Client, Failure, Kind, http_failure

# These come with a 4xx status, or in the body of a 200 reply to a copy.
_TRANSIENT_CODES = {
    *("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody", "BadDigest"),
    *("InternalError", "SlowDown", "ServiceUnavailable", "NoSuchUpload", "XAmzContentSHA256Mismatch"),
    *("Throttling", "ThrottlingException", "RequestThrottled", "RequestTimeoutException"),
    "PriorRequestNotComplete",
}
_KINDS = dict.fromkeys(_TRANSIENT_CODES, Kind.TRANSIENT) | dict.fromkeys(
    ("ExpiredToken", "InvalidToken"), Kind.DENIED
)
_NO_CREDENTIALS = (botocore.exceptions.NoCredentialsError, botocore.exceptions.PartialCredentialsError)


class _FileSystem(s3fs.S3FileSystem):
    retries = 1

    def split_path(self, path: str) -> tuple[str, str, None]:
        """A key may hold "?versionId=" like any other text."""
        bucket, _, key = path.partition("/")
        return bucket, key, None


class S3Client(Client):
    lists_parent = True

    def __init__(self, options: dict[str, Any]) -> None:
        config = {
            "retries": {"total_max_attempts": 1},
            "connect_timeout": retry.CONNECT_TIMEOUT_SECONDS,
            "read_timeout": retry.TIMEOUT_SECONDS,
            "max_pool_connections": CALLS_AT_ONCE,
            **(options.get("config_kwargs") or {}),
        }
        # With more than one connection a file, s3fs would look each file up before reading it.
        super().__init__(_FileSystem(**{"max_concurrency": 1} | options | {"config_kwargs": config}))

    def upload(self, url: str, finished: str, timeout: float | None) -> None:
        self.call("put_file", finished, self.path(url), max_concurrency=2, timeout=timeout)

    def recognise(self, error: BaseException) -> Failure | None:
        if isinstance(error, botocore.exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            code, message = (error.response.get("Error", {}).get(name) or "" for name in ("Code", "Message"))
            detail = message if code in ("", str(status)) else f"{code}: {message}"
            return http_failure(status, detail, _KINDS.get(code))
        if isinstance(error, _NO_CREDENTIALS):
            return Failure(Kind.NO_CREDENTIALS, describe(error))
        if isinstance(
            error, botocore.exceptions.IncompleteReadError | botocore.exceptions.FlexibleChecksumError
        ):
            return Failure(Kind.TRANSIENT, describe(error))
        return None
