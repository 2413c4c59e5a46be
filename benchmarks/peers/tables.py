"""CartPole's episodes as other loggers would leave them: a Parquet table, a CSV file, and many small ones."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.peers.parquet_rows import table_of
from benchmarks.peers.tasks import Source

TASK = "cartpole"
TITLES = {"parquet": "A Parquet table", "csv": "A CSV file", "backfill": "10,000 small CSV files"}
BACKFILL_FILES = 10_000


def flat_table(source: Source) -> pa.Table:
    """A column for each number. They are doubles, whose text reads back exactly."""
    rows = source.rows()
    vectors = {
        f"{title}_{index}": column.astype(np.float64)
        for name, title in (("obs", "obs"), ("new_obs", "next_obs"))
        for index, column in enumerate(rows[name].T)
    }
    names = {"t": "step", "actions": "action", "rewards": "reward"}
    names |= {"terminateds": "terminated", "truncateds": "truncated"}
    scalars = {title: rows[name] for name, title in names.items()}
    return pa.table({"episode": pa.array(source.ids()).take(rows["episode"]), **scalars, **vectors})


def save(case: str, source: Source, folder: Path) -> None:
    folder.mkdir(parents=True)
    if case == "parquet":
        pq.write_table(table_of(source), folder / "steps.parquet")
        return
    table, files = flat_table(source), min(BACKFILL_FILES, len(source)) if case == "backfill" else 1
    for number, rows in enumerate(np.array_split(np.arange(source.steps), files)):  # Cut in mid-episode.
        part, style = table[rows[0] : rows[-1] + 1], csv.WriteOptions(quoting_style="none")
        csv.write_csv(part, folder / f"steps-{number:05}.csv", style)
