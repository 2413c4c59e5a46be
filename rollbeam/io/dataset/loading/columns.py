"""The columns and members that a caller asks for, as the arrays that they are made of."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbeam.episodes.columns import Path, decode, is_known
from rollbeam.episodes.nests import Array, Nest, leaves
from rollbeam.episodes.schema import PIECE_COLUMNS, RowSchema
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members
from rollbeam.episodes.transitions import transitions_schema
from rollbeam.errors import UsageError
from rollbeam.io.dataset.log import open_committed
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.storage.location import Location


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a batch. `empty` is such an array without rows."""

    path: Path
    space: Tensor | Text | None
    empty: Array

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def row_bytes(self) -> int:
        return self.empty.itemsize * math.prod(self.empty.shape[1:])

    def column(self, rows: pa.RecordBatch) -> pa.Array:
        return member(rows, self.path)

    def values(self, column: pa.Array) -> tuple[Array, Array]:
        """The column as an array, with NaN, None or 0 where it is null, and where it is not."""
        return np.ma.getdata(decode(column, self.space)), is_known(column)


def _nest(path: Path, kind: pa.DataType, space: Space | None) -> Nest:
    if isinstance(space, DictOf | TupleOf):
        members = {
            name: _nest((*path, name), kind.field(name).type, each) for name, each in named_members(space)
        }
        return members if isinstance(space, DictOf) else tuple(members.values())
    if pa.types.is_struct(kind):
        return {each.name: _nest((*path, each.name), each.type, None) for each in kind}
    return Leaf(path, space, decode(pa.array([], kind), space))


def member(rows: pa.RecordBatch, path: Path) -> pa.Array:
    column = rows[path[0]]
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def _members(path: Path, nest: Nest) -> Iterator[tuple[Path, Nest]]:
    """The nest and all that it holds, at any depth."""
    yield path, nest
    if not isinstance(nest, Leaf):
        for key, each in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _members((*path, str(key)), each)


class Columns:
    """A dataset's columns, each as a nest of `Leaf`."""

    def __init__(self, root: Location, schema: RowSchema, files: Sequence[SelectedFile]) -> None:
        self._root, self._schema, self._files = root, schema, files
        self.nests = {
            each.name: _nest((each.name,), each.type, schema.spec.space(each.name))
            for each in transitions_schema(schema)
        }
        self._all = dict(pair for name, nest in self.nests.items() for pair in _members((name,), nest))
        self.leaves: dict[Path, Leaf] = {leaf.path: leaf for leaf in leaves(self.nests)}
        self._has_gaps: dict[Leaf, bool] = {}

    def chosen(self, names: Sequence[str] | None) -> dict[str, Nest]:
        """Those with these names, or all."""
        return (
            self.nests
            if names is None
            else {name: self._all[path] for name, path in self.paths(names).items()}
        )

    def paths(self, names: Sequence[str]) -> dict[str, Path]:
        """A name such as `obs.state` is a member's, unless a column has it."""
        known = {".".join(path): path for path in self._all} | {name: (name,) for name in self.nests}
        names = [names] if isinstance(names, str) else list(names)
        absent = [f"there is no column {name!r}" for name in names if name not in known]
        if absent or not names:
            raise UsageError(
                [*absent, "columns is empty"][0], f"Choose from {', '.join(known)}.", place=self._root
            )
        return {name: known[name] for name in names}

    def with_gaps(self, wanted: Collection[Leaf]) -> set[Leaf]:
        """Those that are unknown in some row of the selected files."""
        if fresh := [leaf for leaf in wanted if leaf not in self._has_gaps]:
            found = {leaf for each in self._files for leaf in self._gaps_in(each, fresh)}
            self._has_gaps |= {leaf: leaf in found for leaf in fresh}
        return {leaf for leaf in wanted if self._has_gaps[leaf]}

    def _gaps_in(self, each: SelectedFile, wanted: list[Leaf]) -> Iterator[Leaf]:
        file, totals = each.file, each.file.totals
        counted = {
            "terminateds": totals.ended_unknown,
            "truncateds": totals.ended_unknown,
            "rewards": totals.steps - totals.rewarded_steps,
            "new_obs": totals.missing_new_obs,
        }
        yield from (leaf for leaf in wanted if counted.get(leaf.path[0]))
        wanted = [leaf for leaf in wanted if leaf.path[0] not in (*PIECE_COLUMNS, "rewards")]
        if file.gaps is None:  # Format version 1, in which only members and further columns can be null.
            wanted = [leaf for leaf in wanted if leaf.path not in (("obs",), ("new_obs",), ("actions",))]
            names, paths = to_read(wanted)
            for batch in (
                Scan(self._root, [SelectedFile(file)], self._schema, names, leaves=paths) if wanted else ()
            ):
                yield from (leaf for leaf in wanted if leaf.column(batch.steps).null_count)
            return
        yield from (leaf for leaf in wanted if leaf.name in file.gaps)
        if file.columns != len(self._schema.fields) and wanted:
            with open_committed(self._root, file) as data:
                yield from (leaf for leaf in wanted if leaf.path[0] not in data.schema.fields.names)


def to_read(wanted: Collection[Leaf]) -> tuple[set[str], list[Path]]:
    """The `columns` and `leaves` for a scan."""
    return {leaf.path[0] for leaf in wanted}, [leaf.path for leaf in wanted]
