"""One client for each cloud, set of options and process."""

import importlib
import json
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollbeam.errors import StorageError, describe, require
from rollbeam.io.concurrency import LateExecutor, at_fork
from rollbeam.io.storage import retry
from rollbeam.io.storage.secrets import remember_secrets, without_secrets
from rollbeam.io.storage.urls import address_of, options_for

if TYPE_CHECKING:
    from rollbeam.io.storage.client import Client

_LIBRARIES = {"gcs": ("gcsfs", "GcsClient"), "s3": ("s3fs", "S3Client"), "azure": ("adlfs", "AzureClient")}
_clients: dict[tuple[object, ...], "Client"] = {}
_inherited: list["Client"] = []
_lock = threading.Lock()


def client_for(url: str, given: Mapping[str, Any]) -> "Client":
    cloud, account, bucket, _ = address_of(url)
    options = options_for(cloud, given)
    key = (
        cloud,
        account if cloud in _LIBRARIES else bucket,
        retry.TIMEOUT_SECONDS,
        json.dumps(options, sort_keys=True, default=repr),
    )
    with _lock:
        if key not in _clients:
            _clients[key] = _connect(url, options)
        return _clients[key]


def _connect(url: str, options: dict[str, Any]) -> "Client":
    cloud = address_of(url).cloud
    if cloud in _LIBRARIES:
        require(_LIBRARIES[cloud][0], extra=cloud, purpose=f"{url.partition('://')[0]}://")
    remember_secrets(options)
    try:
        client = _new_client(url, options | {"use_listings_cache": False, "skip_instance_cache": True})
    except Exception as error:
        cause = without_secrets(describe(error))
    else:
        # Host names are looked up on the loop's pool, also when a recorder writes its tail at exit.
        if client.filesystem.async_impl:
            client.filesystem.loop.set_default_executor(LateExecutor())
        return client
    # Outside the handler, so that no traceback shows the client's own error.
    raise StorageError(f"cannot connect ({cause})", "Check the credentials and storage options.", place=url)


def _new_client(url: str, options: dict[str, Any]) -> "Client":
    import fsspec

    from rollbeam.io.storage.client import HttpClient, OtherClient, http_timeout

    cloud, account, _, _ = address_of(url)
    if cloud in ("http", "https"):
        # A range of a reply that was compressed on the way would not be that range of the file.
        headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
        client = {"trust_env": True, "timeout": http_timeout(), **options.get("client_kwargs", {})}
        return HttpClient(fsspec.filesystem(cloud, **options | {"headers": headers, "client_kwargs": client}))
    if cloud not in _LIBRARIES:
        return OtherClient(fsspec.core.url_to_fs(url, **options)[0])
    make = getattr(importlib.import_module(f"rollbeam.io.storage.{cloud}"), _LIBRARIES[cloud][1])
    made: Client = make(options, account) if cloud == "azure" else make(options)
    return made


def _forget_clients() -> None:
    """A forked child shares its parent's sockets but not its event loop, so it must not use or close them."""
    global _lock
    _lock = threading.Lock()
    filesystems = {id(client.filesystem) for client in _clients.values()}
    _inherited.extend(_clients.values())
    _clients.clear()
    # At exit these would wait for ever on the parent's loop.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (alive := finalizer.peek()) and id(alive[0]) in filesystems:
            finalizer.detach()


at_fork(after_in_child=_forget_clients)
# The first finalizer registers the exit handler that closes the clients. Making it now puts that handler
# after those of our callers, which may still have rows to write.
weakref.finalize(_connect, lambda: None)
