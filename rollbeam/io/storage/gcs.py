"""Google Cloud Storage, through gcsfs."""

import os
from pathlib import Path
from typing import Any

import aiohttp
import gcsfs.core
import gcsfs.retry
import google.auth.exceptions

from rollbeam.errors import describe
from rollbeam.io.storage.client import Client, Failure, Kind, http_failure, http_timeout

RESUMABLE_BYTES = 50 * 2**20


class _NotCancelled(Exception):
    """`recognise` passes over this, and finds the failure of the upload that was to be cancelled."""


class _Interrupted(Exception):
    """Carries a network error past gcsfs, which would try again for half a minute, unseen."""


async def _one_attempt(request: Any, send: Any) -> Any:
    """An aiohttp middleware that turns what may pass into errors that gcsfs leaves to our own retries."""
    resumes = "upload_id" in request.url.query
    cancels = request.method == "DELETE" and resumes
    # So an object with `Content-Encoding: gzip` comes as it is stored, in the size that is listed.
    request.headers["Accept-Encoding"] = "gzip" if request.url.query.get("alt") == "media" else "identity"
    try:
        reply = await send(request)
        await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        if not cancels:
            raise _Interrupted from error
    else:
        # An upload that the store has lost must start again, and so must a request with a token just renewed.
        passes = reply.status == 410 or (reply.status == 404 and resumes)
        passes |= reply.status == 401 and b"Invalid Credentials" in await reply.read()
        failure = http_failure(reply.status, reply.reason or "", Kind.TRANSIENT if passes else None)
        if not cancels and failure.kind is Kind.TRANSIENT:  # Of these, gcsfs would take 499 for success.
            raise failure
        if not cancels or reply.status == 499:
            return reply
    raise _NotCancelled


class GcsClient(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        session = {
            "middlewares": [_one_attempt],
            "auto_decompress": False,
            **(options.get("session_kwargs") or {}),
        }
        ours: dict[str, Any] = {"version_aware": False, "session_kwargs": session}
        self._finds_credentials = options.get("token") is None
        if self._finds_credentials and (project := options.get("project")):
            # gcsfs would pass over the credentials of any other project. Ours only says who pays.
            ours |= {"project": ""} | (
                {"requester_pays": project} if options.get("requester_pays") is True else {}
            )
        super().__init__(gcsfs.core.GCSFileSystem(**{"requests_timeout": http_timeout()} | options | ours))

    def explain(self, error: Exception, since: BaseException | None) -> Failure:
        """Without credentials, gcsfs goes on as an anonymous caller. They may have been found by now."""
        failure, credentials = super().explain(error, since), self.filesystem.credentials
        if (
            failure.kind is not Kind.DENIED
            or not self._finds_credentials
            or credentials.credentials is not None
        ):
            return failure
        credentials.connect()
        if credentials.credentials is not None:
            return Failure(Kind.TRANSIENT, str(failure))
        return Failure(Kind.DENIED, f"no credentials were found, so the request was anonymous: {failure}")

    def put(self, url: str, data: bytes, if_absent: bool, timeout: float | None) -> None:
        mode = "create" if if_absent else "overwrite"
        # gcsfs ends a multipart body with a bare line feed, so a last "\r" would be read as part of that.
        chunk = min(len(data), RESUMABLE_BYTES) if data.endswith(b"\r") else RESUMABLE_BYTES
        self.call("pipe_file", self.path(url), data, mode=mode, chunksize=chunk, timeout=timeout)

    def upload(self, url: str, finished: str, timeout: float | None) -> None:
        if os.path.getsize(finished) < RESUMABLE_BYTES:
            self.put(url, Path(finished).read_bytes(), False, timeout)
        else:
            self.call("put_file", finished, self.path(url), chunksize=RESUMABLE_BYTES, timeout=timeout)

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
        # gcsfs turns some statuses into other errors, which have no errno.
        if isinstance(error, OSError) and error.errno is None:
            if isinstance(error, FileNotFoundError):
                return http_failure(404, "Not Found")
            if isinstance(error, FileExistsError):
                return http_failure(412, "Precondition Failed")
            if str(error).startswith("Forbidden"):
                return http_failure(403, str(error).partition("\n")[2] or "Forbidden")
        return None
