"""Which episodes a table would number wrongly if it were converted before another."""

import contextlib
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.formats.contract import CutShort
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.formats.tables.mapping import find_roles
from rollbeam.io.formats.tables.rows import has_ended, read_keys
from rollbeam.io.formats.tables.table_file import TableFile


class Counted(NamedTuple):
    """The hashed ids of a file's episodes whose `t` counts rows, and of those among them that go on."""

    episodes: Array = np.zeros(0, np.uint64)
    open: Array = np.zeros(0, np.uint64)


def counted_episodes(file: TableFile, options: ReadOptions) -> Counted:
    """Find the episodes in as much of the file as can be read. Any damage is reported when it is surveyed."""
    seen, ended = [Counted().episodes], [Counted().episodes]

    def read() -> None:
        for block in file.blocks():
            roles = find_roles(block.rows.batch.schema.names, options.mapping)
            if "t" in roles or "eps_id" not in roles:
                return
            keys = read_keys(block.rows, roles)
            assert keys.ids is not None
            hashes = hash_ids(keys.ids.filter(keys.placed))
            seen.append(np.unique(hashes))
            ended.append(hashes[has_ended(keys.endings[keys.placed])])

    with contextlib.suppress(DataError):
        try:
            read()
        except CutShort:
            file.drops_last_record = True
            read()
    episodes = np.unique(np.concatenate(seen))
    return Counted(episodes, np.setdiff1d(episodes, np.concatenate(ended)))
