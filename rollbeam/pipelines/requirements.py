"""What a job asks of its workers, found from its options alone: nothing is read or loaded."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from rollbeam.acting.environments import EnvMaker
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.acting.rollout import RolloutOptions
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Space
from rollbeam.errors import UsageError
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.sources.planning import SourceReader
from rollbeam.io.storage.location import Location
from rollbeam.io.storage.secrets import masked, remember_secrets, without_secrets
from rollbeam.io.storage.urls import VARIABLE, address_of
from rollbeam.pipelines.edits import Edits

T = TypeVar("T")

_POLICY_EXTRAS = {"onnx": "onnx", "torch": "learn", "sb3": "learn", "rllib": "learn"}
_POLICY_LIBRARIES = {"sb3": "stable_baselines3", "rllib": "ray"}


class SpacesOf(Spec):
    """An environment's spaces. It is built where they are first used, which is on a worker."""

    env: str

    def __init__(self, env: str) -> None:
        object.__setattr__(self, "env", env)

    def __reduce__(self) -> tuple[Any, ...]:
        return SpacesOf, (self.env,)

    def __repr__(self) -> str:
        return f"SpacesOf({self.env!r})"

    @property
    def spaces(self) -> Mapping[str, Space]:
        return _spaces_of(self.env)


@functools.cache
def _spaces_of(env: str) -> Mapping[str, Space]:
    return EnvMaker(env, {}).inspect().spec.spaces


def _parts(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, list | tuple):
        for member in value:
            yield from _parts(member)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | Spec):
        for field in dataclasses.fields(value):
            yield from _parts(getattr(value, field.name))


def _found(job: Any, kind: type[T]) -> list[T]:
    # The streaming job holds its policies and its environment as text.
    policies, env = getattr(job, "policies", ()), getattr(job, "spaces", None)
    parsed = [policies and EvaluationOptions.create(policies), env and SpacesOf(env)]
    return [part for part in _parts([job, parsed]) if isinstance(part, kind)]


def _settings(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _settings(member, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _settings(member, name)
    else:
        yield name, value


def refuse_secrets(job: Any) -> None:
    """A runner stores the graph, with every option in it, where others can read it."""
    for location in _found(job, Location):
        remember_secrets(location.options)
        for name, value in _settings(location.options):
            if isinstance(value, str) and without_secrets(value) != value:
                raise UsageError(
                    f"storage option {name!r} holds a secret, which would be stored with the job",
                    f"Leave it out, and give the workers a service account, or set {VARIABLE} in their "
                    "environment.",
                )
    for rollout in _found(job, RolloutOptions):
        for name, given in rollout.env_kwargs.items():
            text = json.dumps(given, default=repr)
            if '"' in text and (masked({name: given}) != {name: given} or without_secrets(text) != text):
                raise UsageError(
                    f"the environment's argument {name!r} looks like a secret, which would be stored with "
                    "the job",
                    "Name a factory as the environment, and have it fetch that value on the worker.",
                )


def refuse_local_paths(job: Any) -> None:
    for location in _found(job, Location):
        if location.is_local:
            raise UsageError(
                f"{location} is a local path, which Dataflow's workers cannot reach",
                "Give a gs://, s3:// or abfs:// URL, and copy what the job reads there.",
            )


def extras_for(job: Any) -> set[str]:
    """The extras that the job may need. A source's format is known only once it has been listed."""
    names = {address_of(place.url).cloud for place in _found(job, Location) if not place.is_local}
    names |= {_POLICY_EXTRAS[spec.kind] for spec in _found(job, PolicySpec) if spec.kind in _POLICY_EXTRAS}
    if any(isinstance(part, SourceReader | ExportOptions) for part in _parts(job)):
        names.add("formats")
    if any(each.fit_behaviour or each.fqe in ("auto", "neural") for each in _found(job, EvaluationOptions)):
        names.add("learn")
    if getattr(job, "report", None):
        names.add("report")
    return names


def modules_for(job: Any) -> set[str]:
    """The top-level modules that the job's policies, environment and transform are imported from."""
    policies = _found(job, PolicySpec)
    references = [each.env for each in _found(job, RolloutOptions)]
    references += [each.env for each in _found(job, SpacesOf)]
    references += [each.transform for each in _found(job, Edits) if each.transform]
    references += [
        spec.source for spec in policies if spec.kind == "factory" and isinstance(spec.source, str)
    ]
    named = [text.partition(":")[0] for text in references if isinstance(text, str) and ":" in text]
    named += [_POLICY_LIBRARIES[spec.kind] for spec in policies if spec.kind in _POLICY_LIBRARIES]
    return {name.partition(".")[0] for name in named}
