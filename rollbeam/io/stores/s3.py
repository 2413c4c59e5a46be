"""Amazon S3 and its look-alikes, through s3fs."""

from typing import Any

import botocore.exceptions
import s3fs

from rollbeam.errors import describe
from rollbeam.io import retry
from rollbeam.io.stores.client import Client, Failure, Kind, Page, http_failure, range_header
from rollbeam.io.stores.contract import Listed
from rollbeam.io.stores.threads import CALLS_AT_ONCE

LARGEST_SINGLE_COPY = 5 * 2**30
# These come with a 4xx status, or in the body of a 200 reply to a copy.
_TRANSIENT_CODES = {
    *("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody", "BadDigest"),
    *("InternalError", "SlowDown", "ServiceUnavailable", "NoSuchUpload", "XAmzContentSHA256Mismatch"),
}
_NO_CREDENTIALS = (botocore.exceptions.NoCredentialsError, botocore.exceptions.PartialCredentialsError)


class _FileSystem(s3fs.S3FileSystem):
    retries = 1

    def split_path(self, path: str) -> tuple[str, str, None]:
        bucket, _, key = path.partition("/")
        return bucket, key, None


class S3Client(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        config = {
            "retries": {"total_max_attempts": 1},
            "connect_timeout": retry.CONNECT_TIMEOUT_SECONDS,
            "read_timeout": retry.TIMEOUT_SECONDS,
            "max_pool_connections": CALLS_AT_ONCE,
            **(options.get("config_kwargs") or {}),
        }
        self.filesystem = _FileSystem(**options | {"config_kwargs": config})
        self._call = self.filesystem._call_s3

    async def stat(self, bucket: str, key: str) -> Listed:
        reply = await self._call("head_object", Bucket=bucket, Key=key)
        return _listed(reply | {"Key": key, "Size": reply["ContentLength"]})

    async def read(self, bucket: str, key: str, span: range | None) -> bytes:
        part = {"Range": range_header(span)} if span else {}
        body = (await self._call("get_object", Bucket=bucket, Key=key, **part))["Body"]
        try:
            return bytes(await body.read())
        finally:
            body.close()

    async def page(self, bucket: str, prefix: str, deep: bool, limit: int, token: str | None) -> Page:
        more = ({} if deep else {"Delimiter": "/"}) | ({"ContinuationToken": token} if token else {})
        reply = await self._call("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=limit, **more)
        return Page(
            [_listed(item) for item in reply.get("Contents", ())],
            [item["Prefix"] for item in reply.get("CommonPrefixes", ())],
            reply.get("NextContinuationToken"),
        )

    async def put(self, bucket: str, key: str, data: bytes, if_absent: bool) -> None:
        # Always one request, so that the condition and the content cannot come apart.
        condition = {"IfNoneMatch": "*"} if if_absent else {}
        await self._call("put_object", Bucket=bucket, Key=key, Body=data, **condition)

    async def upload(self, bucket: str, key: str, path: str) -> None:
        await self.filesystem._put_file(path, f"{bucket}/{key}", max_concurrency=2)

    async def copy(self, bucket: str, source: Listed, key: str) -> None:
        paths = f"{bucket}/{source.path}", f"{bucket}/{key}"
        if source.size <= LARGEST_SINGLE_COPY:
            await self.filesystem._copy_basic(*paths)
        else:
            await self.filesystem._copy_managed(*paths, source.size)

    async def delete(self, bucket: str, key: str) -> None:
        await self._call("delete_object", Bucket=bucket, Key=key)

    def recognise(self, error: BaseException) -> Failure | None:
        if isinstance(error, botocore.exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            code, message = (error.response.get("Error", {}).get(name) or "" for name in ("Code", "Message"))
            detail = message if code in ("", str(status)) else f"{code}: {message}"
            return http_failure(status, detail, Kind.TRANSIENT if code in _TRANSIENT_CODES else None)
        if isinstance(error, _NO_CREDENTIALS):
            return Failure(Kind.NO_CREDENTIALS, describe(error))
        if isinstance(
            error, botocore.exceptions.IncompleteReadError | botocore.exceptions.FlexibleChecksumError
        ):
            return Failure(Kind.TRANSIENT, describe(error))
        return None


def _listed(item: dict[str, Any]) -> Listed:
    modified = item["LastModified"].timestamp()
    return Listed(item["Key"], item["Size"], item.get("ETag", "").strip('"') or str(modified), modified)
