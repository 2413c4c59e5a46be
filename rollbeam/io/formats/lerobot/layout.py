"""Which of a data file's features become which columns."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rollbeam.episodes.spaces import DictOf, Space, row_bytes
from rollbeam.errors import DataError, UsageError, mapped, option
from rollbeam.io.formats.lerobot.columns import FeatureColumn
from rollbeam.io.formats.names import free_name, some
from rollbeam.io.formats.options import ReadOptions

DONE, TERMINATED, TRUNCATED = "next.done", "next.terminated", "next.truncated"
TASK_INDEX = "task_index"
_MAPPABLE = ("obs", "actions", "rewards")


@dataclass(frozen=True)
class LeRobotLayout:
    """Which features become which columns.

    `columns` has every feature that is read. The other members name features, by key or by our name.
    """

    columns: Mapping[str, FeatureColumn]
    observation: Mapping[str, str]
    action: Mapping[str, str]
    reward: str | None
    extras: Mapping[str, str]
    task_column: str

    @property
    def row_bytes(self) -> int:
        return sum(row_bytes(column.space) for column in self.columns.values())

    @property
    def cameras(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.kind == "video"]

    def space(self, members: Mapping[str, str]) -> Space:
        spaces = tuple((key, self.columns[name].space) for key, name in members.items())
        return spaces[0][1] if len(spaces) == 1 else DictOf(spaces)


def check_mapping(options: ReadOptions) -> None:
    if unknown := [name for name in options.mapping if name not in _MAPPABLE]:
        raise UsageError(
            f"{mapped(unknown[0], '...')} does not apply to LeRobot", f"Map only {', '.join(_MAPPABLE)}."
        )


def lay_out(
    columns: Mapping[str, FeatureColumn],
    unread: Sequence[str],
    options: ReadOptions,
    warn: Callable[[str], None],
) -> LeRobotLayout:
    """Decide which features become which columns. `unread` are the videos that `--no-videos` leaves out."""
    names = [*columns, *unread]

    def chosen(ours: str, *usual: list[str]) -> list[str]:
        if ours not in options.mapping:
            return next(filter(None, ([name for name in names if _fits(name, globs)] for globs in usual)), [])
        given = options.mapping[ours]
        globs = [glob.strip() for glob in given.split(",")] if isinstance(given, str) else list(given)
        for glob in globs:
            if not any(_fits(name, [glob]) for name in names):
                raise DataError(f"{mapped(ours, glob)} matches no feature", f"Choose from {some(names, 30)}.")
        return [name for name in names if _fits(name, globs)]

    observation = chosen("obs", ["observation", "observation.*"])
    # Datasets made for openpi have no prefix.
    observation = observation or [
        name
        for name in names
        if name == "state" or name in unread or columns[name].kind in ("image", "video")
    ]
    action = chosen("actions", ["action"], ["actions"], ["action.*"], ["actions.*"])
    for ours, found in (("obs", observation), ("actions", action)):
        if not found:
            raise DataError(
                f"no feature is named as {ours} are", f"Pass {mapped(ours, 'NAME')}, from {some(names, 30)}."
            )
    if set(observation) <= set(unread):
        warn(f"every observation is a video, so with {option('videos', False)} obs is an empty dict.")
    rewards = chosen("rewards", ["next.reward"], ["reward"])
    reward = rewards[0] if len(rewards) == 1 and rewards[0] in columns else None
    if rewards and (reward is None or not columns[reward].is_number):
        warn("the reward is not one number, so it is an extra column and rewards is null.")
        reward = None
    used, taken = {*observation, *action, reward}, set[str]()
    extras = {free_name(name, taken): name for name in columns if name not in used}
    extras = {
        ours: name for ours, name in extras.items() if options.columns is None or ours in options.columns
    }
    used |= {*extras.values(), DONE, TERMINATED, TRUNCATED, TASK_INDEX}
    return LeRobotLayout(
        {name: column for name, column in columns.items() if name in used},
        _by_key([name for name in observation if name in columns]),
        _by_key([name for name in action if name in columns]),
        reward,
        extras,
        free_name("task", taken),
    )


def _fits(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs)


def _by_key(names: list[str]) -> dict[str, str]:
    """Features under their names less the prefix, if they all have the same one."""
    splits = {name: name.partition(".") for name in sorted(names)}
    shared = len({head for head, _, _ in splits.values()}) == 1 and all(rest for *_, rest in splits.values())
    return {rest if shared else name: name for name, (_, _, rest) in splits.items()}
