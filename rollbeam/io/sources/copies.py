"""Recognising episodes that come again under other ids, as in a pruned or merged copy of a source.

Ids that a reader makes up from a file's content differ between such copies, so episodes are compared by
digests of their values. Each source keeps its smallest digests, which is a sample that copies agree on.
"""

import base64
import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode
from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array, leaves
from rollbeam.episodes.spaces import undeclared
from rollbeam.errors import DataError, option
from rollbeam.io.dataset.identity import PREFIX_LENGTH, order_values, row_hashes
from rollbeam.io.dataset.metadata import Json

SAMPLE_SIZE = 128
_MOST_ELEMENTS = 256  # Larger tensors are images, which a copy may have encoded anew.
_FEWEST_MOVES = 8  # An episode with fewer changes of fractional values may equal another by chance.
# `head` and `tail` are the sums of the fractional parts in a piece's first and last step.
_PIECE = np.dtype({"names": ["id", "first_t", "digest", "moves", "head", "tail"], "formats": [*"QqQqff"]})


class Owner(NamedTuple):
    """A part as the source of episodes.

    Attributes:
        key: Its key among a dataset's sources, and `url` its name in messages.
        prefix: What the ids that are made up for it begin with, before the hyphen.
        dataset: A digest that the parts of one dataset share. A part that stands alone has its own.
    """

    key: str
    url: str
    prefix: str
    dataset: str


@dataclass
class Sample:
    """A source's smallest digests, and the `pieces` of the episodes that were not read in one batch."""

    digests: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    pieces: list[Array] = field(default_factory=list)
    steps: int = 0

    def merge(self, other: "Sample") -> None:
        self.digests = _smallest(self.digests, other.digests)
        self.pieces += other.pieces
        self.steps += other.steps

    def finished(self) -> Array:
        return _smallest(self.digests, _digests(np.concatenate([np.zeros(0, _PIECE), *self.pieces])))


def _smallest(*parts: Array) -> Array:
    """A digest that several episodes have is kept twice."""
    digests, counts = np.unique(np.concatenate(parts), return_counts=True)
    return np.repeat(digests[:SAMPLE_SIZE], np.minimum(counts[:SAMPLE_SIZE], 2))


def add_episodes(samples: dict[Owner, Sample], owners: Sequence[Owner], batch: Episodes) -> None:
    """Add the batch's episodes that have made-up ids to the samples of their owners."""
    whole, lengths = batch.whole, batch.lengths
    if not (wanted := ~whole | (lengths > _FEWEST_MOVES)).any():
        return
    starts = pc.utf8_slice_codeunits(batch.id_column, 0, PREFIX_LENGTH - 1)
    numbers = pc.index_in(starts, pa.array([each.prefix for each in owners])).fill_null(-1).to_numpy()
    if not (wanted := wanted & (numbers >= 0)).any() or not (cells := _cells(batch)).size:
        return
    pieces = _pieces(batch, cells)
    for number in np.unique(numbers[wanted]).tolist():
        own = wanted & (numbers == number)
        digests, cut = _digests(pieces[own & whole]), pieces[own & ~whole]
        sample = Sample(digests, [cut] if len(cut) else [], int(lengths[own].sum()))
        samples.setdefault(owners[number], Sample()).merge(sample)


def _cells(batch: Episodes) -> Array:
    """The numbers in each step's observation and action, which editing keeps."""
    spaces = {name: batch.spec.space(name) for name in ("obs", "actions") if name in batch.columns}
    nests = tuple(decode(batch.steps[name], space and undeclared(space)) for name, space in spaces.items())
    arrays = [
        np.ma.getdata(leaf).reshape(batch.num_steps, leaf[0].size)
        for leaf in leaves(nests)
        if leaf.dtype.kind in "biuf" and leaf[0].size <= _MOST_ELEMENTS
    ]
    with np.errstate(over="ignore"):  # Single precision, since a copy may have no more.
        return np.hstack([np.zeros((batch.num_steps, 0)), *arrays], dtype=np.float32)


def _pieces(batch: Episodes, cells: Array) -> Array:
    pieces, firsts = np.zeros(len(batch), _PIECE), batch.offsets[:-1]
    # The times tell two runs of a seeded task from two copies of one run.
    times = [order_values(batch.steps["timestamp"])[0]] if "timestamp" in batch.columns else []
    fractions = np.nansum(np.modf(cells)[0], axis=1)
    moves = np.append(False, fractions[1:] != fractions[:-1])
    moves[firsts] = False
    pieces["id"], pieces["first_t"] = hash_ids(batch.id_column), batch.first_t
    pieces["digest"] = np.add.reduceat(combined(row_hashes(cells), batch.t, *times), firsts)
    pieces["moves"] = np.add.reduceat(moves, firsts, dtype=np.int64)
    pieces["head"], pieces["tail"] = fractions[firsts], fractions[batch.offsets[1:] - 1]
    return pieces


def _digests(pieces: Array) -> Array:
    """Those of the pieces' episodes that move enough. They do not depend on where an episode was cut."""
    pieces = pieces[np.lexsort((pieces["first_t"], pieces["id"]))]
    begins = np.append(True, pieces["id"][1:] != pieces["id"][:-1])[: len(pieces)]
    moves = pieces["moves"] + (~begins & (pieces["head"] != np.roll(pieces["tail"], 1)))
    digests, moves = (np.add.reduceat(each, np.flatnonzero(begins)) for each in (pieces["digest"], moves))
    return np.asarray(digests[moves >= _FEWEST_MOVES])


def _stored(record: Json) -> tuple[str, Array]:
    dataset, _, digests = record.get("sample", "").partition(" ")
    return dataset, np.frombuffer(base64.b64decode(digests), "<u8")


def keep_samples(
    samples: Mapping[Owner, Sample], records: dict[str, Json], known: Mapping[str, Json]
) -> None:
    """Put the samples into the sources' new `records`. A source that has only grown keeps its `known` one."""
    by_key = {owner.key: owner for owner in samples}
    for key, record in records.items():
        earlier = known.get(key, {})
        dataset, digests = _stored(earlier if earlier.get("token") == record.get("token") else {})
        if owner := by_key.get(key):
            new = samples[owner].finished()
            dataset, digests = owner.dataset, _smallest(new, digests[~np.isin(digests, new)])
        records[key] = {name: value for name, value in record.items() if name != "sample"}
        if len(digests):
            records[key]["sample"] = f"{dataset} {base64.b64encode(digests.astype('<u8').data).decode()}"


def find_copies(
    samples: Mapping[Owner, Sample], known: Mapping[str, Json], replaced: Collection[str] = ()
) -> dict[str, DataError]:
    """By URL, the errors of the parts whose dataset repeats episodes of another, or of a `known` source.

    Such episodes are not dropped, since their rewards, videos or tasks may differ. Of two new datasets, the
    smaller is the copy. `replaced` has the prefixes of corrected parts.
    """
    steps = collections.Counter[str]()
    for owner, sample in samples.items():
        steps[owner.dataset] += sample.steps
    new = [(owner, samples[owner].finished()) for owner in samples]
    new.sort(key=lambda each: (-steps[each[0].dataset], each[0].url))
    if not any(len(digests) for _, digests in new):
        return {}
    old = _known_samples(known, {*(owner.prefix for owner in samples), *replaced})
    # A correction may have moved an episode out of a file whose rows stay.
    names = [owner.dataset + "?" * bool(replaced) for owner, _ in old] + [owner.dataset for owner, _ in new]
    owners, listed = zip(*old, *new, strict=True)
    datasets = np.unique(names, return_inverse=True)[1]
    sources = np.repeat(np.arange(len(owners)), list(map(len, listed)))
    errors: dict[str, DataError] = {}
    for own, other in _repeats(np.concatenate(listed), datasets[sources], sources, len(old)):
        error = DataError(
            "some of its episodes have the same observations and actions as episodes of "
            f"{owners[other].url}, as in a pruned or merged copy",
            "Leave it out, or convert it into a dataset of its own. If those episodes did happen twice, "
            f"as in a seeded task, add {option('id_scope', 'file')}.",
            place=owners[own].url,
        )
        errors.setdefault(owners[own].dataset, error)
    return {owner.url: errors[owner.dataset] for owner, _ in new if owner.dataset in errors}


def _known_samples(known: Mapping[str, Json], being_read: Collection[str]) -> list[tuple[Owner, Array]]:
    """One for each source, though it may have had several names."""
    urls = {record["log"]: key for key, record in known.items() if record.get("log")}
    found = {}
    for key, record in known.items():
        if "sample" in record and (prefix := record["identity"][:16]) not in being_read:
            dataset, digests = _stored(record)
            found[prefix] = Owner(key, urls.get(key, key), prefix, dataset), digests
    return list(found.values())


def _repeats(digests: Array, datasets: Array, sources: Array, first_new: int) -> list[list[int]]:
    """Pairs of a new source and an earlier one, whose datasets share more episodes than chance explains.

    Equal episodes within one dataset show how often the task gives them by itself.
    """
    _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
    _, rows, counts = np.unique(combined(digests, datasets), return_index=True, return_counts=True)
    twins, originals = rows[counts > 1], firsts[kinds]
    by_chance = np.bincount(datasets[twins], minlength=datasets.max() + 1)
    is_shared = (datasets != datasets[originals]) & ~np.isin(kinds, kinds[twins])
    rows = np.flatnonzero(is_shared & (sources >= first_new))
    pairs = combined(datasets[rows], datasets[originals[rows]])
    _, examples, counts = np.unique(pairs, return_index=True, return_counts=True)
    rows = rows[examples]
    rows = np.sort(rows[counts > by_chance[datasets[rows]] + by_chance[datasets[originals[rows]]]])
    return list(np.stack([sources[rows], sources[originals[rows]]], axis=1).tolist())
