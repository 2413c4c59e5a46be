"""Recognising episodes that come again under other ids, as in a pruned or merged copy of a dataset."""

import base64
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, option
from rollbeam.io.dataset.identity import row_hashes
from rollbeam.io.dataset.metadata import text_digest
from rollbeam.io.formats.lerobot.columns import FeatureColumn, RowCursor, RowError, numbers
from rollbeam.io.sources.contract import History, Survey

_ROWS, _MOST_ELEMENTS = 8192, 256
_FEWEST_MOVES = 8  # An episode with fewer changes of fractional values may equal another by chance.
_RECORD = np.dtype([("digest", "<u8"), ("id", "<u4")])


def episode_digests(file: pq.ParquetFile, columns: Mapping[str, FeatureColumn], offsets: Array) -> Array:
    """A hash of each episode's states and actions, which editing keeps. It is 0 where they say too little."""
    spaces = {
        name: column.space
        for name, column in sorted(columns.items())
        if name.startswith(("action", "observation")) and column.kind == "numbers"
        if isinstance(column.space, Tensor) and 0 < column.space.size <= _MOST_ELEMENTS
    }
    digests, moves = np.zeros((2, len(offsets) - 1), np.uint64)
    cursor, previous = RowCursor(file, list(spaces), _ROWS), None
    for start in range(0, offsets[-1] if spaces else 0, _ROWS):
        rows = np.arange(start, min(offsets[-1], start + _ROWS))
        try:
            stored = cursor.take(start, start + len(rows))
            values = [numbers(name, stored[name], spaces[name]).reshape(len(rows), -1) for name in spaces]
        except (RowError, pa.ArrowException, OSError, ValueError):
            return np.zeros_like(digests)  # Reading reports the damage, with its row.
        hashes, episodes = combined(*map(row_hashes, values)), np.searchsorted(offsets, rows, "right") - 1
        np.add.at(digests, episodes, combined(hashes, rows - offsets[episodes]))
        cells = np.hstack(values, dtype=float)
        before, previous = np.vstack([cells[0] if previous is None else previous, cells[:-1]]), cells[-1]
        np.add.at(moves, episodes[((cells > np.floor(cells)) & (cells != before)).any(axis=1)], np.uint64(1))
    return np.where(moves >= _FEWEST_MOVES, digests, np.uint64(0))


def episode_ids(survey: Survey, listed: Array) -> pa.Array:
    """The ids of the episodes with these numbers: those that an export kept, or else the file's."""
    kept, ids = survey.detail.ids, survey.ids(listed)
    return pc.coalesce(pa.array(map(kept.get, listed.tolist()), pa.string()), ids) if kept else ids


def memo_of(survey: Survey) -> str:
    """A digest of the dataset's folder, then base64 of each episode's digest and the hash of its id."""
    contents = survey.detail
    ids = episode_ids(survey, contents.table.numbers)
    records = np.rec.fromarrays([contents.digests, hash_ids(ids)], _RECORD)[contents.digests != 0]
    folder = text_digest(survey.part.detail.dataset.folder.url)[:8]
    return f"{folder} {base64.b64encode(records.tobytes()).decode()}" if len(records) else ""


def check_not_repeated(surveys: Sequence[Survey], memos: Mapping[str, str], history: History) -> None:
    """Refuse a file with episodes that another dataset has under other ids. `memos` are those of `surveys`.

    They are not dropped, since their videos or tasks may differ. A dataset's own twins are kept, unless
    a correction has moved an episode out of a file whose rows stay.
    """
    earlier = {key: memo for key, memo in history.memos.items() if memo and key not in memos}
    parts = earlier | {key: memo for key, memo in memos.items() if memo}
    if len(parts) == len(earlier):
        return
    keys, (folders, texts) = list(parts), zip(*(memo.split() for memo in parts.values()), strict=True)
    listed = [np.frombuffer(base64.b64decode(text), _RECORD) for text in texts]
    records, owners = np.concatenate(listed), np.repeat(range(len(keys)), list(map(len, listed)))
    _, firsts, groups = np.unique(records["digest"], return_index=True, return_inverse=True)
    rows = np.sort(np.unique(combined(records["digest"], records["id"]), return_index=True)[1])
    pairs = np.stack([owners[rows], owners[firsts[groups[rows]]]], axis=1)[rows != firsts[groups[rows]]]
    by_key = {survey.part.key: survey for survey in surveys}
    for (own, other), count in zip(*np.unique(pairs, axis=0, return_counts=True), strict=True):
        if (survey := by_key.get(keys[own])) is None or survey.detail.ids:
            continue
        is_moved = other < len(earlier) and history.forgets and not survey.again
        if folders[own] != folders[other] or is_moved:
            raise DataError(
                f"{count:,} of its episodes have the same states and actions as episodes of {keys[other]}, "
                "as in a pruned or merged copy",
                "Read only one of the two, and convert it into a dataset of its own. To have those "
                f"episodes twice, add {option('id_scope', 'file')}.",
                place=keys[own],
            )
