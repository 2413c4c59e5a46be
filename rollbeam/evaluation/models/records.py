"""Transitions as records of a fixed size, which the value and behaviour networks are fitted to."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.space_leaves import assemble, flat, is_continuous, is_declared, split, zeros
from rollbeam.episodes.batch import Episodes, build_episodes
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import DictOf, MultiDiscrete, Space, Tensor, Text, TupleOf, leaf_spaces
from rollbeam.errors import DataError, UsageError, mapped, option
from rollbeam.evaluation.models.reservoir import CHUNK_BYTES, Reservoir
from rollbeam.evaluation.models.steps import (
    FOLDS,
    FitOptions,
    TransitionBatch,
    refuse_rows,
    step_keys,
)
from rollbeam.evaluation.models.target_actions import ChoiceForm, joined, received_actions, tensors_of
from rollbeam.learning.features import Features

_MOST_INFERRED_VALUES = 1024
# For each fold. A default fit draws about as many rows as this, so more would go unused.
_MOST_ROWS, _MOST_BYTES = 1 << 20, 1 << 30
_TRAINING_DRAWS = 2
_MOST_STARTS = 1024
_ID_BYTES = 48  # Only to say where a policy failed.


class Ranges:
    """The values that undeclared integers take, so that a network can treat them as choices."""

    def __init__(self, space: Space, *, vectors: bool) -> None:
        self._space, self._low, self._high = space, dict[int, int](), dict[int, int]()
        self._watched = [
            place
            for place, leaf in enumerate(tensors_of(space))
            if not is_declared(leaf) and not is_continuous(leaf) and (vectors or leaf.size == 1)
        ]

    def add(self, values: Nest) -> None:
        found = split(values, self._space)
        for place in self._watched:
            low, high = int(found[place].min()), int(found[place].max())
            self._low[place] = min(low, self._low.get(place, low))
            self._high[place] = max(high, self._high.get(place, high))

    def completed(self) -> Space:
        found = tensors_of(self._space)
        for place, low in self._low.items():
            leaf, count = found[place], self._high[place] - low + 1
            if count <= _MOST_INFERRED_VALUES:
                found[place] = MultiDiscrete("int64", leaf.shape, (count,) * leaf.size, (low,) * leaf.size)
        return _with_leaves(self._space, iter(found))


def _with_leaves(space: Space, found: Iterator[Tensor]) -> Space:
    if isinstance(space, DictOf):
        return DictOf(tuple((key, _with_leaves(member, found)) for key, member in space.members))
    if isinstance(space, TupleOf):
        return TupleOf(tuple(_with_leaves(member, found) for member in space.members))
    return next(found)


def leaf_fields(name: str, space: Space) -> list[tuple[Any, ...]]:
    return [(f"{name}/{place}", leaf.dtype, leaf.shape) for place, leaf in enumerate(tensors_of(space))]


def observations(records: Array, name: str, space: Space) -> Nest:
    return assemble((records[field] for field, *_ in leaf_fields(name, space)), space)


def finite_observations(episodes: Episodes, space: Space) -> list[Array]:
    found = [np.asarray(leaf) for leaf in split(episodes.obs, space)]
    for leaf in found:
        if leaf.dtype.kind == "f":
            wrong = ~(np.abs(flat(leaf)) <= np.finfo(np.float32).max).all(axis=1)
            refuse_rows(episodes, wrong, "a network needs a finite observation", "Leave this episode out.")
    return found


def _refuse_text(spec: Spec) -> None:
    for column, remedy in (
        ("obs", f"Encode it as numbers, or leave it out of {mapped('obs', '...')}."),
        ("actions", f"List the actions with {option('action_names', 'A,B,...')}"),
    ):
        for path, leaf in leaf_spaces(spec.spaces[column], column):
            if isinstance(leaf, Text):
                raise UsageError(f"{path} holds text, which a network cannot take", remedy)


class Records:
    """Fixed-size records of transitions, with a reservoir for each fold."""

    def __init__(self, spec: Spec, fields: list[tuple[Any, ...]]) -> None:
        _refuse_text(spec)
        Features(spec.observation)  # These refuse what no network takes, before the logs are read.
        Features(spec.action, "action")
        self.spec, self.dtype = spec, np.dtype(fields, align=True)
        capacity = max(min(_MOST_ROWS, _MOST_BYTES // self.dtype.itemsize), 1)
        self.spools = [Reservoir(self.dtype, capacity) for _ in FOLDS]
        self.observed, self.taken = Ranges(spec.observation, vectors=False), Ranges(spec.action, vectors=True)

    def close(self) -> None:
        for spool in self.spools:
            spool.close()

    def _watch(self, steps: TransitionBatch) -> None:
        self.observed.add(steps.episodes.obs)
        self.taken.add(steps.episodes.actions)


def wanted_rows(spools: list[Reservoir], steps: TransitionBatch, usable: Array) -> Array:
    for fold, spool in zip(FOLDS, spools, strict=True):
        usable = usable & ((steps.folds != fold) | spool.wants(steps.keys))
    return np.flatnonzero(usable)


def store(spools: list[Reservoir], steps: TransitionBatch, rows: Array, records: Array) -> None:
    for fold, spool in zip(FOLDS, spools, strict=True):
        own = steps.folds[rows] == fold
        spool.add(steps.keys[rows[own]], records[own])


class ValueRecords(Records):
    """Transitions with what each of some policies does next. In `starts`, the next step is step 0."""

    def __init__(self, spec: Spec, policies: list[Policy], form: ChoiceForm, options: FitOptions) -> None:
        fields = [
            *leaf_fields("obs", spec.observation),
            *leaf_fields("next", spec.observation),
            ("key", np.uint64),
            ("episode", f"S{_ID_BYTES}"),
            ("t", np.int64),
            ("reward", np.float64),
            ("goes_on", bool),
            ("action", np.float32, (form.elements,)),
            ("choices", np.float32, (len(policies), *form.shape(_TRAINING_DRAWS))),
            ("memory", np.float32, (form.memory,)),
            ("next_memory", np.float32, (form.memory,)),
        ]
        super().__init__(spec, fields)
        self.policies, self.form, self._seed = policies, form, options.seed
        capacity = max(min(_MOST_STARTS, CHUNK_BYTES // 4 // self.dtype.itemsize), 1)
        self.starts = [Reservoir(self.dtype, capacity) for _ in FOLDS]

    def close(self) -> None:
        super().close()
        for spool in self.starts:
            spool.close()

    def add(self, steps: TransitionBatch) -> None:
        self._watch(steps)
        rewards, episodes, states = steps.rewards, steps.episodes, steps.states
        found = finite_observations(states, self.spec.observation)
        usable, recurrent = steps.ends | (steps.following >= 0), self.policies[0].is_recurrent
        if recurrent:  # It cannot be replayed over a piece whose start is lost.
            usable &= np.repeat(episodes.first_t == 0, episodes.lengths)
        rows, firsts = wanted_rows(self.spools, steps, usable), wanted_rows(self.starts, steps, steps.t == 0)
        if not len(rows) + len(firsts):
            return
        here = steps.here[np.concatenate([rows, firsts])]
        goes_on = np.concatenate([~steps.ends[rows], np.zeros(len(firsts), bool)])
        after = here + goes_on
        records = np.zeros(len(here), self.dtype)
        for place, leaf in enumerate(found):
            records[f"obs/{place}"], records[f"next/{place}"] = leaf[here], leaf[after]
        records["t"], records["goes_on"] = states.t[here], goes_on
        records["reward"][: len(rows)] = rewards[rows]
        records["action"][: len(rows)] = received_actions(self.policies[0], episodes)[rows]
        records["key"] = steps.keys[np.concatenate([rows, firsts])]
        pieces = np.searchsorted(states.offsets, here, "right") - 1
        records["episode"] = np.array([name.encode()[:_ID_BYTES] for name in states.ids])[pieces]
        if recurrent:
            asked = states.filter(states.first_t == 0)
            places = np.cumsum(np.repeat(states.first_t == 0, states.lengths)) - 1
            choices = self.form.choices(
                self.policies[0], asked, _TRAINING_DRAWS, step_keys(asked, self._seed)
            )
            records["choices"][:, 0] = choices.actions[places[after]]
            records["memory"], records["next_memory"] = (choices.memory[places[at]] for at in (here, after))
        store(self.spools, steps, rows, records[: len(rows)])
        store(self.starts, steps, firsts, records[len(rows) :])

    def add_choices(self) -> None:
        """Run the policies that need no history. In the sample's own order, even their rounding is fixed."""
        if self.policies[0].is_recurrent:
            return
        for spools in (self.spools, self.starts):
            for fold in FOLDS:
                with contextlib.closing(spools[fold]) as unanswered:
                    spools[fold] = Reservoir(self.dtype, max(len(unanswered), 1))
                    for chunk in unanswered.chunks():
                        self._answer(chunk)
                        spools[fold].add(chunk["key"].copy(), chunk)

    def _answer(self, records: Array) -> None:
        asked = build_episodes(
            ids=[name.decode(errors="ignore") for name in records["episode"].tolist()],
            lengths=np.ones(len(records), np.int64),
            endings=np.zeros(len(records)),
            first_t=records["t"] + records["goes_on"],
            obs=observations(records, "next", self.spec.observation),
            actions=zeros(self.spec.action, len(records)),
            rewards=None,
            new_obs=None,
            spaces={"obs": self.spec.observation, "actions": self.spec.action},
        )
        for place, policy in enumerate(self.policies):
            records["choices"][:, place] = self.form.choices(
                policy, asked, _TRAINING_DRAWS, records["key"]
            ).actions


def _scored_variable(episodes: Episodes, space: Space) -> tuple[Array, Array]:
    """Per row, the vector that `score_actions` describes, and whether it comes from `raw_actions`."""
    parts, found = split(episodes.actions, space), tensors_of(space)
    has_raw = episodes.known("raw_actions") & any(map(is_continuous, found))
    if has_raw.any():
        try:
            raws = split(episodes.column("raw_actions"), space)
            for place, leaf in enumerate(found):
                if is_continuous(leaf):
                    raw = np.ma.getdata(raws[place]).reshape(len(has_raw), leaf.size)
                    parts[place] = np.where(has_raw[:, None], raw, flat(parts[place]))
        except (LookupError, ValueError) as error:
            raise DataError(
                "raw_actions is not shaped like actions",
                "Correct the logs.",
                place=f"episode {episodes.id_column[0].as_py()}",
            ) from error
    vectors = joined(parts)
    refuse_rows(
        episodes, ~np.isfinite(vectors).all(axis=1), "the action is not finite", "Leave this episode out."
    )
    return vectors, has_raw


class BehaviourRecords(Records):
    """Observations and actions. A fifth of each fold's episodes is held out, to stop the fit in time."""

    def __init__(self, spec: Spec) -> None:
        elements = sum(leaf.size for leaf in tensors_of(spec.action))
        fields = [("action", np.float64, (elements,)), ("has_raw", bool), ("held_out", bool)]
        super().__init__(spec, [*leaf_fields("obs", spec.observation), *fields])

    def add(self, steps: TransitionBatch) -> None:
        self._watch(steps)
        rows = wanted_rows(self.spools, steps, np.ones(len(steps.t), bool))
        store(self.spools, steps, rows, behaviour_records(steps, self.spec, self.dtype, rows))


def behaviour_records(steps: TransitionBatch, spec: Spec, dtype: np.dtype[np.void], rows: Array) -> Array:
    records = np.zeros(len(rows), dtype)
    for place, leaf in enumerate(finite_observations(steps.episodes, spec.observation)):
        records[f"obs/{place}"] = leaf[rows]
    records["action"], records["has_raw"] = (
        part[rows] for part in _scored_variable(steps.episodes, spec.action)
    )
    records["held_out"] = (steps.episode_keys[rows] >> np.uint64(1)) % np.uint64(5) == 0
    return records
