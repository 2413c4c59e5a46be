"""What is particular to one cloud, or to using several."""

import base64
import json
import subprocess
import sys

import pytest

from rollbeam.errors import StorageError, UsageError
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.storage.location import Location
from rollbeam.io.storage.urls import options_for
from tests.support import servers
from tests.support.cli import environment, stored_rows
from tests.support.datasets import episodes, write

pytestmark = pytest.mark.usefixtures("quick_retries")


def test_one_command_mixes_stores(cli, stores, tmp_path, monkeypatch):
    s3, gcs = stores("s3"), stores("gcs")
    for root in (s3.location(), tmp_path / "expected"):
        write(root, [episodes([3, 4])])
    keyed = json.dumps({"s3": s3.options, "gs": gcs.options})
    assert cli("convert", s3.url, gcs.url, "--storage-options", keyed).status == 0
    monkeypatch.setenv("ROLLBEAM_STORAGE_OPTIONS", keyed)
    assert cli("convert", gcs.url, tmp_path / "back").status == 0
    assert stored_rows(tmp_path / "back") == stored_rows(tmp_path / "expected")


def test_which_option_wins(monkeypatch):
    monkeypatch.setenv("ROLLBEAM_STORAGE_OPTIONS", '{"a": 1, "b": 1, "az": {"b": 2, "c": 2}, "s3": {"e": 0}}')
    assert options_for("azure", {"abfs": {"d": 4}, "c": 3, "d": 3}) == {"a": 1, "b": 2, "c": 3, "d": 4}


@pytest.mark.parametrize("text", ['{"secret": "planted"', '["planted"]', '{"s3": "planted"}'])
def test_a_bad_variable_is_named_but_not_shown(monkeypatch, text):
    monkeypatch.setenv("ROLLBEAM_STORAGE_OPTIONS", text)
    with pytest.raises(UsageError, match=r"^ROLLBEAM_STORAGE_OPTIONS") as caught:
        options_for("s3", {})
    assert "planted" not in str(caught.value) and caught.value.__context__ is None


def test_an_unknown_option_is_named(stores):
    s3 = stores("s3")
    with pytest.raises(StorageError, match="secert"):
        Location.of(s3.url, s3.options | {"secert": "x"}).exists()


@pytest.mark.parametrize("scheme", ["az", "abfs", "abfss"])
def test_azure_url_forms(stores, scheme):
    azure = stores("azure")
    folder = azure.url.rpartition("/")[2]
    azure.location("file").write_bytes(b"1")
    for host in ("bkt", f"bkt@{servers.AZURE_ACCOUNT}.dfs.core.windows.net"):
        (entry,) = Location.of(f"{scheme}://{host}/{folder}/", azure.options).files()
        assert (entry.location.url, entry.location.read_bytes()) == (f"{scheme}://{host}/{folder}/file", b"1")
    with pytest.raises(StorageError, match=f"for the account {servers.AZURE_ACCOUNT}"):
        Location.of(f"{scheme}://bkt@another.dfs.core.windows.net/{folder}", azure.options).files()


def test_a_wrong_azure_key_is_found_first(stores):
    azure = stores("azure")
    wrong = azure.options["connection_string"].replace(servers.AZURE_KEY, base64.b64encode(b"wrong").decode())
    with pytest.raises(UsageError, match=r"HTTP 403.*credentials"):
        open_destination(Location.of(azure.url, {"connection_string": wrong}))
    assert (
        len(set(azure.proxy.requests)) == len(azure.proxy.requests) == 2
    )  # The dataset's own key, and its log.


def test_folder_markers_are_not_files(stores):
    s3, azure = stores("s3"), stores("azure")
    folder = s3.url.rpartition("/")[2]
    for marker in ("", "empty/", "full/", "full", "full_$folder$"):
        s3.filesystem().call_s3("put_object", Bucket="bkt", Key=f"{folder}/{marker}", Body=b"")
    for marker in ("empty", "full"):
        with azure.filesystem().open(f"{azure.url}/{marker}", "wb", metadata={"hdi_isfolder": "true"}):
            pass
    for store in (s3, azure):
        store.location("full/file").write_bytes(b"")
        assert [entry.location for entry in store.location().files()] == [store.location("full/file")]
        assert store.location().children() == ["empty", "full"]
    assert azure.location("full").size() is None


def test_an_s3_conflict_between_creators_is_tried_again(stores):
    s3 = stores("s3")
    assert not s3.location("commit").exists()
    s3.proxy.reset()
    s3.proxy.fault = lambda *_: 409 if len(s3.proxy.requests) == 1 else None
    assert s3.location("commit").create(b"1") and len(s3.proxy.requests) == 2


def test_a_very_large_s3_file_is_moved_in_parts(stores, monkeypatch):
    monkeypatch.setattr("s3fs.core.MANAGED_COPY_THRESHOLD", 3)
    s3 = stores("s3")
    s3.location("a b").write_bytes(b"rows")
    s3.location("a b").move_to(s3.location("moved"))
    assert s3.location("moved").read_bytes() == b"rows"
    assert any("partNumber" in request.path for request in s3.proxy.requests)


def test_an_interrupted_resumable_upload_shows_nothing(stores, tmp_path, monkeypatch):
    monkeypatch.setattr("rollbeam.io.storage.gcs.RESUMABLE_BYTES", 2**21)
    gcs, finished = stores("gcs"), tmp_path / "finished"
    finished.write_bytes(b"rows" * 1_500_000)
    assert not gcs.location("file").exists()
    gcs.proxy.reset()
    gcs.proxy.fault = lambda _, path: 503 if "upload_id" in path and len(gcs.proxy.requests) > 2 else None
    with pytest.raises(StorageError, match="HTTP 503"):
        gcs.location("file").upload(str(finished))
    assert gcs.location().files() == []
    gcs.proxy.reset()
    gcs.location("file").upload(str(finished))
    assert gcs.location("file").read_bytes() == b"rows" * 1_500_000


def with_copy_status(reply, status):
    headers = [(name, status if name == "x-ms-copy-status" else value) for name, value in reply.headers]
    return reply._replace(headers=headers)


@pytest.mark.parametrize("ending", ["success", "failed"])
def test_an_azure_source_stays_until_its_copy_has_succeeded(stores, monkeypatch, ending):
    monkeypatch.setattr("rollbeam.io.storage.azure.COPY_POLL_SECONDS", 0)
    azure = stores("azure")
    source, target = azure.location("source"), azure.location("target")
    source.write_bytes(b"rows")
    statuses = ["pending"] * 3 + ["failed"] * 2 * (ending == "failed")

    def rewrite(request, reply):
        if request.method == "DELETE":
            assert not statuses
        if statuses and request.path.endswith("target") and reply.status < 300:
            return with_copy_status(reply, statuses.pop(0))
        return reply

    azure.proxy.reset()
    azure.proxy.rewrite = rewrite
    source.move_to(target)
    methods = [request.method for request in azure.proxy.requests]
    assert not statuses and methods.index("DELETE") == len(methods) - 1
    assert methods.count("PUT") == 1 + (ending == "failed")
    azure.proxy.rewrite = lambda _, reply: with_copy_status(reply, "pending")
    assert target.size() is None
    with pytest.raises(FileNotFoundError):
        target.open()


def test_a_store_that_ignores_create_if_absent_is_warned_about(stores, caplog):
    gcs = stores("gcs")
    open_destination(gcs.location())
    assert not caplog.text
    bare = servers.options_for("gcs", f"http://127.0.0.1:{gcs.proxy.upstream.port}")
    open_destination(Location.of(gcs.url, bare))
    assert "ignores create-if-absent" in caplog.text and gcs.location().files() == []


EXITING = """
import atexit, json, os, sys
from rollbeam.io.storage.location import Location
root = Location.of(sys.argv[1])
atexit.register(lambda: (root / str(os.getpid())).write_bytes(b"tail"))
root.exists()
if os.fork():
    assert os.wait()[1] == 0
    # A client that is new at exit has to look up its host's name.
    named = os.environ["ROLLBEAM_STORAGE_OPTIONS"].replace("127.0.0.1", "localhost")
    atexit.register(lambda: Location.of(f"{root}/named", json.loads(named)).exists())
"""


def test_exit_handlers_can_write_also_in_a_forked_child(cloud_store):
    variables = environment(ROLLBEAM_STORAGE_OPTIONS=json.dumps(cloud_store.options))
    command = [sys.executable, "-W", "ignore", "-c", EXITING, cloud_store.url]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    assert [entry.size for entry in cloud_store.location().files()] == [4, 4]
