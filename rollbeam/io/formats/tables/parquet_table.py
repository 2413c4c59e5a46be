"""Parquet files, a few MB of a row group at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rollbeam.errors import DataError
from rollbeam.io import limits
from rollbeam.io.formats import text as streams
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.formats.tables.packed_cells import unpacked
from rollbeam.io.formats.tables.rows import Origin, RawRows
from rollbeam.io.formats.tables.table_file import Position, TableBlock, TableFile

_MOST_ROWS, _PROBED_ROWS = 1 << 16, 16


@dataclass
class ParquetTable(TableFile):
    def blocks(self, start: Position | None = None) -> Iterator[TableBlock]:
        first, _, row = start or Position(0, 0, 0)
        origin = Origin(str(self.location))
        with open_parquet(self.location) as file:
            if len(set(names := file.schema_arrow.names)) < len(names):
                raise DataError("two columns have the same name", "Rename one.", place=self.location)
            for group in range(first, file.num_row_groups):
                stored = file.metadata.row_group(group)
                if not stored.num_rows:
                    continue
                # The stored size is after dictionary encoding, so the first rows are measured too.
                row_bytes = stored.total_byte_size // stored.num_rows
                limits.check_size(row_bytes, limits.MAX_CELL_BYTES, f"{origin.place(row)}: the average row")
                probed = min(_PROBED_ROWS, max(1, streams.BLOCK_BYTES // max(1, row_bytes)))
                for probe in file.iter_batches(probed, [group], use_threads=False):
                    row_bytes = max(row_bytes, probe.nbytes // len(probe))
                    break
                size = min(_MOST_ROWS, max(1, streams.BLOCK_BYTES // max(1, row_bytes)))
                position: Position | None = Position(group, row, row)
                for batch in file.iter_batches(size, [group], use_threads=False):
                    batch.validate(full=True)
                    for rows in unpacked(RawRows(batch, origin, np.arange(row, row + len(batch)), row)):
                        yield TableBlock(rows, rows.batch.nbytes, position)
                        position = None
                    row += len(batch)
