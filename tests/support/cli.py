"""Running commands, and reading what they wrote with none of our code."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from tests.support.frames import read_raw

PROJECT = Path(__file__).resolve().parents[2]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def command(*arguments):
    return [sys.executable, "-m", "rollbeam", *map(str, arguments)]


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(PROJECT), **extra}


def run_process(*arguments, **extra):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, env=environment(**extra))
    return Result(done.returncode, done.stdout, done.stderr)


def data_files(dataset):
    return sorted(Path(dataset, "data").rglob("*.parquet"))


def stored_rows(dataset):
    tables = [read_raw(path).replace_schema_metadata(None) for path in data_files(dataset)]
    rows = pa.concat_tables(tables, promote_options="default")
    return rows.sort_by([("eps_id", "ascending"), ("t", "ascending")])
