"""What the loaders of trained agents share: their result, and the checks against the spaces in use."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollbeam.acting.policies.distributions import PolicyFailure, Route
from rollbeam.acting.space_leaves import Leaf, integer_range, is_continuous, is_declared
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.spaces import Box, Discrete, MultiDiscrete, Space, Tensor, leaf_spaces
from rollbeam.errors import describe

_SAME_ENVIRONMENT = "Use the environment that it was trained on, with the same wrappers."


class Trained(NamedTuple):
    """A function like the one that a factory returns, and how its library brings samples in bounds."""

    function: Callable[..., Any]
    route: Route | None


def require_library(module: str, package: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise PolicyFailure(
            f"it needs {module}, which did not import ({describe(error)})",
            f"Install it: pip install {package}",
        ) from error


def check_observations(saved: Any, given: Space, *, transposes_images: bool = False) -> None:
    """Refuse observations that are laid out otherwise than the Gymnasium space `saved`."""

    def fits(theirs: Tensor, ours: Tensor) -> bool:
        if isinstance(theirs, Discrete | MultiDiscrete) and not _same_values(theirs, ours):
            return False
        image = transposes_images and theirs.dtype == "uint8" and len(ours.shape) == 3
        return theirs.shape == ours.shape or (image and theirs.shape == (ours.shape[2], *ours.shape[:2]))

    _check("observations", saved, given, fits)


def check_actions(saved: Any, given: Space) -> None:
    _check(
        "actions",
        saved,
        given,
        lambda theirs, ours: theirs.shape == ours.shape and _same_values(theirs, ours),
    )
    for _, leaf in leaf_spaces(from_gymnasium(saved)):
        if isinstance(leaf, Discrete | MultiDiscrete) and np.any(leaf.start):
            raise PolicyFailure(
                f"its library counts actions from 0, but they are {leaf}",
                "Wrap the environment to start at 0.",
            )


def _check(role: str, saved: Any, given: Space, fits: Callable[[Any, Any], bool]) -> None:
    space = from_gymnasium(saved, f"the policy's space of {role}")
    theirs, ours = dict(leaf_spaces(space)), dict(leaf_spaces(given))
    if theirs.keys() != ours.keys() or not all(
        isinstance(leaf, Tensor) and isinstance(ours[path], Tensor) and fits(leaf, ours[path])
        for path, leaf in theirs.items()
    ):
        raise PolicyFailure(f"it was trained on the {role} {space}, not {given}", _SAME_ENVIRONMENT)


def _same_values(theirs: Leaf, ours: Leaf) -> bool:
    if not is_declared(ours):
        return True
    if is_continuous(theirs) or is_continuous(ours):
        return (
            isinstance(theirs, Box) and isinstance(ours, Box) and np.allclose(theirs.bounds(), ours.bounds())
        )
    assert isinstance(theirs, Tensor) and isinstance(ours, Tensor)
    return np.array_equal(integer_range(theirs), integer_range(ours))
