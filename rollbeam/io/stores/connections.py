"""One client for each cloud, set of options and process."""

import importlib
import json
import os
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollbeam.errors import StorageError, describe, require
from rollbeam.io import retry
from rollbeam.io.stores.options import options_for
from rollbeam.io.stores.secrets import remember_secrets, without_secrets
from rollbeam.io.stores.threads import LateExecutor
from rollbeam.io.stores.urls import address_of

if TYPE_CHECKING:
    from rollbeam.io.stores.client import Client

_LIBRARIES = {"gcs": ("gcsfs", "GcsClient"), "s3": ("s3fs", "S3Client"), "azure": ("adlfs", "AzureClient")}
_clients: dict[tuple[object, ...], "Client"] = {}
_inherited: list["Client"] = []
_lock = threading.Lock()


def client_for(url: str, given: Mapping[str, Any]) -> "Client":
    cloud, account, _, _ = address_of(url)
    options = options_for(cloud, given)
    key = (cloud, account, retry.TIMEOUT_SECONDS, json.dumps(options, sort_keys=True, default=repr))
    with _lock:
        if key not in _clients:
            _clients[key] = _connect(url, options)
        return _clients[key]


def _connect(url: str, options: dict[str, Any]) -> "Client":
    cloud, account, _, _ = address_of(url)
    library, name = _LIBRARIES[cloud]
    require(library, extra=cloud, purpose=f"{url.partition('://')[0]}://")
    make = getattr(importlib.import_module(f"rollbeam.io.stores.{cloud}"), name)
    remember_secrets(options)
    options = options | {"use_listings_cache": False, "skip_instance_cache": True}
    try:
        client: Client = make(options, account) if cloud == "azure" else make(options)
    except Exception as error:
        cause = without_secrets(describe(error))
    else:
        # Host names are looked up on the loop's pool, also when a recorder writes its tail at exit.
        client.filesystem.loop.set_default_executor(LateExecutor())
        return client
    # Outside the handler, so that no traceback shows the client's own error.
    raise StorageError(f"cannot connect ({cause})", "Check the credentials and storage options.", place=url)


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


os.register_at_fork(after_in_child=_forget_clients)
# The first finalizer registers the exit handler that closes the clients. Making it now puts that handler
# after those of our callers, which may still have rows to write.
weakref.finalize(_connect, lambda: None)
