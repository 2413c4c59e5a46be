"""What a training run will do, settled and checked before torch is imported."""

import importlib.util
import json
import os
import secrets
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import gymnasium as gym

from rollbeam.acting.environments import EnvFacts, EnvMaker, EnvSource
from rollbeam.acting.identity import digest, name_of
from rollbeam.episodes.infos import to_json_value
from rollbeam.episodes.spaces import row_bytes
from rollbeam.errors import UsageError, option, require
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.origins import kept_kwargs
from rollbeam.io.storage.location import Location
from rollbeam.learning import checkpoints
from rollbeam.learning.actors import MAX_FRAGMENT_BYTES, ActorPlan
from rollbeam.learning.checkpoints import Checkpoint, RunState
from rollbeam.learning.features import Features
from rollbeam.learning.metrics import METRICS_FILE
from rollbeam.learning.settings import Settings

MAX_ACTORS, MAX_SLOTS = 256, 4096
_SLOTS, _IMAGE_SLOTS = 16, 8
# Batches of images are large, and a CNN needs a gentler rate than a small MLP.
_IMAGE_SETTINGS = {"batch_steps": "256", "lr": "3e-4"}
_SHAPING_SETTINGS = ("hidden", "lstm")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The command's options. `steps` is the run's total, counting those before a resume."""

    env: EnvSource
    steps: int
    folder: Location
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    record: Location | None = None
    writing: WriteOptions = field(default_factory=WriteOptions)
    seed: int | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    resume: Location | None = None
    checkpoint_every: int | None = None
    stop_return: float | None = None
    actors: int = 1
    num_envs: int | None = None
    actor_timeout: float = 600.0
    metrics_port: int | None = None

    def __post_init__(self) -> None:
        ranges = {
            "steps": (1, 10**15),
            "seed": (0, 2**63 - 1),
            "checkpoint_every": (1, 10**15),
            "stop_return": (-1e300, 1e300),
            "actors": (1, MAX_ACTORS),
            "num_envs": (1, MAX_SLOTS),
            "actor_timeout": (1, 10**9),
            "metrics_port": (0, 65_535),
        }
        for name, (low, high) in ranges.items():
            if (value := getattr(self, name)) is None:
                continue
            if not (isinstance(value, Real) and low <= float(value) <= float(high)):
                raise UsageError(f"{option(name)} is {value!r}", f"Give a number from {low:,} to {high:,}.")
            kind: Any = float if name in ("stop_return", "actor_timeout") else int
            object.__setattr__(self, name, kind(value))  # Gymnasium and JSON refuse numpy's numbers.
        if self.record is None and self.writing != WriteOptions():
            raise UsageError(
                "the options for writing rows need a dataset", f"Add {option('record', 'DATASET')}."
            )
        if self.record is not None and f"{self.folder}/".startswith(f"{self.record}/"):
            raise UsageError(
                "it is inside the dataset",
                f"Keep {option('checkpoints')} beside {option('record')}.",
                place=self.folder,
            )


@dataclass(frozen=True)
class TrainPlan:
    options: TrainOptions
    settings: Settings
    run: RunState
    start: Checkpoint | None
    actors: ActorPlan

    @property
    def starts_in_folder(self) -> bool:
        return self.start is not None and self.start.policy.parent == self.options.folder

    def origin(self) -> dict[str, Any]:
        """With the rows' ids and actions, enough to replay them, as for `record`."""
        run, actors = self.run, self.actors
        return {
            "key": actors.key,
            "env": run.env,
            "env_kwargs": run.env_kwargs,
            "policy": "train",
            "settings": run.settings,
            "seed": run.seed,
            "first_step": run.steps,
            "slots": actors.slots,
            "own_vector": actors.env.own_vector,
            "first_seed": actors.first_seed,
            "gymnasium": gym.__version__,
        }


def plan_training(options: TrainOptions) -> TrainPlan:
    for module in ("torch", "onnx", "onnxruntime"):
        if importlib.util.find_spec(module) is None:
            require(module, extra="learn", purpose="Training")
    env = EnvMaker(options.env, options.env_kwargs).inspect()
    has_images = bool(Features(env.spec.observation).images)
    run = RunState(
        env=name_of(env.source),
        env_kwargs=kept_kwargs(name_of(env.source), _as_json(to_json_value(options.env_kwargs))),
        spec=_as_json(env.spec.to_json()),
        seed=secrets.randbelow(2**31) if options.seed is None else options.seed,
        settings=_IMAGE_SETTINGS if has_images else {},
        parent=None,
    )
    start = _starting_point(options, run)
    if start is not None:
        parent = start.run.parent if start.policy.parent == options.folder else str(start.policy)
        seed = start.run.seed if options.seed is None else options.seed
        run = replace(start.run, env=run.env, env_kwargs=run.env_kwargs, seed=seed, parent=parent)
    before = Settings().changed(run.settings)
    settings = before.changed(options.settings)
    for name in _SHAPING_SETTINGS:
        if start is not None and getattr(settings, name) != getattr(before, name):
            raise UsageError(
                f"it was trained with {name}={getattr(before, name)}, which cannot change",
                "Keep that, or start afresh in another folder.",
                place=start.policy,
            )
    slots = _slots(options, env, settings, _IMAGE_SLOTS if has_images else _SLOTS)
    first_seed = int(digest("train", run.seed, run.steps), 16) % (1 << 30)
    # Actors and the learner race, so no two runs give the same rows, and none may share ids.
    actors = ActorPlan(env, options.env_kwargs, slots, settings.batch_steps, uuid.uuid4().hex, first_seed)
    return TrainPlan(options, settings, replace(run, settings=settings.texts()), start, actors)


def learner_threads(actors: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores - actors, 4))


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _starting_point(options: TrainOptions, run: RunState) -> Checkpoint | None:
    own = checkpoints.load(options.folder) if checkpoints.policies_in(options.folder) else None
    named = checkpoints.load(options.resume) if options.resume else None
    if own and named and str(named.policy) not in (str(own.policy), own.run.parent):
        raise UsageError(
            f"it holds a run that does not go on from {named.policy}",
            f"Give a new {option('checkpoints')} folder, or leave out {option('resume')}.",
            place=options.folder,
        )
    for name in (checkpoints.FINAL, METRICS_FILE) if own is None else ():
        # A run that was killed before its first checkpoint leaves an empty log.
        if any(entry.size for entry in (options.folder / name).files()):
            raise UsageError(
                f"training would replace its {name}",
                f"Give a new {option('checkpoints')} folder.",
                place=options.folder,
            )
    if own and (own.run.env, kwargs := kept_kwargs(own.run.env, own.run.env_kwargs)) != (
        run.env,
        run.env_kwargs,
    ):
        raise UsageError(
            f"it holds a run on {own.run.env} with the arguments {kwargs}",
            f"Give a new {option('checkpoints')} folder, and {option('resume')} to start from those weights.",
            place=options.folder,
        )
    if own and options.seed not in (None, own.run.seed):
        raise UsageError(
            f"it holds a run with seed {own.run.seed}",
            f"Go on with that seed, or give a new {option('checkpoints')} folder.",
            place=options.folder,
        )
    start = own or named
    if start and start.run.spec != run.spec:
        raise UsageError(
            f"it was trained for other spaces than {run.env} has", "Start afresh.", place=start.policy
        )
    return start


def _slots(options: TrainOptions, env: EnvFacts, settings: Settings, usual: int) -> int:
    if env.fixed_slots and options.num_envs not in (None, env.fixed_slots):
        raise UsageError(
            f"the factory builds {env.fixed_slots} environments, but {option('num_envs')} is "
            f"{options.num_envs}",
            "Leave it out, or change the factory's arguments.",
            place=f"environment {name_of(env.source)}",
        )
    slots = env.fixed_slots or options.num_envs or usual
    most = MAX_FRAGMENT_BYTES // max(1, 2 * row_bytes(env.spec.observation))
    if max(slots, settings.batch_steps) > most:
        raise UsageError(
            f"a batch of {max(slots, settings.batch_steps):,} such observations would pass "
            f"{MAX_FRAGMENT_BYTES >> 20} MiB",
            f"Give {option('settings')} batch_steps={max(most, 2)} or fewer, or shrink them.",
        )
    return slots
