"""DuckDB, shut off from extensions and files. Names and values reach it as data, never as SQL."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa


def connect(**settings: str) -> Any:
    import duckdb

    config = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false", "threads": "1"}
    connection = duckdb.connect(":memory:", config={**config, **settings})
    connection.execute("SET python_enable_replacements = false; SET enable_progress_bar = false")
    connection.execute("SET enable_external_access = false")
    return connection


@functools.cache
def _shared(process: int) -> Any:
    return connect(temp_directory="")


def query(sql: str, column: pa.Array, parameters: Sequence[object] = ()) -> pa.Array:
    """The one column that `sql` selects from the table `cells`, in which `cell` is `column`."""
    with _shared(os.getpid()).cursor() as cursor:
        cursor.register("cells", pa.table({"cell": column}))
        return cursor.sql(sql, params=parameters or None).to_arrow_table().column(0).combine_chunks()
