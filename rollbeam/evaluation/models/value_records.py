"""The records that a value network is fitted to."""

import contextlib
from dataclasses import replace

import numpy as np

from rollbeam.acting.policy import Policy
from rollbeam.acting.space_leaves import zeros
from rollbeam.episodes.batch import Episodes, build_episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spec import Spec
from rollbeam.evaluation.models.choices import ChoiceForm, received_actions
from rollbeam.evaluation.models.options import FitOptions
from rollbeam.evaluation.models.records import (
    Records,
    finite_observations,
    leaf_fields,
    observations,
    store,
    wanted_rows,
)
from rollbeam.evaluation.models.spool import CHUNK_BYTES, Reservoir
from rollbeam.evaluation.models.steps import FOLDS, TransitionBatch, single_steps, step_keys

_TRAINING_DRAWS = 2
_MOST_STARTS = 1024
_ID_BYTES = 48  # Only to say where a policy failed.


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


def first_step(episodes: Episodes) -> Episodes:
    """One row that any policy can answer, to find the form of its answers."""
    return replace(single_steps(episodes, np.zeros(1, np.int64)), first_t=np.zeros(1, np.int64))
