"""Building or copying the environment that a user gives, and finding out how it can be stepped."""

import contextlib
import copyreg
import difflib
import importlib
import importlib.util
import inspect
import io
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

import cloudpickle
import gymnasium as gym
from gymnasium.envs import registration
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode, VectorEnv

from rollbeam.acting.identity import (
    Identified,
    is_reference,
    load_attribute,
    name_of,
    object_digest,
    without_secrets,
)
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.schema import Spec
from rollbeam.errors import UsageError, describe, option

# They only remember whether the environment has been used.
_CHECKERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
AnyEnv: TypeAlias = gym.Env[Any, Any] | VectorEnv[Any, Any, Any]
EnvSource: TypeAlias = str | Callable[..., Any]
EnvLike: TypeAlias = EnvSource | AnyEnv
_STANDARD = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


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


def env_source(env: EnvLike, kwargs: Mapping[str, Any] | None = None) -> EnvSource:
    """An id or a factory as it is, and for an environment itself a factory of copies."""
    if not isinstance(env, gym.Env | VectorEnv):
        return env
    if kwargs:
        raise UsageError(
            "the environment is built already", f"Leave out {option('env_kwargs')}, or give its id."
        )
    return EnvCopies(env)


@dataclass(frozen=True)
class EnvFacts:
    """An environment's spaces, time limit and ways of being stepped, which planning needs.

    Attributes:
        source: The id with its version, or the factory as given.
        horizon: The time limit, if there is one.
        own_vector: Whether the registered vector implementation stands in for the plain environment.
        fixed_slots: The size of the vector environment that a factory returns.
        registration: The id's pickled `EnvSpec`, for workers that have not run the script that registered it.
        render_fps: What the environment's metadata gives as its frame rate.
    """

    source: EnvSource
    spec: Spec
    horizon: int | None
    own_vector: bool = False
    fixed_slots: int | None = None
    registration: bytes = field(default=b"", repr=False, compare=False)
    render_fps: float | None = field(default=None, repr=False, compare=False)

    def maker(self, kwargs: Mapping[str, Any]) -> "EnvMaker":
        if self.registration and self.source not in gym.registry:
            gym.registry[str(self.source)] = pickle.loads(self.registration)
        return EnvMaker(self.source, kwargs)

    @property
    def vector(self) -> bool:
        return self.own_vector or self.fixed_slots is not None


class EnvMaker:
    """Builds environments from an id or a factory. Every failure is a UsageError."""

    def __init__(self, source: EnvSource, kwargs: Mapping[str, Any]) -> None:
        self._target = _resolve(source) if isinstance(source, str) else source
        if isinstance(source, str) and isinstance(self._target, registration.EnvSpec):
            source = "".join([*source.rpartition(":")[:2], self._target.id])
        self._source, self._kwargs, self._name = source, kwargs, name_of(source)

    def make(self) -> AnyEnv:
        with self._explained():
            if isinstance(self._target, registration.EnvSpec):
                # We check every step ourselves, and the checker would warn anew for each work item.
                return gym.make(self._target, **{"disable_env_checker": True, **self._kwargs})
            env = self._target(**self._kwargs)
        if not isinstance(env, gym.Env | VectorEnv):
            raise UsageError(
                f"the factory returned a {type(env).__name__}",
                "Return a gymnasium.Env or a gymnasium.vector.VectorEnv.",
                place=f"environment {self._name}",
            )
        return env

    def make_own_vector(self, slots: int, horizon: int | None) -> VectorEnv[Any, Any, Any]:
        assert isinstance(self._target, registration.EnvSpec)
        limit: dict[str, Any] = {} if horizon is None else {"max_episode_steps": horizon}
        with self._explained():
            return gym.make_vec(self._target, slots, "vector_entry_point", **{**self._kwargs, **limit})

    def inspect(self) -> EnvFacts:
        env = self.make()
        with contextlib.closing(env):
            spec, rate = self.spec_of(env), (env.metadata or {}).get("render_fps")
            fps = float(rate) if isinstance(rate, Real) and 0 < float(rate) < math.inf else None
            if isinstance(env, VectorEnv):
                if autoreset_mode(env) is None:
                    raise UsageError(
                        "it does not say when it resets a finished slot",
                        "Set metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode.",
                        place=f"environment {self._name}",
                    )
                return EnvFacts(
                    self._source, spec, _vector_horizon(env), fixed_slots=int(env.num_envs), render_fps=fps
                )
            horizon = _horizon(env)
            own_vector = self._has_equal_vector(env, spec, horizon)
            return EnvFacts(
                self._source, spec, horizon, own_vector, registration=self._registration(), render_fps=fps
            )

    def _registration(self) -> bytes:
        if isinstance(self._source, str) and self._source in gym.registry:
            with contextlib.suppress(pickle.PicklingError, TypeError):  # This process can still build it.
                return bytes(cloudpickle.dumps(self._target))
        return b""

    @classmethod
    def spec_of_object(cls, env: AnyEnv) -> Spec:
        """The spaces of an environment that is built already, and stays open."""
        return cls(type(env), {}).spec_of(env)

    def spec_of(self, env: AnyEnv) -> Spec:
        prefix = "single_" if isinstance(env, VectorEnv) else ""
        spaces = {}
        for column, attribute in (
            ("obs", f"{prefix}observation_space"),
            ("actions", f"{prefix}action_space"),
        ):
            space = getattr(env, attribute, None)
            if not isinstance(space, gym.Space):
                raise UsageError(
                    f"set its {attribute} to a Gymnasium space.", place=f"environment {self._name}"
                )
            spaces[column] = from_gymnasium(space, f"environment {self._name}: its {attribute}")
        return Spec(spaces)

    def _has_equal_vector(self, env: gym.Env[Any, Any], spec: Spec, horizon: int | None) -> bool:
        target = self._target
        if not isinstance(target, registration.EnvSpec) or target.vector_entry_point is None:
            return False
        entry = target.vector_entry_point
        # Atari's vector implementation preprocesses frames and rewards, whatever its spaces say.
        if str(entry).startswith("ale_py") or any(type(layer) not in _STANDARD for layer in _wrappers(env)):
            return False
        try:
            creator = entry if callable(entry) else registration.load_env_creator(entry)
            named = inspect.signature(creator).parameters.keys()
            # It must take each option by name, as **kwargs may drop one, and a limit only if there is one.
            if not {*target.kwargs, *self._kwargs} <= named:
                return False
            if ("max_episode_steps" in named) != (horizon is not None):
                return False
            with contextlib.closing(self.make_own_vector(2, horizon)) as vector:
                return autoreset_mode(vector) is not None and self.spec_of(vector) == spec
        except (UsageError, ImportError):
            return False

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Gymnasium re-raises a TypeError with every keyword argument in the message.
            rewrapped = isinstance(error, TypeError) and isinstance(error.__cause__, TypeError)
            cause = without_secrets(describe(error.__cause__ or error if rewrapped else error), self._kwargs)
            if isinstance(error, ImportError | gym.error.DependencyNotInstalled):
                remedy = "Install what it needs."
            else:
                remedy = "Check the environment's keyword arguments." if self._kwargs else "Correct its code."
            raise UsageError(
                f"it could not be built ({cause})", remedy, place=f"environment {self._name}"
            ) from error


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode | None:
    # The attribute comes first: Gymnasium 1.2 keeps the metadata in a dict that the class's instances share.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        return None


def _wrappers(env: gym.Env[Any, Any]) -> Iterator[gym.Env[Any, Any]]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def _horizon(env: gym.Env[Any, Any]) -> int | None:
    limits = [
        int(layer._max_episode_steps) for layer in _wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)
    ]
    return min(limits, default=None)


def _vector_horizon(env: VectorEnv[Any, Any, Any]) -> int | None:
    if isinstance(env.unwrapped, gym.vector.SyncVectorEnv):
        return _horizon(env.unwrapped.envs[0])
    if env.spec is None:
        return None
    limit = env.spec.kwargs.get("max_episode_steps", env.spec.max_episode_steps)
    return limit if isinstance(limit, int) and limit > 0 else None


def _resolve(source: str) -> registration.EnvSpec | Callable[..., Any]:
    module, colon, name = source.rpartition(":")
    if colon:
        if not is_reference(f"{module}:name"):
            raise UsageError(
                "write it as Id, package.module:Id or package.module:factory.", place=f"environment {source}"
            )
        try:
            namespace = load_attribute(f"{module}:__dict__")
        except UsageError as error:
            raise UsageError(f"environment {str(error).replace('__dict__', name)}") from error
        if name not in gym.registry and is_reference(source) and (name in namespace or not _find(name)):
            factory: Callable[..., Any] = load_attribute(source)
            if not callable(factory):
                raise UsageError(
                    f"it is a {type(factory).__name__}",
                    "Name a function or class that builds the environment.",
                    place=f"environment {source}",
                )
            return factory
    found = _find(name)
    if found is None and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # This registers the Atari games.
        found = _find(name)
    if found is None:
        raise UsageError("no such id is registered", _suggestion(name), place=f"environment {source}")
    return found


def _find(name: str) -> registration.EnvSpec | None:
    """The spec with this id, or the newest version of an id that has none."""
    if name in gym.registry:
        return gym.registry[name]
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def _suggestion(name: str) -> str:
    atari = name.startswith("ALE/") or "NoFrameskip" in name
    if atari and not importlib.util.find_spec("ale_py"):
        return "Atari games need ale-py: pip install ale-py."
    ids = {env_id.lower(): env_id for env_id in gym.registry}
    if near := difflib.get_close_matches(name.lower(), ids, n=1):
        return f"Did you mean {(_find(ids[near[0]].rpartition('-v')[0]) or gym.registry[ids[near[0]]]).id}?"
    return "If a package registers it, write package.module:Id."
