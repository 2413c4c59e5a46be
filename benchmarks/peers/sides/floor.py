"""Bare pyarrow and DuckDB on one thread, and the bare environments."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.peers.checks import VALUES, check_equal, check_rows
from benchmarks.peers.meter import Meter
from benchmarks.peers.parquet_rows import check_stored, parquet_files, row_groups, table_of, values_of
from benchmarks.peers.tables import flat_table
from benchmarks.peers.tasks import ENVS, FACTORIES, SEED, Rows, Source, load
from benchmarks.peers.workloads import BATCH_ROWS, count_passes, loop, sources

VECTOR_SLOTS = 1024
ZSTD_LEVEL = 1  # Rollbeam's default. A footer does not record it.

pa.set_cpu_count(1)
pa.set_io_thread_count(1)


def _settings_of(footer: pq.FileMetaData) -> dict[str, Any]:
    group = footer.row_group(0)
    columns = {column.path_in_schema: column for column in map(group.column, range(group.num_columns))}
    return {
        "compression": {
            path: column.compression.replace("UNCOMPRESSED", "NONE") for path, column in columns.items()
        },
        "compression_level": {
            path: ZSTD_LEVEL for path, column in columns.items() if column.compression == "ZSTD"
        },
        "use_dictionary": [path for path, column in columns.items() if column.has_dictionary_page],
        "column_encoding": {
            path: encoding
            for path, column in columns.items()
            for encoding in set(column.encodings) - {"PLAIN", "RLE", "RLE_DICTIONARY"}
        },
        "write_statistics": [path for path, column in columns.items() if column.is_stats_set],
    }


def write(meter: Meter, task: str, steps: int, like: str) -> None:
    """With the columns, codecs, encodings and row groups of the dataset `like`."""
    footer = pq.read_metadata(parquet_files(Path(like))[0])
    settings, schema = _settings_of(footer), footer.schema.to_arrow_schema()
    group_rows = -(-footer.num_rows // footer.num_row_groups)
    small, large = sources(task, steps)

    def job(table: pa.Table, output: Path) -> int:
        output.mkdir()
        pq.write_table(table, output / "rows.parquet", row_group_size=group_rows, **settings)
        return len(table)

    tables = tuple(table_of(source).select(schema.names).cast(schema) for source in (small, large))
    meter.measure("floor", job, tables, lambda output: check_stored(output, task, large))


def copy_parquet(meter: Meter, task: str, steps: int, folders: list[str], like: str) -> None:
    footer = pq.read_metadata(parquet_files(Path(like))[0])
    group_rows = -(-footer.num_rows // footer.num_row_groups)

    def job(folder: str, output: Path) -> int:
        output.mkdir()
        with (
            pq.ParquetFile(*parquet_files(Path(folder))) as file,
            pq.ParquetWriter(output / "rows.parquet", file.schema_arrow, **_settings_of(footer)) as writer,
        ):
            for batch in file.iter_batches(group_rows, use_threads=False):
                writer.write_batch(batch)
            return file.metadata.num_rows

    meter.measure("floor", job, tuple(folders), lambda output: check_stored(output, task, load(task, steps)))


def copy_csv(meter: Meter, task: str, steps: int, folders: list[str]) -> None:
    with meter.starting():
        import duckdb

        database = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})

    def job(folder: str, output: Path) -> int:
        output.mkdir()
        database.read_csv(f"{folder}/*.csv").write_parquet(str(output / "rows.parquet"), compression="zstd")
        return pq.read_metadata(output / "rows.parquet").num_rows

    def check(output: Path) -> None:
        expected = flat_table(load(task, steps))
        same = pq.read_table(output / "rows.parquet").cast(expected.schema).equals(expected)
        check_equal("whether the copy equals the table", same, True)

    meter.measure("floor", job, tuple(folders), check)


def read(meter: Meter, task: str, steps: int, folders: list[str]) -> None:
    def batches(folder: str) -> Iterator[Rows]:
        for group in row_groups(Path(folder), VALUES):
            rows = values_of(group, task)
            for start in range(0, len(group), BATCH_ROWS):
                yield {name: column[start : start + BATCH_ROWS] for name, column in rows.items()}

    meter.measure(
        "floor",
        lambda folder, _: count_passes(lambda: batches(folder)),
        tuple(folders),
        lambda _: check_rows(batches(folders[1]), load(task, steps)),
    )


def live(meter: Meter, task: str, steps: int) -> None:
    with meter.starting():
        env = FACTORIES[task]()
    meter.measure("floor", lambda episodes, _: loop(env, episodes), (1, len(load(task, steps))), None)


def record(meter: Meter, task: str, steps: int) -> None:
    (_step_vector if task == "cartpole" else _step_plain)(meter, task, steps)


def _step_plain(meter: Meter, task: str, steps: int) -> None:
    """The actions were drawn beforehand: `action_space.sample()` would slow the floor down."""
    with meter.starting():
        env = FACTORIES[task]()

    def job(source: Source, _: Path) -> int:
        for index, episode in enumerate(source):
            env.reset(seed=None if index else SEED)
            for action in episode.actions:
                env.step(action)
        return source.steps

    meter.measure("floor", job, sources(task, steps), None)


def _step_vector(meter: Meter, task: str, steps: int) -> None:
    with meter.starting():
        env, random = (
            gym.make_vec(ENVS[task], VECTOR_SLOTS, "vector_entry_point"),
            np.random.default_rng(SEED),
        )

    def job(ticks: int, _: Path) -> int:
        env.reset(seed=SEED)
        for _ in range(ticks):
            env.step(random.integers(2, size=VECTOR_SLOTS))
        return ticks * VECTOR_SLOTS

    meter.measure("floor", job, (1, steps // VECTOR_SLOTS), None)
