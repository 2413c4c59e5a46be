"""5 GB of steps, converted by two workers. Each case needs about 20 GB of free disk."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zarr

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


def write_arrays(path, kind):
    """Returns the number of steps. The reward counts them."""
    shape, dtype = ((96, 96, 3), np.uint8) if kind == "frames" else ((WIDTH,), np.float64)
    block = (
        np.random.default_rng(0)
        .integers(0, 256, (LENGTH * (1 if kind == "frames" else 50), *shape))
        .astype(dtype)
    )
    steps = (SIZE // block.nbytes + 1) * len(block)
    rows = np.arange(steps)
    root = h5py.File(path, "w") if path.suffix == ".h5" else zarr.open_group(path, zarr_format=2)
    root["action"], root["reward"], root["terminated"] = rows % 2, rows * 1.0, rows % LENGTH == LENGTH - 1
    if path.suffix == ".h5":
        obs = root.create_dataset("obs", (steps, *shape), dtype)
    else:
        obs = root.create_array(
            "obs", shape=(steps, *shape), dtype=dtype, chunks=block.shape, compressors=None
        )
    for start in range(0, steps, len(block)):
        obs[start : start + len(block)] = block
    getattr(root, "close", int)()
    return steps


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
@pytest.mark.parametrize("kind", ["vectors", "frames"])
def test_5_gb_of_arrays_convert_in_under_1_gb_a_process(tmp_path, name, kind):
    try:
        steps, started = write_arrays(tmp_path / name, kind), time.time()
        job = command(
            "convert", tmp_path / name, tmp_path / "data", "--workers", 2, "--layout", "compact", "--json"
        )
        done = subprocess.Popen(job, env=environment(), stdout=subprocess.PIPE)
        peak = 0
        while done.poll() is None:  # A reader's child is not waited for, so `getrusage` would miss it.
            peak = max([peak, *peaks_below(done.pid)])
            time.sleep(0.2)
        summary = json.loads(done.communicate()[0])
        print(f"\n{name}, {kind}: {time.time() - started:.0f} s, {peak / 1e6:.0f} MB")
        assert 0 < peak < 1e9 and (summary["steps"], summary["episodes"]) == (steps, steps // LENGTH)
        rows = duckdb.read_parquet(f"{tmp_path}/data/data/*.parquet").filter(
            f"rewards = split_part(eps_id, '-', 2)::BIGINT * {LENGTH} + t"
        )
        assert rows.aggregate("count(*), count(DISTINCT rewards)").fetchall() == [(steps, steps)]
    finally:
        shutil.rmtree(tmp_path)


def peaks_below(pid):
    """The peak memory so far of a process and of each of its descendants."""
    with contextlib.suppress(OSError, TypeError):  # It has just ended.
        yield 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from peaks_below(child)
