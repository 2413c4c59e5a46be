"""Copying an environment that a user has built, so that each slot and worker can have its own."""

import contextlib
import copyreg
import io
import pickle
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle

from rollbeam.acting.factory_fingerprint import object_digest
from rollbeam.acting.identity import Identified
from rollbeam.errors import UsageError, describe

# They only remember whether the environment has been used.
_CHECKERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):  # It would keep the constructor's arguments, and lose later changes.
            return copyreg.__newobj__, (type(value),), vars(value), None, None, _set_attributes  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


class EnvCopies(Identified):
    """A factory of copies of one environment, as it was when this was made.

    `fingerprint` describes a copy after a reset, so that using the environment does not make it another.
    """

    def __init__(self, env: Any) -> None:
        self.name = env.spec.id if env.spec else type(env.unwrapped).__qualname__
        try:
            _Pickler(file := io.BytesIO()).dump(env)
            self._pickled = file.getvalue()
            self.fingerprint = _fingerprint(self())
        except Exception as error:
            raise UsageError(
                f"it cannot be copied and reset ({describe(error)})",
                "Give its id, or a function that builds it.",
                place=f"environment {self.name}",
            ) from error

    def __call__(self) -> Any:
        return pickle.loads(self._pickled)


def _fingerprint(env: Any) -> bytes:
    with contextlib.closing(env):
        env.reset(seed=0)
        layers = [env]
        while layers[-1] is not env.unwrapped:
            layers.append(layers[-1].env)
        for layer in layers:
            layer.action_space.seed(0)
            layer.observation_space.seed(0)
        return object_digest(
            [
                (
                    type(layer),
                    {
                        name: value
                        for name, value in vars(layer).items()
                        if name not in ("env", "_cached_spec")
                    },
                )
                for layer in layers
                if not isinstance(layer, _CHECKERS)
            ]
        )
