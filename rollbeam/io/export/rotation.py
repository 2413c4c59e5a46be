"""Numbered files that keep to the limits on rows and bytes."""

import abc
import contextlib
import functools
import sys
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.io.dataset.rolling import FOOTER_BYTES_PER_CHUNK, RollingPolicy, parquet_bytes
from rollbeam.io.export.writer import ExportFiles, ExportOptions


class RotatingFiles(abc.ABC):
    """Writes rows to numbered files, and begins the next where the rolling policy says."""

    def __init__(self, options: ExportOptions, output: ExportFiles, suffix: str) -> None:
        self._output, self._suffix = output, suffix
        self._policy = RollingPolicy() if options.is_one_file else RollingPolicy.of(options.writing)
        self._sink: Any = None
        self._path = ""
        self._rows = self._files = 0

    @property
    def _size(self) -> int:
        """At least what the current file would take if it were closed now."""
        return int(self._sink.tell()) if self._sink else 0

    @abc.abstractmethod
    def _measure(self, rows: Any, count: int, room: float) -> int:
        """The bytes that the first `count` rows would add. See `RollingPolicy.rows_that_fit`."""

    @abc.abstractmethod
    def _put(self, rows: Any) -> None: ...

    def write(self, rows: Any) -> None:
        guess = sys.maxsize
        while len(rows):
            wanted = min(len(rows), guess)
            count = self._policy.rows_that_fit(
                wanted, self._rows, self._size, functools.partial(self._measure, rows)
            )
            if self._sink is None:
                count, self._path = max(count, 1), self._output.new_path()
                self._sink = pa.OSFile(self._path, "wb")
                guess = 2 * count  # So that small files do not each measure all the remaining rows.
            if count:
                self._put(rows[:count])
                self._rows += count
                rows = rows[count:]
            if count < wanted or self._rows >= self._policy.max_rows:
                self.finish()

    def finish(self) -> None:
        """Hand over the current file."""
        if self._sink is not None:
            self._end()
            self._output.add_data(self._path, f"part-{self._files:06d}{self._suffix}")
            self._sink, self._rows, self._files = None, 0, self._files + 1

    def close(self) -> None:
        if self._sink is not None:
            with contextlib.suppress(OSError, pa.ArrowException):  # A failure is already on its way.
                self._end()

    def _end(self) -> None:
        self._sink.close()


class LineFiles(RotatingFiles):
    """Takes arrays of lines, each with its line break."""

    def _measure(self, rows: pa.Array, count: int, room: float) -> int:
        return int(pc.sum(pc.binary_length(rows[:count])).as_py())

    def _put(self, rows: pa.Array) -> None:
        whole = pa.LargeListArray.from_arrays([0, len(rows)], rows)
        self._sink.write(pc.binary_join(whole, pa.scalar("", rows.type))[0].as_buffer())


class ParquetFiles(RotatingFiles):
    """Takes record batches of one schema, in which each column is one Parquet column."""

    def __init__(self, options: ExportOptions, output: ExportFiles) -> None:
        super().__init__(options, output, ".parquet")
        self._writer: Any = None
        self._chunks = 0

    @property
    def _size(self) -> int:
        return super()._size + self._chunks * FOOTER_BYTES_PER_CHUNK

    def _measure(self, rows: pa.RecordBatch, count: int, room: float) -> int:
        def encode() -> int:
            sink = pa.MockOutputStream()
            with _open_parquet(sink, rows.schema) as writer:
                writer.write_batch(rows[:count], row_group_size=count)
            return int(sink.size() + rows.num_columns * 16)  # Offsets are longer in a larger file.

        return parquet_bytes(rows[:count].nbytes + rows.num_columns * FOOTER_BYTES_PER_CHUNK, room, encode)

    def _put(self, rows: pa.RecordBatch) -> None:
        self._writer = self._writer or _open_parquet(self._sink, rows.schema)
        self._writer.write_batch(rows, row_group_size=len(rows))
        self._chunks += rows.num_columns

    def _end(self) -> None:
        writer, self._writer, self._chunks = self._writer, None, 0
        if writer is not None:
            writer.close()
        super()._end()


def _open_parquet(sink: Any, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        sink, schema, compression="zstd", write_statistics=False, write_page_checksum=True
    )
