"""Opening other people's Parquet files."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.errors import DataError
from rollbeam.io.dataset.data_file import reading
from rollbeam.io.sources.contract import CutShort, Source, open_source
from rollbeam.io.storage.location import Entry, Location

_MAGIC = b"PAR1"


def parquet_files(source: Source) -> list[Entry]:
    return source.ending_in(".parquet", ".pq")


@contextlib.contextmanager
def open_parquet(location: Location) -> Iterator[pq.ParquetFile]:
    """The file, read a buffer at a time. Whatever Arrow raises inside the block names it."""
    with open_source(location) as opened, reading(location):
        try:
            file = pq.ParquetFile(
                opened, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            size = opened.seek(0, 2)
            ends = [opened.read(4) for _ in map(opened.seek, (0, max(0, size - 4)))]
            if _MAGIC.startswith(ends[0]) and (ends[1] != _MAGIC or size == 4):
                raise CutShort(
                    "the Parquet file is cut short, with no footer",
                    "Restore it.",
                    place=location,
                ) from error
            raise
        yield file


def first_schema(source: Source) -> pa.Schema | None:
    """The schema and footer keys of the first Parquet file that can be read and has rows, for detection."""
    for entry in parquet_files(source):
        with contextlib.suppress(DataError), open_parquet(entry.location) as file:
            if file.metadata.num_rows:
                return file.schema_arrow
    return None
