"""How an export keeps a dataset's columns as RLDS features, so that reading it gives the same columns."""

import base64
import functools
import itertools
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import from_stream, offsets_of, to_stream
from rollbeam.episodes.columns import arrow_type, decode, encode, is_known, with_nulls
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import PIECE_COLUMNS, STEP_COLUMNS, RowSchema, Spec
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members
from rollbeam.errors import DataError, describe, option
from rollbeam.io.dataset.data_file import FORMAT_VERSION, check_version
from rollbeam.io.export.sequences import plain_space
from rollbeam.io.formats.rlds.features import MARKS, STEP_FLAGS, Leaf, RldsLayout
from rollbeam.io.limits import check_nesting

_FIELDS = {"obs": "observation", "actions": "action", "rewards": "reward"}
_MASKS = "is_known"
FLAGS = tuple(Leaf((name,), "bool", (), "none", per_step=True) for name in STEP_FLAGS[:3])
DISCOUNT = Leaf(("discount",), "float32", (), "none", per_step=True)
_SHORTEST_IMAGE_SIDE = 8
_LARGEST_LISTED_INTEGERS = 256
_LARGEST_UNZIPPED = 4096


def _tensor_leaf(path: tuple[str, ...], space: Tensor) -> Leaf:
    """Plain lists where they are exact and small, since TFDS decodes those fastest."""
    dtype, shape = np.dtype(space.dtype), space.shape
    if dtype == "uint8" and shape[2:] in ((1,), (3,), (4,)) and min(shape[:2]) >= _SHORTEST_IMAGE_SIDE:
        encoding = "image"
    elif dtype.kind == "f":
        encoding = "none" if dtype == "float32" else "bytes"
    elif dtype in ("uint32", "uint64") or space.size <= _LARGEST_LISTED_INTEGERS:
        encoding = "none"  # TensorFlow cannot take wide unsigned integers from bytes.
    else:
        encoding = "zlib" if space.size > _LARGEST_UNZIPPED else "bytes"
    return Leaf(path, dtype.name, shape, encoding, per_step=True)


def _item_dtype(kind: pa.DataType) -> str | None:
    """The dtype of a list's numbers, if TFDS can decode it from bytes."""
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    item = plain_space(kind.value_type) if is_list else None
    return item.dtype if isinstance(item, Tensor) and item.dtype != "uint32" else None


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _free(name: str, taken: set[str]) -> str:
    """A feature's name. A slash would read as nesting."""
    name = name.replace("/", "_")
    while not name or name in taken:
        name = f"source_{name}"
    taken.add(name)
    return name


@dataclass(frozen=True)
class Node:
    """A column, or a member of one. Its values are in `leaf` or in its `members`, unless it has none.

    Attributes:
        space: What the leaf's values are, where they are text or arrays of one shape.
        mask: The feature that says on which steps it is known, if it is not on all.
    """

    kind: pa.DataType
    space: Tensor | Text | None = None
    leaf: Leaf | None = None
    members: tuple["Node", ...] = ()
    mask: Leaf | None = None

    @classmethod
    def of(
        cls, path: tuple[str, ...], kind: pa.DataType, space: Space | None, masks: set[str] | None
    ) -> "Node":
        """`masks` has the names that masks have taken, or is None for a column without gaps."""
        check_nesting(len(path))
        mask = None
        if masks is not None:
            mask = Leaf((_MASKS, _free("_".join(path), masks)), "bool", (), "none", per_step=True)
        if pa.types.is_struct(kind):
            spaces = dict(named_members(space)) if isinstance(space, DictOf | TupleOf) else {}
            taken = set[str]()
            members = [
                cls.of((*path, _free(each.name, taken)), each.type, spaces.get(each.name), masks)
                for each in kind
            ]
            return cls(kind, members=tuple(members), mask=mask)
        if space is not None and arrow_type(space) != kind:
            raise ValueError(f"{'/'.join(path)} of {space} cannot be {kind}")
        if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
            space = Tensor(f"int{kind.bit_width}", ())
        space = space or plain_space(kind)
        if isinstance(space, Tensor) and np.dtype(space.dtype).itemsize <= 8:
            return cls(kind, space, _tensor_leaf(path, space) if space.size else None, mask=mask)
        if isinstance(space, Text):
            return cls(kind, space, Leaf(path, "string", (), "none", per_step=True), mask=mask)
        if isinstance(space, DictOf | TupleOf) or pa.types.is_null(kind):  # Nothing to store.
            return cls(kind, mask=mask)
        if dtype := _item_dtype(kind):
            return cls(kind, None, Leaf(path, dtype, (-1,), "bytes", per_step=True, as_bytes=True), mask=mask)
        return cls(kind, None, Leaf(path, "string", (), "none", per_step=True, as_bytes=True), mask=mask)

    @property
    def leaves(self) -> list[Leaf]:
        inner = [leaf for member in self.members for leaf in member.leaves]
        return [*filter(None, (self.leaf, self.mask)), *inner]

    def values(self, column: pa.Array) -> Iterator[tuple[Leaf, Any]]:
        """For each of `leaves`, an array of numbers or an Arrow array of text or bytes.

        What is unknown is NaN, zero or empty.
        """
        if self.leaf is not None:
            yield self.leaf, self._stored(column, self.leaf)
        if self.mask is not None:
            yield self.mask, is_known(column)
        for member, child in zip(self.members, column.flatten() if self.members else (), strict=True):
            yield from member.values(child)

    def _stored(self, column: pa.Array, leaf: Leaf) -> Any:
        if isinstance(self.space, Tensor):
            plain = column.view(arrow_type(self.space)) if pa.types.is_temporal(self.kind) else column
            return np.ma.getdata(decode(plain, self.space))
        if self.space is not None or _is_binary(self.kind):
            return column.cast(pa.large_binary()).fill_null(b"")
        if leaf.dtype == "string":  # TensorFlow has no such type.
            return pa.array(
                [
                    bytes(to_stream(pa.record_batch({"": pa.concat_arrays([column[row : row + 1]])})))
                    for row in range(len(column))
                ],
                pa.large_binary(),
            )
        if (items := column.flatten()).null_count:
            raise DataError(
                "a list has an unknown value in it, which rlds cannot express",
                f"Leave the column out with {option('drop')}.",
                place=leaf.key,
            )
        numbers = items.to_numpy(zero_copy_only=False)
        offsets = offsets_of(column.value_lengths().fill_null(0).to_numpy()) * numbers.itemsize
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(numbers.tobytes())]
        return pa.Array.from_buffers(pa.large_binary(), len(column), buffers)

    def column(self, arrays: Mapping[Leaf, Array], rows: int) -> pa.Array:
        """The inverse of `values`."""
        if pa.types.is_struct(self.kind):
            children = [member.column(arrays, rows) for member in self.members]
            column = pa.StructArray.from_arrays(children, fields=list(self.kind))
        elif self.space is not None:
            values = arrays[self.leaf] if self.leaf else np.empty((rows, *getattr(self.space, "shape", ())))
            column = encode(values, self.space, rows, "")
            column = column.view(self.kind) if pa.types.is_temporal(self.kind) else column.cast(self.kind)
        elif self.leaf is None:
            column = pa.nulls(rows) if pa.types.is_null(self.kind) else pa.repeat(True, rows)
        else:
            try:
                column = self._from_bytes(arrays[self.leaf].tolist(), self.leaf)
            except (pa.ArrowException, OSError, ValueError, LookupError, StopIteration) as error:
                raise DataError(
                    f"{self.leaf.key} does not hold {self.kind} ({describe(error)})", "Export it again."
                ) from error
        return column if self.mask is None else with_nulls(column, ~arrays[self.mask])

    def _from_bytes(self, cells: list[bytes], leaf: Leaf) -> pa.Array:
        if _is_binary(self.kind):
            return pa.array(cells, self.kind)
        if leaf.dtype != "string":
            return pa.array([np.frombuffer(cell, leaf.dtype) for cell in cells], self.kind)
        column = pa.concat_arrays([from_stream(cell).column(0) for cell in cells])
        column.validate(full=True)
        if column.type != self.kind or len(column) != len(cells):
            raise ValueError(f"it has {len(column)} values of {column.type}")
        return column


@dataclass(frozen=True)
class Columns:
    """The features for the columns of `schema`, of which those in `gaps` are unknown on some steps."""

    schema: RowSchema
    gaps: Collection[str]
    has_rewards: bool

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        fields, spec, nodes = self.schema.fields, self.schema.spec, {}
        taken, masks = {*_FIELDS.values(), *STEP_FLAGS, _MASKS}, set[str]()
        for each in fields:
            if each.name == "new_obs" or (each.name == "rewards" and not self.has_rewards):
                continue
            is_of_sample = each.name == "action_logp" and "raw_actions" in fields.names
            name = _FIELDS.get(each.name) or _free(f"raw_{each.name}" if is_of_sample else each.name, taken)
            own_masks = masks if each.name in self.gaps else None
            nodes[each.name] = Node.of((name,), each.type, spec.space(each.name), own_masks)
        return nodes

    @property
    def adds_discount(self) -> bool:
        """A discount that came with the rows is kept."""
        return self.has_rewards and "discount" not in self.nodes

    @property
    def leaves(self) -> list[Leaf]:
        """Every feature of a record."""
        own = itertools.chain.from_iterable(node.leaves for node in self.nodes.values())
        return [*own, *[DISCOUNT] * self.adds_discount, *FLAGS, *MARKS.values()]

    def layout(self, wanted: Container[str] | None) -> RldsLayout:
        """The features to read for these columns."""
        names = [name for name in self.schema.select(wanted).fields.names if name in self.nodes]
        others = {leaf.key: leaf for name in names if name != "obs" for leaf in self.nodes[name].leaves}
        flags = {leaf.path[0]: leaf for leaf in FLAGS} | MARKS
        return RldsLayout(tuple(self.nodes["obs"].leaves), (), None, flags, others, "", ())

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "schema": base64.b64encode(self.schema.fields.serialize()).decode(),
            **self.schema.spec.to_json(),
            "gaps": sorted(self.gaps),
            "has_rewards": self.has_rewards,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Columns":
        check_version(document, "")
        try:
            fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(document["schema"])))
        except (pa.ArrowException, OSError) as error:
            raise ValueError(describe(error)) from error
        spec, names = Spec.from_json(document), set(fields.names)
        obs, _, rewards, new_obs = (fields.field(name).type for name in STEP_COLUMNS)
        if len(names) < len(fields) or names & {*PIECE_COLUMNS} or (rewards, new_obs) != (pa.float64(), obs):
            raise ValueError("its columns are not a dataset's")
        if not {"obs", "actions"} <= spec.spaces.keys() <= names:
            raise ValueError("its spaces are not those of its columns")
        return cls(RowSchema(fields, spec), frozenset(document["gaps"]), bool(document["has_rewards"]))
