"""Beam's own `WriteToParquet`, given a dict for each row."""

from pathlib import Path
from typing import Any

from apache_beam.io.parquetio import WriteToParquet

from benchmarks.peers.feeding import fed
from benchmarks.peers.meter import Meter
from benchmarks.peers.parquet_rows import check_stored, table_of
from benchmarks.peers.workloads import sources


def write(meter: Meter, task: str, steps: int) -> None:
    small, large = sources(task, steps)
    schema = table_of(small).schema

    def job(rows: list[dict[str, Any]], output: Path) -> int:
        with fed([rows]) as elements:
            elements | WriteToParquet(str(output / "rows"), schema, codec="zstd", file_name_suffix=".parquet")
        return len(rows)

    inputs = table_of(small).to_pylist(), table_of(large).to_pylist()
    meter.measure("beam", job, inputs, lambda output: check_stored(output, task, large), pipeline=True)
