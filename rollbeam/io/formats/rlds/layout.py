"""Which of a dataset's features become which columns."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from rollbeam.episodes.nests import Array, Nest
from rollbeam.errors import DataError
from rollbeam.io.formats.names import free_name, some
from rollbeam.io.formats.rlds.features import Leaf

_STEP_FLAGS = ("is_first", "is_last", "is_terminal", "alignment")
EARLY_TERMINAL_COLUMN = "next_is_terminal"


@dataclass(frozen=True)
class RldsLayout:
    """Which of a record's fields become which columns.

    `flags` are the fields that say how to read the others, and `extras` the further columns by name.
    """

    observation: tuple[Leaf, ...]
    action: tuple[Leaf, ...]
    reward: Leaf | None
    flags: Mapping[str, Leaf]
    extras: Mapping[str, Leaf]
    split_column: str
    warnings: tuple[str, ...]

    @property
    def leaves(self) -> list[Leaf]:
        reward = [self.reward] if self.reward else []
        return [*self.flags.values(), *self.observation, *self.action, *reward, *self.extras.values()]


def lay_out(leaves: list[Leaf], columns: Container[str] | None) -> RldsLayout:
    warnings = []
    if unread := [leaf.key for leaf in leaves if not leaf.is_readable]:
        warnings.append(f"left out, as no column can hold their kind or shape: {some(unread, 10)}.")
    groups: dict[str, list[Leaf]] = {"observation": [], "action": []}
    reward, flags, extras, taken = None, {}, {}, {EARLY_TERMINAL_COLUMN}
    for leaf in (leaf for leaf in leaves if leaf.is_readable):
        field, is_plain = leaf.path[0], leaf.is_number and len(leaf.path) == 1
        if leaf.per_step and field in groups:
            groups[field].append(leaf)
        elif leaf.per_step and is_plain and field == "reward":
            reward = leaf
        elif is_plain and field in (_STEP_FLAGS if leaf.per_step else ("invalid",)):
            flags[field] = leaf
        else:
            if leaf.per_step and field == "reward":
                warnings.append("the reward is not one number, so it is an extra column and rewards is null.")
            path = leaf.path[1:] if field == "episode_metadata" and len(leaf.path) > 1 else leaf.path
            extras[free_name("_".join(path), taken)] = leaf
    for field, members in groups.items():
        if not members:
            raise DataError(f"the steps have no {field} that can be read", "Only steps with one make rows.")
    extras = {name: leaf for name, leaf in extras.items() if columns is None or name in columns}
    observation, action = map(tuple, groups.values())
    return RldsLayout(observation, action, reward, flags, extras, free_name("split", taken), tuple(warnings))


def nested(leaves: tuple[Leaf, ...], arrays: Mapping[Leaf, Array]) -> Nest:
    """The one field that `leaves` make up: an array, or dicts of them."""
    top: dict[str, Nest] = {}
    for leaf in leaves:
        node = top
        for name in leaf.path[:-1]:
            node = node.setdefault(name, {})
        node[leaf.path[-1]] = arrays[leaf]
    return top[leaves[0].path[0]]
