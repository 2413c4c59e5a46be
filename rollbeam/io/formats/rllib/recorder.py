"""What the names of the recorder's files say.

It flushes its buffer as a "write": numbered blocks with one prefix, in a folder named for the worker and
its count of samples.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from rollbeam.errors import DataError, option
from rollbeam.io.formats.contract import Format, Notes, Part, Source, Survey, content_hash
from rollbeam.io.formats.parquet_files import parquet_files
from rollbeam.io.storage import Location

_BLOCK_FILE = re.compile(r"(.+_[0-9a-f]{32})_(\d{6,})-\d+\.parquet")
_FOLDER = re.compile(r"run-(\d+)-(\d+)")
# Several runs of the recorder can share folders, so a write's forerunner may be a few writes back.
_NEIGHBOURS = 4

# The old API stack's, which writes JSON instead.
JSON_FILE = re.compile(r"output-.*_(worker-\d+)_\d+\.json.*")
ONE_FORMAT = "A source holds one format: name each folder as a source of its own, or move this file out."


def write_name(part: Part) -> str:
    """The name of the write that made a file. Compared as text, these names grow with time."""
    match = _BLOCK_FILE.fullmatch(part.location.name)
    return match[1] if match else part.location.name


def write_key(part: Part) -> str:
    return f"{part.location.parent}/{write_name(part)}"


def worker_and_counter(location: Location) -> tuple[str, int] | None:
    match = _FOLDER.fullmatch(location.parent.name)
    return (f"{location.parent.parent}/{match[1]}", int(match[2])) if match else None


def by_write(surveys: Iterable[Survey]) -> Iterator[list[Survey]]:
    return (list(files) for _, files in itertools.groupby(surveys, lambda survey: write_key(survey.part)))


def named_fingerprint(part: Part) -> str:
    """A hash of a file's content and name. One-row files of a small discrete environment can be identical."""
    return hashlib.sha256(f"{part.location.name} {content_hash(part.files)}".encode()).hexdigest()


def report_missing_blocks(surveys: Iterable[Survey], notes: Notes) -> None:
    after = [survey.part for survey in surveys if survey.part.detail and not survey.converted]
    if after:
        notes.warn(
            f"The recorder's block numbers skip {sum(part.detail for part in after)} file(s), the first "
            f"just before {after[0].location}. Those rows are missing. If files were still arriving, "
            f"convert into a new dataset with {option('min_age')}."
        )


class RecordedFormat(Format):
    """The base class of the readers of the files that RLlib's recorder writes.

    A part is one file. Its detail counts the blocks that are missing just before it.
    """

    def parts(self, source: Source) -> list[Part]:
        for entry in source.files if self.options.format is None else ():
            if JSON_FILE.fullmatch(entry.location.name):
                raise DataError("it is RLlib's JSON, among Parquet files", ONE_FORMAT, place=entry.location)
        parts = []
        listed = (Part((entry,)) for entry in parquet_files(source))
        for _, folder in itertools.groupby(listed, lambda part: part.location.parent):
            files = list(folder)
            recorded = all(_BLOCK_FILE.fullmatch(part.location.name) for part in files)
            for _, write in itertools.groupby(
                sorted(files, key=write_name) if recorded else files, write_name
            ):
                previous = -1
                for part in write:
                    match = _BLOCK_FILE.fullmatch(part.location.name)
                    block = int(match[2]) if match and part.location != source.root else 0
                    parts.append(Part(part.files, max(0, block - previous - 1)))
                    previous = block
        return parts

    def context(self, parts: Sequence[Part], is_new: Sequence[bool]) -> Iterable[int]:
        """The writes and folders next to a new file, which it may repeat."""
        near: set[int] = set()
        for key, reach in ((write_key, _NEIGHBOURS), (_recorder_folder, 1)):
            keys = list(map(key, parts))
            groups = [list(files) for _, files in itertools.groupby(range(len(parts)), keys.__getitem__)]
            wanted = {
                neighbour
                for index, files in enumerate(groups)
                if any(is_new[file] for file in files)
                for neighbour in range(max(0, index - reach), min(len(groups), index + reach + 1))
            }
            near.update(file for index in wanted for file in groups[index])
        return near

    def waits_for(self, part: Part, earlier: Part) -> bool:
        """A worker's later blocks and writes go on with the episodes of its earlier ones."""
        return _stream(part.location) == _stream(earlier.location)


def _recorder_folder(part: Part) -> str:
    return part.location.parent.url if worker_and_counter(part.location) else part.key


def _stream(location: Location) -> str:
    found = worker_and_counter(location)
    return found[0] if found else location.parent.url
