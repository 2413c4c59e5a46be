"""Numbered files that keep to the limits on rows and bytes."""

import abc
import contextlib
import sys
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.io.exports.options import ExportOptions
from rollbeam.io.exports.outlet import Outlet

# Generous: a column chunk's entry in the footer is under 100 bytes without statistics.
_FOOTER_BYTES_PER_CHUNK = 160


class RotatingFiles(abc.ABC):
    """Only a single row that is larger than the size limit exceeds it."""

    def __init__(self, options: ExportOptions, outlet: Outlet, suffix: str) -> None:
        self._outlet, self._suffix = outlet, suffix
        self._most_rows = options.writing.max_rows_per_file or sys.maxsize
        self._most_bytes = sys.maxsize if options.is_one_file else options.writing.max_file_size
        self._sink: Any = None
        self._path = ""
        self._rows = self._files = 0

    @abc.abstractmethod
    def _size_with(self, rows: Any, limit: int) -> int:
        """At least the current file's size with `rows` added, and close to it if that is above `limit`."""

    @abc.abstractmethod
    def _put(self, rows: Any) -> None: ...

    def write(self, rows: Any) -> None:
        guess = sys.maxsize
        while len(rows):
            count = min(len(rows), self._most_rows - self._rows, guess)
            wanted = count
            while count and (size := self._size_with(rows[:count], self._most_bytes)) > self._most_bytes:
                used = self._sink.tell() if self._sink else 0
                share = max(0, self._most_bytes - used) / (size - used)
                count = min(count - 1, int(count * share * 0.97))
            if self._sink is None:
                count, self._path = max(count, 1), self._outlet.new_path()
                self._sink = pa.OSFile(self._path, "wb")
                guess = 2 * count  # So that small files do not each measure all the remaining rows.
            if count:
                self._put(rows[:count])
                self._rows += count
                rows = rows[count:]
            if count < wanted or self._rows >= self._most_rows:
                self.finish()

    def finish(self) -> None:
        """Hand over the current file."""
        if self._sink is not None:
            self._end()
            self._outlet.add_data(self._path, f"part-{self._files:06d}{self._suffix}")
            self._sink, self._rows, self._files = None, 0, self._files + 1

    def close(self) -> None:
        if self._sink is not None:
            with contextlib.suppress(OSError, pa.ArrowException):  # A failure is already on its way.
                self._end()

    def _end(self) -> None:
        self._sink.close()


class LineFiles(RotatingFiles):
    """Takes arrays of lines, each with its line break."""

    def _size_with(self, rows: pa.Array, limit: int) -> int:
        return int((self._sink.tell() if self._sink else 0) + pc.sum(pc.binary_length(rows)).as_py())

    def _put(self, rows: pa.Array) -> None:
        whole = pa.LargeListArray.from_arrays([0, len(rows)], rows)
        self._sink.write(pc.binary_join(whole, pa.scalar("", rows.type))[0].as_buffer())


class ParquetFiles(RotatingFiles):
    """Takes record batches of one schema, in which each column is one Parquet column."""

    def __init__(self, options: ExportOptions, outlet: Outlet) -> None:
        super().__init__(options, outlet, ".parquet")
        self._writer: Any = None
        self._groups = 0

    def _size_with(self, rows: pa.RecordBatch, limit: int) -> int:
        held = self._groups * rows.num_columns * _FOOTER_BYTES_PER_CHUNK
        held += self._sink.tell() if self._sink else 0
        # Parquet stores a byte in four at worst, so well below the limit nothing needs measuring.
        if (most := held + 5 * rows.nbytes + (1 << 20)) <= limit:
            return int(most)
        sink = pa.MockOutputStream()
        with _open_parquet(sink, rows.schema) as writer:
            writer.write_batch(rows, row_group_size=len(rows))
        return int(held + sink.size() + rows.num_columns * 16)  # Offsets are longer in a larger file.

    def _put(self, rows: pa.RecordBatch) -> None:
        self._writer = self._writer or _open_parquet(self._sink, rows.schema)
        self._writer.write_batch(rows, row_group_size=len(rows))
        self._groups += 1

    def _end(self) -> None:
        writer, self._writer, self._groups = self._writer, None, 0
        if writer is not None:
            writer.close()
        super()._end()


def _open_parquet(sink: Any, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        sink, schema, compression="zstd", write_statistics=False, write_page_checksum=True
    )
