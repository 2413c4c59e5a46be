"""Planted credentials must not turn up in anything that a user might share."""

import json
import logging
import pickle
import traceback
import urllib.parse

import pytest

import rollbeam as rb
from rollbeam.errors import StorageError, UsageError
from rollbeam.io.storage.location import Location
from rollbeam.io.storage.secrets import without_secrets
from tests.support import servers

PLANTED = "pl4nted/Cr3dential+x"
pytestmark = pytest.mark.usefixtures("quick_retries")


def planted_options(store):
    if store.kind == "s3":
        return store.options | {"key": "pl4ntedId", "secret": f"{PLANTED}1", "token": f"{PLANTED}2"}
    if store.kind == "gcs":
        return store.options | {"token": PLANTED}
    return store.options


def assert_clean(text):
    assert "pl4nted" not in text and "Cr3dential" not in text and servers.AZURE_KEY not in text


def test_a_run_with_faults_and_debug_logs_leaks_nothing(cli, cloud_store, caplog):
    caplog.set_level(logging.DEBUG)
    proxy, options = cloud_store.proxy, json.dumps(planted_options(cloud_store))
    proxy.fault = lambda *_: 503 if len(proxy.requests) % 5 == 0 else None
    result = cli("record", "CartPole-v1", cloud_store.url, "--episodes", 2, "--storage-options", options)
    assert result.status == 0
    assert any(record.name.startswith(("botocore", "gcsfs", "azure")) for record in caplog.records)
    assert_clean(result.out + result.err + caplog.text)
    files = cloud_store.location(direct=True).files()
    assert [entry.location.parent.name for entry in files] == ["_commits", "_index", "data"]
    for entry in files:
        assert_clean(entry.location.read_bytes().decode("latin-1"))
        assert_clean(repr(cloud_store.filesystem().info(entry.location.url)))
    dataset = rb.open_dataset(cloud_store.url, storage_options=planted_options(cloud_store))
    assert_clean(repr([dataset, Location.of(cloud_store.url, planted_options(cloud_store)).files()]))


def test_a_store_that_repeats_a_credential_is_not_quoted(cloud_store, caplog):
    secret = {"s3": f"{PLANTED}1", "gcs": PLANTED, "azure": servers.AZURE_KEY}[cloud_store.kind]
    refusal = cloud_store.proxy.upstream.refusal(403)
    echo = refusal._replace(body=refusal.body.replace(b"injected fault", f"{secret} is wrong".encode()))
    cloud_store.proxy.rewrite = lambda *_: echo
    caplog.set_level(logging.DEBUG)
    with pytest.raises(StorageError, match="HTTP 403") as caught:
        Location.of(cloud_store.url, planted_options(cloud_store)).files()
    assert_clean("".join(traceback.format_exception(caught.value)) + caplog.text)


def test_a_sas_token_and_an_endpoints_password_stay_out_of_errors(caplog):
    caplog.set_level(logging.DEBUG)
    host, quoted = f"127.0.0.1:{servers.free_ports(1)[0]}", urllib.parse.quote(PLANTED, safe="")
    cases = [
        (
            "az",
            {"connection_string": f"BlobEndpoint=http://{host}/a;SharedAccessSignature=sv=1&sig={quoted}"},
        ),
        ("az", {"connection_string": f"not a connection string {PLANTED}"}),
        ("s3", servers.options_for("s3", f"http://user:{quoted}@{host}")),
        ("gs", servers.options_for("gcs", f"http://user:{quoted}@{host}")),
    ]
    for scheme, options in cases:
        with pytest.raises(StorageError) as caught:
            Location.of(f"{scheme}://bkt/file", options).read_bytes()
        assert_clean("".join(traceback.format_exception(caught.value)) + caplog.text)


def test_credentials_from_the_environment_stay_out_of_logs_and_graphs(stores, monkeypatch, caplog):
    s3 = stores("s3")
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "pl4nted-session")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "pl4nted-id")
    monkeypatch.setenv("ROLLBEAM_STORAGE_OPTIONS", f'{{"endpoint_url": "{s3.proxy.url}"}}')
    file = Location.of(f"{s3.url}/file")
    file.write_bytes(b"1")
    assert "X-Amz-Security-Token" in caplog.text
    assert_clean(caplog.text)
    assert s3.proxy.url.encode() not in pickle.dumps(file)


@pytest.mark.parametrize(
    "url",
    [
        f"s3://id:{PLANTED}@bkt/data",
        "s3://pl4nted@bkt/data",
        f"s3:/id:{PLANTED}@bkt/data",
        f"abfs://bkt/data?sv=2024&sig={PLANTED}",
        f"gs://bkt/data?X-Goog-Signature={PLANTED}",
        f"https://id:{PLANTED}@127.0.0.1/data",
    ],
)
def test_a_url_with_a_credential_is_refused_without_being_repeated(cli, url):
    with pytest.raises(UsageError) as caught:
        Location.of(url)
    result = cli("inspect", url)
    assert result.status == 2
    assert_clean(f"{caught.value} {result.err}")


@pytest.mark.parametrize(
    "text",
    [
        "{'X-Amz-Security-Token': b'Fetched123'}",
        "x-amz-security-token:Fetched123",
        "<SecretAccessKey>Fetched123</SecretAccessKey>",
        '{"access_token": "Fetched123"}',
        "Authorization: Bearer Fetched123",
        "GET /file?sv=1&sig=Fetched123&se=2",
    ],
)
def test_credentials_that_a_client_fetched_itself_are_hidden_by_their_shape(text):
    assert without_secrets(text) == text.replace("Fetched123", "***")


def test_a_password_with_a_slash_is_hidden_in_a_url():
    assert without_secrets("see s3://id:one/two@bkt/data") == "see s3://***@bkt/data"
