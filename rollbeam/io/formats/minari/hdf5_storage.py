"""Minari's HDF5 storage: one file, with a group per episode."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from rollbeam.episodes.nests import Nest, leaves, map_nest
from rollbeam.episodes.spaces import Box, DictOf, Space, Tensor, Text, TupleOf, named_members, row_bytes
from rollbeam.errors import DataError, option
from rollbeam.io.formats import flat
from rollbeam.io.formats.contract import Notes, located
from rollbeam.io.formats.hdf5 import Group, Hdf5Array, open_hdf5, per_row
from rollbeam.io.formats.info_columns import infos_column
from rollbeam.io.formats.minari import metadata, steps
from rollbeam.io.formats.minari.steps import EpisodeShare
from rollbeam.io.formats.names import some
from rollbeam.io.limits import MAX_CELL_BYTES, check_size
from rollbeam.io.storage import Location

FILE_NAME = "main_data.hdf5"
_EPISODE = re.compile(r"episode_(0|[1-9][0-9]{0,17})")
# Opening every episode would take as long as converting it, and on one worker.
_SAMPLED_EPISODES = 64
# Opening an episode takes about as long as reading this much.
_EPISODE_COST = 64 << 10


class Episode:
    """An episode's arrays, checked against each other."""

    def __init__(self, root: Group, number: int, notes: Notes, with_infos: bool = True) -> None:
        group = root.member(f"episode_{number}")
        if not isinstance(group, Group):
            raise DataError("it is an array, not a group", "Restore the dataset from a copy.")
        steps.check_columns(names := group.names(), notes)
        self.trees = {name: group.tree(name) for name in steps.COLUMNS}
        self.steps: int = next((column.rows for column in leaves(self.trees["rewards"])), 0)
        for name, tree in self.trees.items():
            for column in leaves(tree):
                if column.rows != (expected := self.steps + (name == "observations")):
                    raise DataError(
                        f"{self.steps} rewards need {expected} {name}, but {column.path} has {column.rows}",
                        "Restore the dataset from a copy.",
                    )
        if not self.steps:
            notes.warn(steps.NO_STEPS)
        self._infos = None
        if with_infos and "infos" in names:
            left_out: list[str] = []
            self._infos = per_row(group.tree("infos"), (self.steps, self.steps + 1), left_out)
            for path in left_out:
                notes.warn(f"Left out, as not one number, array or text per step: {path.partition('/')[2]}.")

    def row_bytes(self, spaces: tuple[Space, ...]) -> int:
        """Stored and decoded."""
        stored = sum(column.measured_row_bytes() for column in leaves((self.trees, self._infos or {})))
        check_size(stored, MAX_CELL_BYTES, "one step")
        return int(stored) + sum(map(row_bytes, spaces))

    def windows(self, share: EpisodeShare) -> Iterator[steps.Window]:
        first, last = share.of(self.steps)
        size = flat.rows_in(self.row_bytes(share.spaces))
        for start in range(first, last, size):
            stop = min(start + size, last)
            stored = {
                name: map_nest(
                    partial(Hdf5Array.read, start=start, stop=stop + (name == "observations")), tree
                )
                for name, tree in self.trees.items()
            }
            infos = self._infos and map_nest(partial(self._read_info, start, stop), self._infos)
            texts = None if infos is None else infos_column(infos, stop - start)
            yield steps.Window(start, stop == self.steps, stored, texts)

    def _read_info(self, start: int, stop: int, column: Hdf5Array) -> Nest:
        from_reset = column.rows - self.steps  # With one entry too many, the first is the reset's.
        return column.read(start + from_reset, stop + from_reset)


def shares(location: Location, task_bytes: int, notes: Notes) -> Iterator[EpisodeShare]:
    """The file's episodes, in order, as tasks of about equal size."""
    beside = location.parent / metadata.FILE_NAME
    document = metadata.read_json(beside)
    with located(beside):
        declared = None if document is None else metadata.parse_metadata(document)
    with located(location), open_hdf5(location) as root:
        # Up to Minari 0.4, the metadata is in the file.
        declared = declared or metadata.parse_metadata({key: root.attribute(key) for key in metadata.KEYS})
        names = root.names()
        numbers = sorted(int(match[1]) for name in names if (match := _EPISODE.fullmatch(name)))
        if len(numbers) < len(names):
            others = [name for name in names if not _EPISODE.fullmatch(name)]
            if not numbers:
                raise DataError(
                    "there are no episode groups", f"Name the file's format with {option('format')}."
                )
            notes.warn(f"{location}: left out, as not episodes: {some(others, 8)}.")
        if warning := declared.disagreement(len(numbers)):
            notes.warn(f"{location}: {warning}")
        if not numbers:
            notes.warn(f"{location} has no episodes.")
            return
        spaces, costs = _sampled(root, numbers, declared, notes)
    mean = sum(costs.values()) // len(costs)
    together: list[int] = []
    size = 0
    for number in numbers:
        cost = costs.get(number, mean)
        if together and size + cost > task_bytes:
            yield EpisodeShare(tuple(together), spaces)
            together, size = [], 0
        if (count := 1 + cost // task_bytes) > 1:
            yield from (EpisodeShare((number,), spaces, index, count) for index in range(count))
        else:
            together.append(number)
            size += cost
    if together:
        yield EpisodeShare(tuple(together), spaces)


def _sampled(
    root: Group, numbers: list[int], declared: metadata.Metadata, notes: Notes
) -> tuple[tuple[Space, Space], dict[int, int]]:
    """The spaces that the stored arrays fit, and some episodes' sizes."""
    observations, actions = declared.observations, declared.actions
    costs, problem = {}, None
    for number in numbers[:: 1 + (len(numbers) - 1) // _SAMPLED_EPISODES]:
        try:
            with located(f"episode {number}"):
                episode = Episode(root, number, Notes())
                observations = _fitting(observations, episode.trees["observations"], notes)
                actions = _fitting(actions, episode.trees["actions"], notes)
                costs[number] = _EPISODE_COST + episode.steps * episode.row_bytes((observations, actions))
        except DataError as error:  # Reading will report it, and may skip just this episode.
            problem = problem or error
    if observations is None or actions is None:
        raise problem or AssertionError("an episode that opens gives both spaces")
    return (observations, actions), costs or {numbers[0]: _EPISODE_COST}


def _fitting(space: Space | None, tree: Nest, notes: Notes) -> Space:
    """`space`, with wider floats where the arrays have them: Minari stores what it is given, uncast."""
    if space is None:
        return _undeclared(tree)
    if isinstance(space, DictOf | TupleOf) and isinstance(tree, dict):
        members = {
            key: _fitting(member, tree.get(steps.stored_name(space, key, tree)), notes)
            for key, member in named_members(space)
        }
        return (
            DictOf(tuple(members.items())) if isinstance(space, DictOf) else TupleOf(tuple(members.values()))
        )
    has_floats = isinstance(tree, Hdf5Array) and tree.dtype.kind == "f"
    if isinstance(space, Box) and has_floats and not np.can_cast(tree.dtype, space.dtype):
        wider = np.promote_types(tree.dtype, space.dtype).name
        notes.warn(
            f"The Minari dataset declares {space.dtype} for {tree.path.partition('/')[2]} but stores "
            f"{tree.dtype.name}. The space is widened to {wider}, so that no value is rounded."
        )
        return replace(space, dtype=wider)
    return space


def _undeclared(tree: Nest) -> Space:
    if isinstance(tree, dict):
        positions = [f"_index_{position}" for position in range(len(tree))]
        if tree and tree.keys() == set(positions):
            return TupleOf(tuple(_undeclared(tree[name]) for name in positions))
        return DictOf(tuple((key, _undeclared(member)) for key, member in tree.items()))
    if tree.is_text:
        return Text()
    if not tree.is_numbers:
        raise DataError(f"{tree.path} cannot be read without its space", f"Restore {metadata.FILE_NAME}.")
    return Tensor(tree.dtype.name, tree.shape)
