"""Finding the groups of a container that hold steps, and the arrays that are their columns."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollbeam.episodes.nests import Nest, leaves, map_nest, natural_key
from rollbeam.errors import DataError, mapped
from rollbeam.io.formats.arrays.stored import Reshaped, StoredArray, StoredGroup
from rollbeam.io.limits import check_nesting
from rollbeam.io.steps.names import (
    Roles,
    UserMapping,
    as_path,
    by_role,
    find_roles,
    leads_into,
    unmatched_paths,
)

MAX_EMPTY_GROUPS = 10_000
# Arrays that say where episodes lie, with a value for each.
BOUNDS = (
    "episode_ends",
    "episode_lengths",
    "ep_lengths",
    "ep_len",
    "traj_lengths",
    "indices",
    "episode_returns",
)
_NOT_COLUMNS = ("metadata", "meta", "compress_len", "discrete_action", "version")
_NOT_OBSERVED = re.compile(
    r"discount|physics|success|stage|stepid|id|reset|log.*|time.*|episode.*", re.IGNORECASE
)
_D3RLPY = re.compile(r"([a-z_]+?)_(\d+)(?:_(\d+))?")


@dataclass(frozen=True)
class GroupPath:
    """Where one set of columns lies. d3rlpy numbers its episodes' arrays instead: `names` are one's."""

    groups: tuple[str, ...] = ()
    names: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join(self.groups or self.names[:1])

    def group(self, root: StoredGroup) -> Any:
        found: Any = root
        for name in self.groups:
            found = found.member(name)
        return found

    def tree(self, root: StoredGroup) -> dict[str, Nest]:
        group = self.group(root)
        if not self.names:
            return {name: group.tree(name) for name in group.names() if name not in _NOT_COLUMNS}
        members: dict[str, list[Nest]] = {}
        for name in self.names:
            members.setdefault(re.sub(r"(_\d+)+$", "", name), []).append(group.tree(name))
        return {name: tuple(each) if each[1:] else each[0] for name, each in members.items()}


def _has_action(names: list[str], mapping: UserMapping) -> bool:
    paths = unmatched_paths(names, {"actions": by_role(mapping).get("actions", ())})
    return "actions" in find_roles(names, mapping) or any(leads_into(name, paths) for name in names)


def find_groups(root: StoredGroup, mapping: UserMapping) -> tuple[list[GroupPath], UserMapping]:
    """The groups that hold an action, in natural order, and the mapping with its paths as seen from them."""
    names = root.names()
    if "num_episodes" in names and "actions_0" in names:
        numbered: dict[int, list[str]] = {}
        for match in filter(None, map(_D3RLPY.fullmatch, sorted(names, key=natural_key))):
            numbered.setdefault(int(match[2]), []).append(match[0])
        return [GroupPath((), tuple(numbered[number])) for number in sorted(numbered)], mapping
    empty = 0

    def search(
        group: StoredGroup, path: tuple[str, ...], mapping: UserMapping
    ) -> Iterator[tuple[GroupPath, UserMapping]]:
        nonlocal empty
        check_nesting(len(path))
        names = sorted(group.names(), key=natural_key)
        inner = {name: found for name in names if mapping and (found := _from_inside(name, mapping))}
        for name, seen in inner.items():  # A path may begin at the root.
            if not isinstance(member := group.member(name), StoredArray) and _has_action(
                member.names(), seen
            ):
                yield from search(member, (*path, name), seen)
                return
        if _has_action(names, mapping):
            yield GroupPath(path), mapping
            return
        if (empty := empty + 1) > MAX_EMPTY_GROUPS:
            raise DataError(
                f"it has over the limit of {MAX_EMPTY_GROUPS:,} groups without steps", "Save fewer."
            )
        for name in names:
            if name not in _NOT_COLUMNS and not isinstance(member := group.member(name), StoredArray):
                yield from search(member, (*path, name), inner.get(name, mapping))

    found = list(search(root, (), mapping))
    return [path for path, _ in found], found[0][1] if found else mapping


def _from_inside(name: str, mapping: UserMapping) -> UserMapping | None:
    """The mapping as seen from inside this group, if all of its paths lead there."""
    seen = {}
    for ours, theirs in mapping.items():
        paths = unmatched_paths((), {ours: theirs})
        if not all(leads_into(name, [path]) for path in paths):
            return None
        seen[ours] = [path.split(".", as_path(name).count(".") + 1)[-1] for path in paths]
    return seen if any(seen.values()) else None


@dataclass
class Columns:
    """One group's arrays by name, and their roles.

    `others` has those that are not columns. `width` is the length of a second axis that was made part of
    the first.
    """

    arrays: dict[str, Nest]
    roles: Roles
    others: dict[str, StoredArray] = field(default_factory=dict)
    width: int = 0

    @property
    def rows(self) -> int:
        return self.leaves("actions")[0].rows

    def leaves(self, *roles: str) -> list[StoredArray]:
        names = (name for role in roles for name in self.roles.columns.get(role, ()))
        return [leaf for name in names if name in self.arrays for leaf in leaves(self.arrays[name])]


def named_arrays(tree: dict[str, Nest], mapping: UserMapping) -> dict[str, Nest]:
    """`tree` with each group that the mapping reaches into replaced by its members, as `group.member`."""
    infos = tree.get("infos")
    if isinstance(infos, dict) and "action_log_probs" in infos and "action_logp" not in tree:  # As in D4RL.
        tree = {**tree, "action_logp": infos.pop("action_log_probs")}
    while paths := unmatched_paths(list(tree), mapping):
        entered = [name for name, each in tree.items() if isinstance(each, dict) and leads_into(name, paths)]
        if not entered:
            break
        members = {f"{name}.{key}": each for name in entered for key, each in tree[name].items()}
        tree = {name: each for name, each in tree.items() if name not in entered} | members
    return tree


def find_columns(
    tree: dict[str, Nest], mapping: UserMapping, decoded: Callable[[str, StoredArray], StoredArray]
) -> Columns:
    """`decoded` gives, for an array and the name of its column, the array to read."""
    tree = named_arrays(tree, mapping)
    others = {
        name: each
        for name, each in tree.items()
        if isinstance(each, StoredArray) and (each.is_single or _is_bounds(name, tree))
    }
    tree = {name: each for name, each in tree.items() if name not in others}
    roles = find_roles(list(tree), mapping)
    if roles.unmatched or "actions" not in roles:
        assert roles.fault is not None
        raise roles.fault
    for role, names in roles.columns.items():
        for name in names:
            is_nest = not isinstance(tree[name], StoredArray)
            if (
                is_nest
                and role != "infos"
                and (role not in ("obs", "new_obs", "actions") or not list(leaves(tree[name])))
            ):
                raise DataError(
                    f"{name} is a group", f"Name one of its arrays with {mapped(role, f'{name}/NAME')}."
                )
    columns = Columns(tree, roles, others)
    rewards, actions = columns.leaves("rewards", "dones", "terminateds")[:1], columns.leaves("actions")
    if rewards and len(rewards[0].shape) in (1, 2) and rewards[0].shape[1:] in ((), (1,)):
        width = rewards[0].shape[0]
        steps = actions + columns.leaves("obs")
        is_spread = all(each.shape[:1] in ((width,), (width + 1,)) for each in steps)
        # Stable-Baselines3 keeps an axis for the environment, also where there is one.
        if is_spread and (width > 1 or (width and all(len(each.shape) > 1 for each in steps))):
            columns.width = width

            def flat(array: StoredArray) -> StoredArray:
                is_wide = array.rows == rewards[0].rows and array.shape[:1] in ((width,), (width + 1,))
                return Reshaped(array) if is_wide else array

            tree = map_nest(flat, tree)
    columns.arrays = {
        name: map_nest(lambda array, name=name: decoded(name, array), each) for name, each in tree.items()
    }
    return columns


def _is_bounds(name: str, tree: Mapping[str, Nest]) -> bool:
    """imitation's `terminal` has a value for each episode, and `episode_starts` may hold row numbers."""
    if name not in (*BOUNDS, "terminal", "episode_starts"):
        return False
    rows = {each.rows for key in tree if key != name and key not in BOUNDS for each in leaves(tree[key])}
    if name in ("indices", "terminal"):
        return "acts" in tree and ("indices" in tree or tree[name].rows not in rows)
    return name in BOUNDS or (name == "episode_starts" and tree[name].rows not in rows)


def unnamed_observations(roles: Roles) -> list[str]:
    """Where nothing has a usual name for the observation, the arrays that it is likely made of."""
    return sorted(
        (name for name in roles.extras.values() if not _NOT_OBSERVED.fullmatch(name)), key=natural_key
    )
