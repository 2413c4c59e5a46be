"""Which of a LeRobot data file's features become which columns."""

import fnmatch
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import STEP_COLUMNS
from rollbeam.episodes.spaces import DictOf, Tensor, Text, row_bytes, same_values
from rollbeam.errors import DataError, UsageError, mapped
from rollbeam.io.formats.lerobot.annotation import Annotation, Group
from rollbeam.io.formats.lerobot.cells import frame_shape
from rollbeam.io.formats.lerobot.columns import FeatureColumn
from rollbeam.io.sources.contract import ReadOptions, free_name, some

FLAGS = DONE, TERMINATED, TRUNCATED = "next.done", "next.terminated", "next.truncated"
NUMBERING = TIMESTAMP, FRAME, EPISODE, INDEX, TASK_INDEX = (
    "timestamp",
    "frame_index",
    "episode_index",
    "index",
    "task_index",
)
# For each column that can be mapped, the globs to try in turn.
_USUAL = {
    "obs": [["observation", "observation.*"]],
    "actions": [["action"], ["actions"], ["action.*"], ["actions.*"]],
    "rewards": [["next.reward"], ["reward"]],
}


def endings_of(done: Array, terminated: Array, truncated: Array) -> Array:
    """From last frames' flags, NaN where absent. `done` alone does not say why an episode ended."""
    is_terminated = (terminated > 0) | ((done > 0) & (truncated == 0) & np.isnan(terminated))
    is_truncated = (truncated > 0) | ((done > 0) & (terminated == 0) & np.isnan(truncated))
    endings = is_terminated + 2 * is_truncated
    return np.where(endings == Ending.OPEN, Ending.UNKNOWN, endings)


@dataclass(frozen=True)
class LeRobotLayout:
    """Which features become which columns.

    Attributes:
        columns: Every feature that is read.
        groups: By our name, the features of `obs`, `actions`, any `rewards` and the extra columns.
        task_column: Our name for the tasks' texts. It is in `groups`, with no feature, if they are wanted.
        finals: For a feature of the observation, the one that has its final values.
    """

    columns: Mapping[str, FeatureColumn]
    groups: Mapping[str, Group]
    task_column: str
    finals: Mapping[str, str] = field(default_factory=dict)

    @property
    def row_bytes(self) -> int:
        return sum(row_bytes(column.space) for column in self.columns.values())

    @property
    def cameras(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.kind == "video"]

    def features(self, *names: str) -> list[str]:
        return [key for name in names if name in self.groups for key in self.groups[name].features]

    def settled(self) -> "LeRobotLayout":
        """With the spaces that the features were found to have. Only a video itself says what its own is."""
        columns = self.columns

        def found(key: str, leaf: Tensor | Text) -> Tensor | Text:
            return leaf if same_values(leaf, columns[key].space) else columns[key].space

        groups = {
            name: (group.features and group.changed(found)) or group for name, group in self.groups.items()
        }
        finals = {
            key: final
            for key, final in self.finals.items()
            if columns[final].kind == "encoded" and same_values(columns[key].space, columns[final].space)
        }
        return replace(self, groups=groups, finals=finals)


def check_mapping(options: ReadOptions) -> None:
    if unknown := [name for name in options.mapping if name not in _USUAL]:
        raise UsageError(
            f"{mapped(unknown[0], '...')} does not apply to LeRobot", f"Map only {', '.join(_USUAL)}."
        )


def globs_in(given: str | Sequence[str]) -> list[str]:
    return [glob.strip() for glob in given.split(",")] if isinstance(given, str) else list(given)


def lay_out(
    columns: Mapping[str, FeatureColumn],
    unread: Sequence[str],
    annotation: Annotation | None,
    options: ReadOptions,
    warn: Callable[[str], None],
) -> LeRobotLayout:
    """Decide which features become which columns. `unread` are the videos that are left out."""
    note = annotation or Annotation({})
    columns = _restored(columns, note)
    offered = {key: column for key, column in columns.items() if key not in note.finals.values()}
    groups: dict[str, Group] = {}
    for ours in _USUAL:
        if annotation is None or ours in options.mapping:
            group = _chosen(ours, offered, unread, options, warn)
        else:
            group = _present(note.columns.get(ours), offered.keys())
        if group is not None or ours != "rewards":
            groups[ours] = group or Group(DictOf(()), ())
    if not groups["obs"].features and unread:
        warn("every observation is a video that is left out, so obs is an empty dict.")
    left = offered.keys() - {key for group in groups.values() for key in group.features}
    for name, noted in note.columns.items():
        if name not in STEP_COLUMNS and (group := noted if name == note.task else _present(noted, left)):
            groups[name], left = group, left - set(group.features)
    taken = {name.lower() for name in groups}
    for key, column in offered.items():
        if key in left and key not in note.added:
            groups[free_name(key, taken)] = Group(column.space, (key,))
    task_column = note.task or free_name("task", taken)
    groups.setdefault(task_column, Group(Text(), ()))
    groups = {
        name: group
        for name, group in groups.items()
        if name in STEP_COLUMNS or options.columns is None or name in options.columns
    }
    finals = {
        key: final for key, final in note.finals.items() if key in groups["obs"].features and final in columns
    }
    used = {
        *(key for group in groups.values() for key in group.features),
        *finals.values(),
        *FLAGS,
        TASK_INDEX,
    }
    return LeRobotLayout({key: columns[key] for key in columns if key in used}, groups, task_column, finals)


def _restored(columns: Mapping[str, FeatureColumn], note: Annotation) -> dict[str, FeatureColumn]:
    """The features with the shapes and types that they had before an export, where they still fit."""
    restored = dict(columns)
    for group in note.columns.values():
        for key, _, leaf in group.leaves if group.features else ():
            if (final := note.finals.get(key)) in columns and final and columns[final].kind == "text":
                restored[final] = FeatureColumn("encoded", leaf)
            if key not in columns:
                continue
            kind, found = columns[key].kind, columns[key].space
            if kind == "text" and key in note.encoded:
                restored[key] = FeatureColumn("encoded", leaf, arrow=note.encoded[key])
            elif isinstance(found, Tensor) and isinstance(leaf, Tensor) and found.dtype == leaf.dtype:
                fits = found.shape == frame_shape(leaf.shape) if kind == "image" else found.size == leaf.size
                restored[key] = replace(columns[key], space=leaf if fits else found)
    return restored


def _present(group: Group | None, keys: Container[str]) -> Group | None:
    return group and group.changed(lambda key, leaf: leaf if key in keys else None)


def _chosen(
    ours: str,
    columns: Mapping[str, FeatureColumn],
    unread: Sequence[str],
    options: ReadOptions,
    warn: Callable[[str], None],
) -> Group | None:
    """The features for `obs`, `actions` or `rewards`, by the mapping or else by their usual names."""
    names = [*columns, *unread]
    if ours in options.mapping:
        globs = globs_in(options.mapping[ours])
        for glob in globs:
            if not any(_fits(name, [glob]) for name in names):
                raise DataError(f"{mapped(ours, glob)} matches no feature", f"Choose from {some(names, 30)}.")
        found = [name for name in names if _fits(name, globs)]
    else:
        found = next(
            filter(None, ([name for name in names if _fits(name, each)] for each in _USUAL[ours])), []
        )
    if ours == "rewards":
        if len(found) == 1 and found[0] in columns and columns[found[0]].is_number:
            return Group(columns[found[0]].space, (found[0],))
        if found:
            warn("the reward is not one number, so it is an extra column and rewards is null.")
        return None
    if ours == "obs" and not found:  # Datasets made for openpi have no prefix.
        found = [
            name
            for name in names
            if name == "state" or name in unread or columns[name].kind in ("image", "video")
        ]
    if not found:
        raise DataError(
            f"no feature is named as {ours} are", f"Pass {mapped(ours, 'NAME')}, from {some(names, 30)}."
        )
    members = _by_key([name for name in found if name in columns])
    spaces = tuple((key, columns[name].space) for key, name in members.items())
    return Group(spaces[0][1] if len(spaces) == 1 else DictOf(spaces), tuple(members.values()))


def _fits(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs)


def _by_key(names: list[str]) -> dict[str, str]:
    """Features under their names less the prefix, if they all have the same one."""
    splits = {name: name.partition(".") for name in sorted(names)}
    shared = len({head for head, _, _ in splits.values()}) == 1 and all(rest for *_, rest in splits.values())
    return {rest if shared else name: name for name, (_, _, rest) in splits.items()}
