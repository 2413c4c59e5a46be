"""DreamerV3's replay folders, in which episodes run on from one npz chunk to the next."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.formats.arrays.npz import open_archive
from rollbeam.io.formats.arrays.stored import PathGroup, StoredArray
from rollbeam.io.sources.contract import located
from rollbeam.io.storage.location import Entry

_NAME = re.compile(r"\d{8}T\d{6}F\d{6}-(\w+)-(\w+)-(\d{1,9})\.npz")


class Chunk(NamedTuple):
    """Only the first `rows` of its arrays were written."""

    entry: Entry
    id: str
    successor: str
    rows: int


def _fullest(files: Sequence[Entry]) -> dict[str, Chunk]:
    """A chunk is saved again, under another name, as it fills."""
    matches = ((entry, _NAME.fullmatch(entry.location.name)) for entry in files)
    chunks = [Chunk(entry, match[1], match[2], int(match[3])) for entry, match in matches if match]
    return {
        chunk.id: chunk
        for chunk in sorted(chunks, key=lambda chunk: (chunk.rows, chunk.successor.strip("0")))
    }


def chains(files: Sequence[Entry]) -> list[list[Chunk]]:
    """The runs of chunks that follow one another, each from one environment."""
    chunks, found = _fullest(files), []
    successors = {chunk.successor for chunk in chunks.values()}
    for head in sorted(chunks.keys() - successors, key=lambda name: chunks[name].entry.location.url):
        found.append([chunks.pop(head)])
        while found[-1][-1].successor in chunks:
            found[-1].append(chunks.pop(found[-1][-1].successor))
    return found


def grouped(files: Sequence[Entry]) -> list[tuple[Entry, ...]]:
    """The files of each chain, oldest first, and each other file alone."""
    heads = {chunk.id: chain[0].id for chain in chains(files) for chunk in chain}
    groups: dict[object, list[Entry]] = {}
    for entry in files:
        match = _NAME.fullmatch(entry.location.name)
        groups.setdefault(heads.get(match[1], entry) if match else entry, []).append(entry)
    return [tuple(sorted(group, key=_age)) for group in groups.values()]


def _age(entry: Entry) -> tuple[str, int]:
    match = _NAME.fullmatch(entry.location.name)
    return (match[0][:22], int(match[3])) if match else ("", 0)


def open_chain(chain: Sequence[Chunk]) -> PathGroup:
    with open_archive(chain[0].entry.location) as members:
        return PathGroup.of(
            {
                path: functools.partial(_Joined, chain, array)
                for path, array in members.items()
                if not array.is_single
            }
        )


class _Joined(StoredArray):
    """One array of all the chunks, end to end."""

    def __init__(self, chain: Sequence[Chunk], first: StoredArray) -> None:
        self._chain, self._offsets = chain, offsets_of([chunk.rows for chunk in chain])
        self.path, self.shape, self.dtype, self.fault = first.path, first.shape, first.dtype, first.fault
        self.rows, self.row_bytes = int(self._offsets[-1]), first.row_bytes
        self._held: tuple[int, Array] | None = None

    def read(self, start: int, stop: int) -> Array:
        first, last = np.searchsorted(self._offsets, (start, stop - 1), "right") - 1
        values = np.concatenate([self._chunk(number) for number in range(first, last + 1)])
        return values[start - self._offsets[first] :][: stop - start]

    def _chunk(self, number: int) -> Array:
        if self._held is None or self._held[0] != number:
            chunk = self._chain[number]
            with located(chunk.entry.location), open_archive(chunk.entry.location) as members:
                array = members.get(self.path)
                if (
                    array is None
                    or array.rows < chunk.rows
                    or (array.shape, array.dtype) != (self.shape, self.dtype)
                ):
                    raise DataError(
                        f"{self.path} is not as the chunk's name and the first chunk say", "Restore it."
                    )
                self._held = number, array.whole()[: chunk.rows]
        return self._held[1]
