"""5 GB of steps, converted by two workers. Each case needs about 20 GB of free disk."""

import json
import shutil
import subprocess
import sys
import time

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.support.cli import command, environment

pytestmark = pytest.mark.scale
SIZE, WIDTH, LENGTH, BLOCK = 5 * 10**9, 64, 200, 100_000
# Prints the peak of the largest process, workers included, after the command's own output.
MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def write_source(folder, suffix, files, shuffled):
    noise = np.random.default_rng(0).random((WIDTH, BLOCK))
    columns = {f"obs_{index}": values for index, values in enumerate(noise)}
    blocks = int(SIZE / (BLOCK * WIDTH * (8 if suffix == "parquet" else 19.2))) + 1
    order = np.random.default_rng(1).permutation(blocks * BLOCK) if shuffled else np.arange(blocks * BLOCK)
    for number, share in enumerate(np.array_split(order.reshape(blocks, BLOCK), files)):
        path, writer = folder / f"{number}.{suffix}", None
        for rows in share:
            steps = {
                "episode": rows // LENGTH,
                "step": rows % LENGTH,
                "action": rows % 2,
                "reward": rows * 1.0,
            }
            table = pa.table(steps | {"terminated": rows % LENGTH == LENGTH - 1} | columns)
            if writer is None and suffix == "csv":
                writer = pyarrow.csv.CSVWriter(path, table.schema)
            writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False, compression="none")
            writer.write_table(table)
        writer.close()
    return len(order)


@pytest.mark.parametrize(
    ("suffix", "files", "order"),
    [
        ("parquet", 50, "shuffled"),
        ("parquet", 1, "ordered"),
        ("csv", 1, "ordered"),
        ("parquet", 1, "shuffled"),
        ("parquet", 50, "ordered"),
    ],
)
def test_5_gb_convert_in_under_1_5_gb_a_process(tmp_path, suffix, files, order):
    source, dataset = tmp_path / "source", tmp_path / "data"
    source.mkdir()
    try:
        steps = write_source(source, suffix, files, order == "shuffled")
        assert sum(path.stat().st_size for path in source.iterdir()) >= SIZE
        job, started = (
            command("convert", source, dataset, "--workers", 2, "--layout", "compact", "--json"),
            time.time(),
        )
        done = subprocess.run(
            [sys.executable, "-c", MEASURED, *job], env=environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        summary, peak = map(json.loads, done.stdout.splitlines())
        print(
            f"\n{suffix}, {files} file(s), {order}: {time.time() - started:.0f} s, {peak * 1024 / 1e6:.0f} MB"
        )
        assert peak * 1024 < 1.5e9 and (summary["steps"], summary["episodes"]) == (steps, steps // LENGTH)
        rows = duckdb.read_parquet(f"{dataset}/data/*.parquet").filter(
            f"rewards = eps_id::BIGINT * {LENGTH} + t"
        )
        assert rows.aggregate("count(*), count(DISTINCT rewards)").fetchall() == [(steps, steps)]
    finally:
        shutil.rmtree(tmp_path)
