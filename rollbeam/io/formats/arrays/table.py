"""A container of arrays as a table, with a row for each step."""

import contextlib
import functools
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.coerce import TypeCounts
from rollbeam.episodes.columns import with_nulls
from rollbeam.episodes.media import Media
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf
from rollbeam.errors import DataError, mapped
from rollbeam.io.formats import flat
from rollbeam.io.formats.arrays import dreamer, npz
from rollbeam.io.formats.arrays.bounds import Bounds, Hints, find_bounds
from rollbeam.io.formats.arrays.columns import (
    Columns,
    GroupPath,
    find_columns,
    find_groups,
    unnamed_observations,
)
from rollbeam.io.formats.arrays.stored import Counting, ImageFiles, Images, StoredArray, StoredGroup
from rollbeam.io.formats.arrays.zarr_stores import GROUP_FILES, open_zarr
from rollbeam.io.formats.hdf5 import open_hdf5
from rollbeam.io.formats.isolation import isolated
from rollbeam.io.formats.tables import survey
from rollbeam.io.formats.tables.files import NotATable, Position, TableBlock, TableFile
from rollbeam.io.limits import MAX_CELL_BYTES, check_size
from rollbeam.io.sources.contract import Notes, Part, located, some
from rollbeam.io.steps.cells import as_lists
from rollbeam.io.steps.names import ENDING, FLAGS, NUMBER, by_role, find_roles, is_episode_name, shown
from rollbeam.io.steps.rows import Origin, RawRows
from rollbeam.io.storage.location import Entry, Location

_EVALUATIONS = {"timesteps", "results", "ep_lengths"}
_SMALL_ROW_BYTES = 4096
_COMPARED_BLOCKS = 2  # In which a survey sees the observations, to tell the rows of autoreset.


class Group(NamedTuple):
    """A group's episodes, of which the first has this `number` in the file, and begins at this `row`."""

    path: GroupPath
    bounds: Bounds
    number: int
    row: int


@dataclass
class ArrayTable(TableFile):
    """`outlined` finds its episodes and types. After that, `mapping` names every column's role.

    Attributes:
        container: `hdf5`, `npz` or `zarr`.
        images: The folder in which image files may be looked for.
        chain: The chunks that are read as one archive, if it is DreamerV3's.
        given: The user's mapping, as seen from the groups.
        has_finals: The next observation is made from the arrays of observations.
    """

    container: str
    hints: Hints
    images: Location | None = None
    groups: list[Group] = field(default_factory=list)
    types: dict[str, TypeCounts] = field(default_factory=dict)
    given: Mapping[str, Any] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    has_finals: bool = False
    chain: Sequence[dreamer.Chunk] = ()

    @property
    def known_types(self) -> dict[str, TypeCounts]:
        return self.types

    @property
    def origin(self) -> Origin:
        return Origin(str(self.location.parent if self.location.name in GROUP_FILES else self.location))

    def fingerprint(self, part: Part) -> str:
        if self.container != "npz" or self.chain:
            return super().fingerprint(part)
        with located(self.location), npz.open_archive(self.location) as members:
            return npz.fingerprint(members)

    def narrowed(self, start: int, stop: int) -> "ArrayTable":
        first, last = np.searchsorted(self._group_rows, (start, stop - 1), "right") - 1
        groups = []
        for path, bounds, number, row in self.groups[first : last + 1]:
            offsets = row + offsets_of(bounds.lengths)
            begin, end = (
                max(0, int(np.searchsorted(offsets, start, "right")) - 1),
                np.searchsorted(offsets, stop),
            )
            groups.append(Group(path, bounds.take(slice(begin, end)), number + begin, int(offsets[begin])))
        return replace(self, groups=groups, first_row=start, stop=stop)

    @functools.cached_property
    def _group_rows(self) -> Array:
        return np.array([group.row for group in self.groups])

    @functools.cached_property
    def _image_files(self) -> dict[str, Entry]:
        folder = self.images
        return (
            {entry.location.url[len(folder.url) :].lstrip("/"): entry for entry in folder.files()}
            if folder
            else {}
        )

    def outlined(self, wanted: Container[str] | None) -> "ArrayTable":
        """`wanted` are the columns that the caller will use, if not all."""
        has_infos = wanted is None or "infos" in wanted
        [found] = self._run(ArrayTable._outline, has_infos)
        assert isinstance(found, ArrayTable)
        return found

    def survey_blocks(self) -> Iterator[TableBlock]:
        return self._run(ArrayTable._read, survey.TASK_BYTES)

    def _blocks(self, start: Position | None) -> Iterator[TableBlock]:
        # One ahead, so that the child is done with the file when its last block is read.
        for block, _ in itertools.pairwise(itertools.chain(self._run(ArrayTable._read, 0), [None])):
            assert block is not None
            yield block

    def _run(self, function: Any, *arguments: Any) -> Iterator[Any]:
        if self.container == "npz":
            return function(self, *arguments, Notes())  # type: ignore[no-any-return]
        return isolated(self.origin.name, Notes(), function, self, *arguments)

    @contextlib.contextmanager
    def _open(self) -> Iterator[StoredGroup]:
        openers: Any = {
            "hdf5": open_hdf5,
            "npz": npz.open_npz,
            "zarr": functools.partial(open_zarr, remarks=self.remarks),
        }
        try:
            if self.chain:
                yield dreamer.open_chain(self.chain)
                return
            with openers[self.container](self.location) as root:
                yield root
        except NotATable:
            raise
        except DataError as error:
            with located(self.origin.name):
                raise error

    def _columns(self, root: StoredGroup, path: GroupPath) -> Columns:
        tree = path.tree(root)
        # ALOHA's recorder gives RGB frames to OpenCV, which takes them for BGR.
        is_bgr = not path.groups and not path.names and "compress_len" in root.names()

        def decoded(name: str, array: StoredArray) -> StoredArray:
            if (
                name == "obs"
                and "episode_starts" in tree
                and array.dtype.kind in "US"
                and array.rows
                and not array.shape
            ):
                return ImageFiles(array, self.remarks, self._image_files)
            return Images(array, self.remarks, is_bgr=is_bgr) if Images.are_in(array) else array

        columns = find_columns(tree, self.given, decoded)
        if (
            path.groups == ("data",)
            and "meta" in root.names()
            and isinstance(meta := root.tree("meta"), dict)
        ):
            columns.others |= {
                name: meta[name]
                for name in meta.keys() & {"episode_ends"}
                if isinstance(meta[name], StoredArray)
            }
        if columns.width > 1 and self.hints.options.rows == "steps":
            columns.arrays["env_id"] = Counting(columns.rows, columns.width)
        return columns

    def _outline(self, has_infos: bool, notes: Notes) -> Iterator["ArrayTable"]:
        with self._open() as root:
            paths, self.given = find_groups(root, self.mapping)
            if not paths:
                raise _no_steps(root)
            names, number, row = dict[str, None](), 0, 0
            hints = self.hints._replace(has_mapped_ids=bool(by_role(self.given).get("eps_id")))
            for path in paths:
                with located(path) if str(path) else contextlib.nullcontext():
                    columns = self._columns(root, path)
                    if paths[1:] or path.names:
                        name = (path.groups or ("0",))[-1]
                        hints = hints._replace(
                            is_episode=name.isdigit() or is_episode_name(name), has_siblings=True
                        )
                    if (bounds := self._bounds(columns, hints)) is None:
                        continue
                if not bounds.are_known and paths[1:]:
                    raise DataError(
                        f"the episodes in {path} are interleaved, which only a file of one group may have",
                        f"Save the groups as files, or add {mapped('eps_id', 'none')} and "
                        f"{mapped('env_id', 'none')}.",
                    )
                self._add_types(columns, bounds, has_infos, path)
                names |= dict.fromkeys(name for name in columns.arrays if name not in self.left_out)
                self.groups.append(Group(path, bounds, number, row))
                number, row = number + len(bounds.lengths), row + int(bounds.lengths.sum())
            if self.groups:
                self._settle_roles(list(names))
        yield self

    def _bounds(self, columns: Columns, hints: Hints) -> Bounds | None:
        """None for a group without rows."""
        first = columns.leaves("actions")[0]
        for role in columns.roles.columns.keys() - {"infos", "timestamp"}:
            for array in columns.leaves(role):
                if array.fault and (role in ("actions", "rewards", *FLAGS) or not columns.leaves(role)[1:]):
                    raise array.fault
                if array.rows != first.rows and role not in ("obs", "new_obs"):
                    raise DataError(
                        f"{array.path} has {array.rows} rows, but {first.path} has {first.rows}",
                        "Save one value per step in each or, if it is something else, add "
                        f"{mapped(role, 'none')}.",
                    )
        if not first.rows:
            return None
        bounds = find_bounds(columns, hints, self.origin, self.remarks)
        for role in ("obs", "new_obs"):
            arrays = columns.leaves(role)
            if arrays and not any(each.rows in (first.rows, bounds.state_rows) for each in arrays):
                finals = f", or {first.rows + len(bounds.lengths)} with the final ones" * (role == "obs")
                raise DataError(
                    f"{arrays[0].path} has {arrays[0].rows} rows, where {first.rows} actions need "
                    f"{first.rows}{finals}",
                    "Save arrays that belong together.",
                )
        return bounds

    def _add_types(self, columns: Columns, bounds: Bounds, has_infos: bool, path: GroupPath) -> None:
        unread = [
            array.path for name, array in columns.others.items() if array.is_single and name != "terminated"
        ]
        kept = _per_row(columns.arrays, (columns.rows, bounds.state_rows), unread)
        if not has_infos:
            self.left_out.update(columns.roles.columns.get("infos", ()))
        columns.arrays = kept or {}
        if unread:
            names = sorted({name.removeprefix(f"{path}/") for name in unread})
            self.remarks.add(f"Left out, as pickles or as not one value for each step: {some(names, 20)}.")
        check_size(sum(each.row_bytes for each in leaves(columns.arrays)), MAX_CELL_BYTES, "one row")
        self.has_finals |= bounds.state_rows >= 0 and "new_obs" not in columns.roles
        # These two keep a discrete value in an array of one.
        squeezes = (
            bool(path.names)
            or bool(columns.width)
            or (self.container == "npz" and "episode_starts" in columns.arrays)
        )
        squeezed = [
            name for role in ("obs", "new_obs", "actions") for name in columns.roles.columns.get(role, ())
        ]
        for name, nest in columns.arrays.items():
            is_infos = name in columns.roles.columns.get("infos", ())
            space = Text() if is_infos else _space(nest, squeezes and name in squeezed)
            if not isinstance(nest, StoredArray) or nest.shape or space == Text():
                self.types.setdefault(name, TypeCounts()).add(TypeCounts.of(space, int(bounds.lengths.sum())))

    def _settle_roles(self, names: list[str]) -> None:
        roles, mapping = find_roles(names, self.given), by_role(self.given)
        self.remarks.update(remark for remark in roles.remarks if " is kept as " not in remark)
        obs = list(roles.columns.get("obs", ()))
        if not obs and "obs" not in mapping and (obs := unnamed_observations(roles)):
            self.remarks.add(f"obs is read from {shown(obs)}. To change that, add {mapped('obs', 'A,B,...')}")
        mapping["obs"] = obs
        if self.has_finals:
            mapping["new_obs"] = [f"next {name}" for name in obs]
            self.types |= {f"next {name}": self.types[name] for name in obs if name in self.types}
        if self.groups[0].bounds.are_known:
            mapping.setdefault("timestamp", [])
        self.types = {name: each for name, each in self.types.items() if name not in self.left_out}
        self.mapping = mapping

    def _read(self, task_bytes: int, notes: Notes) -> Iterator[TableBlock]:
        """Small groups share a block. A survey gives the size of its tasks."""
        held, size = list[TableBlock](), 0
        limit = task_bytes // 4 or flat.WINDOW_BYTES
        with self._open() as root:
            for block in (
                each for group in self.groups for each in self._windows(root, group, task_bytes, limit)
            ):
                is_alike = held and block.rows.batch.schema == held[0].rows.batch.schema
                if held and not (is_alike and size + block.size <= limit):
                    yield _joined(held)
                    held = []
                size = block.size + (size if held else 0)
                held.append(block)
            if held:
                yield _joined(held)

    def _windows(self, root: StoredGroup, group: Group, task_bytes: int, limit: int) -> Iterator[TableBlock]:
        columns, bounds = self._columns(root, group.path), group.bounds
        arrays = _per_row(columns.arrays, (columns.rows, bounds.state_rows), []) or {}
        arrays = {name: each for name, each in arrays.items() if name not in self.left_out}
        role_of = {name: role for role, names in columns.roles.columns.items() for name in names}
        row_bytes = sum(each.measured_row_bytes() for each in leaves(arrays))
        chunks = [each.chunk_bytes for each in leaves(arrays)]
        # Tasks that shared a large chunk would each decompress it, so its rows count for less.
        weight = min(1.0, task_bytes / max(1, *filter(None, chunks), 1)) or 1
        offsets, size = group.row + offsets_of(bounds.lengths), flat.rows_in(row_bytes, limit)
        stop = min(int(offsets[-1]), self.stop)
        for start in range(max(group.row, self.first_row), stop, size):
            rows = np.arange(start, min(start + size, stop))
            episodes = np.searchsorted(offsets, rows, "right") - 1
            t = rows - offsets[episodes]
            window = _Window(bounds, episodes, t, t + 1 == bounds.lengths[episodes])
            is_compared = (
                start < _COMPARED_BLOCKS * size
                and "new_obs" in columns.roles
                and row_bytes < _SMALL_ROW_BYTES
            )
            cells = {}
            for name, nest in arrays.items():
                role = role_of.get(name, name)
                is_skipped = (
                    task_bytes
                    and name in self.types
                    and role not in ("actions", "rewards", "eps_id", "t", "env_id", *FLAGS)
                )
                if not is_skipped or (is_compared and role in ("obs", "new_obs")):
                    cells[name] = window.column(nest, role)
                    if self.has_finals and name in self.mapping["obs"]:
                        cells[f"next {name}"] = window.following(nest)
            if bounds.are_known:
                cells[NUMBER] = pa.array(group.number + episodes)
                cells[ENDING] = pa.array(
                    np.where(window.lasts, bounds.endings[episodes], Ending.OPEN).astype(np.uint8)
                )
            block = RawRows(pa.record_batch(cells), self.origin, rows, start, window.faults)
            position = None if None in chunks else Position(start, start, start)
            yield TableBlock(block, int(len(rows) * row_bytes * weight), position, Media.merged(window.media))


class _Window:
    """Some steps of a group, and their cells. `faults` has why an image of theirs did not decode."""

    def __init__(self, bounds: Bounds, episodes: Array, t: Array, lasts: Array) -> None:
        self._bounds, self.lasts = bounds, lasts
        self._steps, self._states = bounds.starts[episodes] + t, bounds.states[episodes] + t
        self._held: dict[int, tuple[int, Array]] = {}
        self.faults: dict[int, DataError] = {}
        self.media: list[Media] = []

    def column(self, nest: Nest, role: str) -> pa.Array:
        def values(array: StoredArray) -> Array:
            if array.rows != self._bounds.state_rows:
                return self._at(array, self._steps)
            # Infos with a row for each observation begin with the reset's.
            is_later = role in self._bounds.later or (role == "infos" and not self._bounds.later)
            return self._at(array, self._states + is_later)

        found = map_nest(values, nest)
        return (
            flat.infos_column(found, len(self.lasts))
            if role == "infos" and isinstance(nest, dict)
            else _as_arrow(found)
        )

    def following(self, nest: Nest) -> pa.Array:
        def values(array: StoredArray) -> Array:
            if array.rows == self._bounds.state_rows:
                return self._at(array, self._states + 1)
            found = np.ma.array(self._at(array, self._steps + ~self.lasts), copy=True)
            found[self.lasts] = np.ma.masked
            return found

        return _as_arrow(map_nest(values, nest))

    def _at(self, array: StoredArray, rows: Array) -> Array:
        """These rising rows. One more is read with them, as it is the next observation."""
        if id(array) not in self._held:
            first = int(rows[0])
            self._held[id(array)] = first, array.read(first, min(array.rows, int(rows[-1]) + 2))
        first, values = self._held[id(array)]
        if isinstance(array, Images):
            self.media.append(array.media)
            for place in np.flatnonzero(
                np.isin(rows, list(array.errors))
                & ((rows == self._steps) | (rows == self._states) | self.lasts)
            ):
                self.faults[int(place)] = array.errors[rows[place]]
        is_run = rows[-1] - rows[0] + 1 == len(rows) and (np.diff(rows) == 1).all()
        return values[rows[0] - first :][: len(rows)] if is_run else values[rows - first]


def _as_arrow(values: Nest) -> pa.Array:
    if isinstance(values, dict | tuple):
        members = values if isinstance(values, dict) else dict(enumerate(values))
        children = list(map(_as_arrow, members.values()))
        absent = np.logical_and.reduce([np.asarray(child.is_null()) for child in children])
        return pa.StructArray.from_arrays(children, list(map(str, members)), mask=pa.array(absent))
    absent = np.zeros(len(values), bool)
    if np.ma.is_masked(values):
        absent[:] = np.ma.getmaskarray(values).reshape(len(values), -1).any(axis=1)
    values = np.ma.getdata(values)
    try:
        if values.dtype.kind in "biuf":
            return with_nulls(as_lists(np.ascontiguousarray(values, values.dtype.newbyteorder("="))), absent)
        return with_nulls(pa.array(values.tolist()).cast(pa.string()), absent)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise DataError(
            f"an array of {values.dtype} holds neither plain numbers nor text", "Save it as one of those."
        ) from error


def _space(nest: Nest, squeezes: bool) -> Space:
    if isinstance(nest, dict):
        return DictOf(tuple((name, _space(member, squeezes)) for name, member in nest.items()))
    if isinstance(nest, tuple):
        return TupleOf(tuple(_space(member, squeezes) for member in nest))
    if nest.dtype.kind not in "biuf":
        return Text()
    return Tensor(
        nest.dtype.name, () if squeezes and nest.shape == (1,) and nest.dtype.kind in "iu" else nest.shape
    )


def _per_row(nest: Nest, lengths: tuple[int, ...], left_out: list[str]) -> Nest:
    """`nest` with only the arrays that can be read and have one of these lengths. None if none does."""
    if isinstance(nest, dict):
        kept = {key: _per_row(member, lengths, left_out) for key, member in nest.items()}
        return {key: member for key, member in kept.items() if member is not None} or None
    if all(each.rows in lengths and not each.fault for each in leaves(nest)):
        return nest
    left_out += [each.path for each in leaves(nest)]
    return None


def _joined(blocks: list[TableBlock]) -> TableBlock:
    if not blocks[1:]:
        return blocks[0]
    parts, first = [block.rows for block in blocks], blocks[0].rows
    faults = {each.first - first.first + row: fault for each in parts for row, fault in each.faults.items()}
    batch, lines = (
        pa.concat_batches([each.batch for each in parts]),
        np.concatenate([each.lines for each in parts]),
    )
    return TableBlock(
        RawRows(batch, first.origin, lines, first.first, faults),
        sum(each.size for each in blocks),
        blocks[0].position,
        Media.merged(each.media for each in blocks),
    )


def _no_steps(root: StoredGroup) -> NotATable:
    if set(names := root.names()) >= _EVALUATIONS:
        return NotATable(
            "these are Stable-Baselines3's evaluation scores, which hold no steps",
            "Record episodes with `rollbeam record` instead.",
        )
    return NotATable(
        f"no array has a usual name for the action. At the top are {shown(names) or 'none'}",
        f"Name it with {mapped('actions', 'GROUP/NAME')}.",
    )
