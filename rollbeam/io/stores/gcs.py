"""Google Cloud Storage, through gcsfs."""

import contextlib
import datetime
import inspect
import os
from pathlib import Path
from typing import Any

import aiohttp
import gcsfs.core
import gcsfs.retry
import google.auth.exceptions

from rollbeam.errors import describe
from rollbeam.io import retry
from rollbeam.io.stores.client import Client, Failure, Kind, Page, http_failure, range_header
from rollbeam.io.stores.contract import Listed

RESUMABLE_BYTES = 50 * 2**20
_request_once = inspect.unwrap(gcsfs.core.GCSFileSystem._request)


class _FileSystem(gcsfs.core.GCSFileSystem):
    async def _request(self, method: str, path: str, *arguments: Any, **keywords: Any) -> Any:
        if method == "DELETE" and path.startswith("http"):
            # Cancelling a failed upload: that failure is the one to tell, and the session expires anyway.
            with contextlib.suppress(Exception):
                return await _request_once(self, method, path, *arguments, **keywords)
            return 499, {}, None, b""
        reply = await _request_once(self, method, path, *arguments, **keywords)
        if reply[0] == 499:  # gcsfs takes it for success.
            raise http_failure(499, "Client Closed Request")
        return reply


class GcsClient(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        timeout = aiohttp.ClientTimeout(
            sock_connect=retry.CONNECT_TIMEOUT_SECONDS, sock_read=retry.TIMEOUT_SECONDS
        )
        self.filesystem = _FileSystem(**{"requests_timeout": timeout} | options | {"version_aware": False})
        self._call = self.filesystem._call

    async def stat(self, bucket: str, key: str) -> Listed:
        return _listed(await self._call("GET", "b/{}/o/{}", bucket, key, json_out=True))

    async def read(self, bucket: str, key: str, span: range | None) -> bytes:
        headers = {"Range": range_header(span)} if span else {}
        return bytes((await self._call("GET", self.filesystem.url(f"{bucket}/{key}"), headers=headers))[1])

    async def page(self, bucket: str, prefix: str, deep: bool, limit: int, token: str | None) -> Page:
        query = {"prefix": prefix or None, "delimiter": None if deep else "/", "pageToken": token}
        reply = await self._call("GET", "b/{}/o", bucket, maxResults=limit, json_out=True, **query)
        files = [_listed(item) for item in reply.get("items", ())]
        return Page(files, reply.get("prefixes", []), reply.get("nextPageToken"))

    async def put(self, bucket: str, key: str, data: bytes, if_absent: bool) -> None:
        mode = "create" if if_absent else "overwrite"
        # gcsfs ends a multipart body with a bare line feed, so a last "\r" would be read as part of that.
        chunk = min(len(data), RESUMABLE_BYTES) if data.endswith(b"\r") else RESUMABLE_BYTES
        await self.filesystem._pipe_file(f"{bucket}/{key}", data, mode=mode, chunksize=chunk)

    async def upload(self, bucket: str, key: str, path: str) -> None:
        if os.path.getsize(path) < RESUMABLE_BYTES:
            await self.put(bucket, key, Path(path).read_bytes(), if_absent=False)
        else:
            await self.filesystem._put_file(path, f"{bucket}/{key}", chunksize=RESUMABLE_BYTES)

    async def copy(self, bucket: str, source: Listed, key: str) -> None:
        await self.filesystem._cp_file(f"{bucket}/{source.path}", f"{bucket}/{key}")

    async def delete(self, bucket: str, key: str) -> None:
        await self._call("DELETE", "b/{}/o/{}", bucket, key)

    def recognise(self, error: BaseException) -> Failure | None:
        if isinstance(error, gcsfs.retry.HttpError):
            # A token that could not be renewed is reported as a 401, also when the cause will pass.
            passing = getattr(error.__cause__, "retryable", False)
            detail = str(error.message).removesuffix(f", {error.code}")
            return http_failure(error.code or 0, detail, Kind.TRANSIENT if passing else None)
        if isinstance(error, google.auth.exceptions.TransportError):
            return Failure(Kind.UNREACHABLE, describe(error))
        if isinstance(error, google.auth.exceptions.GoogleAuthError):
            return Failure(Kind.DENIED, describe(error))
        if isinstance(error, gcsfs.retry.ChecksumError):
            return Failure(Kind.TRANSIENT, describe(error))
        # gcsfs turns four statuses into other errors, which have no errno.
        if isinstance(error, OSError) and error.errno is None:
            if isinstance(error, FileNotFoundError):
                return http_failure(404, "Not Found")
            if isinstance(error, FileExistsError):
                return http_failure(412, "Precondition Failed")
            if str(error).startswith("Forbidden"):
                return http_failure(403, str(error).partition("\n")[2] or "Forbidden")
            if type(error).__name__ == "ProxyError":
                return http_failure(502, "Bad Gateway")
        return None


def _listed(item: dict[str, Any]) -> Listed:
    modified = datetime.datetime.fromisoformat(item["updated"]).timestamp()
    return Listed(item["name"], int(item["size"]), str(item["generation"]), modified)
