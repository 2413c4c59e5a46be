"""Azure Blob Storage and Data Lake Storage Gen2.

adlfs finds the credentials and makes the Azure library's client, whose documented calls do the work. Its own
methods cut names at a "#", cannot have the library's retries turned off, and do not wait for a copy to end.
"""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Callable
from typing import Any

import adlfs
from azure.core import MatchConditions, exceptions
from fsspec.asyn import sync

from rollbeam.errors import describe
from rollbeam.io.storage import retry
from rollbeam.io.storage.client import Client, Failure, Kind, http_failure
from rollbeam.io.storage.contract import Listed
from rollbeam.io.storage.urls import address_of

# The most that the Azure library sends in one request.
BLOCK_BYTES = 64 * 2**20
COPY_POLL_SECONDS = 0.5
_SOURCE_VERSION = "rollbeam_source"
_KINDS = {
    "BlobAlreadyExists": Kind.EXISTS,
    # Each of these means that another writer was at the same blob, so the next attempt looks again.
    "ConditionNotMet": Kind.TRANSIENT,
    "TargetConditionNotMet": Kind.TRANSIENT,
    "PendingCopyOperation": Kind.TRANSIENT,
    "InvalidBlockList": Kind.TRANSIENT,
}


class AzureClient(Client):
    def __init__(self, options: dict[str, Any], host: str | None) -> None:
        account = host and host.partition(".")[0]
        named = {"account_host": host} | options | {"account_name": account} if account else options
        super().__init__(adlfs.AzureBlobFileSystem(**named))
        self._service = self.filesystem.service_client
        if account and self._service.account_name not in (account, None):
            raise ValueError(f"the connection string is for the account {self._service.account_name}")
        self._once = {
            "retry_total": 0,
            "connection_timeout": options.get("connection_timeout", retry.CONNECT_TIMEOUT_SECONDS),
            "read_timeout": options.get("read_timeout", retry.TIMEOUT_SECONDS),
        }

    def _run(self, request: Callable[..., Any], url: str, *arguments: Any, timeout: float | None) -> Any:
        _, _, bucket, key = address_of(url)
        return sync(self.filesystem.loop, request, bucket, key, *arguments, timeout=timeout)

    def info(self, url: str, timeout: float | None) -> Listed | None:
        found: Listed | None = self._run(self._info, url, timeout=timeout)
        return found and found._replace(path=url)

    def read(self, url: str, span: range | None, timeout: float | None) -> bytes:
        return bytes(self._run(self._read, url, span, timeout=timeout))

    def find(self, url: str, timeout: float | None) -> list[Listed]:
        files, _ = self._run(self._list, url, True, timeout=timeout)
        if not files and (itself := self.info(url, timeout)):
            return [itself]
        return [file._replace(path=f"{url}/{file.path}") for file in files]

    def names(self, url: str, timeout: float | None) -> list[str]:
        files, folders = self._run(self._list, url, False, timeout=timeout)
        return [*folders, *(file.path for file in files)]

    def put(self, url: str, data: bytes, if_absent: bool, timeout: float | None) -> None:
        self._run(self._put, url, data, if_absent, timeout=timeout)

    def upload(self, url: str, finished: str, timeout: float | None) -> None:
        self._run(self._upload, url, finished, timeout=timeout)

    def copy(self, url: str, source: Listed, timeout: float | None) -> None:
        self._run(self._copy, url, source._replace(path=address_of(source.path).key), timeout=timeout)

    def delete(self, url: str, timeout: float | None) -> None:
        self._run(self._delete, url, timeout=timeout)

    async def _properties(self, bucket: str, key: str) -> Any:
        return await self._service.get_blob_client(bucket, key).get_blob_properties(**self._once)

    async def _info(self, bucket: str, key: str) -> Listed | None:
        with contextlib.suppress(exceptions.ResourceNotFoundError):
            if key and _is_whole(blob := await self._properties(bucket, key)):
                return None if _is_folder(blob) else _listed(blob)
        below = self._service.get_container_client(bucket).list_blobs(
            f"{key}/" if key else None, results_per_page=1, **self._once
        )
        if await anext(aiter(below), None) is None and key:
            raise Failure(Kind.MISSING, "no finished file")
        return None

    async def _read(self, bucket: str, key: str, span: range | None) -> bytes:
        part = {"offset": span.start, "length": len(span)} if span else {}
        # A blob with `Content-Encoding: gzip` must come as it is stored, in the size that is listed.
        download = await self._service.get_blob_client(bucket, key).download_blob(
            **part, decompress=False, **self._once
        )
        if not _is_whole(download.properties):
            raise Failure(Kind.MISSING, "not a finished file")
        return bytes(await download.readall())

    async def _list(self, bucket: str, key: str, deep: bool) -> tuple[list[Listed], list[str]]:
        """The files and folders below `key`, by their paths from there."""
        container, prefix = self._service.get_container_client(bucket), key and f"{key}/"
        listing = container.list_blobs if deep else container.walk_blobs
        files, folders = [], []
        async for item in listing(prefix or None, ["metadata", "copy"], **self._once):
            if not hasattr(item, "etag") or _is_folder(item):
                folders.append(item.name.removeprefix(prefix))
            elif _is_whole(item):
                files.append(_listed(item)._replace(path=item.name.removeprefix(prefix)))
        return files, folders

    async def _put(self, bucket: str, key: str, data: bytes, if_absent: bool) -> None:
        blob = self._service.get_blob_client(bucket, key)
        condition = {"match_condition": MatchConditions.IfMissing} if if_absent else {}
        try:
            if len(data) <= BLOCK_BYTES:
                await blob.upload_blob(data, overwrite=not if_absent, **self._once)
                return
            # Racing writers share a blob's uncommitted blocks, so ours get names of their own.
            blocks = {uuid.uuid4().hex: start for start in range(0, len(data), BLOCK_BYTES)}
            for name, start in blocks.items():
                await blob.stage_block(name, data[start : start + BLOCK_BYTES], **self._once)
            await blob.commit_block_list(list(blocks), **condition, **self._once)
        except exceptions.HttpResponseError as error:
            if if_absent and error.status_code == 412:
                raise http_failure(412, "Precondition Failed") from None
            raise

    async def _upload(self, bucket: str, key: str, path: str) -> None:
        blob = self._service.get_blob_client(bucket, key)
        with open(path, "rb") as file:
            await blob.upload_blob(file, length=os.path.getsize(path), overwrite=True, **self._once)

    async def _copy(self, bucket: str, key: str, source: Listed) -> None:
        """Starting a copy empties its target, so one that another mover began is joined, not repeated."""
        try:
            target = await self._properties(bucket, key)
        except exceptions.ResourceNotFoundError:
            target = None
        is_ours = target is not None and target.metadata.get(_SOURCE_VERSION) == source.version
        if is_ours and target.copy.status in (None, "pending", "success"):
            status = target.copy.status or "success"
        else:
            status = await self._start_copy(bucket, source, key, target)
        while status == "pending":
            await asyncio.sleep(COPY_POLL_SECONDS)
            status = (await self._properties(bucket, key)).copy.status
        if status != "success":
            raise Failure(Kind.TRANSIENT, f"the store's copy ended as {status}")
        blob = self._service.get_blob_client(bucket, key)
        if "sig=" in blob.url:  # Until a property is set, the copy shows its source's URL to every reader.
            await blob.set_http_headers(**self._once)

    async def _start_copy(self, bucket: str, source: Listed, key: str, replaced: Any) -> str:
        condition: dict[str, Any] = {"match_condition": MatchConditions.IfMissing}
        if replaced is not None:
            condition = {"match_condition": MatchConditions.IfNotModified, "etag": replaced.etag}
        url = self._service.get_blob_client(bucket, source.path).url
        try:
            started = await self._service.get_blob_client(bucket, key).start_copy_from_url(
                url, metadata={_SOURCE_VERSION: source.version}, **condition, **self._once
            )
        except exceptions.ResourceExistsError:
            raise Failure(Kind.TRANSIENT, "another writer is copying to the same name") from None
        return str(started["copy_status"])

    async def _delete(self, bucket: str, key: str) -> None:
        blob = self._service.get_blob_client(bucket, key)
        await blob.delete_blob(**self._once)

    def recognise(self, error: BaseException) -> Failure | None:
        if isinstance(error, exceptions.IncompleteReadError):
            return Failure(Kind.TRANSIENT, describe(error))
        if isinstance(error, exceptions.HttpResponseError) and (error.status_code or 0) >= 300:
            code = getattr(error, "error_code", None)
            code = getattr(code, "value", code) or ""
            return http_failure(error.status_code or 0, f"{code} {error.reason}", _KINDS.get(code))
        if isinstance(error, exceptions.ClientAuthenticationError):
            return Failure(Kind.DENIED, describe(error))
        return None


def _is_folder(blob: Any) -> bool:
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    return "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))


def _is_whole(blob: Any) -> bool:
    return blob.copy.status in (None, "success")


def _listed(blob: Any) -> Listed:
    return Listed(blob.name, blob.size, blob.etag.strip('"'), blob.last_modified.timestamp())
