"""Surveying RLlib's JSON files: the episode, step number and column types of their records."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.coerce import TypeCounts, as_space, cast, form_of, held_kinds, infer
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest, leaves
from rollbeam.episodes.schema import STEP_COLUMNS, RowSchema, Spec
from rollbeam.episodes.spaces import DictOf, Space, Text, TupleOf, space_of, undeclared
from rollbeam.errors import DataError, option
from rollbeam.io.formats.rllib.files import next_steps, report_gaps
from rollbeam.io.formats.rllib.json_records import (
    DocumentBlock,
    JsonRecord,
    Spot,
    Unparsed,
    blocks,
    is_record,
    like_groups,
    listed,
    parsed,
    records_of,
    stacked,
)
from rollbeam.io.formats.rllib.rows import info_text
from rollbeam.io.formats.rllib.steps import (
    FLAGS,
    LAST_STEP,
    Columns,
    Irregular,
    endings_of,
    in_column,
    malformed,
    sound_spans,
)
from rollbeam.io.sources.contract import CutShort, History, Notes
from rollbeam.io.steps.numbering import EpisodeRuns

_DEFAULT_MODULES = (None, "default_policy")
# What a survey keeps of each run. `checksum` is of its observations and actions.
RUN = np.dtype(
    [
        ("steps", "i8"),
        ("logged_t", "i8"),
        ("line", "i8"),
        ("checksum", "f8"),
        ("ending", "u1"),
        ("counts_up", "?"),
    ]
)
LEFT_OUT = -1
_NOT_STACKED = ("eps_id", "t", "infos", *FLAGS)
_SCALARS = ("rewards", "action_prob", "action_logp")
_MARKS = re.compile(rb'"(obs|policy_batches)"\s*:|"type"\s*:\s*"(Sample|MultiAgent)Batch"')


class RecordRuns(NamedTuple):
    """The records' steps in runs of one agent in one episode. An id is empty where none was logged.

    `logged_t` is that of each run's first step, or -1; `counts_up` says that the others follow it one by one.
    `positions` gives, for each step as stored, its place among the runs' rows.
    """

    runs: EpisodeRuns
    agents: pa.StringArray
    logged_t: Array
    counts_up: Array
    lines: Array
    positions: Array


def record_runs(records: Sequence[JsonRecord]) -> RecordRuns:
    names, lengths = records[0].cells.keys(), np.array([record.steps for record in records])
    rows = int(lengths.sum())
    ids = _labels(records, "eps_id") if "eps_id" in names else pa.repeat("", rows)
    agents = _agents(records, rows)
    flags = {name: _flags(records, name, rows) for name in FLAGS if name in names}
    endings, t = endings_of(flags, rows), _logged_t(records, rows)
    record = np.repeat(np.arange(len(records)), lengths)
    if not flags and "eps_id" not in names and "t" not in names:
        endings[np.cumsum(lengths) - 1] = Ending.UNKNOWN

    key = pc.binary_join_element_wise(ids, agents, "/").dictionary_encode().indices.to_numpy()
    order = np.argsort(key, kind="stable")
    key, endings, t, record = key[order], endings[order], t[order], record[order]
    change, alone = np.diff(t), lengths[record] == 1
    # Lines of one step are joined, so that a plan does not hold a run for each.
    joins = alone[1:] & alone[:-1] & ((change == 0) | (change == 1))
    goes_on = (np.diff(key) == 0) & (endings[:-1] == Ending.OPEN) & ((np.diff(record) == 0) | joins)
    if "eps_id" not in names:
        goes_on &= t[1:] != 0
    starts = np.flatnonzero(np.append(True, ~goes_on))
    stops = np.append(starts[1:], rows)
    skips = offsets_of(change != 1)
    positions = np.empty(rows, np.int64)
    positions[order] = np.arange(rows)
    return RecordRuns(
        EpisodeRuns(ids.take(order[starts]), stops - starts, endings[stops - 1]),
        agents.take(order[starts]),
        t[starts],
        (t[starts] >= 0) & (skips[stops - 1] == skips[starts]),
        np.array([each.line for each in records])[record[starts]],
        positions,
    )


def _labels(records: Sequence[JsonRecord], name: str) -> pa.StringArray:
    with in_column(name):
        values = listed(records, name)
        kinds = set(map(type, values))
        if float in kinds:  # Exact only while a float can hold every integer.
            values = [int(value) if _is_exact(value) else value for value in values]
            kinds = set(map(type, values))
        if not kinds <= {int, str} or "" in values:
            raise DataError("a value is empty, rounded, or neither an integer nor text", "Correct it.")
    return pa.array(list(map(str, values)), pa.string())


def _is_exact(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def _agents(records: Sequence[JsonRecord], rows: int) -> pa.StringArray:
    for name in ("agent_index", "agent_id"):
        if any(record.cells.get(name) is not None for record in records):
            return _labels(records, name)
    module = records[0].module
    return pa.repeat("0" if module in _DEFAULT_MODULES else module, rows)


def _flags(records: Sequence[JsonRecord], name: str, rows: int) -> Array:
    flags = np.zeros(rows, bool)
    with in_column(name):
        values, known = stacked(records, name)
        if values is not None:
            if not isinstance(values, np.ndarray) or values.ndim != 1 or not np.isin(values, (0, 1)).all():
                raise DataError("a value is neither true nor false", "Correct it.")
            flags[slice(None) if known is None else known] = values != 0
    return flags


def _logged_t(records: Sequence[JsonRecord], rows: int) -> Array:
    """-1 where there is no usable step number."""
    t = np.full(rows, -1, np.int64)
    if "t" in records[0].cells:
        with in_column("t"):
            values, known = stacked(records, "t")
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf":
            usable = (values >= 0) & (values < LAST_STEP) & (values == np.floor(values))
            t[slice(None) if known is None else known] = np.where(usable, values.astype(np.float64), -1)
    return t


class RunNumbers(NamedTuple):
    """The numbering of runs: each one's episode, its first `t` or `LEFT_OUT`, and how it ends."""

    ids: pa.StringArray
    first_t: Array
    endings: Array


def episode_ids(ids: pa.Array, agents: pa.Array, history: History) -> pa.StringArray:
    """One id for each agent's part. One that began while the first agent seemed alone keeps its id."""
    began_alone = pc.and_(
        pc.equal(agents, "0"), pc.is_in(ids, pa.array(list(history.open_episodes(ids)), pa.string()))
    )
    return pc.if_else(began_alone, ids, pc.binary_join_element_wise(ids, agents, "/"))


class Numbering:
    """Numbers runs that are given in the order of files and lines.

    `merges` says that a commit follows, which drops the repeats that lie within other runs.
    """

    def __init__(
        self,
        ids: pa.StringArray,
        runs: Array,
        is_new: Array,
        place: Callable[[int], str],
        notes: Notes,
        *,
        merges: bool,
    ) -> None:
        self._ids, self._runs, self._is_new, self._place, self._notes = ids, runs, is_new, place, notes
        self._codes = ids.dictionary_encode().indices.to_numpy()
        self._endings = runs["ending"]
        self._kept = is_new.copy()
        self._merges = merges

    def drop_repeats(self) -> None:
        """Leave out each run that has the id, the logged steps and the values of an earlier one.

        RLlib writes a finished agent's steps again while the others play on.
        """
        runs, ended = self._runs, self._endings != Ending.OPEN
        keys = runs["checksum"], self._endings, runs["steps"], runs["logged_t"], self._codes
        order = np.lexsort((self._is_new, *keys))
        order = order[((runs["logged_t"] >= 0) & (ended | (runs["counts_up"] & (runs["steps"] > 1))))[order]]
        copies = order[1:][np.logical_and.reduce([key[order[1:]] == key[order[:-1]] for key in keys])]
        dropped = copies[self._is_new[copies]]
        self._kept[dropped] = False
        self._notes.counts["repeats_dropped"] += int(runs["steps"][dropped].sum())

    def number(
        self, history: History, reject: Callable[[DataError], None], *, several_agents: bool
    ) -> RunNumbers:
        """By the logged `t` in the episodes where it is consistent, and by order in the others."""
        first_t = np.full(len(self._runs), LEFT_OUT, np.int64)
        chosen = np.flatnonzero(self._kept)
        if chosen.size:
            base = np.zeros(len(first_t), np.int64)
            base[chosen] = next_steps(self._ids.take(chosen), history)
            order = chosen[np.argsort(self._codes[chosen], kind="stable")]
            firsts = np.flatnonzero(np.diff(self._codes[order], prepend=-1))
            sizes = np.diff(firsts, append=len(order))
            before = offsets_of(self._runs["steps"][order])[:-1]
            first_t[order] = base[order] + before - np.repeat(before[firsts], sizes)
            counts_from_one = (self._runs["logged_t"][order] == first_t[order] + 1).all()
            trusted = chosen[:0] if counts_from_one else self._use_logged(chosen, base, several_agents)
            first_t[trusted] = self._runs["logged_t"][trusted]
            self._check_ends(order[~np.isin(order, trusted)], first_t, reject)
        return RunNumbers(self._ids, first_t, self._endings)

    def _use_logged(self, chosen: Array, base: Array, several_agents: bool) -> Array:
        """The runs whose logged `t` can be trusted. Gaps between them are reported."""
        runs, codes = self._runs, self._codes
        # With several agents, t counts the environment's steps, which an agent may sit out.
        if several_agents and not runs["counts_up"][chosen].all():
            return chosen[:0]
        order = chosen[np.lexsort((runs["logged_t"][chosen], codes[chosen]))]
        logged = runs["logged_t"][order]
        goes_on = np.diff(codes[order], prepend=-1) == 0
        expected = np.where(goes_on, np.roll(logged + runs["steps"][order], 1), base[order])
        # A t that always begins at 0 may count within each batch. Other steps that come again are repeats.
        counts_on = np.isin(codes[order], codes[runs["logged_t"] > 0]) & (not several_agents)
        is_again = (logged < expected) & counts_on & self._merges
        doubtful = ~runs["counts_up"][order] | ((logged < expected) & ~is_again)
        doubtful |= goes_on & np.roll(self._endings[order] != Ending.OPEN, 1) & ~is_again
        doubtful |= ~goes_on & (logged > expected) & several_agents
        sound = np.flatnonzero(~np.isin(codes[order], codes[order[doubtful]]))
        report_gaps(self._ids.take(order[sound]), logged[sound], expected[sound], self._notes)
        trusted: Array = order[sound]
        return trusted

    def _check_ends(self, order: Array, first_t: Array, reject: Callable[[DataError], None]) -> None:
        """Refuse the runs that follow their episode's end. `order` groups them by episode."""
        firsts = np.flatnonzero(np.diff(self._codes[order], prepend=-1))
        ends_before = offsets_of(self._endings[order] != Ending.OPEN)[:-1]
        late = ends_before > np.repeat(ends_before[firsts], np.diff(firsts, append=len(order)))
        for run in np.sort(order[late]).tolist():
            reject(
                DataError(
                    f"episode {self._ids[run].as_py()} goes on after its end",
                    f"If each file numbers its own episodes, add {option('id_scope', 'file')}.",
                    place=self._place(run),
                )
            )
            first_t[run] = LEFT_OUT


def record_columns(records: Sequence[JsonRecord]) -> Columns:
    """The records' values as they are stored. Those that no array can hold are JSON text."""
    columns = Columns()
    for name in records[0].cells:
        if name in _NOT_STACKED:
            continue
        with in_column(name):
            try:
                values, known = stacked(records, name)
            except Irregular:
                if name in (*STEP_COLUMNS, *_SCALARS):
                    raise
                values, known = _as_text(records, name)
            if name in ("obs", "actions") and known is not None:
                raise DataError("a value is null", "Every step needs one: fill it in.")
            if name in _SCALARS and values is not None:
                if not isinstance(values, np.ndarray) or values.dtype == object or values.size != len(values):
                    raise DataError("it is not one number for each step", "Correct it.")
                values = values.ravel()
            if values is not None:
                columns.put(name, values, known)
    return columns


def _as_text(records: Sequence[JsonRecord], name: str) -> tuple[Array, Array]:
    values = listed(records, name)
    texts = [value if isinstance(value, str) else encode_info(value) for value in values if value is not None]
    return np.array(texts, object), np.array([value is not None for value in values])


@dataclass
class SeenTypes:
    """Counts of each column's types: how many steps have each, and where it was first seen."""

    steps: collections.Counter[tuple[str, Space]] = field(default_factory=collections.Counter)
    places: dict[tuple[str, Space], str] = field(default_factory=dict)

    def add(self, columns: Columns, steps: int, place: str) -> None:
        for name, values in columns.values.items():
            with in_column(name):
                key = "obs" if name == "new_obs" else name, space_of(values)
            self.steps[key] += steps
            self.places.setdefault(key, place)

    def merge(self, other: "SeenTypes") -> None:
        self.steps.update(other.steps)
        self.places |= {key: place for key, place in other.places.items() if key not in self.places}

    def settle(self, schema: RowSchema | None, declared: Spec | None, *, skips: bool) -> dict[str, Space]:
        """Each column's type: the destination's, else the user's, else the widest that was seen.

        With `skips`, the commonest form of observation and action wins over others.
        """
        seen: dict[str, dict[Space, list[Space]]] = {}
        for name, space in self.steps:
            seen.setdefault(name, {}).setdefault(form_of(space), []).append(space)
        types: dict[str, Space] = {}
        held = held_kinds(schema)
        for name, forms in seen.items():
            is_standard = name in STEP_COLUMNS
            if len(forms) > 1 and is_standard and not skips:
                raise self._conflict(name, [spaces[0] for spaces in forms.values()])
            given = [held.get(name), declared.space(name) if declared else None]
            spaces = [kind for kind in given if kind is not None and not isinstance(kind, pa.DataType)]
            if fitting := [space for space in spaces if form_of(space) in forms or space == Text()]:
                types[name] = undeclared(fitting[0])
            elif len(forms) > 1 and not is_standard:
                types[name] = Text()
            else:
                counts = TypeCounts()
                for space in max(forms.values(), key=lambda own: sum(self.steps[name, each] for each in own)):
                    counts.add(TypeCounts.of(space))
                types[name] = as_space(infer(name, counts) or Text())
        return types

    def _conflict(self, name: str, spaces: list[Space]) -> DataError:
        one, other = spaces[:2]
        return DataError(
            f"{name} is {other}, but {one} in {self.places[name, one]}. A dataset has one observation space "
            "and one action space",
            "Put each policy's batches in a source of its own, or keep the commonest with "
            f"{option('on_error', 'skip')}.",
            place=self.places[name, other],
        )


def typed_columns(records: Sequence[JsonRecord], types: Mapping[str, Space], notes: Notes) -> Columns:
    columns = record_columns(records)
    for name, values in list(columns.values.items()):
        wanted, found = types.get("obs" if name == "new_obs" else name), space_of(values)
        with in_column(name):
            if wanted is None or form_of(found) == form_of(wanted):
                columns.values[name] = _cast(values, wanted or found, name, notes)
            elif wanted == Text() and name not in STEP_COLUMNS:
                columns.put(name, *_as_text(records, name))
            else:
                raise DataError(f"it is {found} here, but {wanted} in most steps", "Convert it separately.")
    if "infos" in records[0].cells:
        with in_column("infos"):
            columns.put("infos", pa.array(map(info_text, listed(records, "infos")), pa.string()))
    return columns


def _cast(values: Nest, space: Space, name: str, notes: Notes) -> Nest:
    if isinstance(space, DictOf):
        members = dict(space.members)
        return {key: _cast(values[key], members[key], name, notes) for key in sorted(values)}
    if isinstance(space, TupleOf):
        return tuple(_cast(*pair, name, notes) for pair in zip(values, space.members, strict=True))
    if isinstance(space, Text) or values.dtype == space.dtype:
        return values
    stored, lost = cast(values, space.dtype, rounding=values.dtype.kind == "f")
    if not lost.any():
        if cast(values, space.dtype)[1].any():
            notes.warn(f"Values of {name!r} were rounded to {space.dtype}, the type that the column has.")
        return stored
    raise DataError(
        f"its {values.dtype} values do not fit {space.dtype}, the type that the column has",
        "Convert all the files into a new dataset.",
    )


class Surveyed(NamedTuple):
    """A block, with the number of runs in it."""

    spot: Spot
    size: int
    runs: int


@dataclass
class RecordFile:
    """The survey of one JSON file.

    `ids`, `agents` and `runs` are in step with each other, and in the order of `blocks`.
    """

    blocks: list[Surveyed] = field(default_factory=list)
    ids: list[pa.StringArray] = field(default_factory=list)
    agents: list[pa.StringArray] = field(default_factory=list)
    runs: list[Array] = field(default_factory=list)
    modules: set[str | None] = field(default_factory=set)
    types: SeenTypes = field(default_factory=SeenTypes)
    problems: list[str] = field(default_factory=list)

    def add(self, block: DocumentBlock, reject: Callable[[DataError], None]) -> None:
        def reject_line(line: int, cause: DataError) -> None:
            reject(DataError(cause, place=block.spot.place(line)))

        count = 0
        for records, found in indexed_groups(block, reject_line):
            runs = np.zeros(len(found.lines), RUN)
            runs["steps"], runs["ending"], runs["line"] = found.runs.lengths, found.runs.endings, found.lines
            runs["logged_t"], runs["counts_up"] = found.logged_t, found.counts_up
            runs["checksum"] = self._look_at_values(records, found, block.spot, reject_line)
            self.ids.append(found.runs.ids)
            self.agents.append(found.agents)
            self.runs.append(runs)
            self.modules.add(records[0].module)
            count += len(runs)
        self.blocks.append(Surveyed(block.spot, block.size, count))

    def _look_at_values(
        self,
        records: Sequence[JsonRecord],
        found: RecordRuns,
        spot: Spot,
        reject: Callable[[int, DataError], None],
    ) -> Array:
        """Note the columns' types, and return a checksum for each run."""
        offsets = offsets_of([record.steps for record in records])
        sums = np.zeros(offsets[-1])

        def look(start: int, stop: int) -> None:
            columns, first = record_columns(records[start:stop]), records[start]
            policy = "" if first.module is None else f", policy {first.module!r}"
            seen = SeenTypes()
            seen.add(columns, int(offsets[stop] - offsets[start]), spot.place(first.line) + policy)
            self.types.merge(seen)
            sums[found.positions[offsets[start] : offsets[stop]]] = _checksums(columns)

        list(sound_spans(0, len(records), look, lambda index, cause: reject(records[index].line, cause)))
        return np.asarray(np.add.reduceat(sums, offsets_of(found.runs.lengths)[:-1]))

    def finish(self, name_episodes: Callable[[Array], pa.StringArray]) -> None:
        """Join the blocks' arrays, and give ids to the episodes that have none."""
        if not self.runs:
            return
        ids, agents, runs = (
            pa.concat_arrays(self.ids),
            pa.concat_arrays(self.agents),
            np.concatenate(self.runs),
        )
        unnamed = pc.equal(ids, "")
        if unnamed.true_count:
            rows = np.flatnonzero(unnamed.to_numpy(zero_copy_only=False))
            numbers = name_episodes(_count_episodes(agents.take(rows), runs[rows]))
            ids = pc.replace_with_mask(ids, unnamed, numbers)
        self.ids, self.agents, self.runs = [ids], [agents], [runs]


def _count_episodes(agents: pa.Array, runs: Array) -> Array:
    """An agent's next episode begins after an end, or where t is 0."""
    codes = agents.dictionary_encode().indices.to_numpy()
    order = np.argsort(codes, kind="stable")
    begins = (np.diff(codes[order], prepend=-1) != 0) | (runs["logged_t"][order] == 0)
    begins[1:] |= runs["ending"][order[:-1]] != Ending.OPEN
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(begins) - 1
    return numbers


def _checksums(columns: Columns) -> Array:
    arrays = [leaf for name in ("obs", "actions") for leaf in leaves(columns.values[name])]
    with np.errstate(all="ignore"):
        sums = [
            leaf.sum(axis=tuple(range(1, leaf.ndim)), dtype=np.float64)
            for leaf in arrays
            if leaf.dtype != object
        ]
        return np.asarray(np.nan_to_num(np.sum(sums, axis=0), posinf=0, neginf=0).clip(-1e200, 1e200))


def indexed_groups(
    block: DocumentBlock, reject: Callable[[int, DataError], None]
) -> Iterator[tuple[list[JsonRecord], RecordRuns]]:
    """The block's records in groups with the same columns. `reject` gets a line's number and its fault."""
    records = []
    for line, document in block.documents:
        try:
            with malformed():
                records += [record for record in records_of(document, line) if record.steps]
        except DataError as error:
            reject(line, error)
    for group in like_groups(records):
        yield from _indexed(group, reject)


def _indexed(
    group: list[JsonRecord], reject: Callable[[int, DataError], None]
) -> Iterator[tuple[list[JsonRecord], RecordRuns]]:
    def index(start: int, stop: int) -> RecordRuns:
        return record_runs(group[start:stop])

    for start, stop, found in sound_spans(0, len(group), index, lambda at, why: reject(group[at].line, why)):
        yield group[start:stop], found


def record_blocks(start: Spot, *, salvage_cut: bool) -> Iterator[DocumentBlock]:
    """The blocks of a file or member, or none if it holds other JSON, as a sidecar does."""
    with contextlib.closing(blocks(start)) as stream:
        first = next(stream, None)
        if first is None or _is_sidecar(first):
            return
        for block in itertools.chain([first], stream):
            line, last = block.documents[-1] if block.documents else (0, None)
            if isinstance(last, Unparsed) and last.is_cut and not salvage_cut:
                raise CutShort(last.problem, place=start.place(line))
            yield block


def _is_sidecar(first: DocumentBlock) -> bool:
    """Damage to a file of batches must not make it pass for one."""
    documents = [document for _, document in first.documents]
    if not documents or any(map(is_record, documents)):
        return False
    if not any(isinstance(document, Unparsed) for document in documents):
        return not any(
            isinstance(document, dict) and {"obs", "policy_batches"} & document.keys()
            for document in documents
        )
    whole = parsed(first.text)
    if not isinstance(whole, Unparsed):
        return not is_record(whole)
    is_indented = re.match(rb"\s*[\[{]\s*\n", first.text) is not None
    return is_indented and not _MARKS.search(first.text)
