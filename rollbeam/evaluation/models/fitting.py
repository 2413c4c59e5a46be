"""Fitting the models that evaluation can use, in one pass over the logs. Only networks need torch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Text, leaf_spaces, same_values
from rollbeam.errors import DataError, UsageError, option, require
from rollbeam.evaluation.balancing import Mixture
from rollbeam.evaluation.models.counts import CountedBehaviour, Counts, suits_a_table
from rollbeam.evaluation.models.records import BehaviourRecords, ValueRecords
from rollbeam.evaluation.models.steps import (
    FitOptions,
    ModelValues,
    Timeline,
    TransitionBatch,
    first_step,
    in_sequence,
)
from rollbeam.evaluation.models.tabular import CountedFolds, TabularValues
from rollbeam.evaluation.models.target_actions import ChoiceForm, reading_of

__all__ = ["FitOptions", "FittedModels", "ModelValues", "fit_models"]

_MOST_POLICIES_PER_NETWORK = 16
_READING_SHARE = 0.05


class _Values(Protocol):
    report: dict[str, Any]

    def values(self, policy: Policy, steps: TransitionBatch) -> ModelValues: ...


class _Behaviour(Protocol):
    report: dict[str, Any]

    def logp(self, steps: TransitionBatch) -> Array: ...


class FittedModels:
    """Scores each episode with the models of the fold that it is not in."""

    mixture: Mixture | None = None  # Of the logging policies, if they were given.

    def __init__(self, options: FitOptions, values: list[_Values], behaviour: _Behaviour | None) -> None:
        self._options, self._values, self._behaviour = options, values, behaviour
        self.value_reports = [model.report for model in values]
        self.behaviour_report = None if behaviour is None else behaviour.report

    def values(self, position: int, policy: Policy, episodes: Episodes) -> ModelValues:
        """For the policy at `position` in the fit. A recurrent one needs pieces that start at step 0."""
        if not episodes.num_steps:
            return ModelValues(*np.zeros((3, 0)))
        return self._values[position].values(policy, TransitionBatch(episodes, self._options))

    def behaviour_logp(self, episodes: Episodes) -> Array:
        """Per row, over the same variable as `score_actions`."""
        if self._behaviour is None:
            raise UsageError("the logging policy was not fitted", "Ask for it in the options.")
        return (
            self._behaviour.logp(TransitionBatch(episodes, self._options))
            if episodes.num_steps
            else np.zeros(0)
        )


def fit_models(
    batches: Iterable[Episodes],
    policies: Sequence[PolicySpec],
    options: FitOptions,
    advance: Callable[[float], None] = lambda share: None,
) -> FittedModels:
    """Read `batches` once, in any order and cutting. `advance` is told the share of the fit that is done.

    Raises:
        UsageError: The kind of model does not suit the spaces or a policy, or a network needs torch.
        DataError: There are no rows, or one lacks what the fit needs.
    """
    remaining = (batch for batch in batches if batch.num_steps)
    first = next(remaining, None)
    if first is None:
        raise DataError("there are no steps to fit a model to", "Check the source and the selection.")
    spec, timeline = first.spec, Timeline()
    loaded = [policy.load(spec.observation, spec.action) for policy in policies]
    tabular = [place for place, policy in enumerate(loaded) if _takes_a_table(policy, spec, options)]
    neural = {place: policy for place, policy in enumerate(loaded) if place not in tabular}
    clones = options.behaviour and not suits_a_table(spec)
    if neural or clones:
        purpose = "a neural value model" if neural else "fitting the logging policy"
        if isinstance(spec.action, Text):
            purpose += f" without {option('action_names')}"
        require("torch", extra="learn", purpose=purpose)
    with contextlib.ExitStack() as stack:
        counted = tabular or (options.behaviour and not clones)
        counts = Counts(spec, outcomes=bool(tabular)) if counted else None
        logged = stack.enter_context(contextlib.closing(BehaviourRecords(spec))) if clones else None
        groups = [
            (places, ValueRecords(spec, [loaded[place] for place in places], form, options))
            for form, places in _sharing_a_network(neural, first)
        ]
        for _, records in groups:
            stack.callback(records.close)
        readers: list[Timeline | ValueRecords | BehaviourRecords] = [
            timeline,
            *(records for _, records in groups),
            *([] if logged is None else [logged]),
        ]
        whole = any(policy.is_recurrent for policy in loaded)
        for batch in in_sequence(_alike(itertools.chain([first], remaining), spec), whole=whole):
            steps = TransitionBatch(batch, options)
            for reader in readers:
                reader.add(steps)
            if counts is not None:
                counts.add(TransitionBatch(batch, options, past_cuts=True))

        def progress(job: int, share: float) -> None:
            advance(_READING_SHARE + (1 - _READING_SHARE) * (job + share) / max(len(groups) + clones, 1))

        values: dict[int, _Values] = {}
        behaviour: _Behaviour | None = None
        progress(0, 0.0)
        if counts is not None and tabular:
            folds = CountedFolds(counts, timeline)
            values |= {place: TabularValues(folds, loaded[place], options) for place in tabular}
        for job, (places, records) in enumerate(groups):
            from rollbeam.evaluation.models.neural import fit_values

            fitted = fit_values(records, timeline, options, functools.partial(progress, job))
            values.update(zip(places, fitted, strict=True))
            records.close()
        if logged is not None:
            from rollbeam.evaluation.models.cloning import ClonedBehaviour

            behaviour = ClonedBehaviour(logged, options.seed, functools.partial(progress, len(groups)))
        elif counts is not None and options.behaviour:
            behaviour = CountedBehaviour(counts)
    advance(1.0)
    return FittedModels(options, [values[place] for place in range(len(loaded))], behaviour)


def _takes_a_table(policy: Policy, spec: Spec, options: FitOptions) -> bool:
    if options.values != "tabular":
        return options.values == "auto" and suits_a_table(spec) and not policy.is_recurrent
    if policy.is_recurrent:
        raise UsageError(
            f"policy {policy.name} is recurrent, so its values are no table of observations",
            "Fit a neural value model.",
        )
    observed, taken = ([leaf for _, leaf in leaf_spaces(space)] for space in (spec.observation, spec.action))
    if any(isinstance(leaf, Text) for leaf in observed + taken) or any(map(is_continuous, taken)):
        raise UsageError(
            "a table needs numbers as observations and discrete actions, but the logs hold "
            f"{spec.observation} and {spec.action}",
            "Fit a neural value model.",
        )
    return True


def _sharing_a_network(
    policies: dict[int, Policy], first: Episodes
) -> Iterator[tuple[ChoiceForm, list[int]]]:
    groups: dict[tuple[ChoiceForm, object], list[int]] = {}
    for place, policy in policies.items():
        inputs = place if policy.is_recurrent else reading_of(policy, first)
        groups.setdefault((ChoiceForm.of(policy, first_step(first)), inputs), []).append(place)
    for (form, _), places in groups.items():
        for part in np.array_split(places, -(-len(places) // _MOST_POLICIES_PER_NETWORK)):
            yield form, part.tolist()


def _alike(batches: Iterable[Episodes], spec: Spec) -> Iterator[Episodes]:
    for batch in batches:
        for name in ("obs", "actions"):
            if not same_values(spec.spaces[name], batch.spec.spaces[name]):
                raise DataError(
                    f"{name} holds {batch.spec.spaces[name]}, but earlier episodes have {spec.spaces[name]}",
                    "Evaluate each environment's episodes separately.",
                    place=f"episode {batch.id_column[0].as_py()}",
                )
        yield from batch.split()
