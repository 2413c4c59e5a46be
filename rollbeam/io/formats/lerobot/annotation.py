"""The note in an export's info.json that says how its features make up Rollbeam's columns again.

It lies in a feature, since LeRobot's tools copy the features and drop other files and keys.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.columns import arrow_type
from rollbeam.episodes.spaces import (
    DictOf,
    Space,
    Tensor,
    Text,
    TupleOf,
    leaf_spaces,
    named_members,
    space_from_json,
    space_to_json,
)
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.formats.lerobot.cells import type_from_text, type_to_text

KEY = "rollbeam"
# LeRobot needs a task on every frame.
NO_TASK = "no task given"


class Group(NamedTuple):
    """One of our columns: its space, and the feature that holds each of the space's leaves."""

    space: Space
    features: tuple[str, ...]

    @property
    def leaves(self) -> Iterator[tuple[str, str, Tensor | Text]]:
        """Each leaf's feature, path and space."""
        return ((key, *leaf) for key, leaf in zip(self.features, leaf_spaces(self.space), strict=True))

    def changed(self, change: Callable[[str, Tensor | Text], Tensor | Text | None]) -> "Group | None":
        """With the leaves that `change(feature, leaf)` gives, and without those for which it gives None."""
        features, kept = iter(self.features), list[str]()

        def visit(space: Space) -> Space | None:
            if not isinstance(space, DictOf | TupleOf):
                leaf = change(key := next(features), space)
                kept.extend([] if leaf is None else [key])
                return leaf
            visited = [(name, visit(member)) for name, member in named_members(space)]
            members = tuple((name, member) for name, member in visited if member is not None)
            if isinstance(space, TupleOf) and len(members) == len(visited):
                return TupleOf(tuple(member for _, member in members))
            return DictOf(members) if members or not visited else None

        space = visit(self.space)
        return None if space is None else Group(space, tuple(kept))


def split_leaves(column: pa.Array, space: Space | None) -> list[pa.Array]:
    """A column's leaves, in the order of `leaf_spaces`."""
    if not isinstance(space, DictOf | TupleOf):
        return [column]
    children = dict(zip(column.type.names, column.flatten(), strict=True)) if space.members else {}
    return [leaf for name, member in named_members(space) for leaf in split_leaves(children[name], member)]


def join_leaves(leaves: Sequence[pa.Array], space: Space, rows: int) -> pa.Array:
    """The inverse of `split_leaves`. A nest is null where all its leaves are."""
    remaining = iter(leaves)

    def visit(space: Space) -> pa.Array:
        if not isinstance(space, DictOf | TupleOf):
            return next(remaining)
        if not space.members:
            return pa.repeat(True, rows)
        members = [member for _, member in named_members(space)]
        children = list(map(visit, members))
        filled = [child for child, member in zip(children, members, strict=True) if leaf_spaces(member)]
        mask = None
        if filled and all(child.null_count for child in filled):
            mask = functools.reduce(pc.and_, (child.is_null() for child in filled))
        return pa.StructArray.from_arrays(children, fields=list(arrow_type(space)), mask=mask)

    return visit(space)


@dataclass(frozen=True)
class Annotation:
    """How an export's features make up our columns.

    Attributes:
        columns: By our name. That of the tasks' texts, `task`, has no feature.
        encoded: The features that hold values as text, each with its Arrow type if it has no space.
        finals: For a feature of the observation, the one that holds its final values as text.
        added: The features that LeRobot needs, and which were no column.
        names: As in `Spec`, like `actions_as_logged`.
    """

    columns: Mapping[str, Group]
    encoded: Mapping[str, pa.DataType | None] = field(default_factory=dict)
    finals: Mapping[str, str] = field(default_factory=dict)
    added: tuple[str, ...] = ()
    task: str | None = None
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    actions_as_logged: bool = False

    def to_json(self) -> Json:
        columns = {
            name: {"space": space_to_json(group.space), "features": group.features}
            for name, group in self.columns.items()
        }
        encoded = {key: None if kind is None else type_to_text(kind) for key, kind in self.encoded.items()}
        return vars(self) | {"columns": columns, "encoded": encoded}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Annotation":
        columns = {
            name.encode().decode(): Group(space_from_json(each["space"]), tuple(map(str, each["features"])))
            for name, each in document["columns"].items()
        }
        task = document["task"] if document["task"] in columns else None
        for name in ("obs", "actions", *columns.keys() - {task}):
            for key, _, leaf in columns[name].leaves:
                if isinstance(leaf, Tensor) and not all(
                    type(size) is int and size >= 0 for size in leaf.shape
                ):
                    raise ValueError(f"{key} cannot have the shape {leaf.shape}")
        return cls(
            columns,
            {
                key: None if text is None else type_from_text(text)
                for key, text in document["encoded"].items()
            },
            {key: str(final) for key, final in document["finals"].items()},
            tuple(map(str, document["added"])),
            task,
            {name: tuple(map(str, each)) for name, each in document["names"].items()},
            bool(document["actions_as_logged"]),
        )
