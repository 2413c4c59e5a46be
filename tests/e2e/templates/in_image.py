"""Running programs in the image's environment, against the GCS emulator."""

import io
import json
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.e2e.templates.image import PYTHON, outside_the_checkout

SCRIPTS = Path(__file__).parent / "scripts"
# Beam's own client would otherwise look for credentials and list the installed packages.
OFFLINE = ["--no_auth", "--experiments=disable_logging_submission_environment"]


def run_python(*arguments, store=None, python=PYTHON, **variables):
    """The JSON that it prints last, if it prints any. Both GCS clients go through the store's proxy."""
    if not PYTHON.exists():
        pytest.fail("the image's environment is missing. Run `make test-templates`.", pytrace=False)
    if store:
        variables["STORAGE_EMULATOR_HOST"] = store.proxy.url
        variables["ROLLBEAM_STORAGE_OPTIONS"] = json.dumps(store.options)
    command = [str(word) for word in (python, *arguments)]
    done = subprocess.run(
        command, env=outside_the_checkout() | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    last = done.stdout.strip().rpartition("\n")[2]
    return json.loads(last) if last.startswith(("[", "{")) else None


def parsed_by_google(*pairs):
    return run_python(SCRIPTS / "parse_protos.py", json.dumps(pairs))


def read_all(store, folder):
    files = store.filesystem()
    return {name: files.cat_file(name) for name in files.find(f"{store.url}/{folder}")}


def rows_in(store, dataset):
    tables = [pq.read_table(io.BytesIO(data)) for data in read_all(store, f"{dataset}/data").values()]
    return pa.concat_tables(tables).sort_by([("eps_id", "ascending"), ("t", "ascending")])
