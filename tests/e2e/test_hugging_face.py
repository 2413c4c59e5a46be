"""Rollbeam beside Hugging Face's libraries, with a Hub of our own on loopback."""

import http.server
import json
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.cli import environment, run_process, stored_rows

pytestmark = pytest.mark.floors
FILES = {
    "logs/1.csv": b"episode,step,obs,action,reward,terminated\na,0,0.5,1,3,1\n",
    "logs/2.csv": b"episode,step,obs,action,reward,terminated\nb,0,0.5,0,4,1\n",
}
API, DOWNLOADS = "/api/datasets/lab/steps", "/datasets/lab/steps/resolve/main/"


def entries(folder):
    files = [{"type": "file", "path": path, "size": len(data), "oid": path} for path, data in FILES.items()]
    return {"": [{"type": "directory", "path": "logs", "oid": "0"}], "logs": files}.get(folder)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, data, missing = unquote(urlsplit(self.path).path), None, "EntryNotFound"
        if (
            path.startswith(DOWNLOADS)
            and (data := FILES.get(path.removeprefix(DOWNLOADS)))
            and self.headers["Range"]
        ):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data = data[first : last + 1]
        elif path.startswith(f"{API}/tree/main"):
            listed = entries(path.removeprefix(f"{API}/tree/main").strip("/"))
            data = listed and json.dumps(listed).encode()
        elif path in (API, f"{API}/revision/main"):
            data = json.dumps({"id": "lab/steps", "sha": "0" * 40}).encode()
        self.reply(data, missing)

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        found = [each for each in entries("") + entries("logs") if f"paths={each['path']}&" in f"{asked}&"]
        self.reply(json.dumps(found).encode(), "")

    def reply(self, data, missing):
        self.send_response(200 if data else 404)
        self.send_header("X-Error-Code", "" if data else missing)
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        self.wfile.write(data or b"")

    def log_message(self, *_):
        pass


def test_a_hub_folder_is_a_source_and_datasets_reads_the_result(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        hub["HF_HUB_DISABLE_TELEMETRY"] = "1"
        job = ["convert", "hf://datasets/lab/steps/logs", tmp_path / "rows", "--json"]
        assert run_process(*job, **hub).json["steps"] == 2
        assert run_process(*job, **hub).json["already_done"]
        server.shutdown()
    assert stored_rows(tmp_path / "rows")["rewards"].to_pylist() == [3, 4]
    code = (
        "import datasets, glob; "
        "print(sum(datasets.Dataset.from_parquet(glob.glob('rows/data/*'))['rewards']))"
    )
    offline = environment(**hub, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=offline, capture_output=True, text=True
    )
    assert done.stdout == "7.0\n", done.stderr
