"""Other fsspec URLs as sources, on web servers of our own."""

import contextlib
import functools
import gzip
import http.server
import re
import threading

import fsspec
import pytest

import rollbeam as rb
from rollbeam.errors import StorageError, UsageError
from tests.support.cli import stored_rows

CSV = b"episode,step,obs,action,reward,terminated\n" + b"".join(
    b"%d,0,0.5,1,%d,1\n" % (n, n) for n in range(9000)
)


class Plain(http.server.SimpleHTTPRequestHandler):
    """Python's own server, which lists folders and ignores ranges."""

    def log_message(self, *_):
        self.server.headers_seen.append(dict(self.headers))


class Bucket(Plain):
    """Like a public bucket: it serves ranges, lists nothing, and refuses what is not there."""

    def do_GET(self):
        try:
            with open(self.translate_path(self.path), "rb") as file:
                data = file.read()
        except OSError:
            return self.send_error(
                404
                if self.path.endswith((".json", ".gz")) and "?" not in self.path and "/rows/" in self.path
                else 403
            )
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            data = data[int(span[1]) : int(span[2]) + 1]
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.command == "HEAD" or self.wfile.write(data)

    do_HEAD = do_GET


@contextlib.contextmanager
def serving(handler, folder):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder))
    server.headers_seen = []
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    with server:
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.headers_seen
        finally:
            server.shutdown()


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site/logs/day 2").mkdir(parents=True)
    (tmp_path / "site/logs/1.csv").write_bytes(CSV)
    (tmp_path / "site/logs/day 2/2.csv.gz").write_bytes(gzip.compress(CSV.replace(b"\n", b"\nx")[:-1]))
    rb.convert(tmp_path / "site/logs", tmp_path / "site/rows", max_rows_per_file=7000)
    return tmp_path / "site"


def test_a_listed_folder_is_converted_once(site, tmp_path):
    with serving(Plain, site) as (url, _):
        assert rb.convert(f"{url}/logs/", tmp_path / "copy")["steps"] == 18_000
        assert rb.convert(f"{url}/logs/", tmp_path / "copy")["already_done"]
        with pytest.raises(UsageError, match="no such file or folder"):
            rb.convert(f"{url}/absent.csv", tmp_path / "copy")
    assert stored_rows(tmp_path / "copy") == stored_rows(site / "rows")


@pytest.mark.parametrize("handler", [Plain, Bucket])
def test_a_file_and_a_dataset_need_no_listing(site, tmp_path, handler):
    with serving(handler, site) as (url, _):
        for name in ("1.csv", "1.csv?download=true"):
            assert rb.inspect(f"{url}/logs/{name}")["reward_sum"] == sum(range(9000))
        assert (
            rb.open_dataset(f"{url}/rows").to_arrow().read_all()
            == rb.open_dataset(site / "rows").to_arrow().read_all()
        )
        rb.convert(f"{url}/rows", tmp_path / "copy")
    assert stored_rows(tmp_path / "copy") == stored_rows(site / "rows")


def test_a_refusal_is_not_called_a_missing_file(site):
    with serving(Bucket, site) as (url, _), pytest.raises(StorageError, match=r"HTTP 403.*credentials"):
        rb.inspect(f"{url}/private.csv")


def test_only_a_schemes_own_options_reach_its_server(site):
    options = {"token": "for a cloud", "headers": {"X-Flat": "1"}, "http": {"headers": {"X-Own": "2"}}}
    with serving(Plain, site) as (url, seen):
        rb.inspect(f"{url}/logs/1.csv", storage_options=options)
    assert seen and all(headers.get("X-Own") == "2" and "X-Flat" not in headers for headers in seen)


def test_any_other_protocol_is_read_and_never_written(site, tmp_path):
    fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/logs/1.csv", CSV)
    assert rb.convert(f"memory://{tmp_path.name}/logs", tmp_path / "copy")["steps"] == 9000
    for write in (
        lambda url: rb.convert(site / "logs", url),
        lambda url: rb.convert(site / "logs", url, to="jsonl"),
        lambda url: rb.evaluate(site / "rows", "prob:p", output=f"{url}/result.json"),
        rb.clean,
    ):
        with pytest.raises(UsageError, match="can only be read"):
            write("memory://out")
    with pytest.raises(UsageError, match="holds a password") as caught:
        rb.inspect("https://user:planted@127.0.0.1/a.csv")
    assert "planted" not in str(caught.value)


def test_a_dead_link_hides_nothing_and_folders_give_columns(site, tmp_path):
    (site / "logs/day 2").rename(site / "logs/site=north")
    (site / "logs/latest.csv").symlink_to("gone.csv")
    with serving(Plain, site) as (url, _):
        assert rb.convert(f"{url}/logs/", tmp_path / "copy")["steps"] == 18_000
    groups = rb.inspect(tmp_path / "copy", by="site")["groups"]
    assert [(group["value"], group["steps"]) for group in groups] == [("north", 9000), (None, 9000)]
