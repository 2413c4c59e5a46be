"""What to evaluate and how, checked without reading anything."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rollbeam.acting.policy_spec import PolicySpec
from rollbeam.errors import UsageError
from rollbeam.estimators.formulas import ESTIMATORS, IMPORTANCE_ESTIMATORS, MODEL_ESTIMATORS

Policies: TypeAlias = Any  # One policy spec, a list of them, or a mapping from name to spec.
ModelColumn: TypeAlias = str | Mapping[str, str] | None

_COLUMN_PREFIX = "column:"


@dataclass(frozen=True)
class Candidate:
    """A policy to evaluate: one to run, or the name of the column that holds its log-probabilities."""

    name: str
    source: PolicySpec | str
    q_column: str | None
    v_column: str | None


@dataclass(frozen=True)
class EvaluationOptions:
    candidates: tuple[Candidate, ...]
    gamma: float
    estimators: tuple[str, ...]
    seed: int

    @classmethod
    def create(
        cls,
        policies: Policies,
        *,
        gamma: float = 1.0,
        estimators: str | Sequence[str] | None = None,
        q_column: ModelColumn = None,
        v_column: ModelColumn = None,
        seed: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "EvaluationOptions":
        """Check the options. `Evaluate` describes them.

        Raises:
            UsageError: An option is out of range, or contradicts another.
        """
        if isinstance(gamma, bool) or not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
            raise UsageError(f"gamma is {gamma!r}. Give a discount from 0 to 1.")
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
            raise UsageError(f"the seed is {seed!r}. Give a whole number.")
        if (q_column is None) != (v_column is None):
            raise UsageError("the q column and the v column go together. Give both or neither.")
        sources = _named_sources(policies, storage_options)
        q_columns, v_columns = _by_policy(q_column, "q", [*sources]), _by_policy(v_column, "v", [*sources])
        candidates = tuple(
            Candidate(name, source, q_columns.get(name), v_columns.get(name))
            for name, source in sources.items()
        )
        return cls(candidates, float(gamma), _chosen(estimators, has_model=q_column is not None), int(seed))

    @property
    def columns(self) -> tuple[str, ...]:
        """The step columns used besides `obs`, `actions` and `rewards`. The data may lack `raw_actions`."""
        names: list[str | None] = ["action_logp"]
        for candidate in self.candidates:
            scored = candidate.source if isinstance(candidate.source, str) else "raw_actions"
            names += [scored, candidate.q_column, candidate.v_column]
        return tuple(dict.fromkeys(name for name in names if name is not None))


def _source(spec: Any, storage_options: Mapping[str, Any] | None) -> PolicySpec | str:
    if not isinstance(spec, str) or not spec.startswith(_COLUMN_PREFIX):
        return PolicySpec.parse(spec, storage_options)
    if spec == _COLUMN_PREFIX:
        raise UsageError("policy 'column:' names no column. Write it like column:target_logp.")
    return spec.removeprefix(_COLUMN_PREFIX)


def _named_sources(
    policies: Policies, storage_options: Mapping[str, Any] | None
) -> dict[str, PolicySpec | str]:
    if isinstance(policies, Mapping):
        names, specs = list(policies), list(policies.values())
        sources = [_source(spec, storage_options) for spec in specs]
    else:
        specs = list(policies) if isinstance(policies, list | tuple) else [policies]
        sources = [_source(spec, storage_options) for spec in specs]
        short = [source if isinstance(source, str) else source.name for source in sources]
        # Checkpoints in different folders often share a file name.
        names = [name if short.count(name) == 1 else str(s) for name, s in zip(short, specs, strict=True)]
    if not names:
        raise UsageError("there is no policy to evaluate. Give at least one.")
    for name in names:
        if not isinstance(name, str) or not name:
            raise UsageError(f"{name!r} cannot name a policy. Use text that is not empty.")
        if names.count(name) > 1:
            raise UsageError(f"policy {name!r} is given twice. Give each policy once.")
    return dict(zip(names, sources, strict=True))


def _by_policy(column: ModelColumn, role: str, names: list[str]) -> Mapping[str, str]:
    if column is None:
        return {}
    if not isinstance(column, Mapping):
        if len(names) > 1:
            raise UsageError(
                f"the {role} column holds one policy's values, but there are {len(names)} policies. "
                "Evaluate one at a time, or in Python map each policy's name to its column."
            )
        column = {names[0]: column}
    if set(column) != set(names):
        raise UsageError(f"{role} columns are given for {list(column)}. Give one for each of {names}.")
    for name in column.values():
        if not isinstance(name, str) or not name:
            raise UsageError(f"the {role} column is {name!r}. Give a column's name.")
    return column


def _chosen(estimators: str | Sequence[str] | None, *, has_model: bool) -> tuple[str, ...]:
    if estimators is None:
        return ESTIMATORS if has_model else IMPORTANCE_ESTIMATORS
    given = estimators.split(",") if isinstance(estimators, str) else estimators
    names = tuple(dict.fromkeys(filter(None, (str(name).strip().lower() for name in given))))
    if not names:
        raise UsageError(f"the list of estimators is empty. Choose from {', '.join(ESTIMATORS)}.")
    for name in names:
        if name not in ESTIMATORS:
            raise UsageError(f"there is no estimator {name!r}. Choose from {', '.join(ESTIMATORS)}.")
        if name in MODEL_ESTIMATORS and not has_model:
            raise UsageError(f"estimator {name!r} needs a model's values. Give a q column and a v column.")
    return names
