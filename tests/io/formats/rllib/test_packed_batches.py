"""Cells decompressed together, against Python's base64 and the lz4 package on each cell alone."""

import base64
import random

import lz4.frame
import pyarrow as pa
import pytest

from rollbeam.errors import DataError
from rollbeam.io.formats.rllib.cells import decompress, decompress_all
from tests.support.rllib_files import mutated, pack_bytes

CONTENT = b"left, right, " * 5 + bytes(range(40))
FRAME = lz4.frame.compress(CONTENT)
CELL = base64.b64encode(FRAME)


def together(cells, room=1000):
    found = decompress_all(pa.array([b"=", *cells], pa.large_binary())[1:], room)
    return None if found is None else found.to_pylist()


def test_every_padding_and_frames_of_several_blocks():
    generator = random.Random(0)
    sizes = [*range(1, 80), 65_535, 65_536, 65_537, 200_000]
    contents = [make(size) for size in sizes for make in (generator.randbytes, bytes)]
    cells = [pack_bytes(content) for content in contents]
    assert {cell.count("=") for cell in cells} == {0, 1, 2}
    assert together(cells, room=200_000) == contents
    assert together(cells, room=199_999) is None


@pytest.mark.parametrize(
    "cells",
    [
        [b""],
        [CELL + b"AAAA"],
        [CELL[:40] + b"AA==" + CELL[40:]],
        [CELL[:40], CELL[40:]],
        [base64.b64encode(FRAME * 2)],
        [base64.b64encode(FRAME + bytes(4))],
        # End to end these are sound frames, but not one for each cell.
        [base64.b64encode(FRAME[:-4]), base64.b64encode(FRAME[-4:] + FRAME)],
        [pack_bytes(CONTENT, store_size=False)],
        [pack_bytes(CONTENT, content_checksum=True)],
    ],
    ids=range(9),
)
def test_damaged_and_unusual_cells_are_left(cells):
    assert together([CELL, *cells, CELL]) is None


@pytest.mark.parametrize("change", [-1, 1, 10_000_000])
def test_a_frame_is_held_to_its_declared_size(change):
    def frame(declared, actual):
        return base64.b64encode(
            lz4.frame.compress(b"x" * declared)[:15] + lz4.frame.compress(b"x" * actual)[15:]
        )

    assert together([frame(100, 100)] * 2) == [b"x" * 100] * 2
    assert together([frame(100, 100 + change), frame(100, max(1, 100 - change))], room=1 << 16) is None


@pytest.mark.parametrize("layer", ["text", "frame"])
def test_a_mutated_cell_reads_as_it_does_alone_or_is_left(layer):
    generator, outcomes = random.Random(0), set()
    for _ in range(1000):
        cell = mutated(CELL, generator) if layer == "text" else base64.b64encode(mutated(FRAME, generator))
        try:
            alone = [CONTENT, decompress(cell), CONTENT]
        except DataError:
            alone = None
        found = together([CELL, cell, CELL])
        assert found in (None, alone)
        outcomes.add(found is None)
    assert outcomes == {True, False}
