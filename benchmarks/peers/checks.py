"""What an output must pass before its timing counts. None of this uses Rollbeam."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from benchmarks.peers.tasks import Rows, Source

VALUES = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")


class MismatchError(Exception):
    """An output is not what it should be."""


def check_equal(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise MismatchError(f"{what}: found {found}, expected {expected}.")


def check_close(found: Mapping[str, float], expected: Mapping[str, float], tolerance: float) -> None:
    for name, value in expected.items():
        if not math.isclose(found[name], value, rel_tol=tolerance):
            raise MismatchError(f"{name}: found {found[name]!r}, expected {value!r}.")


def check_values(found: Rows, expected: Rows, names: Iterable[str] = VALUES) -> None:
    """Row for row, with no tolerance. `expected` also has `episode` and `t`, to name the place."""
    for name in names:
        check_equal(f"the shape of {name}", found[name].shape, expected[name].shape)
        differs = np.ma.filled(found[name] != expected[name], True)
        if differs.any():
            row = np.argwhere(differs)[0][0]
            raise MismatchError(
                f"episode {expected['episode'][row]}, step {expected['t'][row]}: {name} differs."
            )


def check_rows(batches: Iterable[Rows], source: Source) -> None:
    """Each of the source's steps must come once. Rows without `t` must come in the source's order."""
    seen, start = np.zeros(source.steps, np.int64), 0
    for batch in batches:
        stop = start + len(batch["rewards"])
        if stop > source.steps:
            raise MismatchError(f"there are more rows than the source's {source.steps:,}.")
        position = _positions(batch, source) if "t" in batch else np.arange(start, stop)
        check_values(batch, source.rows(position), [*VALUES, *batch.keys() & {"episode"}])
        np.add.at(seen, position, 1)
        start = stop
    if (wrong := np.flatnonzero(seen != 1)).size:
        raise MismatchError(f"row {wrong[0]:,} of the source came {seen[wrong[0]]} times.")


def _positions(batch: Rows, source: Source) -> np.ndarray:
    episode, t = batch["episode"], batch["t"]
    if ((episode < 0) | (episode >= len(source))).any() or ((t < 0) | (t >= source.lengths[episode])).any():
        raise MismatchError("a row names an episode or a step that the source lacks.")
    return source.offsets[episode] + t


def episode_rows(observations: np.ndarray, **steps: np.ndarray) -> Rows:
    """The rows of an episode that is held with T + 1 observations."""
    return {"obs": observations[:-1], "new_obs": observations[1:], **steps}
