"""The policies to evaluate and the options for that, checked without reading anything."""

import contextlib
import inspect
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.schema import STEP_COLUMNS
from rollbeam.errors import UsageError, option
from rollbeam.estimators.registry import ESTIMATORS
from rollbeam.io.storage.location import Location, StorageOptions

Policies: TypeAlias = Any  # One policy spec, a list of them, or a mapping from name to spec.
ModelColumn: TypeAlias = str | Sequence[str] | Mapping[str, str] | None  # One, or one for each policy.


@dataclass(frozen=True)
class ColumnPolicy:
    """A policy known only by a column.

    By `kind`, that holds its `prob` of each logged action, the logarithm (`column`), or its own `choice`.
    """

    name: str
    kind: str
    action_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidate:
    name: str
    source: PolicySpec | ColumnPolicy
    q_column: str | None
    v_column: str | None
    next_v_column: str | None

    @property
    def is_stored(self) -> bool:
        return isinstance(self.source, PolicySpec) and isinstance(self.source.source, Location)


def candidates_of(
    policies: Policies, model_columns: Mapping[str, ModelColumn], storage_options: StorageOptions
) -> tuple[Candidate, ...]:
    """The candidates for the policies that a user gave.

    `model_columns` has the q, v and next v columns, in that order, under the names of their options.
    """
    sources = _named_sources(policies, storage_options)
    columns = [_by_policy(column, option, [*sources]) for option, column in model_columns.items()]
    return tuple(
        Candidate(name, source, *(column.get(name) for column in columns)) for name, source in sources.items()
    )


def _source(spec: Any, storage_options: StorageOptions) -> PolicySpec | ColumnPolicy:
    if not isinstance(spec, str) or not spec.startswith(("column:", "prob:", "choice:")):
        return PolicySpec.parse(spec, storage_options)
    kind, _, name = spec.partition(":")
    if not name:
        raise UsageError(f"policy {spec!r} names no column", f"Write it like {spec}NAME.")
    return ColumnPolicy(name, kind)


def _named_sources(
    policies: Policies, storage_options: StorageOptions
) -> dict[str, PolicySpec | ColumnPolicy]:
    if isinstance(policies, Mapping):
        names, specs = list(policies), list(policies.values())
        sources = [_source(spec, storage_options) for spec in specs]
    else:
        specs = list(policies) if isinstance(policies, list | tuple) else [policies]
        if isinstance(policies, tuple) and len(specs) == 2 and re.match(r"\w+=[^/]*$", str(specs[1])):
            specs = [policies]  # One object with its options.
        sources = [_source(spec, storage_options) for spec in specs]
        short = [source.name for source in sources]
        # Checkpoints in different folders often share a file name.
        long = [
            os.fspath(spec) if isinstance(spec, str | os.PathLike) else f"{name} {number}"
            for number, (name, spec) in enumerate(zip(short, specs, strict=True), 1)
        ]
        names = [name if short.count(name) == 1 else other for name, other in zip(short, long, strict=True)]
    if not names:
        raise UsageError("there is no policy to evaluate", "Give at least one.")
    for name in names:
        if not isinstance(name, str) or not name:
            raise UsageError(f"{name!r} cannot name a policy", "Use text that is not empty.")
        if names.count(name) > 1:
            raise UsageError(f"policy {name!r} is given twice", "Give each policy once.")
    return dict(zip(names, sources, strict=True))


def _by_policy(column: ModelColumn, option: str, names: list[str]) -> Mapping[str, str]:
    if column is None:
        return {}
    if not isinstance(column, Mapping):
        listed: list[Any] = list(column) if isinstance(column, list | tuple) else [column]
        if len(listed) != len(names):
            raise UsageError(
                f"{option} holds one policy's values, but there are {len(listed)} for {len(names)} policies",
                "Give one for each, in the same order.",
            )
        column = dict(zip(names, listed, strict=True))
    if set(column) != set(names):
        raise UsageError(f"{option} is given for {list(column)}", f"Give one for each of {names}.")
    for name in column.values():
        if not isinstance(name, str) or not name:
            raise UsageError(f"{option} is {name!r}", "Give a column's name.")
    return column


@dataclass(frozen=True)
class EvaluationOptions:
    """An evaluation's checked options.

    `fqe` is None unless Q functions are to be fitted, and `cluster` unless the user chose.
    """

    candidates: tuple[Candidate, ...]
    action_names: tuple[str, ...]
    gamma: float
    estimators: tuple[str, ...]
    asked: Literal["default", "all", "named"]
    truncation: str
    clip_weights: float | None
    return_range: tuple[float, float] | None
    fqe: str | None
    fqe_updates: int | None
    fit_behaviour: bool
    logging_policies: tuple[PolicySpec, ...]
    cluster: str | None
    seed: int

    @classmethod
    def create(
        cls,
        policies: Policies,
        *,
        action_names: str | Sequence[str] | None = None,
        gamma: float = 1.0,
        estimators: str | Sequence[str] | None = None,
        truncation: str = "end",
        clip_weights: float | None = None,
        return_range: str | Sequence[float] | None = None,
        q_column: ModelColumn = None,
        v_column: ModelColumn = None,
        next_v_column: ModelColumn = None,
        fqe: str | None = None,
        fqe_updates: int | None = None,
        fit_behaviour: bool = False,
        logging_policies: Policies = None,
        cluster: str | None = None,
        seed: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "EvaluationOptions":
        """Check the options. `Evaluate` describes them.

        Raises:
            UsageError: An option is out of range, or contradicts another.
        """
        if not _is(gamma, numbers.Real) or not 0 <= gamma <= 1:
            raise UsageError(f"{option('gamma')} is {gamma!r}", "Give a discount from 0 to 1.")
        if not _is(seed, numbers.Integral):
            raise UsageError(f"{option('seed')} is {seed!r}", "Give a whole number.")
        if truncation not in ("end", "bootstrap"):
            raise UsageError(f"{option('truncation')} is {truncation!r}", "Choose end or bootstrap.")
        if clip_weights is not None and not (_is(clip_weights, numbers.Real) and 1 <= clip_weights <= 1e100):
            raise UsageError(
                f"{option('clip_weights')} is {clip_weights!r}", "Give a number from 1 to 1e100."
            )
        if fqe not in (None, "auto", "tabular", "neural"):
            raise UsageError(f"{option('fqe')} is {fqe!r}", "Choose auto, tabular or neural.")
        if fqe_updates is not None and not (_is(fqe_updates, numbers.Integral) and fqe_updates >= 1):
            raise UsageError(f"{option('fqe_updates')} is {fqe_updates!r}", "Give a whole number, 1 or more.")
        if cluster is not None and not (isinstance(cluster, str) and cluster):
            raise UsageError(f"{option('cluster')} is {cluster!r}", "Give a column's name, or none.")
        if (q_column is None) != (v_column is None):
            raise UsageError(
                f"{option('q_column')} and {option('v_column')} go together", "Give both or neither."
            )
        columns = {
            option("q_column"): q_column,
            option("v_column"): v_column,
            option("next_v_column"): next_v_column,
        }
        names = _action_names(action_names)
        candidates = tuple(
            replace(each, source=replace(each.source, action_names=names))
            for each in candidates_of(policies, columns, storage_options)
        )
        chosen, asked = _chosen(estimators, has_model=bool(q_column or fqe or fqe_updates))
        if truncation == "bootstrap" and asked != "named":
            chosen = _without_markov(chosen)
        needs_values = any(ESTIMATORS[name].model for name in chosen)
        needs_tails = truncation == "bootstrap" and bool(chosen)
        fits = not (q_column or next_v_column) and (needs_values or needs_tails)
        if (fqe or fqe_updates) and not fits:
            raise UsageError(
                "the FQE options have no use here",
                "Ask for an estimator that needs a model, without columns.",
            )
        if not fits and ((needs_values and not q_column) or needs_tails != bool(next_v_column)):
            raise UsageError(
                f"a model in columns needs {option('q_column')} and {option('v_column')} for the estimators "
                f"that use it, and {option('next_v_column')} if and only if {option('truncation')} is "
                "bootstrap",
                "Name those, or none to have a model fitted.",
            )
        options = cls(
            candidates,
            names,
            float(gamma),
            chosen,
            asked,
            truncation,
            None if clip_weights is None else float(clip_weights),
            _range(return_range),
            (fqe or "auto") if fits else None,
            fqe_updates,
            bool(fit_behaviour),
            tuple(
                replace(each, action_names=names)
                for each in _logging_policies(logging_policies, storage_options)
            ),
            cluster,
            int(seed),
        )
        options._check_together()
        return options

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "EvaluationOptions":
        """From the `locals()` of a function with all of `create`'s parameters, so none is forgotten."""
        return cls.create(**{name: arguments[name] for name in inspect.signature(cls.create).parameters})

    def _check_together(self) -> None:
        if self.fqe and (
            logged := [one.name for one in self.candidates if isinstance(one.source, ColumnPolicy)]
        ):
            raise UsageError(
                "this needs a model's values, and none can be fitted for a policy that is only a column",
                f"Give the policy itself, or {option('q_column')} and {option('v_column')}.",
                place=f"policy {logged[0]}",
            )
        if (self.fit_behaviour or self.clip_weights or self.logging_policies) and not self.uses_weights:
            raise UsageError(
                "no chosen estimator has weights to fit, clip or balance", "Add one, or drop that option."
            )
        if self.fit_behaviour and self.logging_policies:
            raise UsageError(
                f"{option('fit_behaviour')} estimates what {option('logging_policies')} gives",
                "Use only one.",
            )
        if self.markov and self.truncation == "bootstrap":
            raise UsageError(
                f"{self.markov[0]} estimates only the time-limited return",
                f"Use it with {option('truncation', 'end')}.",
            )
        if self.return_range and self.truncation == "bootstrap":
            raise UsageError(
                f"{option('return_range')} says nothing of a model's values",
                f"Use it with {option('truncation', 'end')}.",
            )

    @property
    def uses_weights(self) -> bool:
        return any(ESTIMATORS[name].weights for name in self.estimators)

    @property
    def fits(self) -> bool:
        """Whether the data is read once before it is scored."""
        return bool(self.fqe or self.fit_behaviour or self.logging_policies)

    @property
    def markov(self) -> tuple[str, ...]:
        """The estimators that work on a sample of the episodes."""
        return tuple(key for key in self.estimators if ESTIMATORS[key].markov)

    @property
    def summed(self) -> tuple[str, ...]:
        """The estimators that work on sums over all episodes."""
        return _without_markov(self.estimators)

    def for_windows(self) -> "EvaluationOptions":
        """Without the estimators that would have a stream hold observations, unless they were named."""
        return self if self.asked == "named" else replace(self, estimators=self.summed)

    @property
    def columns(self) -> tuple[str, ...]:
        """The step columns that are used if the data has them, besides those with `usual_names`."""
        names: list[str | None] = [*STEP_COLUMNS, "action_logp", "weights_seq_no", "raw_actions"]
        if self.cluster not in (None, "none"):
            names += [self.cluster, str(self.cluster).partition(".")[0]]
        for one in self.candidates:
            names.append(one.source.name if isinstance(one.source, ColumnPolicy) else "action_dist_inputs")
            names += [one.q_column, one.v_column, one.next_v_column]
        return tuple(dict.fromkeys(name for name in names if name is not None))


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _range(given: str | Sequence[float] | None) -> tuple[float, float] | None:
    if given is None:
        return None
    with contextlib.suppress(ValueError, TypeError):
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
        if -1e100 < low < high < 1e100:
            return low, high
    raise UsageError(
        f"{option('return_range')} is {given!r}", "Give the least and the greatest, such as 0,500."
    )


def _action_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    names = tuple(map(str.strip, given.split(",")) if isinstance(given, str) else map(str, given))
    if not names or not all(names) or len(set(names)) < len(names):
        raise UsageError(
            f"{option('action_names')} is {given!r}", "List each action once, such as call,email,wait."
        )
    return names


def _logging_policies(given: Policies, storage_options: StorageOptions) -> tuple[PolicySpec, ...]:
    if given is None or (isinstance(given, list | tuple) and not given):
        return ()
    sources = _named_sources(given, storage_options).values()
    if len(specs := tuple(source for source in sources if isinstance(source, PolicySpec))) == len(sources):
        return specs
    raise UsageError(
        "a logging policy cannot be a column", "Give the policy itself.", place=option("logging_policies")
    )


def _without_markov(keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(key for key in keys if not ESTIMATORS[key].markov)


def _chosen(
    estimators: str | Sequence[str] | None, *, has_model: bool
) -> tuple[tuple[str, ...], Literal["default", "all", "named"]]:
    if estimators is None:
        return tuple(
            key for key, estimator in ESTIMATORS.items() if has_model or not estimator.model
        ), "default"
    given = estimators.split(",") if isinstance(estimators, str) else estimators
    names = tuple(dict.fromkeys(filter(None, (str(name).strip().lower() for name in given))))
    choices = f"Choose from {', '.join(ESTIMATORS)}, or say all or none."
    if names in (("all",), ("none",)):
        return (tuple(ESTIMATORS), "all") if names == ("all",) else ((), "named")
    if not names:
        raise UsageError(f"{option('estimators')} is empty", choices)
    for name in names:
        if name not in ESTIMATORS:
            raise UsageError(f"there is no estimator {name!r}", choices, place=option("estimators"))
    return names, "named"
