"""How the clouds and file systems behave by their own documents, played by the proxy and by patches."""

import dataclasses
import errno
import fcntl
import gzip
import json
import os
import re
import stat
import urllib.parse

import pytest

import rollbeam as rb
from rollbeam.errors import StorageError
from rollbeam.io.storage import gcs as gcs_client
from rollbeam.io.storage.connections import client_for
from rollbeam.io.storage.location import Location
from tests.support import servers
from tests.support.cli import PROJECT, stored_rows
from tests.support.datasets import episodes
from tests.support.proxy import Reply

pytestmark = pytest.mark.usefixtures("quick_retries")
TABLE = b"episode,obs,action,done\n" + b"".join(b"%d,%d,0,1\n" % (n, n) for n in range(50))


def test_azure_gives_a_blob_with_a_content_encoding_as_it_is_stored(stores, tmp_path):
    from azure.storage.blob import BlobClient, ContentSettings

    azure = stores("azure")
    name = f"{azure.url.rpartition('/')[2]}/a.csv"
    with BlobClient.from_connection_string(azure.options["connection_string"], servers.BUCKET, name) as blob:
        blob.upload_blob(gzip.compress(TABLE), content_settings=ContentSettings(content_encoding="gzip"))
    assert rb.convert(azure.url, tmp_path, storage_options=azure.options)["steps"] == 50


def test_gcs_gives_an_object_with_a_content_encoding_as_it_is_stored(stores, tmp_path, monkeypatch):
    gcs = stores("gcs")
    gcs.location("a.csv").write_bytes(gzip.compress(TABLE))
    send = gcs.proxy.upstream.send

    def transcoding(method, path, headers=(), body=b""):
        reply = send(method, path, headers, body)
        if "alt=media" not in path:
            return reply
        if "gzip" not in dict(headers).get("Accept-Encoding", ""):
            return Reply(200, [], TABLE)
        return reply._replace(headers=[*reply.headers, ("Content-Encoding", "gzip")])

    monkeypatch.setattr(gcs.proxy.upstream, "send", transcoding)
    assert rb.convert(gcs.url, tmp_path, storage_options=gcs.options)["steps"] == 50


def test_an_append_blob_is_read_as_it_grows(stores, tmp_path):
    from azure.storage.blob import BlobClient

    azure = stores("azure")
    name = f"{azure.url.rpartition('/')[2]}/a.csv"
    with BlobClient.from_connection_string(azure.options["connection_string"], servers.BUCKET, name) as blob:
        blob.create_append_blob()
        for block in (TABLE[:114], TABLE[114:]):
            blob.append_block(block)
            rb.convert(azure.url, tmp_path, storage_options=azure.options)
    assert sorted(stored_rows(tmp_path)["obs"].to_pylist()) == list(range(50))


@pytest.fixture
def google(stores, monkeypatch):
    """A store that wants a token, and the list from which Google's library takes the default credentials."""
    import google.auth.exceptions
    from google.oauth2.credentials import Credentials

    gcs, tokens = stores("gcs"), []
    send = gcs.proxy.upstream.send

    def default(**_):
        if not tokens:
            raise google.auth.exceptions.DefaultCredentialsError("none")
        return Credentials(tokens[0]), "another-project"

    def guarded(method, path, headers=(), body=b""):
        is_known = "Bearer made-up" in dict(headers).values()
        return send(method, path, headers, body) if is_known else gcs.proxy.upstream.refusal(401)

    gcs.location("a").write_bytes(b"rows")
    monkeypatch.setattr("google.auth.default", default)
    monkeypatch.setattr(gcs.proxy.upstream, "send", guarded)
    return gcs, tokens


def test_naming_a_project_keeps_the_credentials_of_another(google):
    gcs, tokens = google
    tokens.append("made-up")
    assert (
        Location.of(f"{gcs.url}/a", {"endpoint_url": gcs.proxy.url, "project": "research"}).read_bytes()
        == b"rows"
    )


def test_an_anonymous_client_says_so_and_finds_credentials_later(google):
    gcs, tokens = google
    file = Location.of(f"{gcs.url}/a", {"endpoint_url": gcs.proxy.url})
    with pytest.raises(StorageError, match="no credentials were found, so the request was anonymous"):
        file.read_bytes()
    tokens.append("made-up")
    assert file.read_bytes() == b"rows"


def once(matches, reply):
    """A `rewrite` that gives this reply to the first request that matches."""
    left = [reply]
    return lambda request, usual: left.pop() if left and matches(request) else usual


@pytest.mark.parametrize("status", [404, 410])
def test_a_resumable_upload_that_gcs_has_lost_starts_again(stores, tmp_path, monkeypatch, status):
    monkeypatch.setattr(gcs_client, "RESUMABLE_BYTES", 2 << 20)
    gcs, data = stores("gcs"), os.urandom(6 << 20)
    (tmp_path / "file").write_bytes(data)
    gcs.proxy.rewrite = once(lambda request: "upload_id" in request.path, gcs.proxy.upstream.refusal(status))
    gcs.location("a").upload(str(tmp_path / "file"))
    assert gcs.location("a").read_bytes() == data
    assert (
        sum("uploadType=resumable" in path and "upload_id" not in path for _, path in gcs.proxy.requests) == 2
    )


def s3_error(code):
    return Reply(400, [], f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("s3", s3_error("ThrottlingException")),
        ("s3", s3_error("RequestTimeoutException")),
        ("gcs", Reply(401, [], b'{"error": {"code": 401, "message": "Invalid Credentials"}}')),
    ],
)
def test_what_the_clients_themselves_would_retry_is_retried(stores, kind, reply):
    store = stores(kind)
    store.location("a").write_bytes(b"rows")
    store.proxy.rewrite = once(lambda request: request.method == "GET", reply)
    assert store.location("a").read_bytes() == b"rows"


def test_an_expired_token_points_to_the_credentials(stores):
    s3 = stores("s3")
    s3.proxy.rewrite = lambda request, usual: s3_error("ExpiredToken")
    with pytest.raises(StorageError, match=r"ExpiredToken.*Check the credentials"):
        s3.location("a").read_bytes()


def lifetime(store):
    options = {"storage_options": store.options}
    for prefix in "ab":
        rb.write(episodes([2, 3], prefix), store.url, **options)
    rb.compact(store.url, **options), rb.clean(store.url, keep_versions=0, **options)
    assert rb.verify(store.url, **options)["ok"] and rb.inspect(store.url, **options)["steps"] == 10


def test_a_directory_bucket_lists_only_prefixes_that_end_in_a_slash(stores):
    def fault(method, path):
        prefix = urllib.parse.parse_qs(urllib.parse.urlsplit(path).query).get("prefix", ["/"])[0]
        return None if prefix.endswith("/") else 400

    s3 = stores("s3")
    s3.proxy.fault = fault
    lifetime(s3)


def test_the_documented_s3_policy_is_enough(stores):
    s3 = stores("s3")
    below = f"/{s3.url.removeprefix('s3://')}/"
    s3.proxy.fault = lambda method, path: (
        None if path.startswith(below) or path.split("?")[0].rstrip("/") == "/bkt" else 403
    )
    lifetime(s3)


def test_the_documented_lifecycle_rule_covers_all_that_a_versioned_bucket_hides(stores):
    s3 = stores("s3")
    files, bucket = s3.filesystem(), "versioned"
    files.mkdir(bucket)
    files.call_s3("put_bucket_versioning", Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    rules = json.loads(
        re.search(r"```json\n(.*?)```", (PROJECT / "docs/storage.md").read_text(), re.DOTALL)[1]
    )
    files.call_s3("put_bucket_lifecycle_configuration", Bucket=bucket, LifecycleConfiguration=rules)
    lifetime(dataclasses.replace(s3, url=f"s3://{bucket}/dataset"))
    hidden = [
        each["Key"]
        for each in files.call_s3("list_object_versions", Bucket=bucket)["Versions"]
        if not each["IsLatest"]
    ]
    (rule,) = files.call_s3("get_bucket_lifecycle_configuration", Bucket=bucket)["Rules"]
    assert (
        hidden
        and rule["NoncurrentVersionExpiration"]
        and all(key.startswith(rule["Filter"]["Prefix"]) for key in hidden)
    )


@pytest.mark.parametrize(
    "suffix", ["core.usgovcloudapi.net", "core.chinacloudapi.cn", "fabric.microsoft.com"]
)
def test_azures_other_clouds_are_addressed_by_their_own_hosts(suffix):
    place = Location.of(f"abfss://box@account.dfs.{suffix}/folder", {"sas_token": "sv=1&sig=made-up"})
    service = client_for(place.url, place.options).filesystem.service_client  # It makes no request.
    assert service.url.startswith(f"https://account.blob.{suffix}/?")


def test_an_s3_access_point_stands_for_a_bucket():
    place = Location.of("s3://arn:aws:s3:eu-west-1:123456789012:accesspoint/logs/folder") / "a"
    client = client_for(place.url, {"key": "k", "secret": "s"})
    signed = client.filesystem.url(client.path(place.url))  # It makes no request.
    assert signed.startswith("https://logs-123456789012.s3-accesspoint.eu-west-1.amazonaws.com/folder/a?")


def test_a_published_blob_does_not_show_its_writers_signature(stores):
    from azure.storage.blob import BlobClient, generate_container_sas

    azure = stores("azure")
    signature = generate_container_sas(
        servers.AZURE_ACCOUNT, servers.BUCKET, servers.AZURE_KEY, permission="racwdl", expiry="2100-01-01"
    )
    endpoint = f"BlobEndpoint={azure.proxy.url}/{servers.AZURE_ACCOUNT};SharedAccessSignature={signature}"
    root = Location.of(azure.url, {"connection_string": endpoint})
    (root / "staged").write_bytes(b"rows")
    (root / "staged").move_to(root / "published")
    name = f"{azure.url.rpartition('/')[2]}/published"
    # Azure forgets a copy's source once a property is set, which Azurite does not.
    copied, marked = [
        path
        for method, path in azure.proxy.requests
        if method == "PUT" and name in urllib.parse.unquote(path)
    ]
    assert "comp=" not in copied and "comp=properties" in marked
    with BlobClient.from_connection_string(azure.options["connection_string"], servers.BUCKET, name) as blob:
        assert blob.download_blob().readall() == b"rows"


def test_a_mount_that_syncs_no_folders_and_a_system_that_needs_a_full_sync(tmp_path, monkeypatch):
    fsync, asked = os.fsync, []

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", files_only)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: asked.append(command))
    assert rb.write(episodes([2]), tmp_path)["steps"] == 2 and set(asked) == {51}


def test_a_mount_whose_inode_numbers_repeat_or_change(tmp_path, monkeypatch):
    class Renumbered:
        def __init__(self, status):
            self.status, self.st_ino = status, inode

        def __getattr__(self, name):
            return getattr(self.status, name)

    from rollbeam.io.storage import local

    status = local._status
    monkeypatch.setattr(local, "_status", lambda path: (found := status(path)) and Renumbered(found))
    for name in "ab":
        (tmp_path / "logs" / name).mkdir(parents=True)
        (tmp_path / "logs" / name / "1.csv").write_text(f"obs,action\n{ord(name)},0\n")
    for inode, steps in ((1, 2), (2, 0)):  # noqa: B007
        assert rb.convert(tmp_path / "logs", tmp_path / "data")["steps"] == steps
