"""The policies to evaluate, each with its name and the columns of its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rollbeam.acting.policy_spec import PolicySpec
from rollbeam.errors import UsageError
from rollbeam.io.storage import Location, StorageOptions

Policies: TypeAlias = Any  # One policy spec, a list of them, or a mapping from name to spec.
ModelColumn: TypeAlias = str | Sequence[str] | Mapping[str, str] | None  # One, or one for each policy.


@dataclass(frozen=True)
class ColumnPolicy:
    """A policy known only by its probability of each logged action, or by the logarithm of that."""

    name: str
    is_log: bool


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
    if not isinstance(spec, str) or not spec.startswith(("column:", "prob:")):
        return PolicySpec.parse(spec, storage_options)
    kind, _, name = spec.partition(":")
    if not name:
        raise UsageError(f"policy {spec!r} names no column", f"Write it like {spec}NAME.")
    return ColumnPolicy(name, is_log=kind == "column")


def _named_sources(
    policies: Policies, storage_options: StorageOptions
) -> dict[str, PolicySpec | ColumnPolicy]:
    if isinstance(policies, Mapping):
        names, specs = list(policies), list(policies.values())
        sources = [_source(spec, storage_options) for spec in specs]
    else:
        specs = list(policies) if isinstance(policies, list | tuple) else [policies]
        sources = [_source(spec, storage_options) for spec in specs]
        short = [source.name for source in sources]
        # Checkpoints in different folders often share a file name.
        names = [name if short.count(name) == 1 else str(s) for name, s in zip(short, specs, strict=True)]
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
